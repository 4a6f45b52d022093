"""Remembering reference results. They are kept in memory, since loading a pickle from disk could run any code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def memoize(key: str, save_at_exit: bool = False) -> Callable[[Callable[..., Any]], Any]:
    return functools.cache
