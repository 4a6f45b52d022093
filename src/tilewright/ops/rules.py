"""Rules about shapes and types that many operators share."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tilewright.dtype import FLOAT32, DType
from tilewright.errors import Error
from tilewright.ir import Const, Dim, Expr, ExprLike, Var, as_expr, as_index, cast, equal, prove, simplify
from tilewright.ir.shapes import Shape, format_shape, is_one, same_size
from tilewright.ops.properties import TensorLike
from tilewright.te.tensor import Requirement

_Item = TypeVar("_Item")
_New = TypeVar("_New")


class Requirements(list[Requirement]):
    """Conditions on sizes. One that can be decided now is; the others are checked when the model runs."""

    def that(self, condition: ExprLike, message: str) -> None:
        decided = simplify(as_expr(condition))
        if not isinstance(decided, Const):
            self.append(Requirement(decided, message))
        elif not decided.value:
            raise Error(message)

    def equal(self, a: Dim, b: Dim, message: str) -> Dim:
        """The simpler of two sizes that must be equal."""
        if same_size(a, b):
            return a
        self.that(equal(a, b), message)
        return min(a, b, key=lambda size: (0,) if isinstance(size, int) else (1, not isinstance(size, Var), size.order))

    def broadcast(self, *shapes: Shape) -> Shape:
        """NumPy's rule, except that a symbolic size stretches only if it can't exceed 1, as that of x[-1:] can't.

        Any other must equal its partner. Kernels can then read both at fixed steps, and later shapes stay simple.
        An importer whose source lets any size turn out to be 1 puts `stretch` before the operator.
        """
        rank = max(map(len, shapes))
        result: list[Dim] = [1] * rank
        for shape in shapes:
            for axis, size in enumerate(shape, start=rank - len(shape)):
                if is_one(result[axis]):
                    result[axis] = size
                elif not (is_one(size) or same_size(size, result[axis])):
                    message = f"the shapes {' and '.join(map(format_shape, shapes))} don't broadcast together"
                    result[axis] = self._broadcast_sizes(result[axis], size, message)
        return tuple(result)

    def _broadcast_sizes(self, a: Dim, b: Dim, message: str) -> Dim:
        for small, other in ((b, a), (a, b)):
            if at_most_one(small):
                self.that(equal(small, 1) | equal(small, other), message)
                return other
        return self.equal(a, b, message)


def at_most_one(size: Dim) -> bool:
    return size == 1 if isinstance(size, int) else _proved_at_most_one(size)


@functools.lru_cache(maxsize=1024)
def _proved_at_most_one(size: Expr) -> bool:
    return prove(size <= 1)


def broadcast_indices(shape: Sequence[Dim], indices: Sequence[ExprLike]) -> tuple[Dim, ...]:
    """Where in a tensor of `shape` the element at `indices` of its broadcast comes from."""
    own = indices[len(indices) - len(shape) :]
    return tuple(0 if at_most_one(size) else as_index(index) for size, index in zip(shape, own, strict=True))


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for a tensor with {rank} axes")
    return axis % rank


def normal_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Sorted, with None for all of them."""
    if axes is None:
        return tuple(range(rank))
    given = list(axes) if isinstance(axes, Iterable) else [axes]
    result = sorted({normal_axis(axis, rank) for axis in given})
    if len(result) != len(given):
        raise Error(f"the axes {given} name an axis twice")
    return tuple(result)


def one_of(choice: str, known: Sequence[str], what: str) -> None:
    if choice not in known:
        raise Error(f"unknown {what} {choice!r}; use one of {', '.join(known)}")


def replaced(values: Sequence[_Item], axis: int, value: _New) -> tuple[_Item | _New, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def accumulator(dtype: DType) -> DType:
    """The type that sums are kept in."""
    return FLOAT32 if dtype.is_float and dtype.bits < 32 else dtype


def widen(value: Expr) -> Expr:
    return cast(value, accumulator(value.dtype))


def same_dtype(*tensors: TensorLike) -> DType:
    if any(tensor.dtype is not tensors[0].dtype for tensor in tensors):
        raise Error(f"the operands must have one type, but they are {' and '.join(x.dtype for x in tensors)}")
    return tensors[0].dtype
