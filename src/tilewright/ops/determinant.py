"""Determinants, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

from tilewright import ir
from tilewright.errors import Error
from tilewright.ir import Expr
from tilewright.ir.shapes import format_shape, same_size
from tilewright.ops import pointwise as pw
from tilewright.ops.contraction import diagonal
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.indexing import position
from tilewright.ops.movement import slice_axis, squeeze
from tilewright.ops.reductions import arg_extreme, reduce_prod
from tilewright.ops.rules import accumulator
from tilewright.te import Tensor, compute

__all__ = ["determinant"]


def determinant(x: AnyTensor) -> AnyTensor:
    """Of the last two axes. Every step has the same shapes, so all share their kernels."""
    if x.ndim < 2 or not isinstance(x.shape[-1], int) or not same_size(*x.shape[-2:]):
        raise Error(f"a determinant needs square matrices of a fixed size, not the shape {format_shape(x.shape)}")
    matrix = pw.cast(x, dtype=accumulator(x.dtype))
    for _ in range(x.shape[-1]):
        column = squeeze(slice_axis(matrix, -1, 0, 1), [-1])
        matrix = _eliminate(matrix, arg_extreme(pw.absolute(column), axis=-1, largest=True))
    return pw.cast(reduce_prod(diagonal(matrix, sources=(*range(x.ndim - 1), x.ndim - 2)), axes=-1), dtype=x.dtype)


@operator(Kind.HEAVY)
def _eliminate(x: Tensor, pivot_rows: Tensor) -> Tensor:
    """A matrix of the same determinant: what is left once the first column is cleared, then the pivot in the corner."""
    last = x.shape[-1] - 1

    def element(*i: Expr) -> Expr:
        *n, row, column = i
        chosen = position(pivot_rows[n], last + 1)
        pivot, source = x[(*n, chosen, 0)], ir.select(chosen.equal(row + 1), 0, row + 1)
        factor = ir.select(pivot.equal(0), 0, x[(*n, source, 0)] / pivot)
        corner = ir.select(row.equal(column), ir.select(chosen.equal(0), pivot, -pivot), 0)
        rest = x[(*n, source, column + 1)] - factor * x[(*n, chosen, column + 1)]
        return ir.if_then_else((row < last) & (column < last), rest, corner)

    return compute(x.shape, element, "eliminate")
