"""The Plan: all that running a compiled model takes, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tilewright.runtime.sizes import Size, evaluate_size

THREADS = "#threads"
"""The symbol for how many CPU threads run the Plan."""


@dataclass(frozen=True)
class Kernel:
    """Compiled code. In its sizes, the symbol "0" stands for its first argument, "1" for the second, and so on.

    On a CPU, `code` is an object file that defines `void name(int64 *arguments, int64 task, void *scratch)`. The
    arguments come eight bytes each, after one word that the kernel sets if an index from data was out of range.

    On a GPU, `source` and `code` may hold other kernels too, and `code` is empty where the driver compiles `source`.
    After its own arguments, a kernel that checks indices takes a pointer to the 32-bit word that it sets.
    """

    name: str
    device: str
    """The kind of device: "cpu", "cuda", ..."""
    code: bytes
    grid: tuple[Size, ...]
    """How many tasks a CPU runs, or how many blocks a GPU runs along each axis."""
    block: tuple[Size, ...] = ()
    scratch_bytes: Size = 0
    """Memory for each CPU thread, or shared memory that the launch gives each GPU block."""
    checks_indices: bool = False
    source: bytes = b""
    arch: str = ""
    shared_bytes: int = 0
    """Shared memory that the code itself declares."""
    alignments: tuple[int, ...] = ()
    """For each argument of a GPU kernel, what its address must be a multiple of; zero for a scalar."""
    cluster: int = 1
    """How many blocks, side by side along x, run together and reach each other's shared memory."""
    starts_early: bool = False
    """Whether it may be launched while the kernel before it runs, since it waits for that one itself."""
    strays: tuple[str, ...] = ()
    """In checked mode, the access outside a buffer that each value of the fault word from 2 upwards stands for."""

    def evaluate(self, size: Size, arguments: Sequence[int]) -> int:
        """One of the kernel's sizes, for these arguments."""
        if isinstance(size, int):
            return size
        return evaluate_size(size, {str(position): value for position, value in enumerate(arguments)})


@dataclass(frozen=True)
class Image:
    """Pixels of four channels each. A tensor that is smaller lies in its corner."""

    dtype: str
    height: int
    width: int

    def union(self, other: Image) -> Image:
        return Image(self.dtype, max(self.height, other.height), max(self.width, other.width))


@dataclass(frozen=True)
class Storage:
    """A block of memory. Values whose lives don't overlap share a temporary one.

    A Plan that draws random numbers has one for its keys, which whoever runs it fills first. See `keys.py`.
    """

    kind: Literal["input", "output", "constant", "temporary", "keys"]
    nbytes: Size
    device: str = "cpu"
    offset: int = 0
    """Where a constant lies in the Plan's `constants`."""
    image: Image | None = None


@dataclass(frozen=True)
class Pointer:
    storage: int
    offset: Size = 0
    """In bytes."""


@dataclass(frozen=True)
class Launch:
    kernel: int
    arguments: tuple[Pointer | Size, ...]


@dataclass(frozen=True)
class Assertion(Launch):
    """Its kernel's fault stands for no bad index, but for a condition of the model's own that doesn't hold."""

    message: str


@dataclass(frozen=True)
class Copy:
    """Moves bytes, within a device or between two."""

    destination: Pointer
    source: Pointer
    nbytes: Size


@dataclass(frozen=True)
class View:
    """A row-major array in a storage."""

    start: Pointer
    dtype: str
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Scalar:
    """A number of this type. `word` is an integer itself, or a float's bits."""

    dtype: str
    word: Size


@dataclass(frozen=True)
class PythonCall:
    """Calls the function that is registered under this name. A float or a text stands for itself."""

    function: str
    arguments: tuple[View | Scalar | float | str, ...]


@dataclass(frozen=True)
class LibraryCall:
    """Calls a routine of a vendor's library. The last of the arrays is its result."""

    library: str
    routine: str
    arrays: tuple[View, ...]
    options: tuple[int, ...]


@dataclass(frozen=True)
class Repeat:
    """Runs `body` with `symbol` at each value from zero up to `count`."""

    symbol: str
    count: Size
    body: tuple[Launch | Copy | PythonCall | Repeat, ...]


@dataclass(frozen=True)
class Step:
    """One fused group of the model's nodes."""

    name: str
    nodes: tuple[str, ...]
    launches: tuple[Launch | Copy | PythonCall | LibraryCall | Repeat, ...]
    flops: Size = 0
    """Of the operators as the model defines them, whatever the algorithm."""
    nbytes: Size = 0
    """Of everything that the step reads and writes, counted once."""
    reads: tuple[Port, ...] = ()
    """Each tensor that a model's step takes, shaped as it lies in memory. The compiler's own tables are left out."""
    writes: tuple[Port, ...] = ()
    """It may write only its part of a concatenation."""
    temporaries: tuple[Port, ...] = ()
    preparing: int = 0
    """So many of the first launches depend on weights alone, and write only `temporaries`."""

    @property
    def label(self) -> str:
        return ", ".join(map(repr, self.nodes or [self.name]))

    @property
    def fault(self) -> str:
        """What to tell the user if one of its kernels sets the fault word."""
        for launch in self.launches:
            if isinstance(launch, Assertion):
                return f"{launch.message} (at {self.label})"
        return f"an index is out of range for its tensor in {self.label}; check the inputs' values"


@dataclass(frozen=True)
class Port:
    """An input or an output: a row-major tensor that fills a storage of its own.

    An input with a `symbol` is a number instead, which has no storage, and whose word is that symbol's value.
    """

    name: str
    dtype: str
    shape: tuple[Size, ...]
    storage: int
    symbol: str = ""
    scope: str = "global"
    """Or one of the texture scopes, for a tensor between steps."""


@dataclass(frozen=True)
class Check:
    """A condition on the symbols, and what to tell the user if it fails."""

    condition: Size
    message: str


@dataclass(frozen=True)
class Host:
    """The CPU that the kernels need, and the object code of the thread pool that runs them."""

    triple: str
    features: tuple[str, ...]
    pool: bytes


@dataclass(frozen=True, eq=False)
class Plan:
    """Each symbol is the size of an axis of some input, an input that is a number, or `THREADS`."""

    target: str
    host: Host
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    checks: tuple[Check, ...]
    storages: tuple[Storage, ...]
    kernels: tuple[Kernel, ...]
    steps: tuple[Step, ...]
    constants: np.ndarray
    """The bytes of all constant storages."""

    @property
    def keys(self) -> int | None:
        """The storage for the keys of its random numbers, if it draws any."""
        return next((number for number, storage in enumerate(self.storages) if storage.kind == "keys"), None)

    @property
    def libraries(self) -> list[str]:
        """The vendors' libraries that it calls."""
        return sorted({item.library for step in self.steps for item in step.launches if isinstance(item, LibraryCall)})
