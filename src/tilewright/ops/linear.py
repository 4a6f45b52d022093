"""Matrix products, and attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import ir, te
from tilewright.dtype import as_dtype
from tilewright.ir import Expr
from tilewright.ir.shapes import format_shape
from tilewright.ops import pointwise as pw
from tilewright.ops.definition import Kind, operator
from tilewright.ops.movement import expand_dims, squeeze
from tilewright.ops.reductions import softmax
from tilewright.ops.rules import Requirements, accumulator, broadcast_indices, same_dtype
from tilewright.te import Tensor, compute


@operator(Kind.HEAVY)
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


def dot(a: Any, b: Any, product: Callable[[Any, Any], Any] = matmul) -> Any:
    """NumPy's matmul, in which either operand may be a vector."""
    result = product(expand_dims(a, [0]) if a.ndim == 1 else a, expand_dims(b, [1]) if b.ndim == 1 else b)
    added = [axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1]
    return squeeze(result, added) if added else result


@operator(Kind.HEAVY)
def attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, *, scale: float, zero_nans: bool = False
) -> Tensor:
    """softmax(queries @ keys * scale + mask) @ values, with the keys in the columns of `keys`.

    With `zero_nans`, a row of weights that would be NaN, as a wholly masked one is, counts as zero.
    """
    wide = accumulator(same_dtype(queries, keys, values))
    scores = pw.multiply(matmul(queries, keys, out_dtype=wide), scale)
    weights = softmax(scores if mask is None else pw.add(scores, pw.cast(mask, dtype=wide)))
    if zero_nans:
        weights = pw.where(pw.isnan(weights), 0.0, weights)
    return matmul(weights, values, out_dtype=values.dtype)
