"""Functions that a tuner calls as `(tuner, inputs, results)` after each trial."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.tuning import log
from tvm.autotvm import record
from tvm.autotvm.database import Database
from tvm.autotvm.measure import MeasureInput, MeasureResult
from tvm.error import InvalidValue

Callback = Callable[[Any, Sequence[MeasureInput], Sequence[MeasureResult]], None]
_PREFIXES = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}


def log_to_file(file_out: Any, protocol: str = "json") -> Callback:
    """Appends to a path, or writes to an open file."""
    record.require_json(protocol)

    def write(tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        records = [each.record(result) for each, result in zip(inputs, results, strict=True)]
        if hasattr(file_out, "write"):
            file_out.writelines(log.encode(each) + "\n" for each in records)
            file_out.flush()
        else:
            log.append(file_out, records)

    return write


def log_to_database(db: Database) -> Callback:
    def save(tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        for each, result in zip(inputs, results, strict=True):
            db.save(each, result)

    return save


class Monitor:
    """Collects each trial's FLOPS and time."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.scores: list[float] = []
        self.timestamps: list[float] = []

    def __call__(self, tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        for each, result in zip(inputs, results, strict=True):
            self.scores.append(each.task.flop / result.outcome.seconds)
            self.timestamps.append(result.timestamp)

    def trial_scores(self) -> np.ndarray:
        return np.array(self.scores)

    def trial_timestamps(self) -> np.ndarray:
        return np.array(self.timestamps)


def progress_bar(total: int, prefix: str = "", si_prefix: str = "G") -> Callback:
    if si_prefix not in _PREFIXES:
        raise InvalidValue(f"si_prefix must be one of {list(_PREFIXES)}, not {si_prefix!r}")
    start, done = time.monotonic(), 0

    def show(tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        nonlocal done
        done += len(results)
        latest = tuner.flops_of(results[-1]) / _PREFIXES[si_prefix]
        speeds = f"{latest:7.2f}/{tuner.best_flops / _PREFIXES[si_prefix]:7.2f} {si_prefix}FLOPS"
        line = f"\r{prefix} latest/best: {speeds} | trial {done}/{total} | {time.monotonic() - start:.1f} s"
        print(line, end="\n" if done == total or tuner.is_finished else "", flush=True)

    return show
