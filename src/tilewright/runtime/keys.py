"""The keys from which a Plan draws its random numbers. It is given two for each run, of 64 bits each."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

REPEATABLE, FRESH = range(2)
"""The first, for operators with a seed, follows from the number of the run. The second is for all others."""
KEYS_DTYPE, KEYS_SHAPE = "uint32", (2, 2)
RUN_STRIDE, _CALL_STRIDE = 0x1E3779B97F4A7C15, 0x42B2AE3D27D4EB4F
"""Odd, and of no small ratio to each other, so that keys don't recur."""

Keys: TypeAlias = Iterator[np.ndarray]


def keys_of_run(number: int, entropy: int | None = None) -> Keys:
    """Those for each call of a Plan in one run of a model.

    Entropy is asked of the system each time, so neither threads nor a forked process can repeat another's numbers.
    """
    entropy = int.from_bytes(os.urandom(8), "little") if entropy is None else entropy
    for call in itertools.count():
        keys = [(first + call * _CALL_STRIDE) % 2**64 for first in (number * RUN_STRIDE, entropy)]
        yield np.array(keys, "<u8").view(KEYS_DTYPE).reshape(KEYS_SHAPE)
