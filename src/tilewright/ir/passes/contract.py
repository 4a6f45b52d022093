"""Fuses products into the running sums that take them.

Nothing else is contracted, and the back ends' own contraction is off, since a value that fusion computes in two places
must have the same bits in both. A kernel that wants another fused multiply-add writes `intrinsics.multiply_add`, and
one that must not have this one gives its term a name with `let`.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from tilewright.ir.expr import Binary, Expr, load
from tilewright.ir.intrinsics import multiply_add
from tilewright.ir.stmt import Block, Function, Stmt, Store
from tilewright.ir.traverse import rewrite_statements


def contract_sums(function: Function) -> Function:
    @functools.cache
    def contracted(node: Expr, running: Expr) -> Expr | None:
        """None unless `node` is `running` plus some terms."""
        if node is running:
            return node
        if not (isinstance(node, Binary) and node.op == "add"):
            return None
        for total, term in ((node.a, node.b), (node.b, node.a)):
            rest = contracted(total, running)
            if rest is not None:
                is_product = isinstance(term, Binary) and term.op == "mul"
                return multiply_add(*term.operands, rest) if is_product else rest + term
        return None

    def rule(stmt: Stmt) -> Block:
        if isinstance(stmt, Store) and stmt.value.dtype.is_float and stmt.value.dtype.bits >= 32:
            update = contracted(stmt.value, load(stmt.buffer, stmt.index))
            if update is not None:
                return (replace(stmt, value=update),)
        return (stmt,)

    return replace(function, body=rewrite_statements(function.body, rule))
