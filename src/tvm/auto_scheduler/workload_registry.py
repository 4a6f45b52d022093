"""Workloads: functions that give the tensors of a computation, and the keys that name their calls in logs."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright.tuning.space import frozen
from tvm.autotvm.task.task import deserialize_args, serialize_args
from tvm.error import InvalidValue, TVMError
from tvm.te import Tensor

Workload: TypeAlias = Callable[..., Sequence[Tensor]]

WORKLOAD_FUNC_REGISTRY: dict[str, Workload | Sequence[Tensor]] = {}
"""Functions by their names, and tensors by their keys."""


def register_workload(
    func_name: str | Workload, f: Workload | None = None, override: bool = False
) -> Workload | Callable[[Workload], object]:
    """`@register_workload` or `@register_workload("name")`."""
    if callable(func_name):
        return register_workload(func_name.__name__, func_name, override)
    if not isinstance(func_name, str):
        raise InvalidValue(f"register_workload takes a function or a name, not {func_name!r}")
    if f is None:
        return functools.partial(register_workload, func_name, override=override)
    if func_name in WORKLOAD_FUNC_REGISTRY and not override:
        raise TVMError(f"a workload named {func_name!r} is registered already; pass override=True to replace it")
    WORKLOAD_FUNC_REGISTRY[func_name] = f
    return f


def register_workload_tensors(workload_key: str, tensors: Sequence[Tensor], override: bool = True) -> str:
    if workload_key in WORKLOAD_FUNC_REGISTRY and not override:
        raise TVMError(f"the workload {workload_key} is registered already")
    WORKLOAD_FUNC_REGISTRY[workload_key] = list(tensors)
    return workload_key


def make_workload_key(func: str | Workload, args: Sequence[object]) -> str:
    names = [name for name, known in WORKLOAD_FUNC_REGISTRY.items() if known is func or name == func]
    if not names:
        name = getattr(func, "__name__", func)
        raise InvalidValue(
            f"the workload {name!r} is not registered; decorate it with @auto_scheduler.register_workload"
        )
    return json.dumps([names[0], *serialize_args(args)])


def workload_key_to_tensors(workload_key: str) -> Sequence[Tensor]:
    known = WORKLOAD_FUNC_REGISTRY.get(workload_key)
    if isinstance(known, Sequence):
        return known
    try:
        name, *args = frozen(json.loads(workload_key))
    except (ValueError, TypeError):
        name, args = workload_key, []
    function = WORKLOAD_FUNC_REGISTRY.get(name)
    if not callable(function):
        raise InvalidValue(
            f"the workload {name!r} is not registered; decorate it with @auto_scheduler.register_workload"
        )
    return function(*deserialize_args(args))
