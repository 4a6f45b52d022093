"""Checks that a function is well formed, since a fault inside LLVM or a driver would end the process."""

from __future__ import annotations

from tilewright.dtype import BOOL, HANDLE
from tilewright.errors import Error
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Access, Binary, Broadcast, Call, Cast, Const, Expr, Pack, Ramp, Select, Var
from tilewright.ir.shapes import size_vars
from tilewright.ir.stmt import Alias, Allocate, Block, For, Function, If, Let, Loop, Stmt, Store, While
from tilewright.ir.traverse import blocks, expressions, nodes

_LOWERED = (Var, Const, Cast, Binary, Select, Access, Ramp, Broadcast, Pack, Call)


def verify(function: Function) -> None:
    """Raises an `Error` at the first name out of scope, or type that doesn't fit."""
    try:
        _verify_block(function.body, set(function.params), set(function.params))
    except Error as error:
        raise Error(f"kernel '{function.name}' is malformed: {error}") from None


def _verify_block(block: Block, outer: set[Var | Buffer], params: set[Var | Buffer]) -> None:
    visible = set(outer)
    for stmt in block:
        for node in nodes(*expressions(stmt)):
            _verify_node(node, visible)
        _verify_types(stmt)
        if isinstance(stmt, Store):
            _require_visible(stmt.buffer, visible)
        elif isinstance(stmt, Allocate):
            for var in size_vars([stmt.buffer.span]):
                _require(var in params, f"the size of '{stmt.buffer.name}' depends on '{var}', not a parameter")
        if isinstance(stmt, Let | Allocate | Alias):
            _introduce(stmt.var if isinstance(stmt, Let) else stmt.buffer, visible)
        for inner in blocks(stmt):
            inside = set(visible)
            if isinstance(stmt, For):
                _introduce(stmt.var, inside)
            _verify_block(inner, inside, params)


def _verify_node(node: Expr, visible: set[Var | Buffer]) -> None:
    if not isinstance(node, _LOWERED):
        raise Error(f"{node} has not been lowered")
    if isinstance(node, Var):
        _require_visible(node, visible)
    elif isinstance(node, Access):
        _require_visible(node.buffer, visible)
        _require(node.index.dtype.is_integer, f"'{node.buffer.name}' is indexed by a {node.index.dtype}")


def _verify_types(stmt: Stmt) -> None:
    match stmt:
        case Store(buffer, index, value):
            expected = buffer.dtype.with_lanes(buffer.dtype.lanes * index.dtype.lanes)
            _require(index.dtype.is_integer, f"'{buffer.name}' is indexed by a {index.dtype}")
            _require(value.dtype is expected, f"a {value.dtype} is stored in '{buffer.name}', which takes {expected}")
        case Let(var, value):
            _require(var.dtype is value.dtype, f"the {var.dtype} '{var.name}' is given a {value.dtype}")
        case Alias(buffer, address):
            _require(address.dtype is HANDLE, f"'{buffer.name}' is placed at a {address.dtype}")
        case If(condition) | While(condition):
            _require(condition.dtype is BOOL, f"a condition is a {condition.dtype}")
        case For(var, extent, _, kind, thread):
            _require(var.dtype is extent.dtype and var.dtype.is_integer, f"loop '{var.name}' has a mistyped extent")
            _require(bool(thread) == (kind is Loop.THREAD), f"loop '{var.name}' is half bound to a thread")
            if kind in (Loop.UNROLLED, Loop.VECTORIZED):
                _require(isinstance(extent, Const), f"the {kind.value} loop '{var.name}' has no constant extent")


def _introduce(named: Var | Buffer, visible: set[Var | Buffer]) -> None:
    _require(named not in visible, f"'{named.name}' is defined inside its own scope")
    visible.add(named)


def _require_visible(named: Var | Buffer, visible: set[Var | Buffer]) -> None:
    if named not in visible:
        raise Error(f"'{named.name}' is used where it is not defined")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise Error(problem)
