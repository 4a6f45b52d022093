"""The Python functions that compiled code can call by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

FUNCTIONS: dict[str, Callable[..., Any]] = {}
SYMBOLS: dict[str, Any] = {}
"""Functions made by ctypes, which a CPU kernel can call as it calls those of the C library."""
