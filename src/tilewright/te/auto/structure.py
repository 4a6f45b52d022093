"""Which stages are inlined, and which of the others share a kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.shapes import is_static
from tilewright.ir.traverse import nodes
from tilewright.te.auto.loops import Loops, arithmetic, length, points
from tilewright.te.auto.script import Script
from tilewright.te.recurrence import ScanOp
from tilewright.te.reduction import Reduce
from tilewright.te.schedule import Schedule
from tilewright.te.stage import Stage
from tilewright.te.tensor import ComputeOp, Read, operations

_MOST_INLINED = 32
"""Stages in one chain, which bounds the depth of expressions."""
_FEWEST_ROWS = 8
_LONG_REDUCTION = 1 << 15


@dataclass(frozen=True)
class Appetite:
    """How far a device trades work for memory, and how much work it wants side by side."""

    recomputing: int
    """The instructions for each element that inlining may add."""
    row_bytes: int
    """What a row's stages may keep in fast memory."""
    results: int
    """A long reduction with fewer results is cut into parts."""


@dataclass(frozen=True)
class Map:
    """A stage whose elements are computed one by one."""

    root: Loops


@dataclass(frozen=True)
class Reduction:
    """A regular reduction, and the stage that stores it: itself, or its elementwise epilogue."""

    root: Loops
    body: Loops


@dataclass(frozen=True)
class Rows:
    """Stages that agree in their first `rank` axes, as those of a softmax do. They go row by row."""

    root: Loops
    rank: int
    members: Sequence[Loops]


Kernel = Map | Reduction | Rows


def kernels(script: Script, appetite: Appetite) -> list[Kernel]:
    """Inlines what should be, and groups the rest. Scans and externs stay as they are."""
    schedule = script.schedule
    fixed = _fixed(schedule)
    _inline(script, fixed, appetite)
    for stage in [stage for stage in schedule.stages if not (stage in fixed or stage.inlined)]:
        _cut_long_reduction(script, Loops(stage, schedule), appetite)
    return _Grouping(schedule, fixed, appetite).kernels()


def _fixed(schedule: Schedule) -> set[Stage]:
    fixed = {stage for stage in schedule.stages if not isinstance(stage.op, ComputeOp)}
    for scan in [stage.op for stage in fixed if isinstance(stage.op, ScanOp)]:
        stepping = {state.op for state in scan.state}
        for op in operations(scan.update):
            if any(tensor.op in stepping for tensor in op.input_tensors):
                stepping.add(op)
        ends = {tensor.op for tensor in (*scan.init, *scan.update)}
        fixed.update(schedule[op] for op in stepping | ends if op in schedule)
    return fixed


def _stored(schedule: Schedule, fixed: set[Stage]) -> set[Stage]:
    """Those that must be whole in memory."""
    inputs = {schedule[tensor] for stage in fixed for tensor in stage.op.input_tensors}
    return fixed | inputs | {stage for stage in schedule.stages if stage.is_output}


def _inline(script: Script, fixed: set[Stage], appetite: Appetite) -> None:
    schedule, stored = script.schedule, _stored(script.schedule, fixed)
    reads, chain = defaultdict[Stage, int](int), defaultdict[Stage, int](int)
    for stage in (stage for stage in reversed(schedule.stages) if stage not in fixed):
        loops = Loops(stage, schedule)
        body, evaluations = loops.op.body, points(loops.spatial)
        loads = [node for node in nodes(*body) if isinstance(node, Read)]
        added = (reads[stage] / evaluations - 1) * (arithmetic(*body) + max(len(loads) - 1, 0))
        is_cheap = added <= appetite.recomputing or not loads
        if is_cheap and not (stage in stored or loops.reduces or chain[stage] >= _MOST_INLINED):
            script.compute_inline(stage)
            evaluations = reads[stage]
        reduced = {axis for node in nodes(*body) if isinstance(node, Reduce) for axis in node.axes}
        for load in loads:
            source = schedule[load.tensor]
            reads[source] += evaluations * points(reduced if load.free_vars & reduced else ())
            chain[source] = max(chain[source], chain[stage] + 1 if stage.inlined else 0)


