"""The loops around the micro-kernel that matrix products and direct convolutions share."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright import ops
from tilewright.dtype import DType
from tilewright.graph import Value
from tilewright.graph.nodes import typical
from tilewright.ir import (
    Analyzer,
    Buffer,
    Builder,
    Dim,
    Expr,
    Load,
    as_index,
    cast,
    const,
    equal,
    if_then_else,
    minimum,
    select,
)
from tilewright.ir.shapes import Shape, ceil_div, product, ravel, round_up, same_size, unravel
from tilewright.kernels.cpu import blocking as costs
from tilewright.kernels.cpu import pairs
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.blocking import Blocking, LeftCosts, Problem
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, parallel_loops, share
from tilewright.kernels.cpu.packing import LiveColumns, pack_columns
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.gemm import Gemm, reshaped
from tilewright.kernels.operand import Indices, Operand
from tilewright.kernels.recorder import Recorder
from tilewright.ops.products import IndexMap

Left: TypeAlias = Callable[[Expr, Sequence[Expr]], Expr]
"""The left operand's element at a row and a point of the depth."""
_MOST_STREAMS = 4


@dataclass(frozen=True)
class Rows:
    """The rows of one task: `count` from `first` on, which is at most `most`."""

    batch: Sequence[Expr]
    first: Expr
    count: Expr
    most: int


@dataclass(frozen=True)
class Panels:
    """The words of a packed right operand. It has `counts` panels along each axis."""

    words: Buffer
    counts: Shape


