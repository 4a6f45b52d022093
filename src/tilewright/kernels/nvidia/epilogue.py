"""From a warp's sums to memory, through whatever was fused after the product.

A thread finishes cells of 8 neighbouring columns, straight from its registers. What the epilogue reads, such as a bias
or a residual, is fetched well before it is needed, since nothing else would hide the wait.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from tilewright.dtype import FLOAT32, DType
from tilewright.ir import Buffer, Builder, Dim, Expr, Load, Loop, Scope, Var, as_index, minimum, select, substitute
from tilewright.ir.expr import Call, Select, const, pack
from tilewright.ir.intrinsics import absolute, copysign, multiply_add
from tilewright.ir.shapes import ceil_div
from tilewright.ir.stmt import Store
from tilewright.ir.traverse import expressions, map_expressions, rewriter, statements, substitute_block
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia.instructions import WARP
from tilewright.kernels.nvidia.operands import is_multiple
from tilewright.kernels.nvidia.tile import FRAGMENT_ROWS, PANEL, Place, Tile, Tiling

CELL = 8
# log2(1 - erf(x)) / x on [0, 4], from the highest power down. It gives erf within 1e-6.
_ERFC_EXPONENT = (-0.0029441597, 0.029590049, -0.14866564, -0.91850936, -1.627889)


def _quick_erf(node: Expr) -> Expr:
    if not (isinstance(node, Call) and node.intrinsic.name == "erf" and node.dtype is FLOAT32):
        return node
    size = minimum(absolute(node.operands[0]), 4.0)
    highest = const(_ERFC_EXPONENT[0])
    exponent = size * functools.reduce(lambda total, term: multiply_add(total, size, term), _ERFC_EXPONENT[1:], highest)
    return copysign(1.0 - ptx.quick_exp2(exponent), node.operands[0])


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

    Making them starts the fetches of as many batches as fit in the `spare` registers.
    """

    def __init__(
        self,
        b: Builder,
        results: Results,
        count: int,
        height: int,
        locate: Callable[[Expr, Expr], tuple[Expr, Expr]],
        spare: int,
    ) -> None:
        self._results, self._count, self._height, self._locate = results, count, height, locate
        self._whole = is_multiple(results.columns, CELL)
        self._row, self._column, self._total = Var("row"), Var("column"), Var("total", results.dtype, is_data=True)
        draft = Builder()
        results.store(draft, self._row, self._column, self._total)
        self._body = draft.block()
        if all(stmt.value.dtype.bits <= 16 for stmt in statements(self._body) if isinstance(stmt, Store)):
            self._body = map_expressions(self._body, rewriter(_quick_erf))
        loads = dict.fromkeys(x for stmt in self._body for root in expressions(stmt) for x in _certain_loads(root))
        self._fetched = {x: b.allocate("fetched", x.dtype, (count, self._rows_of(x), CELL)) for x in loads}
        registers = sum(self._rows_of(x) * CELL * x.dtype.bytes // 4 for x in loads)
        self._ahead = max(1, min(count, spare // max(registers, 1)))
        with b.unroll(self._ahead) as batch:
            self._fetch(b, batch)

    def _rows_of(self, load: Load) -> int:
        return self._height if self._row in load.free_vars else 1

    def _lanes(self, b: Builder) -> AbstractContextManager[Expr]:
        return b.loop(CELL, "lane", Loop.VECTORIZED if self._whole else Loop.UNROLLED)

    def _fetch(self, b: Builder, batch: Expr) -> None:
        rows, columns = self._results.rows, self._results.columns
        for load, held in self._fetched.items():
            with b.unroll(self._rows_of(load)) as n, self._lanes(b) as lane:
                row, first = self._locate(batch, n)
                column = minimum(first, columns - CELL) + lane if self._whole else minimum(first + lane, columns - 1)
                b.store(
                    held[batch, n, lane], substitute(load, {self._row: minimum(row, rows - 1), self._column: column})
                )

    def finish(self, b: Builder, totals: Callable[[Expr, Expr], Callable[[Expr], Expr]]) -> None:
        """`totals(batch, n)` gives a cell's sums by lane."""
        with b.unroll(self._count) as batch:
            with b.unroll(self._height) as n:
                row, first = self._locate(batch, n)
                with b.if_((row < self._results.rows) & (first < self._results.columns)):
                    total = totals(batch, n)
                    with self._lanes(b) as lane, b.if_(self._whole or first + lane < self._results.columns):
                        held: dict[Expr, Expr] = {x: y[batch, n % y.shape[1], lane] for x, y in self._fetched.items()}
                        body = map_expressions(self._body, rewriter(lambda node: held.get(node, node)))
                        values = {self._row: row, self._column: first + lane, self._total: total(lane)}
                        b.emit(*substitute_block(body, values))
            with b.if_(batch + self._ahead < self._count):
                self._fetch(b, batch + self._ahead)


def allocate_sums(b: Builder, tiling: Tiling) -> Buffer:
    """As (fragment, matrix of 8 columns, 4): a pair of columns in one row, then in the eighth row below it."""
    tile = tiling.tile
    sums = b.allocate("sums", tiling.problem.sums_dtype, (tile.fragments, tile.panels * PANEL // 8, 4))
    with b.loops(sums.shape, kind=Loop.UNROLLED) as at:
        b.store(sums[at], 0)
    return sums


def _sum(sums: Buffer, panel: Dim, n: Dim, lane: Dim) -> Expr:
    return sums[n // 2, panel * 4 + lane // 2, n % 2 * 2 + lane % 2]


def _cell(tile: Tile, place: Place, warp: Expr, lane: Expr, panel: Dim, n: Dim) -> tuple[Expr, Expr]:
    row = (n // 2 * tile.row_warps + warp % tile.row_warps) * FRAGMENT_ROWS + n % 2 * 8 + lane // 4
    column = (warp // tile.row_warps * tile.panels + panel) * PANEL + lane % 4 * CELL
    return place.row + row, place.column_tile * tile.columns + column


class Finisher:
    """For tiles whose sums are complete in one block. All threads of the block make it, as the kernel begins."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling, self._tile = tiling, tiling.tile

    def begin(self, b: Builder, place: Place, warp: Expr, lane: Expr) -> None:
        """Starts the first fetches for a tile."""
        locate = functools.partial(_cell, self._tile, place, warp, lane)
        self._fetch(b, place, self._tile.panels, 2 * self._tile.fragments, locate)

    def _fetch(
        self, b: Builder, place: Place, count: int, height: int, locate: Callable[[Expr, Expr], tuple[Expr, Expr]]
    ) -> None:
        tiling, problem = self._tiling, self._tiling.problem
        results = Results(problem.rows, problem.columns, functools.partial(tiling.store, place), problem.sums_dtype)
        self._cells = Cells(b, results, count, height, locate, tiling.tile.spare_registers)

    def finish(self, b: Builder, sums: Buffer) -> None:
        self._cells.finish(b, lambda panel, n: functools.partial(_sum, sums, panel, n))

    def stand_by(self, b: Builder) -> None:
        """What threads that hold no sums do instead."""


class _ClusterFinisher(Finisher):
    """For a tile whose depth a cluster divides. The warps' cells are dealt out to its blocks, which add them up."""

    def __init__(self, b: Builder, tiling: Tiling, rank: Expr, thread: Expr) -> None:
        super().__init__(tiling)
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
        ptx.arrive_at_cluster(b)

    def begin(self, b: Builder, place: Place, warp: Expr, lane: Expr) -> None:
        tile, height = self._tile, 2 * self._tile.fragments

        def locate(turn: Expr, _: Dim) -> tuple[Expr, Expr]:
            piece = (turn * tile.warps + warp) * tile.splits + self._rank
            cell = piece // tile.warps
            row, column = _cell(tile, place, piece % tile.warps, lane, cell // height, cell % height)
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
    return _ClusterFinisher(b, tiling, tiling.place(block).split, thread) if tiling.clustered else Finisher(tiling)
