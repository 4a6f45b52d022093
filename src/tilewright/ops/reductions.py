"""Reductions along axes, and the normalisations that are made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright import ir, te
from tilewright.dtype import INT64
from tilewright.ir import Expr, intrinsics
from tilewright.ir.shapes import Shape, product, same_size
from tilewright.ops import pointwise as pw
from tilewright.ops.definition import AnyTensor, Kind, Operator, operator
from tilewright.ops.movement import reshape
from tilewright.ops.properties import PLAIN, Backward, Magnitude, Properties, TensorLike
from tilewright.ops.rules import Requirements, accumulator, at_most_one, normal_axes, normal_axis, replaced, widen
from tilewright.te import Tensor, compute
from tilewright.te.reduction import make_reducer, reduce, reduce_by
from tilewright.te.tensor import Axis, Requirement

Axes: TypeAlias = int | Sequence[int] | None


def _along(
    x: Tensor,
    axes: Axes,
    keepdims: bool,
    name: str,
    combine: Callable[[Expr, list[Axis]], Expr],
    requires: Iterable[Requirement] = (),
) -> Tensor:
    """The tensor of `combine(element of x, reduction axes)`."""
    reduced = {axis: te.reduce_axis(x.shape[axis], f"k{axis}") for axis in normal_axes(axes, x.ndim)}
    kept = [axis for axis in range(x.ndim) if keepdims or axis not in reduced]

    def element(*i: Expr) -> Expr:
        source = x[[reduced[axis] if axis in reduced else i[kept.index(axis)] for axis in range(x.ndim)]]
        return combine(source, list(reduced.values()))

    return compute([1 if axis in reduced else x.shape[axis] for axis in kept], element, name, requires)


def _reduction(op: str, name: str, properties: Properties = PLAIN) -> Operator[Tensor]:
    def definition(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
        return _along(x, axes, keepdims, name, lambda value, k: ir.cast(reduce_by(op, widen(value), k), x.dtype))

    return Operator(name, Kind.HEAVY, definition, properties)


reduce_sum = _reduction("add", "reduce_sum", pw.GROWING)
reduce_prod = _reduction("mul", "reduce_prod", pw.GROWING)
reduce_max = _reduction("max", "reduce_max", Properties(shares_ties=True))
reduce_min = _reduction("min", "reduce_min", Properties(shares_ties=True))


@operator(Kind.HEAVY)
def reduce_mean(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    wide = accumulator(x.dtype) if x.dtype.is_float or x.dtype.bits == 64 else INT64
    count = ir.cast(product(x.shape[axis] for axis in normal_axes(axes, x.ndim)), wide)
    total = reduce_sum(pw.cast(x, dtype=count.dtype) if count.dtype != x.dtype else x, axes=axes, keepdims=keepdims)
    return compute(total.shape, lambda *i: ir.cast(ir.binary("div", total[i], count), x.dtype), "reduce_mean")


@operator(Kind.HEAVY)
def arg_extreme(x: Tensor, *, axis: int, largest: bool, keepdims: bool = False, last: bool = False) -> Tensor:
    """The int64 position of the largest or smallest element: the first of equals, or the last. NaN beats all."""

    def combine(held: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
        (old_at, old), (new_at, value) = held, new
        better = (value > old if largest else value < old) | (intrinsics.isnan(value) & ~intrinsics.isnan(old))
        tied = value.equal(old) | (intrinsics.isnan(value) & intrinsics.isnan(old))
        takes = (new_at >= 0) & ((old_at < 0) | better | (tied & (new_at > old_at if last else new_at < old_at)))
        return [ir.select(takes, new_at, old_at), ir.select(takes, value, old)]

    name = "argmax" if largest else "argmin"
    reducer = make_reducer(name, combine, [ir.const(-1, INT64), ir.const(0, x.dtype)])
    requires, others = Requirements(), replaced(x.shape, normal_axis(axis, x.ndim), 1)
    requires.that(ir.any_of(x.shape[axis] > 0, ir.equal(product(others), 0)), f"an empty axis has no {name}")
    return _along(x, axis, keepdims, name, lambda value, k: reduce(reducer, [k[0], value], k)[0], requires)


def _cumulative(op: str, name: str, properties: Properties) -> Operator[Tensor]:
    def definition(x: Tensor, *, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
        axis = normal_axis(axis, x.ndim)

        def element(*i: Expr) -> Expr:
            begin, end = (i[axis] + exclusive * 1, x.shape[axis]) if reverse else (0, i[axis] + (1 - exclusive))
            k = te.reduce_axis(end - begin, begin=begin)
            return ir.cast(reduce_by(op, widen(x[replaced(i, axis, k)]), k), x.dtype)

        return compute(x.shape, element, name)

    return Operator(name, Kind.HEAVY, definition, properties)


def _cumsum_gradient(call: Backward, position: int) -> TensorLike:
    return cumsum(call.cotangent, **{**call.attrs, "reverse": not call.attrs.get("reverse")})


cumsum: Operator[Tensor] = _cumulative("add", "cumsum", replace(pw.GROWING, gradient=_cumsum_gradient))
cumprod = _cumulative("mul", "cumprod", pw.GROWING)
cummax = _cumulative("max", "cummax", PLAIN)


def sum_to(x: AnyTensor, shape: Shape) -> AnyTensor:
    """The reverse of broadcasting from `shape`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if at_most_one(size) and not same_size(size, x.shape[axis]))
    return reshape(reduce_sum(x, axes=axes, keepdims=True) if axes else x, shape=shape)


