"""How a product is cut into tiles, and what one block needs to work on one: its place, and its two operands."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright import ops
from tilewright.dtype import DType
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, Loop, Scope, all_of, as_dim, select
from tilewright.ir.expr import address
from tilewright.ir.shapes import ceil_div, product, unravel
from tilewright.ir.summation import Blocks
from tilewright.kernels.gpu import grid
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia import overlap
from tilewright.kernels.nvidia.chunks import ChunkedGemm, RightInPlace
from tilewright.kernels.nvidia.instructions import CHUNK, FRAGMENT_ROWS, LINE, PANEL, WARP
from tilewright.kernels.nvidia.operands import padded, rearranged
from tilewright.kernels.operand import Array
from tilewright.kernels.recorder import Recorder
from tilewright.matrix_instructions import FLOAT8, MatrixInstruction
from tilewright.target import GpuTarget

_BLOCKS = Blocks(16, 1024)
"""In steps of the depth. The error of the longest plain sum is about that of rounding a result to 16 bits."""
_FLOAT8_BLOCKS = Blocks(8, 8)
"""Tensor cores cut each float8 product off 13 bits below the sum. So many of one sign lose 2% at most."""
_MOST_PREFETCHED_BY_ONE, _MOST_PREFETCHED = 192 << 10, 20 << 20
_BAND_BYTES = 16 << 20
_BRIEF = 1024


@dataclass(frozen=True)
class Tile:
    """The warps of a team share a tile. They take turns down its rows, 16 at a time, and divide its columns."""

    rows: int
    columns: int
    row_warps: int
    column_warps: int
    stages: int
    """Steps of the depth that shared memory holds."""
    splits: int = 1
    """Blocks that divide one tile's depth."""
    teams: int = 0
    """Teams of warp groups, which further warps feed. With none, the warps multiply and copy alike."""
    resident: int = 1
    """Blocks that must fit on a multiprocessor."""
    boxed: bool = False
    """Whether TMA copies the left operand too, so that one thread feeds the teams."""
    slabs: int = 0
    """For each warp, of results that wait in shared memory for TMA. With none, the warps write them."""
    sharing: int = 1
    """Blocks of a cluster, whose tiles lie one below the other. Each fetches a part of the right operand for all."""

    @property
    def warps(self) -> int:
        return self.row_warps * self.column_warps

    def instruction(self, target: GpuTarget, dtype: DType) -> MatrixInstruction:
        found = ptx.find_multiply(target, dtype, ptx.WARP_GROUP if self.teams else WARP)
        assert found is not None
        return found

    @property
    def fragments(self) -> int:
        """Down the rows, for each warp."""
        return self.rows // self.row_warps // FRAGMENT_ROWS

    @property
    def panels(self) -> int:
        """Along the columns, for each warp."""
        return self.columns // self.column_warps // PANEL

    @property
    def threads(self) -> int:
        return self.warps * WARP * max(self.teams, 1) + ptx.WARP_GROUP * bool(self.teams)

    @property
    def sums(self) -> int:
        """For each thread."""
        return self.rows * self.columns // (self.warps * WARP)

    @property
    def traded_registers(self) -> tuple[int, int]:
        """For a thread that copies and one that multiplies, once a block has shared out a whole multiprocessor's."""
        if self.boxed:
            return (32, 160) if self.threads > 3 * ptx.WARP_GROUP else (40, 232)
        return (56, 152) if self.threads > 3 * ptx.WARP_GROUP else (72, 216)

    def spare_registers(self, has_totals: bool) -> int:
        """For what the epilogue fetches ahead. A long sum `has_totals` beside its running sums."""
        most = self.traded_registers[1] if self.resident == 1 else min(216, (1 << 16) // (self.threads * self.resident))
        return min(64, most - self.sums * (1 + has_totals) - (32 if self.teams else 72))


def blocks_of(dtype: DType) -> Blocks:
    return _FLOAT8_BLOCKS if dtype is FLOAT8 else _BLOCKS


def has_clusters(target: GpuTarget) -> bool:
    return target.capability == 90


def right_in_place(problem: ChunkedGemm, tile: Tile) -> RightInPlace | None:
    """A row-major operand comes in boxes that are a line wide."""
    if problem.right is None or not tile.teams:
        return None
    return None if problem.right.row_major and tile.columns * problem.dtype.bytes % LINE else problem.right


@dataclass(frozen=True)
class Place:
    """Where a tile is in the product. `split` says which part of the depth it covers."""

    batch: Expr
    row: Expr
    column_tile: Expr
    split: Expr


class Tiling:
    def __init__(self, recorder: Recorder, target: GpuTarget, problem: ChunkedGemm, tile: Tile) -> None:
        self.problem, self.tile, self.target = problem, tile, target
        self.instruction = tile.instruction(target, problem.dtype)
        self.lanes, self.line = CHUNK // problem.dtype.bytes, LINE // problem.dtype.bytes
        self.steps: Dim = ceil_div(problem.steps, tile.splits)
        self.blocks = blocks_of(problem.dtype)
        self.has_totals = self.blocks.are_needed(problem.sums_dtype, problem.steps)
        self.column_tiles: Dim = ceil_div(problem.columns, tile.columns)
        gemm, right = problem.gemm, problem.gemm.right.operand
        by_rows = not (right.is_constant or gemm.window) and gemm.right.runs_along(gemm.loops.column)
        self.in_place = right_in_place(problem, tile)
        if self.in_place:
            self.right = self.in_place.pitched.buffer
        else:
            self.right = self._transpose(recorder) if by_rows else rearranged(recorder, target, right, self._pack)
        self.right_is_fixed = right.is_fixed
        self.reuses_rows = problem.left.reads > 1
        # Without a cluster, the splits' sums meet in global memory, and another launch adds them up.
        self.clustered = tile.splits > 1 and has_clusters(target)
        self.partial: Buffer | None = None
        if tile.splits > 1 and not self.clustered:
            shape = (tile.splits, problem.batch, problem.rows, problem.columns)
            self.partial = recorder.temporary("partial", problem.sums_dtype, shape)
        # Tiles that run at the same time keep to a band of columns that the L2 cache can hold.
        band = self.column_tiles
        if isinstance(band, int):
            fitting = max(1, _BAND_BYTES // (tile.columns * typical(problem.steps) * LINE))
            band = max(n for n in range(1, min(band, fitting) + 1) if band % n == 0)
        bands = 1 if band is self.column_tiles else as_dim(self.column_tiles // band)
        row_groups = ceil_div(problem.rows, tile.rows * tile.sharing)
        self._grid = (problem.batch, bands, row_groups, band, tile.sharing, tile.splits)
        self.count = product(self._grid)
        # Unrolling shortens the wait for a block that has one short tile; otherwise it only makes code to compile.
        brief = typical(self.count) <= 2 * target.multiprocessors and typical(self.steps) * tile.sums <= _BRIEF
        self.step_loop = Loop.SERIAL if brief else Loop.ROLLED

    def _pack(self, right: Array) -> Array:
        """As (batch, tile, step, ...), with each step as tensor cores read it: matrices of 8 columns by one chunk."""
        matrices, steps = self.problem.arrange(right), as_dim(self.steps * self.tile.splits)
        batch, columns = matrices.shape[0], self.tile.columns
        whole = padded(matrices, [batch, as_dim(self.column_tiles * columns), as_dim(steps * self.line)])
        # A thread's sums are a pair of columns in each of a panel's four matrices.
        shape = (batch, self.column_tiles, columns // PANEL, 4, 4, 2, steps, LINE // CHUNK, self.lanes)
        return ops.transpose(ops.reshape(whole, shape=shape), axes=(0, 1, 6, 2, 4, 7, 3, 5, 8))

    def _transpose(self, recorder: Recorder) -> Buffer:
        """Packs a row-major operand by a launch. A thread turns 8 columns of one chunk, so its accesses are wide."""
        packed, b = self.problem.gemm.right.operand.through(self._pack), Builder()
        result = recorder.temporary("packed", packed.dtype, packed.shape)
        counts = [packed.shape[axis] for axis in (0, 2, 5, 1, 3, 6)]
        with grid.each_thread(b, self.target, product(counts)) as number:
            batch, step, chunk, tile, panel, quarter = unravel(number, counts)
            held = b.allocate("held", packed.dtype, (self.lanes, 8))

            def at(k: Expr, column: Expr) -> tuple[Expr, ...]:
                return batch, tile, step, panel, column // 2, chunk, quarter, column % 2, k

            with b.unroll(self.lanes) as k, b.vectorize(8) as column:
                b.store(held[k, column], packed[at(k, column)])
            with b.unroll(8) as column, b.vectorize(self.lanes) as k:
                b.store(result[at(k, column)], held[k, column])
        recorder.launch(b, "pack")
        return result

    def place(self, number: Expr) -> Place:
        batch, band, row_group, column_tile, rank, split = unravel(number, self._grid)
        row = (row_group * self.tile.sharing + rank) * self.tile.rows
        return Place(batch, row, band * self._grid[3] + column_tile, split)

    def depth_at(self, place: Place, step: Dim) -> Expr:
        return (place.split * self.steps + step) * self.line

    def right_address(self, place: Place, step: Dim, offset: Dim = 0) -> Expr:
        first = (self.problem.matrix(place.batch), place.column_tile, place.split * self.steps + step)
        return self.right.address(*first, 0, 0, 0, 0, 0, offset)

    def prefetch_right(self, b: Builder, place: Place, thread: Expr, first: int) -> None:
        """While the kernel before runs, a warp of the first row of tiles brings their later steps into the L2 cache."""
        # The block's own copies queue up behind these, and large weights would push each other out.
        own, whole = typical(self.steps) * self.tile.columns * LINE, typical(self.right.span) * self.right.dtype.bytes
        fits = own <= _MOST_PREFETCHED_BY_ONE and whole <= _MOST_PREFETCHED
        if self.right_is_fixed and fits and overlap.is_available(self.target):
            with b.if_(place.row.equal(0) & (thread < WARP)), b.loop(ceil_div(self.steps - first, WARP)) as turn:
                step = first + turn * WARP + thread
                with b.if_(step < self.steps):
                    ptx.prefetch_bulk(b, self.right_address(place, step), self.tile.columns * LINE)

    def store(self, place: Place, b: Builder, row: Expr, column: Expr, total: Expr) -> None:
        if self.partial is None:
            self.problem.store(b, place.batch, row, column, total)
        else:
            b.store(self.partial[place.split, place.batch, row, column], total)

    def allocate_stages(self, b: Builder) -> tuple[Buffer, Buffer]:
        tile, dtype = self.tile, self.problem.dtype
        left = b.allocate("left", dtype, (tile.stages, tile.rows, self.line), Scope.SHARED)
        return left, b.allocate("right", dtype, (tile.stages, tile.columns // 8, 8 * self.line), Scope.SHARED)


class LeftCopier:
    """Some threads copy the left operand's rows, a chunk each. What depends on the row alone is computed once."""

    def __init__(self, b: Builder, tiling: Tiling, place: Place, thread: Expr, threads: int) -> None:
        self._tiling, self._place, problem = tiling, place, tiling.problem
        self._chunk, self._row, self._rows_at_once = thread % 8, thread // 8, threads // 8
        self._rows = []
        for first in range(0, tiling.tile.rows, self._rows_at_once):
            row = place.row + first + self._row
            self._rows.append((row < problem.rows, [b.let(x, "origin") for x in problem.left.row(place.batch, row)]))

    def copy(self, b: Builder, stages: Buffer, stage: Dim, step: Dim) -> None:
        tiling, gather = self._tiling, self._tiling.problem.left
        k = tiling.depth_at(self._place, step) + self._chunk * tiling.lanes
        moves = [b.let(x, "move") for x in gather.depth(k)]
        nbytes = b.let(gather.count(k) * gather.buffer.dtype.bytes, "nbytes")
        for number, (exists, origins) in enumerate(self._rows):
            offset, *at = (origin + move for origin, move in zip(origins, moves, strict=True))
            inside = all_of(exists, *((x >= 0) & (x < limit) for x, limit in zip(at, gather.limits, strict=True)))
            row = number * self._rows_at_once + self._row
            destination = stages.address(stage, row, (self._chunk ^ (row % 8)) * tiling.lanes)
            source = address(gather.buffer, offset)
            ptx.copy_chunk(b, destination, source, select(inside, nbytes, 0), reused=tiling.reuses_rows)
