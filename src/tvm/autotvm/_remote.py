"""Runs candidates on the devices that an RPC tracker lends."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.rpc.wire import TIMEOUT_PREFIX
from tilewright.runtime.module import Module
from tilewright.tuning.log import Status
from tilewright.tuning.measure import Experiment, Failure, compare, sample_arguments
from tvm.contrib import ndk, tar
from tvm.error import InvalidValue, TVMError
from tvm.rpc.client import RPCSession, TrackerSession, connect_tracker
from tvm.runtime import ndarray
from tvm.runtime.kernels import KernelModule
from tvm.target import Target

_REQUEST = ("host", "port", "priority", "timeout")
_LINKERS: dict[str, Callable[..., Any]] = {"default": tar.tar, "ndk": ndk.create_shared}


def _linker(build_func: Any) -> Callable[..., Any]:
    link = _LINKERS.get(build_func, build_func)
    if not callable(link):
        raise InvalidValue(f'build_func must be "default", "ndk" or a function that links, not {build_func!r}')
    return link


def export(module: Module, target: Target, build_func: Any, stem: str) -> str:
    """The path of a library that holds the module."""
    link, host = _linker(build_func), target if target.spec.device == "cpu" else target.host
    path = f"{stem}.{getattr(link, 'output_format', 'so')}"
    KernelModule({module.name: module}, host.attrs.get("mtriple") if host else None).export_library(path, link)
    return path


def tracker_address(host: str | None, port: int | None) -> tuple[str, int]:
    address = host or os.environ.get("TVM_TRACKER_HOST"), port or os.environ.get("TVM_TRACKER_PORT")
    if not all(address):
        raise InvalidValue("RPCRunner needs a tracker's host and port, or TVM_TRACKER_HOST and TVM_TRACKER_PORT")
    return str(address[0]), int(address[1] or 0)


def _tracker(host: str | None, port: int | None) -> TrackerSession:
    return connect_tracker(*tracker_address(host, port))


def _has_server(tracker: TrackerSession, key: str) -> bool:
    return any(server["key"] == f"server:{key}" for server in tracker.summary()["server_info"])


def request_remote(
    device_key: str, host: str | None = None, port: int | None = None, priority: int = 1, timeout: float | None = 60
) -> RPCSession:
    return _tracker(host, port).request(device_key, priority, timeout or 0)


def check_remote(
    target: Target | str,
    device_key: str,
    host: str | None = None,
    port: int | None = None,
    priority: int = 100,
    timeout: float = 10,
) -> bool:
    """Whether a server with that key has the target's device, and is free within `timeout` seconds."""
    tracker, deadline = _tracker(host, port), time.monotonic() + timeout
    while not tracker.summary()["queue_info"].get(device_key, {}).get("free"):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    with tracker.request(device_key, priority, timeout) as session:
        return session.device(str(target)).exist


@dataclass
class DefaultModuleLoader:
    """`pre_load_function(session, build_result)` is called before the library is uploaded."""

    pre_load_function: Callable[[RPCSession, Any], object] | None = None

    @contextlib.contextmanager
    def __call__(self, remote_kwargs: Mapping[str, Any], build_result: Any) -> Iterator[tuple[RPCSession, Any]]:
        with request_remote(**remote_kwargs) as session:
            if self.pre_load_function:
                self.pre_load_function(session, build_result)
            session.upload(build_result.filename)
            yield session, session.load_module(os.path.basename(build_result.filename))


default_module_loader = DefaultModuleLoader


class RemoteRunner:
    """Each trial has a session of its own, which the server ends if it crashes or passes its time."""

    def __init__(self, options: Any, target: Target, build_func: Any, experiment: Experiment) -> None:
        self._options, self._target, self._experiment, self._link = options, target, experiment, _linker(build_func)
        self._tracker = _tracker(options.host, options.port)
        if not _has_server(self._tracker, options.key):
            raise TVMError(f"the tracker has no server with the key {options.key!r}:\n{self._tracker.text_summary()}")

    def run(self, code: bytes) -> tuple[float, ...] | Failure:
        from tvm.autotvm.measure import BuildResult

        module, options = Module.from_bytes(code), self._options
        request = {"device_key": options.key, **{key: getattr(options, key) for key in _REQUEST}}
        with tempfile.TemporaryDirectory() as folder:
            library = export(module, self._target, self._link, os.path.join(folder, "candidate"))
            built = BuildResult(library, tuple((port.shape, port.dtype) for port in module.plan.inputs), None, 0)
            deadline = math.inf
            try:
                with (options.module_loader or DefaultModuleLoader())(request, built) as (session, loaded):
                    deadline = time.monotonic() + (options.timeout or math.inf)
                    return self._time(session, loaded, module)
            except TVMError as error:
                if deadline == math.inf and not _has_server(self._tracker, options.key):
                    raise
                # The server's clock started before ours, which waits for the library to load.
                is_late = time.monotonic() > deadline - 0.1 or TIMEOUT_PREFIX in str(error)
                return Failure(Status.RUN_TIMEOUT if is_late else Status.RUN_FAILED, str(error))
            finally:
                time.sleep(options.cooldown_interval)

    def _time(self, session: RPCSession, loaded: Any, module: Module) -> tuple[float, ...] | Failure:
        experiment, device = self._experiment, session.device(module.device)
        values = sample_arguments(module) if experiment.arguments is None else experiment.arguments
        arrays = [ndarray.array(value, device) for value in values]
        if experiment.expected is not None:
            loaded[module.name](*arrays)
            if failure := compare(module, [array.native.numpy() for array in arrays], experiment.expected):
                return failure
        batches = experiment.number, experiment.repeat, experiment.min_repeat_ms
        return loaded.time_evaluator(module.name, device, *batches)(*arrays).results

    def close(self) -> None:
        self._tracker.close()
