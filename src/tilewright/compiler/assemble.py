"""Puts a graph's compiled groups together as a Plan: storages, launches and constants."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.codegen.llvm import compile_host
from tilewright.codegen.sizes import to_size
from tilewright.compiler.arena import Life, share_slots
from tilewright.compiler.work import bytes_moved, flops
from tilewright.graph import Graph, Value
from tilewright.graph.constants import constant_array
from tilewright.graph.fusion import Group
from tilewright.graph.layout import Layout
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Dim, Function, Var, as_dim
from tilewright.ir.shapes import product, size_vars
from tilewright.kernels.fused import Recipe
from tilewright.runtime import memory
from tilewright.runtime.plan import Check, Kernel, Launch, Plan, Pointer, Port, Step, Storage
from tilewright.runtime.sizes import Size
from tilewright.target import CpuTarget, Target


@dataclass(frozen=True)
class _Location:
    """`offset` bytes into the `nbytes` that belong to `owner`: a value, or a temporary of one step."""

    owner: Hashable
    nbytes: Dim
    offset: Dim = 0


def assemble(
    graph: Graph,
    layout: Layout,
    steps: Sequence[tuple[Group, Recipe]],
    compiled: Mapping[Function, Kernel],
    target: Target,
    report: Callable[[str, int, int], None],
) -> Plan:
    symbols = {var: var.name for var in size_vars(size for x in graph.inputs for size in x.shape)}
    device, host = ("cpu", target) if isinstance(target, CpuTarget) else (target.kind, target.host)
    storages: list[Storage] = []
    numbers: dict[Hashable, int] = {}

    def size(dim: Dim) -> Size:
        return to_size(as_dim(dim), symbols)

    def add_storage(owner: Hashable, storage: Storage) -> int:
        numbers[owner] = len(storages)
        storages.append(storage)
        return numbers[owner]

    def port(name: str, value: Value, storage: Storage) -> Port:
        return Port(name, value.dtype, tuple(map(size, value.shape)), add_storage(value, storage))

    inputs = tuple(port(x.name, x, Storage("input", size(_nbytes(x)), device)) for x in graph.inputs)
    named = zip(graph.output_names, graph.outputs, strict=True)
    outputs = tuple(port(name, y, Storage("output", size(_nbytes(y)), device)) for name, y in named)

    locations = [_locate(group, recipe, layout) for group, recipe in steps]
    lives: dict[Hashable, Life] = {}
    constants: dict[Value, int] = {}
    constant_bytes = 0
    for step, located in enumerate(locations):
        for location in located.values():
            owner = location.owner
            if owner in numbers:
                continue
            if isinstance(owner, Value) and owner.is_constant:
                constants[owner], nbytes = constant_bytes, typical(location.nbytes)
                add_storage(owner, Storage("constant", nbytes, device, constant_bytes))
                constant_bytes += memory.align(nbytes)
            else:
                lives.setdefault(owner, Life(owner, location.nbytes, step, step)).last = step
    slots, slot_sizes = share_slots(lives.values())
    numbers.update((owner, len(storages) + slot) for owner, slot in slots.items())
    storages += [Storage("temporary", size(nbytes), device) for nbytes in slot_sizes]

    kernels = {kernel.name: kernel for kernel in compiled.values()}
    kernel_numbers = {name: number for number, name in enumerate(kernels)}

    def make_step(group: Group, recipe: Recipe, located: Mapping[Buffer, _Location]) -> Step:
        def argument(param: Buffer | Var) -> Pointer | Size:
            if isinstance(param, Var):
                return size(param)
            return Pointer(numbers[located[param].owner], size(located[param].offset))

        launches = [Launch(kernel_numbers[compiled[f].name], tuple(map(argument, f.params))) for f in recipe.functions]
        names = tuple(dict.fromkeys(name for node in group.nodes for name in node.origin))
        return Step(recipe.family, names, tuple(launches), size(flops(group)), size(bytes_moved(group)))

    return Plan(
        target=str(target),
        host=compile_host(host),
        inputs=inputs,
        outputs=outputs,
        checks=tuple(Check(to_size(each.condition, symbols), each.message) for each in graph.requires),
        storages=tuple(storages),
        kernels=tuple(kernels.values()),
        steps=tuple(make_step(*step, located) for step, located in zip(steps, locations, strict=True)),
        constants=_write_constants(constants, constant_bytes, report),
    )


def _nbytes(value: Value) -> Dim:
    return product([*value.shape, value.dtype.bytes])


def _locate(group: Group, recipe: Recipe, layout: Layout) -> dict[Buffer, _Location]:
    """Where each buffer of a recipe is, for this group."""
    values, located = group.inputs + group.outputs, {}
    for buffer in dict.fromkeys(p for function in recipe.functions for p in function.params if isinstance(p, Buffer)):
        source = recipe.sources.get(buffer)
        if source is None:
            located[buffer] = _Location((group, buffer), as_dim(buffer.span * buffer.dtype.bytes))
        else:
            place = layout.place(source.prepare(values[source.slot]) if source.prepare else values[source.slot])
            located[buffer] = _Location(place.base, _nbytes(place.base), place.offset * buffer.dtype.bytes)
    return located


def _write_constants(offsets: Mapping[Value, int], nbytes: int, report: Callable[[str, int, int], None]) -> np.ndarray:
    """One at a time, from the model's file to their final order, so that the weights are never held twice."""
    block = memory.allocate(nbytes)
    for value, offset in offsets.items():
        report("packing weights", offset, nbytes)
        array = constant_array(value)
        np.copyto(block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape), array)
    return block
