"""What tuning a model came to."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Change:
    """A kernel for which measuring beat the cost model."""

    kernel: str
    steps: int
    share: float
    """Of the untuned model's time, for all those steps."""
    speedup: float
    default: str
    chosen: str
    rank: int
    """How many candidates the cost model put before the chosen one."""

    def __str__(self) -> str:
        before, after = (dict(item.split("=", 1) for item in name.split()) for name in (self.default, self.chosen))
        changed = [name for name in before | after if before.get(name) != after.get(name)]
        settings = ", ".join(f"{name} {before.get(name, 'none')} -> {after.get(name, 'none')}" for name in changed)
        gain = f"{self.speedup:.2f}x on {self.share:.1%} of the time"
        return f"{gain}: {self.kernel}: {settings} (ranked {self.rank + 1})"


@dataclass(frozen=True)
class Tuning:
    """Made by `tune`. `speedup` is the untuned model's time over the tuned one's, from runs in turns."""

    log: str
    target: str
    threads: int
    devices: int
    kernels: int
    """The distinct kernels that have more than one candidate."""
    trials: int
    failures: dict[str, int]
    """How many trials failed for each reason."""
    seconds: float
    default_ms: float
    speedup: float
    changes: tuple[Change, ...]
    """The largest gain first."""
