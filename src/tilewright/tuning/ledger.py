"""What a log says of a model's kernels. The records are AutoTVM's, with a key for arguments and one knob."""

from __future__ import annotations

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from tilewright.compiler.choices import Choices, Key, Site
from tilewright.tuning import log
from tilewright.tuning.log import Outcome, Record, Status
from tilewright.tuning.space import OPTION, Setting

ALONE = "tilewright.alone"
"""A trial of a kernel by itself."""
IN_MODEL = "tilewright.in_model"
CHOICE = "tilewright.choice"
"""What the whole model confirmed. The latest holds."""
TASK = "tilewright.kernel"
"""A trial by one of AutoTVM's tuners. The fastest holds, if there is no choice."""
TASK_NAMES = (ALONE, IN_MODEL, CHOICE, TASK)
KNOB = "candidate"
_DEFAULT = ""


def _entries(records: Iterable[Record]) -> Iterable[tuple[str, Key, str, Record]]:
    for record in records:
        name, *key = record.workload
        candidate = next((setting.value for setting in record.settings if setting.name == KNOB), None)
        if name in TASK_NAMES and len(key) == len(Key._fields) and all(isinstance(x, str) for x in (*key, candidate)):
            yield name, Key(*key), str(candidate), record


class LoggedChoices(Choices):
    """The candidates that some records put in place of the defaults."""

    def __init__(self, records: Iterable[Record]) -> None:
        records = list(records)
        self._tried = {key for _, key, _, _ in _entries(records)}
        self.by_key = {key: candidate for _, key, candidate, _ in _entries(deciding_records(records))}
        super().__init__(self.by_key.get)

    def complaint(self) -> str | None:
        """After compiling: why the records, or some of them, had no effect."""
        own = [site for key, site in self.sites.items() if key in self.by_key]
        if stale := [site for site in own if self.by_key[site.key] not in (_DEFAULT, site.taken)]:
            return f"names candidates that no longer exist for {len(stale)} of the kernels, which keep their defaults"
        if own or not self.sites:
            return None
        if not self._tried:
            return "has no record of a model's kernels, so it changes nothing"
        if not self._tried.isdisjoint(self.sites):
            return "has trials, but none that was confirmed, so it changes nothing; tune again to resume"
        theirs, ours = ({key.machine for key in keys} for keys in (self._tried, self.sites))
        if theirs.isdisjoint(ours):
            return f"is for '{min(theirs)}', not for '{min(ours)}', so it changes nothing"
        return "is for another model, other shapes or another precision, so it changes nothing"


def deciding_records(records: Iterable[Record]) -> list[Record]:
    """For each kernel, the one record that says which candidate it takes."""
    confirmed, trials = {}, defaultdict(list)
    for name, key, _, record in _entries(records):
        if record.outcome.status == Status.OK and name == CHOICE:
            confirmed[key] = record
        elif record.outcome.status == Status.OK and name == TASK:
            trials[key].append(record)
    return list(({key: _fastest(each) for key, each in trials.items()} | confirmed).values())


def _fastest(trials: Sequence[Record]) -> Record:
    """If the default was measured too, the fastest must beat it in every repeat."""
    best = min(trials, key=lambda record: record.outcome.seconds)
    default = min((each for each in trials if each.index == 0), key=lambda each: min(each.outcome.costs), default=None)
    return best if default is None or max(best.outcome.costs) < min(default.outcome.costs) else default


class Ledger:
    """Trials as ratios to the candidate that each raced, kept in a log.

    Machines drift, so a record's seconds are its ratios times the seconds that the log first gave for that candidate.
    `observer` is shown the records once they are in the log.
    """

    def __init__(self, path: str, observer: Callable[[Sequence[Record]], object] = lambda _: None) -> None:
        self.path, self._observer = path, observer
        self.earlier = log.read(path) if os.path.exists(path) else []
        log.append(path, [])  # so that a log which can't be written is found out at once
        self._outcomes: defaultdict[tuple[str, Key], dict[str, list[Outcome]]] = defaultdict(dict)
        for name, key, candidate, record in _entries(self.earlier):
            self._outcomes[name, key].setdefault(candidate, []).append(record.outcome)

    def adopt(self, records: Iterable[Record]) -> None:
        """Copies another log's records of the kernels that this one has none of, since its times have other units."""
        known = {key for _, key in self._outcomes}
        new = [entry for entry in _entries(records) if entry[1] not in known]
        log.append(self.path, [record for *_, record in new])
        for name, key, candidate, record in new:
            self.earlier.append(record)
            self._outcomes[name, key].setdefault(candidate, []).append(record.outcome)

    def ratios(self, name: str, site: Site, reference: str) -> dict[str, list[float]]:
        """For each candidate that was tried and still exists. One that ever failed has only infinity."""
        unit, existing = self._unit(name, site, reference), set(site.candidates) - {reference}
        measured = {}
        for candidate, outcomes in self._outcomes[name, site.key].items():
            if candidate in existing and any(outcome.status != Status.OK for outcome in outcomes):
                measured[candidate] = [math.inf]
            elif candidate in existing and unit:
                measured[candidate] = [cost / unit for outcome in outcomes for cost in outcome.costs]
        return measured

    def medians(self, name: str, site: Site, reference: str) -> dict[str, float]:
        return {candidate: statistics.median(each) for candidate, each in self.ratios(name, site, reference).items()}

    def durations(self, site: Site) -> list[float]:
        """How long each trial of the kernel by itself took."""
        every = (outcome.duration for outcomes in self._outcomes[ALONE, site.key].values() for outcome in outcomes)
        return [duration for duration in every if 0 < duration < math.inf]

    def add(
        self,
        name: str,
        site: Site,
        candidate: str,
        ratios: Sequence[float],
        reference: tuple[str, float],
        duration: float = 0,
    ) -> None:
        """`reference` is what the candidate raced, with its seconds."""
        if not self._unit(name, site, reference[0]):
            self._add(name, site, reference[0], Outcome((max(reference[1], 1e-12),), Status.OK, 0, time.time()))
        costs = tuple(float(f"{ratio * self._unit(name, site, reference[0]):.5g}") for ratio in ratios)
        self._add(name, site, candidate, Outcome(costs, Status.OK, duration, time.time()))

    def add_failure(self, name: str, site: Site, candidate: str, status: Status, duration: float = 0) -> None:
        self._add(name, site, candidate, Outcome((), status, duration, time.time()))

    def confirm(self, chosen: Mapping[Site, str], seconds: float) -> None:
        """For all sites in one write, each with the seconds of the whole model."""
        outcome = Outcome((seconds,), Status.OK, 0, time.time())
        named = {site: _DEFAULT if name == site.candidates[0] else name for site, name in chosen.items()}
        self._write([_record(CHOICE, site, name, outcome) for site, name in named.items()])

    def _unit(self, name: str, site: Site, reference: str) -> float:
        outcomes = self._outcomes[name, site.key].get(reference, ())
        return next((outcome.seconds for outcome in outcomes if 0 < outcome.seconds < math.inf), 0)

    def _add(self, name: str, site: Site, candidate: str, outcome: Outcome) -> None:
        self._write([_record(name, site, candidate, outcome)])
        self._outcomes[name, site.key].setdefault(candidate, []).append(outcome)

    def _write(self, records: Sequence[Record]) -> None:
        log.append(self.path, records)
        self._observer(records)


def _record(name: str, site: Site, candidate: str, outcome: Outcome) -> Record:
    index = 0 if candidate == _DEFAULT else site.candidates.index(candidate)
    return Record(str(site.target), (name, *site.key), index, (Setting(KNOB, OPTION, candidate),), outcome)
