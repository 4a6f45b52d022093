"""Logs of trials, a JSON object to a line. AutoTVM's formats 0.1 and 0.2 are read, and 0.2 is written."""

from __future__ import annotations

import codecs
import enum
import json
import math
import os
import statistics
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.options import log_content
from tilewright.parsing import parse_json
from tilewright.tuning.space import ANNOTATION, KINDS, ORDER, SPLIT, Setting, frozen

_FAILED_COSTS = (1e9,)
_RELEASE = "0.19.0"
PICKLE_REFUSAL = "pickled logs are refused, since reading one can run code; use the JSON protocol"


class Status(enum.IntEnum):
    OK = 0
    INVALID = 1
    BUILD_FAILED = 2
    DEVICE_BUILD_FAILED = 3
    RUN_FAILED = 4
    WRONG_ANSWER = 5
    BUILD_TIMEOUT = 6
    RUN_TIMEOUT = 7
    UNKNOWN = 8


@dataclass(frozen=True)
class Outcome:
    costs: tuple[float, ...]
    """The seconds of one run, as each repeat measured them."""
    status: int
    duration: float
    timestamp: float
    message: str = ""
    """Why the trial failed. Logs don't keep it."""

    @property
    def seconds(self) -> float:
        return statistics.fmean(self.costs) if self.status == Status.OK else math.inf


@dataclass(frozen=True)
class Record:
    target: str
    workload: tuple[Any, ...]
    """A task's name, then its arguments."""
    index: int
    settings: tuple[Setting, ...]
    outcome: Outcome
    code_hash: str | None = None


def encode(record: Record) -> str:
    outcome, (name, *args) = record.outcome, record.workload
    costs = outcome.costs if outcome.status == Status.OK else _FAILED_COSTS
    members = {
        "input": [record.target, name, args, {}],
        "config": {"index": record.index, "code_hash": record.code_hash, "entity": record.settings},
        "result": [costs, int(outcome.status), outcome.duration, outcome.timestamp],
        "version": 0.2,
        "tvm_version": _RELEASE,
    }
    return json.dumps(members, default=_as_json)


def _as_json(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise Error(f"a log can't hold {value!r}; a knob's values must be numbers, strings, None or lists of those")
    return value.tolist()


class ForeignRecord(Error):
    """A trial of TVM's auto-scheduler, whose steps refer to the stages of TVM's own operators."""


def decode(line: str) -> Record:
    line = line.strip()
    if not line.startswith("{") and (line.count("\t") >= 3 or line.startswith("\ufffd")):
        raise Error(PICKLE_REFUSAL)
    try:
        members = parse_json(line)
    except ValueError as error:
        raise Error(f"it is not JSON ({str(error).replace(': line 1 column', ' at column')})") from None
    try:
        return _record(members)
    except KeyError as error:
        raise Error(f"it is no record of a trial, since it has no member {error}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise Error(f"it is no record of a trial: {error}") from None


def _record(members: Any) -> Record:
    if not isinstance(members, dict):
        raise TypeError("expected an object")
    version = members["v"] if "v" in members else members["version"]
    if isinstance(version, str) and version.startswith("v0.") and members.keys() >= {"i", "r"}:
        raise ForeignRecord("TVM's auto-scheduler wrote it, and its schedules don't apply here")
    if version == 0.1:
        target, name, args, _, _, config = members["i"]
        index, code_hash, knobs, result = config["i"], config["c"], config["e"], members["r"]
    elif version == 0.2:
        (target, name, args, _), config = members["input"], members["config"]
        index, code_hash, knobs, result = config["index"], config["code_hash"], config["entity"], members["result"]
    else:
        raise ValueError(f"its format is {version!r}, and only 0.1 and 0.2 are known")
    if not (isinstance(target, str) and isinstance(name, str) and isinstance(args, list)):
        raise TypeError("expected a target, a task's name and a list of arguments")
    workload = (name, *frozen(args))
    hash(workload)
    costs, status, duration, timestamp = result
    outcome = Outcome(tuple(map(float, costs)), int(status), float(duration), float(timestamp))
    if outcome.status == Status.OK and not (costs and all(0 <= cost < math.inf for cost in outcome.costs)):
        raise ValueError(f"{costs} are not times")
    return Record(target, workload, int(index), tuple(_setting(*knob) for knob in knobs), outcome, code_hash)


def _setting(name: Any, kind: Any, value: Any) -> Setting:
    if not isinstance(name, str) or kind not in KINDS:
        raise ValueError(f"the knob {name!r} is of the unknown kind {kind!r}")
    items = {SPLIT: (int,), ORDER: (int,), ANNOTATION: (int, str)}.get(kind)
    is_valid = items is None or (isinstance(value, list) and all(isinstance(item, items) for item in value))
    if not is_valid or (kind == SPLIT and (not value or min(value[1:], default=1) < 1)):
        raise ValueError(f"the knob {name!r} can't have the value {value!r}")
    return Setting(name, kind, value)


def _is_torn(line: str) -> bool:
    """Whether a writer was stopped in the middle of this line."""
    if line.endswith(("\n", "\r")) or not line.startswith("{"):
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False


def parse(lines: Iterable[str | bytes], name: str, skipped: list[str] | None = None) -> Iterator[Record]:
    """The lines of TVM's auto-scheduler are added to `skipped`, with one warning for all."""
    foreign = []
    for number, raw in enumerate(lines, 1):
        line = (raw.decode(errors="replace") if isinstance(raw, bytes) else raw).lstrip("\ufeff")
        if line.strip() and not line.lstrip().startswith(("#", "//")) and not _is_torn(line):
            try:
                yield decode(line)
            except ForeignRecord:
                foreign.append(line)
            except Error as error:
                raise Error(f"can't read line {number} of the log '{name}': {error}") from None
    if skipped is not None:
        skipped += foreign
    if foreign:
        problem = f"the log '{name}' has trials by TVM's own auto-scheduler, which are skipped"
        warnings.warn(
            f"{problem}: Tilewright generates other schedules, so tune again or use its defaults", stacklevel=1
        )


def read(path: str | os.PathLike[str], skipped: list[str] | None = None) -> list[Record]:
    return list(parse(log_content(path).splitlines(keepends=True), as_path(path), skipped))


def append(path: str | os.PathLike[str], records: Iterable[Record]) -> None:
    """Adds whole lines, which outlive the process as soon as this returns."""
    text = "".join(encode(record) + "\n" for record in records)
    try:
        with open(as_path(path), "ab") as file:
            ending = _close_last_line(path) if os.fstat(file.fileno()).st_size else ""
            file.write((ending + text).encode())
    except OSError as error:
        raise Error(f"can't write the log '{path}': {error.strerror or error}") from None


def _close_last_line(path: str | os.PathLike[str]) -> str:
    """The newline that the file lacks, if any. A torn line becomes a comment, as it will no longer be the last."""
    with open(path, "r+b") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise Error(f"can't add to the log '{path}', which is in UTF-16; save it as UTF-8")
        file.seek(-1, os.SEEK_END)
        if file.read(1) == b"\n":
            return ""
        file.seek(0)
        last = file.read().splitlines(keepends=True)[-1].removeprefix(codecs.BOM_UTF8)
        if _is_torn(last.decode(errors="replace")):
            file.seek(-len(last), os.SEEK_END)
            file.write(b"#")
        return "\n"
