"""The type of a tensor."""

from __future__ import annotations

import typing
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.dtype import INT32, as_dtype
from tilewright.ir import Dim, as_dim
from tvm._views import size_expr, sizes
from tvm.error import TVMError
from tvm.ir._node import Node
from tvm.ir.type import Type


@dataclass(frozen=True)
class Any(Node):
    """A size that is known only when the program runs."""

    _fields = ()
    dtype = INT32

    def __repr__(self) -> str:
        return "?"


class TensorType(Type):
    _fields = ("dims", "dtype")

    def __init__(self, shape: typing.Any, dtype: str = "float32") -> None:
        self.dims: tuple[Dim | Any, ...] = tuple(map(_dim, sizes(shape)))
        self.dtype = as_dtype(dtype)

    @property
    def shape(self) -> list[typing.Any]:
        return [size if isinstance(size, Any) else size_expr(size) for size in self.dims]

    @property
    def concrete_shape(self) -> tuple[int, ...]:
        if not all(isinstance(size, int) for size in self.dims):
            raise TVMError(f"{self} has sizes that are not known yet")
        return typing.cast("tuple[int, ...]", self.dims)

    def _compared(self) -> Iterable[tuple[str, object]]:
        return [("shape", tuple(map(str, self.dims))), ("dtype", self.dtype)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorType) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"Tensor[({', '.join(map(str, self.dims))}), {self.dtype}]" if self.dims else str(self.dtype)


def _dim(size: typing.Any) -> Dim | Any:
    if isinstance(size, Any):
        return size
    if size is None or isinstance(size, float | str) or (isinstance(size, int) and size < 0):
        raise TVMError(f"a size must be a whole number that is not negative, or relay.Any(), but it is {size!r}")
    return as_dim(size)
