"""The Plan: all that running a compiled model takes, as plain data."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.runtime.sizes import Size

THREADS = "#threads"
"""The symbol for how many CPU threads run the Plan."""
ANY_SIZE, ANY_SIZES = "?", "..."


@dataclass(frozen=True)
class TensorMap:
    """How NVIDIA's TMA copies a box of a matrix, wherever that lies. Sizes are in elements."""

    element_bytes: int
    width: int
    """Of the matrix. Columns past it are read as zero, and aren't written."""
    stride: int
    """From one row to the next."""
    box_rows: int
    box_columns: int
    """They take 32, 64 or 128 bytes, which is also the span of the swizzle in shared memory."""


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
    tensor_maps: tuple[TensorMap, ...] = ()
    """Its last parameters, on an NVIDIA GPU. If it has any, the address of their origin comes before them."""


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
    """A block of memory.

    A temporary lasts for a run of consecutive Steps and Writes, and values whose lives don't overlap share one. So do
    the keys of random numbers, which are written as that run begins (`keys.py`). A variable lasts longer: it stands for
    a tensor, with its shape, from when an item binds it. An object is a sequence or an optional, which Python holds.
    """

    kind: Literal["input", "output", "constant", "temporary", "keys", "variable", "object"]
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
class Step:
    """One fused group of the model's nodes."""

    name: str
    nodes: tuple[str, ...]
    launches: tuple[Launch | Copy | PythonCall | LibraryCall | Loop, ...]
    flops: Size = 0
    """Of the operators as the model defines them, less the products that Winograd's method does without."""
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
    A size that only a run tells is `ANY_SIZE`, and if the rank is too, the shape is `(ANY_SIZES,)`.
    """

    name: str
    dtype: str
    shape: tuple[Size, ...]
    storage: int
    symbol: str = ""
    scope: str = "global"
    """Or one of the texture scopes, for a tensor between steps."""
    sequence: bool = False
    """Whether it is a list of such tensors."""
    optional: bool = False

    @property
    def nbytes(self) -> Size:
        total: Size = as_dtype(self.dtype).bytes
        for size in self.shape:
            is_known = isinstance(total, int) and isinstance(size, int)
            total = total * size if is_known else ("mul", total, ("max", size, 0))  # type: ignore[operator]
        return total


@dataclass(frozen=True)
class Check:
    """A condition on the symbols, and what to tell the user if it fails."""

    condition: Size
    message: str


@dataclass(frozen=True)
class Define:
    """Gives a symbol a value, which must not be negative."""

    symbol: str
    size: Size
    node: str = ""


@dataclass(frozen=True)
class Measure:
    """Gives a symbol the size of a variable's axis."""

    symbol: str
    variable: int
    axis: int


@dataclass(frozen=True)
class Read:
    """Gives the symbols the values of the first integers at `source`."""

    symbols: tuple[str, ...]
    source: Pointer
    dtype: str


@dataclass(frozen=True)
class Write:
    """Fills an array of integers."""

    destination: View
    sizes: tuple[Size, ...]


@dataclass(frozen=True)
class Allocate:
    """Binds a variable to new memory, for steps to fill."""

    tensor: Port


@dataclass(frozen=True)
class Assign:
    """Binds variables and objects, all at once, to what other storages hold. No bytes are copied."""

    destinations: tuple[int, ...]
    sources: tuple[int, ...]


@dataclass(frozen=True)
class Append:
    """Lengthens the first axis of a variable by one row. The first row decides the other sizes."""

    variable: int
    row: Port
    node: str = ""


@dataclass(frozen=True)
class SequenceOp:
    """Reads and binds storages, in Python.

    sequence    of the inputs. On one: length, element, insert and erase, with any position last; and stack and
                concatenate, along the first axis, which make an empty one a tensor of the shape `sizes`.
    optional    of the input, if there is one. On one: is_present and unwrap.
    """

    kind: str
    inputs: tuple[int, ...]
    output: int
    dtype: str
    """Of the output's tensors."""
    sizes: tuple[Size, ...] = ()
    node: str = ""


@dataclass(frozen=True)
class Branch:
    condition: Size
    then: tuple[Item, ...]
    otherwise: tuple[Item, ...]
    node: str = ""
    """The user's name for it."""


@dataclass(frozen=True)
class Loop:
    """Runs `body` with `symbol` at each value from zero up to `count`, for as long as `condition` holds."""

    symbol: str
    count: Size
    body: tuple[Item, ...]
    condition: Size = 1
    node: str = ""


Work: TypeAlias = Launch | Copy | PythonCall | LibraryCall
Item: TypeAlias = (
    Step | Work | Check | Define | Measure | Read | Write | Allocate | Assign | Append | SequenceOp | Branch | Loop
)


def walk(items: Iterable[Item]) -> Iterator[Item]:
    """Each item, and after it those within it."""
    for item in items:
        yield item
        if isinstance(item, Step):
            yield from walk(item.launches)
        elif isinstance(item, Loop):
            yield from walk(item.body)
        elif isinstance(item, Branch):
            yield from walk((*item.then, *item.otherwise))


@dataclass(frozen=True)
class Declaration:
    """A state as the model has it. It may be held with a narrower type, and with its axes in this `order`."""

    dtype: str
    order: tuple[int, ...]
    input: int
    """Its position among all of the model's inputs."""
    output: int


@dataclass(frozen=True)
class State:
    """A variable that outlives a run, and belongs to a session. So do the symbols that only states' shapes show.

    The body binds `next`. After a run with no error that becomes `current`, and those symbols take its sizes. If the
    two are one storage, it is laid out with the shape `capacity`, and a run writes only beyond the current length.
    """

    current: Port
    next: Port
    declaration: Declaration
    capacity: tuple[Size, ...] = ()
    initial: int | None = None
    """The constant storage that it starts as."""
    start: tuple[Size, ...] | None = None
    """Or the shape of the zeros that it starts as, in the inputs' symbols. With neither, the caller must give it."""

    @property
    def layout(self) -> tuple[Size, ...]:
        return self.capacity if self.next.storage == self.current.storage else self.current.shape


@dataclass(frozen=True)
class Host:
    """The CPU that the kernels need, and the object code of the thread pool and of the driver."""

    triple: str
    features: tuple[str, ...]
    pool: bytes
    driver: int = 0
    """The version of the bytecode that this driver reads, or zero if there is none."""


@dataclass(frozen=True, eq=False)
class Plan:
    """A symbol is the size of an axis of some input or state, an input that is a number, `THREADS`, or an item's."""

    target: str
    host: Host
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    checks: tuple[Check, ...]
    storages: tuple[Storage, ...]
    kernels: tuple[Kernel, ...]
    body: tuple[Item, ...]
    constants: np.ndarray
    """The bytes of all constant storages."""
    states: tuple[State, ...] = ()
    metadata: bytes = b""
    """What a language model needs besides, such as its tokenizer. The runtime only carries it."""
    threads: int | None = None
    """How many the user asked for when compiling, which is the default for loading it."""

    @functools.cached_property
    def steps(self) -> tuple[Step, ...]:
        """All of them, within branches and loops too."""
        return tuple(item for item in walk(self.body) if isinstance(item, Step))

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers."""
        return any(storage.kind == "keys" for storage in self.storages)

    @property
    def is_straight(self) -> bool:
        """Whether it has no control flow, sequences or state, and no sizes that depend on data."""
        return not any(storage.kind in ("variable", "object") for storage in self.storages)

    @property
    def libraries(self) -> list[str]:
        """The vendors' libraries that it calls."""
        return sorted({item.library for step in self.steps for item in step.launches if isinstance(item, LibraryCall)})
