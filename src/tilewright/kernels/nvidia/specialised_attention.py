"""Attention on sm_90a: one warp has TMA fetch queries, keys and values, and groups of warps take 64 queries each.

A group starts the scores of one step together with the weighted values of the step before. The groups take turns at
that, so one does its softmax while the tensor cores work for another. A block stays resident and takes tile after tile.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright import ops
from tilewright.dtype import FLOAT32, INT32
from tilewright.graph.nodes import typical
from tilewright.ir import (
    Attributes,
    Buffer,
    Builder,
    Dim,
    Expr,
    Load,
    Loop,
    Scope,
    Var,
    as_index,
    cast,
    clamp,
    const,
    gpu,
    if_then_else,
    maximum,
    minimum,
    select,
    simplify,
)
from tilewright.ir.gpu import run_of
from tilewright.ir.intrinsics import barrier
from tilewright.ir.shapes import ceil_div, is_one, is_static, product, round_up, same_size, smaller, unravel
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu.online import RunningSums
from tilewright.kernels.nvidia import attention, overlap
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia.attention import SUM_BLOCKS
from tilewright.kernels.nvidia.boxes import Boxes, Corner, Pitched
from tilewright.kernels.nvidia.epilogue import Cells, Results
from tilewright.kernels.nvidia.instructions import (
    CHUNK,
    FRAGMENT_ROWS,
    LINE,
    PANEL,
    WARP,
    WARP_GROUP,
    SharedMatrix,
)
from tilewright.kernels.nvidia.operands import rearranged
from tilewright.kernels.nvidia.slabs import Slabs, allocate_slabs, find_outlet
from tilewright.kernels.nvidia.softmax import Softmax, across_row
from tilewright.kernels.nvidia.splits import Grouped
from tilewright.kernels.nvidia.survey import Steps, Survey
from tilewright.kernels.operand import Operand, rearrange
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import broadcast_indices
from tilewright.target import GpuTarget

_QUERIES = 64
_BOX = LINE // 2
"""Columns."""
_WIDEST_HEAD = 256
_FEWEST_QUERIES, _ENOUGH_KEYS = 128, 384
_SPARE_BYTES = 2048
_RESULT_BYTES = 2
"""Slabs have room for elements of this size. The warps write wider ones themselves."""


@dataclass(frozen=True)
class Pipeline:
    groups: int
    keys: int
    """In each step."""
    stages: int
    """Steps that shared memory holds."""
    query_stages: int
    slabs: int
    """For each warp, of results that wait in shared memory for TMA."""

    @property
    def rows(self) -> int:
        return self.groups * _QUERIES

    @property
    def registers(self) -> tuple[int, int]:
        """For a thread that copies, and for one that multiplies."""
        return (32, 160) if self.groups == 3 else (40, 232)


def _varies(problem: Grouped) -> bool:
    """Whether queries differ in the keys that they see."""
    return problem.seen is not None and len(problem.seen.shape) > 1 and not is_one(problem.seen.shape[-2])


def _together(problem: Grouped, tiles: int, target: GpuTarget) -> int:
    """Tiles that a block takes in a row. Under a causal mask, the first and the last take as long as any such pair."""
    return 2 if _varies(problem) and tiles > target.multiprocessors else 1


def candidates(fused: Fused, target: GpuTarget) -> list[Pipeline]:
    """The quickest first."""
    problem = Grouped(fused)
    depth, width = (typical(x.shape[-1]) for x in (problem.queries, problem.values))
    queries, key_count, heads = map(typical, (problem.query_count, problem.key_count, product(fused.shape[:-2])))
    query_bytes, value_bytes = (ceil_div(size, _BOX) * LINE for size in (depth, width))
    panels, found = ceil_div(width, PANEL), []
    # More than 128 keys in a step are no faster, but for few keys they may save a step.
    for groups, keys in itertools.product((2, 3), range(64, 209 if key_count <= 416 else 129, 16)):
        for stages, query_stages, slabs in ((3, 2, panels), (2, 2, panels), (2, 1, panels), (2, 1, 1)):
            each = Pipeline(groups, keys, stages, query_stages, slabs)
            nbytes = query_stages * each.rows * query_bytes + stages * keys * (query_bytes + value_bytes)
            nbytes += each.rows * slabs * PANEL * _RESULT_BYTES + _SPARE_BYTES
            if nbytes <= target.max_shared_bytes and panels * PANEL // 2 + keys * 3 // 4 + 32 <= each.registers[1]:
                found.append(each)
                break

    def cycles(each: Pipeline) -> float:
        """Fitted to an H100."""
        tiles = heads * ceil_div(queries, each.rows)
        together = _together(problem, tiles, target)
        steps = ceil_div(key_count, each.keys)
        if _varies(problem):  # it is taken to be causal
            steps = min(steps, (key_count + each.rows) / 2 / each.keys + (each.rows % each.keys > 0) / 2)
        # What one group needs of the tensor cores and of the exponential units, and what it waits for besides.
        multiplies, exponentials = each.keys * (depth + width) / 32 + 32, each.keys * 4.2
        step = max(each.groups * (max(multiplies, exponentials) + 110), multiplies + exponentials + 440)
        return ceil_div(tiles, together * target.multiprocessors) * together * (steps * step + 1500)

    return sorted(found, key=cycles)


def applies(fused: Fused, target: GpuTarget) -> bool:
    if fused.op is not ops.attention or fused.has_empty_tensor or fused.dtype.bits != 16:
        return False
    problem = Grouped(fused)
    heads = (problem.queries.shape[-1], problem.values.shape[-1])
    if not is_static(heads) or any(typical(size) % 8 or typical(size) > _WIDEST_HEAD for size in heads):
        return False
    is_plain = problem.scales_late and not problem.zeroes_nan_rows
    queries, tiles = typical(problem.query_count), typical(product(fused.shape[:-1])) // _FEWEST_QUERIES
    has_work = tiles > target.multiprocessors // 4 or typical(problem.key_count) >= _ENOUGH_KEYS
    is_large = queries >= _FEWEST_QUERIES and (has_work or not attention.applies(fused, target))
    has_groups = ptx.find_multiply(target, fused.dtype, WARP_GROUP) is not None
    return is_plain and is_large and has_groups and bool(candidates(fused, target))


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    _Kernel(fused, recorder, target, recorder.choose(candidates(fused, target))).launch()


@dataclass(frozen=True)
class _Source:
    """An operand with a row for each query or key."""

    operand: Operand
    boxes: Boxes

    @staticmethod
    def of(recorder: Recorder, target: GpuTarget, operand: Operand, box_rows: int) -> _Source:
        """A launch copies it first, unless TMA can read it as it lies."""
        *_, row, column = at = [Var(f"i{n}", is_size=True) for n in range(len(operand.shape))]
        element, (rows, width), pitched = simplify(operand[at]), operand.shape[-2:], None
        if isinstance(element, Load) and recorder.alignment(element.buffer) % CHUNK == 0:
            pitched = Pitched.at(element.buffer, element.index, row, rows, column, width)
        if pitched is None:
            copy = rearranged(recorder, target, operand, lambda x: x)
            operand, pitched = Operand.of(copy), Pitched(copy, typical(width), typical(width))
        return _Source(operand, pitched.boxes(box_rows, _BOX))

    def load(self, b: Builder, stages: Buffer, stage: Dim, head: Sequence[Expr], row: Expr, signal: Expr) -> None:
        shape, layout = self.operand.shape, self.boxes.layout
        first = simplify(self.operand[[*broadcast_indices(shape[:-2], head), 0, 0]])
        assert isinstance(first, Load)
        ptx.expect_bytes(b, signal, stages.shape[1] * layout.box_rows * LINE)
        with b.unroll(typical(stages.shape[1])) as box:
            corner = Corner(first.index + row * layout.stride, box * _BOX, shape[-2] - row)
            self.boxes.load(b, stages.address(stage, box, 0, 0), corner, signal)


class _Ring:
    """Stages of one operand in shared memory. Each has a signal that it is full, and one that it is free."""

    def __init__(self, b: Builder, source: _Source, count: int, signals: Callable[[Dim], Expr]) -> None:
        layout = source.boxes.layout
        shape = (count, ceil_div(layout.width, _BOX), layout.box_rows, _BOX)
        self.b, self.source, self.count, self._signal = b, source, count, signals
        self.stages = b.allocate("stages", source.operand.dtype, shape, Scope.SHARED)

    def wait_until_free(self, position: Expr) -> None:
        ptx.wait_for_phase(self.b, self._signal(self.count + position % self.count), position // self.count + 1)

    def fill(self, position: Expr, head: Sequence[Expr], row: Expr) -> None:
        self.source.load(self.b, self.stages, position % self.count, head, row, self._signal(position % self.count))

    def wait_until_full(self, position: Expr) -> None:
        ptx.wait_for_phase(self.b, self._signal(position % self.count), position // self.count)

    def release(self, position: Expr, lane: Expr) -> None:
        with self.b.if_(lane.equal(0)):
            ptx.arrive(self.b, self._signal(self.count + position % self.count))

    def start_signals(self, readers: int) -> None:
        with self.b.unroll(2 * self.count) as n:
            ptx.start_signal(self.b, self._signal(n), select(n < self.count, as_index(1), readers))
        ptx.prefetch_map(self.b, self.source.boxes.layout)

    def part(self, position: Expr, row: Dim, part: int) -> SharedMatrix:
        """Sixteen of the columns."""
        offset = self.stages.offset((0, part * 16 // _BOX, 0, part * 16 % _BOX))
        return SharedMatrix(self.stages.address(position % self.count, 0, row, 0), offset)


class _Kernel(Grouped):
    """A thread holds a pair of columns of every 8, in two rows that are 8 apart."""

    def __init__(self, fused: Fused, recorder: Recorder, target: GpuTarget, pipeline: Pipeline) -> None:
        super().__init__(fused)
        instruction = ptx.find_multiply(target, fused.dtype, WARP_GROUP)
        assert instruction is not None
        self.b, self.recorder, self.target, self.pipeline = Builder(), recorder, target, pipeline
        self.instruction, self.dtype = instruction, self.queries.dtype
        self.depth, self.width = typical(self.queries.shape[-1]), typical(self.values.shape[-1])
        self.steps = ceil_div(self.key_count, pipeline.keys)
        self.tiles = (*fused.shape[:-2], ceil_div(self.query_count, pipeline.rows))
        self.together = _together(self, typical(product(self.tiles)), target)
        self.blocks = smaller(ceil_div(product(self.tiles), self.together), target.multiprocessors)
        self.survey = None
        if self.seen is not None and not same_size(self.steps, 1):
            skips_hidden = bool(fused.attrs.get("skips_hidden"))
            self.survey = Survey(recorder, self, self.seen, pipeline.rows, pipeline.keys, skips_hidden)

    def launch(self) -> None:
        b, pipeline, warps = self.b, self.pipeline, 4 * self.pipeline.groups
        operands = (self.queries, rearrange(self.keys, ops.swap_last_axes), self.values)
        box_rows = (pipeline.rows, pipeline.keys, pipeline.keys)
        sources = [_Source.of(self.recorder, self.target, *each) for each in zip(operands, box_rows, strict=True)]
        counts = (pipeline.query_stages, pipeline.stages, pipeline.stages)
        threads = (pipeline.groups + 1) * WARP_GROUP
        with b.threads(self.blocks, "blockIdx.x") as self.block, b.threads(threads, "threadIdx.x") as self.thread:
            self.lane = self.thread % WARP
            # A row for each ring, and one for the groups' turns.
            signals = b.allocate("signals", "uint64", (4, 2 * max(*counts, pipeline.groups)), Scope.SHARED)
            self.ranges = b.allocate("ranges", INT32, (pipeline.query_stages, len(Steps._fields)), Scope.SHARED)
            self.query_ring, self.key_ring, self.value_ring = rings = [
                _Ring(b, sources[n], counts[n], functools.partial(signals.address, n)) for n in range(3)
            ]
            self.turn = functools.partial(signals.address, 3)
            with b.if_(self.thread.equal(0)):
                for ring in rings:
                    ring.start_signals(warps)
                with b.unroll(pipeline.groups) as n:
                    ptx.start_signal(b, self.turn(n), 4)
                ptx.publish_to_engines(b)
            b.evaluate(barrier())
            overlap.wait(b, self.target)
            self.own_group = ptx.own_group(b, self.thread)
            with b.if_(self.own_group.equal(pipeline.groups)):
                ptx.resize_registers(b, pipeline.registers[0], more=False)
                with b.if_(self.thread < warps * WARP + WARP):
                    self.each_tile(self.feed)
            with b.else_():
                ptx.resize_registers(b, pipeline.registers[1], more=True)
                self.each_tile(self.attend)
                ptx.wait_for_stores(b, 0)
        self.recorder.launch(b, "attention", Attributes(shared_alignment=8 * LINE, min_blocks=1, starts_early=True))

    def each_tile(self, work: Callable[[Expr, Sequence[Expr], Expr, Expr], Expr]) -> None:
        """`work` takes a tile's number in this block, its head, its first query and its place in the rings of steps.

        It gives the count of its steps.
        """
        b, together, laps = self.b, self.together, 2 * self.pipeline.stages
        whole, rest = (op(product(self.tiles), self.blocks * together) for op in (operator.floordiv, operator.mod))
        position = b.variable("position", const(0, INT32))
        with b.loop(
            whole * together + clamp(rest - self.block * together, 0, together), "round", Loop.ROLLED
        ) as number:
            serial = (number // together * self.blocks + self.block) * together + number % together
            *head, tile = unravel(serial, self.tiles)
            if together > 1:
                tile = select((tile % 2).equal(0), self.tiles[-1] - 1 - tile // 2, tile // 2)
            first = b.let(clamp(as_index(position), 0, laps), "first")
            b.store(position, cast((first + work(number, head, tile, first)) % laps, INT32))

    def bounded(self, steps: Sequence[Expr]) -> Steps:
        """The limits show the back end that indices fit 32 bits."""
        return Steps(*(self.b.let(clamp(as_index(each), 0, maximum(self.steps, 1)), "step") for each in steps))

    def all_steps(self) -> Steps:
        plain = self.key_count // self.pipeline.keys if self.seen is None else 0
        return Steps(*map(as_index, (0, maximum(self.steps, 1), 0, plain)))

    def feed(self, number: Expr, head: Sequence[Expr], tile: Expr, first: Expr) -> Expr:
        b, keys = self.b, self.pipeline.keys
        steps = self.bounded(self.survey.steps(b, head, tile, self.lane)) if self.survey else self.all_steps()

        def fill(ring: _Ring, step: Dim) -> None:
            ring.wait_until_free(first + step)
            ring.fill(first + step, head, (steps.first + step) * keys)

        with b.if_(self.lane.equal(0)):
            fill(self.key_ring, 0)
            self.query_ring.wait_until_free(number)
            for n, value in enumerate(steps if self.survey else ()):
                b.store(self.ranges[number % self.query_ring.count, n], cast(value, INT32))
            self.query_ring.fill(number, head, tile * self.pipeline.rows)
            with b.loop(steps.end - steps.first, "step", Loop.ROLLED) as step:
                with b.if_(steps.first + step + 1 < steps.end):
                    fill(self.key_ring, step + 1)
                fill(self.value_ring, step)
        return steps.end - steps.first

    def attend(self, number: Expr, head: Sequence[Expr], tile: Expr, first: Expr) -> Expr:
        b, pipeline, lane = self.b, self.pipeline, self.lane
        self.head, self.top = head, tile * pipeline.rows + self.thread // WARP * FRAGMENT_ROWS
        self.running = running = RunningSums(b, (round_up(self.width, PANEL) // 8, 4), 2, lambda at: at[1] // 2)
        self.softmax = softmax = Softmax(b, self, running, pipeline.keys)
        self.query_ring.wait_until_full(number)
        steps = self.all_steps()
        if self.survey:
            steps = self.bounded([gpu.shuffle(self.ranges[number % self.query_ring.count, n], 0) for n in range(4)])
        count = steps.end - steps.first

        self.start_scores(number, first)
        self.pass_turn()
        self.end_scores(first, steps, steps.first)
        softmax.first_step()
        with b.loop(count - 1, "step", Loop.ROLLED) as before:
            position = first + before + 1
            self.start_scores(number, position)
            self.start_weighing(position - 1)
            self.pass_turn()
            self.end_weighing(position - 1)
            self.end_scores(position, steps, steps.first + before + 1)
            softmax.next_step()
            place, grid = (self.block, self.thread), (self.blocks, pipeline.groups * WARP_GROUP)
            blocks = SUM_BLOCKS.in_steps_of(pipeline.keys)
            running.carry(self.recorder, place, grid, before + 1, count, blocks, self.weight, most=self.steps)
        self.query_ring.release(number, lane)
        self.start_weighing(first + count - 1)
        self.end_weighing(first + count - 1)
        self.finish()
        return count

    def start_scores(self, number: Expr, position: Expr) -> None:
        b, scores = self.b, run_of(self.softmax.scores, 0, 0, count=self.pipeline.keys // 2)
        self.key_ring.wait_until_full(position)
        ptx.wait_for_phase(b, self.turn(self.own_group), position + as_index(self.own_group.equal(0)))
        ptx.pin(b, self.running.sums)
        ptx.open_group_multiplies(b)
        for part in range(ceil_div(self.depth, 16)):
            queries = self.query_ring.part(number, self.own_group * _QUERIES, part)
            ptx.start_group_multiply(b, self.instruction, scores, queries, self.key_ring.part(position, 0, part), part)
        ptx.commit_group_multiplies(b)

    def start_weighing(self, position: Expr) -> None:
        b, ring, sums = self.b, self.value_ring, self.running.sums
        ring.wait_until_full(position)
        ptx.pin(b, sums)
        ptx.open_group_multiplies(b)
        with b.unroll(self.pipeline.keys // 16) as part:
            stage, weights = (
                ring.stages.address(position % ring.count, 0, 0, 0),
                run_of(self.softmax.weights, part, 0, count=4),
            )
            values = SharedMatrix(stage, part * 16 * _BOX, box_bytes=self.pipeline.keys * LINE)
            ptx.start_group_multiply(b, self.instruction, run_of(sums, 0, 0, count=typical(sums.span)), weights, values)
        ptx.commit_group_multiplies(b)

    def end_weighing(self, position: Expr) -> None:
        ptx.wait_for_group_multiplies(self.b, 0)
        ptx.pin(self.b, self.running.sums)
        self.value_ring.release(position, self.lane)

    def pass_turn(self) -> None:
        with self.b.if_(self.lane.equal(0)):
            ptx.arrive(self.b, self.turn((self.own_group + 1) % self.pipeline.groups))

    def end_scores(self, position: Expr, steps: Steps, step: Expr) -> None:
        b, scores = self.b, self.softmax.scores
        ptx.wait_for_group_multiplies(b, 0)
        ptx.pin(b, scores)
        self.key_ring.release(position, self.lane)
        is_whole = same_size(self.steps * self.pipeline.keys, self.key_count)
        with b.if_((step < steps.first_plain) | (step >= steps.end_plain)):
            with b.loops(scores.shape, kind=Loop.UNROLLED) as (matrix, n):
                key = step * self.pipeline.keys + matrix * 8 + self.lane % 4 * 2 + n % 2
                query = minimum(self.top + n // 2 * 8 + self.lane // 4, self.query_count - 1)
                seen, _ = self.masks(self.head, query, key if is_whole else clamp(key, 0, self.key_count - 1))
                exists = const(True) if is_whole else key < self.key_count
                if seen is not None:
                    exists = exists & seen if isinstance(self.key_count, int) else if_then_else(exists, seen, False)
                b.store(scores[matrix, n], select(exists, scores[matrix, n], -math.inf))

    def finish(self) -> None:
        b, sums, totals = self.b, self.running.sums, self.running.totals
        with b.unroll(2) as half:
            b.store(totals[half], 1.0 / self.divisor(across_row(b, totals[half], operator.add)))

        def store(head: Sequence[Expr], b: Builder, row: Expr, column: Expr, value: Expr) -> None:
            self.fused.store(b, [*head, row, column], value)

        def locate(lane: Dim, panel: Expr, half: Expr) -> tuple[Expr, Expr]:
            return self.top + half * 8 + lane // 4, panel * PANEL + lane % 4 * 2

        def results(panel: Expr, half: Expr) -> Callable[[Expr], Expr]:
            return lambda lane: sums[panel * 4 + lane // 2, half * 2 + lane % 2] * totals[half]

        matrix = Results(self.query_count, self.width, functools.partial(store, self.head))
        cells = Cells(b, matrix, ceil_div(self.width, PANEL), 2, functools.partial(locate, self.lane), 64, run=2)
        *head, row, column = (Var(f"i{n}", is_size=True) for n in range(len(self.fused.shape)))
        store(head, draft := Builder(), row, column, Var("result", FLOAT32, is_data=True))
        outlet = find_outlet(self.recorder, draft.block(), row, self.query_count, column, self.width)
        if outlet is None or outlet.buffer.dtype.bytes > _RESULT_BYTES:
            cells.finish(b, results)
        else:
            memory = allocate_slabs(b, outlet, 4 * self.pipeline.groups, self.pipeline.slabs)
            slabs = Slabs(outlet, memory, self.thread // WARP, self.lane)
            cells.finish_through(b, slabs, functools.partial(locate, 0), results)
