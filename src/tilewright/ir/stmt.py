"""Statements and functions. A name that a statement introduces lasts to the end of its block."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.dtype import VOID, DType
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Expr, Var

Block: TypeAlias = "tuple[Stmt, ...]"


class Stmt:
    __slots__ = ()


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    buffer: Buffer
    index: Expr
    value: Expr


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    var: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Allocate(Stmt):
    """Uninitialised memory. Its size may depend on the function's parameters, but on no loop variable."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Alias(Stmt):
    """A buffer over the memory at an address."""

    buffer: Buffer
    address: Expr


@dataclass(frozen=True, eq=False)
class Evaluate(Stmt):
    value: Expr


class Loop(enum.Enum):
    SERIAL = "serial"
    UNROLLED = "unrolled"
    """Stays rolled in the IR; the code generator repeats the body."""
    ROLLED = "rolled"
    """Serial, and a GPU's compiler is told not to repeat the body."""
    VECTORIZED = "vectorized"
    PARALLEL = "parallel"
    """The outermost loop of a CPU kernel: each iteration is a task for the thread pool."""
    THREAD = "thread"
    """Bound to the GPU index that `For.thread` names, such as "threadIdx.x"."""


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """`var` runs from zero up to `extent`."""

    var: Var
    extent: Expr
    body: Block
    kind: Loop = Loop.SERIAL
    thread: str = ""


@dataclass(frozen=True, eq=False)
class While(Stmt):
    condition: Expr
    body: Block


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Attributes:
    """What a back end needs to know of a function, besides its statements."""

    tiled: bool = False
    """Its loops were arranged for the CPU already, so LLVM neither unrolls nor vectorizes them."""
    imports: tuple[str, ...] = ()
    """LLVM modules, as text, that define functions which it calls."""
    alignments: tuple[int, ...] = ()
    """For each parameter, the bytes of which its address is a multiple. Those left out suit the widest load."""
    image_widths: tuple[int, ...] = ()
    """For each parameter, the width of its image in pixels, or 0 if it is no image."""
    bounds: tuple[int | None, ...] = ()
    """For each parameter that is a size, the most that it may be, if that is known."""
    shared_alignment: int | None = None
    """The bytes to which shared buffers are aligned, if they need more than the widest load."""
    min_blocks: int | None = None
    """How many blocks a multiprocessor must have the registers for."""
    cluster: int = 1
    """The blocks in a cluster."""
    starts_early: bool = False
    """It may be launched while the kernel before it runs, and waits for that itself."""
    fixed: tuple[int, ...] | None = None
    """The positions of the parameters that no kernel ever writes, once they have been looked for."""
    guarded: tuple[str, ...] = ()
    """In checked mode, the names that its errors use."""
    strays: tuple[str, ...] = ()
    """The errors that its guards report, once it has them."""


NO_ATTRIBUTES = Attributes()


@dataclass(frozen=True, eq=False)
class Function:
    """A kernel. No element that it writes through one parameter is touched through another."""

    name: str
    params: tuple[Buffer | Var, ...]
    body: Block
    attributes: Attributes = NO_ATTRIBUTES
    result: DType = VOID

    def __str__(self) -> str:
        from tilewright.ir.printer import format_function

        return format_function(self)
