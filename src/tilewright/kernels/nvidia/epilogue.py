"""From a warp's sums to memory, through whatever was fused after the product.

A thread finishes cells of 8 neighbouring columns, straight from its registers. What the epilogue reads, such as a bias
or a residual, is fetched well before it is needed, since nothing else would hide the wait.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.dtype import FLOAT32, DType
from tilewright.ir import Buffer, Builder, Dim, Expr, Load, Loop, Scope, Var, as_index, minimum, select, substitute
from tilewright.ir.expr import Call, Select, address, pack
from tilewright.ir.intrinsics import CHECKED_INDEX
from tilewright.ir.shapes import ceil_div
from tilewright.ir.stmt import Block, Store
from tilewright.ir.traverse import block_nodes, expressions, map_expressions, rewriter, statements, substitute_block
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia.activations import with_quick_activations
from tilewright.kernels.nvidia.boxes import Corner
from tilewright.kernels.nvidia.instructions import CHUNK, FRAGMENT_ROWS, PANEL, WARP
from tilewright.kernels.nvidia.operands import is_multiple
from tilewright.kernels.nvidia.slabs import Slabs, allocate_slabs
from tilewright.kernels.nvidia.tile import Place, Tiling

CELL = 8
Locate: TypeAlias = Callable[[Expr, Expr], tuple[Expr, Expr]]
Totals: TypeAlias = Callable[[Expr, Expr], Callable[[Expr], Expr]]
"""For a batch and a cell of it, gives the sums by lane."""


def _may_fail(node: Expr) -> bool:
    return isinstance(node, Load) or (isinstance(node, Call) and node.intrinsic is CHECKED_INDEX)


def _certain_loads(node: Expr) -> Iterator[Load]:
    """The loads that always happen, and whose places no other load decides."""
    stack, seen = [node], set()
    while stack:
        node = stack.pop()
        if isinstance(node, Load) and not node.index.is_data:
            yield node
        elif node not in seen:
            seen.add(node)
            stack += node.operands[:1] if isinstance(node, Select) and node.lazy else node.operands


@dataclass(frozen=True)
class Results:
    """A matrix, and what takes a builder, a row, a column and the value there through the epilogue."""

    rows: Dim
    columns: Dim
    store: Callable[[Builder, Expr, Expr, Expr], None]
    dtype: DType = FLOAT32


class Cells:
    """A thread's cells, as `count` batches of `height` each. `locate(batch, n)` gives a cell's row and first column.

    Making them starts the fetches of as many batches as fit in the `spare` registers. A cell is made of runs of
    `run` columns, one in every 8. Tensor cores leave runs of 2, unless the right factor was packed.
    """

    def __init__(
        self,
        b: Builder,
        results: Results,
        count: int,
        height: int,
        locate: Locate,
        spare: int,
        run: int = CELL,
    ) -> None:
        self._results, self._count, self._height, self._locate = results, count, height, locate
        self._run, self._whole = run, is_multiple(results.columns, run)
        self._row, self._column, self._total = Var("row"), Var("column"), Var("total", results.dtype, is_data=True)
        draft = Builder()
        results.store(draft, self._row, self._column, self._total)
        self._body = draft.block()
        if all(stmt.value.dtype.bits <= 16 for stmt in statements(self._body) if isinstance(stmt, Store)):
            self._body = with_quick_activations(self._body)
        loads = dict.fromkeys(x for stmt in self._body for root in expressions(stmt) for x in _certain_loads(root))
        self._fetched = {x: b.allocate("fetched", x.dtype, (count, self._rows_of(x), CELL)) for x in loads}
        registers = sum(self._rows_of(x) * CELL * x.dtype.bytes // 4 for x in loads)
        self._ahead = max(1, min(count, spare // max(registers, 1)))
        with b.unroll(self._ahead) as batch:
            self._fetch(b, batch)

    def _rows_of(self, load: Load) -> int:
        return self._height if self._row in load.free_vars else 1

    @contextlib.contextmanager
    def _lanes(self, b: Builder) -> Iterator[Expr]:
        with b.loop(self._run, "lane", Loop.VECTORIZED if self._whole else Loop.UNROLLED) as lane:
            yield lane

    def _runs(self, b: Builder) -> contextlib.AbstractContextManager[Expr]:
        return b.unroll(CELL // self._run) if self._run < CELL else contextlib.nullcontext(as_index(0))

    def _fetch(self, b: Builder, batch: Expr) -> None:
        rows, columns, run = self._results.rows, self._results.columns, self._run
        for load, held in self._fetched.items():
            with b.unroll(self._rows_of(load)) as n, self._runs(b) as part, self._lanes(b) as lane:
                row, first = self._locate(batch, n)
                first += part * CELL
                column = minimum(first, columns - run) + lane if self._whole else minimum(first + lane, columns - 1)
                at = {self._row: minimum(row, rows - 1), self._column: column}
                b.store(held[batch, n, part * run + lane], substitute(load, at))

    def prefetch(self, b: Builder) -> None:
        """Brings near what there are no registers for yet. What all rows share goes to the small first cache."""
        with b.unroll(self._count - self._ahead) as later:
            for load in self._fetched:
                with b.unroll(self._rows_of(load)) as n:
                    row, column = self._locate(self._ahead + later, n)
                    at = {self._row: minimum(row, self._results.rows - 1)}
                    at[self._column] = minimum(column, self._results.columns - 1)
                    place = address(load.buffer, substitute(load.index, at))
                    ptx.prefetch_line(b, place, "L2" if self._row in load.free_vars else "L1")

    def _computed(self, batch: Expr, n: Expr, lane: Expr, row: Expr, column: Expr, total: Expr) -> Block:
        held: dict[Expr, Expr] = {x: y[batch, n % y.shape[1], lane] for x, y in self._fetched.items()}
        body = map_expressions(self._body, rewriter(lambda node: held.get(node, node)))
        return substitute_block(body, {self._row: row, self._column: column, self._total: total})

    @contextlib.contextmanager
    def _batches(self, b: Builder) -> Iterator[Expr]:
        with b.unroll(self._count) as batch:
            yield batch
            with b.if_(batch + self._ahead < self._count):
                self._fetch(b, batch + self._ahead)

    def finish(self, b: Builder, totals: Totals) -> None:
        rows, columns = self._results.rows, self._results.columns
        with self._batches(b) as batch, b.unroll(self._height) as n:
            row, first = self._locate(batch, n)
            with b.if_((row < rows) & (first < columns)):
                total = totals(batch, n)
                with self._runs(b) as part, b.if_(self._run == CELL or first + part * CELL < columns):
                    with self._lanes(b) as lane:
                        column, own = first + part * CELL + lane, part * self._run + lane
                        with b.if_(self._whole or column < columns):
                            b.emit(*self._computed(batch, n, own, row, column, total(own)))

    def finish_through(self, b: Builder, slabs: Slabs, corner: Locate, totals: Totals) -> None:
        """A batch is a panel, and each two of its cells lie in a slab. `corner` is lane 0's `locate`."""
        rows, columns, fragments = self._results.rows, self._results.columns, self._height // 2
        width = min(self._run, CHUNK // slabs.memory.dtype.bytes)
        # TMA drops what lies outside the matrix, so only checks, and loads that weren't fetched, need a guard.
        is_safe = all(node in self._fetched for node in block_nodes(self._body) if _may_fail(node))
        last = self._body[-1]
        assert isinstance(last, Store)

        def destination(number: Expr) -> Corner:
            top, left = corner(number // fragments, number % fragments * 2)
            return Corner(substitute(last.index, {self._row: top, self._column: as_index(0)}), left, rows - top)

        with self._batches(b) as batch, b.unroll(fragments) as m:
            number, (top, left) = batch * fragments + m, corner(batch, 2 * m)
            with slabs.filling(b, number, self._count * fragments, destination):
                with b.unroll(2) as half, b.unroll(CELL // width) as part:
                    n, down, first = 2 * m + half, half * 8 + slabs.lane // 4, part * width
                    along = slabs.lane % 4 * self._run + first // self._run * CELL + first % self._run
                    with b.if_(is_safe or (top + down < rows) & (left + along < columns)), b.vectorize(width) as lane:
                        own = first + lane
                        total = totals(batch, n)(own)
                        *steps, store = self._computed(batch, n, own, top + down, left + along + lane, total)
                        assert isinstance(store, Store)
                        b.emit(*steps)
                        b.store(slabs.element(number, down, along, lane), store.value)


def allocate_sums(b: Builder, tiling: Tiling) -> Buffer:
    """As (fragment, matrix of 8 columns, 4): a pair of columns in one row, then in the eighth row below it."""
    tile = tiling.tile
    sums = b.allocate("sums", tiling.problem.sums_dtype, (tile.fragments, tile.panels * PANEL // 8, 4))
    with b.loops(sums.shape, kind=Loop.UNROLLED) as at:
        b.store(sums[at], 0)
    return sums


def _run(tiling: Tiling) -> int:
    return 2 if tiling.in_place else CELL


def _sum(sums: Buffer, panel: Dim, n: Dim, lane: Dim) -> Expr:
    return sums[n // 2, panel * 4 + lane // 2, n % 2 * 2 + lane % 2]


def _cell(tiling: Tiling, place: Place, warp: Expr, lane: Dim, panel: Dim, n: Dim) -> tuple[Expr, Expr]:
    tile = tiling.tile
    row = (n // 2 * tile.row_warps + warp % tile.row_warps) * FRAGMENT_ROWS + n % 2 * 8 + lane // 4
    column = (warp // tile.row_warps * tile.panels + panel) * PANEL + lane % 4 * _run(tiling)
    return place.row + row, place.column_tile * tile.columns + column


class Finisher:
    """For tiles whose sums are complete in one block. All threads of the block make it, as the kernel begins."""

    def __init__(self, b: Builder, tiling: Tiling) -> None:
        self._tiling, self._tile = tiling, tiling.tile
        tile, outlet = tiling.tile, tiling.problem.outlet
        self._slabs = allocate_slabs(b, outlet, tile.warps * tile.teams, tile.slabs) if outlet and tile.slabs else None

    def begin(self, b: Builder, place: Place, warp: Expr, lane: Expr) -> None:
        """Starts the first fetches for a tile. Warps are counted through all teams."""
        self._place, self._warp, self._lane = place, warp, lane
        locate = functools.partial(_cell, self._tiling, place, warp % self._tile.warps, lane)
        self._fetch(b, place, self._tile.panels, 2 * self._tile.fragments, locate)

    def _fetch(self, b: Builder, place: Place, count: int, height: int, locate: Locate) -> None:
        tiling, problem = self._tiling, self._tiling.problem
        results = Results(problem.rows, problem.columns, functools.partial(tiling.store, place), problem.sums_dtype)
        spare = tiling.tile.spare_registers(tiling.has_totals)
        self._cells = Cells(b, results, count, height, locate, spare, _run(tiling))
        self._cells.prefetch(b)

    def finish(self, b: Builder, sums: Buffer) -> None:
        def totals(panel: Expr, n: Expr) -> Callable[[Expr], Expr]:
            return functools.partial(_sum, sums, panel, n)

        if self._slabs is None or (outlet := self._tiling.problem.outlet) is None:
            self._cells.finish(b, totals)
        else:
            corner = functools.partial(_cell, self._tiling, self._place, self._warp % self._tile.warps, 0)
            self._cells.finish_through(b, Slabs(outlet, self._slabs, self._warp, self._lane), corner, totals)

    def end(self, b: Builder) -> None:
        """After a warp's last tile."""
        if self._slabs is not None:
            ptx.wait_for_stores(b, 0)

    def stand_by(self, b: Builder) -> None:
        """What threads that hold no sums do instead."""


class _ClusterFinisher(Finisher):
    """For a tile whose depth a cluster divides. The warps' cells are dealt out to its blocks, which add them up."""

    def __init__(self, b: Builder, tiling: Tiling, rank: Expr, thread: Expr) -> None:
        super().__init__(b, tiling)
        tile, self._rank = tiling.tile, rank
        self._pieces = tile.sums // CELL * tile.warps
        self._turns = ceil_div(tile.sums // CELL, tile.splits)
        dtype = tiling.problem.sums_dtype
        self._inbox = b.allocate("inbox", dtype, (self._turns * tile.warps, tile.splits, 2, WARP, 4), Scope.SHARED)
        self._delivered = b.allocate("delivered", "uint64", (1,), Scope.SHARED).address()
        with b.if_(thread.equal(0)):
            ptx.start_signal(b, self._delivered, 1)
            own = ceil_div(self._pieces - rank, tile.splits)
            ptx.expect_bytes(b, self._delivered, own * tile.splits * WARP * CELL * dtype.bytes)
            ptx.publish_to_cluster(b)
        ptx.arrive_at_cluster(b)

    def begin(self, b: Builder, place: Place, warp: Expr, lane: Expr) -> None:
        tile, height = self._tile, 2 * self._tile.fragments

        def locate(turn: Expr, _: Dim) -> tuple[Expr, Expr]:
            piece = (turn * tile.warps + warp) * tile.splits + self._rank
            cell = piece // tile.warps
            row, column = _cell(self._tiling, place, piece % tile.warps, lane, cell // height, cell % height)
            return select(piece < self._pieces, row, as_index(self._tiling.problem.rows)), column

        self._warp, self._lane = warp, lane
        ptx.wait_for_cluster(b)
        self._fetch(b, place, self._turns, 1, locate)

    def stand_by(self, b: Builder) -> None:
        ptx.wait_for_cluster(b)

    def finish(self, b: Builder, sums: Buffer) -> None:
        tile, inbox = self._tile, self._inbox
        with b.unroll(tile.panels) as panel, b.unroll(2 * tile.fragments) as n, b.unroll(2) as half:
            piece = (panel * 2 * tile.fragments + n) * tile.warps + self._warp
            values = pack([_sum(sums, panel, n, half * 4 + lane) for lane in range(4)])
            destination = inbox.address(piece // tile.splits, self._rank, half, self._lane, 0)
            ptx.send_to_block(b, piece % tile.splits, destination, values, self._delivered)
        ptx.wait_for_phase(b, self._delivered, 0)

        def totals(turn: Expr, _: Expr) -> Callable[[Expr], Expr]:
            total = b.allocate("total", inbox.dtype, (CELL,))
            with b.unroll(2) as half, b.vectorize(4) as lane:
                parts = [inbox[turn * tile.warps + self._warp, n, half, self._lane, lane] for n in range(tile.splits)]
                b.store(total[half * 4 + lane], sum(parts[1:], parts[0]))
            return total.__getitem__

        self._cells.finish(b, totals)


def make_finisher(b: Builder, tiling: Tiling, block: Expr, thread: Expr) -> Finisher:
    return _ClusterFinisher(b, tiling, tiling.place(block).split, thread) if tiling.clustered else Finisher(b, tiling)
