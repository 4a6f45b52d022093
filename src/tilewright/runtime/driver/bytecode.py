"""A Plan as the native driver takes it, and the exits at which the driver returns to its caller."""

from __future__ import annotations

import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tilewright.runtime.driver import layout
from tilewright.runtime.plan import Assign, Kernel, Launch, LibraryCall, Plan, PythonCall, SequenceOp


@dataclass(frozen=True)
class Failure:
    """The run can't go on. `details` say the same as `message`, with the numbers of the words to put in."""

    message: str
    details: tuple[str | int, ...]


@dataclass(frozen=True)
class Fault:
    """A CPU's kernel has set its fault word."""

    step: int
    launch: Launch
    word: int


@dataclass(frozen=True)
class Launches:
    """Consecutive launches on a GPU, each with the number of its step. All their values lie in `words`.

    Those begin with the address and the bytes of each temporary. Then each launch has its grid, its block, its shared
    bytes and its arguments, of which a pointer is the offset in its storage.
    """

    device: str
    launches: tuple[tuple[int, Launch], ...]
    words: range
    temporaries: tuple[int, ...]
    moving: tuple[int, ...]
    """The storages that may lie elsewhere each time: inputs, outputs and variables."""


class Place(NamedTuple):
    """The word that holds an address. On a GPU, `tensor` is the one that the address lies in."""

    address: int
    device: str = "cpu"
    tensor: int = 0


@dataclass(frozen=True)
class Transfer:
    """Copies bytes to or from a GPU. With no source, it writes zeros."""

    step: int | None
    destination: Place
    source: Place | None
    nbytes: int


@dataclass(frozen=True)
class Call:
    step: int
    call: PythonCall | LibraryCall


@dataclass(frozen=True)
class OnObjects:
    """`where` is what an error's message begins with."""

    item: SequenceOp | Assign
    where: str


@dataclass(frozen=True)
class Timed:
    """When tracing: a job of the CPU has run, whose launches belong to these steps."""

    steps: tuple[int, ...]


@dataclass(frozen=True)
class Visited:
    """When tracing: these steps have run."""

    steps: range


Exit: TypeAlias = Failure | Fault | Launches | Transfer | Call | OnObjects | Timed | Visited


class Block(NamedTuple):
    """Memory that the driver asks its caller for."""

    word: int
    device: str


@dataclass(frozen=True)
class Entries:
    """Positions in the code. From each, the driver runs until it is DONE."""

    setup: int
    """Once, when the fixed storages and the kernels have their addresses."""
    prepare: int
    """For new values of the inputs' symbols, or for each run with state. Checks them, and finds the outputs' shapes."""
    run: int
    """When the inputs and the outputs have their addresses."""
    commit: int
    """After a run with no error, to make its next state the current one."""
    reset: int
    """To forget the state."""


@dataclass(frozen=True)
class Bytecode:
    """Callers share the code, and each has a copy of the words. Other integers here are the numbers of words."""

    plan: Plan
    code: array.array[int]
    words: array.array[int]
    entries: Entries
    exits: Sequence[Exit]
    symbols: Mapping[str, int]
    tensors: Mapping[int, int]
    """By storage, for those that are used."""
    functions: Sequence[tuple[Kernel, int]]
    """Where the address of each CPU kernel goes."""
    blocks: Sequence[Block]
    homes: Mapping[int, int]
    """By variable, the block that it claims if that is free."""
    output_shapes: Mapping[int, Sequence[int]]
    """By storage, for the outputs that the caller allocates."""
    has_state: Sequence[int]
    """For each state, whether it has a value yet."""
    held_sizes: Mapping[str, int]
    """The symbols in the states' shapes, as they were when those last changed."""

    def exit(self, number: int) -> Exit:
        return self.exits[number - layout.FIRST_EXIT]
