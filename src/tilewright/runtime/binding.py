"""A Plan's steps, made ready to run for known sizes and memory."""

from __future__ import annotations

import abc
import copy
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.callbacks import FUNCTIONS
from tilewright.runtime.cpu.program import Scratch
from tilewright.runtime.device import Argument, Device, Memory, Program, StrayAccess, target_device, transfer
from tilewright.runtime.plan import Copy, Launch, LibraryCall, Plan, Pointer, PythonCall, Repeat, Scalar, View
from tilewright.runtime.resizing import Resizer
from tilewright.runtime.sizes import evaluate_size
from tilewright.runtime.vendors import LIBRARIES

_Symbols = Mapping[str, int]


class LoadedPlan:
    """A Plan's kernels on their devices. `devices` says which of a kind to use, if not the first."""

    def __init__(self, plan: Plan, devices: Iterable[Device] = ()) -> None:
        self.plan = plan
        chosen = {device.kind: device for device in devices}
        kinds = dict.fromkeys(
            [kernel.device for kernel in plan.kernels] + [storage.device for storage in plan.storages]
        )
        self.devices = {kind: (chosen.get(kind) or target_device(plan.target, kind)).require() for kind in kinds}
        libraries = [LIBRARIES[name] for name in plan.libraries]
        for library in libraries:
            library.require(self.devices[library.kind])
        self.programs: dict[str, Program] = {}
        for kind, device in self.devices.items():
            if kernels := [kernel for kernel in plan.kernels if kernel.device == kind]:
                self.programs[kind] = device.load(kernels, plan.host)
                self.programs[kind].uses_graphs = not libraries  # their calls leave only short runs of launches


class Binding:
    """Consecutive launches on one device are one job, which on a CPU is one native call.

    `memories` has one for each storage. Those whose numbers are in `ports` are given anew for each run, in that order,
    and are not kept alive between runs. One thread at a time may use a binding, or any that share its `scratch`.
    It runs all of the Plan's steps, or only `steps`.
    """

    def __init__(
        self,
        loaded: LoadedPlan,
        symbols: _Symbols,
        memories: Sequence[Memory],
        ports: Sequence[int],
        scratch: Scratch,
        steps: range | None = None,
    ) -> None:
        plan = self._plan = loaded.plan
        self._ports = {storage: place for place, storage in reversed(list(enumerate(ports)))}
        self._fixed = {number: memory for number, memory in enumerate(memories) if number not in self._ports}
        self._tasks: list[_Task] = []
        steps = range(len(plan.steps)) if steps is None else steps
        items = [(n, *item) for n in steps for item in _unrolled(plan.steps[n].launches, symbols)]
        self._repeats = any(isinstance(item, Repeat) for n in steps for item in plan.steps[n].launches)

        def device_of(item: tuple[int, Any, _Symbols]) -> str | None:
            return plan.kernels[item[1].kernel].device if isinstance(item[1], Launch) else None

        for kind, run in itertools.groupby(items, device_of):
            if kind is None:
                self._tasks += [_HostTask(*item, self._fixed, self._ports, loaded.devices.values()) for item in run]
            else:
                self._tasks.append(_Launches(plan, loaded.programs[kind], list(run), memories, self._ports, scratch))

    def resized(self, symbols: _Symbols, memories: Sequence[Memory]) -> Binding | None:
        """A binding for other sizes, made far sooner than a new one; or None, unless all is one job.

        The caller keeps the memories alive.
        """
        if self._repeats or len(self._tasks) != 1 or not isinstance(task := self._tasks[0], _Launches):
            return None
        if (launches := task.resized(symbols, memories)) is None:
            return None
        other = copy.copy(self)
        other._fixed, other._tasks = {}, [launches]
        return other

    def run(self, ports: Sequence[Memory]) -> None:
        """Work on a GPU may still be under way when this returns."""
        for task in self._tasks:
            faulted = task.run(ports)
            if faulted is not None:
                raise Error(self._plan.steps[faulted].fault)

    def time_steps(self, ports: Sequence[Memory]) -> list[float]:
        """The seconds that each step takes in one run."""
        seconds = [0.0] * len(self._plan.steps)
        for task in self._tasks:
            for step, duration in task.time(ports):
                seconds[step] += duration
        return seconds


def _unrolled(items: Iterable[Any], symbols: _Symbols) -> Iterator[tuple[Any, _Symbols]]:
    for item in items:
        if isinstance(item, Repeat):
            for iteration in range(evaluate_size(item.count, symbols)):
                yield from _unrolled(item.body, {**symbols, item.symbol: iteration})
        else:
            yield item, symbols


