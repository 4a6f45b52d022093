"""Matrix products as contractions."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ops
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Expr
from tilewright.ir.shapes import is_one, product, unravel
from tilewright.kernels.cpu import contraction
from tilewright.kernels.cpu.contraction import Contraction, Left, Rows
from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.fused import Fused, Operand
from tilewright.ops.rules import accumulator, broadcast_indices


def build(fused: Fused, machine: Machine) -> None:
    a, w = fused.operands
    dtype, depth = accumulator(fused.dtype), w.shape[-2]
    # If all products share their right operand, they are the rows of one.
    split = 0 if all(map(is_one, w.shape[:-2])) else len(fused.shape) - 2
    batch_shape, row_shape = fused.shape[:split], fused.shape[split:-1]

    def element(batch: Sequence[Expr], row: Expr, k: Expr) -> Expr:
        return a[(*broadcast_indices(a.shape[:-1], [*batch, *unravel(row, row_shape)]), k)]

    matrices = Operand(a.dtype, (*batch_shape, product(row_shape), depth), lambda i: element(i[:-2], i[-2], i[-1]))
    strides = a.strides()
    in_place = a.dtype is dtype and strides is not None and (is_one(strides[-1]) or is_one(depth))

    def left(b: Builder, rows: Rows) -> Left:
        if in_place:
            return lambda row, k: element(rows.batch, row, k[0])
        return contraction.copy_rows(b, machine, dtype, rows, depth, lambda row, k: element(rows.batch, row, k))

    def right_batch(batch: Sequence[Expr]) -> Sequence[Expr]:
        return broadcast_indices(w.shape[:-2], batch) if split else ()

    problem = Contraction(
        "matmul",
        dtype,
        batch_shape,
        product(row_shape),
        (depth,),
        fused.shape[-1],
        left,
        right=w,
        arrange=lambda weights: weights if split else ops.reshape(weights, shape=w.shape[-2:]),
        read_right=lambda batch, k, column: w[(*(right_batch(batch) or [0] * (len(w.shape) - 2)), k[0], column)],
        right_batch=right_batch,
        store=lambda b, batch, row, column, total: fused.store(b, [*batch, *unravel(row, row_shape), column], total),
        costs={"row_bytes": typical(depth) * dtype.bytes, "staging_cycles": 0 if in_place else 0.2},
        linear_rows=not in_place or matrices.strides() is not None,
    )
    contraction.build(fused, machine, problem, contraction.choose(problem, machine))
