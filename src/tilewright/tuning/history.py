"""Chooses the record for a workload on a target."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from tilewright.target.spec import KINDS, TargetSpec
from tilewright.tuning.log import Record, Status


@dataclass(frozen=True)
class Hardware:
    """What a target's text says of the machine. A log may name kinds and options that can't be compiled for."""

    device: str
    labels: tuple[tuple[str, str], ...]
    """What records are filed under, the most telling first: the model, then the keys."""
    details: tuple[tuple[str, str], ...]

    def is_like(self, other: Hardware) -> bool:
        """Whether nothing that both say tells them apart."""
        theirs = dict(other.details)
        return self.device == other.device and all(theirs.get(key, value) == value for key, value in self.details)


@functools.cache
def hardware(target: str) -> Hardware:
    kind = target.strip().partition(" ")[0]
    options: dict[str, Any] = dict(re.findall(r"\s--?([\w-]+)=(\S+)", target.replace(" -target=", " -mtriple=")))
    if options.get("model") == "unknown":
        del options["model"]
    if "keys" in options:
        options["keys"] = options["keys"].split(",")
    spec = TargetSpec(kind, options)
    device, keys = (spec.device, spec.keys) if kind in KINDS else (kind, options.get("keys", [kind]))
    model = [("model", options["model"])] if "model" in options else []
    details = [(key, options[key]) for key in ("model", "device", "mtriple", "mcpu", "arch") if key in options]
    return Hardware(device, (*model, *(("key", key) for key in keys)), tuple(details))


class History:
    """The fastest record of each workload, for each model and key of a target."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.best: dict[tuple[Hashable, Hashable], Record] = {}
        self.add(records)

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            for label in hardware(record.target).labels if record.outcome.status == Status.OK else ():
                known = self.best.setdefault((label, record.workload), record)
                if record.outcome.seconds < known.outcome.seconds:
                    self.best[label, record.workload] = record

    def find(self, target: str, workload: Hashable) -> Record | None:
        """It may be of unlike hardware that shares a key, such as "gpu": see `Hardware.is_like`."""
        found = (self.best.get((label, workload)) for label in hardware(target).labels)
        return next(filter(None, found), None)

    def records(self) -> list[Record]:
        return list({id(record): record for record in self.best.values()}.values())
