"""Operators whose indices come from data. A negative index counts from the end; one out of range is a fault."""

from __future__ import annotations

from tilewright import ir
from tilewright.errors import Error
from tilewright.ir import Dim, Expr
from tilewright.ir.intrinsics import checked_index
from tilewright.ir.shapes import format_shape
from tilewright.ops.definition import Kind, operator
from tilewright.ops.properties import Magnitude, Properties
from tilewright.ops.rules import Requirements, normal_axis, replaced
from tilewright.te import Tensor, compute


def position(index: Expr, size: Dim) -> Expr:
    index = ir.as_index(index)
    return checked_index(ir.select(index < 0, index + size, index), size)


def has_elements(x: Tensor, axes: range, indices: Tensor) -> Requirements:
    """A faulty index still reads element 0, which must exist."""
    requires = Requirements()
    nothing_to_read = ir.any_of(*(ir.equal(size, 0) for size in indices.shape))
    for axis in axes:
        requires.that(ir.any_of(x.shape[axis] > 0, nothing_to_read), f"can't index the empty axis {axis}")
    return requires


@operator(Kind.MOVEMENT, Properties(gathers=True, magnitude=Magnitude.EMBEDDING, factors=1))
def take(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normal_axis(axis, x.ndim)
    end = axis + indices.ndim
    return compute(
        (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]),
        lambda *i: x[(*i[:axis], position(indices[i[axis:end]], x.shape[axis]), *i[end:])],
        "take",
        has_elements(x, range(axis, axis + 1), indices),
    )


@operator(Kind.MOVEMENT, Properties(gathers=True))
def take_along_axis(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normal_axis(axis, x.ndim)
    requires = has_elements(x, range(axis, axis + 1), indices)
    message = f"indices of shape {format_shape(indices.shape)} don't fit a tensor of shape {format_shape(x.shape)}"
    requires.that(x.ndim == indices.ndim, message)
    requires.that(ir.all_of(*(indices.shape[n] <= x.shape[n] for n in range(x.ndim) if n != axis)), message)
    return compute(
        indices.shape, lambda *i: x[replaced(i, axis, position(indices[i], x.shape[axis]))], "take_along_axis", requires
    )


@operator(Kind.MOVEMENT, Properties(gathers=True))
def gather_nd(x: Tensor, indices: Tensor, *, batch_axes: int = 0) -> Tensor:
    """The last axis of `indices` holds positions along the axes of `x` after the batch axes, which both share."""
    message = f"indices of shape {format_shape(indices.shape)} don't fit a tensor of shape {format_shape(x.shape)}"
    depth = indices.shape[-1] if indices.ndim > batch_axes else None
    if not isinstance(depth, int) or batch_axes + depth > x.ndim:
        raise Error(message)
    requires = has_elements(x, range(batch_axes, batch_axes + depth), indices)
    for axis in range(batch_axes):
        requires.equal(x.shape[axis], indices.shape[axis], message)
    outer = indices.ndim - 1

    def element(*i: Expr) -> Expr:
        picked = [position(indices[(*i[:outer], n)], x.shape[batch_axes + n]) for n in range(depth)]
        return x[(*i[:batch_axes], *picked, *i[outer:])]

    return compute((*indices.shape[:-1], *x.shape[batch_axes + depth :]), element, "gather_nd", requires)
