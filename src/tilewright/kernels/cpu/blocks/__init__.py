"""Products with block-quantised weights, which stay packed and are decoded in registers.

One launch stages the activations as the `Products` want them, and a second multiplies. That has tiles of several
heights, so one kernel serves a single token, which waits for memory, and a prompt, which waits for arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.dtype import FLOAT32, FLOAT64, INT32
from tilewright.ir import Buffer, Builder, Dim, Expr, as_dim, as_index, const, if_then_else, minimum, select
from tilewright.ir.expr import address
from tilewright.ir.intrinsics import prefetch, reinterpret
from tilewright.ir.shapes import ceil_div, product, unravel
from tilewright.ir.stmt import Loop
from tilewright.ir.summation import CONTRACTION, blocked
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.blocks.floats import FloatProducts
from tilewright.kernels.cpu.blocks.integers import integer_products
from tilewright.kernels.cpu.blocks.tile import Products, Tile
from tilewright.kernels.cpu.machine import TILED, Machine, parallel_loops, share
from tilewright.kernels.cpu.tile import CACHE_LINE
from tilewright.kernels.fused import Fused
from tilewright.kernels.recorder import Recorder
from tilewright.ops.packed import PANEL, UNIT, Decoder, Field, PackedFormat, packed_matmul

_BYTES_AHEAD = 4096
_MOST_ROWS = 128
"""That meet the same weights while those are in the cache."""
_STAGING_CYCLES = 30
_BYTES_PER_CYCLE = 4


def applies(fused: Fused, machine: Machine) -> bool:
    return fused.op is packed_matmul and fused.dtype is not FLOAT64


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    form = fused.attrs["form"]
    integers = integer_products(form, machine) if fused.attrs["may_quantise"] else None
    problem = _Problem(fused, machine, integers or FloatProducts(form, machine))
    shape = [problem.strips, problem.units, problem.heights[0], problem.products.record]
    staged = recorder.temporary("activations", INT32, shape)
    recorder.launch(problem.stage(staged), "map", TILED)
    weights = recorder.prepared(fused.operands[1], lambda words: words)
    recorder.launch(problem.multiply(staged, weights), "packed_matmul", TILED)


class _Problem:
    """Rows of activations are cut into `strips` of the greatest height, and the result's columns into `bands`."""

    def __init__(self, fused: Fused, machine: Machine, products: Products) -> None:
        self.fused, self.machine, self.products = fused, machine, products
        self.form: PackedFormat = fused.attrs["form"]
        self.depth: int = fused.attrs["columns"]
        self.columns: int = fused.attrs["rows"]
        self.rows, self.heights = as_dim(product(fused.shape[:-1])), products.heights
        self.lanes = products.lanes
        self.width = max(PANEL, 2 * self.lanes)
        self.units, self.bands = -(-self.depth // UNIT), -(-self.columns // self.width)
        self.strips = as_dim(ceil_div(self.rows, self.heights[0]))
        self.panels, groups, group_words = self.form.shape(self.columns, self.depth)
        self.band_words = groups * group_words * self.width // PANEL

    def stage(self, staged: Buffer) -> Builder:
        b, x, height = Builder(), self.fused.operands[0], self.heights[0]
        with parallel_loops(b, [self.rows, self.units], self.machine, _STAGING_CYCLES) as (row, unit):
            values = b.allocate("values", FLOAT32, [UNIT])
            with b.unroll(UNIT // self.lanes, "vector") as vector, b.vectorize(self.lanes) as lane:
                at = vector * self.lanes + lane
                element = x[(*unravel(row, x.shape[:-1]), unit * UNIT + at)].astype(FLOAT32)
                if self.depth % UNIT:
                    element = if_then_else(unit * UNIT + at < self.depth, element, const(0, FLOAT32))
                b.store(values[at], element)
            start = staged.address(row // height, unit, row % height, 0)
            self.products.stage(b, values, b.alias("record", INT32, [self.products.record], start))
        return b

    def multiply(self, staged: Buffer, weights: Buffer) -> Builder:
        b, height = Builder(), self.heights[0]
        strip_bytes = 4 * self.units * height * self.products.record
        most = max(1, min(_MOST_ROWS // height, self.machine.target.l2_bytes // 2 // strip_bytes))
        chunks = as_dim(ceil_div(self.strips, most))
        cycles = self.bands * (4 * self.band_words // _BYTES_PER_CYCLE + self.rows * self.units * self.products.cycles)
        tasks = self.machine.tasks(as_dim(chunks * self.bands), as_dim(cycles))
        with b.parallel(tasks) as task:
            sums = b.allocate("results", FLOAT32, [most * height, self.width])
            start, count = share(chunks * self.bands, tasks, task)
            with b.loop(count, "piece") as piece:
                chunk, band = unravel(start + piece, [chunks, self.bands])
                first, strips = (0, self.strips) if chunks == 1 else share(self.strips, chunks, chunk)
                rows = as_dim(minimum(as_index(strips * height), self.rows - first * height))
                work = _Work(staged, weights, sums, band, first, rows)
                done: Dim = 0
                for each in self.heights:
                    tiles = as_dim((rows - done) // each)
                    if isinstance(tiles, int) and tiles == 0:
                        continue
                    if each == height and isinstance(self.products, FloatProducts) and self.products.expands:
                        with b.if_(tiles > 0):
                            self._dense_tiles(b, work, tiles, self._expand(b, work, self.products))
                    else:
                        with b.loop(tiles, "tile") as tile:
                            self._tiles(b, work, done + tile * each, each)
                    done = as_dim(done + tiles * each)
                self._store(b, work)
        return b

    def _tiles(self, b: Builder, work: _Work, row: Expr, height: int) -> None:
        """So many rows of a band. They lie in one strip, since lower tiles only take what is left of the last."""
        vectors, tallest = self.products.vectors(height), self.heights[0]
        parts = self.width // (vectors * self.lanes)
        fetch = self._prefetch(b, work, row, height, parts)
        with b.loop(parts, "part") as part:
            first = part * vectors * self.lanes
            sums = b.allocate("sums", FLOAT32, [height, vectors, self.lanes])
            with b.loops([height, vectors], kind=Loop.UNROLLED) as at, b.vectorize(self.lanes) as lane:
                b.store(sums[(*at, lane)], 0)
            blocks = CONTRACTION.in_steps_of(UNIT)
            with blocked(b, sums, self.units, blocks, vectorized=True) as end_step, b.loop(self.units, "unit") as unit:
                start = work.staged.address(work.strip + row // tallest, unit, row % tallest, 0)
                records = b.alias("records", INT32, [height, self.products.record], start)
                columns = [work.band * self.width + first + vector * self.lanes for vector in range(vectors)]
                fields = [self._fields(b, work.weights, column, unit) for column in columns]
                fetch(part * self.units + unit)
                with b.vectorize(self.lanes) as lane:
                    decoders = [self._decoder(*each, lane) for each in zip(fields, columns, strict=True)]
                    tile = Tile(sums, lane, decoders, unit % (self.form.group // UNIT), records)
                    self.products.add(b, tile)
                end_step(unit)
            with b.loops([height, vectors], kind=Loop.UNROLLED) as (r, v), b.vectorize(self.lanes) as lane:
                b.store(work.sums[row + r, first + v * self.lanes + lane], sums[r, v, lane])

    def _expand(self, b: Builder, work: _Work, products: FloatProducts) -> Buffer:
        """A band's weights as floats."""
        floats = b.allocate("floats", FLOAT32, [self.units, UNIT, self.width])
        with b.loop(self.units, "unit") as unit:
            columns = [work.band * self.width + first for first in range(0, self.width, self.lanes)]
            fields = [self._fields(b, work.weights, column, unit) for column in columns]
            with b.vectorize(self.lanes) as lane:
                decoders = [self._decoder(*each, lane) for each in zip(fields, columns, strict=True)]
                tile = Tile(work.sums, lane, decoders, unit % (self.form.group // UNIT), work.staged)
                products.expand(b, tile, lambda k, vector: floats[unit, k, vector * self.lanes + lane])
        return floats

    def _dense_tiles(self, b: Builder, work: _Work, strips: Dim, floats: Buffer) -> None:
        tile = micro.Tile(self.heights[0], 2, self.lanes)
        with b.loops([strips, self.width // tile.columns]) as (strip, part):
            first = part * tile.columns
            sums = micro.multiply(
                b,
                tile,
                Arithmetic.plain(FLOAT32),
                [self.units, UNIT],
                lambda row, k: reinterpret(work.staged[work.strip + strip, k[0], row, k[1]], FLOAT32),
                lambda k, vector, lane: floats[k[0], k[1], first + vector * self.lanes + lane],
            )
            with micro.each_sum(b, tile) as (row, vector, lane):
                b.store(work.sums[strip * tile.rows + row, first + vector * self.lanes + lane], sums[row, vector, lane])

    def _fields(self, b: Builder, weights: Buffer, column: Expr, unit: Expr) -> dict[Field, Buffer]:
        """Those of the group that has this unit. A band may reach past the last panel."""
        panel = column // PANEL
        if self.panels * PANEL % self.width:
            panel = minimum(panel, self.panels - 1)
        group = unit // (self.form.group // UNIT)
        return {
            field: b.alias(name, field.dtype, [field.count, PANEL], weights.address(panel, group, field.start // 4))
            for name, field in self.form.fields.items()
        }

    def _decoder(self, fields: dict[Field, Buffer], column: Expr, lane: Expr) -> Decoder:
        return Decoder(self.form, lambda field, index: fields[field][index, column % PANEL + lane])

    def _prefetch(self, b: Builder, work: _Work, row: Expr, height: int, parts: int) -> Callable[[Expr], None]:
        """Gives what to call with the number of each step of these rows.

        Memory is fastest as one even stream. So the steps of all tiles share in fetching as much as a band has, in
        order. That is the next band, unless this one is itself read just once and in order.
        """
        steps, line = parts * self.units, CACHE_LINE // 4
        is_in_order = (as_index(work.rows).equal(height)) & (parts * PANEL == self.width)
        lead = select(is_in_order, as_index(_BYTES_AHEAD // 4), self.band_words)
        start = b.let(work.band * self.band_words + lead + row * self.band_words // work.rows)
        stride = b.let(ceil_div(as_index(height * self.band_words), work.rows * steps))

        def fetch(step: Expr) -> None:
            with b.unroll(-(-self.band_words // (steps * line)), "line") as number:
                b.evaluate(prefetch(address(work.weights, start + step * stride + number * line)))

        return fetch

    def _store(self, b: Builder, work: _Work) -> None:
        with b.loop(work.rows, "row") as row, b.loop(self.width // self.lanes, "vector") as vector:
            outer = unravel(work.strip * self.heights[0] + row, self.fused.shape[:-1])
            with b.vectorize(self.lanes) as lane:
                offset = vector * self.lanes + lane
                column = work.band * self.width + offset
                with b.if_(self.columns % self.width == 0 or column < self.columns):
                    self.fused.store(b, [*outer, column], work.sums[row, offset])


@dataclass(frozen=True)
class _Work:
    """One band of the result, for so many rows from `strip` on."""

    staged: Buffer
    weights: Buffer
    sums: Buffer
    band: Expr
    strip: Dim
    rows: Dim
