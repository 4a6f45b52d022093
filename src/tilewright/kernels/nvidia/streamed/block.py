"""A block of a streamed product. Its first stages of weights are on their way before the kernel before it has ended."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.dtype import FLOAT32, UINT8
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, Loop, Scope, as_index, select
from tilewright.ir.expr import address
from tilewright.ir.intrinsics import barrier
from tilewright.ir.shapes import ceil_div, product, unravel
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu.grid import Team
from tilewright.kernels.gpu.online import filled
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia import norm, overlap
from tilewright.kernels.nvidia.epilogue import CELL, Cells, Results
from tilewright.kernels.nvidia.instructions import CHUNK, WARP
from tilewright.kernels.nvidia.operands import Strided
from tilewright.kernels.nvidia.streamed.layer import Columns, Layer
from tilewright.kernels.nvidia.streamed.tiles import FRAGMENT_ROWS, ROWS, Tile
from tilewright.kernels.nvidia.streamed.weights import PackedWeights, Unit, Weights
from tilewright.kernels.operand import Operand, inline
from tilewright.ops.packed import PANEL
from tilewright.target import GpuTarget

_SPARE_REGISTERS = 16


@dataclass(frozen=True)
class Job:
    """A layer, and the groups around it."""

    layer: Layer
    weights: Buffer
    product: Callable[[Operand], Fused]
    """The layer's own group. If there is a follower, it stores at the elements of the operand."""
    anchor: Fused
    """The same, for what it reads."""
    follower: Fused | None
    distance: int
    """Between two columns that the follower combines, or 0 if they are neighbours."""


