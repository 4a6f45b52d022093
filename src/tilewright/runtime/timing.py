"""Timing a function in batches of runs."""

from __future__ import annotations

import math
from collections.abc import Callable


def time_batches(batch: Callable[[int], float], number: int, repeat: int, min_repeat_ms: float) -> tuple[float, ...]:
    """The seconds of one run in each of `repeat` batches, after a run to warm up. `batch(n)` times n runs."""
    batch(1)
    runs, results = number, []
    for _ in range(repeat):
        while (seconds := batch(runs)) * 1e3 < min_repeat_ms:
            runs = math.ceil(runs * min(1.2 * min_repeat_ms / max(seconds * 1e3, 1e-6), 1000))
        results.append(seconds / runs)
    return tuple(results)
