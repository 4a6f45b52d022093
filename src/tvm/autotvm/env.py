"""Flags that templates and dispatch contexts read."""

from __future__ import annotations

from typing import ClassVar


class AutotvmGlobalScope:
    current: ClassVar[AutotvmGlobalScope]

    def __init__(self) -> None:
        self.in_tuning = self.silent = False
        AutotvmGlobalScope.current = self

    def deep_copy(self, global_scope: AutotvmGlobalScope) -> None:
        vars(self).update(vars(global_scope))


GLOBAL_SCOPE = AutotvmGlobalScope()


def reset_global_scope(global_scope: AutotvmGlobalScope) -> None:
    GLOBAL_SCOPE.deep_copy(global_scope)
    AutotvmGlobalScope.current = GLOBAL_SCOPE
