"""Lowers divisions and shifts to what hardware has: a truncating division that traps at zero, and shifts in range."""

from __future__ import annotations

from dataclasses import replace

from tilewright.dtype import INT32, INT64
from tilewright.ir.arith import Analyzer
from tilewright.ir.expr import Binary, Expr, binary, constant_value, maximum, not_equal, select
from tilewright.ir.intrinsics import floor
from tilewright.ir.passes.simplify import rewrite_in_context
from tilewright.ir.stmt import Function
from tilewright.ir.traverse import map_operands


def lower_divisions(function: Function) -> Function:
    """Leaves no `floordiv` or `floormod`, no integer `div` or `mod` that can trap, and no shift past the width."""
    analyzer = Analyzer()

    def nonnegative(value: Expr) -> bool:
        return value.dtype.kind == "uint" or (value.dtype in (INT32, INT64) and analyzer.prove(value >= 0))

    def lower(root: Expr) -> Expr:
        done: dict[Expr, Expr] = {}

        def visit(node: Expr) -> Expr:
            if node not in done:
                done[node] = new = map_operands(node, visit)
                if isinstance(node, Binary) and isinstance(new, Binary) and new.op == node.op:
                    if node.op in ("shl", "shr"):
                        done[node] = _shift(new)
                    elif node.op.endswith(("div", "mod")):
                        done[node] = lower_division(new, nonnegative(node.a) and nonnegative(node.b))
            return done[node]

        return visit(root)

    return replace(function, body=rewrite_in_context(function.body, analyzer, lower))


def _shift(node: Binary) -> Expr:
    amount, bits = constant_value(node.b), node.dtype.bits
    if amount is not None and 0 <= amount < bits:
        return node
    in_range = (node.b >= 0) & (node.b < bits)
    shifted_out = node.a >> (bits - 1) if node.op == "shr" and node.dtype.kind == "int" else 0
    return select(in_range, binary(node.op, node.a, node.b & (bits - 1)), shifted_out)


def lower_division(node: Binary, nonnegative: bool) -> Expr:
    a, b = node.a, node.b
    op = node.op.removeprefix("floor")
    if node.dtype.is_float:
        if node.op != "floormod":
            return floor(a / b) if node.op == "floordiv" else node
        remainder = binary("mod", a, b)
        return select(_signs_differ(remainder, b), remainder + b, remainder)
    divisor = constant_value(b)
    if nonnegative and divisor and divisor & (divisor - 1) == 0:
        return a >> (divisor.bit_length() - 1) if op == "div" else a & (divisor - 1)
    if nonnegative:
        result = binary(op, a, maximum(b, 1))
        return select(b.equal(0), 0, result) if op == "div" and node.is_data else result
    # The lowest integer divided by -1 traps too.
    safe = select(b.equal(0) | b.equal(-1), 1, b)
    quotient = select(b.equal(0), 0, select(b.equal(-1), -a, binary("div", a, safe)))
    remainder = binary("mod", a, safe)
    if node.op == op:
        return quotient if op == "div" else remainder
    adjust = _signs_differ(remainder, b)
    return select(adjust, quotient - 1, quotient) if op == "div" else select(adjust, remainder + b, remainder)


def _signs_differ(remainder: Expr, divisor: Expr) -> Expr:
    return not_equal(remainder, 0) & ((remainder < 0) ^ (divisor < 0))
