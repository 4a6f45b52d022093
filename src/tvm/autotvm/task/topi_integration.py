"""Templates in two halves, as topi's were: a compute and a schedule, each of which takes `cfg` first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tilewright.te.tensor import operations
from tvm._views import native
from tvm.autotvm.task.dispatcher import DispatchContext
from tvm.autotvm.task.task import TASK_TABLE, TaskTemplate, args_to_workload, serialize_args
from tvm.error import InvalidValue
from tvm.target import Target
from tvm.te import Tensor

_Function = Callable[..., Any]


class TaskExtractEnv:
    """Inside it, each call of a registered compute is noted as a task."""

    current: ClassVar[TaskExtractEnv | None] = None
    task_collection: list[tuple[str, tuple[Any, ...]]]

    def __init__(self, allow_duplicate: bool = False) -> None:
        self.allow_duplicate, self.tracing = allow_duplicate, False
        self.reset()

    def __enter__(self) -> TaskExtractEnv:
        self.task_collection, self.tracing = [], True
        return self

    def __exit__(self, *exception: object) -> None:
        self.tracing = False

    def reset(self, wanted_relay_ops: object = None) -> None:
        self.task_collection = []
        self.wanted_relay_ops = wanted_relay_ops

    def add_task(self, task_name: str, args: Sequence[Any]) -> None:
        task = task_name, serialize_args(args)
        if self.allow_duplicate or task not in self.task_collection:
            self.task_collection.append(task)

    def get_tasks(self) -> list[tuple[str, tuple[Any, ...]]]:
        return self.task_collection

    @staticmethod
    def get(allow_duplicate: bool = False) -> TaskExtractEnv:
        TaskExtractEnv.current = TaskExtractEnv.current or TaskExtractEnv()
        TaskExtractEnv.current.allow_duplicate = allow_duplicate
        return TaskExtractEnv.current


def register_topi_compute(task_name: str, func: _Function | None = None) -> _Function:
    """The result remembers its workload, by which the schedule finds the same configuration."""
    if func is None:
        return functools.partial(register_topi_compute, task_name)

    @functools.wraps(func)
    def compute(*args: Any) -> Any:
        if TaskExtractEnv.current and TaskExtractEnv.current.tracing:
            TaskExtractEnv.current.add_task(task_name, args)
        workload = args_to_workload(args, task_name)
        config = DispatchContext.current.query(Target.current(), workload)
        result = func(config, *args)
        op = (result if isinstance(result, Tensor) else result[0]).native.op
        op.attrs = {**op.attrs, "workload": workload}
        if config.is_fallback:  # which is new at each query, and now holds the compute's knobs
            vars(op)["fallback"] = config
        return result

    TASK_TABLE.setdefault(task_name, TaskTemplate()).fcompute = compute
    return compute


def _marked(outs: Tensor | Sequence[Tensor], task_name: str | None) -> Any:
    """The last operation that a registered compute made."""
    ops = operations(native([outs] if isinstance(outs, Tensor) else outs))
    marked = [op for op in ops if "workload" in op.attrs and task_name in (None, op.attrs["workload"][0])]
    return marked[-1] if marked else None


def get_workload(outs: Tensor | Sequence[Tensor], task_name: str | None = None) -> tuple[Any, ...] | None:
    op = _marked(outs, task_name)
    return op and op.attrs["workload"]


def register_topi_schedule(task_name: str, func: _Function | None = None) -> _Function:
    if func is None:
        return functools.partial(register_topi_schedule, task_name)

    @functools.wraps(func)
    def schedule(outs: Tensor | Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        if (op := _marked(outs, task_name)) is None:
            raise InvalidValue(f"these tensors don't come from a compute that is registered as {task_name!r}")
        config = DispatchContext.current.query(Target.current(), op.attrs["workload"])
        return func(vars(op).get("fallback", config) if config.is_fallback else config, outs, *args, **kwargs)

    TASK_TABLE.setdefault(task_name, TaskTemplate()).fschedule = schedule
    return schedule
