"""Walking and rewriting expressions and statements."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Address, Expr, Var, cast
from tilewright.ir.stmt import Alias, Block, Evaluate, For, If, Let, Stmt, Store, While

_EXPRESSION_FIELDS: dict[type, tuple[str, ...]] = {
    Store: ("index", "value"),
    Let: ("value",),
    Alias: ("address",),
    Evaluate: ("value",),
    For: ("extent",),
    While: ("condition",),
    If: ("condition",),
}
_BLOCK_FIELDS: dict[type, tuple[str, ...]] = {For: ("body",), While: ("body",), If: ("body", "otherwise")}


def nodes(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node under `roots`, parents before their operands."""
    seen: set[int] = set()
    stack = list(reversed(roots))
    while stack:
        node = stack.pop()
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            stack.extend(reversed(node.operands))


def rewriter(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A function that applies `rule` to each distinct node once, operands first."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        result = done.get(node)
        if result is None:
            result = done[node] = rule(map_operands(node, visit))
        return result

    return visit


def map_operands(node: Expr, change: Callable[[Expr], Expr]) -> Expr:
    operands = list(map(change, node.operands))
    return node if all(map(operator.is_, operands, node.operands)) else node.rebuild(operands)


def substituter(values: Mapping[Any, Any]) -> Callable[[Expr], Expr]:
    """A function that replaces the variables in `values`. Each replacement is cast to its variable's type."""
    done: dict[Expr, Expr] = {var: cast(value, var.dtype.scalar) for var, value in values.items()}
    replaced = frozenset(values)

    def visit(node: Expr) -> Expr:
        result = done.get(node)
        if result is None:
            result = done[node] = node if replaced.isdisjoint(node.free_vars) else map_operands(node, visit)
        return result

    return visit


def substitute(expr: Expr, values: Mapping[Any, Any]) -> Expr:
    return substituter(values)(expr)


def expressions(stmt: Stmt) -> list[Expr]:
    """The expressions of the statement itself, without those of its blocks."""
    return [getattr(stmt, name) for name in _EXPRESSION_FIELDS.get(type(stmt), ())]


def blocks(stmt: Stmt) -> list[Block]:
    return [getattr(stmt, name) for name in _BLOCK_FIELDS.get(type(stmt), ())]


def statements(block: Block) -> Iterator[Stmt]:
    """Each statement of `block` and of the blocks inside it, in the order of the text."""
    for stmt in block:
        yield stmt
        for inner in blocks(stmt):
            yield from statements(inner)


def block_nodes(block: Block) -> Iterator[Expr]:
    """Each distinct expression node anywhere in `block`."""
    return nodes(*(expr for stmt in statements(block) for expr in expressions(stmt)))


def map_statement(
    stmt: Stmt, change_expr: Callable[[Expr], Expr] | None = None, change_block: Callable[[Block], Block] | None = None
) -> Stmt:
    """`stmt` with its own expressions and blocks changed."""
    changes: dict[str, Any] = {}
    if change_expr is not None:
        changes.update((name, change_expr(getattr(stmt, name))) for name in _EXPRESSION_FIELDS.get(type(stmt), ()))
    if change_block is not None:
        changes.update((name, change_block(getattr(stmt, name))) for name in _BLOCK_FIELDS.get(type(stmt), ()))
    return replace(stmt, **changes) if changes else stmt  # type: ignore[type-var]


def map_expressions(block: Block, change: Callable[[Expr], Expr]) -> Block:
    """`block` with `change` applied to every statement's expressions, at any depth."""
    return tuple(map_statement(stmt, change, lambda inner: map_expressions(inner, change)) for stmt in block)


def rewrite_statements(block: Block, rule: Callable[[Stmt], Iterable[Stmt]]) -> Block:
    """`block` with each statement replaced by what `rule` gives for it, inner statements first."""
    return tuple(
        new for stmt in block for new in rule(map_statement(stmt, None, lambda inner: rewrite_statements(inner, rule)))
    )


def substitute_block(block: Block, values: Mapping[Var, Any]) -> Block:
    return map_expressions(block, substituter(values))


def written_buffers(block: Block) -> set[Buffer]:
    """The buffers that are stored to, or whose address is taken."""
    stored = {stmt.buffer for stmt in statements(block) if isinstance(stmt, Store)}
    return stored | {node.buffer for node in block_nodes(block) if isinstance(node, Address)}
