"""Logs. They are in AutoTVM's format, as all of Tilewright's are."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from tilewright.files import atomic_write
from tilewright.tuning import log
from tilewright.tuning.history import History, hardware
from tilewright.tuning.ledger import TASK_NAMES, deciding_records
from tvm.auto_scheduler.loop_state import State
from tvm.auto_scheduler.measure import SCHEDULE, MeasureCallback, MeasureInput, MeasureResult
from tvm.error import InvalidValue
from tvm.target import Target

if TYPE_CHECKING:
    from tvm.auto_scheduler.search_policy import SearchPolicy

Path: TypeAlias = str | os.PathLike[str]
Pair: TypeAlias = tuple[MeasureInput, MeasureResult]


def read_log(path: Path, skipped: list[str] | None = None) -> list[log.Record]:
    """As in TVM, a log that doesn't exist yet is an empty one."""
    if os.path.exists(path):
        return log.read(path, skipped)
    warnings.warn(f"the log '{path}' doesn't exist, so it is taken to be empty", stacklevel=3)
    return []


def key_of(record: log.Record) -> str:
    """The `workload_key` of a record's task."""
    name, *arguments = record.workload
    return str(arguments[0]) if name == SCHEDULE and arguments else kernel_key(arguments)


def kernel_key(key: Sequence[object]) -> str:
    return " | ".join(map(str, key))


def as_pair(record: log.Record) -> Pair:
    from tvm.auto_scheduler.search_task import SearchTask

    task = SearchTask.unresolved(key_of(record), record.target)
    state = State(task.target.spec, {setting.name: setting.value for setting in record.settings})
    return MeasureInput(task, state, record), MeasureResult.of(record.outcome)


def fastest(records: Sequence[log.Record], key: str | None, target: Target | str | None) -> log.Record | None:
    own = None if target is None else hardware(str(Target(target)))
    fitting = [
        record
        for record in records
        if record.outcome.status == log.Status.OK and key in (None, key_of(record))
        if own is None or own.is_like(hardware(record.target))
    ]
    return min(fitting, key=lambda record: record.outcome.seconds, default=None)


@dataclass
class RecordToFile(MeasureCallback):
    filename: Path

    def __post_init__(self) -> None:
        os.makedirs(os.path.dirname(os.path.abspath(self.filename)), exist_ok=True)

    def callback(self, policy: SearchPolicy, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        save_records(self.filename, inputs, results)


@dataclass
class RecordReader:
    filename: Path

    def read_lines(
        self, max_lines: int | None = None, skip_lines: int = 0
    ) -> tuple[list[MeasureInput], list[MeasureResult]]:
        pairs = list(map(as_pair, read_log(self.filename)[skip_lines:][:max_lines]))
        return [each for each, _ in pairs], [result for _, result in pairs]

    def __iter__(self) -> Iterator[Pair]:
        return load_records(self.filename)


def load_record_from_string(record: str) -> Pair:
    return as_pair(log.decode(record))


def dump_record_to_string(inp: MeasureInput, res: MeasureResult) -> str:
    return log.encode(inp.record(res)) + "\n"


def load_records(filename: Path) -> Iterator[Pair]:
    return map(as_pair, read_log(filename))


def save_records(filename: Path, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
    """Appends them."""
    if len(inputs) != len(results):
        raise InvalidValue(f"there are {len(inputs)} inputs, but {len(results)} results")
    log.append(filename, [each.record(result) for each, result in zip(inputs, results, strict=True)])


def load_best_record(
    filename: Path, workload_key: str | None = None, target: Target | None = None, include_compatible: bool = False
) -> Pair | tuple[None, None]:
    best = fastest(read_log(filename), workload_key, target)
    return (None, None) if best is None else as_pair(best)


def distill_record_file(in_file: Path, out_file: Path) -> None:
    """Writes the deciding record of each workload and target, counting those that `out_file` has already."""
    skipped: list[str] = []
    records = (log.read(out_file, skipped) if os.path.exists(out_file) else []) + log.read(in_file)
    schedules = History(record for record in records if record.workload[0] not in TASK_NAMES)
    lines = [*(line.rstrip() for line in skipped), *map(log.encode, schedules.records() + deciding_records(records))]
    with atomic_write(out_file) as file:
        file.write("".join(f"{line}\n" for line in lines).encode())
