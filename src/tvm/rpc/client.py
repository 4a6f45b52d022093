"""Sessions with servers and trackers. Where `secret` is None, it is that in TILEWRIGHT_RPC_SECRET, if any."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilewright.files import as_path
from tilewright.rpc import client, tracker
from tilewright.rpc.channel import Address
from tilewright.rpc.security import find_secret
from tilewright.rpc.service import PREFIX, Service
from tilewright.rpc.wire import Place
from tvm.contrib import cc, tar
from tvm.contrib.utils import tempdir
from tvm.error import InvalidValue, TVMError, refuse_options
from tvm.rpc.module import RemoteFunction
from tvm.runtime import devices
from tvm.runtime.devices import Device
from tvm.runtime.module import Module, load_module
from tvm.runtime.registry import get_global_func


def _constructor(kind: str) -> Callable[..., Device]:
    return lambda self, dev_id=0: self.device(kind, dev_id)


class RPCSession:
    """The server is free again once this and all that came from it are dropped, or after `close`."""

    def __init__(self, native: client.Session) -> None:
        self.native = native

    def get_function(self, name: str) -> Callable[..., Any]:
        return RemoteFunction(self.native.function(name))

    def device(self, dev_type: Any, dev_id: int = 0) -> Device:
        local = devices.device(dev_type, dev_id)
        return devices.classic_device(self.native.device(Place(local.device_type, local.device_id)))

    def context(self, dev_type: Any, dev_id: int = 0) -> Device:
        return self.device(dev_type, dev_id)

    cpu, cuda, gpu, cl, opencl = map(_constructor, ("cpu", "cuda", "cuda", "opencl", "opencl"))
    vulkan, metal, rocm, ext_dev, webgpu = map(_constructor, ("vulkan", "metal", "rocm", "ext_dev", "webgpu"))
    hexagon = _constructor("hexagon")

    def upload(self, data: Any, target: str | None = None) -> None:
        """A file, by default under its base name; or bytes, under the name `target`."""
        if not isinstance(data, bytes | bytearray):
            path = Path(as_path(data))
            try:
                data, target = path.read_bytes(), target or path.name
            except OSError as error:
                raise TVMError(f"can't read '{path}': {error.strerror or error}") from None
        if not target:
            raise InvalidValue("uploading bytes needs a target, the name of the file to make")
        self.get_function(f"{PREFIX}upload")(os.fspath(target), data)

    def download(self, path: str) -> bytearray:
        return bytearray(self._ask("download", path, bytes, bytearray))

    def download_linked_module(self, path: str) -> bytearray:
        """A file of the session as a shared library. One that is not yet linked is linked here."""
        content = self.download(path)
        if Path(path).suffix not in (".o", ".tar"):
            return content
        with tempdir() as folder:
            (unlinked := folder / Path(path).name).write_bytes(content)
            objects = tar.normalize_file_list_by_unpacking_tars(folder, [str(unlinked)])
            cc.create_shared(folder.relpath("linked.so"), map(str, objects))
            return bytearray((folder / "linked.so").read_bytes())

    def remove(self, path: str) -> None:
        self.get_function(f"{PREFIX}remove")(os.fspath(path))

    def listdir(self, path: str = ".") -> list[str]:
        return list(filter(None, self._ask("listdir", path, str).split(",")))

    def load_module(self, path: str) -> Module:
        return self._ask("load_module", path, Module)

    def _ask(self, name: str, path: str, *kinds: type) -> Any:
        if not isinstance(reply := self.get_function(PREFIX + name)(os.fspath(path)), kinds):
            raise self.native.unexpected(reply)
        return reply

    def system_lib(self) -> Module:
        return self.get_function("runtime.SystemLib")()

    def close(self) -> None:
        self.native.close()

    def __enter__(self) -> RPCSession:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LocalSession(RPCSession):
    """This process, behind the interface of a session."""

    def __init__(self) -> None:
        self._folder = tempdir()
        self._files = Service(Path(self._folder.temp_dir))

    def get_function(self, name: str) -> Callable[..., Any]:
        return self._files.find(name) or get_global_func(name)

    def device(self, dev_type: Any, dev_id: int = 0) -> Device:
        return devices.device(dev_type, dev_id)

    def load_module(self, path: str) -> Module:
        return load_module(path if os.path.isabs(path) else self._files.existing(os.fspath(path)))

    def close(self) -> None:
        self._folder.remove()


def connect(
    url: str,
    port: int,
    key: str = "",
    session_timeout: float = 0,
    session_constructor_args: Any = None,
    enable_logging: bool = False,
    *,
    secret: str | None = None,
) -> RPCSession:
    """Waits while the server has another client."""
    refuse_options("connect", enable_logging=enable_logging)
    if session_constructor_args:
        raise TVMError("sessions through another server (session_constructor_args) are left out; connect directly")
    return RPCSession(client.connect((url, int(port)), key, session_timeout or 0, find_secret(secret)))


class TrackerSession:
    """Each question has its own connection, so this outlives a restart of the tracker."""

    def __init__(self, addr: Address, *, secret: str | None = None) -> None:
        self._address, self._secret = (addr[0], int(addr[1])), find_secret(secret)
        tracker.TrackerClient(self._address, self._secret).close()

    def close(self) -> None:
        """There is no lasting connection."""

    def summary(self) -> dict[str, Any]:
        return tracker.summary(self._address, self._secret)

    def text_summary(self) -> str:
        return "\n".join(tracker.format_summary(self.summary())) + "\n"

    def request(
        self,
        key: str,
        priority: int = 1,
        session_timeout: float = 0,
        max_retry: int = 5,
        session_constructor_args: Any = None,
    ) -> RPCSession:
        """Waits for a free server. The larger priority is served first."""
        refuse_options("request", session_constructor_args=session_constructor_args)
        return RPCSession(tracker.request(self._address, key, self._secret, priority, session_timeout or 0, max_retry))

    def request_and_run(
        self, key: str, func: Callable[..., Any], priority: int = 1, session_timeout: float = 0, max_retry: int = 2
    ) -> Any:
        """`func(session)`, on another server if it fails."""
        for _ in range(max_retry - 1):
            with contextlib.suppress(TVMError):
                return func(self.request(key, priority, session_timeout))
        return func(self.request(key, priority, session_timeout))


def connect_tracker(url: str, port: int, *, secret: str | None = None) -> TrackerSession:
    return TrackerSession((url, port), secret=secret)
