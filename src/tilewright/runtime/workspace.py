"""Takes one caller's arrays to an instance of the driver, and brings the results back."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.device import Device, Download, Memory, as_bytes, host_memory, transfer
from tilewright.runtime.driver import layout
from tilewright.runtime.driver.bytecode import Failure, Launches, Visited
from tilewright.runtime.driver.instance import Instance, Trace
from tilewright.runtime.driver.jobs import Recording
from tilewright.runtime.driver.objects import Held
from tilewright.runtime.exchange import give_back
from tilewright.runtime.inputs import as_input, bind_symbols, describe, in_order, is_plain
from tilewright.runtime.keys import keys_of_run
from tilewright.runtime.loaded import LoadedPlan
from tilewright.runtime.plan import ANY_SIZES, Port
from tilewright.runtime.sequences import SharedSequence
from tilewright.runtime.sizes import evaluate_size

_SHAPES_REMEMBERED = 64
_WIDEST_GPU_ACCESS = 16
_FEWEST_BYTES_TAKEN = 256 << 10
"""A smaller result is copied out of its variable, which is quicker than to allocate that anew."""

_Tensor: TypeAlias = np.ndarray | Array


@dataclass
class _Sizes:
    """What is known of the runs whose inputs have certain shapes."""

    symbols: Sequence[tuple[int, int]]
    """Each one's word and value."""
    outputs: Sequence[tuple[int, ...]] | None = None
    """The shapes of those that we allocate."""
    recording: Recording | None = None
    """If all the work is one job of a GPU, which can then run without the driver."""
    moving: Sequence[int] = ()
    moves: int = 0


