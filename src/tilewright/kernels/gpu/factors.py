"""A GEMM's factors as the matrices that a block moves to shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.graph import Value
from tilewright.ir import Expr
from tilewright.ir.shapes import is_static, product, unravel
from tilewright.kernels.gemm import Gemm
from tilewright.kernels.gpu.staging import Matrix, matrix_of, nearest_axis
from tilewright.kernels.operand import Operand
from tilewright.ops.products import IndexMap


class Factors:
    """They are `rows` by `depth`, and `depth` by the columns. The depth runs in the order of the left one's memory."""

    def __init__(self, gemm: Gemm) -> None:
        self._gemm, self._x, self._w = gemm, gemm.left.operand, gemm.right.operand
        self.rows, self.depth = product(gemm.rows), product([gemm.inner, *gemm.taps])
        self._planar = bool(gemm.window) and nearest_axis(self._x) != gemm.left.map.axis_of(gemm.loops.inner)
        self.packs_right = self._w.is_constant and is_static(self._w.shape)

    def left(self, batch: Sequence[Expr]) -> Matrix:
        gemm, shape = self._gemm, (self.rows, self.depth)
        if not gemm.window:

            def read(at: Sequence[Expr]) -> Expr:
                return gemm.left_element(at[:-2], unravel(at[-2], gemm.rows), at[-1])

            return matrix_of(Operand(self._x.dtype, (*gemm.batch, *shape), read), batch)

        def element(row: Expr, k: Expr) -> Expr:
            return gemm.left_or_zero(batch, unravel(row, gemm.rows), *self._split(k))

        along_rows = self._planar and max(gemm.taps) == 1
        return Matrix(element, self._x.dtype, shape, 0 if along_rows else 1, run=1 if self._planar else gemm.inner)

    def right(self, batch: Sequence[Expr]) -> Matrix:
        gemm, shape = self._gemm, (self.depth, self._gemm.columns)

        def element(k: Expr, column: Expr) -> Expr:
            return gemm.right_element(gemm.matrix(batch), *self._split(k), column)

        if gemm.window:
            return Matrix(element, self._w.dtype, shape, along=0, run=self.depth if max(gemm.taps) == 1 else 1)
        along = 0 if nearest_axis(self._w) == gemm.right.map.axis_of(gemm.loops.inner) else 1
        return Matrix(element, self._w.dtype, shape, along, run=shape[along])

    def arrange(self, weights: Value) -> Value:
        """A constant right factor in the shape (matrices, depth, columns)."""
        gemm = self._gemm
        layout = IndexMap(gemm.matrix_loops, gemm.depth_loops(planar=self._planar), gemm.loops.column)
        return gemm.right.arrange(weights, layout)

    def _split(self, k: Expr) -> tuple[Expr, Sequence[Expr]]:
        """The inner index and the taps at a point of the depth."""
        if not self._gemm.window:
            return k, ()
        at = unravel(k, [index.extent for index in self._gemm.depth_loops(planar=self._planar)])
        return (at[0], at[1:]) if self._planar else (at[-1], at[:-1])
