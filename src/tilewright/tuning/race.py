"""Plans take turns on one device, so that whatever else the machine does slows them alike."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from tilewright.runtime import memory
from tilewright.runtime.executor import Executor
from tilewright.runtime.plan import Plan, Pointer
from tilewright.runtime.relocate import Relocation
from tilewright.tuning.log import Status
from tilewright.tuning.measure import Failure, agree, describe

_MOST_ROUNDS = 600
_MOST_RATIOS = 15
_SHORT_RUN = 0.03
"""Seconds. What a shorter run left in the caches may matter to the next, so each turn starts with one to warm up."""
_CHANCE = 0.05


@dataclass(frozen=True)
class Race:
    """The first plan is the reference. There are at least `rounds`, and more until `seconds` have passed."""

    plans: Sequence[Plan]
    inputs: Mapping[str, Any]
    threads: int
    tolerance: float
    """For a result's difference from the reference, as a part of that tensor's largest element."""
    rounds: int
    seconds: float
    timeout: float
    by_step: bool = True
    copies: int = 1
    """Each plan goes through so many copies of its weights, which keeps them as far away as they are in a model."""
    hopeless: float = math.inf
    """The race ends early if the last plan takes this many times as long as the first."""


class Entrant(Protocol):
    """A plan that is loaded somewhere, with its inputs."""

    def outputs(self) -> list[np.ndarray]: ...

    def time(self) -> float: ...

    def time_steps(self) -> list[float]: ...


class _Local:
    def __init__(self, race: Race, plan: Plan) -> None:
        self._executor = Executor(_with_copies(plan, race.copies), race.threads)
        self._inputs, self._copies = race.inputs, race.copies

    def outputs(self) -> list[np.ndarray]:
        return self._executor.run(self._inputs)

    def time(self) -> float:
        start = time.perf_counter()
        self.outputs()
        return (time.perf_counter() - start) / self._copies

    def time_steps(self) -> list[float]:
        return np.reshape(self._executor.time_steps(self._inputs), (self._copies, -1)).mean(axis=0).tolist()


def _with_copies(plan: Plan, copies: int) -> Plan:
    """The plan's steps, again for each copy of its constants, in new memory."""
    stride, storages, steps = memory.align(plan.constants.nbytes), list(plan.storages), list(plan.body)
    constants = memory.allocate(stride * copies)
    constants.reshape(copies, stride)[:, : plan.constants.nbytes] = plan.constants
    for copy in range(1, copies):
        moved = list(map(Pointer, range(len(plan.storages))))
        for number, storage in enumerate(plan.storages):
            if storage.kind == "constant":
                moved[number] = Pointer(len(storages))
                storages.append(replace(storage, offset=storage.offset + copy * stride))
        steps += Relocation(lambda kernel: kernel, moved.__getitem__).each(plan.body)
    return replace(plan, storages=tuple(storages), body=tuple(steps), constants=constants)


def run_race(race: Race, enter: Callable[[Plan], Entrant] | None = None) -> np.ndarray | Failure:
    """Seconds by plan, round and step. Without `by_step`, a whole run counts as the one step."""
    try:
        entrants = list(map(enter or functools.partial(_Local, race), race.plans))
        expected = entrants[0].outputs()
        for entrant in entrants[1:]:
            for port, result, reference in zip(race.plans[0].outputs, entrant.outputs(), expected, strict=True):
                if not _same(result, reference, race.tolerance):
                    return Failure(Status.WRONG_ANSWER, f"'{port.name}' differs from the reference")
        return _take_turns(race, entrants)
    except Exception as error:
        return Failure(Status.RUN_FAILED, describe(error))


def _same(result: Any, reference: Any, tolerance: float) -> bool:
    """An output may also be a sequence, or an optional that holds nothing."""
    if isinstance(reference, list) and isinstance(result, list):
        return len(result) == len(reference) and all(map(_same, result, reference, [tolerance] * len(result)))
    return result is reference if result is None or reference is None else agree(result, reference, tolerance)


def _take_turns(race: Race, entrants: Sequence[Entrant]) -> np.ndarray:
    times: list[list[list[float]]] = [[] for _ in entrants]
    turns, end = list(zip(entrants, times, strict=True)), time.monotonic() + race.seconds
    for done in range(1, _MOST_ROUNDS + 1):
        for entrant, own in turns if done % 2 else reversed(turns):
            if race.copies == 1 and (not own or sum(own[-1]) < _SHORT_RUN):
                entrant.time()
            own.append(entrant.time_steps() if race.by_step else [entrant.time()])
        first, last = (min(map(sum, own)) for own in (times[0], times[-1]))
        if (done >= race.rounds and time.monotonic() > end) or (done >= 4 and last > first * race.hopeless):
            break
    return np.array(times)


def ratios(seconds: np.ndarray, reference: np.ndarray) -> list[float]:
    """One for each stretch of at least two rounds, of its lower quartiles, since disturbances only ever add time."""
    stretches = np.array_split(np.maximum([seconds, reference], 1e-12), np.clip(len(seconds) // 2, 1, _MOST_RATIOS), 1)
    return [float(np.divide(*np.sort(each)[:, each.shape[1] // 4])) for each in stretches]


def wins(measured: Sequence[float], margin: float) -> bool:
    """Whether ratios of times are below one by `margin` in the middle, and too often for that to be chance."""
    count, below = len(measured), sum(ratio < 1 for ratio in measured)
    chance = sum(math.comb(count, n) for n in range(below, count + 1)) / 2**count
    return chance <= _CHANCE and statistics.median(measured) < 1 - margin
