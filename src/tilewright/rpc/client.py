"""A client's end of a session. It lasts until it is closed, or nothing that came from it is in use."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tilewright.dtype import UINT8
from tilewright.errors import Error
from tilewright.parsing import parse_json
from tilewright.rpc import wire
from tilewright.rpc.channel import Address, Broken, Channel, show
from tilewright.rpc.security import open_channel, require_answer
from tilewright.rpc.wire import Code, Handle, Place, Tag, Tensor
from tilewright.runtime.array import Array
from tilewright.runtime.device import Device, Limits, Memory, Program
from tilewright.runtime.memory import ALIGNMENT
from tilewright.runtime.plan import Kernel

# A server may be a slow board, or busy starting the session's process.
_STALL_SECONDS = 60.0
_session_numbers = itertools.count()
_Reply = TypeVar("_Reply")


def connect(address: Address, key: str, time_limit: float, secret: str, patient: bool = True) -> Session:
    """A `time_limit` of 0 is none. A `patient` client waits for its turn at a busy server."""
    channel = open_channel(address, secret, _STALL_SECONDS, patient)
    try:
        channel.send_integer(wire.SERVER_MAGIC)
        # A server with a secret may hang up before it has all of this, but its answer still says why.
        with contextlib.suppress(Broken):
            channel.send_text(f"client:{key}" + (f" -timeout={time_limit:g}" if time_limit else ""))
        started = time.monotonic()
        try:
            answer = channel.read_integer(patient)
        except Broken as error:
            raise Broken(f"{show(address)} didn't answer as an RPC server (is it a tracker?): {error}") from None
        if answer in (wire.KEY_IN_USE, wire.KEY_MISMATCH):
            raise Broken(f"the server at {show(address)} doesn't take the key {key!r}; if it has a tracker, ask that")
        require_answer(answer, wire.SERVER_MAGIC, address, "an RPC server")
        channel.read_text()
        session = Session(channel, address, started + time_limit if time_limit else math.inf)
        session.exchange(wire.packet(Code.INITIALISE, [], wire.pack_string(wire.VERSION.encode())))
    except BaseException:
        channel.close()
        raise
    return session


def _hang_up(channel: Channel, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            channel.socket.settimeout(0)
            channel.socket.send(wire.HEADER.pack(4, Code.SHUTDOWN))
    channel.close()


class Session:
    """Threads may share one: their requests take turns."""

    def __init__(self, channel: Channel, address: Address, expiry: float) -> None:
        self.address, self.number = address, next(_session_numbers)
        self._channel, self._expiry, self._lock = channel, expiry, threading.Lock()
        self._ended: str | None = None
        # The collector may run in the midst of a request, so what it frees is sent before the next.
        self.releases: collections.deque[bytes] = collections.deque()
        self._devices: weakref.WeakValueDictionary[Place, RemoteDevice] = weakref.WeakValueDictionary()
        self._finalizer = weakref.finalize(self, _hang_up, channel, os.getpid())

    def close(self, reason: str = "it was closed") -> None:
        self._ended = self._ended or f"the session with {show(self.address)} has ended: {reason}"
        self._finalizer()

    def device(self, place: Place) -> RemoteDevice:
        return self._devices.setdefault(place, RemoteDevice(self, place))

    def find_function(self, name: str) -> Function | None:
        handle = self.expect(Handle, self.request(Code.GET_FUNCTION, name) or Handle(0))
        return Function(self, handle.number, Tag.FUNCTION) if handle.number else None

    def function(self, name: str) -> Function:
        if (found := self.find_function(name)) is None:
            raise Error(f"the server at {show(self.address)} has no function {name!r}")
        return found

    def expect(self, kind: type[_Reply], reply: Any) -> _Reply:
        if not isinstance(reply, kind):
            raise self.unexpected(reply)
        return reply

    def expect_json(self, reply: Any) -> Any:
        try:
            return parse_json(self.expect(str, reply))
        except ValueError:
            raise self.unexpected(reply) from None

    def unexpected(self, reply: Any) -> Error:
        return Error(f"the server at {show(self.address)} gave an answer that doesn't fit the request: {reply!r:.200}")

    def request(self, code: Code, *values: Any) -> Any:
        return next(iter(self.exchange(wire.packet(code, values))), None)

    def exchange(self, request: bytes | Callable[[Channel], None], into: np.ndarray | None = None) -> list[Any]:
        """Sends a packet, or has a function do that. Gives the reply's values, or reads its bytes `into` an array."""
        with self._lock:
            if self._ended:
                raise Error(self._ended)
            try:
                is_error, values = False, list[Any]()
                while self.releases and not is_error:
                    is_error, values = self._round_trip(self.releases.popleft(), None)
                if not is_error:
                    is_error, values = self._round_trip(request, into)
            except Error as error:
                if time.monotonic() >= self._expiry:
                    self.close(f"{wire.TIMEOUT_PREFIX} its time limit ran out")
                self.close(f"{error}. A kernel may have crashed or run out of time, or the server stopped; see its log")
                raise Error(self._ended) from None
            except BaseException:
                self.close("a request was interrupted")
                raise
        if is_error:
            raise Error(f"the server at {show(self.address)} reports: {' '.join(map(str, values))}")
        return values

    def _round_trip(self, request: bytes | Callable[[Channel], None], into: Any) -> tuple[bool, list[Any]]:
        try:
            self._channel.send(request) if isinstance(request, bytes) else request(self._channel)
        except Broken:
            if not self._channel.has_hung_up():  # else its last words may be waiting
                raise
        code, nbytes = wire.read_header(self._channel)
        if into is not None and (code, nbytes) == (Code.READ_REPLY, into.nbytes):
            self._channel.read_into(into)
            return False, []
        if code != Code.EXCEPTION and (code != Code.RETURN or into is not None):
            raise Broken(f"the server sent an unexpected packet with the code {code}")
        return code == Code.EXCEPTION, wire.read_body(self._channel, nbytes).values()

    def call(self, function: int, arguments: Sequence[Any]) -> Any:
        values = list(map(self._outgoing, arguments))
        match self.exchange(wire.packet(Code.CALL, values, wire.COUNT.pack(function))):
            case [Tag.FUNCTION, Handle(number)]:
                return Function(self, number, Tag.FUNCTION)
            case [Tag.MODULE | Tag.OBJECT as tag, Handle(number)]:
                return Held(self, number, tag)
            case [Tag.ARRAY, Tensor() as tensor, Handle(number)]:
                block = _Block(self, tensor.data, wire.packet(Code.FREE_HANDLE, [Handle(number), Tag.ARRAY]))
                nbytes = math.prod(tensor.shape) * tensor.dtype.bytes
                return Array(
                    Memory(self.device(tensor.place), block, tensor.offset, nbytes), tensor.shape, tensor.dtype
                )
            case [_, Place() as place]:
                return self.device(place)
            case [_, value]:
                return value
        return None

    def _outgoing(self, value: Any) -> Any:
        if isinstance(value, Array | np.ndarray | Device | Held):
            holder = getattr(value, "device", None) if isinstance(value, Array | np.ndarray) else value
            if getattr(holder, "session", None) is not self:
                what = "a NumPy array" if isinstance(value, np.ndarray) else repr(value)
                raise Error(f"{what} is not on {show(self.address)}: a remote function takes only what its session has")
        if isinstance(value, Array):
            memory = value.memory
            return Tensor(memory.handle.data, memory.device.place, value.dtype, value.shape, memory.address)  # type: ignore[attr-defined]
        if isinstance(value, Held):
            return Handle(value.number, value.tag)
        return value.place if isinstance(value, RemoteDevice) else value


