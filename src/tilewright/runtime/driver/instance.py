"""Runs the native driver from Python, and does what it returns for."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.callbacks import FUNCTIONS
from tilewright.runtime.device import Download, Memory, StrayAccess, download, host_memory, transfer
from tilewright.runtime.driver import layout
from tilewright.runtime.driver.bytecode import (
    Bytecode,
    Call,
    Exit,
    Failure,
    Fault,
    Launches,
    OnObjects,
    Timed,
    Transfer,
    Visited,
)
from tilewright.runtime.driver.jobs import LaunchQueue
from tilewright.runtime.driver.memories import Memories
from tilewright.runtime.driver.objects import Objects
from tilewright.runtime.loaded import LoadedPlan
from tilewright.runtime.plan import Assign, LibraryCall, PythonCall, Scalar, View
from tilewright.runtime.sizes import evaluate_size
from tilewright.runtime.vendors import LIBRARIES


@dataclass
class Trace:
    """For each step: its seconds in one run, and the symbols at each time that it was reached."""

    seconds: list[float]
    visits: list[list[Mapping[str, int]]] = field(init=False)

    def __post_init__(self) -> None:
        self.visits = [[] for _ in self.seconds]


class Instance:
    """One copy of a program's words, with the memory that they refer to. One thread at a time may use it.

    `fixed` has the memory of the storages that the bytecode was told are so.
    """

    def __init__(self, loaded: LoadedPlan, bytecode: Bytecode, threads: int, fixed: Mapping[int, Memory]) -> None:
        self._loaded, self.bytecode, self._drive = loaded, bytecode, loaded.pools.drive
        self._threads = threads if bytecode.functions else 1
        self.words = words = (ctypes.c_int64 * len(bytecode.words)).from_buffer_copy(bytecode.words)
        self._address = ctypes.addressof(words)
        words[layout.CODE], words[layout.RUN_JOB] = bytecode.code.buffer_info()[0], loaded.pools.run_job
        words[layout.THREADS] = threads
        for kernel, word in bytecode.functions:
            assert loaded.cpu_program is not None
            words[word] = loaded.cpu_program.address(kernel)
        self.symbols = _Symbols(bytecode.symbols, words)
        self.held_sizes = _Symbols(bytecode.held_sizes, words)
        self.memories = Memories(loaded, bytecode, words, fixed)
        self.objects = Objects(bytecode.plan, self.memories)
        self.queue = LaunchQueue(loaded, bytecode, self.memories)
        self._gpu_arenas = {
            words[bytecode.tensors[storage] + layout.BLOCK]
            for exit in bytecode.exits
            if isinstance(exit, Launches)
            for storage in exit.temporaries
        }
        self.moves = 0
        """How often a GPU's arena has moved, after which no earlier job is of use."""
        self._trace: Trace | None = None
        self.enter(bytecode.entries.setup)

    def enter(self, start: int, results: Sequence[Download] = ()) -> None:
        """Runs from one of the entries, and downloads `results`. With none, a GPU may still be at work afterwards."""
        number = self._drive(self._address, self._threads, start)
        if number == layout.DONE and not results:
            return
        try:
            while number != layout.DONE:
                self._serve(number)
                number = self._drive(self._address, self._threads, self.words[layout.RESUME])
            self._flush(results)
        finally:
            self.queue.discard()

    def run(self, ports: Sequence[Memory] = (), results: Sequence[Download] = ()) -> None:
        """For a Plan that leaves no results in variables."""
        self.memories.begin(ports)
        try:
            self.enter(self.bytecode.entries.run, results)
        finally:
            self.memories.end()

    def trace(self, ports: Sequence[Memory] = ()) -> Trace:
        longest = max([len(exit.steps) for exit in self.bytecode.exits if isinstance(exit, Timed)], default=0)
        trace = self._trace = Trace([0.0] * len(self.bytecode.plan.steps))
        self._stamps = (ctypes.c_long * (2 * longest + 2))()
        self.words[layout.TIMES] = ctypes.addressof(self._stamps)
        try:
            self.run(ports)
        finally:
            self.words[layout.TIMES], self._trace = 0, None
        return trace

    def _flush(self, results: Sequence[Download] = ()) -> None:
        if not self.queue.waiting:
            download(results)
        elif self._trace:
            self.queue.time(self._trace.seconds)
        else:
            self.queue.flush(results)

    def _serve(self, number: int) -> None:
        words = self.words
        exit = self.bytecode.exit(number) if number >= layout.FIRST_EXIT else None
        if isinstance(exit, Launches):
            if exit.device != self.queue.device:
                self._flush()
            values = ctypes.string_at(self._address + 8 * exit.words.start, 8 * len(exit.words))
            self.queue.add(number, exit, values)
            return
        self._flush()
        if number == layout.MEMORY:
            if words[layout.WANTED_BLOCK] in self._gpu_arenas:
                self.queue.forget()
                self.moves += 1
            self.memories.grow(words[layout.WANTED_BLOCK], words[layout.WANTED_BYTES], words[layout.KEPT_BYTES])
        elif self._trace and isinstance(exit, Transfer | Call) and exit.step is not None:
            start = time.perf_counter()
            self._do(exit)
            for device in self._loaded.devices.values():
                device.synchronize()
            self._trace.seconds[exit.step] += time.perf_counter() - start
        elif exit is not None:
            self._do(exit)

    def _do(self, exit: Exit) -> None:
        words, plan = self.words, self.bytecode.plan
        match exit:
            case Transfer(_, destination, source, nbytes):
                count = words[nbytes]
                content = self.memories.at(source, count) if source else host_memory(np.zeros(count, np.uint8))
                transfer(self.memories.at(destination, count), content)
            case Call(_, call):
                self._call(call)
            case OnObjects(Assign() as assign):
                self.objects.assign(assign)
            case OnObjects(op, where) if not isinstance(op, Assign):
                try:
                    self.objects.apply(op, self.symbols)
                except Error as error:
                    raise Error(f"{where}{error}") from None
            case Failure(_, details):
                raise Error("".join(part if isinstance(part, str) else str(words[part]) for part in details))
            case Fault(step, launch, word) if words[word] > 1:
                stray = StrayAccess(0, plan.kernels[launch.kernel], words[word])
                raise Error(f"{stray}, while computing {plan.steps[step].label}")
            case Fault(step):
                raise Error(plan.steps[step].fault)
            case Timed(steps) if self._trace:
                stamps = [self._stamps[2 * n] * 10**9 + self._stamps[2 * n + 1] for n in range(len(steps) + 1)]
                for step, (start, end) in zip(steps, itertools.pairwise(stamps), strict=True):
                    self._trace.seconds[step] += (end - start) * 1e-9
            case Visited(steps) if self._trace:
                symbols = dict(self.symbols)
                for step in steps:
                    self._trace.visits[step].append(symbols)

    def _call(self, call: PythonCall | LibraryCall) -> None:
        if isinstance(call, LibraryCall):
            LIBRARIES[call.library].run(call.routine, list(map(self._array, call.arrays)), call.options)
        elif call.function in FUNCTIONS:
            FUNCTIONS[call.function](*map(self._argument, call.arguments))
        else:
            raise Error(f"no function is registered under the name '{call.function}'")

    def _array(self, view: View) -> Array:
        memory = self.memories.of(view.start.storage).view(evaluate_size(view.start.offset, self.symbols))
        shape = [max(0, evaluate_size(size, self.symbols)) for size in view.shape]
        return Array(memory, (memory.nbytes,), as_dtype("uint8")).view(shape, view.dtype)

    def _argument(self, argument: View | Scalar | float | str) -> Array | float | str:
        if isinstance(argument, View):
            return self._array(argument)
        if not isinstance(argument, Scalar):
            return argument
        word, dtype = evaluate_size(argument.word, self.symbols), as_dtype(argument.dtype)
        if dtype.is_float:
            return np.array(word, f"i{dtype.bytes}").view(dtype.numpy).item()
        return word % 2**64 if dtype.kind == "uint" else word


class _Symbols(Mapping[str, int]):
    """Their values as they are now."""

    def __init__(self, places: Mapping[str, int], words: ctypes.Array[ctypes.c_int64]) -> None:
        self._places, self._words = places, words

    def __getitem__(self, name: str) -> int:
        return self._words[self._places[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
