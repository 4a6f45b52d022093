"""A product on sm_90a: one group of warps only copies, and the others only multiply. They meet at a ring of stages.

A block stays on its multiprocessor and takes tile after tile, so one tile is copied during the last one's epilogue.
With two teams, one also multiplies while the other is in its epilogue.
"""

from __future__ import annotations

from collections.abc import Callable

from tilewright.ir import Buffer, Builder, Dim, Expr, Loop, Scope, as_index, select
from tilewright.ir.gpu import run_of
from tilewright.ir.intrinsics import barrier
from tilewright.ir.shapes import ceil_div, smaller
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia import overlap
from tilewright.kernels.nvidia.boxes import Corner
from tilewright.kernels.nvidia.epilogue import allocate_sums, make_finisher
from tilewright.kernels.nvidia.instructions import FRAGMENT_ROWS, LINE, WARP, WARP_GROUP, SharedMatrix
from tilewright.kernels.nvidia.tile import LeftCopier, Place, Tiling


def write(b: Builder, tiling: Tiling) -> None:
    tile = tiling.tile
    room = tiling.target.multiprocessors * tile.resident // tile.sharing * tile.sharing
    blocks = tiling.count if tiling.clustered else smaller(tiling.count, room)
    with b.threads(blocks, "blockIdx.x") as block, b.threads(tile.threads, "threadIdx.x") as thread:
        ring = _Ring(b, tiling, block, blocks, thread)
        multipliers = tile.threads - WARP_GROUP
        group = ptx.own_group(b, thread)
        trades = tile.threads > 2 * WARP_GROUP and tile.resident == 1
        with b.if_(group.equal(multipliers // WARP_GROUP)):
            if trades:
                ptx.resize_registers(b, tile.traded_registers[0], more=False)
            ring.feed(thread % WARP_GROUP)
        with b.else_():
            if trades:
                ptx.resize_registers(b, tile.traded_registers[1], more=True)
            ring.multiply(thread % multipliers, group)


class _Ring:
    def __init__(self, b: Builder, tiling: Tiling, block: Expr, blocks: Dim, thread: Expr) -> None:
        tile = tiling.tile
        self.b, self.tiling, self.block, self.blocks = b, tiling, block, blocks
        self.rounds = 1 if tiling.clustered else ceil_div(tiling.count - block, blocks)
        self.left, self.right = tiling.allocate_stages(b)
        pitched, in_place = tiling.problem.left.pitched, tiling.in_place
        # TMA is slow to fill rows with zeros, and the sums of rows that don't exist are dropped anyway.
        height = min(tile.rows, tiling.problem.rows) if isinstance(tiling.problem.rows, int) else tile.rows
        self.left_boxes = pitched.boxes(height, tiling.line) if pitched and tile.boxed else None
        self.right_boxes = None
        if in_place:
            rows = tiling.line if in_place.row_major else tile.columns
            self.right_boxes = in_place.pitched.boxes(rows // tile.sharing, tiling.line)
        # For each stage, that it is full and that it is free; then for each team, that it may multiply.
        self.signals = b.allocate("signals", "uint64", (2 * tile.stages + tile.teams,), Scope.SHARED)
        with b.if_(thread < self.signals.shape[0]):
            readers = select(thread < 2 * tile.stages, as_index(tile.warps * tile.sharing), tile.warps)
            writers = 2 if tile.boxed else WARP_GROUP + 1
            ptx.start_signal(b, self.signals.address(thread), select(thread < tile.stages, writers, readers))
            ptx.publish_to_engines(b)
            if tile.sharing > 1:
                ptx.publish_to_cluster(b)
        with b.if_(thread.equal(WARP)):
            for boxes in filter(None, (self.left_boxes, self.right_boxes)):
                ptx.prefetch_map(b, boxes.layout)
        b.evaluate(barrier())
        if tile.sharing > 1:
            ptx.arrive_at_cluster(b)
            ptx.wait_for_cluster(b)
        self.finisher = make_finisher(b, tiling, block, thread)

    def full(self, position: Dim) -> Expr:
        return self.signals.address(position % self.tiling.tile.stages)

    def free(self, position: Dim) -> Expr:
        return self.signals.address(self.tiling.tile.stages + position % self.tiling.tile.stages)

    def turn(self, team: Dim) -> Expr:
        return self.signals.address(2 * self.tiling.tile.stages + team)

    def place(self, number: Dim) -> Place:
        return self.tiling.place(self.block + number * self.blocks)

    def copy_right(self, place: Place, step: Expr, position: Expr) -> None:
        b, tiling, tile = self.b, self.tiling, self.tiling.tile
        full, rank, nbytes = self.full(position), self.block % tile.sharing, tile.columns * LINE

        def stage(offset: Dim) -> Expr:
            return self.right.address(position % tile.stages, 0, offset)

        if self.right_boxes and (in_place := tiling.in_place):
            ptx.expect_bytes(b, full, nbytes)
            depth, column = tiling.depth_at(place, step), place.column_tile * tile.columns
            first, rows = (depth, tiling.problem.depth) if in_place.row_major else (column, tiling.problem.columns)
            own = rank * self.right_boxes.layout.box_rows
            start = in_place.start(place.batch) + (first + own) * in_place.pitched.stride
            with b.unroll(tile.columns // tiling.line if in_place.row_major else 1) as box:
                corner = Corner(start, column + box * tiling.line if in_place.row_major else depth, rows - first - own)
                self.right_boxes.load(b, stage((box * tiling.line + own) * tiling.line), corner, full, tile.sharing)
        elif tile.sharing > 1:
            ptx.expect_bytes(b, full, nbytes)
            own = rank * (tile.columns * tiling.line // tile.sharing)
            source = tiling.right_address(place, step, own)
            ptx.multicast_bulk(b, stage(own), source, nbytes // tile.sharing, full, tile.sharing)
        else:
            ptx.copy_bulk(b, stage(0), tiling.right_address(place, step), nbytes, full)

    def columns(self, stage: Expr, matrix: Dim, part: Expr) -> SharedMatrix:
        """Two chunks of the depth, from a matrix of 8 columns on."""
        tiling, start = self.tiling, self.right.address(stage, matrix, 0)
        if not tiling.in_place:
            return SharedMatrix(start, part * 16 * tiling.lanes, is_packed=True)
        if tiling.in_place.row_major:
            return SharedMatrix(start, part * tiling.instruction.depth * tiling.line, box_bytes=tiling.line * LINE)
        return SharedMatrix(start, part * 2 * tiling.lanes)

    def left_copier(self, place: Place, thread: Expr) -> Callable[[Expr, Expr], None]:
        """Gives what copies a step of the left operand to a position in the ring."""
        b, tiling, tile, boxes = self.b, self.tiling, self.tiling.tile, self.left_boxes
        if boxes is None:
            copier = LeftCopier(b, tiling, place, thread, WARP_GROUP)

            def gather(step: Expr, position: Expr) -> None:
                copier.copy(b, self.left, position % tile.stages, step)
                ptx.arrive_after_copies(b, self.full(position))

            return gather
        start = tiling.problem.left.row(place.batch, as_index(0))[0] + place.row * boxes.layout.stride

        def load(step: Expr, position: Expr) -> None:
            ptx.expect_bytes(b, self.full(position), boxes.layout.box_rows * LINE)
            corner = Corner(start, tiling.depth_at(place, step), tiling.problem.rows - place.row)
            boxes.load(b, self.left.address(position % tile.stages, 0, 0), corner, self.full(position))

        return load

    def feed(self, thread: Expr) -> None:
        b, tiling, tile, stages = self.b, self.tiling, self.tiling.tile, self.tiling.tile.stages
        early = smaller(stages, tiling.steps) if tiling.right_is_fixed else 0
        with b.if_(thread.equal(0)), b.loop(early, "step", tiling.step_loop) as step:
            self.copy_right(self.place(0), step, step)
        tiling.prefetch_right(b, self.place(0), thread, stages)
        with b.if_(not tile.boxed or thread.equal(0)):
            with b.loop(self.rounds, "round", Loop.ROLLED) as number:
                place = self.place(number)
                copy_left = self.left_copier(place, thread)
                overlap.wait(b, tiling.target)
                with b.loop(tiling.steps, "step", tiling.step_loop) as step:
                    position = number * tiling.steps + step
                    with b.if_(position >= stages):
                        ptx.wait_for_phase(b, self.free(position), position // stages + 1)
                    copy_left(step, position)
                    with b.if_(thread.equal(0) & (position >= early)):
                        self.copy_right(place, step, position)
            # A block must outlast the others' arrivals at its signals.
            with b.loop(stages if tile.sharing > 1 else 0, "stage", Loop.ROLLED) as stage:
                position = self.rounds * tiling.steps + stage
                ptx.wait_for_phase(b, self.free(position), position // stages + 1)
        if not tile.boxed:
            ptx.commit_copies(b)
            ptx.wait_for_copies(b, 0)
        self.finisher.stand_by(b)

    def multiply(self, thread: Expr, group: Expr) -> None:
        b, tiling, tile = self.b, self.tiling, self.tiling.tile
        groups, lane = tile.warps // 4, thread % WARP
        team = group // groups if tile.teams > 1 else 0
        overlap.wait(b, tiling.target)
        with b.loop(ceil_div(self.rounds - team, tile.teams), "round", Loop.ROLLED) as number:
            own = number * tile.teams + team
            first, last = own * tiling.steps, (own + 1) * tiling.steps - 1
            self.finisher.begin(b, self.place(own), thread // WARP, lane)
            totals = allocate_sums(b, tiling)
            sums = allocate_sums(b, tiling) if tiling.has_totals else totals
            ptx.pin(b, sums)
            if tile.teams > 1:
                ptx.wait_for_phase(b, self.turn(team), number + team + 1)
            size = tiling.blocks.size if tiling.has_totals else tiling.steps
            with b.loop(ceil_div(tiling.steps, size) if tiling.has_totals else 1, "block", Loop.ROLLED) as block:
                with b.loop(smaller(size, tiling.steps - block * size), "step", tiling.step_loop) as step:
                    position = first + block * size + step
                    self.start_step(sums, position, group % groups, step if tiling.has_totals else 1)
                    ptx.wait_for_group_multiplies(b, 1)
                    with b.if_(position > first):
                        self.release(position - 1, lane)
                if tile.teams > 1:
                    with b.if_(lane.equal(0) & ((block + 1) * size >= tiling.steps)):
                        ptx.arrive(b, self.turn(1 - team))
                ptx.wait_for_group_multiplies(b, 0)
                ptx.pin(b, sums)
                if tiling.has_totals:
                    with b.loops(sums.shape, kind=Loop.UNROLLED) as at:
                        b.store(totals[at], totals[at] + sums[at])
            if tile.slabs:
                # This is long over. Without its branch, the assembler moves the epilogue above the wait for the sums,
                # and then has each multiply wait for the one before.
                ptx.wait_for_phase(b, self.full(last), last // tile.stages)
            self.release(last, lane)
            self.finisher.finish(b, totals)
        self.finisher.end(b)

    def start_step(self, sums: Buffer, position: Expr, member: Expr, adds: Dim) -> None:
        """For a group that is this `member` of its team. Unless it `adds`, the step replaces the sums."""
        b, tiling, tile = self.b, self.tiling, self.tiling.tile
        row_groups, count = tile.row_warps // 4, tile.sums // tile.fragments
        ptx.wait_for_phase(b, self.full(position), position // tile.stages)
        ptx.open_group_multiplies(b)
        with b.unroll(tiling.line // tiling.instruction.depth) as part, b.unroll(tile.fragments) as m:
            row = (m * row_groups + member % row_groups) * 4 * FRAGMENT_ROWS
            rows = SharedMatrix(self.left.address(position % tile.stages, row, 0), part * 2 * tiling.lanes)
            columns = self.columns(position % tile.stages, member // row_groups * (count // 4), part)
            own = run_of(sums, m, 0, 0, count=count)
            ptx.start_group_multiply(b, tiling.instruction, own, rows, columns, adds + part)
        ptx.commit_group_multiplies(b)

    def release(self, position: Expr, lane: Expr) -> None:
        """Tells each block that fills a part of the stage."""
        sharing = self.tiling.tile.sharing
        with self.b.if_(lane < sharing):
            if sharing > 1:
                ptx.arrive_in_block(self.b, lane, self.free(position))
            else:
                ptx.arrive(self.b, self.free(position))
