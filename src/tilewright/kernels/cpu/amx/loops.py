"""The loops around the micro-kernel. A tile's epilogue runs between the next one's steps, on units that they spare."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.ir import Buffer, Builder, Dim, Expr, as_index, minimum
from tilewright.ir.expr import Load, address
from tilewright.ir.intrinsics import prefetch
from tilewright.ir.shapes import ceil_div, product, ravel
from tilewright.kernels.cpu.amx.operands import TileGemm
from tilewright.kernels.cpu.amx.tile import Factor, Multiplier, Step, multiplier
from tilewright.kernels.cpu.contraction import Left, Loops, Rows
from tilewright.kernels.cpu.machine import Spans, share
from tilewright.kernels.cpu.tile import CACHE_LINE


@dataclass(frozen=True)
class _Place:
    """A tile of the result: its number down the rows, its panel, and where that panel's words start."""

    number: Expr
    panel: Expr
    words: Buffer
    start: Expr


class TileLoops(Loops):
    problem: TileGemm

    def emit(self, b: Builder, batch: Sequence[Expr], row_split: Dim, column_split: Dim) -> None:
        problem, blocking, tile = self.problem, self.blocking, self.tile
        first, count = share(self.row_tiles, self.row_splits, row_split)
        first_row, end_row = first * tile.rows, minimum((first + count) * tile.rows, problem.rows)
        left = problem.left(b, Rows(batch, first_row, end_row - first_row, blocking.block_tiles * tile.rows))
        first_panel, panels = share(self.panels, blocking.column_splits, column_split)
        with multiplier(b, problem.instruction, tile, problem.step_words) as unit:
            if blocking.rows_inside:
                with self._each_panel(b, batch, column_split) as columns:
                    self._run(unit, batch, left, count, lambda n: _Place(first + n, *columns))
                return
            assert self.weights is not None
            weights = self.weights

            def place(n: Expr) -> _Place:
                panel = first_panel + n % panels
                start = ravel([*problem.right_batch(batch), panel], weights.counts) * self.panel_words
                return _Place(first + n // panels, panel, weights.words, start)

            self._run(unit, batch, left, count * panels, place)

    def _run(
        self, unit: Multiplier, batch: Sequence[Expr], left: Left, count: Expr, place: Callable[[Expr], _Place]
    ) -> None:
        """For `count` tiles. There is one more turn, for the last one's epilogue."""
        b, problem, tile = unit.b, self.problem, self.tile
        steps = problem.tile_steps
        sums = b.allocate("sums", problem.arithmetic.sums, [tile.rows, tile.columns])
        each = ceil_div(tile.rows, product(steps))
        with b.loop(count + 1, "tile") as n, unit.summing(steps, sums) as at:
            step = ravel(at, steps)
            with b.if_(n < count):
                unit.step(at, *self._factors(left, place(n)))
                self._prefetch(b, batch, place(n), n, count, step)
            with b.if_(n > 0), b.loop(minimum(as_index(each), tile.rows - step * each), "row") as row:
                self._finish(b, batch, place(n - 1), sums, step * each + row)

    def _first_row(self, place: _Place) -> Expr:
        """A last tile that is read in place is moved back to fit."""
        return (
            Spans(self.problem.rows, self.tile.rows).start(place.number)
            if self.problem.in_place
            else place.number * self.tile.rows
        )

    def _factors(self, left: Left, place: _Place) -> tuple[Factor, Factor]:
        problem, tile = self.problem, self.tile

        def left_at(at: Step, row: int) -> Expr:
            return left(
                self._first_row(place) + row, [*at[:-1], at[-1] * problem.step_words * problem.arithmetic.terms]
            )

        def right_at(at: Step, vector: int) -> Expr:
            word = ravel(at, problem.tile_steps) * problem.step_words
            return place.words[place.start + word * tile.columns + vector * tile.lanes]

        # Rows that no other tap reads pass by the panel, which can then stay in the first cache.
        streams_rows = self.blocking.rows_inside and len(problem.depth) == 1
        return Factor(left_at, problem.row_stride, streams_rows), Factor(right_at, tile.columns)

    def _prefetch(self, b: Builder, batch: Sequence[Expr], place: _Place, n: Expr, count: Expr, step: Expr) -> None:
        """Each of the tiles that use a panel fetches a part of the next."""
        source = self._source_of(batch, place.panel) if self.weights is None else place.words[place.start]
        if not (self.blocking.rows_inside and isinstance(source, Load)):
            return
        line = CACHE_LINE // source.dtype.bytes
        panel = self.panel_words * 4 // source.dtype.bytes
        lines = math.ceil(self.problem.step_words * self.tile.columns * 4 / CACHE_LINE / self.blocking.block_tiles)
        first = source.index + panel + (n * product(self.problem.tile_steps) + step) * lines * line
        with b.unroll(lines, "line") as offset:
            b.evaluate(prefetch(address(source.buffer, first + offset * line), 2))

    def _finish(self, b: Builder, batch: Sequence[Expr], place: _Place, sums: Buffer, offset: Expr) -> None:
        """One row's epilogue."""
        problem, tile, row = self.problem, self.tile, self._first_row(place) + offset
        with b.if_((row < problem.rows) & problem.holds_result(row)), b.unroll(tile.vectors, "vector") as vector:
            with self.spans.vector(b, self._span(place.panel, vector)) as (column, lane):
                problem.store(b, batch, row, column, sums[offset, vector * tile.lanes + lane])
