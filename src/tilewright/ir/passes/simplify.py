"""Simplifies a function's expressions with what its loops and branches make known, and drops dead control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright.dtype import INT32, INT64
from tilewright.ir.arith import Analyzer
from tilewright.ir.expr import Const, Expr, logical_not
from tilewright.ir.stmt import Block, For, Function, If, Let, Loop, Stmt
from tilewright.ir.traverse import map_statement, substitute_block


def simplify_function(function: Function) -> Function:
    analyzer = Analyzer()
    return replace(function, body=rewrite_in_context(function.body, analyzer, analyzer.simplify))


def rewrite_in_context(block: Block, analyzer: Analyzer, change: Callable[[Expr], Expr]) -> Block:
    """Applies `change` to each expression while `analyzer` knows the loops and conditions around it."""

    def visit_block(block: Block) -> Block:
        return tuple(new for stmt in block for new in visit(stmt))

    def visit(stmt: Stmt) -> Iterator[Stmt]:
        stmt = map_statement(stmt, change)
        if isinstance(stmt, For):
            extent = stmt.extent.value if isinstance(stmt.extent, Const) else None
            launches = stmt.kind in (Loop.PARALLEL, Loop.THREAD)
            if extent == 1 and not launches:
                yield from visit_block(substitute_block(stmt.body, {stmt.var: 0}))
            elif extent is None or extent > 0 or launches:
                analyzer.bind(stmt.var, stmt.extent)
                body = visit_block(stmt.body)
                if body or launches:
                    yield replace(stmt, body=body)
        elif isinstance(stmt, If) and isinstance(stmt.condition, Const):
            yield from visit_block(stmt.body if stmt.condition.value else stmt.otherwise)
        elif isinstance(stmt, If):
            with analyzer.assuming(stmt.condition):
                body = visit_block(stmt.body)
            with analyzer.assuming(logical_not(stmt.condition)):
                otherwise = visit_block(stmt.otherwise)
            if body or otherwise:
                yield If(stmt.condition, body, otherwise)
        else:
            if isinstance(stmt, Let) and stmt.var.dtype in (INT32, INT64) and not stmt.value.is_data:
                low, high = analyzer.bounds(stmt.value)
                if stmt.var.dtype.lowest < low and high < stmt.var.dtype.highest:
                    analyzer.bind(stmt.var, int(high - low + 1), int(low))
            yield map_statement(stmt, None, visit_block)

    return visit_block(block)
