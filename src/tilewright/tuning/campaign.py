"""Tunes a model's kernels. Candidates are tried alone, the best of them within the model, and then all together."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from tilewright.compiler.choices import Choices, Key, Site
from tilewright.compiler.stages import Progress
from tilewright.errors import Error
from tilewright.graph.nodes import typical
from tilewright.runtime.module import Module
from tilewright.runtime.plan import Plan
from tilewright.target import GpuTarget
from tilewright.tuning.excerpt import Excerpt
from tilewright.tuning.ledger import ALONE, IN_MODEL, Ledger, LoggedChoices
from tilewright.tuning.measure import Builders, Failure
from tilewright.tuning.race import Race, ratios, wins
from tilewright.tuning.report import Change, Tuning
from tilewright.tuning.samples import complete_inputs, sizes_of
from tilewright.tuning.search import RankedSearch
from tilewright.tuning.stations import Stations
from tilewright.tuning.worker import pack

BUILD_SECONDS = 120
_ALONE_SHARE = 0.55
"""Of the time. The rest goes to trials within the model."""
_CONTENDER = 1.05
"""A candidate that is this much slower than the best by itself may still be faster within the model."""
_KERNEL_MARGIN, _MODEL_MARGIN = 0.01, 0.003
_FAR_BYTES = 64 << 20
"""Of weights, which no cache keeps from one run to the next."""
_BATCH_BYTES = 128 << 20
_TURN_SECONDS = 0.008
_FIRST_TIMEOUT = 600
_CONFIRMING_LAPS = 3
_MODEL_ROUNDS = 6, 14
"""A slow model gets fewer. Two races of six are the least that can show a win."""


@dataclass(eq=False)
class _Kernel:
    """A site as it is being tuned. Every trial races `start`."""

    site: Site
    start: str
    steps: list[int]
    seconds: float
    """Of all its steps, at the start."""
    search: RankedSearch = field(init=False)
    reference: Plan | None = None
    is_broken: bool = False

    @functools.cached_property
    def excerpt(self) -> Excerpt:
        return Excerpt.of(self.site)


_Picks: TypeAlias = dict[_Kernel, str]
"""The kernels that don't take their `start`."""


