"""A product on sm_90a: one group of warps only copies, and the others only multiply. They meet at a ring of stages.

A block stays on its multiprocessor and takes tile after tile, so one tile is copied during the last one's epilogue.
With two teams, one also multiplies while the other is in its epilogue.
"""

from __future__ import annotations

from tilewright.ir import Builder, Dim, Expr, Loop, Scope, select
from tilewright.ir.gpu import run_of
from tilewright.ir.intrinsics import barrier
from tilewright.ir.shapes import ceil_div, smaller
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia import overlap
from tilewright.kernels.nvidia.epilogue import allocate_sums, make_finisher
from tilewright.kernels.nvidia.instructions import LINE, WARP, WARP_GROUP
from tilewright.kernels.nvidia.tile import FRAGMENT_ROWS, LeftCopier, Place, Tiling


def write(b: Builder, tiling: Tiling) -> None:
    tile = tiling.tile
    blocks = tiling.count if tiling.clustered else smaller(tiling.count, tiling.target.multiprocessors * tile.resident)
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
        # For each stage, that it is full and that it is free; then for each team, that it may multiply.
        self.signals = b.allocate("signals", "uint64", (2 * tile.stages + tile.teams,), Scope.SHARED)
        with b.if_(thread < self.signals.shape[0]):
            ptx.start_signal(b, self.signals.address(thread), select(thread < tile.stages, WARP_GROUP + 1, tile.warps))
            ptx.publish_to_engines(b)
        b.evaluate(barrier())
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
        tiling, stage = self.tiling, self.right.address(position % self.tiling.tile.stages, 0, 0)
        ptx.copy_bulk(self.b, stage, tiling.right_address(place, step), tiling.tile.columns * LINE, self.full(position))

    def feed(self, thread: Expr) -> None:
        b, tiling, stages = self.b, self.tiling, self.tiling.tile.stages
        early = smaller(stages, tiling.steps) if tiling.right_is_fixed else 0
        with b.if_(thread.equal(0)), b.loop(early, "step", tiling.step_loop) as step:
            self.copy_right(self.place(0), step, step)
        tiling.prefetch_right(b, self.place(0), thread, stages)
        with b.loop(self.rounds, "round", Loop.ROLLED) as number:
            place = self.place(number)
            copier = LeftCopier(b, tiling, place, thread, WARP_GROUP)
            overlap.wait(b, tiling.target)
            with b.loop(tiling.steps, "step", tiling.step_loop) as step:
                position = number * tiling.steps + step
                with b.if_(position >= stages):
                    ptx.wait_for_phase(b, self.free(position), position // stages + 1)
                copier.copy(b, self.left, position % stages, step)
                ptx.arrive_after_copies(b, self.full(position))
                with b.if_(thread.equal(0) & (position >= early)):
                    self.copy_right(place, step, position)
        ptx.commit_copies(b)
        ptx.wait_for_copies(b, 0)
        self.finisher.stand_by(b)

    def multiply(self, thread: Expr, group: Expr) -> None:
        b, tiling, tile = self.b, self.tiling, self.tiling.tile
        groups, row_groups = tile.warps // 4, tile.row_warps // 4
        team, warp, lane = thread // (tile.warps * WARP), thread // WARP % tile.warps, thread % WARP
        uniform_team, member = (group // groups, group % groups) if tile.teams > 1 else (0, group % groups)
        count = tile.sums // tile.fragments

        def release(signal: Expr) -> None:
            with b.if_(lane.equal(0)):
                ptx.arrive(b, signal)

        overlap.wait(b, tiling.target)
        with b.loop(ceil_div(self.rounds - uniform_team, tile.teams), "round", Loop.ROLLED) as number:
            place, first = self.place(number * tile.teams + team), (number * tile.teams + uniform_team) * tiling.steps
            self.finisher.begin(b, place, warp, lane)
            sums = allocate_sums(b, tiling)
            ptx.pin(b, sums)
            if tile.teams > 1:
                ptx.wait_for_phase(b, self.turn(team), number + team + 1)
            with b.loop(tiling.steps, "step", tiling.step_loop) as step:
                position = first + step
                ptx.wait_for_phase(b, self.full(position), position // tile.stages)
                ptx.open_group_multiplies(b)
                with b.unroll(tiling.line // tiling.instruction.depth) as part, b.unroll(tile.fragments) as m:
                    row = (m * row_groups + member % row_groups) * 4 * FRAGMENT_ROWS
                    matrix = member // row_groups * (count // 4)
                    rows = self.left.address(position % tile.stages, row, part * 2 * tiling.lanes)
                    columns = self.right.address(position % tile.stages, matrix, part * 16 * tiling.lanes)
                    ptx.start_group_multiply(b, tiling.instruction, run_of(sums, m, 0, 0, count=count), rows, columns)
                ptx.commit_group_multiplies(b)
                ptx.wait_for_group_multiplies(b, 1)
                with b.if_(step > 0):
                    release(self.free(position - 1))
            if tile.teams > 1:
                release(self.turn(1 - team))
            ptx.wait_for_group_multiplies(b, 0)
            ptx.pin(b, sums)
            release(self.free(first + tiling.steps - 1))
            self.finisher.finish(b, sums)
