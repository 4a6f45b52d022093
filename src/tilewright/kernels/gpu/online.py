"""What the GPU kernels for attention share. They meet the keys a step at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.dtype import FLOAT32
from tilewright.ir import Buffer, Builder, Dim, Expr, Loop, as_dim, as_index, minimum, select
from tilewright.ir.intrinsics import isnan
from tilewright.ir.shapes import product, ravel, smaller
from tilewright.ir.summation import Blocks, carry
from tilewright.kernels.attention import Attention, element
from tilewright.kernels.recorder import Recorder


class RunningSums:
    """A thread's weighted `sums`, and for each of its queries the largest score so far and the total of the weights.

    `row_of` gives the query of an element of `sums`.
    """

    def __init__(self, b: Builder, shape: Sequence[int], rows: int, row_of: Callable[[Sequence[Expr]], Expr]) -> None:
        self.b, self.row_of = b, row_of
        self.sums = filled(b, "sums", shape, 0.0)
        self.peaks, self.totals = filled(b, "peaks", [rows], -math.inf), filled(b, "totals", [rows], 0.0)

    def carry(
        self,
        recorder: Recorder,
        place: Sequence[Expr],
        grid: Sequence[Dim],
        step: Expr,
        steps: Dim,
        blocks: Blocks,
        weight: Callable[[Expr, Expr], Expr],
        most: Dim | None = None,
    ) -> None:
        """Ends a step. Long sums are carried into memory after each block of steps, and are whole again after the last.

        `place` is this block and thread, of `grid`. `weight(score, peak)` is exp(score - peak).
        Totals in registers would crowd the kernel at every length, where these cost a short one nothing.
        If the count of the `steps` comes from data, `most` is its limit.
        """
        most = steps if most is None else most
        if not blocks.are_needed(FLOAT32, most):
            return
        b, (block, thread), rows = self.b, place, self.peaks.shape[0]
        used_blocks = as_dim(grid[0] * smaller(as_dim(most // (blocks.plain + 1)), 1))
        memory = recorder.temporary("carried", FLOAT32, [used_blocks, 2 * rows + product(self.sums.shape), grid[1]])
        is_first, is_last = step < blocks.size, step.equal(steps - 1)

        def move(slot: Expr, running: Expr, shrink: Expr) -> None:
            total = b.variable("total", select(is_first, 0.0, memory[block, slot, thread] * shrink))
            carry(b, total, running)
            b.store(memory[block, slot, thread], total)
            b.store(running, select(is_last, total + running, running))

        with b.if_((as_index(steps) > blocks.plain) & (blocks.end_at(step) | is_last)):
            shrinks = b.allocate("shrinks", FLOAT32, [rows])
            with b.loop(rows, "row", Loop.UNROLLED) as row:
                b.store(shrinks[row], weight(memory[block, row, thread], self.peaks[row]))
                b.store(memory[block, row, thread], self.peaks[row])
                move(rows + row, self.totals[row], shrinks[row])
            with b.loops(self.sums.shape, kind=Loop.UNROLLED) as at:
                move(2 * rows + ravel(at, self.sums.shape), self.sums[tuple(at)], shrinks[self.row_of(at)])


def filled(b: Builder, name: str, shape: Sequence[int], value: float) -> Buffer:
    registers = b.allocate(name, FLOAT32, shape)
    with b.loops(shape, kind=Loop.UNROLLED) as at:
        b.store(registers[tuple(at)], value)
    return registers


def weigh_by_zero(
    b: Builder, attention: Attention, head: Sequence[Expr], total: Expr, results: Buffer, first: Expr
) -> None:
    """Redoes a query's results from the column `first` on, if its weights are NaN and are to count as zero.

    A result is then zero, unless its column of the values holds a NaN or an infinity.
    """
    if not attention.zeroes_nan_rows:
        return
    with b.if_(isnan(total)):
        with b.loop(results.shape[0], "lane", Loop.UNROLLED) as lane:
            b.store(results[lane], 0)
        with b.loop(attention.key_count, "key", Loop.ROLLED) as key:
            with b.loop(results.shape[0], "lane", Loop.UNROLLED) as lane:
                column = minimum(first + lane, attention.values.shape[-1] - 1)
                b.store(results[lane], results[lane] + element(attention.values, head, key, column) * 0.0)
