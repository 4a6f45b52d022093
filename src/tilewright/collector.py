"""Python's collector of cycles, which would otherwise take up to a third of a compilation."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_lock = threading.Lock()
_callers = 0
_before = gc.get_threshold()


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    """A compiler makes millions of small objects, and each full collection also walks all of PyTorch's."""
    global _callers, _before
    with _lock:
        if _callers == 0:
            _before = youngest, *older = gc.get_threshold()
            if 0 < youngest < _OBJECTS_BETWEEN_COLLECTIONS:  # at 0 it is off
                gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
        _callers += 1
    try:
        yield
    finally:
        with _lock:
            _callers -= 1
            if _callers == 0:
                gc.set_threshold(*_before)
