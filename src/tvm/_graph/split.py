"""Shows a model's Plan as classic programs expect it: a node and a function for each step, and named parameters."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.dtype import as_dtype
from tilewright.runtime import memory
from tilewright.runtime.array import Array
from tilewright.runtime.device import host_memory
from tilewright.runtime.module import Module as Built
from tilewright.runtime.plan import Copy, Kernel, Launch, Plan, Pointer, Port, Step, Storage, walk
from tilewright.runtime.relocate import Relocation, storages_of
from tilewright.runtime.sizes import evaluate_size
from tilewright.runtime.textures import image_of
from tvm._graph.description import COPY, NOP, Description, Entry, GraphNode
from tvm.runtime.devices import Device
from tvm.runtime.ndarray import NDArray


class Split:
    """For a Plan with no symbols. Its constants become the parameters p0, p1, ... just as the kernels read them."""

    def __init__(self, plan: Plan, prefix: str, source: Callable[[Sequence[Kernel], str], str]) -> None:
        self._plan, self._prefix, self._source = plan, prefix, source
        self._nodes: list[GraphNode] = []
        self._entries: list[Entry] = []
        self._names: set[str] = set()
        self._latest: dict[Port, int] = {}
        self._storage_ids: dict[int, int] = {}
        self._known: dict[Hashable, str] = {}
        self.functions: dict[str, Built] = {}
        self.params: dict[str, NDArray] = {}
        for port in plan.inputs:
            self._add(port.name, [port])
        for step in plan.steps:
            self._add_step(step)
        for port in plan.outputs:
            if port not in self._latest:  # it has no elements, so no step writes it
                self._add(_fresh(_numbered(port.name), self._names), [port], function=NOP)
        arguments = tuple(number for number, node in enumerate(self._nodes) if not node.function)
        heads = tuple(self._latest[port] for port in plan.outputs)
        self.description = Description(tuple(self._nodes), tuple(self._entries), arguments, heads)

    def _add_step(self, step: Step) -> None:
        for port in step.reads:
            if port not in self._latest:
                name = _fresh((f"p{n}" for n in itertools.count(len(self.params))), self._names)
                block = host_memory(self._plan.constants).view(self._plan.storages[port.storage].offset, _nbytes(port))
                self.params[name] = NDArray(Array(block, _shape(port), as_dtype(port.dtype)))
                self._add(name, [port])
        # Each part of a concatenation is written into the whole, which the node takes from the one before.
        reads = (*step.reads, *(port for port in step.writes if port in self._latest))
        inputs = tuple(self._latest[port] for port in reads)
        if step.launches and isinstance(step.launches[0], Copy):
            producer = next(node.name for node in reversed(self._nodes) if inputs[0] in node.outputs)
            function, name = COPY, f"{COPY}_{producer}_to_{'_'.join(step.nodes[-1:])}"
        else:
            function = self._function(step, reads)
            name = step.nodes[-1] if step.nodes else step.name
        attrs = {"family": step.name, "nodes": ", ".join(step.nodes), "flops": str(step.flops)}
        self._add(_fresh(_numbered(name), self._names), step.writes, function=function, inputs=inputs, attrs=attrs)

    def _add(self, name: str, outputs: Iterable[Port], **fields: Any) -> None:
        first = len(self._entries)
        for port in outputs:
            self._latest[port] = len(self._entries)
            storage = self._storage_ids.setdefault(port.storage, len(self._storage_ids))
            device_type = Device.STR2MASK[self._plan.storages[port.storage].device]
            self._entries.append(Entry(port.dtype, _shape(port), storage, device_type, port.scope))
        self._names.add(name)
        self._nodes.append(GraphNode(name, range(first, len(self._entries)), **fields))

    def _function(self, step: Step, reads: tuple[Port, ...]) -> str:
        """The name of a function that runs the step alone. Steps that do the same share one."""
        plan, device = self._plan, self._plan.storages[step.writes[0].storage].device
        tensors = (*reads, *step.writes)
        ports = tuple(Port(f"argument {n}", x.dtype, x.shape, n, scope=x.scope) for n, x in enumerate(tensors))
        storages = [replace(self._own_storage(x), kind="input", offset=0) for x in tensors]
        storages += map(self._own_storage, step.temporaries)
        numbers = {port.storage: n for n, port in enumerate((*tensors, *step.temporaries))}
        tables = bytearray()
        for number in dict.fromkeys(storages_of(step.launches)):
            if number not in numbers:
                table, numbers[number] = plan.storages[number], len(storages)
                storages.append(replace(table, offset=len(tables)))
                content = plan.constants[table.offset :][: evaluate_size(table.nbytes, {})].tobytes()
                tables += content.ljust(memory.align(len(content)), b"\0")
        used = list(dict.fromkeys(each.kernel for each in walk(step.launches) if isinstance(each, Launch)))
        launches = Relocation(used.index, lambda number: Pointer(numbers[number])).each(step.launches)
        key = (ports, tuple(storages), tuple(used), launches, bytes(tables))
        if key not in self._known:
            stem = re.sub(r"\W", "_", f"{self._prefix}_{step.name}", flags=re.ASCII)
            name = self._known[key] = _fresh(_numbered(stem), self.functions)
            own = Step(step.name, (), launches, step.flops, step.nbytes, preparing=step.preparing)
            kernels = tuple(plan.kernels[number] for number in used)
            constants = memory.aligned_copy(tables)
            alone = Plan(plan.target, plan.host, ports, (), (), tuple(storages), kernels, (own,), constants)
            self.functions[name] = Built(
                name, alone, device, range(len(reads), len(tensors)), functools.partial(self._source, kernels)
            )
        return self._known[key]

    def _own_storage(self, port: Port) -> Storage:
        image = image_of(port.scope, port.dtype, _shape(port))
        return replace(self._plan.storages[port.storage], nbytes=_nbytes(port), image=image)


def _shape(port: Port) -> tuple[int, ...]:
    return tuple(evaluate_size(size, {}) for size in port.shape)


def _nbytes(port: Port) -> int:
    return math.prod(_shape(port)) * as_dtype(port.dtype).bytes


def _numbered(name: str) -> Iterable[str]:
    return itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))


def _fresh(candidates: Iterable[str], taken: Container[str]) -> str:
    return next(name for name in candidates if name not in taken)
