"""Runs candidates on the devices that an RPC tracker lends."""

from __future__ import annotations

import math
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

from tilewright.runtime.module import Module
from tilewright.tuning.log import Status
from tilewright.tuning.measure import Experiment, Failure, compare, sample_arguments
from tvm.contrib import ndk, tar
from tvm.error import InvalidValue, TVMError
from tvm.rpc.client import RPCSession, connect_tracker
from tvm.runtime import ndarray
from tvm.runtime.kernels import KernelModule
from tvm.target import Target

_LINKERS: dict[str, Callable[..., Any]] = {"default": tar.tar, "ndk": ndk.create_shared}


class RemoteRunner:
    """Each trial has a session of its own, which the server ends if it crashes or passes its time."""

    def __init__(self, options: Any, target: Target, build_func: Any, experiment: Experiment) -> None:
        self._options, self._experiment = options, experiment
        self._link: Any = _LINKERS.get(build_func, build_func)
        if not callable(self._link):
            raise InvalidValue(f'build_func must be "default", "ndk" or a function that links, not {build_func!r}')
        host = target if target.spec.device == "cpu" else target.host
        self._triple = host.attrs.get("mtriple") if host else None
        address = options.host or os.environ.get("TVM_TRACKER_HOST"), options.port or os.environ.get("TVM_TRACKER_PORT")
        if not all(address):
            raise InvalidValue("RPCRunner needs a tracker's host and port, or TVM_TRACKER_HOST and TVM_TRACKER_PORT")
        self._tracker = connect_tracker(str(address[0]), int(address[1] or 0))
        if all(server["key"] != f"server:{options.key}" for server in self._tracker.summary()["server_info"]):
            raise TVMError(f"the tracker has no server with the key {options.key!r}:\n{self._tracker.text_summary()}")

    def run(self, code: bytes) -> tuple[float, ...] | Failure:
        module, options = Module.from_bytes(code), self._options
        with tempfile.TemporaryDirectory() as folder:
            library = os.path.join(folder, f"candidate.{getattr(self._link, 'output_format', 'so')}")
            KernelModule({module.name: module}, self._triple).export_library(library, self._link)
            with self._tracker.request(options.key, options.priority, options.timeout or 0) as session:
                deadline = time.monotonic() + (options.timeout or math.inf)
                try:
                    return self._time(session, library, module)
                except TVMError as error:
                    # The server's clock started a moment before ours.
                    return Failure(
                        Status.RUN_TIMEOUT if time.monotonic() > deadline - 0.1 else Status.RUN_FAILED, str(error)
                    )
                finally:
                    time.sleep(options.cooldown_interval)

    def _time(self, session: RPCSession, library: str, module: Module) -> tuple[float, ...] | Failure:
        experiment, device = self._experiment, session.device(module.device)
        session.upload(library)
        loaded = session.load_module(os.path.basename(library))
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
