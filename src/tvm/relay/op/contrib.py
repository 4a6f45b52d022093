"""Tables of patterns by name, as `MergeComposite` takes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_TABLES: dict[str, Callable[[], Any]] = {}


def register_pattern_table(compiler: str, table: Callable[[], Any] | None = None) -> Any:
    """Without a table, it is a decorator."""

    def keep(function: Callable[[], Any]) -> Callable[[], Any]:
        _TABLES[compiler] = function
        return function

    return keep if table is None else keep(table)


def get_pattern_table(compiler: str) -> Any:
    return _TABLES[compiler]() if compiler in _TABLES else None
