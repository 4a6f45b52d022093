"""A Plan's state, held on its device between runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.device import as_bytes, host_memory, transfer
from tilewright.runtime.driver.instance import Trace
from tilewright.runtime.inputs import bind_symbols
from tilewright.runtime.plan import Plan, State
from tilewright.runtime.sizes import evaluate_size
from tilewright.runtime.workspace import Workspace


class HeldState:
    """One thread at a time may use it. `initial` has arrays of the right types for some states, and must not change."""

    def __init__(self, plan: Plan, workspace: Workspace, initial: Mapping[str, np.ndarray]) -> None:
        self._states, self._initial = plan.states, initial
        self._workspace, self._instance = workspace, workspace.instance
        given = [state.current for state in plan.states if state.current.name in initial]
        self._first_symbols = bind_symbols(given, (), [initial[port.name].shape for port in given])
        self.reset()

    def run(self, inputs: Mapping[str, Any], on_device: bool | None = None, entropy: int | None = None) -> list[Any]:
        """As `Executor.run`. After an error, the state is as it was."""
        return self._workspace.run(inputs, on_device, entropy)

    def start(self, inputs: Mapping[str, object]) -> Callable[[], list[np.ndarray]]:
        """Begins a run that is one job of a GPU. The next may begin before the function has given the outputs.

        If that raises a kernel's fault, the state is no longer as it was.
        """
        waits: list[Callable[[], None]] = []
        self._instance.queue.put_off = waits
        try:
            outputs = self._workspace.run(inputs, on_device=False)
        finally:
            self._instance.queue.put_off = None

        def finish() -> list[np.ndarray]:
            while waits:
                waits.pop(0)()
            return outputs

        return finish

    def copy_output(self, position: int, destination: Array) -> None:
        """Of the run that was started last, within its GPU."""
        self._workspace.copy_output(position, destination.memory)

    def trace(self, inputs: Mapping[str, Any]) -> Trace:
        """Of a run that leaves the state as it was."""
        return self._workspace.trace(inputs)

    def reset(self) -> None:
        instance = self._instance
        instance.enter(instance.bytecode.entries.reset)
        self._workspace.runs = itertools.count()
        for name, value in self._first_symbols.items():
            instance.words[instance.bytecode.held_sizes[name]] = value
        for state, has_value in zip(self._states, instance.bytecode.has_state, strict=True):
            if state.current.name in self._initial:
                self._load(state, self._initial[state.current.name])
                instance.words[has_value] = 1

    def shorten(self, size: str, length: int) -> None:
        """Forgets the end of the caches that grow along a size. They must all be appended to in place."""
        assert all(state.capacity for state in self._states if size in state.current.shape)
        assert 0 <= length <= self._instance.held_sizes[size]
        self._instance.words[self._instance.bytecode.held_sizes[size]] = length

    def read(self) -> dict[str, np.ndarray]:
        """Copies of the states that have a value yet, by their inputs' names."""
        instance, arrays = self._instance, {}
        for state, has_value in zip(self._states, instance.bytecode.has_state, strict=True):
            if instance.words[has_value]:
                port = state.current
                shape = [max(0, evaluate_size(size, instance.held_sizes)) for size in port.shape]
                whole = instance.memories.array(port.storage, port.dtype)
                arrays[port.name] = _corner(_on_host(whole), shape).copy()
        return arrays

    def _load(self, state: State, array: np.ndarray) -> None:
        port, dtype = state.current, as_dtype(state.current.dtype)
        shape = tuple(max(0, evaluate_size(size, self._first_symbols)) for size in state.layout)
        if any(size > most for size, most in zip(array.shape, shape, strict=True)):
            raise Error(f"the state '{port.name}' has room for the shape {shape}, not for {array.shape}")
        self._instance.memories.claim_home(port.storage)
        memory = self._instance.memories.allocate(port.storage, shape, math.prod(shape) * dtype.bytes)
        if not array.size:
            return
        is_on_host = memory.device.kind == "cpu"
        whole = _on_host(Array(memory, shape, dtype)) if is_on_host else np.zeros(shape, dtype.numpy)
        _corner(whole, array.shape)[...] = array
        if not is_on_host:
            transfer(memory, host_memory(whole))


def _on_host(array: Array) -> np.ndarray:
    """With no copy if it is there already, since a cache is mostly room to grow."""
    if array.device.kind != "cpu" or not array.memory.nbytes:
        return array.numpy()
    return as_bytes(array.memory).view(array.dtype.numpy).reshape(array.shape)


def _corner(whole: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return whole[tuple(map(slice, shape))] if shape else whole
