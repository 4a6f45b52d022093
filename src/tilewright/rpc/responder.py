"""A server's end of a session. Handles are numbers in a table, never addresses, and every access is checked."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtype import UINT8
from tilewright.errors import Error
from tilewright.rpc import wire
from tilewright.rpc.channel import Broken, Channel
from tilewright.rpc.service import Service
from tilewright.rpc.wire import Code, Handle, Place, Tag, Tensor
from tilewright.runtime.array import Array
from tilewright.runtime.device import DEVICE_CODES, Device, Memory, as_bytes, get_device, transfer


def _device(place: Place) -> Device:
    return get_device(place.kind, place.number)


def _place(device: Device) -> Place:
    return Place(DEVICE_CODES[device.kind], device.index)


def _attribute(place: Place, number: int) -> Any:
    device = _device(place)
    if number == 0:
        return device.exists
    value = getattr(device.limits, wire.LIMITS[number]) if device.exists and number in wire.LIMITS else None
    return json.dumps(value) if isinstance(value, tuple) else value


class Responder:
    def __init__(self, channel: Channel, service: Service, replying: Any) -> None:
        """`replying[0]` is 1 while a reply is half sent, when no other process may write to the connection."""
        self._channel, self._service, self._replying = channel, service, replying
        self._held: dict[int, Any] = {}
        self._numbers = itertools.count(1)

    def serve(self) -> None:
        """Until the client says goodbye. Raises `Broken` if it leaves otherwise, or breaks the protocol."""
        while True:
            code, nbytes = wire.read_header(self._channel)
            if code == Code.SHUTDOWN:
                return
            try:
                reply = self._answer(code, nbytes)
            except Broken:
                raise
            except Exception as error:
                text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
                reply = wire.packet(Code.EXCEPTION, [text])
            self.send(reply)

    def send(self, reply: bytes | np.ndarray) -> None:
        if self._replying[0]:
            raise Broken("the last reply was cut short")
        self._replying[0] = 1
        if isinstance(reply, bytes):
            self._channel.send(reply)
        else:
            wire.send_with_data(self._channel, Code.READ_REPLY, b"", reply)
        self._replying[0] = 0

    def _answer(self, code: int, nbytes: int) -> bytes | np.ndarray:
        if code == Code.WRITE:
            self._write(nbytes)
            return wire.packet(Code.RETURN, [None])
        if code not in (Code.INITIALISE, Code.CALL, Code.READ) and not Code.GET_FUNCTION <= code <= Code.GET_STREAM:
            raise Broken(f"a packet has the unknown code {code}")
        body = wire.read_body(self._channel, nbytes)
        if code == Code.CALL:
            function, arguments = self._get(body.count()), list(map(self._incoming, body.values()))
            return wire.packet(Code.RETURN, self._outgoing(function(*arguments)))
        if code == Code.READ:
            return self._read(self._span(body.tensor(), body.count()))
        if code == Code.INITIALISE:
            if (version := body.text()) != wire.VERSION:
                raise Broken(f"the client speaks version {version} of the protocol, and the server {wire.VERSION}")
            if body.values():
                raise Broken("this server doesn't forward sessions to others")
            return wire.packet(Code.RETURN, [None])
        return wire.packet(Code.RETURN, [self._system_call(code, body.values())])

    def _system_call(self, code: int, values: list[Any]) -> Any:
        match code, *values:
            case Code.GET_FUNCTION, str(name):
                function: Callable[..., Any] | None = self._service.find(name)
                return Handle(0) if function is None else self._hold(function)
            case (Code.FREE_HANDLE, Handle(number), _) | (Code.FREE_DATA, _, Handle(number)):
                self._held.pop(number, None)
            case Code.GET_ATTRIBUTE, Place() as place, int(number):
                return _attribute(place, number)
            case Code.ALLOCATE, Place() as place, int(nbytes), _, _:
                return self._hold(Array.empty((nbytes,), UINT8, _device(place)).memory)
            case Code.ALLOCATE_TENSOR, Tensor() as tensor, None | "" | "global":
                return self._hold(Array.empty(tensor.shape, tensor.dtype, _device(tensor.place)).memory)
            case Code.SYNCHRONIZE, Place() as place, _:
                _device(place).synchronize()
            case Code.COPY, Tensor() as source, Tensor() as destination, _:
                memory = self._incoming(source).memory
                transfer(self._span(destination, memory.nbytes), memory)
            case Code.CREATE_STREAM | Code.GET_STREAM, _:
                return Handle(0)  # a device has one queue
            case Code.SET_DEVICE | Code.SET_STREAM | Code.FREE_STREAM, *_:
                pass
            case _:
                raise Error(f"the request {Code(code).name} doesn't take the arguments {values!r:.200}")
        return None

    def _hold(self, value: Any) -> Handle:
        self._held[number := next(self._numbers)] = value
        return Handle(number)

    def _get(self, number: int) -> Any:
        if number not in self._held:
            raise Error(f"this session holds nothing under the handle {number}")
        return self._held[number]

    def _span(self, tensor: Tensor, nbytes: int) -> Memory:
        memory = self._get(tensor.data)
        if not isinstance(memory, Memory) or tensor.offset + nbytes > memory.nbytes:
            raise Error(f"{nbytes:,} bytes at offset {tensor.offset:,} are no part of an array of this session")
        return memory.view(tensor.offset, nbytes)

    def _incoming(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return Array(self._span(value, math.prod(value.shape) * value.dtype.bytes), value.shape, value.dtype)
        if isinstance(value, Handle):
            return self._get(value.number) if value.number else None
        return _device(value) if isinstance(value, Place) else value

    def _outgoing(self, value: Any) -> list[Any]:
        if isinstance(value, Array):
            handle = self._hold(value.memory)
            return [Tag.ARRAY, Tensor(handle.number, _place(value.device), value.dtype, value.shape), handle]
        if self._service.is_module(value) or callable(value):
            return [Tag.MODULE if self._service.is_module(value) else Tag.FUNCTION, self._hold(value)]
        value = _place(value) if isinstance(value, Device) else value
        return [Tag.BYTES if isinstance(value, bytes | bytearray) else wire.pack_value(value)[0], value]

    def _read(self, memory: Memory) -> np.ndarray:
        return as_bytes(memory) if memory.device.kind == "cpu" else Array(memory, (memory.nbytes,), UINT8).numpy()

    def _write(self, nbytes: int) -> None:
        """The bytes go straight to their array. If they have none, there is no way to the next packet."""
        head = self._channel.read(wire.TENSOR_HEAD.size) if nbytes >= wire.TENSOR_HEAD.size else bytearray()
        rank = wire.Reader(head).numbers(wire.TENSOR_HEAD.format)[3]
        head += self._channel.read(8 * min(max(rank, 0), wire.MAX_RANK) + 16)
        try:
            body = wire.Reader(head)
            memory = self._span(body.tensor(), body.count())
            data = as_bytes(memory) if memory.device.kind == "cpu" else np.empty(memory.nbytes, np.uint8)
        except (Error, MemoryError) as error:
            raise Broken(f"a write was refused: {error}") from None
        if len(head) + memory.nbytes != nbytes:
            raise Broken("a packet is malformed: its size is not that of its array")
        self._channel.read_into(data)
        if memory.device.kind != "cpu" and memory.nbytes:
            memory.device.write(memory, data)