class Workspace:
    """One thread at a time may use it. `runs` numbers the runs, for random operators with a seed."""

    def __init__(self, loaded: LoadedPlan, instance: Instance, runs: Iterator[int]) -> None:
        plan, bytecode = loaded.plan, instance.bytecode
        self._plan, self.instance, self.runs, self._draws = plan, instance, runs, plan.draws
        self._inputs = list(filter(is_plain, plan.inputs))
        self._outputs = [port for port in plan.outputs if port.storage in bytecode.output_shapes]
        self._devices = {
            port.storage: loaded.devices[plan.storages[port.storage].device]
            for port in (*plan.inputs, *plan.outputs)
            if not port.symbol
        }
        self._input_devices = [self._devices[port.storage] for port in self._inputs]
        self._has_gpu_outputs = any(self._devices[port.storage].kind != "cpu" for port in self._outputs)
        self._staging: dict[int, Memory] = {}
        self._known: dict[Hashable, _Sizes] = {}
        self._current: _Sizes | None = None
        gpus = {exit.device for exit in bytecode.exits if isinstance(exit, Launches)}
        only_launches = all(isinstance(exit, Launches | Failure | Visited) for exit in bytecode.exits)
        self._is_straight = plan.is_straight
        self._is_one_job = self._is_straight and only_launches and len(gpus) == 1 and not bytecode.functions
        self._is_one_job &= sum(isinstance(exit, Visited) for exit in bytecode.exits) == 1

    def run(self, inputs: Mapping[str, Any], on_device: bool | None = None, entropy: int | None = None) -> list[Any]:
        arrays, lent = self._accept(inputs)
        if on_device is None:
            on_device = any(map(_is_on_gpu, lent))
        try:
            if self._draws:
                keys = keys_of_run(next(self.runs), entropy)
                self.instance.words[layout.KEYS : layout.HEADER_WORDS] = list(keys)
            sizes = self._prepare(arrays)
            ports = self._delivered(arrays)
            outputs = self._allocate_outputs(sizes, on_device, ports)
            downloads = self._downloads(outputs, ports) if self._has_gpu_outputs and not on_device else ()
            if not self._is_straight:
                return self._run_with_variables(ports, outputs, downloads, on_device, lent)
            self._run(sizes, ports, downloads)
            return outputs
        finally:
            self.instance.objects.held.clear()
            for array in lent if on_device else ():
                give_back(array)

    def copy_output(self, position: int, destination: Memory) -> None:
        """The start of an output of the latest run, which was computed on a GPU for the host."""
        transfer(destination, self._staging[self._plan.outputs[position].storage].view(0, destination.nbytes))

    def trace(self, inputs: Mapping[str, Any]) -> Trace:
        arrays, _ = self._accept(inputs)
        try:
            sizes, ports = self._prepare(arrays), self._delivered(arrays)
            self._allocate_outputs(sizes, False, ports)
            return self.instance.trace(ports)
        finally:
            self.instance.objects.held.clear()

    def run_in_place(self, arguments: Sequence[Array | int], key: Hashable) -> None:
        sizes = self._known.get(key)
        if sizes is None or sizes.outputs is None:
            ports = self._plan.inputs
            numbers = {port.symbol: word for port, word in zip(ports, arguments, strict=True) if isinstance(word, int)}
            shapes = [argument.shape if isinstance(argument, Array) else () for argument in arguments]
            sizes = self._remember(key, bind_symbols(ports, (), shapes, numbers))
        if sizes is not self._current:
            self._set(sizes)
        self._run(sizes, [argument.memory for argument in arguments if isinstance(argument, Array)])

    def _accept(self, inputs: Mapping[str, Any]) -> tuple[list[_Tensor], list[_Tensor]]:
        """The inputs that are tensors, and all tensors that were given. Sequences and optionals go to the driver."""
        ports = self._plan.inputs
        if len(ports) == len(self._inputs):
            arrays = list(map(_as_input, ports, in_order(ports, inputs), self._input_devices))
            return arrays, arrays
        given = dict(zip(ports, in_order(ports, inputs), strict=True))
        arrays = [_as_input(port, given.pop(port), self._devices[port.storage]) for port in self._inputs]
        contents = {
            port: _contents(port, value) for port, value in given.items() if not (port.optional and value is None)
        }
        held: dict[int, Held] = dict.fromkeys(port.storage for port in given)
        for port, tensors in contents.items():
            placed = [_placed(tensor, self._devices[port.storage]) for tensor in tensors]
            held[port.storage] = SharedSequence.of(placed) if port.sequence else placed[0]
        self.instance.objects.held.update(held)
        return arrays, [*arrays, *(tensor for tensors in contents.values() for tensor in tensors)]

    def _prepare(self, arrays: Sequence[_Tensor]) -> _Sizes:
        shapes = tuple([array.shape for array in arrays])
        sizes = self._known.get(shapes) or self._remember(shapes, bind_symbols(self._inputs, (), shapes))
        if sizes is not self._current:
            self._set(sizes)
        return sizes

    def _remember(self, key: Hashable, symbols: Mapping[str, int]) -> _Sizes:
        if len(self._known) >= _SHAPES_REMEMBERED:
            del self._known[next(iter(self._known))]
        words = self.instance.bytecode.symbols
        sizes = self._known[key] = _Sizes([(words[name], value) for name, value in symbols.items()])
        return sizes

    def _set(self, sizes: _Sizes) -> None:
        """With state, the same inputs don't give the same sizes, so the driver checks and finds them each time."""
        words, bytecode, self._current = self.instance.words, self.instance.bytecode, None
        for word, value in sizes.symbols:
            words[word] = value
        if sizes.outputs is None or self._plan.states:
            self.instance.enter(bytecode.entries.prepare)
            sizes.outputs = [tuple([words[word] for word in shape]) for shape in bytecode.output_shapes.values()]
        self._current = None if self._plan.states else sizes

    def _delivered(self, arrays: Sequence[_Tensor]) -> list[Memory]:
        """The inputs' values, where the Plan can read them."""
        ports = []
        for port, array, device in zip(self._inputs, arrays, self._input_devices, strict=True):
            memory = array.memory if isinstance(array, Array) else host_memory(array)
            if not _is_readable(memory, device):
                source, memory = memory, self._staged(port, memory.nbytes)
                transfer(memory, source)
            ports.append(memory)
        return ports

    def _staged(self, port: Port, nbytes: int) -> Memory:
        """Memory on a port's device, which stays at its address unless it outgrows the room that the Plan asks for."""
        block = self._staging.get(port.storage)
        if block is None or block.nbytes < nbytes:
            device, declared = self._devices[port.storage], self._plan.storages[port.storage].nbytes
            roomy = max(evaluate_size(declared, self.instance.symbols), block.nbytes * 5 // 4 if block else 0)
            block = self._staging[port.storage] = device.allocate(max(nbytes, min(roomy, device.limits.max_allocation)))
        return block if block.nbytes == nbytes else block.view(0, nbytes)

    def _allocate_outputs(self, sizes: _Sizes, on_device: bool, ports: list[Memory]) -> list[Any]:
        """Adds to `ports` where the Plan is to write each."""
        outputs: list[Any] = []
        for port, shape in zip(self._outputs, sizes.outputs or (), strict=True):
            device = self._devices[port.storage]
            if on_device:
                dtype = as_dtype(port.dtype)
                ports.append(device.allocate(math.prod(shape) * dtype.bytes))
                outputs.append(Array(ports[-1], shape, dtype))
            else:
                outputs.append(array := _host_output(port, shape))
                ports.append(host_memory(array) if device.kind == "cpu" else self._staged(port, array.nbytes))
        return outputs

    def _downloads(self, outputs: Sequence[np.ndarray], ports: Sequence[Memory]) -> list[Download]:
        pairs = zip(outputs, ports[len(self._inputs) :], strict=True)
        return [Download(output, memory) for output, memory in pairs if memory.device.kind != "cpu" and output.size]

    def _run(self, sizes: _Sizes, ports: Sequence[Memory], downloads: Sequence[Download] = ()) -> None:
        instance = self.instance
        if sizes.recording is not None and sizes.moves == instance.moves:
            sizes.recording.run([ports[position] for position in sizes.moving], downloads)
        elif self._is_one_job:
            sizes.recording = instance.queue.latest = None
            instance.run(ports, downloads)
            if (recording := instance.queue.latest) is not None:
                sizes.moving = [instance.memories.positions[storage] for storage in recording.moving]
                sizes.recording, sizes.moves = recording, instance.moves
        else:
            instance.run(ports, downloads)

    def _run_with_variables(
        self,
        ports: Sequence[Memory],
        outputs: list[Any],
        downloads: Sequence[Download],
        on_device: bool,
        lent: Sequence[_Tensor],
    ) -> list[Any]:
        instance = self.instance
        instance.memories.begin(ports)
        try:
            instance.enter(instance.bytecode.entries.run, downloads)
            allocated = iter(outputs)
            taken = {id(x.memory.handle if isinstance(x, Array) else x) for x in lent}
            taken.update(id(memory.handle) for memory in ports)
            results = [
                next(allocated)
                if port.storage in instance.bytecode.output_shapes
                else self._result(port, on_device, taken)
                for port in self._plan.outputs
            ]
            if self._plan.states:
                instance.enter(instance.bytecode.entries.commit)
            return results
        finally:
            instance.memories.end()

    def _result(self, port: Port, on_device: bool, taken: set[int]) -> Any:
        """Each tensor in it is the caller's alone. `taken` has the handles of the memory that others hold."""

        def owned(array: Array, is_free: bool = True) -> _Tensor:
            array = Array(array.memory, array.shape, as_dtype(port.dtype))
            is_free = is_free and id(array.memory.handle) not in taken
            if is_free:
                taken.add(id(array.memory.handle))
            if on_device:
                return array if is_free else array.copy_to(array.device)
            if is_free and array.device.kind == "cpu":
                return as_bytes(array.memory).view(array.dtype.numpy).reshape(array.shape)
            return array.numpy()

        memories = self.instance.memories
        if is_plain(port):
            if not on_device and self._devices[port.storage].kind == "cpu":
                copy = memories.small_copy(port.storage, as_dtype(port.dtype).numpy, _FEWEST_BYTES_TAKEN)
                if copy is not None:
                    return copy
            array = memories.array(port.storage, port.dtype)
            stays = on_device or array.device.kind == "cpu"
            if stays and array.memory.nbytes >= _FEWEST_BYTES_TAKEN and memories.is_worth_taking(port.storage):
                return owned(memories.take(port.storage, port.dtype))
            return owned(array, is_free=False)
        held = self.instance.objects.held[port.storage]
        if isinstance(held, SharedSequence):
            return list(map(owned, held))
        return None if held is None else owned(held)


def _as_input(port: Port, value: object, device: Device) -> _Tensor:
    """An `Array` stays one even on the CPU, where a live weight's is much quicker to pass than a NumPy array."""
    return value if type(value) is Array and value.dtype == port.dtype else as_input(port, value, device)


def _contents(port: Port, value: Any) -> list[_Tensor]:
    """The tensors of a sequence, or the one of an optional."""
    if port.sequence and not isinstance(value, list | tuple):
        raise Error(f"input {describe(port)} is a sequence, so it takes a list of arrays, not a {type(value).__name__}")
    tensors = [as_input(port, each) for each in (value if port.sequence else [value])]
    for tensor in tensors if port.shape != (ANY_SIZES,) else ():
        differs = any(isinstance(a, int) and a != b for a, b in zip(port.shape, tensor.shape, strict=False))
        if differs or len(tensor.shape) != len(port.shape):
            raise Error(f"input {describe(port)} was given an array of shape {tensor.shape}")
    return tensors


def _placed(tensor: _Tensor, device: Device) -> Array:
    array = tensor if isinstance(tensor, Array) else Array.wrap(tensor)
    return array if _is_readable(array.memory, device) else array.copy_to(device)


def _is_on_gpu(array: _Tensor) -> bool:
    return isinstance(array, Array) and array.device.kind != "cpu"


def _is_readable(memory: Memory, device: Device) -> bool:
    if device.kind == "cpu":
        return memory.device.kind == "cpu"
    return memory.device is device and memory.address % _WIDEST_GPU_ACCESS == 0


def _host_output(port: Port, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.empty(shape, as_dtype(port.dtype).numpy)
    except (MemoryError, ValueError):
        raise Error(f"out of memory: output {describe(port)} would have the shape {shape}") from None