class TiledGemm(abc.ABC):
    """A GEMM as the micro-kernel walks it. A subclass says how the left factor is read.

    Its `batch` is the first `outer_rows` of the GEMM's rows, then the GEMM's own. Its `depth` may be a nest of loops.
    """

    depth: Shape
    planar = False
    """Whether the taps are the inner loops of the depth."""
    outer_rows = 0
    matrices: Shape | None
    """The batch of the right factor, if a launch of its own may pack it."""
    left_costs: LeftCosts
    linear_rows: bool
    """Whether rows lie at even steps, so that one pointer serves a whole tile."""
    narrow: DType | None = None
    """The 16-bit type that constant weights stay in, to be widened where they are read."""
    strips: Operand | None = None
    """The weights, if the graph has packed them already (`ops/strips.py`)."""

    def __init__(self, gemm: Gemm, machine: Machine, arithmetic: Arithmetic | None = None) -> None:
        self.gemm, self.machine, self.arithmetic = gemm, machine, arithmetic or Arithmetic.of(gemm, machine.target)
        self.x, self.w, self.columns = gemm.left.operand, gemm.right.operand, gemm.columns
        self.channels = gemm.inner
        """The inner extent, with any padding that both factors are given."""

    @abc.abstractmethod
    def left(self, b: Builder, rows: Rows) -> Left:
        """Gives a task its left operand, which it may first copy to somewhere nearer."""

    @functools.cached_property
    def batch(self) -> Shape:
        return (*self.gemm.rows[: self.outer_rows], *self.gemm.batch)

    @functools.cached_property
    def rows(self) -> Dim:
        return product(self.gemm.rows[self.outer_rows :])

    def locate(self, batch: Sequence[Expr], row: Expr) -> tuple[Sequence[Expr], list[Expr]]:
        """The GEMM's own batch and rows."""
        outer = self.outer_rows
        return batch[outer:], [*batch[:outer], *unravel(row, self.gemm.rows[outer:])]

    def element(self, batch: Sequence[Expr], row: Expr, inner: Expr, taps: Indices | None = None) -> Expr:
        """Of the left factor, where it lies."""
        own, at = self.locate(batch, row)
        return self.gemm.left_element(own, self.gemm.source(at, taps or [0] * len(self.gemm.taps)), inner)

    def rows_are_linear(self) -> bool:
        shape = (*self.batch, self.rows, self.gemm.inner)
        return Operand(self.x.dtype, shape, lambda i: self.element(i[:-2], i[-2], i[-1])).strides() is not None

    def right(self, matrix: Indices) -> Operand:
        """One matrix of a right factor that is not constant, as words of the shape (columns, steps, *taps)."""
        gemm = self.gemm

        def element(at: Sequence[Expr]) -> Expr:
            column, inner, *taps = at
            exists = const(True) if same_size(self.channels, gemm.inner) else inner < gemm.inner
            return if_then_else(exists, gemm.right_element(matrix, inner, taps, column), const(0, self.w.dtype))

        return self.arithmetic.in_words(Operand(self.w.dtype, (self.columns, self.channels, *gemm.taps), element))

    def step_of(self, point: Sequence[Expr]) -> Expr:
        """The number of the step that takes the words of `right` at (step, *taps)."""
        inner, taps = ceil_div(self.channels, self.arithmetic.terms), self.gemm.taps
        return ravel(point, [inner, *taps]) if self.planar else ravel([*point[1:], point[0]], [*taps, inner])

    def arrange(self, weights: Value) -> Value:
        """A constant right factor in the shape (*its own batch, *depth, columns)."""
        gemm = self.gemm
        layout = IndexMap(*gemm.matrix_loops, gemm.depth_loops(planar=self.planar), gemm.loops.column)
        return reshaped(gemm.right.arrange(weights, layout), [*gemm.matrices, *self.depth, self.columns])

    def right_batch(self, batch: Sequence[Expr]) -> Indices:
        return self.gemm.matrix(batch[self.outer_rows :])

    def store(self, b: Builder, batch: Sequence[Expr], row: Expr, column: Expr, total: Expr) -> None:
        self.gemm.store(b, *self.locate(batch, row), column, total)

    @property
    def steps(self) -> Shape:
        """The depth in steps of the micro-kernel. The last may reach past the end, where the weights are zero."""
        return (*self.depth[:-1], ceil_div(self.depth[-1], self.arithmetic.terms))

    def is_read_in_place(self, run: Dim) -> bool:
        """Whether the micro-kernel can take the left operand's own memory, in contiguous runs of this length."""
        whole_steps = self.arithmetic.terms == 1 or (isinstance(run, int) and run % self.arithmetic.terms == 0)
        return self.x.dtype is self.arithmetic.left and whole_steps

    def copy_rows(self, b: Builder, rows: Rows) -> Left:
        """Computes a task's block of the left operand into its own memory."""
        dtype, (depth,) = self.arithmetic.left, self.depth
        spans, padded = Spans.of(depth, self.machine.copy_lanes(self.x.dtype)), round_up(depth, self.arithmetic.terms)
        block = b.allocate("block", dtype, [rows.most, padded], strides=[micro.uncrowded(padded, dtype), 1])
        with b.loop(rows.count, "row") as row, b.loop(spans.count) as span, spans.vector(b, span) as (k, _):
            b.store(block[row, k], cast(self.element(rows.batch, rows.first + row, k), dtype))
        if self.arithmetic.takes_pairs:  # it branches on whole words
            with b.loop(rows.count, "row") as row, b.loop(padded - depth) as k:
                b.store(block[row, depth + k], 0)
        return lambda row, k: block[row - rows.first, k[0]]

    def live_columns(self, matrix: Indices) -> LiveColumns:
        lanes = Spans.of(self.columns, self.machine.lanes(self.arithmetic.sums)).width
        return LiveColumns(self.right(matrix), lanes)

    @functools.cached_property
    def sizes(self) -> Problem:
        spans = Spans.of(self.columns, self.machine.lanes(self.arithmetic.sums))
        problem = Problem(
            batch=max(1, typical(product(self.batch))),
            rows=max(1, typical(self.rows)),
            depth=max(1, typical(product(self.steps))),
            vectors=max(1, typical(spans.count)),
            lanes=spans.width,
            element_bytes=self.arithmetic.words.bytes,
            left=self.left_costs,
            most_rows=14 if self.linear_rows and isinstance(self.rows, int) else 8,
            rows_vary=not isinstance(self.rows, int),
            dot=self.arithmetic.instruction,
        )
        if self.arithmetic.takes_pairs:
            cycles = self.left_costs.staging_cycles + pairs.STAGING_CYCLES
            left = LeftCosts(4 * problem.depth, self.left_costs.halo_bytes, cycles)
            return replace(problem, left=left, most_rows=pairs.most_rows(problem.vectors))
        if self.w.is_constant or self.strips:
            return replace(problem, narrow_bytes=self.narrow.bytes) if self.narrow else problem
        first = self.live_columns(self.right_batch([as_index(0)] * len(self.batch)))
        matrices = 0 if self.matrices is None else typical(product(self.matrices))
        return replace(problem, packing_cycles=first.cycles, matrices=matrices)

    def candidates(self, machine: Machine | None = None) -> list[Blocking]:
        """Best first."""
        return costs.candidates(self.sizes, machine or self.machine)


