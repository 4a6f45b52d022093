"""The command `tune`, and its way to the devices of RPC servers."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from tilewright import tuner
from tilewright.api import read_model
from tilewright.cli import arrays
from tilewright.cli.commands import SAVED_SUFFIX, Settings
from tilewright.cli.remote import RemoteModel, open_session, server_cpu
from tilewright.cli.terminal import brief_target, progress_bar, report
from tilewright.errors import Error
from tilewright.model import TensorSpec
from tilewright.rpc.client import Session
from tilewright.runtime.plan import Plan
from tilewright.target import parse_target
from tilewright.target.cpu import reported_cpu
from tilewright.tuning.log import Status
from tilewright.tuning.measure import Failure
from tilewright.tuning.race import Race, run_race
from tilewright.tuning.report import Tuning
from tilewright.tuning.stations import Stations

_MOST_LINES = 10


def tune(
    path: Path,
    input_files: list[str],
    settings: Settings,
    *,
    budget: str,
    trials: int | None,
    cluster: str | None,
    as_json: bool,
) -> None:
    if path.suffix.lower() == SAVED_SUFFIX:
        raise Error(f"{path} is already compiled: tune its ONNX file.")
    if cluster is not None and settings.remote:
        raise Error("trials run either on a --cluster or on a --remote server, not on both.")
    given, graph = arrays.read_inputs(input_files), read_model(path, settings.shapes or None)
    inputs = arrays.name_inputs(given, [TensorSpec(x.name, x.dtype, ()) for x in graph.inputs])
    if settings.remote:
        stations = _remote_stations(settings.remote, settings)
    else:
        stations = tuner.open_stations(settings.target or "cpu", settings.threads, cluster)
    log, precision = tuner.log_path(path, settings.log), settings.precision or "float32"
    try:
        with progress_bar("starting") as progress:
            result = tuner.tune_on(stations, lambda: graph, log, budget, precision, inputs, trials, progress)
    except KeyboardInterrupt:
        raise Error(f"stopped. {log} keeps the finished trials, and the same command resumes.") from None
    report(_lines(result), asdict(result), as_json)


def _lines(result: Tuning) -> list[tuple[str, str]]:
    where = f" on {result.devices} devices" * (result.devices > 1)
    lines = [
        ("target", brief_target(result.target, result.threads)),
        ("tried", f"{result.trials} candidates of {result.kernels} kernels in {result.seconds:.0f} s{where}"),
        *(("failed", f"{count}: {reason}") for reason, count in list(result.failures.items())[:_MOST_LINES]),
        *(("faster", str(change)) for change in result.changes[:_MOST_LINES]),
    ]
    if len(result.changes) > _MOST_LINES:
        lines.append(("faster", f"and {len(result.changes) - _MOST_LINES} more, which --json lists"))
    if 0 < result.trials < result.kernels:
        lines.append(("note", "there were fewer trials than kernels; the same command goes on from here"))
    gain = f"{result.default_ms / result.speedup:.3f} ms tuned: {result.speedup - 1:.1%} faster"
    verdict = gain if result.changes else "and nothing beat that by more than the noise"
    return [*lines, ("time", f"{result.default_ms:.3f} ms untuned, {verdict}"), ("log", result.log)]


@contextlib.contextmanager
def _remote_stations(remote: str, settings: Settings) -> Iterator[Stations]:
    station = _RemoteStation(remote)
    triple, name, features, cores = station.cpu
    target = str(reported_cpu(triple, name, features)) if settings.target in (None, "cpu") else settings.target
    with contextlib.closing(Stations([station], parse_target(target), settings.threads or cores)) as stations:
        yield stations


class _RemoteStation:
    """Each race has a session of its own, which the server ends if it crashes or passes its time."""

    def __init__(self, remote: str) -> None:
        self._remote, self._session = remote, open_session(remote)
        with contextlib.closing(self._session):
            self.cpu = server_cpu(self._session)

    def run(self, race: Race) -> np.ndarray | Failure:
        self._session = session = open_session(self._remote, race.timeout)
        deadline = time.monotonic() + race.timeout - 0.1  # the server's clock started a moment before ours
        with contextlib.closing(session):
            if (cpu := server_cpu(session)) != self.cpu:
                kinds = " and ".join(f"{name} with {cores} cores" for _, name, _, cores in (self.cpu, cpu))
                raise Error(f"{self._remote} gives unlike machines ({kinds}); give each kind a key of its own.")
            result = run_race(replace(race, copies=1), functools.partial(_RemoteEntrant, session, race))
        is_late = isinstance(result, Failure) and time.monotonic() > deadline
        return Failure(Status.RUN_TIMEOUT, f"it took more than {race.timeout:.0f} s") if is_late else result

    def close(self) -> None:
        self._session.close()


class _RemoteEntrant:
    def __init__(self, session: Session, race: Race, plan: Plan) -> None:
        self._model, self._inputs = RemoteModel(session, plan, race.threads), race.inputs
        self._timer = self._model.timer(race.inputs)

    def outputs(self) -> list[np.ndarray]:
        return self._model.run(self._inputs)

    def time(self) -> float:
        return self._timer()

    def time_steps(self) -> list[float]:
        return self._model.time_steps()
