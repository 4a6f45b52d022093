"""How tokens are chosen. Apart from `sampling.py`, so that running a compiled model imports no operators."""

from __future__ import annotations

import numbers
from dataclasses import dataclass

import numpy as np

from tilewright.errors import Error

_LARGEST = float(np.finfo("float32").max)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (_is(self.temperature, numbers.Real) and 0 <= self.temperature <= _LARGEST):
            raise Error(f"temperature must be a finite number that is not negative, not {self.temperature!r}")
        if self.top_k is not None and not (_is(self.top_k, numbers.Integral) and self.top_k >= 1):
            raise Error(f"top_k must be a whole number of at least 1, not {self.top_k!r}")
        if self.top_p is not None and not (_is(self.top_p, numbers.Real) and 0 < self.top_p <= 1):
            raise Error(f"top_p must be a number above 0 and at most 1, not {self.top_p!r}")
        if self.seed is not None and not (_is(self.seed, numbers.Integral) and self.seed >= 0):
            raise Error(f"seed must be a whole number that is not negative, not {self.seed!r}")


def _is(number: object, kind: type) -> bool:
    return isinstance(number, kind) and not isinstance(number, bool)
