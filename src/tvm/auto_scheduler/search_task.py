"""A computation on a target: tuning it, and applying the best of its trials."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, replace

import numpy as np

from tilewright.ir.shapes import is_static
from tilewright.target import GpuTarget, parse_target
from tilewright.target import Target as Hardware
from tilewright.tuning import log
from tilewright.tuning.measure import sample
from tvm import autotvm, driver, te
from tvm._views import Object
from tvm.auto_scheduler._search import ScheduleTask, ScheduleTuner
from tvm.auto_scheduler.compute_dag import ComputeDAG
from tvm.auto_scheduler.loop_state import State
from tvm.auto_scheduler.measure import LocalBuilder, LocalRunner, MeasureCallback, ProgramRunner
from tvm.auto_scheduler.measure_record import Path, RecordToFile, as_pair, fastest, key_of
from tvm.auto_scheduler.search_policy import SearchPolicy, SketchPolicy
from tvm.auto_scheduler.workload_registry import Workload, make_workload_key
from tvm.error import InvalidValue, TVMError
from tvm.runtime.ndarray import NDArray
from tvm.target import Target

_TASK_INPUTS: dict[str, dict[str, NDArray]] = {}


@dataclass
class HardwareParams:
    """The limits of a GPU's block take effect. The target says the rest."""

    num_cores: int | None = None
    vector_unit_bytes: int | None = None
    cache_line_bytes: int | None = None
    max_shared_memory_per_block: int | None = None
    max_local_memory_per_block: int | None = None
    max_threads_per_block: int | None = None
    max_vthread_extent: int | None = None
    warp_size: int | None = None
    target: InitVar[Target | str | None] = None
    target_host: InitVar[Target | str | None] = None

    def limit(self, hardware: Hardware) -> Hardware:
        if not isinstance(hardware, GpuTarget):
            return hardware
        shared, threads = hardware.max_shared_bytes, hardware.max_threads
        return replace(
            hardware,
            max_shared_bytes=min(max(self.max_shared_memory_per_block or 0, 0) or shared, shared),
            max_threads=min(max(self.max_threads_per_block or 0, 0) or threads, threads),
        )


class TuningOptions(Object):
    """Trials are logged and learnt from one by one, so `num_measures_per_round` changes nothing."""

    def __init__(
        self,
        num_measure_trials: int = 0,
        early_stopping: int | None = None,
        num_measures_per_round: int = 64,
        verbose: int = 1,
        builder: autotvm.measure.Builder | str = "local",
        runner: ProgramRunner | str = "local",
        measure_callbacks: Sequence[MeasureCallback] | None = None,
    ) -> None:
        builder, runner = (
            LocalBuilder() if builder == "local" else builder,
            LocalRunner() if runner == "local" else runner,
        )
        if not isinstance(builder, autotvm.measure.Builder):
            raise InvalidValue(f'builder must be "local" or an auto_scheduler.LocalBuilder, not {builder!r}')
        if not isinstance(runner, ProgramRunner):
            raise InvalidValue(f'runner must be "local" or one of auto_scheduler\'s runners, not {runner!r}')
        if not hasattr(num_measure_trials, "__index__") or num_measure_trials < 0:
            raise InvalidValue(f"num_measure_trials must be a whole number from 0, not {num_measure_trials!r}")
        callbacks = measure_callbacks or []
        if not (isinstance(callbacks, Sequence) and all(isinstance(each, MeasureCallback) for each in callbacks)):
            raise InvalidValue(f"measure_callbacks must be a list such as [RecordToFile(path)], not {callbacks!r}")
        self.num_measure_trials, self.num_measures_per_round = int(num_measure_trials), num_measures_per_round
        self.early_stopping, self.verbose = early_stopping or -1, verbose
        self.builder, self.runner, self.measure_callbacks = builder, runner, list(callbacks)

    def report(self, policy: SearchPolicy, record: log.Record, skipping: MeasureCallback | None = None) -> None:
        """Tells the callbacks of a trial."""
        tried, result = as_pair(record)
        if tried.task.workload_key == policy.search_task.workload_key:
            tried.task = policy.search_task
        for callback in self.measure_callbacks:
            if callback is not skipping:
                callback.callback(policy, [tried], [result])


