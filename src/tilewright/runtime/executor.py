"""Runs a Plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime import memory
from tilewright.runtime.cpu.program import CpuJob, CpuProgram, Scratch
from tilewright.runtime.inputs import as_host_array, bind_symbols, describe, in_order
from tilewright.runtime.plan import Plan, Pointer
from tilewright.runtime.sizes import evaluate_size

_SHAPES_REMEMBERED = 64


class Executor:
    """Any number of threads may call one executor: each borrows a workspace for the length of its call."""

    def __init__(self, plan: Plan, threads: int) -> None:
        self.plan, self.threads = plan, threads
        self._program = CpuProgram(plan.host, plan.kernels)
        self._idle: list[_Workspace] = []

    def run(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        arrays = self._arrays(inputs)
        workspace = self._borrow()
        try:
            return workspace.binding(arrays).run(arrays)
        finally:
            self._idle.append(workspace)

    def time_steps(self, inputs: Mapping[str, Any]) -> list[float]:
        """The seconds that each step takes in one run."""
        arrays = self._arrays(inputs)
        workspace = self._borrow()
        try:
            return workspace.binding(arrays).time_steps(arrays)
        finally:
            self._idle.append(workspace)

    def _arrays(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        return list(map(as_host_array, self.plan.inputs, in_order(self.plan.inputs, inputs)))

    def _borrow(self) -> _Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return _Workspace(self.plan, self._program, self.threads)


class _Workspace:
    """One caller's arena and scratch memory, and the launches bound to them for recent input shapes."""

    def __init__(self, plan: Plan, program: CpuProgram, threads: int) -> None:
        self._plan, self._program = plan, program
        self._arena = memory.allocate(0)
        self._scratch = Scratch(threads)
        self._bindings: dict[tuple[tuple[int, ...], ...], _Binding] = {}

    def binding(self, arrays: Sequence[np.ndarray]) -> _Binding:
        shapes = tuple(array.shape for array in arrays)
        binding = self._bindings.pop(shapes, None) or self._bind(shapes)
        self._bindings[shapes] = binding
        if len(self._bindings) > _SHAPES_REMEMBERED:
            del self._bindings[next(iter(self._bindings))]
        return binding

    def _bind(self, shapes: Sequence[tuple[int, ...]]) -> _Binding:
        plan = self._plan
        symbols = bind_symbols(plan, shapes)
        offsets, total = {}, 0
        for number, storage in enumerate(plan.storages):
            if storage.kind == "temporary":
                offsets[number] = total
                total += memory.align(max(0, evaluate_size(storage.nbytes, symbols)))
        if total > len(self._arena):
            self._bindings.clear()
            self._arena = memory.allocate(total)
        addresses = [0] * len(plan.storages)
        arena, constants = self._arena.ctypes.data, plan.constants.ctypes.data
        for number, storage in enumerate(plan.storages):
            if storage.kind in ("temporary", "constant"):
                addresses[number] = arena + offsets[number] if number in offsets else constants + storage.offset
        return _Binding(plan, self._program, symbols, addresses, self._scratch)


class _Binding:
    """A Plan with its symbols known. Only the addresses of the inputs and outputs change from run to run."""

    def __init__(
        self, plan: Plan, program: CpuProgram, symbols: Mapping[str, int], addresses: Sequence[int], scratch: Scratch
    ) -> None:
        self._plan = plan
        self._shapes = [tuple(max(0, evaluate_size(size, symbols)) for size in port.shape) for port in plan.outputs]
        self._step_of = [number for number, step in enumerate(plan.steps) for _ in step.launches]
        ports = {port.storage: number for number, port in enumerate(plan.inputs + plan.outputs)}
        launches, uses = [], []
        for number, launch in enumerate(launch for step in plan.steps for launch in step.launches):
            values = []
            for position, argument in enumerate(launch.arguments):
                if not isinstance(argument, Pointer):
                    values.append(evaluate_size(argument, symbols))
                    continue
                values.append(addresses[argument.storage] + evaluate_size(argument.offset, symbols))
                if argument.storage in ports:
                    uses.append((number, position, ports[argument.storage], values[-1]))
            launches.append((plan.kernels[launch.kernel], values))
        self._job = CpuJob(program, launches, scratch)
        self._patches = [(self._job.slot(launch, position), port, offset) for launch, position, port, offset in uses]

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        outputs = self._attach(inputs)
        faulted = self._job.run()
        if faulted is not None:
            nodes = ", ".join(map(repr, self._plan.steps[self._step_of[faulted]].nodes))
            raise Error(f"an index is out of range for its tensor in {nodes}; check the inputs' values")
        return outputs

    def time_steps(self, inputs: list[np.ndarray]) -> list[float]:
        outputs = self._attach(inputs)
        seconds = [0.0] * len(self._plan.steps)
        for step, duration in zip(self._step_of, self._job.time(), strict=True):
            seconds[step] += duration
        del outputs
        return seconds

    def _attach(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Points the launches at these inputs, and at new outputs."""
        outputs = []
        for port, shape in zip(self._plan.outputs, self._shapes, strict=True):
            try:
                outputs.append(np.empty(shape, as_dtype(port.dtype).numpy))
            except (MemoryError, ValueError):
                raise Error(f"out of memory: output {describe(port)} would have the shape {shape}") from None
        addresses = [array.ctypes.data for array in inputs + outputs]
        arguments = self._job.arguments
        for slot, port_number, offset in self._patches:
            arguments[slot] = addresses[port_number] + offset
        return outputs
