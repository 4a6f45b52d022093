"""Settings that hold inside a `with` block."""

from __future__ import annotations

import contextvars
from typing import TypeVar

_Kind = TypeVar("_Kind", bound="Scope")
_entered: contextvars.ContextVar[tuple[Scope, ...]] = contextvars.ContextVar("scopes", default=())


class Scope:
    """Each thread has entered its own."""

    def __enter__(self: _Kind) -> _Kind:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        # A program may call `__enter__` by hand, so this one need not be the last.
        entered = list(_entered.get())
        entered.pop(max(n for n, scope in enumerate(entered) if scope is self))
        _entered.set(tuple(entered))


def innermost(kind: type[_Kind]) -> _Kind | None:
    return next((scope for scope in reversed(_entered.get()) if isinstance(scope, kind)), None)