def build(problem: TiledGemm, recorder: Recorder, blocking: Blocking) -> None:
    launch(Loops(problem, recorder, blocking), recorder)


def launch(loops: Loops, recorder: Recorder) -> None:
    b, problem, blocking = Builder(), loops.problem, loops.blocking
    grid = [*problem.batch, loops.row_splits]
    grid.insert(0 if blocking.columns_first else len(grid), blocking.column_splits)
    with b.parallel(product(grid)) as task:
        at = unravel(task, grid)
        column_split = at.pop(0 if blocking.columns_first else -1)
        loops.emit(b, at[:-1], at[-1], column_split)
    recorder.launch(b, problem.gemm.name, TILED)


class Loops:
    """A contraction under one blocking."""

    def __init__(self, problem: TiledGemm, recorder: Recorder, blocking: Blocking) -> None:
        self.problem, self.blocking, self.tile = problem, blocking, blocking.tile
        self.spans = Spans(problem.columns, self.tile.lanes)
        self.panels, self.row_tiles = (
            ceil_div(self.spans.count, self.tile.vectors),
            ceil_div(problem.rows, self.tile.rows),
        )
        self.row_splits = ceil_div(self.row_tiles, blocking.block_tiles)
        self.panel_words = product([*problem.steps, self.tile.columns])
        self.weights: Panels | None = None
        """None if each task packs its own."""
        if problem.strips:
            words = recorder.prepared(problem.strips, lambda strips: strips)
            words.shape, words.strides = (product(words.shape),), (1,)
            self.weights = Panels(words, (self.panels,))
        elif problem.w.is_constant:
            self.weights = self._pack_constants(recorder)
        elif costs.packs_first(problem.sizes, self.tile, blocking.block_tiles):
            self.weights = self._launch_packing(recorder)

    def emit(self, b: Builder, batch: Sequence[Expr], row_split: Dim, column_split: Dim) -> None:
        """One task's block of the result."""
        problem, blocking, tile = self.problem, self.blocking, self.tile
        first_tile, tile_count = share(self.row_tiles, self.row_splits, row_split)
        first_row, end_row = self._row(first_tile, 0), minimum((first_tile + tile_count) * tile.rows, problem.rows)
        left = problem.left(b, Rows(batch, first_row, end_row - first_row, blocking.block_tiles * tile.rows))
        if not self._may_be_one_row():
            self._multiply(b, batch, left, first_tile, tile_count, column_split)
            return
        with b.if_(equal(problem.rows, 1)):
            self._stream_row(b, batch, left, column_split)
        with b.else_():
            self._multiply(b, batch, left, first_tile, tile_count, column_split)

    def _may_be_one_row(self) -> bool:
        """Whether a dense layer has a symbolic number of rows, which is no multiple of anything."""
        rows, dense = self.problem.rows, not self.problem.gemm.window and self.weights is not None
        dense = dense and not self.problem.arithmetic.takes_blocks
        return dense and isinstance(rows, Expr) and math.gcd(*Analyzer().polynomial(rows).terms.values()) == 1

    def _stream_row(self, b: Builder, batch: Sequence[Expr], left: Left, column_split: Dim) -> None:
        """One row only waits for the weights. They come fastest as several streams, so it takes some panels at once."""
        assert self.weights is not None
        problem, tile, weights = self.problem, self.tile, self.weights
        fit = (problem.machine.target.registers - 4) // tile.vectors
        streams = max(1, min(_MOST_STREAMS, fit, typical(self.panels) // (2 * problem.machine.threads)))
        wide = Tile(1, streams * tile.vectors, tile.lanes)
        first, count = share(ceil_div(self.panels, streams), self.blocking.column_splits, column_split)
        with b.loop(count, "panels") as offset:

            def panel(vector: Expr) -> Expr:
                return minimum((first + offset) * streams + vector // tile.vectors, self.panels - 1)

            def left_at(row: Expr, k: Sequence[Expr]) -> Expr:
                return left(as_index(0), [*k[:-1], k[-1] * problem.arithmetic.terms])

            def right_at(k: Sequence[Expr], vector: Expr, lane: Expr) -> Expr:
                start = ravel([*problem.right_batch(batch), panel(vector)], weights.counts) * self.panel_words
                return self._word(
                    weights.words, start, panel(vector), ravel(k, problem.steps), vector % tile.vectors, lane
                )

            sums = micro.spill(b, wide, micro.multiply(b, wide, problem.arithmetic, problem.steps, left_at, right_at))
            with b.loop(wide.vectors, "vector") as vector:
                with self.spans.vector(b, self._span(panel(vector), vector % tile.vectors)) as (column, lane):
                    problem.store(b, batch, as_index(0), column, sums[0, vector, lane])

    def _multiply(
        self, b: Builder, batch: Sequence[Expr], left: Left, first_tile: Expr, tile_count: Expr, column_split: Dim
    ) -> None:
        problem, blocking, tile = self.problem, self.blocking, self.tile

        def left_of(number: Expr, row: Expr, k: Sequence[Expr]) -> Expr:
            return left(self._row(first_tile + number, row), [*k[:-1], k[-1] * problem.arithmetic.terms])

        small = None
        if problem.arithmetic.takes_pairs:
            small = pairs.SmallRows(b, tile, blocking.block_tiles, problem.steps)
            with b.loop(tile_count, "tile") as number:
                small.copy(number, functools.partial(left_of, number))

        def compute_tile(
            number: Expr, panel: Expr, right: Buffer, start: Expr, widened: Buffer | None = None, *, fills: bool = False
        ) -> None:
            """The tile that `fills` the `widened` panel does so as it goes, and the others read that."""

            left_at = functools.partial(small.element if small else left_of, number)

            def right_at(k: Sequence[Expr], vector: Expr, lane: Expr) -> Expr:
                if widened is None or fills:
                    return self._word(right, start, panel, ravel(k, problem.steps), vector, lane)
                return widened[ravel(k, problem.steps), vector, lane]

            def fill(k: Sequence[Expr]) -> None:
                assert widened is not None
                with b.unroll(tile.vectors, "vector") as vector, b.vectorize(tile.lanes) as lane:
                    # A lone tile keeps to the first step's place, which costs no traffic.
                    step = ravel(k, problem.steps) * select(tile_count > 1, as_index(1), 0)
                    b.store(widened[step, vector, lane], right_at(k, vector, lane))

            def finish(b: Builder, row: Expr, vector: Expr, total: Callable[[Expr], Expr]) -> None:
                with self.spans.vector(b, self._span(panel, vector)) as (column, lane):
                    problem.store(b, batch, self._row(first_tile + number, row), column, total(lane))

            ahead, source = None, self._source_of(batch, panel) if self.weights is None else right[start]
            is_in_words = self.weights is not None or problem.arithmetic.terms == 1
            if isinstance(source, Load) and blocking.rows_inside and is_in_words:
                here = source.buffer, source.index, product(problem.steps), tile, number
                if isinstance(problem.rows, int) and not (problem.narrow and blocking.block_tiles == 1):
                    ahead = micro.stream(*here, blocking.block_tiles)
                else:
                    ahead = micro.varying_stream(b, *here, tile_count)
            factors = left_at, right_at
            sums = micro.multiply(b, tile, problem.arithmetic, problem.steps, *factors, ahead, fill if fills else None)
            if small:
                small.add_excesses(number, sums, problem.arithmetic, functools.partial(self._word, right, start, panel))
            micro.finish(b, tile, sums, finish)

        if blocking.rows_inside and costs.widens_once(problem.sizes, blocking.block_tiles):
            with self._each_panel(b, batch, column_split) as columns, b.if_(tile_count > 0):
                shape = [product(problem.steps), tile.vectors, tile.lanes]
                widened = b.allocate("widened", problem.arithmetic.sums, shape)
                compute_tile(as_index(0), *columns, widened, fills=True)
                with b.loop(tile_count - 1, "tile") as number:
                    compute_tile(number + 1, *columns, widened)
        elif blocking.rows_inside:
            with self._each_panel(b, batch, column_split) as columns, b.loop(tile_count, "tile") as number:
                compute_tile(number, *columns)
        else:
            with b.loop(tile_count, "tile") as number, self._each_panel(b, batch, column_split) as columns:
                compute_tile(number, *columns)

    def _span(self, panel: Expr, vector: Expr) -> Expr:
        """Which vector of the columns that is. Strips aren't padded to whole panels, so the last is moved back."""
        if self.problem.strips:
            return Spans(self.spans.count, self.tile.vectors).start(panel) + vector
        return panel * self.tile.vectors + vector

    def _word(self, words: Buffer, start: Expr, panel: Expr, step: Expr, vector: Expr, lane: Expr) -> Expr:
        """Of the panel that begins at `start`, in the type of the sums."""
        problem, tile = self.problem, self.tile
        if problem.strips:
            word = words[(self._span(panel, vector) * product(problem.steps) + step) * tile.lanes + lane]
        else:
            word = words[start + step * tile.columns + vector * tile.lanes + lane]
        return word.astype(problem.arithmetic.words)

    def _row(self, number: Expr, row: Dim) -> Expr:
        """The last tile is moved back to fit if it can be; else its spare rows repeat the last."""
        if self.problem.linear_rows and isinstance(self.problem.rows, int) and self.problem.rows >= self.tile.rows:
            return Spans(self.problem.rows, self.tile.rows).start(number) + row
        return minimum(number * self.tile.rows + row, self.problem.rows - 1)

    @contextlib.contextmanager
    def _each_panel(self, b: Builder, batch: Sequence[Expr], column_split: Dim) -> Iterator[tuple[Expr, Buffer, Expr]]:
        """Gives the panel's number, and where its packed elements start."""
        first, count = share(self.panels, self.blocking.column_splits, column_split)
        with b.loop(count, "panel") as offset:
            if self.weights is None:
                packed = b.allocate("panel", self.problem.arithmetic.words, [self.panel_words])
                self._pack_panel(
                    b,
                    self.problem.right_batch(batch),
                    first + offset,
                    packed,
                    0,
                    is_fetched=self.blocking.block_tiles > 1,
                )
                yield first + offset, packed, as_index(0)
            else:
                number = ravel([*self.problem.right_batch(batch), first + offset], self.weights.counts)
                yield first + offset, self.weights.words, number * self.panel_words

    def _pack_constants(self, recorder: Recorder) -> Panels:
        problem, tile, arithmetic = self.problem, self.tile, self.problem.arithmetic

        def pack(weights: Value) -> Value:
            arranged = problem.arrange(weights if problem.narrow else ops.cast(weights, dtype=arithmetic.right))
            return pack_columns(arranged, len(problem.depth), tile.vectors, tile.lanes, arithmetic.terms)

        buffer = recorder.prepared(problem.w, pack)
        counts = buffer.shape[: -3 - len(problem.depth)]
        buffer.dtype = problem.narrow or arithmetic.words
        buffer.shape, buffer.strides = (product([*counts, self.panel_words]),), (1,)
        return Panels(buffer, counts)

    def _launch_packing(self, recorder: Recorder) -> Panels:
        b, problem = Builder(), self.problem
        assert problem.matrices is not None
        counts = (*problem.matrices, self.panels)
        packed = recorder.temporary("panels", problem.arithmetic.words, [product([*counts, self.panel_words])])
        cycles = product([*problem.steps, self.tile.vectors, math.ceil(problem.sizes.packing_cycles)])
        with parallel_loops(b, counts, problem.machine, cycles) as at:
            self._pack_panel(b, at[:-1], at[-1], packed, ravel(at, counts) * self.panel_words)
        recorder.launch(b, "map", TILED)
        return Panels(packed, counts)

    def _pack_panel(
        self, b: Builder, matrix: Indices, panel: Expr, packed: Buffer, start: Dim, *, is_fetched: bool = False
    ) -> None:
        problem, tile = self.problem, self.tile

        def place(point: Sequence[Expr], vector: Expr, lane: Expr) -> Expr:
            return packed[start + problem.step_of(point) * tile.columns + vector * tile.lanes + lane]

        problem.live_columns(matrix).copy(b, panel * tile.vectors, tile.vectors, place, is_fetched=is_fetched)

    def _source_of(self, batch: Sequence[Expr], panel: Expr) -> Load | None:
        """Where a panel is packed from, if it is one stretch of memory, which that of the next panel follows."""
        return self.problem.live_columns(self.problem.right_batch(batch)).start(panel * self.tile.vectors)
