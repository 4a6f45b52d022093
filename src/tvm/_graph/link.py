"""Joins the functions that a graph's nodes name into one Plan, so that a run is one call again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.runtime import memory
from tilewright.runtime.inputs import bind_symbols, describe
from tilewright.runtime.module import Module as Built
from tilewright.runtime.plan import THREADS, Copy, Host, Kernel, Plan, Pointer, Step, Storage
from tilewright.runtime.relocate import Relocation, storages_of
from tilewright.runtime.sizes import evaluate_size
from tvm._graph.description import COPY, NOP, Description, Entry, GraphNode, require
from tvm.runtime.devices import Device
from tvm.runtime.kernels import KernelFunction
from tvm.runtime.module import Module

_ALIGNMENT = 256


@dataclass(frozen=True)
class Linked:
    """The Plan's first steps prepare weights. After them it has a step for each node that is no input."""

    plan: Plan
    storages: tuple[int, ...]
    """For each entry."""
    weights: tuple[frozenset[int], ...]
    """For each step that prepares weights, the entries that it reads."""


def link(graph: Description, library: Module, devices: Sequence[Device], threads: int) -> Linked:
    linker = _Linker(graph, library, devices, threads)
    steps = [linker.step(node) for node in graph.nodes if node.function]
    plan = Plan(
        target="",
        host=linker.host,
        inputs=(),
        outputs=(),
        checks=(),
        storages=tuple(linker.storages),
        kernels=tuple(linker.kernels),
        body=(*linker.preparations, *steps),
        constants=memory.aligned_copy(linker.constants),
    )
    return Linked(plan, linker.entry_storages, tuple(linker.weights))


