"""Modules and functions that a server holds."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.rpc.client import Function, Held, RemoteDevice
from tilewright.rpc.service import PREFIX
from tilewright.rpc.wire import Tag
from tvm._views import plain
from tvm.error import InvalidValue, TVMError
from tvm.runtime.devices import Device, either_device
from tvm.runtime.module import BenchmarkResult, Module
from tvm.runtime.ndarray import NDArray, from_native, to_native
from tvm.runtime.pauses import Pauses
from tvm.runtime.registry import PackedFunc

# Older time evaluators take fewer of these: tries at zero time, a pause, repeats to a pause, bytes to flush.
_TIMING_HINTS = ((100, 0, 1, 0), (100, 0, 1), (0, 1), ())


class RemoteFunction(PackedFunc):
    def __init__(self, held: Function) -> None:
        self.held = held

    def __call__(self, *args: Any) -> Any:
        result = self.held(*map(_outgoing, args))
        if isinstance(result, Function):
            return RemoteFunction(result)
        return RemoteModule(result) if isinstance(result, Held) and result.tag == Tag.MODULE else from_native(result)


def _outgoing(value: Any) -> Any:
    if isinstance(value, RemoteFunction | RemoteModule):
        return value.held
    if isinstance(value, NDArray | Device):
        return to_native(value)
    return value if isinstance(value, np.ndarray) else plain(value)


class RemoteModule(Module):
    type_key = "rpc"

    def __init__(self, held: Held) -> None:
        super().__init__()
        self.held = held

    def _global(self, name: str) -> RemoteFunction:
        return RemoteFunction(self.held.session.function(name))

    def _find(self, name: str, query_imports: bool) -> Callable[..., Any] | None:
        if name in self.functions:
            return self.functions[name]
        function = self._global(f"{PREFIX}ModuleGetFunction")(self, name, query_imports)
        if function and name == "set_input" and (get_input := self._find("get_input", query_imports)):
            function = _input_setter(get_input)
        if function:
            self.functions[name] = function
        return function

    def import_module(self, module: Module) -> None:
        self._global(f"{PREFIX}ImportModule")(self, module)

    def graph_executor(self, graph_json: str, devices: Any) -> Module:
        numbers = [number for device in devices for number in self._place(device)]
        return self._global("tvm.graph_executor.create")(graph_json, self, *numbers)

    def _place(self, device: Any) -> tuple[int, int]:
        native = to_native(device)
        if not (isinstance(native, RemoteDevice) and native.session is self.held.session):
            raise InvalidValue(f"a remote module needs a device of its session, such as remote.cpu(0), not {device!r}")
        return native.place

    def time_evaluator(
        self,
        func_name: str,
        dev: Device | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        *later: Any,
        ctx: Device | None = None,
        device: Device | None = None,
        **named: Any,
    ) -> Callable[..., BenchmarkResult]:
        """Timed by the server, so the network doesn't count."""
        Pauses.of(*later, **named).refuse("a remote time_evaluator")
        place = self._place(either_device(dev, ctx, device))
        common = self, func_name, *place, number, repeat, math.ceil(min_repeat_ms)
        session = self.held.session
        evaluator = session.expect(RemoteFunction, _first_accepted(self._global("runtime.RPCTimeEvaluator"), common))

        def measure(*args: Any) -> BenchmarkResult:
            reply = session.expect(bytearray, evaluator(*args))
            times = struct.unpack(f"<{repeat}d", reply) if len(reply) == 8 * repeat else ()
            if not (times and all(map(math.isfinite, times))):
                raise session.unexpected(reply)
            return BenchmarkResult(times)

        return measure


def _first_accepted(create: RemoteFunction, common: tuple[Any, ...]) -> Any:
    try:
        return create(*common, *_TIMING_HINTS[0], "")
    except TVMError:
        for hints in _TIMING_HINTS[1:]:
            with contextlib.suppress(TVMError):
                return create(*common, *hints, "")
        raise


def _input_setter(get_input: Callable[..., Any]) -> Callable[..., None]:
    """An executor's own `set_input` takes only arrays that are on the server already."""

    def set_input(key: str | int, value: Any) -> None:
        if (array := get_input(key)) is None:
            raise InvalidValue(f"the graph has no input {key!r}")
        try:
            array.copyfrom(value)
        except TVMError as error:
            raise InvalidValue(f"input {key!r} can't be set: {error}") from None

    return set_input
