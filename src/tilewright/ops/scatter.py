"""Operators that write into a copy of a tensor. Each is defined from the result's side: what lands on this element?"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright import ir, te
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, as_index
from tilewright.ir.shapes import format_shape, product, ravel, unravel
from tilewright.ops import pointwise as pw
from tilewright.ops.definition import AnyTensor, Attribute, Kind, Operator, operator
from tilewright.ops.indexing import gather_nd, has_elements, position, take_along_axis
from tilewright.ops.movement import pad, strided_view
from tilewright.ops.properties import Backward, Properties, TensorLike
from tilewright.ops.rules import Requirements, accumulator, normal_axis, one_of, replaced, same_dtype, widen
from tilewright.te import Tensor, compute
from tilewright.te.reduction import reduce_by

__all__ = ["one_hot", "scatter_along_axis", "scatter_mean", "scatter_nd", "set_diagonals", "strided_set"]


def _updated(
    old: Expr, count: Dim, lands: Callable[[Expr], Expr], update: Callable[[Expr], Expr], combine: str
) -> Expr:
    """An element after those of `count` updates that land on it."""
    one_of(combine, ("replace", "add", "mul", "min", "max"), "way to combine updates")
    k = te.reduce_axis(count)
    if combine == "replace":
        last = te.max(ir.select(lands(k), k, -1), k)
        return ir.if_then_else(last >= 0, update(last), old)
    return ir.cast(ir.binary(combine, widen(old), reduce_by(combine, widen(update(k)), k, lands(k))), old.dtype)


def _misfit(x: Tensor, indices: Tensor, updates: Tensor) -> str:
    shapes = [format_shape(tensor.shape) for tensor in (indices, updates, x)]
    return "indices of shape {} and updates of shape {} don't fit a tensor of shape {}".format(*shapes)


@operator(Kind.MOVEMENT)
def _numbered(x: Tensor) -> Tensor:
    """Each element's position in row-major order."""
    return compute(x.shape, lambda *i: ravel(i, x.shape), "numbered")


def _scatter_gradient(
    call: Backward, position: int, scatter: Operator[Tensor], gather: Callable[[TensorLike], TensorLike]
) -> TensorLike | None:
    """`gather` reads a tensor where the updates go. By the definition, each element would look at every update."""
    (x, indices, updates), g, combine = call.operands, call.cotangent, call.attrs.get("combine", "replace")
    if combine not in ("add", "replace"):
        return None
    if position == 0:
        return g if combine == "add" else scatter(g, indices, pw.zeros_like(updates), **call.attrs)
    if combine == "add":
        return gather(g)
    numbers = _numbered(updates)
    last = gather(scatter(_numbered(x), indices, numbers, **call.attrs))
    for axis, size in enumerate(last.shape):
        numbers = strided_view(numbers, axis=axis, start=0, size=size)
    return pw.where(pw.equal(last, numbers), gather(g), 0)


def _along_axis_gradient(call: Backward, position: int) -> TensorLike | None:
    _, indices, updates = call.operands
    axis = call.attrs.get("axis", 0)
    found = _scatter_gradient(call, position, scatter_along_axis, lambda y: take_along_axis(y, indices, axis=axis))
    unused = tuple((0, ir.as_dim(size - used)) for size, used in zip(updates.shape, indices.shape, strict=True))
    return pad(found, widths=unused) if found and position == 2 else found


def _nd_gradient(call: Backward, position: int) -> TensorLike | None:
    return _scatter_gradient(call, position, scatter_nd, lambda y: gather_nd(y, call.operands[1]))


@operator(Kind.HEAVY, Properties(gradient=_along_axis_gradient))
def scatter_along_axis(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, combine: str = "replace"
) -> Tensor:
    """The reverse of `take_along_axis`. Of several replacements for one element, the last wins."""
    same_dtype(x, updates)
    axis, requires, message = normal_axis(axis, x.ndim), Requirements(), _misfit(x, indices, updates)
    requires.that(x.ndim == indices.ndim == updates.ndim, message)
    others = [n for n in range(x.ndim) if n != axis]
    requires.that(ir.all_of(*(indices.shape[n] <= x.shape[n] for n in others)), message)
    requires += has_elements(x, range(axis, axis + 1), indices)
    requires.that(ir.all_of(*(indices.shape[n] <= updates.shape[n] for n in range(x.ndim))), message)

    def element(*i: Expr) -> Expr:
        def lands(k: Expr) -> Expr:
            return position(indices[replaced(i, axis, k)], x.shape[axis]).equal(i[axis])

        reached = ir.simplify(ir.all_of(*(i[n] < indices.shape[n] for n in others if indices.shape[n] != x.shape[n])))
        count = ir.select(reached, as_index(indices.shape[axis]), 0)
        return _updated(x[i], count, lands, lambda k: updates[replaced(i, axis, k)], combine)

    return compute(x.shape, element, "scatter_along_axis", requires)


@operator(Kind.HEAVY, Properties(gradient=_nd_gradient))
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, combine: str = "replace") -> Tensor:
    """The reverse of `gather_nd`: the last axis of `indices` holds positions along the first axes of `x`."""
    same_dtype(x, updates)
    requires, message = Requirements(), _misfit(x, indices, updates)
    depth = indices.shape[-1] if indices.ndim else None
    if not isinstance(depth, int) or depth > x.ndim or updates.ndim != indices.ndim - 1 + x.ndim - depth:
        raise Error(message)
    requires += has_elements(x, range(depth), indices)
    outer = indices.shape[:-1]
    for size, wanted in zip(updates.shape, (*outer, *x.shape[depth:]), strict=True):
        requires.equal(size, wanted, message)

    def element(*i: Expr) -> Expr:
        def lands(k: Expr) -> Expr:
            return ir.all_of(
                *(position(indices[(*unravel(k, outer), n)], x.shape[n]).equal(i[n]) for n in range(depth))
            )

        return _updated(x[i], product(outer), lands, lambda k: updates[(*unravel(k, outer), *i[depth:])], combine)

    return compute(x.shape, element, "scatter_nd", requires)


