"""Tensors and their operations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright import ir
from tilewright.ir.expr import Arithmetic
from tilewright.te import external, intrinsic, recurrence, tensor
from tvm._views import Object, View, classic, native, size_expr
from tvm.tir.arithmetic import ExprOp, PrimExpr
from tvm.tir.expr import Range


def _has_axis(value: Arithmetic) -> bool:
    return any(isinstance(var, tensor.Axis) for var in value.as_expr().free_vars)


def _by_topi(name: str, *, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Tensor, other: Any) -> Any:
        from tvm import topi

        # What is made of an axis belongs inside that axis's compute, and a condition can't be a tensor.
        is_element = isinstance(other, Arithmetic) and (name.startswith(("less", "greater")) or _has_axis(other))
        own = self() if self.ndim == 0 and is_element else self
        return getattr(topi, name)(*((other, own) if swapped else (own, other)))

    return method


class Tensor(View, of=tensor.Tensor):
    forwarded = ("dtype", "name", "ndim", "op", "value_index")
    __array_ufunc__ = None
    __iter__ = None  # or Python would index it for ever

    __add__, __radd__ = _by_topi("add"), _by_topi("add", swapped=True)
    __sub__, __rsub__ = _by_topi("subtract"), _by_topi("subtract", swapped=True)
    __mul__, __rmul__ = _by_topi("multiply"), _by_topi("multiply", swapped=True)
    __truediv__, __rtruediv__ = _by_topi("divide"), _by_topi("divide", swapped=True)
    __floordiv__, __rfloordiv__ = _by_topi("floor_divide"), _by_topi("floor_divide", swapped=True)
    __mod__, __rmod__ = _by_topi("floor_mod"), _by_topi("floor_mod", swapped=True)
    __lt__, __gt__ = _by_topi("less"), _by_topi("greater")
    __le__, __ge__ = _by_topi("less_equal"), _by_topi("greater_equal")

    def as_expr(self) -> ir.Expr:
        """A tensor with no axes stands for its element."""
        return self().native

    def __neg__(self) -> Any:
        from tvm import topi

        return topi.negative(self)

    def astype(self, dtype: Any, span: object = None) -> Any:
        from tvm import topi

        return topi.cast(self, dtype) if span is None else topi.cast(self, dtype, span)  # type: ignore

    def equal(self, other: Any, span: object = None) -> PrimExpr:
        return self().equal(other, span)

    @property
    def axis(self) -> list[Any]:
        return self.op.axis

    @property
    def shape(self) -> list[PrimExpr]:
        return list(map(size_expr, self.native.shape))

    def __call__(self, *indices: Any) -> PrimExpr:
        return PrimExpr(self.native[native(indices)])

    def __getitem__(self, indices: Any) -> Any:
        indices = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        is_part = len(indices) < self.native.ndim or any(isinstance(index, slice) for index in indices)
        return TensorSlice(self, indices) if is_part else self(*indices)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, op.name={self.native.op.name})"


class TensorSlice(ExprOp):
    """A tensor with only its first indices, as `A[i]` is in `A[i][j]`, or a part for an intrinsic: `A[i, 0:4]`."""

    def __init__(self, tensor: Tensor, indices: Any) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype
        self.indices = indices if isinstance(indices, tuple) else (indices,)

    def asobject(self) -> PrimExpr:
        return self.tensor(*self.indices)

    def __getitem__(self, indices: Any) -> Any:
        return self.tensor[(*self.indices, *(indices if isinstance(indices, tuple) else (indices,)))]

    def as_expr(self) -> ir.Expr:
        return self.asobject().native


class Operation(View, of=tensor.Operation):
    forwarded: ClassVar[tuple[str, ...]] = ("attrs", "name", "tag")

    @property
    def input_tensors(self) -> list[Tensor]:
        return classic(self.native.input_tensors)

    def output(self, index: int) -> Tensor:
        return Tensor(self.native.output(index))

    @property
    def num_outputs(self) -> int:
        return len(self.native.outputs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


class PlaceholderOp(Operation, of=tensor.PlaceholderOp):
    @property
    def shape(self) -> list[PrimExpr]:
        return self.output(0).shape

    @property
    def dtype(self) -> str:
        return self.output(0).dtype

    @property
    def axis(self) -> list[Any]:
        """It has no loops."""
        return []


class BaseComputeOp(Operation):
    axis = property(lambda self: classic(self.native.axis))
    reduce_axis = property(lambda self: classic(self.native.reduce_axis))


class ComputeOp(BaseComputeOp, of=tensor.ComputeOp):
    forwarded = (*Operation.forwarded, "body")


class TensorComputeOp(BaseComputeOp, of=intrinsic.IntrinsicOp):
    intrin = property(lambda self: classic(self.native.intrinsic))
    inputs = property(lambda self: self.input_tensors)
    scalar_inputs = property(lambda self: classic(list(self.native.intrinsic.scalars.values())))

    @property
    def reduce_axis(self) -> list[Any]:  # type: ignore[override]
        return classic([axis for axis in self.native.reduce_axis if axis not in set(self.native.inner)])


@dataclass(frozen=True)
class TensorIntrinCall(Object):
    """What calling a tensor intrinsic gives, for `compute`'s function to return."""

    intrin: Any
    tensors: list[Tensor]
    regions: list[list[Range]]
    reduce_axis: list[Any]
    scalar_inputs: list[Any]


class ScanOp(Operation, of=recurrence.ScanOp):
    forwarded = (*Operation.forwarded, "init", "scan_axis", "update")
    state_placeholder = property(lambda self: classic(self.native.state))

    @property
    def inputs(self) -> list[Tensor]:
        """What the steps read that doesn't depend on the state."""
        inside, found = set(self.native.state), {}
        for op in tensor.operations(self.native.update):
            if not inside.isdisjoint(op.input_tensors):
                inside.update(op.outputs)
                found.update(dict.fromkeys(x for x in op.input_tensors if x not in inside))
        return classic(list(found))


class ExternOp(Operation, of=external.ExternOp):
    forwarded = (*Operation.forwarded, "body", "inputs")
    input_placeholders = property(lambda self: classic(self.native.in_buffers))
    output_placeholders = property(lambda self: classic(self.native.out_buffers))
