"""tvmc tune. With or without the auto-scheduler, it is the tuner of models."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import TypeVar

from tilewright.tuning import log
from tvm import auto_scheduler
from tvm.auto_scheduler.measure import ProgramRunner
from tvm.auto_scheduler.task_scheduler import LogEstimatedLatency, PrintTableInfo, TaskSchedulerCallback
from tvm.driver.tvmc.model import FilePath, TVMCException, TVMCModel
from tvm.driver.tvmc.target import TargetOptions, target_from_cli
from tvm.driver.tvmc.transform import Transforms
from tvm.target import Target

_Task = TypeVar("_Task")


def filter_tasks(tasks: Sequence[_Task], expr: str) -> tuple[list[_Task], bool]:
    """The tasks that "all" or such as "0,3-5,9-" picks, and whether "list" asks only to see them."""
    parts = [part.strip() for part in expr.split(",")]
    picked: set[int] = set()
    for part in [part for part in parts if part != "list"] or ["all"]:
        bounds = re.fullmatch(r"(\d*)(-?)(\d*)", "-" if part == "all" else part)
        if not (part and bounds) or max(int(bounds[1] or -1), int(bounds[3] or -1)) >= len(tasks):
            raise TVMCException(f'tasks are "all", "list", or numbers below {len(tasks)} such as "0,2-4", not {part!r}')
        first = int(bounds[1] or 0)
        picked.update(range(first, int(bounds[3] or len(tasks) - 1) + 1) if bounds[2] else [first])
    return [tasks[number] for number in sorted(picked)], "list" in parts


def tune_model(
    tvmc_model: TVMCModel,
    target: Target | str,
    tuning_records: FilePath | None = None,
    prior_records: FilePath | None = None,
    enable_autoscheduler: bool = False,
    rpc_key: str | None = None,
    hostname: str | None = None,
    port: int | str | None = 9090,
    trials: int = 10000,
    target_host: Target | str | None = None,
    tuner: str = "xgb",
    min_repeat_ms: int | None = None,
    early_stopping: int | None = None,
    timeout: int = 10,
    repeat: int = 1,
    number: int = 10,
    parallel: int = 4,
    hardware_params: auto_scheduler.HardwareParams | None = None,
    include_simple_tasks: bool = False,
    log_estimated_latency: bool = False,
    additional_target_options: TargetOptions | None = None,
    tasks_filter: str = "all",
    desired_layout: str | Sequence[str] | None = None,
    desired_layout_ops: Sequence[str] | None = None,
    mixed_precision: bool = False,
    mixed_precision_ops: Sequence[str] | None = None,
    mixed_precision_calculation_type: str | None = None,
    mixed_precision_acc_type: str | None = None,
) -> str | None:
    """Adds to `tuning_records`, and gives its path. The tuner times and searches in its own way, whatever is asked."""
    if bool(rpc_key) != bool(hostname):
        raise TVMCException("tuning on another machine needs both a tracker's address and the key of a device")
    chosen = Target(target_from_cli(target, additional_target_options)[0], target_host)
    precision = mixed_precision, mixed_precision_ops, mixed_precision_calculation_type, mixed_precision_acc_type
    mod = Transforms(desired_layout, desired_layout_ops, *precision).apply(tvmc_model.mod)
    tasks, weights = auto_scheduler.extract_tasks(mod, tvmc_model.params, chosen)
    numbers, only_lists = filter_tasks(range(len(tasks)), tasks_filter)
    if only_lists:
        for n in numbers:
            print(f"{n:4}  {tasks[n].compute_dag}", end="")
        return None
    if prior_records and not os.path.exists(prior_records):
        raise TVMCException(f"can't resume from '{prior_records}': there is no such file")

    path = os.fspath(tuning_records or tvmc_model.default_tuning_records_path())
    runner: ProgramRunner = auto_scheduler.LocalRunner()
    if rpc_key:
        runner = auto_scheduler.RPCRunner(rpc_key, hostname, int(port or 9090))
    options = auto_scheduler.TuningOptions(trials, runner=runner, measure_callbacks=[auto_scheduler.RecordToFile(path)])
    log.append(path, [])  # a model may have nothing to tune
    callbacks: list[TaskSchedulerCallback] = [PrintTableInfo()]
    if log_estimated_latency:
        callbacks.append(LogEstimatedLatency("total_latency.tsv"))
    picked, shares = [tasks[n] for n in numbers], [weights[n] for n in numbers]
    auto_scheduler.TaskScheduler(picked, shares, load_log_file=prior_records, callbacks=callbacks).tune(options)
    return path