def scatter_mean(
    scatter: Operator[Tensor], x: AnyTensor, indices: AnyTensor, updates: AnyTensor, **attrs: Attribute
) -> AnyTensor:
    """By either scatter, the mean of each element and its updates. That of integers is rounded down."""
    if same_dtype(x, updates).is_bool:
        raise Error("booleans have no mean")
    wide = accumulator(x.dtype) if x.dtype.is_float or x.dtype.bits == 64 else "int64"
    x_wide, updates = pw.cast(x, dtype=wide), pw.cast(updates, dtype=wide)
    total = scatter(x_wide, indices, updates, combine="add", **attrs)
    count = scatter(_ones(x_wide), indices, _ones(updates), combine="add", **attrs)
    return pw.cast((pw.divide if x.dtype.is_float else pw.floor_divide)(total, count), dtype=x.dtype)


_ones = pw.elementwise(lambda x: ir.const(1, x.dtype), "ones")


@operator(Kind.MOVEMENT)
def one_hot(indices: Tensor, on: Tensor, off: Tensor, *, depth: Dim, axis: int = -1, wrap: bool = True) -> Tensor:
    """With `wrap`, a negative index counts from the end. An index out of range gives a row that is all `off`."""
    axis = normal_axis(axis, indices.ndim + 1)

    def element(*i: Expr) -> Expr:
        index = ir.cast(indices[(*i[:axis], *i[axis + 1 :])], "int64")
        hot = index.equal(i[axis]) | (index.equal(i[axis] - depth) & wrap)
        return ir.select(hot, on[(0,) * on.ndim], off[(0,) * off.ndim])

    return compute((*indices.shape[:axis], depth, *indices.shape[axis:]), element, "one_hot")


@operator(Kind.MOVEMENT)
def strided_set(x: Tensor, values: Tensor, begin: Tensor, end: Tensor, strides: Tensor | None = None) -> Tensor:
    """`x[begin:end:strides] = values`, by Python's rules, with three vectors that may leave out the last axes."""
    same_dtype(x, values)
    vectors = [vector for vector in (begin, end, strides) if vector is not None]
    if values.ndim != x.ndim or not all(vector.ndim == 1 and isinstance(vector.shape[0], int) for vector in vectors):
        raise Error(f"can't set a slice of {format_shape(x.shape)} to values of shape {format_shape(values.shape)}")

    def along(axis: int, index: Expr) -> tuple[Expr, Expr]:
        """Whether an index is in the slice, and where."""
        size = as_index(x.shape[axis])
        step = as_index(strides[axis] if strides is not None and axis < strides.shape[0] else 1)
        low, high = ir.select(step < 0, as_index(-1), 0), ir.select(step < 0, size - 1, size)

        def bound(vector: Tensor, default: Expr) -> Expr:
            if axis >= vector.shape[0]:
                return default
            given = as_index(vector[axis])
            return ir.clamp(ir.select(given < 0, given + size, given), low, high)

        first, stop = bound(begin, ir.select(step < 0, high, low)), bound(end, ir.select(step < 0, low, high))
        between = ir.select(step < 0, (index <= first) & (index > stop), (index >= first) & (index < stop))
        return between & ((index - first) % step).equal(0), (index - first) // step

    def element(*i: Expr) -> Expr:
        hits, places = zip(*map(along, range(x.ndim), i), strict=True)
        checked = [position(place, size) for place, size in zip(places, values.shape, strict=True)]
        return ir.if_then_else(ir.all_of(*hits), values[checked], x[i])

    return compute(x.shape, element, "strided_set")


@operator(Kind.MOVEMENT)
def set_diagonals(
    x: Tensor, diagonals: Tensor, *, band: Sequence[int] = (0, 0), right_aligned: Sequence[bool] = (True, False)
) -> Tensor:
    """Replaces the diagonals from `band[0]` to `band[1]` of the last two axes. Several are stacked, the highest first.

    `right_aligned` says at which end of its row a short diagonal lies: one above the main diagonal, and one below.
    """
    same_dtype(x, diagonals)
    (lowest, highest), requires = band, Requirements()
    message = f"diagonals of shape {format_shape(diagonals.shape)} don't fit matrices of shape {format_shape(x.shape)}"
    requires.that(x.ndim >= 2 and lowest <= highest and diagonals.ndim == x.ndim - (lowest == highest), message)
    rows, columns = x.shape[-2:]
    longest = ir.as_dim(ir.minimum(rows + min(highest, 0), columns - max(lowest, 0)))
    stacked = [highest - lowest + 1] * (lowest < highest)
    for size, wanted in zip(diagonals.shape, (*x.shape[:-2], *stacked, longest), strict=True):
        requires.equal(size, wanted, message)

    def element(*i: Expr) -> Expr:
        above = i[-1] - i[-2]
        slack = longest - ir.minimum(rows + ir.minimum(above, 0), columns - ir.maximum(above, 0))
        shifted = ((above >= 0) & right_aligned[0]) | ((above <= 0) & right_aligned[1])
        along = ir.minimum(i[-1], i[-2]) + ir.select(shifted, slack, 0)
        value = diagonals[(*i[:-2], *[highest - above] * len(stacked), along)]
        return ir.if_then_else((above >= lowest) & (above <= highest), value, x[i])

    return compute(x.shape, element, "set_diagonals", requires)
