"""Matrix products, and attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

from tilewright import ir, te
from tilewright.dtype import as_dtype
from tilewright.ir import Dim, Expr
from tilewright.ir.shapes import format_shape, is_one, product
from tilewright.ops import pointwise as pw
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.movement import expand_dims, reshape, squeeze, swap_last_axes
from tilewright.ops.products import Contraction, Index, IndexMap
from tilewright.ops.properties import (
    Application,
    Arrangement,
    Backward,
    Channels,
    Magnitude,
    Properties,
    TensorLike,
    never,
)
from tilewright.ops.reductions import reduce_max, softmax, sum_to
from tilewright.ops.rules import Requirements, accumulator, broadcast_indices, same_dtype
from tilewright.te import Tensor, compute


def describe_matmul(call: Application) -> Contraction:
    a, b = call.operands[:2]
    *outer, row, column = map(Index, call.output.shape)
    inner = Index(b.shape[-2])
    left, result = IndexMap(*outer[len(outer) + 2 - a.ndim :], row, inner), IndexMap(*outer, row, column)
    if all(map(is_one, b.shape[:-2])):  # the products share their right factor, so they are the rows of one
        batch, rows, right = [], [*outer, row], IndexMap(*[()] * (b.ndim - 2), inner, column)
    else:
        batch, rows, right = outer, [row], IndexMap(*outer[len(outer) + 2 - b.ndim :], inner, column)
    return Contraction(batch=batch, rows=rows, column=column, inner=inner, left=left, right=right, result=result)


def _matmul_gradient(call: Backward, position: int) -> TensorLike:
    g = call.cotangent
    a, b = (pw.cast(x, dtype=g.dtype) for x in call.operands)
    wide = accumulator(g.dtype)
    if position == 0:
        return sum_to(matmul(g, swap_last_axes(b), out_dtype=wide), a.shape)
    if all(map(is_one, b.shape[:-2])):  # the batch is then more depth for one product
        a, g = (reshape(x, shape=(product(x.shape[:-1]), x.shape[-1])) for x in (a, g))
        return reshape(matmul(swap_last_axes(a), g, out_dtype=wide), shape=b.shape)
    return sum_to(matmul(swap_last_axes(a), g, out_dtype=wide), b.shape)


@operator(
    Kind.HEAVY,
    Properties(
        contraction=describe_matmul,
        arrangement=Arrangement.ROW_MAJOR,
        takes_weights=lambda call: all(map(is_one, call.operands[1].shape[:-2])),
        channels=Channels(of_result=-1, of_weights=-1),
        magnitude=Magnitude.PRODUCT,
        factors=2,
        keeps_wide_sums=True,
        gradient=_matmul_gradient,
    ),
)
def matmul(a: Tensor, b: Tensor, *, out_dtype: str | None = None) -> Tensor:
    """The product over the last two axes; those before them broadcast."""
    dtype = as_dtype(out_dtype) if out_dtype else same_dtype(a, b)
    requires = Requirements()
    message = f"can't multiply matrices of shapes {format_shape(a.shape)} and {format_shape(b.shape)}"
    requires.that(a.ndim >= 2 and b.ndim >= 2, message)
    depth = requires.equal(a.shape[-1], b.shape[-2], message)
    batch = requires.broadcast(a.shape[:-2], b.shape[:-2])

    def element(*i: Expr) -> Expr:
        k = te.reduce_axis(depth)
        left = a[(*broadcast_indices(a.shape[:-2], i[:-2]), i[-2], k)]
        right = b[(*broadcast_indices(b.shape[:-2], i[:-2]), k, i[-1])]
        return ir.cast(te.sum(ir.cast(left, accumulator(dtype)) * ir.cast(right, accumulator(dtype)), k), dtype)

    return compute((*batch, a.shape[-2], b.shape[-1]), element, "matmul", requires)


def dot(a: AnyTensor, b: AnyTensor, multiply: Callable[[AnyTensor, AnyTensor], AnyTensor] = matmul) -> AnyTensor:
    """NumPy's matmul, in which either operand may be a vector."""
    result = multiply(expand_dims(a, [0]) if a.ndim == 1 else a, expand_dims(b, [1]) if b.ndim == 1 else b)
    added = [axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1]
    return squeeze(result, added) if added else result


def _attention_flops(call: Application) -> Dim:
    (*_, depth, keys), width = call.operands[1].shape, call.output.shape[-1]
    return 2 * product(call.output.shape[:-1]) * keys * (depth + width)


@operator(
    Kind.HEAVY,
    Properties(
        flops=_attention_flops,
        arrangement=Arrangement.LIKE_FIRST,
        takes_weights=never,
        magnitude=Magnitude.PRODUCT,
        factors=3,  # the masks have no bearing on the size of the result
        reread=lambda call: [x for x in call.operands if x is not call.operands[0]],
    ),
)
def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    seen: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float,
    fill: float = -math.inf,
    zero_rows: Literal["blind", "nan"] | None = None,
    skips_hidden: bool = False,
) -> Tensor:
    """softmax(where(seen, queries @ keys * scale, fill) + bias) @ values, with the keys in the columns of `keys`.

    `zero_rows` says which rows of weights are zero rather than NaN: the "blind" ones, whose scores are all minus
    infinity, or all that would be "nan". If it `skips_hidden`, a kernel need not read the values of keys that aren't
    seen, which matters only if those aren't finite.
    """
    wide = accumulator(same_dtype(queries, keys, values))
    query_scale, product_scale = split_scale(scale)
    scaled = pw.multiply(pw.cast(queries, dtype=wide), query_scale)
    scores = pw.multiply(matmul(scaled, keys, out_dtype=wide), product_scale)
    if seen is not None:
        scores = pw.where(seen, scores, fill)
    if bias is not None:
        scores = pw.add(scores, pw.cast(bias, dtype=wide))
    weights = safe_softmax(scores) if zero_rows == "blind" else softmax(scores)
    if zero_rows == "nan":
        weights = pw.where(pw.isnan(weights), 0.0, weights)
    return matmul(weights, values, out_dtype=values.dtype)


def split_scale(scale: float) -> tuple[float, float]:
    """The factors for the queries and for their products with the keys. Neither overflows unless the score does."""
    return (scale, 1.0) if abs(scale) <= 1 else (1.0, scale)


def safe_softmax(x: AnyTensor, axis: int = -1) -> AnyTensor:
    """Zeros where all along the axis is minus infinity."""
    blind = pw.equal(reduce_max(x, axes=axis, keepdims=True), -math.inf)
    return pw.where(blind, 0, softmax(x, axis=axis))
