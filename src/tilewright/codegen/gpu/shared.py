"""Gives each shared buffer its place, for the whole length of the kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.dtype import UINT8
from tilewright.errors import Error
from tilewright.ir import Buffer, Dim, Scope, as_dim
from tilewright.ir.shapes import larger, round_up
from tilewright.ir.stmt import Alias, Allocate, Block, Function, Stmt
from tilewright.ir.traverse import rewrite_statements, statements

ALIGNMENT = 16
"""Of the widest load, and so of every buffer that doesn't say otherwise."""
_MOST_STATIC_BYTES = 48 << 10
_MOST_PRIVATE_BYTES = 512 << 10


@dataclass(frozen=True)
class SharedMemory:
    static_bytes: int
    dynamic_bytes: Dim


def shared_alignment(function: Function) -> int:
    return function.attributes.shared_alignment or ALIGNMENT


def place_shared(function: Function) -> tuple[Function, SharedMemory]:
    """Small buffers of known size stay as they are. Otherwise all become parts of a new last parameter."""
    allocated = dict.fromkeys(stmt.buffer for stmt in statements(function.body) if isinstance(stmt, Allocate))
    offsets: dict[Buffer, Dim] = {}
    total: Dim = 0
    for buffer in allocated:
        nbytes = larger(as_dim(buffer.span), 1) * buffer.dtype.bytes
        if buffer.scope is Scope.SHARED:
            offsets[buffer], total = total, as_dim(total + round_up(nbytes, shared_alignment(function)))
        elif buffer.scope is Scope.GLOBAL:
            raise Error(f"a GPU kernel can't allocate '{buffer.name}' in global memory; make it shared or local")
        elif not isinstance(nbytes, int):
            raise Error(f"'{buffer.name}' is private to a GPU thread, so its size must be constant, not {buffer.span}")
        elif nbytes > _MOST_PRIVATE_BYTES:
            raise Error(f"'{buffer.name}' takes {nbytes:,} bytes, more than a GPU thread can hold")
    if isinstance(total, int) and total <= _MOST_STATIC_BYTES and shared_alignment(function) == ALIGNMENT:
        return function, SharedMemory(total, 0)
    pool = Buffer("shared", UINT8, [total], scope=Scope.SHARED)

    def rule(stmt: Stmt) -> Block:
        if isinstance(stmt, Allocate) and stmt.buffer in offsets:
            return (Alias(stmt.buffer, pool.address(offsets[stmt.buffer])),)
        return (stmt,)

    placed = replace(function, params=(*function.params, pool), body=rewrite_statements(function.body, rule))
    return placed, SharedMemory(0, total)
