"""Runs a Plan, on whichever devices its storages and kernels name."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.binding import Binding, LoadedPlan
from tilewright.runtime.cpu.program import Scratch
from tilewright.runtime.device import Device, Memory, get_device, host_memory, transfer
from tilewright.runtime.exchange import give_back
from tilewright.runtime.inputs import as_input, bind_symbols, describe, in_order
from tilewright.runtime.keys import Keys, keys_of_run
from tilewright.runtime.memory import ALIGNMENT, align
from tilewright.runtime.plan import THREADS, Plan, Port
from tilewright.runtime.sizes import evaluate_size

_SHAPES_REMEMBERED = 64
_MOST_SPARE_BYTES = 64 << 20
_GPU_ALIGNMENT = 256
_WIDEST_GPU_ACCESS = 16
_NO_KEYS: Keys = iter(())
_OUR_OWN = ("temporary", "keys")


class Executor:
    """Any number of threads may call one executor: each borrows a workspace for the length of its call.

    An input is a host array, an `Array` or any DLPack tensor. It is copied only if it is not where the Plan wants it.
    """

    def __init__(self, plan: Plan, threads: int, devices: Iterable[Device] = ()) -> None:
        self.plan, self.threads = plan, threads
        self._loaded = LoadedPlan(plan, devices)
        self._constants = place_constants(self._loaded)
        self._idle: list[_Workspace] = []
        self._runs, self.draws = itertools.count(), plan.keys is not None

    def run(self, inputs: Mapping[str, Any], on_device: bool | None = None, entropy: int | None = None) -> list[Any]:
        """New NumPy arrays; or with `on_device`, `Array`s that stay where they were computed.

        By default they stay there if any input came from a GPU. If the Plan `draws` random numbers, those that have no
        seed follow from `entropy`, or by default from the system's.
        """
        arrays = self._arrays(inputs)
        if on_device is None:
            on_device = any(map(_is_on_gpu, arrays))
        try:
            keys = keys_of_run(next(self._runs), entropy) if self.draws else _NO_KEYS
            return self.call(arrays, (), on_device, keys)
        finally:
            for array in arrays if on_device else ():
                give_back(array)

    def call(
        self, arrays: Sequence[np.ndarray | Array], numbers: Sequence[int], on_device: bool, keys: Keys
    ) -> list[Any]:
        """Like `run`, for arrays that are known to be fit, and then the inputs that are numbers."""
        workspace = self._borrow()
        try:
            return workspace.instance(arrays, numbers).run(arrays, on_device, keys)
        finally:
            self._idle.append(workspace)

    def time_steps(self, inputs: Mapping[str, Any]) -> list[float]:
        """The seconds that each step takes in one run."""
        return self.time_call(self._arrays(inputs), ())

    def time_call(self, arrays: Sequence[np.ndarray | Array], numbers: Sequence[int]) -> list[float]:
        workspace = self._borrow()
        try:
            return workspace.instance(arrays, numbers).time_steps(arrays)
        finally:
            self._idle.append(workspace)

    def run_in_place(self, arguments: Sequence[Array | int], key: Hashable) -> None:
        """Runs a Plan that writes to its inputs: arrays that lie where it wants them, and the words of its numbers.

        Calls with equal keys must have the same shapes and numbers.
        """
        workspace = self._borrow()
        try:
            binding = workspace.bindings.get(key) or workspace.bind_in_place(arguments, key)
            binding.run([argument.memory for argument in arguments if isinstance(argument, Array)])
        finally:
            self._idle.append(workspace)

    def _arrays(self, inputs: Mapping[str, Any]) -> list[np.ndarray | Array]:
        return list(map(_as_input, self.plan.inputs, in_order(self.plan.inputs, inputs)))

    def _borrow(self) -> _Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return _Workspace(self._loaded, self._constants, self.threads)


class Arena:
    """One growing block of a device's memory, which is cut into parts anew for each set of sizes."""

    def __init__(self, device: Device) -> None:
        self._device, self._block = device, device.allocate(0)
        self._alignment = ALIGNMENT if device.kind == "cpu" else _GPU_ALIGNMENT

    def holds(self, sizes: Mapping[int, int]) -> bool:
        return self._total(sizes) <= self._block.nbytes

    def _total(self, sizes: Mapping[int, int]) -> int:
        return sum(align(size, self._alignment) for size in sizes.values())

    def cut(self, sizes: Mapping[int, int]) -> dict[int, Memory]:
        total, most = self._total(sizes), self._device.limits.max_allocation
        if total > most:
            return {number: self._device.allocate(size) for number, size in sizes.items()}
        if total > self._block.nbytes:
            # Sizes that creep up, as a decoder's do, would otherwise need a new block each time.
            roomy = min(max(total, self._block.nbytes * 3 // 2), total + _MOST_SPARE_BYTES, most)
            self._block = self._device.allocate(0)  # so that the old block is free first
            self._block = self._device.allocate(roomy)
        parts, offset = {}, 0
        for number, size in sizes.items():
            parts[number] = self._block.view(offset, size)
            offset += align(size, self._alignment)
        return parts


def allocate_images(loaded: LoadedPlan, role: str) -> dict[int, Memory]:
    """The memory of each storage of that kind which is an image. Its size never depends on symbols."""
    return {
        number: loaded.devices[storage.device].allocate_image(storage.image)
        for number, storage in enumerate(loaded.plan.storages)
        if storage.image and storage.kind == role
    }


def place_constants(loaded: LoadedPlan) -> dict[int, Memory]:
    """The memory of each constant storage. The CPU reads the Plan's own."""
    plan, everything = loaded.plan, host_memory(loaded.plan.constants)
    placed = allocate_images(loaded, "constant")
    for kind, device in loaded.devices.items():
        sources = {
            number: everything.view(storage.offset, evaluate_size(storage.nbytes, {}))
            for number, storage in enumerate(plan.storages)
            if storage.kind == "constant" and storage.device == kind
        }
        if kind == "cpu":
            placed |= sources
            continue
        placed |= Arena(device).cut({number: x.nbytes for number, x in sources.items() if number not in placed})
        for number, source in sources.items():
            transfer(placed[number], source)
    return placed


class _Workspace:
    """One caller's arenas and scratch memory, and the Plan bound to them for recent input shapes."""

    def __init__(self, loaded: LoadedPlan, constants: Mapping[int, Memory], threads: int) -> None:
        self._loaded, self._fixed = loaded, {**constants, **allocate_images(loaded, "temporary")}
        self._arenas = {kind: Arena(device) for kind, device in loaded.devices.items()}
        self._scratch = Scratch(threads)
        self._instances: dict[Hashable, _Instance] = {}
        self._latest: Binding | None = None
        self.bindings: dict[Hashable, Binding] = {}
        # A CPU works on the caller's arrays, but a GPU needs a place for those that come from the host.
        self._in_arenas = {
            kind: {
                number: storage.nbytes
                for number, storage in enumerate(loaded.plan.storages)
                if storage.device == kind
                and storage.kind in (_OUR_OWN if kind == "cpu" else (*_OUR_OWN, "input", "output"))
                and number not in self._fixed
            }
            for kind in self._arenas
        }

    def instance(self, arrays: Sequence[np.ndarray | Array], numbers: Sequence[int] = ()) -> _Instance:
        resident = self._resident(arrays) if Array in map(type, arrays) else {}
        key = (*[array.shape for array in arrays], *numbers, *resident)
        instance = self._instances.pop(key, None) or self._bind(arrays, numbers, resident)
        self._instances[key] = instance
        if len(self._instances) > _SHAPES_REMEMBERED:
            del self._instances[next(iter(self._instances))]
        return instance

    def _resident(self, arrays: Sequence[np.ndarray | Array]) -> dict[int, Memory]:
        """By storage, the inputs that a GPU can read where they are, and so needs no room for."""
        plan, devices = self._loaded.plan, self._loaded.devices
        return {
            port.storage: array.memory
            for port, array in zip(plan.inputs, arrays, strict=False)
            if isinstance(array, Array)
            and array.device.kind != "cpu"
            and _is_readable(array.memory, devices[plan.storages[port.storage].device])
        }

    def _bind(
        self, arrays: Sequence[np.ndarray | Array], numbers: Sequence[int], resident: Mapping[int, Memory]
    ) -> _Instance:
        symbols = self._symbols([*arrays, *numbers])
        plan, memories = self._loaded.plan, self._memories(symbols, resident)
        binding = self._latest and self._latest.resized(symbols, memories)
        if binding is None:
            ports = [port.storage for port in (*plan.inputs, *plan.outputs) if not port.symbol]
            binding = Binding(self._loaded, symbols, memories, ports, self._scratch)
        self._latest = binding
        for number, memory in resident.items():  # so that the caller's tensors are not kept
            memories[number] = Memory(memory.device, None, 0, 0)
        return _Instance(plan, binding, symbols, memories)

    def _symbols(self, arguments: Sequence[Any]) -> dict[str, int]:
        plan = self._loaded.plan
        numbers = {port.symbol: word for port, word in zip(plan.inputs, arguments, strict=True) if port.symbol}
        shapes = [getattr(argument, "shape", ()) for argument in arguments]
        return {**bind_symbols(plan.inputs, plan.checks, shapes, numbers), THREADS: self._scratch.threads}

    def bind_in_place(self, arguments: Sequence[Array | int], key: Hashable) -> Binding:
        pairs = zip(self._loaded.plan.inputs, arguments, strict=True)
        given = {port.storage: array.memory for port, array in pairs if isinstance(array, Array)}
        symbols = self._symbols(arguments)
        binding = Binding(self._loaded, symbols, self._memories(symbols, given), list(given), self._scratch)
        self.bindings[key] = binding
        if len(self.bindings) > _SHAPES_REMEMBERED:
            del self.bindings[next(iter(self.bindings))]
        return binding

    def _memories(self, symbols: Mapping[str, int], given: Mapping[int, Memory]) -> list[Memory]:
        memories = [Memory(get_device("cpu"), None, 0, 0)] * len(self._loaded.plan.storages)
        for kind, arena in self._arenas.items():
            sizes = {
                n: max(0, evaluate_size(size, symbols)) for n, size in self._in_arenas[kind].items() if n not in given
            }
            if not arena.holds(sizes):
                self._instances.clear()
                self.bindings.clear()
                self._latest = None
            for number, memory in arena.cut(sizes).items():
                memories[number] = memory
        for number, memory in (*self._fixed.items(), *given.items()):
            memories[number] = memory
        return memories


class _Instance:
    """A Plan with its symbols known. Only where the inputs and outputs lie changes from run to run."""

    def __init__(self, plan: Plan, binding: Binding, symbols: Mapping[str, int], memories: Sequence[Memory]) -> None:
        inputs, keys = [port for port in plan.inputs if not port.symbol], plan.keys
        self._binding, self._memories = binding, memories
        self._keys = None if keys is None else memories[keys]

        def staging(port: Port) -> Memory | None:
            return None if plan.storages[port.storage].device == "cpu" else memories[port.storage]

        self._inputs = list(map(staging, inputs))
        declared = {port.shape for port in plan.outputs}
        shapes = {shape: tuple([max(0, evaluate_size(size, symbols)) for size in shape]) for shape in declared}
        self._outputs = [(port, shapes[port.shape], staging(port)) for port in plan.outputs]

    def run(self, inputs: Sequence[np.ndarray | Array], on_device: bool, keys: Keys) -> list[Any]:
        if self._keys is not None:
            transfer(self._keys, host_memory(next(keys)))
        ports = list(map(_delivered, inputs, self._inputs))
        outputs: list[Any] = []
        for port, shape, staging in self._outputs:
            if on_device:
                device, dtype = staging.device if staging else get_device("cpu"), as_dtype(port.dtype)
                ports.append(device.allocate(math.prod(shape) * dtype.bytes))
                outputs.append(Array(ports[-1], shape, dtype))
            else:
                outputs.append(_host_output(port, shape))
                ports.append(staging or host_memory(outputs[-1]))
        self._binding.run(ports)
        for output, (_, _, staging) in zip(outputs, self._outputs, strict=True):
            if staging and not on_device and output.size:
                staging.device.read(output, staging)
        return outputs

    def time_steps(self, inputs: Sequence[np.ndarray | Array]) -> list[float]:
        outputs = [staging or host_memory(_host_output(port, shape)) for port, shape, staging in self._outputs]
        return self._binding.time_steps([*map(_delivered, inputs, self._inputs), *outputs])


def _as_input(port: Port, value: object) -> np.ndarray | Array:
    """An `Array` stays one even on the CPU, where a live weight's is much quicker to pass than a NumPy array."""
    return value if type(value) is Array and value.dtype == port.dtype else as_input(port, value)


def _is_on_gpu(array: np.ndarray | Array) -> bool:
    return isinstance(array, Array) and array.device.kind != "cpu"


def _is_readable(memory: Memory, device: Device) -> bool:
    return memory.device is device and memory.address % _WIDEST_GPU_ACCESS == 0


def _delivered(array: np.ndarray | Array, staging: Memory | None) -> Memory:
    """An input's values, where the Plan can read them: on the CPU, or else on the device of `staging`."""
    memory = array.memory if isinstance(array, Array) else host_memory(array)
    if staging is None:
        return host_memory(array.numpy()) if isinstance(array, Array) and array.device.kind != "cpu" else memory
    if _is_readable(memory, staging.device):
        return memory
    transfer(staging, memory)
    return staging


def _host_output(port: Port, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.empty(shape, as_dtype(port.dtype).numpy)
    except (MemoryError, ValueError):
        raise Error(f"out of memory: output {describe(port)} would have the shape {shape}") from None
