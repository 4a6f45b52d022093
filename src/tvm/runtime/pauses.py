"""What `time_evaluator` does between its batches of runs."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from tvm._config import require_known
from tvm.error import refuse_options
from tvm.runtime.registry import get_global_func

_FLUSH = "cache_flush_cpu_non_first_arg"
_MORE_THAN_A_CACHE = 128 << 20


@dataclass(frozen=True)
class Pauses:
    limit_zero_time_iterations: int = 100
    """It has nothing to limit, since our clocks never give zero."""
    cooldown_interval_ms: float = 0
    repeats_to_cooldown: int = 1
    cache_flush_bytes: int = 0
    f_preproc: str = ""

    @classmethod
    def of(cls, *later: float | str, **named: float | str) -> Pauses:
        """`f_preproc` is the last by position, after more or fewer numbers in each release."""
        names = [field.name for field in fields(cls)]
        require_known(named, names, "time_evaluator")
        given = {"f_preproc" if isinstance(x, str) else name: x for name, x in zip(names, later, strict=False)}
        return cls(**given, **named)  # type: ignore[arg-type]

    def refuse(self, owner: str) -> None:
        """For a timer that can't pause."""
        asked = ("cooldown_interval_ms", "cache_flush_bytes", "f_preproc")
        refuse_options(owner, **{name: getattr(self, name) for name in asked})

    def cool_down(self, batches_done: int) -> None:
        if self.cooldown_interval_ms and batches_done % self.repeats_to_cooldown == 0:
            time.sleep(self.cooldown_interval_ms / 1000)

    def around(self, batch: Callable[[int], float], args: Sequence[object]) -> Callable[[int], float]:
        batches = itertools.count(1)
        flushed = _MORE_THAN_A_CACHE if self.f_preproc == _FLUSH else self.cache_flush_bytes
        prepare = None if self.f_preproc in ("", _FLUSH) else get_global_func(self.f_preproc)

        def paused(runs: int) -> float:
            if prepare is not None:
                prepare(*args)
            bytearray(b"\1") * flushed  # writing it pushes all else out of the CPU's caches
            seconds = batch(runs)
            self.cool_down(next(batches))
            return seconds

        return paused
