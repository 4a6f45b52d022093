"""How configurations are built and timed, and what comes of it."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.tuning import measure as core
from tilewright.tuning.log import Outcome, Record
from tvm._modules import missing_attribute
from tvm.autotvm.task.space import ConfigEntity
from tvm.autotvm.task.task import Task
from tvm.error import InvalidValue, TVMError, refuse_options
from tvm.runtime.threads import requested_threads


class MeasureErrorNo:
    NO_ERROR, INSTANTIATION_ERROR, COMPILE_HOST, COMPILE_DEVICE, RUNTIME_DEVICE = range(5)
    WRONG_ANSWER, BUILD_TIMEOUT, RUN_TIMEOUT, UNKNOWN_ERROR = range(5, 9)


class MeasureResult(NamedTuple):
    costs: Any
    """Seconds for each repeat. After a failure, the error."""
    error_no: int
    all_cost: float
    timestamp: float

    @property
    def outcome(self) -> Outcome:
        costs = () if self.error_no else tuple(map(float, self.costs))
        return Outcome(costs, self.error_no, self.all_cost, self.timestamp)


class MeasureInput(NamedTuple):
    target: Any
    task: Task
    config: ConfigEntity

    def record(self, result: MeasureResult) -> Record:
        config = self.config
        return Record(
            str(self.target), self.task.workload, config.index, config.settings, result.outcome, config.code_hash
        )


def as_result(outcome: Outcome) -> MeasureResult:
    costs = (TVMError(outcome.message),) if outcome.message else outcome.costs
    return MeasureResult(costs, int(outcome.status), outcome.duration, outcome.timestamp)


@dataclass
class LocalBuilder:
    """`build_func` links the library that an RPCRunner uploads. Builds are always in processes of their own."""

    timeout: float | None = 10
    n_parallel: int | None = None
    build_kwargs: Any = None
    build_func: Any = "default"
    do_fork: bool = False
    runtime: Any = None

    def __post_init__(self) -> None:
        refuse_options("LocalBuilder", build_kwargs=self.build_kwargs, runtime=self.runtime)


@dataclass
class LocalRunner:
    timeout: float | None = 10
    number: int = 4
    repeat: int = 3
    min_repeat_ms: float = 0
    cooldown_interval: float = 0.1
    enable_cpu_cache_flush: bool = False
    module_loader: Any = None
    check_correctness: bool = False
    ref_input: Sequence[np.ndarray] | None = None

    def open(self, task: Task, builder: LocalBuilder) -> core.Runner:
        return core.LocalRunner(task.target.spec.device, _experiment(self, task), self.timeout, self.cooldown_interval)


@dataclass
class RPCRunner:
    """Trials go one at a time, whatever `n_parallel` is."""

    key: str
    host: str | None = None
    port: int | None = None
    priority: int = 1
    timeout: float | None = 10
    n_parallel: int | None = None
    number: int = 4
    repeat: int = 3
    min_repeat_ms: float = 0
    cooldown_interval: float = 0.1
    enable_cpu_cache_flush: bool = False
    module_loader: Any = None
    check_correctness: bool = False
    ref_input: Sequence[np.ndarray] | None = None

    def open(self, task: Task, builder: LocalBuilder) -> core.Runner:
        from tvm.autotvm._remote import RemoteRunner

        return RemoteRunner(self, task.target, builder.build_func, _experiment(self, task))


def measure_option(builder: Any, runner: Any) -> dict[str, Any]:
    builder, runner = LocalBuilder() if builder == "local" else builder, LocalRunner() if runner == "local" else runner
    if not (isinstance(builder, LocalBuilder) and isinstance(runner, LocalRunner | RPCRunner)):
        raise InvalidValue(f'expected a builder and a runner, or "local", not {builder!r} and {runner!r}')
    return {"builder": builder, "runner": runner}


def _experiment(runner: LocalRunner | RPCRunner, task: Task) -> core.Experiment:
    refuse_options("a runner", module_loader=runner.module_loader)
    if min(runner.number, runner.repeat) < 1:
        raise InvalidValue(f"number and repeat must be positive, not {runner.number} and {runner.repeat}")
    expected = _reference(task, runner.ref_input) if runner.check_correctness or task.is_kernel else None
    batches = runner.number, runner.repeat, runner.min_repeat_ms
    return core.Experiment(*batches, requested_threads(), runner.ref_input, expected)


def _reference(task: Task, given: Sequence[np.ndarray] | None) -> list[np.ndarray]:
    """The arguments after a run of the reference."""
    module = task.build_reference()
    arrays = [np.array(each) for each in (core.sample_arguments(module) if given is None else given)]
    module(*arrays)
    return arrays


@contextlib.contextmanager
def measuring(
    task: Task, option: Mapping[str, Any]
) -> Iterator[tuple[Callable[[Sequence[ConfigEntity]], Iterator[MeasureResult]], int]]:
    """A function that measures configurations, and how many it builds at once. Its workers end with the block."""
    option = measure_option(**option)
    sent = copy.copy(task)
    sent.config_space = None
    with contextlib.ExitStack() as stack:
        runner = stack.enter_context(contextlib.closing(option["runner"].open(task, option["builder"])))
        builders = core.Builders(option["builder"].n_parallel, option["builder"].timeout, [__name__])
        stack.callback(builders.close)

        def measure(configs: Sequence[ConfigEntity]) -> Iterator[MeasureResult]:
            candidates = [functools.partial(sent.build, config) for config in configs]
            return map(as_result, core.measure(candidates, builders, runner, task.func and task.func.__module__))

        yield measure, builders.count


__getattr__ = missing_attribute(__name__)
