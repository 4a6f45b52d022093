"""Matrix products as contractions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.graph import Value
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Expr
from tilewright.ir.shapes import is_one, product, same_size, unravel
from tilewright.kernels.cpu.blocking import LeftCosts
from tilewright.kernels.cpu.contraction import Contraction, Left, Rows
from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.fused import Fused
from tilewright.kernels.operand import Operand
from tilewright.ops.rules import broadcast_indices


def gives_dot_products(fused: Fused, machine: Machine) -> bool:
    """Whether lanes are better along the depth: a tile would use one lane, or pack the right operand for one row."""
    (x, w), lanes = fused.operands, machine.lanes(fused.dtype)
    thin = is_one(fused.shape[-1]) or (is_one(fused.shape[-2]) and not w.is_constant and _rows_are_apart(fused))
    if not (thin and fused.dtype.is_float and typical(x.shape[-1]) >= 4 * lanes):
        return False
    return is_one((x.strides() or [0])[-1]) and is_one((w.strides() or [0, 0])[-2])


def _rows_are_apart(fused: Fused) -> bool:
    return same_size(product(fused.operands[1].shape[:-2]), product(fused.shape[:-2]))


class Matmul(Contraction):
    def __init__(self, fused: Fused, machine: Machine) -> None:
        super().__init__(fused, machine)
        depth, strides = self.w.shape[-2], self.x.strides()
        # If all products share their right operand, they are the rows of one.
        split = 0 if all(map(is_one, self.w.shape[:-2])) else len(fused.shape) - 2
        self.batch, self.row_shape = fused.shape[:split], fused.shape[split:-1]
        self.rows, self.depth, self.columns = product(self.row_shape), (depth,), fused.shape[-1]
        self.matrices = None if self.batch else ()
        contiguous = strides is not None and (is_one(strides[-1]) or is_one(depth))
        self.in_place = contiguous and self.is_read_in_place(depth)
        matrices = Operand(self.x.dtype, (*self.batch, self.rows, depth), lambda i: self._element(i[:-2], *i[-2:]))
        self.linear_rows = not self.in_place or matrices.strides() is not None
        self.left_costs = LeftCosts(
            typical(depth) * self.arithmetic.left.bytes, staging_cycles=0.2 * (not self.in_place)
        )

    def _element(self, batch: Sequence[Expr], row: Expr, k: Expr) -> Expr:
        return self.x[(*broadcast_indices(self.x.shape[:-1], [*batch, *unravel(row, self.row_shape)]), k)]

    def left(self, b: Builder, rows: Rows) -> Left:
        if self.in_place:
            return lambda row, k: self._element(rows.batch, row, k[0])
        return self.copy_rows(b, rows, lambda row, k: self._element(rows.batch, row, k))

    def right(self, matrix: Sequence[Any]) -> Operand:
        batch = matrix or [0] * (len(self.w.shape) - 2)
        terms = self.arithmetic.terms

        def word(at: Sequence[Expr]) -> Expr:
            return self.arithmetic.word([self.w[(*batch, at[1] * terms + n, at[0])] for n in range(terms)])

        return Operand(self.arithmetic.sums if terms > 1 else self.w.dtype, (self.columns, *self.steps), word)

    def step_of(self, point: Sequence[Expr]) -> Expr:
        return point[0]

    def arrange(self, weights: Value) -> Value:
        return weights if self.batch else ops.reshape(weights, shape=self.w.shape[-2:])

    def right_batch(self, batch: Sequence[Expr]) -> Sequence[Any]:
        return broadcast_indices(self.w.shape[:-2], batch) if self.batch else ()

    def store(self, b: Builder, batch: Sequence[Expr], row: Expr, column: Expr, total: Expr) -> None:
        self.fused.store(b, [*batch, *unravel(row, self.row_shape), column], total)