class Held:
    """A module or another object that the server keeps for as long as this lives."""

    def __init__(self, session: Session, number: int, tag: int) -> None:
        self.session, self.number, self.tag = session, number, tag
        weakref.finalize(self, session.releases.append, wire.packet(Code.FREE_HANDLE, [Handle(number), tag]))

    def __repr__(self) -> str:
        return f"<{Tag(self.tag).name.lower()} on {show(self.session.address)}>"


class Function(Held):
    def __call__(self, *arguments: Any) -> Any:
        return self.session.call(self.number, arguments)


class _Block:
    def __init__(self, session: Session, data: int, release: bytes) -> None:
        self.data = data
        weakref.finalize(self, session.releases.append, release)


class RemoteDevice(Device):
    """Its memory is the server's, so an `Array` on it works like any other."""

    def __init__(self, session: Session, place: Place) -> None:
        super().__init__(f"remote[{session.number}]:{place.kind}", place.number)
        self.session, self.place = session, place

    @functools.cached_property
    def exists(self) -> bool:  # type: ignore[override]
        return bool(self.session.request(Code.GET_ATTRIBUTE, self.place, 0))

    @functools.cached_property
    def limits(self) -> Limits:  # type: ignore[override]
        found = {name: self._attribute(number) for number, name in wire.LIMITS.items()}
        found["max_block"] = tuple(self.session.expect(list, self.session.expect_json(found["max_block"] or "[]")))
        return Limits(**found)

    def _attribute(self, number: int) -> Any:
        return self.session.request(Code.GET_ATTRIBUTE, self.place, number)

    def allocate(self, nbytes: int) -> Memory:
        handle = self.session.request(Code.ALLOCATE, self.place, max(nbytes, 1), ALIGNMENT, wire.TypeValue(UINT8))
        release = wire.packet(Code.FREE_DATA, [self.place, self.session.expect(Handle, handle)])
        return Memory(self, _Block(self.session, handle.number, release), 0, nbytes)

    def _span(self, memory: Memory, nbytes: int) -> Tensor:
        return Tensor(memory.handle.data, self.place, UINT8, (nbytes,), memory.address)

    def _transfer_head(self, memory: Memory, nbytes: int) -> bytes:
        return wire.pack_tensor(self._span(memory, nbytes)) + wire.COUNT.pack(nbytes)

    def write(self, destination: Memory, source: np.ndarray) -> None:
        head, data = self._transfer_head(destination, source.nbytes), source.reshape(-1).view(np.uint8)
        self.session.exchange(lambda channel: wire.send_with_data(channel, Code.WRITE, head, data))

    def read(self, destination: np.ndarray, source: Memory) -> None:
        head = self._transfer_head(source, destination.nbytes)
        self.session.exchange(wire.HEADER.pack(4 + len(head), Code.READ) + head, destination.reshape(-1).view(np.uint8))

    def copy(self, destination: Memory, source: Memory) -> None:
        spans = self._span(source, source.nbytes), self._span(destination, source.nbytes)
        self.session.request(Code.COPY, *spans, Handle(0))

    def synchronize(self) -> None:
        self.session.request(Code.SYNCHRONIZE, self.place, Handle(0))

    def load(self, kernels: Sequence[Kernel]) -> Program:
        raise Error(f"{self} can't run a module of this process: export it, upload it, and load it in the session")
