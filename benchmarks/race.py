"""Races engines on one model: outputs are checked first, then the engines take turns."""

from __future__ import annotations

import math
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.accuracy import BFLOAT16_TOLERANCE, judge, judge_quantised, relative_error
from benchmarks.engines import BASELINE, OURS
from benchmarks.models import Facts, Model
from benchmarks.remote import EngineError, FirstResult, Worker

BURST_SECONDS = 0.15
PAUSE_SECONDS = 0.1  # Lets the last engine's idle threads stop spinning.
PEER_TOLERANCE = 1e-3  # A peer further than this from ONNX Runtime is computing something else.


@dataclass(frozen=True)
class Spread:
    lower_quartile: float
    median: float
    upper_quartile: float

    @staticmethod
    def of(values: list[float]) -> Spread:
        return Spread(*np.percentile(values, [25, 50, 75]).tolist())


@dataclass
class Entry:
    """One engine's measurements."""

    load_seconds: float
    peak_bytes: int | None
    error: float
    rounds: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)


@dataclass
class Race:
    model: str
    facts: Facts | None
    entries: dict[str, Entry] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)  # By engine; says why, for one that has no entry.

    def ratios(self) -> dict[str, Spread]:
        """Each peer's time over ours, round by round. "fastest" is the peer that does best against us."""
        peers = {name: entry for name, entry in self.entries.items() if name != OURS}
        if OURS not in self.entries or not peers:
            return {}
        ours = self.entries[OURS].rounds
        ratios = {name: Spread.of(np.divide(peer.rounds, ours).tolist()) for name, peer in peers.items()}
        return {**ratios, "fastest": min(ratios.values(), key=lambda ratio: ratio.median)}


def geometric_means(races: list[Race]) -> dict[str, tuple[float, int]]:
    """For each peer, the mean of the median ratios and the number of models that it covers."""
    medians: dict[str, list[float]] = {}
    for race in races:
        for peer, ratio in race.ratios().items():
            medians.setdefault(peer, []).append(ratio.median)
    return {peer: (statistics.geometric_mean(values), len(values)) for peer, values in medians.items()}


def admit(race: Race, model: Model, results: dict[str, FirstResult]) -> None:
    """Enters the engines whose outputs are right."""
    for name, result in results.items():
        if BASELINE not in results:
            race.remarks[name] = "can't be checked without ONNX Runtime's outputs"
            continue
        expected = results[BASELINE].outputs
        error = relative_error(result.outputs, expected)
        is_narrow = model.precision == "bfloat16"
        if model.unquantised or (name == OURS and not is_narrow):
            rule, source = (judge_quantised, model.unquantised) if model.unquantised else (judge, model)
            verdict = rule(source.onnx, model.inputs(), result.outputs, expected)
            passed, remark = verdict.passed, verdict.remark
        else:
            passed = error <= (BFLOAT16_TOLERANCE if is_narrow else PEER_TOLERANCE)
            remark = "" if passed else f"{error:.1e} from ONNX Runtime" if math.isfinite(error) else "shape or NaN"
        if passed:
            race.entries[name] = Entry(result.load_seconds, result.peak_bytes, error)
        if remark:
            race.remarks[name] = remark if passed else f"wrong outputs: {remark}"


def take_turns(race: Race, workers: dict[str, Worker], rounds: int) -> None:
    for index in range(rounds):
        names = list(race.entries)
        first = index % max(len(names), 1)
        for name in names[first:] + names[:first]:
            time.sleep(PAUSE_SECONDS)
            try:
                race.entries[name].rounds.append(workers[name].call("time", BURST_SECONDS))
            except EngineError as error:
                race.remarks[name] = str(error)
                del race.entries[name]


def run_race(model: Model, engines: list[str], threads: int, rounds: int) -> Race:
    race = Race(model.name, model.facts())
    with ExitStack() as stack:
        cold_cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers, results = {}, {}
        for name in engines:
            workers[name] = stack.enter_context(Worker(cold_cache))
            try:
                results[name] = workers[name].call("load", name, model, threads)
            except EngineError as error:
                race.remarks[name] = str(error)
        admit(race, model, results)
        if model.precision != "float32":
            race.entries.pop(BASELINE, None)  # it has no such precision, and only gives the outputs to match
        take_turns(race, workers, rounds)
    return race
