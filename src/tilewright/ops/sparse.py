"""Products with a sparse matrix."""

from __future__ import annotations

from tilewright import ir, te
from tilewright.errors import Error
from tilewright.ir import Expr, as_index
from tilewright.ir.intrinsics import checked_index
from tilewright.ir.shapes import format_shape
from tilewright.ops.definition import Kind, operator
from tilewright.ops.rules import Requirements, same_dtype, widen
from tilewright.te import Tensor, compute

__all__ = ["sparse_matmul"]


@operator(Kind.HEAVY)
def sparse_matmul(x: Tensor, blocks: Tensor, columns: Tensor, starts: Tensor) -> Tensor:
    """`x @ sparse.T`. Row n of blocks has those from `starts[n]` up to `starts[n + 1]`, in their `columns`."""
    dtype, requires = same_dtype(x, blocks), Requirements()
    if (blocks.ndim, columns.ndim, starts.ndim) != (3, 1, 1) or x.ndim == 0:
        shapes = ", ".join(format_shape(part.shape) for part in (blocks, columns, starts))
        raise Error(f"tensors of the shapes {shapes} are not the blocks, columns and row starts of a sparse matrix")
    count, height, width = blocks.shape
    requires.equal(count, columns.shape[0], "a sparse matrix needs a column for each of its entries")
    requires.that(x.shape[-1] >= width, "the dense matrix is narrower than a block of the sparse one")

    def element(*i: Expr) -> Expr:
        begin, end = (ir.clamp(as_index(starts[i[-1] // height + n]), 0, count) for n in (0, 1))
        step = te.reduce_axis(ir.maximum(end - begin, 0) * width)
        block, within = begin + step // width, step % width
        column = checked_index(as_index(columns[block]), x.shape[-1] // width) * width + within
        term = widen(blocks[block, i[-1] % height, within]) * widen(x[(*i[:-1], column)])
        return ir.cast(te.sum(term, step), dtype)

    return compute((*x.shape[:-1], (starts.shape[0] - 1) * height), element, "sparse_matmul", requires)
