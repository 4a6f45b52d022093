"""A compiled model that runs on one of Tilewright's own servers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.files import scratch_folder
from tilewright.model import Model
from tilewright.rpc.channel import parse_address, show
from tilewright.rpc.client import Session, connect
from tilewright.rpc.security import find_secret
from tilewright.rpc.service import PREFIX
from tilewright.rpc.tracker import request
from tilewright.rpc.wire import Place
from tilewright.runtime.array import Array
from tilewright.runtime.device import DEVICE_CODES
from tilewright.runtime.inputs import as_host_array, in_order
from tilewright.runtime.plan import Plan


def open_session(remote: str, time_limit: float = 0) -> Session:
    """For HOST:PORT or HOST:PORT/KEY with a server, and for KEY@HOST:PORT with one that a tracker hands out."""
    key, at, address = remote.rpartition("@")
    if at:
        return request(parse_address(address), key, find_secret(None), time_limit=time_limit)
    address, _, key = address.partition("/")
    return connect(parse_address(address), key, time_limit, find_secret(None))


def server_cpu(session: Session) -> tuple[str, str, list[str], int]:
    """The triple, the name, the features and the cores of the server's processor."""
    if (function := session.find_function("tilewright.v1.cpu")) is None:
        raise Error(f"the server at {show(session.address)} is not Tilewright's, so only tvm.rpc can run models on it")
    match session.expect_json(reply := function()):
        case [str(triple), str(name), list(features), int(cores)]:
            return triple, name, list(map(str, features)), cores
    raise session.unexpected(reply)


class RemoteModel(Model):
    def __init__(self, session: Session, plan: Plan, threads: int) -> None:
        if plan.states:
            raise Error("a model with state can't run on a server; compile it with its state as inputs and outputs")
        super().__init__(plan, threads)
        with scratch_folder() as folder:
            self.save(path := Path(folder, "model.tw"))
            session.function(f"{PREFIX}upload")(path.name, path.read_bytes())
        self._served = session.function("tilewright.v1.load")(path.name, threads)
        self._session, self._cpu = session, session.device(Place(DEVICE_CODES["cpu"], 0))

    def timer(self, inputs: Mapping[str, Any]) -> Callable[[], float]:
        """Sends inputs. The function runs on them, and gives the seconds by the server's clock."""
        pairs: list[Any] = []
        for port, value in zip(self._plan.inputs, in_order(self._plan.inputs, inputs), strict=True):
            pairs += [port.name, Array.from_numpy(as_host_array(port, value), self._cpu)]
        self._served("inputs", *pairs)
        return lambda: self._served("run")

    def time_steps(self) -> list[float]:
        """The seconds of each step in one run on the inputs that were last sent."""
        return self._session.expect_json(self._served("steps"))

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        self.timer(inputs)()
        return [self._served("output", index).numpy() for index in range(len(self._plan.outputs))]
