"""The module behind a `GraphModule`: a linked Plan, bound once to memory that it owns."""

from __future__ import annotations

import numbers
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.ir.shapes import format_shape
from tilewright.runtime.array import Array
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.driver.encoder import encode
from tilewright.runtime.driver.instance import Instance
from tilewright.runtime.loaded import LoadedPlan, allocate_together
from tilewright.runtime.sizes import evaluate_size
from tvm._graph.description import read_description
from tvm._graph.inputs import Changes, Input
from tvm._graph.link import link
from tvm.error import InvalidValue
from tvm.runtime.devices import Device
from tvm.runtime.module import Module, Timed
from tvm.runtime.ndarray import NDArray
from tvm.runtime.params import read_params
from tvm.runtime.threads import requested_threads

_NAMES_SHOWN = 8
_ZERO_COPY_ALIGNMENT = 16


class GraphExecutor(Module):
    """One thread at a time may use it. An input goes by its name or its index."""

    type_key = "GraphExecutor"
    EXPORTED: tuple[str, ...] = (
        *("set_input", "get_input", "get_input_index", "get_input_info", "get_num_inputs", "set_input_zero_copy"),
        *("get_output", "get_num_outputs", "set_output_zero_copy", "load_params", "share_params"),
    )

    def __init__(self, graph_json: str, library: Module, devices: Sequence[Device]) -> None:
        if not isinstance(library, Module):
            raise InvalidValue(f"expected the library that was built with the graph, not a {type(library).__name__}")
        if not devices or not all(isinstance(device, Device) for device in devices):
            raise InvalidValue(f"expected a device such as tvm.cpu(0), or a list of them, not {devices!r}")
        if library.type_key == "rpc":
            raise InvalidValue("a remote library runs in graph_executor.create; the debug executor is only local")
        super().__init__()
        self.graph = graph = read_description(graph_json)
        self._threads = thread_count(requested_threads())
        self._linked = link(graph, library, devices, self._threads)
        self._loaded = LoadedPlan(self._linked.plan, [device.native for device in reversed(devices)])
        self._memories = self._loaded.place_constants() | self._loaded.allocate_images("temporary")
        for kind, device in self._loaded.devices.items():
            owned = [(n, x) for n, x in enumerate(self._linked.plan.storages) if n not in self._memories]
            sizes = {n: evaluate_size(x.nbytes, {}) for n, x in owned if x.device == kind}
            self._memories |= allocate_together(device, sizes)
        self._instances: dict[range, Instance] = {}
        self._steps = range(len(self._linked.weights), len(self._linked.plan.steps))

        variables = [graph.nodes[number] for number in graph.arguments]
        self._entries = [node.outputs[0] for node in variables]
        self._inputs = [Input(node.name, self._array(node.outputs[0])) for node in variables]
        self._indices = {node.name: index for index, node in enumerate(variables)}
        self._needed = {*graph.heads, *(entry for node in graph.nodes for entry in node.inputs)}
        self._changes, self._is_complete, self._has_results = Changes(), False, False
        for each, entry in zip(self._inputs, self._entries, strict=True):
            self._changes.watch(each, entry)
        self._instance(self._steps)

    def _find(self, name: str, query_imports: bool) -> Callable[..., Any] | None:
        # Stored bound methods would be a cycle, and keep a model's memory until Python next looks for those.
        if name == "run":
            return Timed(self.run, self._timer)
        if name == "run_from_inputs":
            return Timed(self._run_from_inputs, self._end_to_end_timer)
        return getattr(self, name) if name in self.EXPORTED else None

    def run(self) -> None:
        self._begin()
        self._instance(self._steps).run()
        self._has_results = True

    def set_input(self, key: str | int, value: Any) -> None:
        target = self._inputs[self._index(key)]
        try:
            target.write(lambda array: NDArray(array).copyfrom(value))
        except Error as error:
            raise InvalidValue(f"input {target.name!r} can't be set: {error}") from None

    def get_input(self, key: str | int) -> NDArray:
        return NDArray(self._inputs[self._index(key)].lend())

    def get_input_index(self, name: str) -> int:
        return self._indices.get(name, -1)

    def get_input_info(self) -> dict[str, dict[str, Any]]:
        arrays = {each.name: each.array for each in self._inputs}
        return {field: {name: getattr(x, field) for name, x in arrays.items()} for field in ("shape", "dtype")}

    def get_num_inputs(self) -> int:
        return len(self._inputs)

    def get_num_outputs(self) -> int:
        return len(self.graph.heads)

    def get_output(self, index: int, out: NDArray | None = None) -> NDArray:
        """Without `out`, the executor's own array, which the next run overwrites."""
        entry = self._head(index)
        if not self._has_results:
            raise Error("there are no outputs yet: set the inputs and call run()")
        return self._delivered(entry, out, f"output {index}")

    def load_params(self, content: bytes | bytearray) -> None:
        """Sets all the inputs that the file names, or if any doesn't fit, none."""
        params = {name: values for name, values in read_params(content).items() if name in self._indices}
        for name, values in params.items():
            _require_alike(f"parameter {name!r}", self._inputs[self._indices[name]].array, values.dtype, values.shape)
        for name, values in params.items():
            self.set_input(name, values)

    def share_params(self, other: GraphExecutor, content: bytes | bytearray) -> None:
        """Uses the very arrays of `other` for the inputs that the file names."""
        for name in filter(self._indices.__contains__, read_params(content)):
            self._replace(self._indices[name], other._inputs[other._index(name)])

    def set_input_zero_copy(self, key: str | int, value: NDArray) -> None:
        index = self._index(key)
        if self.graph.entries[self._entries[index]].image:
            raise InvalidValue(f"input {key!r} is a texture, so it can only be copied: use set_input")
        self._replace(index, Input(self._inputs[index].name, _native(value), is_callers=True))

    def set_output_zero_copy(self, index: int, value: NDArray) -> None:
        if self._linked.storages[self._head(index)] in (self._linked.storages[entry] for entry in self._entries):
            raise InvalidValue(f"output {index} is one of the inputs, so nothing writes it")
        self._move(self._head(index), _native(value), f"output {index}")
        self._has_results = False

    def _begin(self) -> None:
        self._has_results = False
        if not self._is_complete:
            self._require_inputs()
        if self._changes.inputs:
            self._prepare()

    def _replace(self, index: int, other: Input) -> None:
        self._move(self._entries[index], other.array, f"input {other.name!r}")
        self._changes.forget(self._inputs[index])
        self._inputs[index], self._is_complete = other, False
        self._changes.watch(other, self._entries[index])

    def _run_from_inputs(self, *pairs: Any) -> None:
        """Takes names and values in turn."""
        self._set_pairs(pairs)
        self.run()

    def _set_pairs(self, pairs: Sequence[Any]) -> None:
        for name, value in zip(pairs[::2], pairs[1::2], strict=True):
            self.set_input(name, value)

    def _end_to_end_timer(self, *pairs: Any) -> Callable[[int], float]:
        self._set_pairs(pairs)
        self._prepare_for_timing()

        def repeat(number: int) -> None:
            for _ in range(number):
                self._set_pairs(pairs)
                self._prepare()
                self._instance(self._steps).run()
                for head in self.graph.heads:
                    self._array(head).numpy()

        return lambda number: wall_time(lambda: repeat(number), self._loaded.devices.values())

    def _timer(self) -> Callable[[int], float]:
        self._prepare_for_timing()
        instance, devices = self._instance(self._steps), self._loaded.devices.values()

        def repeat(number: int) -> None:
            for _ in range(number):
                instance.run()

        if len(devices) == 1:
            return lambda number: next(iter(devices)).time(lambda: repeat(number))
        return lambda number: wall_time(lambda: repeat(number), devices)

    def _prepare_for_timing(self) -> None:
        """Timing needs no real inputs, but then its results are not to be had."""
        unset = self._unset()
        for each in unset:
            each.fill_for_timing()
        self._has_results = not unset
        self._prepare()

    def _unset(self) -> list[Input]:
        inputs = zip(self._inputs, self._entries, strict=True)
        return [each for each, entry in inputs if entry in self._needed and not each.is_set()]

    def _require_inputs(self) -> None:
        names = [repr(each.name) for each in self._unset()]
        self._is_complete = not names
        if names:
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            raise Error(
                f"can't run: no value was given for {', '.join(names[:_NAMES_SHOWN])}{more}. "
                "Give data to set_input, and the parameters that the build returned to set_input or load_params"
            )

    def _prepare(self) -> None:
        """Packs again the weights that may have changed."""
        changed = {self._changes.entries[each] for each in self._changes.inputs}
        for step, weights in enumerate(self._linked.weights):
            if not changed.isdisjoint(weights):
                self._instance(range(step, step + 1)).run()
        self._changes.inputs = {each for each in self._changes.inputs if each.may_change_unseen}

    def _instance(self, steps: range) -> Instance:
        """One that runs only these steps, which it numbers from zero."""
        if steps not in self._instances:
            plan = replace(self._linked.plan, body=self._linked.plan.steps[steps.start : steps.stop])
            self._instances[steps] = Instance(self._loaded, encode(plan, self._memories), self._threads, self._memories)
        return self._instances[steps]

    def _array(self, entry: int) -> Array:
        described = self.graph.entries[entry]
        memory = self._memories[self._linked.storages[entry]].view(0, described.nbytes)
        memory = memory.device.allocate_image(described.image, memory) if described.image else memory
        return Array(memory, described.shape, as_dtype(described.dtype))

    def _delivered(self, entry: int, out: NDArray | None, what: str) -> NDArray:
        if out is None:
            return NDArray(self._array(entry))
        _require_alike(what, self._array(entry), _native(out).dtype, out.shape)
        return out.copyfrom(NDArray(self._array(entry)))

    def _move(self, entry: int, array: Array, what: str) -> None:
        """Puts an entry's storage in memory from elsewhere."""
        own, storage = self._array(entry), self._linked.storages[entry]
        _require_alike(what, own, array.dtype, array.shape)
        if array.device is not own.device or array.memory.address % _ZERO_COPY_ALIGNMENT:
            raise InvalidValue(f"{what} must be on {own.device}, at a multiple of {_ZERO_COPY_ALIGNMENT} bytes")
        if self._memories[storage].nbytes > array.memory.nbytes:
            raise InvalidValue(f"{what} shares its storage with a larger tensor, so it can only be copied")
        self._memories[storage] = array.memory
        self._instances.clear()

    def _index(self, key: Any) -> int:
        if isinstance(key, numbers.Integral) and 0 <= int(key) < len(self._inputs):
            return int(key)
        if isinstance(key, str) and key in self._indices:
            return self._indices[key]
        names = ", ".join(map(repr, list(self._indices)[:_NAMES_SHOWN])) + " ..." * (len(self._inputs) > _NAMES_SHOWN)
        raise InvalidValue(f"the graph has no input {key!r}; its {len(self._inputs)} inputs are {names}")

    def _head(self, index: Any) -> int:
        if not (isinstance(index, numbers.Integral) and 0 <= int(index) < len(self.graph.heads)):
            raise InvalidValue(f"there is no output {index!r}: the graph has {len(self.graph.heads)}")
        return self.graph.heads[int(index)]


def wall_time(work: Callable[[], object], devices: Iterable[Any]) -> float:
    """The seconds until all of Tilewright's `devices` have done what `work` asks of them."""

    def finished() -> float:
        for device in devices:
            device.synchronize()
        return time.perf_counter()

    start = finished()
    work()
    return finished() - start


def _native(value: Any) -> Array:
    if not isinstance(value, NDArray):
        raise InvalidValue(f"expected an array from tvm.nd, not a {type(value).__name__}")
    return value.native


def _require_alike(what: str, own: Array, dtype: Any, shape: Sequence[int]) -> None:
    if (as_dtype(dtype), tuple(shape)) != (own.dtype, own.shape):
        given = f"{as_dtype(dtype)}{format_shape(shape)}"
        raise InvalidValue(f"{what} is {own.dtype}{format_shape(own.shape)} in the graph, but the array is {given}")
