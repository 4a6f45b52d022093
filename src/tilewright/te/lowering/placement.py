"""Where each stage is computed, and whether it may be. Readers are placed before their producers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from tilewright.ir import Expr
from tilewright.te.external import ExternOp
from tilewright.te.lowering.nest import Level, Nest
from tilewright.te.recurrence import ScanOp
from tilewright.te.schedule import Schedule
from tilewright.te.stage import ScheduleError, Stage
from tilewright.te.tensor import Tensor, tensors_read


class Placement:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.readers: defaultdict[Stage, list[Nest]] = defaultdict(list)
        self.updates: set[Stage] = set()
        self.states: set[Tensor] = set()
        self._nests: dict[Stage, Nest] = {}
        self._stored_for: dict[Stage, Stage] = {}
        self._scans_around: defaultdict[Stage, set[Stage]] = defaultdict(set)
        for stage in schedule.stages:
            if isinstance(stage.op, ScanOp | ExternOp):
                self._stored_for.update((schedule[tensor], stage) for tensor in stage.op.input_tensors)
            if isinstance(stage.op, ScanOp):
                self.states.update(stage.op.state)
                self.updates.update(schedule[tensor] for tensor in stage.op.update)
                for tensor in stage.op.update + stage.op.state:
                    if tensor in schedule:
                        self._scans_around[schedule[tensor]].add(stage)
        for stage in schedule.stages:
            around = self._scans_around[stage]
            around.update(*(self._scans_around[schedule[tensor]] for tensor in stage.op.input_tensors))
            around.discard(stage)

    def check(self, stage: Stage, *, is_argument: bool) -> None:
        user = self._stored_for.get(stage)
        if user and (stage.inlined or (stage.attachment and stage.attachment[0] is not user)):
            raise ScheduleError(f"can't inline or move stage '{stage.name}': '{user.name}' needs all of it in memory")
        if stage.layouts and (user or stage.origin_op.outputs[0] in self.states):
            raise ScheduleError(f"can't transform the layout of '{stage.name}': a scan or an extern uses it as it is")
        if is_argument and (self._scans_around[stage] or (user and isinstance(user.op, ScanOp))):
            raise ScheduleError(f"'{stage.name}' is part of a scan, so it can't be an argument; pass the scan's result")

    def place(self, stage: Stage) -> Nest:
        scans = [self._nests[scan] for scan in self._scans_around[stage] if scan in self._nests]
        path, kernel = max((scan.path + scan.levels for scan in scans), key=len, default=[]), None
        if stage.attachment is not None and stage not in self._stored_for:
            parent, axis = stage.attachment
            outer = self._nests.get(parent)
            depth = 0 if axis in parent.launched_threads else parent.depth_of(axis)
            if outer is None or depth is None or not self.readers[stage]:
                raise self._misplaced(stage, "nothing reads it there")
            if not isinstance(parent.op, ScanOp):
                path, kernel = outer.path + outer.levels[: depth + 1], outer.root
            elif depth:
                path = outer.path + outer.levels
        for reader in self.readers[stage]:
            if self._reach(reader, stage)[: len(path)] != path:
                raise self._misplaced(stage, f"'{reader.stage.name}' reads it outside that loop")
        nest = self._nests[stage] = Nest(stage, path, kernel)
        return nest

    def note_reads(self, nest: Nest, tensors: Iterable[Tensor]) -> None:
        for stage in dict.fromkeys(self.schedule[tensor] for tensor in tensors):
            self.readers[stage].append(nest)

    def has_stages_inside(self, stage: Stage) -> bool:
        return any(each.attachment and each.attachment[0] is stage for each in self.schedule.stages)

    def binds_threads(self, stage: Stage) -> bool:
        """Whether the stage, or one inside it, binds a loop to the GPU's blocks or threads."""
        position = self.schedule.stages.index(stage) if stage in self.schedule.stages else 0
        inside = [each for each in self.schedule.stages[:position] if each.attachment and each.attachment[0] is stage]
        return any(not thread.is_virtual for thread in stage.threads.values()) or any(map(self.binds_threads, inside))

    def _reach(self, reader: Nest, stage: Stage) -> list[Level]:
        """The loops that lie around all of a reader's reads of the stage."""
        extents = [level.extent for level in reader.levels if isinstance(level.extent, Expr)]
        outside = set(tensors_read(*reader.values, *extents)).intersection(stage.origin_op.outputs)
        depth = reader.first_reducing if outside else len(reader.levels)
        if reader.stage.tensorized is not None:
            depth = min(depth, reader.stage.depth_of(reader.stage.tensorized[0]) or 0)
        return reader.path + reader.levels[:depth]

    def _misplaced(self, stage: Stage, reason: str) -> ScheduleError:
        if stage.attachment is None:
            return ScheduleError(f"stage '{stage.name}' is computed step by step in a scan, but {reason}")
        reaches = [self._reach(reader, stage) for reader in self.readers[stage]]
        legal = ["compute_root()"]
        for nest in self._nests.values():
            shared = [level for level in nest.levels[1:] if reaches and all(level in reach for reach in reaches)]
            legal += [f"compute_at(s[{nest.stage.name}], {level.axis.name})" for level in shared]
        parent, axis = stage.attachment
        return ScheduleError(
            f"can't compute stage '{stage.name}' at axis '{axis.name}' of '{parent.name}': {reason}. "
            f"The legal places are {', '.join(legal)}"
        )
