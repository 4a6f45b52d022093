"""Builders, runners and results. They are AutoTVM's, with the auto-scheduler's arguments and defaults."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from tilewright.remote_tuning import remote_stations
from tilewright.rpc.channel import show
from tilewright.runtime.cpu.host import thread_count
from tilewright.target import Target, parse_target
from tilewright.tuning.cluster import cluster_stations
from tilewright.tuning.log import Outcome, Record
from tilewright.tuning.measure import Experiment, Runner
from tilewright.tuning.space import OPTION, Setting
from tilewright.tuning.stations import LocalStation, StationRunner, Stations
from tvm import autotvm, tir
from tvm.auto_scheduler.loop_state import State
from tvm.autotvm._remote import tracker_address
from tvm.autotvm.measure import MeasureErrorNo as MeasureErrorNo
from tvm.autotvm.task.task import Task
from tvm.error import refuse_options
from tvm.runtime.threads import requested_threads

if TYPE_CHECKING:
    from tvm.auto_scheduler.search_policy import SearchPolicy
    from tvm.auto_scheduler.search_task import SearchTask

SCHEDULE = "tilewright.schedule"
"""In a log, the name of the trials of generated schedules. Their one argument is the workload's key."""


class MeasureResult:
    def __init__(
        self, costs: Sequence[float], error_no: int, error_msg: str | None, all_cost: float, timestamp: float
    ) -> None:
        self.costs = [tir.const(float(cost), "float64") for cost in costs]
        self.error_no, self.error_msg, self.all_cost, self.timestamp = error_no, error_msg or "", all_cost, timestamp

    @staticmethod
    def of(outcome: Outcome) -> MeasureResult:
        return MeasureResult(outcome.costs, int(outcome.status), outcome.message, outcome.duration, outcome.timestamp)

    @property
    def outcome(self) -> Outcome:
        return Outcome(tuple(map(float, self.costs)), self.error_no, self.all_cost, self.timestamp)

    def __repr__(self) -> str:
        return (
            f"MeasureResult(costs={list(self.outcome.costs)}, error_no={self.error_no}, all_cost={self.all_cost:.2f})"
        )


@dataclass
class MeasureInput:
    task: SearchTask
    state: State
    source: Record | None = None
    """The record that it was read from."""

    def record(self, result: MeasureResult) -> Record:
        if self.source is not None:
            return replace(self.source, outcome=result.outcome)
        settings = tuple(Setting(name, OPTION, value) for name, value in self.state.settings.items())
        return Record(str(self.task.target), (SCHEDULE, self.task.workload_key), 0, settings, result.outcome)


def recover_measure_input(inp: MeasureInput, rebuild_state: bool = False) -> MeasureInput:
    """A task finds its computation when that is first asked for."""
    return inp


class MeasureCallback:
    def callback(self, policy: SearchPolicy, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        """Called after each trial."""
        raise NotImplementedError


PythonBasedMeasureCallback = MeasureCallback


class LocalBuilder(autotvm.LocalBuilder):
    def __init__(
        self, timeout: float = 15, n_parallel: int | None = None, build_func: str | Callable[..., object] = "default"
    ) -> None:
        super().__init__(timeout, n_parallel, build_func=build_func)


ProgramBuilder = autotvm.measure.Builder


class ProgramRunner:
    """Where trials run: those of a generated schedule as a template's, and those of a model on stations."""

    def for_schedules(self, arguments: Sequence[np.ndarray] | None) -> autotvm.measure.Runner:
        raise NotImplementedError

    def stations(self, target: Target) -> AbstractContextManager[Stations]:
        raise NotImplementedError


@dataclass
class LocalRunner(ProgramRunner):
    timeout: float = 10
    number: int = 3
    repeat: int = 1
    min_repeat_ms: float = 100
    cooldown_interval: float = 0
    enable_cpu_cache_flush: bool = False
    device: int = 0

    def __post_init__(self) -> None:
        refuse_options("a runner", device=self.device)

    def for_schedules(self, arguments: Sequence[np.ndarray] | None) -> autotvm.measure.Runner:
        timing = self.number, self.repeat, self.min_repeat_ms, self.cooldown_interval
        return autotvm.LocalRunner(self.timeout, *timing, ref_input=arguments)

    def stations(self, target: Target) -> AbstractContextManager[Stations]:
        return contextlib.closing(Stations([LocalStation(target)], target, thread_count(requested_threads())))


@dataclass
class RPCRunner(ProgramRunner):
    key: str
    host: str | None
    port: int | None
    priority: int = 1
    n_parallel: int = 1
    timeout: float = 10
    number: int = 3
    repeat: int = 1
    min_repeat_ms: float = 100
    cooldown_interval: float = 0
    enable_cpu_cache_flush: bool = False
    device: int = 0

    def __post_init__(self) -> None:
        refuse_options("a runner", device=self.device)

    def for_schedules(self, arguments: Sequence[np.ndarray] | None) -> autotvm.measure.Runner:
        request = self.key, self.host, self.port, self.priority, self.timeout, self.n_parallel
        timing = self.number, self.repeat, self.min_repeat_ms, self.cooldown_interval
        return autotvm.RPCRunner(*request, *timing, ref_input=arguments)

    def stations(self, target: Target) -> AbstractContextManager[Stations]:
        return remote_stations(f"{self.key}@{show(tracker_address(self.host, self.port))}", str(target), None)


@dataclass
class RayRunner(ProgramRunner):
    """Runs trials on a Ray cluster, as `tilewright tune --cluster` does. TVM has no such runner."""

    address: str
    timeout: float = 10
    number: int = 3
    repeat: int = 1
    min_repeat_ms: float = 100

    def for_schedules(self, arguments: Sequence[np.ndarray] | None) -> autotvm.measure.Runner:
        return _OnStations(self, Experiment(self.number, self.repeat, self.min_repeat_ms, arguments=arguments))

    def stations(self, target: Target) -> AbstractContextManager[Stations]:
        return cluster_stations(self.address, "cpu" if target.kind == "cpu" else str(target), requested_threads())


class _OnStations(autotvm.measure.OwnRunner):
    def __init__(self, runner: RayRunner, experiment: Experiment) -> None:
        super().__init__(runner.timeout)
        self._runner, self._experiment = runner, experiment

    def open(self, task: Task, builder: autotvm.LocalBuilder) -> Runner:
        stations = self._runner.stations(parse_target(task.target.spec))
        return StationRunner(stations, self._experiment, self._runner.timeout)


class LocalRPCMeasureContext:
    """TVM starts a server to keep a crash from the program. A `LocalRunner` does that here, and opens no port."""

    def __init__(
        self,
        priority: int = 1,
        n_parallel: int = 1,
        timeout: float = 10,
        number: int = 3,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        cooldown_interval: float = 0,
        enable_cpu_cache_flush: bool = False,
        device: int = 0,
    ) -> None:
        timing = number, repeat, min_repeat_ms, cooldown_interval
        self.runner = LocalRunner(timeout, *timing, enable_cpu_cache_flush, device)