class _Linker:
    def __init__(self, graph: Description, library: Module, devices: Sequence[Device], threads: int) -> None:
        self._graph, self._library, self._threads = graph, library, threads
        self._variables = {graph.nodes[number].outputs[0] for number in graph.arguments}
        self.host, self._has_cpu_code = Host("", (), b""), False
        self.storages: list[Storage] = []
        self.kernels: list[Kernel] = []
        self.constants = bytearray()
        self.preparations: list[Step] = []
        self.weights: list[frozenset[int]] = []
        self._kernel_numbers: dict[tuple[str, str], int] = {}
        self._workspaces: dict[str, int] = {}
        numbers: dict[int, int] = {}
        for entry in graph.entries:
            kind = next((each for each in devices if each.device_type == entry.device_type), devices[0]).kind
            if entry.storage not in numbers:
                numbers[entry.storage] = self._add(Storage("temporary", 0, kind, image=entry.image))
            require(self.storages[numbers[entry.storage]].device == kind, f"storage {entry.storage} is on two devices")
            self._grow(numbers[entry.storage], entry.nbytes)
            self._cover(numbers[entry.storage], entry)
        self.entry_storages = tuple(numbers[entry.storage] for entry in graph.entries)

    def step(self, node: GraphNode) -> Step:
        if node.function == NOP:
            return Step(NOP, (node.name,), ())
        if node.function == COPY:
            sizes = [self._graph.entries[x].nbytes for x in (*node.inputs, *node.outputs)]
            alike = len(node.inputs) == len(node.outputs) == 1 and sizes[0] == sizes[1]
            require(alike, f"the copy {node.name!r} needs one input and one output, of the same size")
            source, destination = (Pointer(self.entry_storages[x]) for x in (*node.inputs, *node.outputs))
            return Step(COPY, (node.name,), (Copy(destination, source, sizes[0]),))
        try:
            return self._call(node, self._function(node.function))
        except Error as error:
            raise Error(f"node {node.name!r} can't call {node.function!r}: {error}") from None

    def _function(self, name: str) -> Built:
        if not self._library.implements_function(name, query_imports=True):
            raise Error("the library has no such function; were the graph and the library built together?")
        function = self._library[name]
        if not isinstance(function, KernelFunction):
            raise Error("it is not a function that tvm.build or relay.build compiled")
        return function.built

    def _call(self, node: GraphNode, function: Built) -> Step:
        plan, symbols = function.plan, self._check_arguments(node, function)
        entries = {port.storage: x for port, x in zip(plan.inputs, (*node.inputs, *node.outputs), strict=True)}
        launches = [launch for step in plan.steps for launch in step.launches]
        count = plan.steps[0].preparing if plan.steps else 0
        early = set(storages_of(launches[:count]))
        weights = frozenset(entries[number] for number in early if number in entries)
        # A preparation is run when one of its weights is set, so one that reads none belongs to the step.
        count = count if weights and weights <= self._variables else 0
        kept = early & set(storages_of(launches[count:])) if count else set()

        starts, used = {number: Pointer(self.entry_storages[x]) for number, x in entries.items()}, 0
        for number, storage in enumerate(plan.storages):
            nbytes = max(0, evaluate_size(storage.nbytes, symbols))
            if storage.kind == "constant":
                starts[number] = Pointer(self._add(replace(storage, offset=len(self.constants) + storage.offset)))
            elif number not in entries and (number in kept or storage.image):
                starts[number] = Pointer(self._add(replace(storage, nbytes=nbytes)))
            elif number not in entries:
                starts[number] = Pointer(self._workspace(storage.device, used + nbytes), used)
                used += memory.align(nbytes, _ALIGNMENT)
        self.constants += plan.constants.tobytes().ljust(memory.align(plan.constants.nbytes), b"\0")

        moved = Relocation(lambda number: self._kernel(plan, number), starts.__getitem__, symbols).each(launches)
        if count:
            self.preparations.append(Step("prepare", (node.name,), moved[:count]))
            self.weights.append(weights)
        return Step(node.function, (node.name,), moved[count:])

    def _check_arguments(self, node: GraphNode, function: Built) -> dict[str, int]:
        """The values of the function's symbols."""
        ports, numbers = function.plan.inputs, (*node.inputs, *node.outputs)
        if len(ports) != len(numbers) or any(port.symbol for port in ports):
            raise Error(f"it is given {len(numbers)} tensors, but takes {', '.join(map(describe, ports))}")
        shapes = []
        for port, number in zip(ports, numbers, strict=True):
            entry, device = self._graph.entries[number], self.storages[self.entry_storages[number]].device
            if entry.dtype != port.dtype:
                raise Error(f"{describe(port)} is given {entry.dtype} values")
            if entry.image != function.plan.storages[port.storage].image:
                raise Error(f"{describe(port)} must be in the scope {port.scope}, not {entry.scope or 'global'}")
            if device != function.device:
                raise Error(
                    f"it was built for {function.device}, but its tensors are on {device}; give that device too"
                )
            shapes.append((math.prod(entry.shape),) if str(node.attrs.get("flatten_data")) == "1" else entry.shape)
        return {**bind_symbols(function.plan.inputs, function.plan.checks, shapes), THREADS: self._threads}

    def _kernel(self, plan: Plan, number: int) -> int:
        kernel = plan.kernels[number]
        if (kernel.device, kernel.name) not in self._kernel_numbers:
            self._kernel_numbers[kernel.device, kernel.name] = len(self.kernels)
            self.kernels.append(kernel)
        if kernel.device != "cpu" and not self._has_cpu_code:
            self.host = plan.host  # for its driver
        elif kernel.device == "cpu":
            if not self._has_cpu_code:
                self.host, self._has_cpu_code = plan.host, True
            if self.host.triple != plan.host.triple:
                raise Error(f"it was built for {plan.host.triple}, but other functions for {self.host.triple}")
            self.host = replace(plan.host, features=tuple(dict.fromkeys(self.host.features + plan.host.features)))
        return self._kernel_numbers[kernel.device, kernel.name]

    def _workspace(self, device: str, nbytes: int) -> int:
        """The storage in which each step in turn keeps its temporaries."""
        if device not in self._workspaces:
            self._workspaces[device] = self._add(Storage("temporary", 0, device))
        self._grow(self._workspaces[device], nbytes)
        return self._workspaces[device]

    def _add(self, storage: Storage) -> int:
        self.storages.append(storage)
        return len(self.storages) - 1

    def _cover(self, number: int, entry: Entry) -> None:
        storage, image = self.storages[number], entry.image
        alike = (storage.image and storage.image.dtype) == (image and image.dtype)
        require(alike, f"the entries of storage {entry.storage} must all be buffers, or all textures of one type")
        if storage.image and image:
            self.storages[number] = replace(storage, image=storage.image.union(image))

    def _grow(self, number: int, nbytes: int) -> None:
        storage = self.storages[number]
        self.storages[number] = replace(storage, nbytes=max(nbytes, evaluate_size(storage.nbytes, {})))
