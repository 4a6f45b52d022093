"""Builds a Plan with control flow from straight Plans, its subgraphs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.runtime.plan import (
    Allocate,
    Assign,
    Branch,
    Copy,
    Define,
    Item,
    Kernel,
    Loop,
    Plan,
    Pointer,
    Port,
    Read,
    Step,
    Storage,
    View,
    Write,
)
from tilewright.runtime.relocate import Relocation
from tilewright.runtime.sizes import Size


@dataclass(frozen=True)
class Known:
    """An integer or a truth value that needs no tensor."""

    value: int


@dataclass(frozen=True)
class Body:
    """What a loop repeats. Integers are storages.

    The items take the number of the `iteration`, unless they have no use for it, and the `carried` values. They leave
    whether the loop `goes_on`, and the `results` that it carries to the next iteration.
    """

    iteration: int | None
    carried: Sequence[int]
    items: Sequence[Item]
    goes_on: int | Known
    results: Sequence[int]


class Linker:
    """`device` is the kind on which tensors stay between subgraphs."""

    def __init__(self, device: str) -> None:
        self._device = device
        self.storages: list[Storage] = []
        self.kernels: list[Kernel] = []
        self._kernel_numbers: dict[tuple[str, str], int] = {}
        self._constants: dict[Storage, int] = {}
        self._serials = itertools.count()

    def add(self, storage: Storage) -> int:
        self.storages.append(storage)
        return len(self.storages) - 1

    def variable(self, is_object: bool = False) -> int:
        return self.add(Storage("object" if is_object else "variable", 0, self._device))

    def input(self, port: Port) -> Port:
        """The port, with a storage of its own."""
        if port.sequence or port.optional:
            return replace(port, storage=self.variable(is_object=True))
        return replace(port, storage=self.add(Storage("input", port.nbytes, self._device)))

    def subgraph(self, plan: Plan, inputs: Sequence[int], outputs: Sequence[int], constants: int = 0) -> list[Item]:
        """Items that do what `plan` does, on those storages. Its constants begin at that offset in the whole's."""
        ports = [port for port in plan.inputs if not port.symbol]
        outer = {port.storage: n for port, n in zip((*ports, *plan.outputs), (*inputs, *outputs), strict=True)}
        numbers = [self._storage(storage, outer.get(n), constants) for n, storage in enumerate(plan.storages)]

        def transfers(ports: Sequence[Port], inwards: bool) -> list[Step]:
            """For those that the subgraph has on another device."""
            moved = [(port, Pointer(numbers[port.storage]), Pointer(outer[port.storage])) for port in ports]
            copies = [Copy(a, b, x.nbytes) if inwards else Copy(b, a, x.nbytes) for x, a, b in moved if a != b]
            return [Step("transfer", (), (copy,), nbytes=copy.nbytes) for copy in copies]

        kernels = list(map(self._kernel, plan.kernels))
        body = Relocation(kernels.__getitem__, lambda number: Pointer(numbers[number])).each(plan.body)
        allocations = [Allocate(replace(port, storage=outer[port.storage])) for port in plan.outputs]
        return [*plan.checks, *allocations, *transfers(ports, True), *body, *transfers(plan.outputs, False)]

    def branch(
        self, condition: int, outputs: Sequence[int], arms: Sequence[tuple[Sequence[Item], Sequence[int]]], node: str
    ) -> list[Item]:
        """Each of the two arms is its items and its results."""
        then, otherwise = ((*items, Assign(tuple(outputs), tuple(results))) for items, results in arms)
        reading, holds = self._scalar(condition, "bool")
        return [*reading, Branch(holds, then, otherwise, node)]

    def loop(
        self, count: int | Known, starts: int | Known, first: Sequence[int], body: Body, last: Sequence[int], node: str
    ) -> list[Item]:
        """The carried values are `first` before it, and `last` after it."""
        iteration = self._symbol()
        before, most = self._scalar(count, "int64")
        start, condition = self._scalar(starts, "bool")
        items, carried = list(body.items), tuple(body.carried)
        if body.iteration is not None:
            number = Port("iteration", "int64", (), body.iteration)
            items[:0] = [Allocate(number), Write(View(Pointer(number.storage), number.dtype, ()), (iteration,))]
        if body.goes_on != Known(1):
            reading, goes_on = self._scalar(body.goes_on, "bool")
            items += reading
            flag = self._symbol()
            start.append(Define(flag, condition))
            items.append(Define(flag, goes_on))
            condition = flag
        loop = Loop(iteration, most, (*items, Assign(carried, tuple(body.results))), condition, node)
        return [*before, *start, Assign(carried, tuple(first)), loop, Assign(tuple(last), carried)]

    def _scalar(self, source: int | Known, dtype: str) -> tuple[list[Item], Size]:
        if isinstance(source, Known):
            return [], source.value
        symbol = self._symbol()
        return [Read((symbol,), Pointer(source), dtype)], symbol

    def _symbol(self) -> str:
        return f"#control{next(self._serials)}"

    def _storage(self, storage: Storage, outer: int | None, constants: int) -> int:
        if outer is not None:
            return outer if storage.device == self._device else self.add(replace(storage, kind="temporary"))
        if storage.kind != "constant":
            return self.add(storage)
        storage = replace(storage, offset=constants + storage.offset)
        if storage not in self._constants:
            self._constants[storage] = self.add(storage)
        return self._constants[storage]

    def _kernel(self, kernel: Kernel) -> int:
        if (kernel.device, kernel.name) not in self._kernel_numbers:
            self._kernel_numbers[kernel.device, kernel.name] = len(self.kernels)
            self.kernels.append(kernel)
        return self._kernel_numbers[kernel.device, kernel.name]
