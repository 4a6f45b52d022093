"""Writing loops, and moving guards out of them."""

from __future__ import annotations

from dataclasses import replace

from tilewright.dtype import INT64
from tilewright.ir import Analyzer, Const, Expr, Loop, Var, all_of, as_index, intrinsics, minimum
from tilewright.ir.expr import Binary
from tilewright.ir.polynomial import Polynomial
from tilewright.ir.stmt import Block, For, If, Stmt
from tilewright.ir.traverse import block_nodes, blocks, rewrite_statements, substitute_block
from tilewright.te.lowering.nest import Level

_MOST_LANES = 64
_LANES_OF_A_LONG_LOOP = 16
# A loop this short is better unrolled, with its guard, than given a varying extent.
_SHORT_LOOP = 4


def has_barrier(block: Block) -> bool:
    barrier = intrinsics.barrier()
    return any(node is barrier for node in block_nodes(block))


def make_loop(level: Level, body: Block) -> Block:
    if level.thread:
        return body
    if level.runs_once:
        return substitute_block(body, {level.var: 0})
    kind = Loop.SERIAL if level.kind is Loop.VECTORIZED and has_barrier(body) else level.kind
    return (For(level.var, as_index(level.extent), body, kind),)


def shorten_vectors(block: Block) -> Block:
    """Cuts long vectorized loops into strips, since code for a very wide vector takes long to generate."""

    def rule(stmt: Stmt) -> Block:
        match stmt:
            case For(var, Const(value=extent), body, Loop.VECTORIZED) if extent > _MOST_LANES:
                return _in_strips(var, extent, body)
        return (stmt,)

    return rewrite_statements(block, rule)


def _in_strips(var: Var, extent: int, body: Block) -> Block:
    strip, lanes = Var(f"{var.name}.strip", is_size=True), _LANES_OF_A_LONG_LOOP

    def vector(first: Expr | int, count: int) -> For:
        return For(var, as_index(count), substitute_block(body, {var: first + var}), Loop.VECTORIZED)

    strips = For(strip, as_index(extent // lanes), (vector(strip * lanes, lanes),))
    return (strips, vector(extent // lanes * lanes, extent % lanes)) if extent % lanes else (strips,)


def unroll_short_loops(block: Block, most_steps: int) -> Block:
    """Unrolls each serial loop that runs at most that many statements."""

    def steps(stmt: Stmt) -> float:
        inside = sum(steps(each) for inner in blocks(stmt) for each in inner) or 1
        if not isinstance(stmt, For) or stmt.kind is Loop.VECTORIZED:
            return inside
        return inside * stmt.extent.value if isinstance(stmt.extent, Const) else float("inf")

    def rule(stmt: Stmt) -> Block:
        short = isinstance(stmt, For) and stmt.kind is Loop.SERIAL and steps(stmt) <= most_steps
        return (replace(stmt, kind=Loop.UNROLLED),) if short else (stmt,)  # type: ignore[type-var]

    return rewrite_statements(block, rule)


def lift_guards(block: Block, *, shorten: bool) -> Block:
    """Tests each guard outside the loops on which it doesn't depend. With `shorten`, one that ends a loop bounds it."""
    analyzer = Analyzer()

    def rule(stmt: Stmt) -> Block:
        match stmt:
            case If(outer, (If(inner, body, ()),), ()) if not (outer.is_data or inner.is_data):
                return (If(outer & inner, body),)
            case For(var, extent, (If(condition, body, ()),), kind) if not condition.is_data:
                lifted: list[Expr] = []
                kept: list[Expr] = []
                for term in _conjuncts(condition):
                    long = kind is Loop.SERIAL and not (isinstance(extent, Const) and extent.value <= _SHORT_LOOP)
                    end = _end(analyzer, term, var) if shorten and long else None
                    if end is not None:
                        extent = minimum(extent, end)
                    else:
                        (kept if var in term.free_vars or kind in (Loop.PARALLEL, Loop.THREAD) else lifted).append(term)
                return _under(lifted, (replace(stmt, extent=extent, body=_under(kept, body)),))
        return (stmt,)

    return rewrite_statements(block, rule)


def _under(conditions: list[Expr], body: Block) -> Block:
    return (If(all_of(*conditions), body),) if conditions else body


def _conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Binary) and condition.op == "and":
        return _conjuncts(condition.a) + _conjuncts(condition.b)
    return [condition]


def _end(analyzer: Analyzer, condition: Expr, var: Var) -> Expr | None:
    """The bound if the condition is the same as `var < bound`."""
    if not (isinstance(condition, Binary) and condition.op in ("lt", "le") and condition.a.dtype is INT64 is var.dtype):
        return None
    slack = analyzer.polynomial(condition.b - condition.a) - (condition.op == "lt") * 1
    step = -slack.terms.get((var,), 0)
    rest = (slack + Polynomial.of(var) * step).to_expr(INT64)
    return rest // step + 1 if step > 0 and var not in rest.free_vars else None
