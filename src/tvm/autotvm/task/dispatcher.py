"""Contexts that say which configuration a template gets."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

from tilewright.compiler.choices import Choices
from tilewright.tuning import log
from tilewright.tuning.history import History, hardware
from tilewright.tuning.ledger import TASK_NAMES, LoggedChoices
from tilewright.tuning.space import frozen
from tvm.autotvm.env import GLOBAL_SCOPE
from tvm.autotvm.task.space import ConfigEntity, FallbackConfigEntity
from tvm.error import InvalidValue
from tvm.target import Target

_Context = TypeVar("_Context", bound="DispatchContext")


def _key(target: Any, workload: Any) -> tuple[str | None, Any]:
    return None if target is None else str(Target(target)), frozen(workload)


class DispatchContext:
    """A subclass answers in `_query_inside`, or gives None to leave the question to the context around it."""

    current: ClassVar[DispatchContext]
    _entered: ClassVar[list[DispatchContext]] = []
    warning_messages: ClassVar[set[str]] = set()

    def __init__(self) -> None:
        self.memory: dict[Any, Any] = {}

    def _query_inside(self, target: Any, workload: Any) -> Any:
        return self.memory.get(_key(target, workload))

    def update(self, target: Any, workload: Any, cfg: Any) -> None:
        self.memory[_key(target, workload)] = cfg

    def query(self, target: Any, workload: Any) -> Any:
        entered = DispatchContext._entered
        asked = [self, *reversed(entered[: entered.index(self)] if self in entered else entered)]
        for context in asked:
            if (config := context._query_inside(target, workload)) is not None:
                return config
        if not GLOBAL_SCOPE.silent and any(isinstance(each, ApplyHistoryBest) and each.has_log for each in asked):
            where = f"on '{target}'" if target is not None else "outside `with tvm.target.Target(...)`"
            message = f"the log has no successful trial of {workload} {where}, so the fallback configuration is used"
            self.warning_messages.add(message)
            warnings.warn(message, stacklevel=2)
        return FallbackConfigEntity()

    def __enter__(self: _Context) -> _Context:
        DispatchContext._entered.append(self)
        DispatchContext.current = self
        return self

    def __exit__(self, *exception: object) -> None:
        DispatchContext._entered.pop()
        DispatchContext.current = DispatchContext._entered[-1]


class FallbackContext(DispatchContext):
    def _query_inside(self, target: Any, workload: Any) -> Any:
        config = super()._query_inside(target, workload)
        return FallbackConfigEntity() if config is None else config

    def clear_cache(self, target: Any, workload: Any) -> None:
        self.memory.pop(_key(target, workload), None)


_outermost = DispatchContext().__enter__()


def clear_fallback_cache(target: Any, workload: Any) -> None:
    for context in DispatchContext._entered:
        if context is _outermost or isinstance(context, FallbackContext):
            context.memory.pop(_key(target, workload), None)


class ApplyConfig(DispatchContext):
    def __init__(self, config: Any) -> None:
        self.config = config

    def _query_inside(self, target: Any, workload: Any) -> Any:
        return self.config

    def update(self, target: Any, workload: Any, cfg: Any) -> None:
        self.config = cfg


def records_in(source: Any) -> Iterator[log.Record]:
    """Those of a path, an open file, a pair of an input and a result, or any iterable of such."""
    if isinstance(source, log.Record):
        yield source
    elif isinstance(source, str | bytes | os.PathLike):
        yield from log.read(os.fsdecode(source))
    elif hasattr(source, "read"):
        yield from log.parse(source, getattr(source, "name", "in memory"))
    elif isinstance(source, tuple | list) and len(source) == 2 and hasattr(source[0], "record"):
        yield source[0].record(source[1])
    elif hasattr(source, "__iter__"):
        for each in source:
            yield from records_in(each)
    else:
        raise InvalidValue(
            f"expected the path of a log, or pairs of a MeasureInput and a MeasureResult, not {source!r}"
        )


class ApplyHistoryBest(DispatchContext):
    """Gives the fastest configuration in some records."""

    def __init__(self, records: Any) -> None:
        super().__init__()
        self.history, self.has_log, self.was_reported = History(), False, False
        self.kernel_records: list[log.Record] = []
        if records is not None:
            self.load(records)

    def load(self, records: Any) -> None:
        read = list(records_in(records))
        self.history.add(read)
        self.kernel_records += [record for record in read if record.workload[0] in TASK_NAMES]
        self.has_log = True

    def _query_inside(self, target: Any, workload: Any) -> Any:
        text, workload = key = _key(target, workload)
        if key in self.memory or text is None or (record := self.history.find(text, workload)) is None:
            return self.memory.get(key)
        if not hardware(text).is_like(hardware(record.target)):
            message = f"{workload[0]} was tuned for '{record.target}', and that record is now applied to '{text}'"
            warnings.warn(message, stacklevel=3)
        config = ConfigEntity(record.index, record.code_hash, record.settings)
        config.cost = record.outcome.seconds
        return config


class ApplyGraphBest(ApplyHistoryBest):
    """For the log of a graph tuner. Its records name their kernels, so their order doesn't matter."""


@contextlib.contextmanager
def logged_choices() -> Iterator[Choices | None]:
    """For building a model: what the logs in force say of its kernels. Each log is complained of once at most."""
    logs = [each for each in DispatchContext._entered if isinstance(each, ApplyHistoryBest)]
    records = [record for each in logs for record in each.kernel_records]
    choices = LoggedChoices(records) if records else None
    yield choices
    new = [each for each in logs if not each.was_reported]
    problems = []
    if names := sorted({record.workload[0] for each in new for record in each.history.records()} - set(TASK_NAMES)):
        problems.append(
            f"relay.build skips the log's records for {', '.join(names)}: a model's kernels are Tilewright's own, "
            "and don't come from templates; extract_from_program gives their tasks"
        )
    if new and choices and (complaint := choices.complaint()):
        problems.append(f"the log {complaint}")
    if problems:
        for each in new:
            each.was_reported = True
        warnings.warn(". Also, ".join(problems), stacklevel=4)
