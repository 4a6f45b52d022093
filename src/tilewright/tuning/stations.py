"""The devices that races run on: this machine's, an RPC server's, or a cluster's. Each runs one at a time."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Protocol

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.module import Module
from tilewright.target import Target
from tilewright.tuning.measure import DeviceWorker, Experiment, Failure, sample_arguments
from tilewright.tuning.race import Race, run_race


class StationLost(Error):
    """The device is gone, through no fault of the candidate."""


class Station(Protocol):
    def run(self, race: Race) -> np.ndarray | Failure: ...

    def close(self) -> None: ...


class LocalStation:
    def __init__(self, target: Target) -> None:
        self._worker = DeviceWorker(target.kind, [run_race.__module__], target.index)

    def run(self, race: Race) -> np.ndarray | Failure:
        return self._worker.call(functools.partial(run_race, race), race.timeout)

    def close(self) -> None:
        self._worker.close()


class Stations:
    """Like devices, with the target that describes them and the threads to run on each."""

    def __init__(self, stations: Sequence[Station], target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        self._every, self._idle, self.count = list(stations), list(stations), len(stations)
        self._changed, self._pool = threading.Condition(), ThreadPoolExecutor(len(stations))
        self._is_closed = False

    def run(self, races: Sequence[Race]) -> Iterator[tuple[int, np.ndarray | Failure, float]]:
        """Each race's number, result and duration, as soon as it ends. That of a lost device is run on another."""
        numbers = {self._pool.submit(self._run, race): number for number, race in enumerate(races)}
        for future in as_completed(numbers):
            yield numbers[future], *future.result()

    def _run(self, race: Race) -> tuple[np.ndarray | Failure, float]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._idle or not self.count)
                if not self._idle:
                    raise Error("no device is left to tune on; the log keeps the finished trials")
                station, start = self._idle.pop(0), time.monotonic()
            is_lost = False
            try:
                return station.run(race), time.monotonic() - start
            except StationLost as error:
                is_lost = True
                if not self._is_closed:
                    warnings.warn(str(error), stacklevel=1)
            finally:
                with self._changed:
                    self.count -= is_lost
                    self._idle += [] if is_lost else [station]
                    self._changed.notify_all()

    def close(self) -> None:
        self._is_closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        for station in self._every:
            station.close()
        self._pool.shutdown()


class StationRunner:
    """Times built schedules on stations, as a `Runner`. It closes them when it is closed."""

    def __init__(
        self, opened: contextlib.AbstractContextManager[Stations], experiment: Experiment, timeout: float
    ) -> None:
        self._stack, self._experiment, self._timeout = contextlib.ExitStack(), experiment, timeout
        self._stations = self._stack.enter_context(opened)

    def run(self, code: bytes) -> tuple[float, ...] | Failure:
        module, experiment = Module.from_bytes(code), self._experiment
        ports = tuple(replace(port, name=str(n)) for n, port in enumerate(module.plan.inputs))  # tensors share names
        values = sample_arguments(module) if experiment.arguments is None else experiment.arguments
        race = Race(
            [replace(module.plan, inputs=ports)],
            {port.name: value for port, value in zip(ports, values, strict=True)},
            self._stations.threads,
            tolerance=0,
            rounds=experiment.number * experiment.repeat,
            seconds=experiment.min_repeat_ms * experiment.repeat / 1000,
            timeout=self._timeout,
        )
        [(_, result, _)] = self._stations.run([race])
        if isinstance(result, Failure):
            return result
        return tuple(float(np.median(part)) for part in np.array_split(result[0].sum(axis=1), experiment.repeat))

    def close(self) -> None:
        self._stack.close()
