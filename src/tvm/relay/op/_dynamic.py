"""Operators whose attributes come from data. What the static forms decide in Python is here a formula of sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tilewright import ops
from tilewright.dtype import FLOAT64, as_dtype
from tilewright.graph import Value, apply
from tilewright.graph.effects import checked
from tilewright.graph.measuring import comes_from_data, integers, measure_size, named, stretched
from tilewright.ir import Dim, Expr, all_of, any_of, as_dim, as_index, equal, select
from tilewright.ir.shapes import Shape, format_shape, larger, product, same_size, smaller
from tilewright.ops.rules import normal_axis, replaced
from tvm._views import sizes
from tvm.relay._values import is_any
from tvm.topi._values import scalar as scalar

Number: TypeAlias = Value | Expr | float


def extents(shape: object) -> Shape:
    """A shape or a list of counts. Those that come from data are checked not to be negative."""
    return tuple(named(size) if comes_from_data(size) else size for size in sizes(shape))


def is_open(*sizes: Dim) -> bool:
    """Whether one of them is `Any()`, or comes from data."""
    return any(map(is_any, sizes))


def assume(x: Value, axis: int, size: Dim) -> Value:
    """`x` with a size that an operator needs it to have. If only the run can tell whether it has, that checks."""
    axis = normal_axis(axis, x.ndim)
    if same_size(x.shape[axis], size) or not is_open(x.shape[axis], size):
        return x
    x = checked(x, equal(x.shape[axis], size), f"axis {axis} of {format_shape(x.shape)} must have the size {size}")
    return ops.reshape(x, shape=replaced(x.shape, axis, size))


def broadcast(*operands: Value, kept: int = 0) -> Sequence[Value]:
    """Operands that broadcast together, but for their last `kept` axes. An `Any` may turn out to be 1."""
    return stretched(operands, kept=kept) if any(is_any(size) for x in operands for size in x.shape) else operands


def broadcast_to(data: Value, shape: Shape) -> Value:
    """Unlike `ops.broadcast_to`, it has exactly that shape."""
    if data.ndim > len(shape):
        raise ValueError(f"can't broadcast {format_shape(data.shape)} to {format_shape(shape)}")
    return ops.stretch(ops.expand_dims(data, range(len(shape) - data.ndim)), shape=shape)


def _choose(condition: Expr | bool, a: Dim, b: Dim) -> Dim:
    return as_dim(select(condition, as_index(a), as_index(b)))


def _size_at(shape: Shape, axis: Dim) -> Dim:
    """1 beyond the last axis."""
    found: Dim = 1
    for n, size in enumerate(shape):
        found = _choose(equal(axis, n), size, found)
    return found


def reshape(data: Value, codes: Sequence[Dim], allowzero: bool) -> Value:
    """As in TVM, -2 and -4 are not allowed, since they would make the rank depend on data."""
    wanted: list[Dim] = []
    valid = []
    axis: Dim = 0
    for code in codes:
        copies, merges = all_of(equal(code, 0), not allowzero), equal(code, -3)
        own, following = _size_at(data.shape, axis), _size_at(data.shape, as_dim(axis + 1))
        wanted.append(_choose(copies, own, _choose(merges, as_dim(own * following), code)))
        axis = as_dim(axis + _choose(merges, 2, 1))
        valid.append(all_of(any_of(code >= -1, merges), any_of(axis <= data.ndim, ~(copies | merges))))
    valid.append(as_index(sum(_choose(equal(code, -1), 1, 0) for code in codes)) <= 1)
    message = f"can't reshape {format_shape(data.shape)} by a newshape from data that doesn't fit it, or holds -2 or -4"
    others = product(_choose(equal(size, -1), 1, size) for size in wanted)
    rest = as_dim(product(data.shape) // larger(others, 1))
    shape = tuple(named(larger(_choose(equal(size, -1), rest, size), 0)) for size in wanted)
    fits = all_of(*valid, equal(product(shape), product(data.shape)))
    return ops.reshape(checked(data, fits, message), shape=shape)


def _valid_axis(data: Value, axis: Dim, rank: int) -> tuple[Value, Dim]:
    in_range = all_of(axis >= -rank, axis < rank)
    return checked(data, in_range, f"an axis is out of range for a tensor with {rank} axes"), as_dim(axis % rank)


def expand_dims(data: Value, axis: Dim, count: int) -> Value:
    data, first = _valid_axis(data, axis, data.ndim + 1)
    shape = [
        _choose(first > n, _size_at(data.shape, n), _choose(first + count > n, 1, _size_at(data.shape, n - count)))
        for n in range(data.ndim + count)
    ]
    return ops.reshape(data, shape=tuple(map(named, shape)))


def squeeze(data: Value, axes: Sequence[Dim]) -> Value:
    dropped = []
    for given in axes:
        data, axis = _valid_axis(data, given, data.ndim)
        dropped.append(axis)
    shape: list[Dim] = [1] * (data.ndim - len(axes))
    place: Dim = 0
    for axis, size in enumerate(data.shape):
        stays = ~any_of(*(equal(each, axis) for each in dropped))
        shape = [_choose(stays & equal(place, n), size, earlier) for n, earlier in enumerate(shape)]
        place = as_dim(place + _choose(stays, 1, 0))
    fits = all_of(equal(place, len(shape)), *(equal(_size_at(data.shape, axis), 1) for axis in dropped))
    message = f"the axes to squeeze out of {format_shape(data.shape)} must differ, and have size 1"
    return ops.reshape(checked(data, fits, message), shape=tuple(map(named, shape)))


def slice_axis(data: Value, axis: int, start: Dim | None, stop: Dim | None, step: Dim) -> Value:
    """`data[start:stop:step]` along an axis, by Python's rules."""
    axis = normal_axis(axis, data.ndim)
    size, forwards = data.shape[axis], step > 0
    low, high = _choose(forwards, 0, -1), _choose(forwards, size, as_dim(size - 1))

    def position(index: Dim) -> Dim:
        index = max(-(2**56), min(index, 2**56)) if isinstance(index, int) else index  # so that nothing overflows
        return smaller(larger(_choose(index < 0, as_dim(index + size), index), low), high)

    first = _choose(forwards, low, high) if start is None else position(start)
    last = _choose(forwards, high, low) if stop is None else position(stop)
    span, stride = _choose(forwards, as_dim(last - first), as_dim(first - last)), larger(step, as_dim(-step))
    count = named(larger(as_dim((span - 1) // larger(stride, 1) + 1), 0))
    data = checked(data, ~equal(step, 0), "a slice's step can't be zero")
    if isinstance(step, int):
        return ops.strided_view(data, axis=axis, start=first, size=count, step=step)
    offsets = ops.multiply(apply(ops.arange, size=count), scalar(step, "int64"))
    return ops.take(data, ops.add(offsets, scalar(first, "int64")), axis=axis)


def slice_by_length(data: Value, axis: int, start: Dim | None, length: Dim | None) -> Value:
    """A negative length means all the rest."""
    size = data.shape[normal_axis(axis, data.ndim)]
    first = 0 if start is None else larger(_choose(start < 0, as_dim(start + size), start), 0)
    stop = None if length is None else _choose(length < 0, size, as_dim(first + length))
    return slice_axis(data, axis, first, stop, 1)


def top_count(data: Value, k: Dim, axis: int) -> Dim:
    """A `k` below 1 means all."""
    return named(_choose(k < 1, data.shape[normal_axis(axis, data.ndim)], k))


def _is_real(number: Number) -> bool:
    return number.dtype.is_float if isinstance(number, Value | Expr) else not float(number).is_integer()


def range_type(start: Number, step: Number, dtype: str) -> str:
    """The type to compute a range in. Integers are cut from fractions last."""
    return _real_type(start, step) if (_is_real(start) or _is_real(step)) and not as_dtype(dtype).is_float else dtype


def _real_type(*numbers: Number) -> str:
    return "float64" if any(isinstance(x, Value) and x.dtype is FLOAT64 for x in numbers) else "float32"


def range_length(start: Number, stop: Number, step: Number) -> Dim:
    bounds = (start, stop, step)
    dtype = _real_type(*bounds) if any(map(_is_real, bounds)) else "int64"
    count = ops.range_length(*(scalar(x, dtype) for x in bounds))
    if count.is_constant and isinstance(known := integers(count)[0], int) and known >= 0:
        return known
    return measure_size(checked(ops.maximum(count, 0), ops.greater_equal(count, 0), "a range's step can't be zero"))


def scaled_size(size: Dim, scale: Number) -> Dim:
    """TVM rounds halves up here, though to even where the scale is a number."""
    exact = ops.multiply(scalar(size, "float32"), scalar(scale, "float32"))
    (rounded,) = integers(ops.cast(ops.round_away(exact), dtype="int64"))
    return named(rounded)
