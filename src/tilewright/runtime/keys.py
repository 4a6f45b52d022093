"""The keys from which a Plan draws its random numbers. It is given two for each run, of 64 bits each.

The driver adds `CALL_STRIDE` to both each time that steps have drawn from them.
"""

from __future__ import annotations

import os

REPEATABLE, FRESH = range(2)
"""The first, for operators with a seed, follows from the number of the run. The second is for all others."""
KEYS_DTYPE, KEYS_SHAPE = "uint32", (2, 2)
RUN_STRIDE, CALL_STRIDE = 0x1E3779B97F4A7C15, 0x42B2AE3D27D4EB4F
"""Odd, and of no small ratio to each other, so that keys don't recur."""


def keys_of_run(number: int, entropy: int | None = None) -> tuple[int, int]:
    """Entropy is asked of the system each time, so no thread or forked process can repeat another's numbers."""
    entropy = int.from_bytes(os.urandom(8), "little") if entropy is None else entropy
    return number * RUN_STRIDE % 2**64, entropy % 2**64
