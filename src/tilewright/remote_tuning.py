"""The tuner's way to the devices of RPC servers."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tilewright.errors import Error
from tilewright.remote import RemoteModel, open_session, server_cpu
from tilewright.rpc.client import Session
from tilewright.runtime.plan import Plan
from tilewright.target import parse_target
from tilewright.target.cpu import reported_cpu
from tilewright.tuning.log import Status
from tilewright.tuning.measure import Failure
from tilewright.tuning.race import Race, run_race
from tilewright.tuning.stations import Stations


@contextlib.contextmanager
def remote_stations(remote: str, target: str | None, threads: int | None) -> Iterator[Stations]:
    """The server's CPU and its cores are the defaults."""
    station = _RemoteStation(remote)
    triple, name, features, cores = station.cpu
    target = str(reported_cpu(triple, name, features)) if target in (None, "cpu") else target
    with contextlib.closing(Stations([station], parse_target(target), threads or cores)) as stations:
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