class _Task(abc.ABC):
    @abc.abstractmethod
    def run(self, ports: Sequence[Memory]) -> int | None:
        """Gives the step that met an index out of range or a failed assertion, if any did."""

    @abc.abstractmethod
    def time(self, ports: Sequence[Memory]) -> Iterable[tuple[int, float]]:
        """Steps, each with seconds that were spent on it."""


class _Launches(_Task):
    def __init__(
        self,
        plan: Plan,
        program: Program,
        launches: Sequence[tuple[int, Launch, _Symbols]],
        memories: Sequence[Memory],
        ports: Mapping[int, int],
        scratch: Scratch,
    ) -> None:
        self._plan, self._steps = plan, [step for step, _, _ in launches]
        self._launches = [launch for _, launch, _ in launches]
        self._resizer: Resizer | None = None
        self._uses: list[tuple[int, int, int]] = []
        self._offsets: list[int] = []
        calls = []
        for number, (_, launch, symbols) in enumerate(launches):
            arguments: list[Argument] = []
            for position, argument in enumerate(launch.arguments):
                if not isinstance(argument, Pointer):
                    arguments.append(evaluate_size(argument, symbols))
                    continue
                whole, offset = memories[argument.storage], evaluate_size(argument.offset, symbols)
                arguments.append(whole.view(offset) if offset else whole)
                if argument.storage in ports:
                    self._uses.append((number, position, ports[argument.storage]))
                    self._offsets.append(offset)
            calls.append((plan.kernels[launch.kernel], arguments))
        self._job = program.job(calls, scratch.threads, scratch)

    def resized(self, symbols: _Symbols, memories: Sequence[Memory]) -> _Launches | None:
        self._resizer = self._resizer or Resizer(self._launches, self._plan.kernels, [use[:2] for use in self._uses])
        if (resized := self._resizer.resize(self._job, symbols, memories)) is None:
            return None
        other = copy.copy(self)
        other._job, other._offsets = resized
        return other

    def _attach(self, ports: Sequence[Memory]) -> None:
        point = self._job.point
        for (launch, position, port), offset in zip(self._uses, self._offsets, strict=True):
            point(launch, position, ports[port].view(offset) if offset else ports[port])

    def run(self, ports: Sequence[Memory]) -> int | None:
        self._attach(ports)
        try:
            faulted = self._job.run()
        except StrayAccess as stray:
            raise Error(f"{stray}, while computing {self._plan.steps[self._steps[stray.launch]].label}") from None
        return None if faulted is None else self._steps[faulted]

    def time(self, ports: Sequence[Memory]) -> Iterable[tuple[int, float]]:
        self._attach(ports)
        return zip(self._steps, self._job.time(), strict=True)


class _HostTask(_Task):
    """What Python itself does."""

    def __init__(
        self,
        step: int,
        item: Copy | PythonCall | LibraryCall,
        symbols: _Symbols,
        fixed: Mapping[int, Memory],
        ports: Mapping[int, int],
        devices: Iterable[Device],
    ) -> None:
        self._step, self._item, self._symbols = step, item, symbols
        self._fixed, self._ports, self._devices = fixed, ports, devices

    def run(self, ports: Sequence[Memory]) -> None:
        item = self._item
        if isinstance(item, Copy):
            nbytes = max(0, evaluate_size(item.nbytes, self._symbols))
            transfer(self._memory(item.destination, ports), self._memory(item.source, ports).view(0, nbytes))
        elif isinstance(item, LibraryCall):
            LIBRARIES[item.library].run(item.routine, [self._argument(x, ports) for x in item.arrays], item.options)
        elif item.function in FUNCTIONS:
            FUNCTIONS[item.function](*(self._argument(argument, ports) for argument in item.arguments))
        else:
            raise Error(f"no function is registered under the name '{item.function}'")

    def time(self, ports: Sequence[Memory]) -> Iterable[tuple[int, float]]:
        start = time.perf_counter()
        self.run(ports)
        for device in self._devices:
            device.synchronize()
        return [(self._step, time.perf_counter() - start)]

    def _memory(self, pointer: Pointer, ports: Sequence[Memory]) -> Memory:
        whole = self._fixed.get(pointer.storage) or ports[self._ports[pointer.storage]]
        return whole.view(evaluate_size(pointer.offset, self._symbols))

    def _argument(self, argument: View | Scalar | float | str, ports: Sequence[Memory]) -> Any:
        if isinstance(argument, View):
            memory = self._memory(argument.start, ports)
            shape = [max(0, evaluate_size(size, self._symbols)) for size in argument.shape]
            return Array(memory, (memory.nbytes,), as_dtype("uint8")).view(shape, argument.dtype)
        if isinstance(argument, Scalar):
            word, dtype = evaluate_size(argument.word, self._symbols), as_dtype(argument.dtype)
            return np.array(word, f"i{dtype.bytes}").view(dtype.numpy).item() if dtype.is_float else word
        return argument