class Campaign:
    """`compile` makes the model's Plan. `start` is the position of the candidate that each kernel starts from.

    With `only`, the other kernels keep their defaults.
    """

    def __init__(
        self,
        compile: Callable[[Choices], Plan],
        stations: Stations,
        builders: Builders,
        ledger: Ledger,
        progress: Progress,
        budget: float,
        most_trials: float = math.inf,
        start: int = 0,
        only: Container[Key] | None = None,
    ) -> None:
        self._only = only
        self._compile, self._stations, self._builders, self._ledger = compile, stations, builders, ledger
        self._progress, self._budget, self._most_trials, self._start = progress, budget, most_trials, start
        self._began, self._trials, self._failures = time.monotonic(), 0, Counter[str]()
        self._kernels: list[_Kernel] = []
        self._chosen: _Picks = {}
        self._speedup = 1.0

    def run(self, inputs: Mapping[str, Any], sizes: Mapping[str, int]) -> Tuning:
        """`sizes` are the typical values of the symbols, for inputs that aren't given."""
        self._profile(inputs, sizes)
        while self._kernels:
            # Confirming now and then leaves a usable log if the run is stopped, and tells the gain so far.
            stretch = max(30, 20 * self._lap)
            self._explore(until=self._elapsed + stretch if self._left > 2 * stretch else self._budget)
            self._confirm()
            if not self._has_work() or self._left < (_CONFIRMING_LAPS + 2) * self._lap:
                break
        return self._result()

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def _left(self) -> float:
        return max(0, self._budget - self._elapsed)

    def _has_work(self) -> bool:
        untried = any(not (kernel.is_broken or kernel.search.is_exhausted) for kernel in self._kernels)
        return (untried and self._trials < self._most_trials) or bool(self._contenders())

    def _explore(self, until: float) -> None:
        """Leaves the time to confirm by `until`. However little there is, it makes one trial of each kind."""
        while True:
            end = until - _CONFIRMING_LAPS * self._lap
            self._try_alone(until=self._elapsed + (end - self._elapsed) * _ALONE_SHARE)
            self._try_in_model(until=end)
            if not self._has_work() or self._elapsed + 2 * self._lap > end:
                break

    def _tell(self, doing: str) -> None:
        minutes, seconds = divmod(round(self._left), 60)
        gain, expected = self._speedup - 1, self._expected_speedup() - 1
        hope = f" ({expected:.1%} in sight)" if expected > gain + 0.001 else ""
        text = f"{doing}: {self._trials} trials, {gain:.1%} faster{hope}, {minutes}:{seconds:02} left"
        self._progress(text, round(min(self._elapsed, self._budget)), round(self._budget))

    def _expected_speedup(self) -> float:
        """If each kernel were as fast as its best trial within the model."""
        saved = sum(k.seconds * (1 - min([1, *self._medians(IN_MODEL, k).values()])) for k in self._kernels)
        return self._steps_seconds / (self._steps_seconds - saved) if saved > 0 else 1

    def _medians(self, name: str, kernel: _Kernel) -> dict[str, float]:
        return self._ledger.medians(name, kernel.site, kernel.start)

    def _profile(self, given: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
        self._tell("compiling")
        plan, sites = self._compile(choices := Choices()), choices.sites
        if self._start:
            plan = self._compile(Choices(lambda key: sites[key].candidates[self._start]))
        building = self._elapsed
        self._sizes = {**sizes, **sizes_of(plan.inputs, given)}
        self._weight_bytes = plan.constants.nbytes
        inputs = complete_inputs(plan.inputs, given, self._sizes)
        tolerance = max(map(_tolerance, sites.values()), default=0)
        self._race = Race([plan], inputs, self._stations.threads, tolerance, 3, 0.2, _FIRST_TIMEOUT)

        self._tell("profiling")
        [(_, result, duration)] = self._stations.run([self._race])
        if isinstance(result, Failure):
            raise Error(f"can't run the model to tune it: {result.message}")
        seconds = np.median(result[0], axis=0)
        self._steps_seconds = self._seconds = float(seconds.sum())
        rounds = int(np.clip(self._budget / 60 / max(self._seconds, 1e-9), *_MODEL_ROUNDS))
        self._race = replace(self._race, rounds=rounds, seconds=min(1, self._budget / 60), timeout=20 + 30 * duration)
        self._lap = building / 2 + max(2 * self._race.rounds * self._seconds, self._race.seconds)
        """About how long it takes to build a variant of the model and race it."""

        logged = LoggedChoices(self._ledger.earlier).by_key
        nodes = [step.nodes for step in plan.steps]
        for key, site in sites.items():
            steps = [number for number, names in enumerate(nodes) if names in site.steps and seconds[number] > 0]
            if steps and len(site.candidates) > 1 and (self._only is None or key in self._only):
                self._kernels.append(kernel := _Kernel(site, site.candidates[self._start], steps, seconds[steps].sum()))
                kernel.search = RankedSearch(site.candidates)
                for candidate, ratio in {kernel.start: 1, **self._medians(ALONE, kernel)}.items():
                    kernel.search.learn(site.candidates.index(candidate), ratio)
                if logged.get(key) in set(site.candidates) - {kernel.start}:
                    self._chosen[kernel] = logged[key]

    def _next_batch(self) -> list[tuple[_Kernel, str]]:
        """Each kernel gets time in proportion to what it now takes of the model's."""
        spent = {k: self._ledger.durations(k.site) for k in self._kernels if not k.is_broken}
        batch: list[tuple[_Kernel, str]] = []
        size = min(2 * max(self._builders.count, self._stations.count), self._most_trials - self._trials)
        while len(batch) < size and sum(kernel.excerpt.weight_bytes for kernel, _ in batch) < _BATCH_BYTES:
            if not (left := [kernel for kernel in spent if not kernel.search.is_exhausted]):
                break
            kernel = max(left, key=lambda k: k.seconds * min(k.search.seconds.values()) / (sum(spent[k]) + 0.1))
            batch += [(kernel, kernel.site.candidates[index]) for index in kernel.search.propose(1)]
            spent[kernel].append(statistics.fmean(spent[kernel] or [0.3]))
        return batch

    def _build(self, wanted: Sequence[tuple[_Kernel, str]]) -> list[tuple[Plan | Failure, float]]:
        built = self._builders.build([pack(functools.partial(k.excerpt.build, name)) for k, name in wanted])
        return [(code if isinstance(code, Failure) else Module.from_bytes(code).plan, took) for code, took in built]

    def _try_alone(self, until: float) -> None:
        for done in itertools.count():
            if (done and self._elapsed > until) or not (batch := self._next_batch()):
                break
            self._tell("trying kernels")
            new = list(dict.fromkeys(kernel for kernel, _ in batch if kernel.reference is None))
            for kernel, (plan, _) in zip(new, self._build([(kernel, kernel.start) for kernel in new]), strict=True):
                if isinstance(plan, Failure):
                    kernel.is_broken = True
                    warnings.warn(f"{kernel.site.key.operator} can't be tuned: {plan.message}", stacklevel=1)
                else:
                    kernel.reference = plan
            batch, races, entered = [trial for trial in batch if not trial[0].is_broken], [], []
            for (kernel, candidate), (plan, building) in zip(batch, self._build(batch), strict=True):
                if isinstance(plan, Failure):
                    self._note_alone(kernel, candidate, plan, building)
                else:
                    races.append(self._kernel_race(kernel, plan))
                    entered.append((kernel, candidate, building))
            for number, result, duration in self._stations.run(races):
                kernel, candidate, building = entered[number]
                self._note_alone(kernel, candidate, result, building + duration)

    def _kernel_race(self, kernel: _Kernel, plan: Plan) -> Race:
        assert kernel.reference is not None
        sizes = {symbol.name: typical(symbol) for symbol in kernel.excerpt.symbols} | self._sizes
        far = min(self._weight_bytes, _FAR_BYTES) / max(kernel.reference.constants.nbytes, 1)
        affordable = _TURN_SECONDS * len(kernel.steps) / max(kernel.seconds, 1e-9)
        return Race(
            [kernel.reference, plan],
            complete_inputs(plan.inputs, {}, sizes),
            self._stations.threads,
            _tolerance(kernel.site),
            rounds=6,
            seconds=min(0.05, self._race.seconds),
            timeout=self._race.timeout,
            copies=max(1, round(min(far, affordable, 32))),
            hopeless=1.25 * min(kernel.search.seconds.values()),
        )

    def _note_alone(self, kernel: _Kernel, candidate: str, result: np.ndarray | Failure, duration: float) -> None:
        if isinstance(result, Failure):
            self._fail(ALONE, kernel, candidate, result, duration)
        else:
            self._note(ALONE, kernel, candidate, result.sum(axis=2), duration)
        kernel.search.learn(kernel.site.candidates.index(candidate), self._medians(ALONE, kernel)[candidate])
        self._trials += 1

    def _note(self, name: str, kernel: _Kernel, candidate: str, seconds: np.ndarray, duration: float = 0) -> float:
        """From the seconds of the reference and the candidate in each round. Gives the median ratio."""
        measured = ratios(seconds[1], seconds[0])
        self._ledger.add(name, kernel.site, candidate, measured, (kernel.start, float(np.median(seconds[0]))), duration)
        return statistics.median(measured)

    def _fail(self, name: str, kernel: _Kernel, candidate: str, failure: Failure, duration: float = 0) -> None:
        self._ledger.add_failure(name, kernel.site, candidate, failure.status, duration)
        self._failures[failure.message] += 1

    def _contenders(self) -> _Picks:
        """For each kernel, the best by itself of those that the model has not yet run."""
        picks = {}
        for kernel in self._kernels:
            alone, tried = self._medians(ALONE, kernel), self._medians(IN_MODEL, kernel)
            bound = _CONTENDER * min([1, *(alone[name] for name in alone if tried.get(name, 0) < 1)])
            if waiting := [name for name in alone if name not in tried and alone[name] < bound]:
                picks[kernel] = min(waiting, key=alone.__getitem__)
        return picks

    def _variant(self, picks: _Picks) -> Plan:
        names = {kernel.site.key: picks.get(kernel, kernel.start) for kernel in self._kernels}
        return self._compile(Choices(names.get))

    def _try_in_model(self, until: float) -> None:
        for done in itertools.count():
            if (done and self._elapsed + self._lap > until) or not (picks := self._contenders()):
                break
            self._tell("trying the best in the model")
            self._race_in_model(picks)

    def _race_in_model(self, picks: _Picks) -> dict[_Kernel, float]:
        """One variant of the model tries a candidate of every kernel, since each step is timed."""
        began = self._elapsed
        [(_, result, _)] = self._stations.run([replace(self._race, plans=[*self._race.plans, self._variant(picks)])])
        if not isinstance(result, Failure):
            self._lap = self._elapsed - began
            return {k: self._note(IN_MODEL, k, name, result[..., k.steps].sum(axis=2)) for k, name in picks.items()}
        trials = list(picks.items())
        if len(trials) == 1:
            self._fail(IN_MODEL, *trials[0], result)
        if len(trials) == 1 or not self._left:
            return {}
        return self._race_in_model(dict(trials[::2])) | self._race_in_model(dict(trials[1::2]))

    def _winners(self) -> _Picks:
        """The best of many noisy times is flattered, so each is measured again."""
        best = {}
        for kernel in self._kernels:
            medians = self._medians(IN_MODEL, kernel)
            if min(medians.values(), default=1) < 1 - _KERNEL_MARGIN:
                best[kernel] = min(medians, key=medians.__getitem__)
        again = self._race_in_model(best) if best else {}
        winners = {kernel: name for kernel, name in self._chosen.items() if self._is_winner(kernel, name)}
        return winners | {k: name for k, name in best.items() if again.get(k, 1) < 1 and self._is_winner(k, name)}

    def _is_winner(self, kernel: _Kernel, name: str) -> bool:
        return wins(self._ledger.ratios(IN_MODEL, kernel.site, kernel.start).get(name, []), _KERNEL_MARGIN)

    def _confirm(self) -> None:
        """Only the time of whole runs decides: a kernel may gain at the cost of its neighbours."""
        self._tell("confirming")
        winners = self._winners()
        rivals = [picks for picks in (self._chosen, {} if winners == self._chosen else winners) if picks]
        outcomes: list[tuple[float, _Picks]] = [(1, {})]
        if rivals:
            # Where memory happens to lie changes the times too, so all are loaded twice.
            race = replace(self._race, plans=[*self._race.plans, *map(self._variant, rivals)], by_step=False)
            results = [result for _, result, _ in self._stations.run([race, race])]
            if failure := next((result for result in results if isinstance(result, Failure)), None):
                warnings.warn(f"the tuned model failed, so the defaults stay: {failure.message}", stacklevel=1)
            else:
                times = np.concatenate([np.asarray(result)[..., 0] for result in results], axis=1)
                self._seconds = float(np.median(times[0]))
                for picks, own in zip(rivals, times[1:], strict=True):
                    measured = ratios(own, times[0])
                    if picks is self._chosen or wins(measured, _MODEL_MARGIN):
                        outcomes.append((statistics.median(measured), picks))
        ratio, self._chosen = min(outcomes, key=lambda outcome: outcome[0])
        self._speedup = 1 / ratio
        self._ledger.confirm({k.site: self._chosen.get(k, k.start) for k in self._kernels}, self._seconds * ratio)

    def _result(self) -> Tuning:
        changes = [
            Change(
                f"{kernel.site.key.operator} {kernel.site.key.shapes}",
                len(kernel.steps),
                float(kernel.seconds / self._steps_seconds),
                1 / self._medians(IN_MODEL, kernel).get(name, 1),
                kernel.start,
                name,
                kernel.site.candidates.index(name),
            )
            for kernel, name in self._chosen.items()
        ]
        return Tuning(
            log=self._ledger.path,
            target=str(self._stations.target),
            threads=self._stations.threads,
            devices=self._stations.count,
            kernels=len(self._kernels),
            trials=self._trials,
            failures=dict(self._failures),
            seconds=self._elapsed,
            default_ms=self._seconds * 1e3,
            speedup=self._speedup,
            changes=tuple(sorted(changes, key=lambda change: change.share * (1 / change.speedup - 1))),
        )


def _tolerance(site: Site) -> float:
    """Candidates add in different orders, so they agree only as far as their types allow."""
    types = {value.dtype for node in site.group.nodes for value in (*node.operands, *node.outputs)}
    is_narrow = any(dtype.is_float and dtype.bits <= 16 for dtype in types)
    return 2e-2 if is_narrow or (isinstance(site.target, GpuTarget) and site.target.tf32) else 1e-4
