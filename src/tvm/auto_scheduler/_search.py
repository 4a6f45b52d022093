"""Searches the generated schedules of one computation, as AutoTVM searches those of a template."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.build import build
from tilewright.runtime.module import Module
from tilewright.target import Target as Hardware
from tilewright.te import Tensor
from tilewright.te.auto import generate
from tilewright.te.auto.script import Script
from tilewright.tuning.search import NeighbourSearch
from tvm.auto_scheduler.measure import SCHEDULE
from tvm.autotvm.task.space import ConfigEntity, ConfigSpace
from tvm.autotvm.task.task import Task
from tvm.autotvm.tuner import Tuner
from tvm.target import Target


class ScheduleTask(Task):
    """Its knobs are the generator's. A builder gets the tensors themselves, so it needs none of the user's code."""

    def __init__(self, key: str, tensors: Sequence[Tensor], target: Target, hardware: Hardware, flop: float) -> None:
        super().__init__(SCHEDULE, [key])
        self.tensors, self.hardware, self.flop = tensors, hardware, max(flop, 0)
        self.target, self.target_host, self.config_space = target, target.host, ConfigSpace()
        for name, options in generate(tensors, hardware).knobs.items():
            self.config_space.define_knob(name, options)

    def script(self, config: ConfigEntity) -> Script:
        return generate(self.tensors, self.hardware, config.get_other_option())

    def build(self, config: ConfigEntity) -> Module:
        return build(self.script(config).schedule, self.tensors, self.hardware)


class ScheduleTuner(Tuner):
    def __init__(self, task: ScheduleTask) -> None:
        super().__init__(task)
        self.search = NeighbourSearch(self.space.native, lambda index: task.script(self.space.get(index)).program)