class _Stream:
    """All threads copy lines of `length` elements to shared memory, a `run` of each in a step, and zeros beyond them.

    `locate` tells whether a line exists, and where it starts.
    """

    def __init__(
        self,
        block: Block,
        stages: Buffer,
        source: Buffer,
        run: int,
        length: int,
        locate: Callable[[Expr], tuple[Expr, Expr]],
    ) -> None:
        self._b, self._stages, self._source, self._run, self._length = block.b, stages, source, run, length
        lanes = CHUNK // source.dtype.bytes
        shape = (typical(stages.shape[1]), run // lanes)
        self._chunks = []
        for first in range(0, shape[0] * shape[1], block.tile.threads):
            line, chunk = (first + block.thread) // shape[1], (first + block.thread) % shape[1]
            exists, start = locate(line)
            self._chunks.append((line, chunk * lanes, exists, block.b.let(start + chunk * lanes, "origin")))

    def copy(self, stage: Dim, step: Dim) -> None:
        for line, at, exists, origin in self._chunks:
            nbytes = select(exists & (step * self._run + at < self._length), CHUNK, 0)
            with self._b.if_(line < self._stages.shape[1]):
                source = address(self._source, origin + step * self._run)
                ptx.copy_chunk(self._b, self._stages.address(stage, line, at), source, nbytes)


class Block:
    def __init__(self, b: Builder, job: Job, tile: Tile, target: GpuTarget, number: Expr, thread: Expr) -> None:
        self.b, self.job, self.tile, self.target, self.thread = b, job, tile, target, thread
        self.layer, self.columns = job.layer, Columns(tile.columns, job.distance)
        self.steps, self.depth_warp = ceil_div(self.layer.depth, tile.depth), thread // WARP // tile.column_warps
        self.rows: Dim = self.layer.rows if tile.rows > 1 else 1
        # Blocks that run together share their weights in the L2 cache.
        self.number, row_tile = unravel(number, grid_of(self.layer, tile))
        self.first_row = row_tile * tile.rows
        nbytes = max(tile.stages * tile.stage_bytes(self.layer), tile.sum_bytes, tile.least_bytes)
        self.memory = b.allocate("memory", UINT8, [nbytes], Scope.SHARED)
        instruction = ptx.find_multiply(target, self.layer.dtype, WARP)
        assert instruction is not None
        kind = PackedWeights if self.layer.form else Weights
        self.weights = kind(b, self.layer, tile, instruction, self.memory.address(0), thread)

    def _row_indices(self, row: Expr) -> list[Expr]:
        leading = self.job.anchor.shape[:-1]
        return unravel(row, leading) if self.tile.rows > 1 else [as_index(0)] * len(leading)

    def run(self, source: Strided | Callable[[Operand], Fused]) -> None:
        """The activations come from memory, or for one row from a norm that the block computes."""
        b, tile, lead = self.b, self.tile, self.tile.stages - 1
        streams, under_way = [self._weight_stream()], tile.stages_under_way(self.layer)
        overlap.start_next(b, self.target)
        with b.unroll(lead, "step") as step:
            if overlap.is_available(self.target):
                ptx.wait_for_copies(b, under_way - 1)
            streams[0].copy(step, step)
            ptx.commit_copies(b)
        if isinstance(source, Strided):
            activations, stream = self._activation_stream(source)
            streams.append(stream)
            overlap.wait_for_inputs(b, self.target)
            with b.unroll(lead, "step") as step:
                stream.copy(step, step)
                ptx.commit_copies(b)
        else:
            overlap.wait_for_inputs(b, self.target)
            activations = self._normalised(source)

        partial, held = self._sum_buffers()
        cells = self._cells(held)
        sums = filled(b, "sums", (tile.panels, tile.fragments, 4), 0.0)
        with b.loop(self.steps, "step", Loop.ROLLED) as step:
            ptx.wait_for_copies(b, lead - 1)
            b.evaluate(barrier())
            with b.if_(step + lead < self.steps):
                for stream in streams:
                    stream.copy((step + lead) % tile.stages, step + lead)
            ptx.commit_copies(b)
            stages = step % tile.stages, step % activations.shape[0]
            with b.unroll(tile.units) as unit:
                self.weights.multiply(sums, activations, Unit(self.depth_warp * tile.units + unit, *stages))
        self._finish(sums, partial, cells)
        if self.job.follower is not None:
            self._follow(self.job.follower, held)

    def _weight_stream(self) -> _Stream:
        weights, source = self.weights, self.job.weights

        def locate(line: Expr) -> tuple[Expr, Expr]:
            own = self.columns.of(self.number, line * weights.columns_of_a_line) // weights.columns_of_a_line
            return own < source.shape[0], own * source.strides[0]

        return _Stream(self, weights.stages, source, weights.run, typical(product(source.shape[1:])), locate)

    def _activation_stream(self, source: Strided) -> tuple[Buffer, _Stream]:
        tile, layer = self.tile, self.layer
        shape = (tile.stages, tile.rows, tile.activation_pitch(layer))
        start = self.memory.address(tile.stages * tile.weight_bytes(layer))
        stages = self.b.alias("activations", layer.dtype, shape, start, Scope.SHARED)

        def locate(line: Expr) -> tuple[Expr, Expr]:
            return self.first_row + line < self.rows, source.offset(self._row_indices(self.first_row + line))

        return stages, _Stream(self, stages, source.buffer, tile.depth, layer.depth, locate)

    def _normalised(self, lead: Callable[[Operand], Fused]) -> Buffer:
        """The whole row, as a stage for each step."""
        b, layer, length = self.b, self.layer, self.steps * self.tile.depth
        row, x = b.allocate("row", layer.dtype, [length], Scope.SHARED), self.job.anchor.operands[0]
        team = Team(self.target, self.thread, self.tile.threads)
        with team.share(b, length - layer.depth) as spare:
            b.store(row[layer.depth + spare], 0)
        norm.standardise(b, lead(Operand(x.dtype, x.shape, lambda at: row[at[-1]])), team, None, _SPARE_REGISTERS)
        return b.alias("activations", layer.dtype, (self.steps, 1, self.tile.depth), row.address(0), Scope.SHARED)

    def _sum_buffers(self) -> tuple[Buffer, Buffer]:
        """For the sums of each warp along the depth, and for what the follower reads."""
        b, tile = self.b, self.tile
        shape = (tile.depth_warps, tile.rows, tile.sum_pitch)
        partial = b.alias("partial", FLOAT32, shape, self.memory.address(0), Scope.SHARED)
        dtype = self.job.follower.operands[0].dtype if self.job.follower else FLOAT32
        start = self.memory.address(typical(partial.span) * FLOAT32.bytes)
        return partial, b.alias("held", dtype, (tile.rows, tile.columns), start, Scope.SHARED)

    def _held_row(self, held: Buffer, row: Expr) -> Operand:
        """The follower's first operand, as far as one of its rows goes."""
        y = self.job.follower.operands[0] if self.job.follower else self.job.anchor
        return Operand(y.dtype, y.shape, lambda at: held[row - self.first_row, self.columns.place(at[-1])])

    def _cell(self, turn: Expr) -> tuple[Expr, Expr]:
        """Its row in the tile, which may be beyond it, and its first place."""
        cell, across = turn * self.tile.threads + self.thread, self.tile.columns // CELL
        return cell // across, cell % across * CELL

    def _cells(self, held: Buffer) -> Cells:
        tile = self.tile

        def store(b: Builder, row: Expr, column: Expr, total: Expr) -> None:
            self.job.product(self._held_row(held, row)).store(b, [*self._row_indices(row), column], total)

        def locate(turn: Expr, _: Expr) -> tuple[Expr, Expr]:
            row, place = self._cell(turn)
            return select(row < tile.rows, self.first_row + row, as_index(self.rows)), self.columns.of(
                self.number, place
            )

        turns = ceil_div(tile.rows * tile.columns // CELL, tile.threads)
        return Cells(self.b, Results(self.rows, self.layer.columns, store), turns, 1, locate, _SPARE_REGISTERS)

    def _finish(self, sums: Buffer, partial: Buffer, cells: Cells) -> None:
        b, weights = self.b, self.weights
        b.evaluate(barrier())
        with b.loops(sums.shape, kind=Loop.UNROLLED) as (panel, fragment, n):
            row = fragment * FRAGMENT_ROWS + weights.lane % 4 * 2 + n % 2
            place = (weights.first_panel + panel) * PANEL + weights.column(n // 2)
            with b.if_(row < self.tile.rows):
                b.store(partial[self.depth_warp, row, place], sums[panel, fragment, n])
        b.evaluate(barrier())

        def totals(turn: Expr, _: Expr) -> Callable[[Expr], Expr]:
            (row, place), total = self._cell(turn), b.allocate("total", FLOAT32, (CELL,))
            with b.vectorize(CELL) as lane:
                parts = [partial[warp, row, place + lane] for warp in range(self.tile.depth_warps)]
                b.store(total[lane], sum(parts[1:], parts[0]))
            return total.__getitem__

        cells.finish(b, totals)

    def _follow(self, follower: Fused, held: Buffer) -> None:
        """By its definition. Its results, laid end to end, begin with the first column."""
        b, tile, definition = self.b, self.tile, follower.anchor.definition
        b.evaluate(barrier())
        across = WARP if tile.rows > 1 else tile.threads
        down = Team(self.target, self.thread, tile.threads // across, across, adjacent=False)
        along = Team(self.target, self.thread, across, tile.threads // across)
        with b.loop(ceil_div(tile.rows, down.size), "turn", Loop.ROLLED) as turn:
            own = turn * down.size + down.member
            with b.if_((own < tile.rows) & (self.first_row + own < self.rows)):
                row = [b.let(index, "row") for index in self._row_indices(self.first_row + own)]
                inputs = (self._held_row(held, self.first_row + own), *follower.inputs[1:])
                given = dict(zip(definition.inputs, inputs, strict=True))
                with along.share(b, tile.columns) as place:
                    column = self.columns.of(self.number, place)
                    for number, result in enumerate(definition.outputs):
                        size = product(result.shape[len(row) :])
                        with b.if_((column >= 0) & (column < size)):
                            at = [*row, *unravel(column, result.shape[len(row) :])]
                            follower.store(b, at, inline(result, given, at), number)
                        column = column - size


def grid_of(layer: Layer, tile: Tile) -> tuple[Dim, Dim]:
    """The tiles along the columns, and along the rows."""
    return ceil_div(layer.columns, tile.columns), ceil_div(layer.rows, tile.rows) if tile.rows == ROWS[-1] else 1
