"""Tensors and their operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from tilewright import ir
from tilewright.ir.expr import Arithmetic
from tilewright.te import external, recurrence, tensor
from tvm._views import View, native, size_expr
from tvm.tir.arithmetic import ExprOp, PrimExpr


def _by_topi(name: str, *, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Tensor, other: Any) -> Any:
        from tvm import topi

        own = self() if self.ndim == 0 and isinstance(other, Arithmetic) else self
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

    def astype(self, dtype: Any) -> Any:
        from tvm import topi

        return topi.cast(self, dtype)

    @property
    def shape(self) -> list[PrimExpr]:
        return list(map(size_expr, self.native.shape))

    def __call__(self, *indices: Any) -> PrimExpr:
        return PrimExpr(self.native[native(indices)])

    def __getitem__(self, indices: Any) -> Any:
        indices = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        return TensorSlice(self, indices) if len(indices) < self.native.ndim else self(*indices)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, op.name={self.native.op.name})"


class TensorSlice(ExprOp):
    """A tensor with only its first indices, as `A[i]` is in `A[i][j]`."""

    def __init__(self, whole: Tensor, indices: tuple[Any, ...]) -> None:
        self.tensor, self.indices, self.dtype = whole, indices, whole.dtype

    def __getitem__(self, indices: Any) -> Any:
        return self.tensor[(*self.indices, *(indices if isinstance(indices, tuple) else (indices,)))]

    def as_expr(self) -> ir.Expr:
        return self.tensor(*self.indices).native


class Operation(View, of=tensor.Operation):
    forwarded: ClassVar[tuple[str, ...]] = ("attrs", "input_tensors", "name", "output", "tag")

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


class ComputeOp(Operation, of=tensor.ComputeOp):
    forwarded = (*Operation.forwarded, "axis", "body", "reduce_axis")


class ScanOp(Operation, of=recurrence.ScanOp):
    forwarded = (*Operation.forwarded, "init", "scan_axis", "update")


class ExternOp(Operation, of=external.ExternOp):
    forwarded = (*Operation.forwarded, "inputs")
