"""Logs, as pairs of a MeasureInput and a MeasureResult."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from tilewright.files import atomic_write
from tilewright.tuning import log
from tilewright.tuning.history import History
from tvm.autotvm.measure import MeasureInput, MeasureResult, as_result
from tvm.autotvm.task.dispatcher import ApplyHistoryBest as ApplyHistoryBest
from tvm.autotvm.task.dispatcher import records_in
from tvm.autotvm.task.space import ConfigEntity
from tvm.autotvm.task.task import Task
from tvm.error import InvalidValue
from tvm.target import Target

AUTOTVM_LOG_VERSION = 0.2


def require_json(protocol: str) -> None:
    if protocol != "json":
        raise InvalidValue(log.PICKLE_REFUSAL if protocol == "pickle" else f"there is no protocol {protocol!r}")


def as_pair(record: log.Record) -> tuple[MeasureInput, MeasureResult]:
    task = Task(record.workload[0], record.workload[1:])
    try:
        task.target = Target(record.target)
    except InvalidValue:  # a log may also hold trials for back ends that are left out
        task.target = record.target
    config = ConfigEntity(record.index, record.code_hash, record.settings)
    config.cost = record.outcome.seconds
    return MeasureInput(task.target, task, config), as_result(record.outcome)


def encode(inp: MeasureInput, result: MeasureResult, protocol: str = "json") -> str:
    require_json(protocol)
    return log.encode(inp.record(result))


def decode(row: str, protocol: str = "json") -> tuple[MeasureInput, MeasureResult]:
    require_json(protocol)
    return as_pair(log.decode(row))


def load_from_file(filepath: Any) -> Iterator[tuple[MeasureInput, MeasureResult]]:
    return map(as_pair, records_in(filepath))


def load_from_buffer(file: Any) -> Iterator[tuple[MeasureInput, MeasureResult]]:
    return load_from_file(file)


def measure_str_key(inp: MeasureInput, include_config: bool = True) -> str:
    config = inp.config if include_config else ""
    return f"{inp.target}{inp.task.name}{inp.task.args}{inp.task.kwargs}{config}"


def split_workload(in_file: str, clean: bool = True) -> None:
    """Writes IN_FILE.000.wkl and so on, one for each workload. `clean` keeps only a configuration's first trial."""
    workloads: dict[str, dict[object, str]] = {}
    for number, (tried, result) in enumerate(load_from_file(in_file)):
        lines = workloads.setdefault(measure_str_key(tried, include_config=False), {})
        lines.setdefault(measure_str_key(tried) if clean else number, encode(tried, result) + "\n")
    for number, lines in enumerate(workloads.values()):
        with atomic_write(f"{in_file}.{number:03}.wkl") as file:
            file.write("".join(lines.values()).encode())


def pick_best(in_file: Any, out_file: Any) -> None:
    """Writes the best record of each workload and target, counting those that `out_file` has already."""
    is_path = isinstance(out_file, str | os.PathLike)
    history = History(records_in([in_file, out_file] if is_path and os.path.isfile(out_file) else in_file))
    text = "".join(log.encode(record) + "\n" for record in history.records())
    if is_path:
        with atomic_write(out_file) as file:
            file.write(text.encode())
    else:
        out_file.write(text)
