"""Checks that what was read from a file is a well-formed Plan. It can't judge the machine code."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime.keys import KEYS_DTYPE, KEYS_SHAPE
from tilewright.runtime.plan import (
    Allocate,
    Append,
    Assign,
    Image,
    Kernel,
    Launch,
    Measure,
    Plan,
    Pointer,
    Port,
    Read,
    Scalar,
    SequenceOp,
    State,
    Storage,
    View,
)
from tilewright.runtime.sizes import Size, is_size

_Test = Callable[[Any, Any], bool]
"""Of a value, and the Plan that it is part of."""
_EXPRESSION = typing.get_args(Size)[-1]


def validate(record: Any) -> None:
    """Raises ValueError unless each field has its annotated type, and each number that refers to something does."""
    kind: Any = type(record)
    try:
        is_valid = _test(kind)(record, None)
    except (Error, LookupError, RecursionError, TypeError):
        is_valid = False
    if not is_valid:
        raise ValueError("malformed record")


@functools.cache
def _test(kind: Any) -> _Test:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind == _EXPRESSION:
        return lambda value, plan: type(value) is tuple and is_size(value)
    if origin is Literal:
        return lambda value, plan: value in arguments
    if origin in (types.UnionType, typing.Union):
        plain, others = {int, str}.intersection(arguments), list(map(_test, arguments))
        return lambda value, plan: type(value) in plain or any(test(value, plan) for test in others)
    if origin is tuple:
        test = _test(arguments[0])
        return lambda value, plan: type(value) is tuple and all(test(item, plan) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return lambda value, plan: isinstance(value, kind) and _is_record(value, plan)
    wanted = int if kind is bool else origin or kind
    return lambda value, plan: isinstance(value, wanted)


@functools.cache
def _fields(kind: type) -> list[tuple[str, _Test]]:
    return [(name, _test(hint)) for name, hint in typing.get_type_hints(kind).items()]


def _is_record(record: Any, plan: Any) -> bool:
    kind: type = type(record)
    plan = record if kind is Plan else plan
    return all(test(getattr(record, name), plan) for name, test in _fields(kind)) and _makes_sense(record, plan)


def _makes_sense(record: Any, plan: Plan | None) -> bool:
    if plan is None:
        return True
    if isinstance(record, Port | View | Scalar | Image | Read | SequenceOp):
        as_dtype(record.dtype)
    match record:
        case Pointer(storage) | Port(storage=storage, symbol=""):
            return 0 <= storage < len(plan.storages)
        case Launch(kernel):
            return 0 <= kernel < len(plan.kernels)
        case Allocate(Port(storage=storage)) | Append(storage) | Measure(variable=storage):
            return _are(plan, [storage], "variable")
        case State(current, following, initial=initial):
            starts = [] if initial is None else [initial]
            return _are(plan, [current.storage, following.storage], "variable") and _are(plan, starts, "constant")
        case Assign(destinations, sources):
            return len(destinations) == len(sources) and _are_bindings(plan, destinations, sources)
        case SequenceOp(inputs=inputs, output=output):
            return _are_bindings(plan, [output], inputs)
        case Kernel(grid=grid):
            return bool(grid)
        case Storage(kind="keys", nbytes=nbytes):
            return nbytes == math.prod(KEYS_SHAPE) * as_dtype(KEYS_DTYPE).bytes
        case Storage(kind="constant", nbytes=nbytes, offset=offset):
            return isinstance(nbytes, int) and 0 <= offset <= offset + nbytes <= len(plan.constants)
    return True


def _are(plan: Plan, storages: Sequence[int], *kinds: str) -> bool:
    return all(number >= 0 and plan.storages[number].kind in kinds for number in storages)


def _are_bindings(plan: Plan, destinations: Sequence[int], sources: Sequence[int]) -> bool:
    return _are(plan, destinations, "variable", "object") and _are(plan, sources, "variable", "object", "input")
