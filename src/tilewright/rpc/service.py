"""The functions that a server offers to one session."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.files import atomic_write
from tilewright.runtime.array import Array
from tilewright.runtime.cpu import host
from tilewright.runtime.device import get_device
from tilewright.runtime.executor import Executor
from tilewright.runtime.saved import load_plan

PREFIX = "tvm.rpc.server."
CLASSIC_SERVICE = "tvm.rpc.service:ClassicService"
"""The subclass that adds the classic API's functions. Only a server's process loads it, by this name."""


class Service:
    """Files and saved models. Arguments and results are Tilewright's own arrays and devices."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()

    def find(self, name: str) -> Callable[..., Any] | None:
        functions: dict[str, Callable[..., Any]] = {
            f"{PREFIX}upload": self.upload,
            f"{PREFIX}download": lambda name: self.existing(name).read_bytes(),
            f"{PREFIX}remove": lambda name: self.existing(name).unlink(),
            f"{PREFIX}listdir": lambda name: ",".join(sorted(os.listdir(self.existing(name)))),
            "tilewright.v1.cpu": _describe_cpu,
            "tilewright.v1.load": lambda name, threads: _ServedModel(self.existing(name), threads).call,
        }
        return functions.get(name)

    def is_module(self, value: Any) -> bool:
        return False

    def path(self, name: str) -> Path:
        path = (self.folder / name).resolve() if isinstance(name, str) and "\0" not in name else None
        if path is None or not path.is_relative_to(self.folder):
            raise Error(f"{name!r} is not the name of a file within the session's folder")
        return path

    def existing(self, name: str) -> Path:
        if not (path := self.path(name)).exists():
            raise Error(f"there is no file {name!r} in this session; upload it first")
        return path

    def upload(self, name: str, content: bytes | bytearray) -> None:
        if (path := self.path(name)) == self.folder:
            raise Error(f"{name!r} is not the name of a file")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, durable=False) as file:
            file.write(content)


def _describe_cpu() -> str:
    return json.dumps([host.triple(), host.cpu_name(), sorted(host.features()), host.available_cores()])


class _ServedModel:
    """The server's half of the commands' --remote."""

    def __init__(self, path: Path, threads: int) -> None:
        self._executor = Executor(load_plan(path), host.thread_count(threads))
        self._inputs: dict[str, Any] = {}
        self._outputs: list[Any] = []

    def call(self, request: str, *arguments: Any) -> Any:
        match request:
            case "inputs":
                self._inputs = {name: x.numpy() for name, x in zip(arguments[::2], arguments[1::2], strict=True)}
                return None
            case "run":
                start = time.perf_counter()
                self._outputs = self._executor.run(self._inputs)
                return time.perf_counter() - start
            case "steps":
                return json.dumps(self._executor.time_steps(self._inputs))
            case "output":
                return Array.from_numpy(self._outputs[arguments[0]], get_device("cpu"))
        raise Error(f"a model has no request {request!r}")
