"""Times repeated runs."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.model import Model

BUDGET_SECONDS = 1.0
FEWEST_RUNS = 5


@dataclass(frozen=True)
class Timing:
    runs: int
    min_ms: float
    lower_quartile_ms: float
    median_ms: float
    upper_quartile_ms: float

    def __str__(self) -> str:
        quartiles = f"{self.lower_quartile_ms:.3f} to {self.upper_quartile_ms:.3f}"
        return f"{self.median_ms:.3f} ms a run (median of {self.runs}; quartiles {quartiles})"


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def time_runs(run: Callable[[], object], runs: int | None = None) -> Timing:
    return gather_times(lambda: _seconds(run), runs)


def time_model(model: Model, inputs: Mapping[str, np.ndarray], runs: int | None) -> Timing:
    """A model with state is timed in a session, which starts each run from the state among the inputs."""
    if hasattr(model, "timer"):  # a server times its own runs
        return gather_times(model.timer(inputs), runs)
    if not model._plan.states:
        return time_runs(lambda: model.run(inputs), runs)
    session, feed = model._session_for(inputs)

    def timed() -> float:
        session.reset()
        return _seconds(lambda: session.run(feed))

    return gather_times(timed, runs)


def gather_times(timed: Callable[[], float], runs: int | None) -> Timing:
    """The seconds of that many runs, or else of as many as fit the budget, after one that warms up."""
    timed()
    milliseconds: list[float] = []
    deadline = time.perf_counter() + (0 if runs else BUDGET_SECONDS)
    while len(milliseconds) < (runs or FEWEST_RUNS) or time.perf_counter() < deadline:
        milliseconds.append(timed() * 1e3)
    return Timing(len(milliseconds), *np.percentile(milliseconds, [0, 25, 50, 75]).tolist())
