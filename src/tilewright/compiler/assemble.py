"""Puts a graph's compiled stages together as a Plan: storages, launches and constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from tilewright.codegen.llvm import host_for
from tilewright.codegen.sizes import to_size
from tilewright.compiler.arena import Life, share_slots
from tilewright.compiler.bounds import DeviceSizes
from tilewright.compiler.constants import ConstantPool
from tilewright.compiler.stages import Location, Stage
from tilewright.compiler.work import bytes_moved, flops
from tilewright.graph import Graph, Value
from tilewright.graph.effects import Effects
from tilewright.graph.nodes import producers, typical
from tilewright.ir import Buffer, Dim, Function, Var, as_dim
from tilewright.ir.shapes import product, size_vars
from tilewright.kernels.recipe import Dense, Launched, Repeated, Routine
from tilewright.ops.assertions import assertion
from tilewright.runtime.plan import (
    Assertion,
    Check,
    Copy,
    Image,
    Kernel,
    Launch,
    LibraryCall,
    Loop,
    Plan,
    Pointer,
    Port,
    Step,
    Storage,
    View,
    Write,
)
from tilewright.runtime.sizes import Size
from tilewright.target.placement import Placement


def assemble(
    graph: Graph,
    effects: Effects,
    stages: Sequence[Stage],
    compiled: Mapping[tuple[str, Function], Kernel],
    placement: Placement,
    device_of: Callable[[Value], str],
    pool: ConstantPool,
    sizes: DeviceSizes,
) -> Plan:
    """Its constants are only placed in the `pool`, which may serve other subgraphs too."""
    parts = _Parts(compiled, pool, sizes)
    given = graph.inputs[:-1] if effects.draws else graph.inputs
    inputs = tuple(parts.port("input", x.name, x, device_of(x)) for x in given)
    if effects.draws:
        keys = graph.inputs[-1]
        parts.port("keys", keys.name, keys, device_of(keys))
    named = list(zip(graph.output_names, graph.outputs, strict=True))[effects.assertions :]
    outputs = tuple(parts.port("output", name, y, device_of(y)) for name, y in named)
    writes = parts.write_sizes(stages)
    parts.allocate(stages)
    checks = tuple(Check(parts.size(each.condition), each.message) for each in graph.requires)
    steps = tuple(map(parts.step, stages))
    shown = {size for port in inputs for size in port.shape}
    numbers = [Port(name, "int64", (), -1, name) for name in parts.symbols if name not in shown]
    return Plan(
        target=str(placement),
        host=host_for(placement.host, [function for device, function in compiled if device == "cpu"]),
        inputs=(*inputs, *numbers),
        outputs=outputs,
        checks=checks,
        storages=tuple(parts.storages),
        kernels=tuple(parts.kernels.values()),
        body=(*writes, *steps),
        constants=np.empty(0, np.uint8),
    )


class _Parts:
    """Memory goes by its owner and its device, since each device that reads a constant holds it."""

    def __init__(self, compiled: Mapping[tuple[str, Function], Kernel], pool: ConstantPool, sizes: DeviceSizes) -> None:
        self.symbols: dict[str, None] = {}
        """Those that it has met. One that no input's shape shows must be given as a number."""
        self._counters: set[Var] = set()
        self.storages: list[Storage] = []
        self.kernels = {(kernel.device, kernel.name): kernel for kernel in compiled.values()}
        positions = {key: number for number, key in enumerate(self.kernels)}
        self._kernel_numbers = {key: positions[kernel.device, kernel.name] for key, kernel in compiled.items()}
        self._numbers: dict[Hashable, int] = {}
        self._names: dict[Hashable, str] = {}
        self._pool, self._sizes = pool, sizes
        self._from_named: dict[Value, bool] = {}

    def port(self, kind: Literal["input", "output", "keys"], name: str, value: Value, device: str) -> Port:
        self._names[value] = name
        nbytes = product([*value.shape, value.dtype.bytes])
        self._add((value, device), Storage(kind, self._room(nbytes, device), device))
        return Port(name, value.dtype, tuple(map(self.size, value.shape)), self._numbers[value, device])

    def write_sizes(self, stages: Sequence[Stage]) -> list[Write]:
        """Gives each GPU whose kernels read sizes a storage for them, which nothing shares."""
        place, writes = self._sizes.location, []
        touched = (each for stage in stages for each in _touched(stage)) if self._sizes.held else ()
        for device in dict.fromkeys(device for location, device in touched if location.owner is place.owner):
            self._add((place.owner, device), Storage("temporary", self.size(place.nbytes), device))
            view = View(self._pointer(place, device), place.dtype, tuple(map(self.size, place.shape)))
            writes.append(Write(view, tuple(map(self.size, self._sizes.held))))
        return writes

    def allocate(self, stages: Sequence[Stage]) -> None:
        """Gives a storage to each constant and each temporary."""
        lives: dict[tuple[str, Hashable], dict[Hashable, Life]] = {}
        images: dict[Hashable, Image] = {}
        for step, stage in enumerate(stages):
            for location, device in _touched(stage):
                owner, key, image = location.owner, (location.owner, device), location.image
                if key in self._numbers:
                    continue
                if isinstance(owner, Value) and owner.is_constant:
                    nbytes = typical(location.nbytes)
                    self._add(key, Storage("constant", nbytes, device, self._pool.place(owner, nbytes), image))
                    continue
                pool = lives.setdefault((device, image and _image_pool(image)), {})
                pool.setdefault(key, Life(key, location.nbytes, step, step)).last = step
                images.update({key: image} if image else {})
        for (device, _), pool in lives.items():
            slots, sizes = share_slots(pool.values())
            self._numbers.update((key, len(self.storages) + slot) for key, slot in slots.items())
            self.storages += [Storage("temporary", self._room(size, device), device) for size in sizes]
        for user, image in images.items():
            storage = self.storages[self._numbers[user]]
            self.storages[self._numbers[user]] = replace(storage, image=image.union(storage.image or image))

    def step(self, stage: Stage) -> Step:
        group, written = stage.group, {location.owner for location in stage.results}
        inner = {location.owner for part in stage.preparation for location in part.results}
        reads, temporaries = [], []
        for location, device in _touched(stage):
            owner = location.owner
            if not isinstance(owner, Value) or owner in inner:
                temporaries.append((location, device))
            elif owner not in written and self._is_the_users(owner):
                reads.append((location, device))
        preparing = [launch for part in stage.preparation for launch in self._launches(part)]
        return Step(
            stage.recipe.family if stage.recipe else "transfer",
            tuple(dict.fromkeys(name for node in group.nodes for name in node.origin)),
            (*preparing, *self._launches(stage)),
            self.size(as_dim(flops(group) - stage.recipe.spared_flops) if stage.recipe else 0),
            self.size(bytes_moved(group)),
            reads=self._tensors(reads),
            writes=self._tensors((location, stage.device) for location in stage.results),
            temporaries=self._tensors(temporaries),
            preparing=len(preparing),
        )

    def _launches(self, stage: Stage) -> list[Launch | Copy | LibraryCall | Loop]:
        if stage.recipe is None:
            (source, origin), (result, destination) = _touched(stage)
            return [Copy(self._pointer(result, destination), self._pointer(source, origin), self.size(result.nbytes))]

        def argument(param: Buffer | Var) -> Pointer | Size:
            return self.size(param) if isinstance(param, Var) else self._pointer(stage.locations[param], stage.device)

        def view(array: Dense) -> View:
            start = self._pointer(stage.locations[array.buffer], stage.device)
            return View(start, array.buffer.dtype, tuple(map(self.size, array.shape)))

        def launch(function: Function) -> Launch:
            kernel, arguments = self._kernel_numbers[stage.device, function], tuple(map(argument, function.params))
            anchor = stage.group.anchor
            if anchor.op is assertion:
                return Assertion(kernel, arguments, anchor.attrs["message"])
            return Launch(kernel, arguments)

        def record(each: Launched) -> Launch | LibraryCall | Loop:
            if isinstance(each, Repeated):
                self._counters.add(each.symbol)
                return Loop(each.symbol.name, self.size(each.count), tuple(map(launch, each.body)))
            if isinstance(each, Routine):
                return LibraryCall(each.library, each.name, tuple(map(view, each.arrays)), each.options)
            return launch(each)

        return list(map(record, stage.recipe.launches))

    def _tensors(self, located: Iterable[tuple[Location, str]]) -> tuple[Port, ...]:
        ports = {}
        for location, device in located:
            name, key = self._names.setdefault(location.owner, f"%{len(self._names)}"), (location.owner, device)
            shape = tuple(map(self.size, location.shape))
            ports[key] = Port(name, location.dtype, shape, self._numbers[key], scope=location.scope)
        return tuple(ports.values())

    def _is_the_users(self, value: Value) -> bool:
        """False for a constant that owes nothing to a named one, such as a table of indices."""
        if not value.is_constant or value.node is None:
            return bool(value.name) or not value.is_constant
        for node in producers([value], self._from_named.__contains__):
            named = any(x.name or self._from_named.get(x) for x in node.operands)
            self._from_named.update(dict.fromkeys(node.outputs, named))
        return self._from_named[value]

    def _pointer(self, location: Location, device: str) -> Pointer:
        return Pointer(self._numbers[location.owner, device], self.size(location.offset))

    def _room(self, nbytes: Dim, device: str) -> Size:
        return self.size(nbytes if device == "cpu" else self._sizes.room(nbytes))

    def _add(self, key: Hashable, storage: Storage) -> None:
        self._numbers[key] = len(self.storages)
        self.storages.append(storage)

    def size(self, dim: Dim) -> Size:
        names = {var: var.name for var in size_vars([dim])}
        self.symbols.update((name, None) for var, name in names.items() if var not in self._counters)
        return to_size(as_dim(dim), names)


def _image_pool(image: Image) -> Hashable:
    """A shared image is as tall and as wide as any of its users, so only those of like proportions share one."""
    return image.dtype, round(math.log(image.height / image.width, 8))


def _touched(stage: Stage) -> list[tuple[Location, str]]:
    """All that a stage reads or writes, each with its device."""
    device = stage.device if stage.recipe else stage.group.anchor.attrs["source"]
    read = [(location, device) for part in (stage, *stage.preparation) for location in part.locations.values()]
    return read + [(location, stage.device) for location in stage.results]
