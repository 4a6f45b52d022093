"""Moves the buffers that are too large for the stack into the thread's scratch memory."""

from __future__ import annotations

from dataclasses import replace

from tilewright.dtype import UINT8
from tilewright.ir import Buffer, Dim, as_dim
from tilewright.ir.shapes import larger, round_up
from tilewright.ir.stmt import Alias, Allocate, Block, Function, Stmt
from tilewright.ir.traverse import rewrite_statements
from tilewright.runtime.memory import ALIGNMENT

_STACK_BYTES = 8 << 10


def place_in_scratch(function: Function) -> Function:
    """The function with one more parameter: the scratch memory, whose shape says how much it needs."""
    scratch = Buffer("scratch", UINT8, [0])
    used: Dim = 0

    def rule(stmt: Stmt) -> Block:
        nonlocal used
        if not isinstance(stmt, Allocate):
            return (stmt,)
        nbytes = larger(as_dim(stmt.buffer.span * stmt.buffer.dtype.bytes), 0)
        if isinstance(nbytes, int) and nbytes <= _STACK_BYTES:
            return (stmt,)
        offset, used = used, as_dim(used + round_up(nbytes, ALIGNMENT))
        return (Alias(stmt.buffer, scratch.address(offset)),)

    body = rewrite_statements(function.body, rule)
    scratch.shape = (used,)
    return replace(function, params=(*function.params, scratch), body=body)
