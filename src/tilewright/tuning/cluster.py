"""The devices of a Ray cluster. An actor reserves each, and runs its races in a worker as this machine would."""

from __future__ import annotations

import contextlib
import logging
import socket
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.cpu.host import available_cores, cpu_name
from tilewright.runtime.device import get_device, import_extra
from tilewright.target import Target, parse_spec, parse_target
from tilewright.tuning.measure import Failure
from tilewright.tuning.race import Race
from tilewright.tuning.stations import LocalStation, StationLost, Stations

_CONNECT_SECONDS = 10
_START_SECONDS = 90
_TRANSFER_SECONDS = 120


@dataclass(frozen=True)
class Hardware:
    """Times from two devices compare only if these are equal."""

    target: Target
    name: str
    cores: int = 0

    @staticmethod
    def here(target: str) -> Hardware:
        parsed = parse_target(target)
        if (kind := parsed.kind) == "cpu":
            return Hardware(parsed, cpu_name(), available_cores())
        return Hardware(parsed, get_device(kind, parsed.index).require().limits.name)

    def __str__(self) -> str:
        return f"{self.name} with {self.cores} cores" if self.cores else self.name


class _Resident:
    """The actor."""

    def open(self, target: str) -> Hardware:
        hardware = Hardware.here(target)
        self._station = LocalStation(hardware.target)
        return hardware

    def run(self, race: Race) -> np.ndarray | Failure:
        return self._station.run(race)


class _RayStation:
    def __init__(self, ray: Any, node: dict[str, Any], needs: dict[str, float], target: str) -> None:
        self._ray, self.address = ray, node["NodeManagerAddress"]
        place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        self._actor = ray.remote(_Resident).options(scheduling_strategy=place, **needs).remote()
        self._opened = self._actor.open.remote(target)

    def hardware(self, seconds: float) -> Hardware:
        return self._result(self._opened, seconds)

    def run(self, race: Race) -> np.ndarray | Failure:
        return self._result(self._actor.run.remote(race), race.timeout + _TRANSFER_SECONDS)

    def _result(self, reference: Any, seconds: float) -> Any:
        """A candidate can crash only the actor's worker, so any error here is the node's."""
        try:
            return self._ray.get(reference, timeout=seconds)
        except self._ray.exceptions.RayError as error:
            is_late = isinstance(error, self._ray.exceptions.GetTimeoutError)
            reason = "it is busy or doesn't answer" if is_late else str(getattr(error, "cause", error)).split("\n")[0]
            raise StationLost(f"tuning goes on without a device of the node {self.address}: {reason}") from None

    def close(self) -> None:
        self._ray.kill(self._actor)


@contextlib.contextmanager
def cluster_stations(address: str, target: str, threads: int | None) -> Iterator[Stations]:
    """The devices that are like this machine's, or if there are none, those of the most common kind."""
    ray, is_cpu = import_extra("ray", "ray"), parse_spec(target).device == "cpu"
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            _connect(ray, address)
            stack.callback(ray.shutdown)
        every = [_RayStation(ray, node, needs, target) for node in ray.nodes() for needs in _devices(node, is_cpu)]
        for station in every:
            stack.callback(station.close)
        found, deadline = {}, time.monotonic() + _START_SECONDS
        for station in every:
            try:
                found[station] = station.hardware(max(deadline - time.monotonic(), 1))
            except StationLost as error:
                warnings.warn(str(error), stacklevel=1)
                station.close()
        if not found:
            raise Error(f"the cluster at {address} has no free {'CPU' if is_cpu else 'GPU'} that can run '{target}'")
        wanted = choose_hardware(list(found.values()), target)
        for station in (station for station, hardware in found.items() if hardware != wanted):
            warnings.warn(f"the node {station.address} is left out: {found[station]} is unlike {wanted}", stacklevel=1)
            station.close()
        like = [station for station, hardware in found.items() if hardware == wanted]
        yield stack.enter_context(contextlib.closing(Stations(like, wanted.target, threads or wanted.cores or 1)))


def choose_hardware(found: list[Hardware], target: str) -> Hardware:
    with contextlib.suppress(Error):
        if (own := Hardware.here(target)) in found:
            return own
    return Counter(found).most_common(1)[0][0]


def _devices(node: dict[str, Any], is_cpu: bool) -> list[dict[str, float]]:
    """What to reserve for each device of a node. All its cores are one device, since they share caches and memory."""
    resources = node["Resources"] if node["Alive"] else {}
    if is_cpu:
        return [{"num_cpus": resources["CPU"]}] if resources.get("CPU") else []
    return [{"num_cpus": 0, "num_gpus": 1}] * int(resources.get("GPU", 0))


def _connect(ray: Any, address: str) -> None:
    """Ray would start a cluster of its own for some words, and would try a dead address for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address != "auto" and not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise Error(f"a cluster's address is HOST:PORT, ray://HOST:PORT or auto, not {address!r}")
    try:
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise Error(f"can't join the Ray cluster at {address}: {error}") from None