def _cut_long_reduction(script: Script, loops: Loops, appetite: Appetite) -> None:
    """Gives a reduction with few results a stage of partial ones, which can be computed side by side."""
    results = points(loops.spatial)
    is_long = loops.is_static and loops.depth >= _LONG_REDUCTION
    if loops.can_regroup and is_long and results < appetite.results and not loops.is_contraction:
        parts = min(4 * appetite.results // results, loops.depth // 2048)
        axis = next((axis for axis in loops.reduced if length(axis) >= parts), max(loops.reduced, key=length))
        factor = 1 << (-(-length(axis) // parts) - 1).bit_length()
        script.rfactor(loops.stage, script.split(loops.stage, axis, factor)[0], 0)


class _Grouping:
    def __init__(self, schedule: Schedule, fixed: set[Stage], appetite: Appetite) -> None:
        self._schedule, self._appetite, self._stored = schedule, appetite, _stored(schedule, fixed)
        self._left = {s: Loops(s, schedule) for s in schedule.stages if not (s in fixed or s.inlined)}
        """The stages that have no kernel yet, producers first."""
        self._readers = defaultdict[Stage, list[Loops]](list)
        for loops in self._left.values():
            for source in self._sources(loops):
                self._readers[source].append(loops)

    def kernels(self) -> list[Kernel]:
        found = []
        while self._left:
            found.append(self._kernel(self._left.popitem()[1]))
        return found[::-1]

    def _kernel(self, root: Loops) -> Kernel:
        body = root if root.is_regular else self._body_of(root)
        rows = None if body and body.is_contraction else self._rows(root)
        if rows and [*rows.members] != [body]:
            for member in rows.members:
                del self._left[member.stage]
            return rows
        if body is None:
            return Map(root)
        self._left.pop(body.stage, None)
        return Reduction(root, body)

    def _sources(self, loops: Loops) -> list[Stage]:
        return list(dict.fromkeys(self._schedule[access.tensor] for access in loops.accesses))

    def _is_movable(self, stage: Stage) -> bool:
        return stage in self._left and stage not in self._stored

    def _is_read_in_step(self, stage: Stage, rank: int) -> bool:
        return all(
            reader.follows(access, rank)
            for reader in self._readers[stage]
            for access in reader.accesses
            if self._schedule[access.tensor] is stage
        )

    def _body_of(self, epilogue: Loops) -> Loops | None:
        """The heaviest reduction that only this stage reads, element by element."""
        rank = len(epilogue.spatial)
        bodies = [
            self._left[source]
            for source in self._sources(epilogue)
            if self._is_movable(source) and self._readers[source] == [epilogue] and self._is_read_in_step(source, rank)
        ]
        bodies = [body for body in bodies if body.is_regular and len(body.spatial) == rank and not epilogue.reduces]
        return max(bodies, key=lambda body: body.work, default=None)

    def _rows(self, root: Loops) -> Rows | None:
        """The largest group, with the shortest rows."""
        ranks = [rank for rank in range(len(root.spatial), 0, -1) if points(root.spatial[:rank]) >= _FEWEST_ROWS]
        groups = [Rows(root, rank, self._members(root, rank)) for rank in ranks]
        useful = [group for group in groups if any(member.reduces for member in group.members)]
        return max(useful, key=lambda group: len(group.members), default=None)

    def _members(self, root: Loops, rank: int) -> list[Loops]:
        members, room = [root], self._appetite.row_bytes
        for stage, loops in reversed(self._left.items()):
            readers, row = self._readers[stage], loops.spatial[rank:]
            if not (readers and all(reader in members for reader in readers) and self._is_movable(stage)):
                continue
            size = points(row) * sum(tensor.dtype.bytes for tensor in loops.op.outputs)
            fits = size <= room and is_static(axis.extent for axis in row)
            if fits and self._is_read_in_step(stage, rank) and not loops.is_contraction:
                members.append(loops)
                room -= size
        return members[:0:-1]
