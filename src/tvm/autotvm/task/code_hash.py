"""Marking a schedule with a hash of the source that made it, which goes into its log's records."""

from __future__ import annotations

import functools
import inspect
import zlib
from collections.abc import Callable
from typing import Any

from tvm.te import Schedule

_Function = Callable[..., Any]


def _marking(find: Callable[[tuple[Any, ...]], Schedule]) -> Callable[[_Function], _Function]:
    def decorator(function: _Function) -> _Function:
        code_hash = f"{zlib.crc32(inspect.getsource(function).encode()):08x}"

        @functools.wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            schedule = find(args)
            vars(schedule)["code_hash"] = schedule.native.code_hash = code_hash
            return result

        return marked

    return decorator


def attach_code_hash(s: Schedule) -> Callable[[_Function], _Function]:
    return _marking(lambda _: s)


def attach_code_hash_to_arg(arg_idx: int = 1) -> Callable[[_Function], _Function]:
    return _marking(lambda args: args[arg_idx])
