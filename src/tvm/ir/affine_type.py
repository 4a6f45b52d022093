"""How a quantised tensor's integers stand for real numbers."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.dtype import as_dtype
from tvm.ir._node import Node
from tvm.ir.base import structural_equal, structural_hash
from tvm.ir.expr import RelayExpr


class AffineType(Node):
    def __eq__(self, other: object) -> bool:
        return structural_equal(self, other)

    def __hash__(self) -> int:
        return structural_hash(self)


class TensorAffineType(AffineType):
    _fields = ("scale", "zero_point", "dtype", "axis")

    def __init__(self, scale: RelayExpr, zero_point: RelayExpr, dtype: str, axis: int = -1) -> None:
        self.scale, self.zero_point, self.dtype, self.axis = scale, zero_point, as_dtype(dtype), axis


class TupleAffineType(AffineType):
    _fields = ("types",)

    def __init__(self, types: Iterable[TensorAffineType]) -> None:
        self.types = list(types)
