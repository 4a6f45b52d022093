"""Statements and functions. A name that a statement introduces lasts to the end of its block."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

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


@dataclass(frozen=True, eq=False)
class Function:
    """A kernel. No element that it writes through one parameter is touched through another."""

    name: str
    params: tuple[Buffer | Var, ...]
    body: Block
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        from tilewright.ir.printer import format_function

        return format_function(self)