def _widened(x: AnyTensor) -> AnyTensor:
    return x if accumulator(x.dtype) is x.dtype else pw.cast(x, dtype=accumulator(x.dtype))


def _narrowed(y: AnyTensor, x: AnyTensor) -> AnyTensor:
    return y if y.dtype is x.dtype else pw.cast(y, dtype=x.dtype)


def _softmax_gradient(call: Backward, position: int) -> TensorLike:
    y, g = _widened(call.output), _widened(call.cotangent)
    mean = reduce_sum(pw.multiply(g, y), axes=call.attrs.get("axis", -1), keepdims=True)
    return pw.multiply(y, pw.subtract(g, mean))


def _log_softmax_gradient(call: Backward, position: int) -> TensorLike:
    y, g = _widened(call.output), _widened(call.cotangent)
    return pw.subtract(g, pw.multiply(pw.exp(y), reduce_sum(g, axes=call.attrs.get("axis", -1), keepdims=True)))


@operator(Kind.HEAVY, Properties(magnitude=Magnitude.NORMALISED, gradient=_softmax_gradient))
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    wide = _widened(x)
    shifted = pw.exp(pw.subtract(wide, reduce_max(wide, axes=axis, keepdims=True)))
    return _narrowed(pw.divide(shifted, reduce_sum(shifted, axes=axis, keepdims=True)), x)


@operator(Kind.HEAVY, Properties(gradient=_log_softmax_gradient))
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    wide = _widened(x)
    shifted = pw.subtract(wide, reduce_max(wide, axes=axis, keepdims=True))

    def log_of_sum(value: Expr, k: list[Axis]) -> Expr:
        """The peak's own 1 is kept out of the sum, or a likely class's small logarithm would be rounded to zero."""
        # At the peak, `value` is zero and has the exponential's slope, which a gradient needs where peaks tie.
        others = te.sum(ir.select(value.equal(0), value, intrinsics.exp(value)), k)
        return intrinsics.log1p(others + (te.sum(ir.cast(value.equal(0), value.dtype), k) - 1))

    return _narrowed(pw.subtract(shifted, _along(shifted, axis, True, "log_of_sum", log_of_sum)), x)


@operator(Kind.HEAVY, Properties(magnitude=Magnitude.NORMALISED))
def standardize(x: Tensor, *, axes: Axes, epsilon: float, center: bool = True) -> Tensor:
    """Zero mean and unit variance along `axes`: the heart of layer, group and instance norms. Uncentred, RMS norm."""
    centered = _widened(x)
    # The second time takes away the first mean's rounding error, which can exceed the spread of the values.
    for _ in range(2 if center else 0):
        centered = pw.subtract(centered, reduce_mean(centered, axes=axes, keepdims=True))
    variance = reduce_mean(pw.integer_power(centered, exponent=2), axes=axes, keepdims=True)
    return _narrowed(pw.multiply(centered, pw.rsqrt(pw.add(variance, epsilon))), x)


@operator(Kind.HEAVY)
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float, axis: int = 1) -> Tensor:
    axis = normal_axis(axis, x.ndim)

    def element(*i: Expr) -> Expr:
        k = te.reduce_axis(size)
        at = i[axis] + k - (size - 1) // 2
        neighbour = widen(x[replaced(i, axis, at)])
        total = te.sum(neighbour * neighbour, k, where=(at >= 0) & (at < x.shape[axis]))
        return ir.cast(widen(x[i]) / intrinsics.power(total * (alpha / size) + bias, beta), x.dtype)

    return compute(x.shape, element, "local_response_norm")


def along_axis(vector: AnyTensor, axis: int, rank: int) -> AnyTensor:
    """A vector, shaped to broadcast along one axis of a tensor with `rank` axes."""
    return reshape(vector, shape=(-1, *[1] * (rank - 1 - normal_axis(axis, rank))))


def batch_norm(
    x: AnyTensor,
    scale: AnyTensor,
    bias: AnyTensor,
    mean: AnyTensor,
    variance: AnyTensor,
    *,
    epsilon: float,
    axis: int = 1,
) -> AnyTensor:
    """At inference. The factor and the shift fold, and then so does the factor into a convolution before it."""
    wide = accumulator(x.dtype)
    scale, bias, mean, variance = (pw.cast(vector, dtype=wide) for vector in (scale, bias, mean, variance))
    factor = pw.divide(scale, pw.sqrt(pw.add(variance, epsilon)))
    shift = pw.subtract(bias, pw.multiply(mean, factor))
    factor, shift = (along_axis(vector, axis, x.ndim) for vector in (factor, shift))
    return _narrowed(pw.add(pw.multiply(_widened(x), factor), shift), x)