def register_task_input_buffer(
    workload_key: str, input_name: str, input_data: NDArray, overwrite: bool = False, save_to_file: bool = False
) -> NDArray:
    """The values that trials give to the tensor of that name. They are kept in this process only."""
    known = _TASK_INPUTS.setdefault(workload_key, {})
    if input_name in known and not overwrite:
        raise TVMError(f"{workload_key} has values for {input_name!r} already; pass task_inputs_overwrite=True")
    known[input_name] = input_data
    return input_data


def get_task_input_buffer(workload_key: str, input_name: str) -> NDArray:
    if input_name not in _TASK_INPUTS.get(workload_key, {}):
        raise InvalidValue(
            f"{workload_key} has no values for {input_name!r}; give them in a dictionary, as task_inputs"
        )
    return _TASK_INPUTS[workload_key][input_name]


class SearchTask(Object):
    def __init__(
        self,
        func: Workload | str | None = None,
        args: Sequence[object] | None = None,
        compute_dag: ComputeDAG | None = None,
        workload_key: str | None = None,
        target: Target | str | None = None,
        target_host: Target | str | None = None,
        hardware_params: HardwareParams | None = None,
        layout_rewrite_option: int | None = None,
        task_inputs: Mapping[str, NDArray] | Sequence[str] | None = None,
        task_inputs_overwrite: bool = False,
        task_inputs_save_to_file: bool = False,
        desc: str = "",
    ) -> None:
        if target is None:
            raise InvalidValue("a SearchTask needs a target")
        if func is not None:
            workload_key = make_workload_key(func, args or ())
        elif workload_key is None:
            if compute_dag is None:
                raise InvalidValue("a SearchTask needs func and args, a workload_key or a compute_dag")
            workload_key = compute_dag.workload_key()
        self._describe(workload_key, Target(target, target_host), hardware_params, desc)
        self.compute_dag = compute_dag or self.compute_dag
        self.layout_rewrite_option, self.task_input_names = layout_rewrite_option or 0, list(task_inputs or ())
        for name, values in task_inputs.items() if isinstance(task_inputs, Mapping) else ():
            register_task_input_buffer(workload_key, name, values, task_inputs_overwrite)

    def _describe(self, key: str, target: Target, hardware_params: HardwareParams | None, desc: str) -> None:
        self.workload_key, self.target, self.target_host, self.desc = key, target, target.host, desc
        self.hardware_params = hardware_params or HardwareParams()
        self.layout_rewrite_option, self.task_input_names = 0, list[str]()

    @staticmethod
    def unresolved(workload_key: str, target: str) -> SearchTask:
        """The task of a record, whose workload need not be registered."""
        task = SearchTask.__new__(SearchTask)
        task._describe(workload_key, Target(target), None, "")
        return task

    @functools.cached_property
    def compute_dag(self) -> ComputeDAG:
        return ComputeDAG(self.workload_key)

    def tune(
        self, tuning_options: TuningOptions, search_policy: SearchPolicy | None = None, adaptive_training: bool = False
    ) -> None:
        """The first trial is of the schedule that `te.auto_schedule` gives. It stops early if no other is left."""
        self.search(tuning_options, search_policy or SketchPolicy(self), tuning_options.num_measure_trials)

    def search(self, options: TuningOptions, policy: SearchPolicy, trials: int) -> None:
        """It goes on from the records in the policy and in the log, and adds its own to both."""
        if not (trials := min(trials, policy.most_trials or trials)):
            return
        dag = self.compute_dag
        if symbolic := [tensor.name for tensor in dag.native if not is_static(tensor.shape)]:
            raise InvalidValue(f"can't tune {self.workload_key}, since the shape of '{symbolic[0]}' is symbolic")
        tuner = ScheduleTuner(ScheduleTask(self.workload_key, dag.native, self.target, self._hardware(), dag.flop_ct))
        files = [each.filename for each in options.measure_callbacks if isinstance(each, RecordToFile)]
        logged = [record for path in filter(os.path.exists, files) for record in log.read(path)]
        known = {record.outcome.timestamp for record in policy.records}
        policy.records += [x for x in logged if key_of(x) == self.workload_key and x.outcome.timestamp not in known]
        tuner.load_history(policy.records)

        def report(_: object, inputs: Sequence[autotvm.MeasureInput], results: Sequence[autotvm.MeasureResult]) -> None:
            for tried, result in zip(inputs, results, strict=True):
                policy.records.append(tried.record(result))
                message = str(result.costs[0]) if result.error_no else ""
                options.report(policy, replace(policy.records[-1], outcome=replace(result.outcome, message=message)))

        progress = [autotvm.callback.progress_bar(trials)] if options.verbose else []
        measuring = autotvm.measure_option(options.builder, options.runner.for_schedules(self._arguments()))
        tuner.tune(trials, measuring, max(options.early_stopping, 0), [report, *progress])

    def apply_best(
        self, log_file: Path, include_compatible: bool = False, layout_rewrite_option: int | None = None
    ) -> tuple[te.Schedule, list[te.Tensor]]:
        """The fastest schedule in a log, and its arguments. If TVM wrote the log, the schedule that needs no trial."""
        return self.compute_dag.apply_steps_from_state(self._best_in(log_file))

    def print_best(self, log_file: Path, print_mode: str = "schedule") -> str:
        """The program that makes the fastest schedule from `s`, the default one. With "cuda", the kernels' source."""
        if print_mode == "schedule":
            return self.compute_dag.print_python_code_from_state(self._best_in(log_file))
        if print_mode != "cuda" or not isinstance(self._hardware(), GpuTarget):
            raise InvalidValue(f'print_mode must be "schedule", or for a GPU "cuda", not {print_mode!r}')
        return driver.build(*self.apply_best(log_file), self.target).imported_modules[0].get_source()

    def best_of(self, records: Sequence[log.Record]) -> State:
        """With no trial of this task among them, the first candidate."""
        best = fastest(records, self.workload_key, self.target)
        return State(self._hardware(), {each.name: each.value for each in best.settings} if best else {})

    def _best_in(self, log_file: Path) -> State:
        skipped: list[str] = []
        records = log.read(log_file, skipped)
        if not skipped and fastest(records, self.workload_key, self.target) is None:
            raise TVMError(f"the log '{log_file}' has no successful trial of {self.workload_key} on '{self.target}'")
        return self.best_of(records)

    def _hardware(self) -> Hardware:
        return self.hardware_params.limit(parse_target(self.target.spec))

    def _arguments(self) -> list[np.ndarray] | None:
        """Made-up values, with the task's inputs in their places."""
        if not self.task_input_names:
            return None
        tensors = self.compute_dag.native
        given = {name: get_task_input_buffer(self.workload_key, name) for name in self.task_input_names}
        if unknown := given.keys() - {tensor.name for tensor in tensors}:
            warnings.warn(f"task_inputs names no tensor {min(unknown)!r}, so those values are not used", stacklevel=4)
        return [
            np.asarray(given[each.name]) if each.name in given else sample(position, each.shape, str(each.dtype))
            for position, each in enumerate(tensors)
        ]


def create_task(
    func: Workload | str,
    args: Sequence[object],
    target: Target | str,
    target_host: Target | str | None = None,
    hardware_params: HardwareParams | None = None,
) -> SearchTask:
    return SearchTask(func, args, target=target, target_host=target_host, hardware_params=hardware_params)


def auto_schedule(
    task: SearchTask, search_policy: SearchPolicy | None = None, tuning_options: TuningOptions | None = None
) -> tuple[te.Schedule, list[te.Tensor]]:
    """Tunes, and gives the fastest schedule with its arguments. With no trials, that is the first candidate."""
    policy = search_policy or SketchPolicy(task)
    task.tune(tuning_options or TuningOptions(), policy)
    return task.compute_dag.apply_steps_from_state(task.best_of(policy.records))
