"""How configurations are built and timed, and what comes of it."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.module import Module
from tilewright.tuning import measure as core
from tilewright.tuning.log import Outcome, Record
from tilewright.tuning.worker import pack
from tvm.autotvm._remote import DefaultModuleLoader as DefaultModuleLoader
from tvm.autotvm._remote import RemoteRunner, export
from tvm.autotvm._remote import check_remote as check_remote
from tvm.autotvm._remote import default_module_loader as default_module_loader
from tvm.autotvm._remote import request_remote as request_remote
from tvm.autotvm.task.space import ConfigEntity
from tvm.autotvm.task.task import Task
from tvm.contrib.utils import tempdir
from tvm.error import InvalidValue, TVMError, refuse_options
from tvm.runtime import load_module
from tvm.runtime.threads import requested_threads


class MeasureErrorNo(enum.IntEnum):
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


def _failed(failure: core.Failure, seconds: float) -> MeasureResult:
    return as_result(Outcome((), failure.status, seconds, time.time(), failure.message))


class BuildResult(NamedTuple):
    filename: str
    arg_info: tuple[tuple[Sequence[object], str], ...]
    error: Exception | None
    time_cost: float


class Builder:
    """A subclass's `build` gives, for each input, a BuildResult or the MeasureResult of a failure."""

    def __init__(self, timeout: float | None = 10, n_parallel: int | None = None, build_kwargs: Any = None) -> None:
        self.timeout, self.n_parallel, self.build_kwargs = timeout, n_parallel, build_kwargs

    def set_task(self, task: Task, build_kwargs: Mapping[str, Any] | None = None) -> None:
        self.task, self.build_kwargs = task, {**(build_kwargs or {}), **(self.build_kwargs or {})}

    def build(self, measure_inputs: Sequence[MeasureInput]) -> list[BuildResult | MeasureResult]:
        raise NotImplementedError


class Runner:
    def __init__(self, timeout: float | None = 5, n_parallel: int | None = None) -> None:
        self.timeout, self.n_parallel = timeout, n_parallel

    def set_task(self, task: Task) -> None:
        self.task = task

    def get_build_kwargs(self) -> dict[str, Any]:
        return {}

    def run(
        self, measure_inputs: Sequence[MeasureInput], build_results: Sequence[BuildResult | MeasureResult]
    ) -> list[MeasureResult]:
        raise NotImplementedError


def _candidate(task: Task, config: ConfigEntity) -> Callable[[], Module]:
    sent = copy.copy(task)
    sent.config_space = None
    return functools.partial(sent.build, config)


@dataclass
class LocalBuilder(Builder):
    """`build_func` links the library that an RPCRunner uploads. Builds are always in processes of their own."""

    timeout: float | None = 10
    n_parallel: int | None = None
    build_kwargs: Any = None
    build_func: Any = "default"
    do_fork: bool = False
    runtime: Any = None

    def __post_init__(self) -> None:
        refuse_options("LocalBuilder", build_kwargs=self.build_kwargs, runtime=self.runtime)

    def build(self, measure_inputs: Sequence[MeasureInput]) -> list[BuildResult | MeasureResult]:
        """The files last until the next call."""
        self._folder, results = tempdir(), list[BuildResult | MeasureResult]()
        with contextlib.closing(core.Builders(self.n_parallel, self.timeout, [__name__])) as builders:
            built = builders.build([pack(_candidate(x.task, x.config), x.task.home) for x in measure_inputs])
        for number, (code, seconds) in enumerate(built):
            if isinstance(code, core.Failure):
                results.append(_failed(code, seconds))
                continue
            module, target = Module.from_bytes(code), measure_inputs[number].task.target
            path = export(module, target, self.build_func, self._folder.relpath(f"candidate{number}"))
            results.append(BuildResult(path, tuple((x.shape, x.dtype) for x in module.plan.inputs), None, seconds))
        return results


class OwnRunner(Runner):
    def open(self, task: Task, builder: LocalBuilder) -> core.Runner:
        raise NotImplementedError

    def run(
        self, measure_inputs: Sequence[MeasureInput], build_results: Sequence[BuildResult | MeasureResult]
    ) -> list[MeasureResult]:
        results, runners = [], dict[Task, core.Runner]()
        with contextlib.ExitStack() as stack:
            for tried, built in zip(measure_inputs, build_results, strict=True):
                if isinstance(built, MeasureResult):
                    results.append(built)
                    continue
                if tried.task not in runners:
                    runners[tried.task] = stack.enter_context(contextlib.closing(self.open(tried.task, LocalBuilder())))
                start = time.monotonic() - built.time_cost
                function: Any = load_module(built.filename).entry_func
                costs = runners[tried.task].run(function.built.to_bytes())
                seconds = time.monotonic() - start
                if isinstance(costs, core.Failure):
                    results.append(_failed(costs, seconds))
                else:
                    results.append(MeasureResult(costs, 0, seconds, time.time()))
        return results


@dataclass
class LocalRunner(OwnRunner):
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
        refuse_options("a LocalRunner", module_loader=self.module_loader)
        return core.LocalRunner(task.target.spec.device, _experiment(self, task), self.timeout, self.cooldown_interval)


@dataclass
class RPCRunner(OwnRunner):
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
        return RemoteRunner(self, task.target, builder.build_func, _experiment(self, task))


def measure_option(builder: Any, runner: Any) -> dict[str, Any]:
    builder, runner = LocalBuilder() if builder == "local" else builder, LocalRunner() if runner == "local" else runner
    if not (isinstance(builder, Builder) and isinstance(runner, Runner)):
        raise InvalidValue(f'expected a builder and a runner, or "local", not {builder!r} and {runner!r}')
    return {"builder": builder, "runner": runner}


def _experiment(runner: LocalRunner | RPCRunner, task: Task) -> core.Experiment:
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


def create_measure_batch(task: Task, option: Mapping[str, Any]) -> Any:
    """A function from a list of MeasureInput to one of MeasureResult."""
    builder, runner = measure_option(**option).values()
    runner.set_task(task)
    builder.set_task(task, runner.get_build_kwargs())

    def measure_batch(measure_inputs: Sequence[MeasureInput]) -> list[MeasureResult]:
        return runner.run(measure_inputs, builder.build(measure_inputs))

    vars(measure_batch)["n_parallel"] = thread_count(builder.n_parallel)
    return measure_batch


@contextlib.contextmanager
def measuring(
    task: Task, option: Mapping[str, Any]
) -> Iterator[tuple[Callable[[Sequence[ConfigEntity]], Iterator[MeasureResult]], int]]:
    """A function that measures configurations, and how many it builds at once. Its workers end with the block."""
    option = measure_option(**option)
    if type(option["builder"]).build is not LocalBuilder.build or type(option["runner"]).run is not OwnRunner.run:
        # A program's own builder or runner: they meet through files.
        batch = create_measure_batch(task, option)
        yield lambda configs: iter(batch([MeasureInput(task.target, task, x) for x in configs])), batch.n_parallel
        return
    with contextlib.ExitStack() as stack:
        runner = stack.enter_context(contextlib.closing(option["runner"].open(task, option["builder"])))
        builders = core.Builders(option["builder"].n_parallel, option["builder"].timeout, [__name__])
        stack.callback(builders.close)

        def measure(configs: Sequence[ConfigEntity]) -> Iterator[MeasureResult]:
            candidates = [_candidate(task, config) for config in configs]
            return map(as_result, core.measure(candidates, builders, runner, task.home))

        yield measure, builders.count
