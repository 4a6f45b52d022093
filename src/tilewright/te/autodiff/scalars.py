"""The chain rule within one expression, from its root down to its leaves."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.dtype import FLOAT32, DType
from tilewright.errors import Error
from tilewright.ir import Expr, Var, any_of, cast, const, if_then_else, intrinsics, logical_not, select
from tilewright.ir.expr import Binary, Broadcast, Call, Cast, Select, constant_value
from tilewright.ir.intrinsics import cos, cosh, exp, log, power, sin, sinh, sqrt
from tilewright.ir.traverse import nodes
from tilewright.te.tensor import Read

ALWAYS = const(True)


def wide_type(dtype: DType) -> DType:
    """Derivatives of narrow floats are computed in float32, and rounded once."""
    return FLOAT32.with_lanes(dtype.lanes) if dtype.is_float and dtype.bits < 32 else dtype


def wide(value: Expr) -> Expr:
    return cast(value, wide_type(value.dtype))


def and_then(first: Expr, second: Expr) -> Expr:
    """Both conditions, where the second may read memory that only the first makes valid."""
    return if_then_else(first, second, False) if second.is_data else first & second


@dataclass(frozen=True)
class Adjoint:
    """The derivative of a result by a part of it. That is `value` where `guard` holds, and elsewhere exactly zero,
    whatever `value` is. If `lazy`, the value must not even be evaluated there."""

    value: Expr
    guard: Expr = ALWAYS
    lazy: bool = False

    def where(self, condition: Expr, *, lazy: bool = False) -> Adjoint:
        guard = and_then(self.guard, condition) if self.lazy else self.guard & condition
        return Adjoint(self.value, guard, self.lazy or (lazy and condition is not ALWAYS))

    def times(self, factor: Expr | float) -> Adjoint:
        return replace(self, value=self.value * factor)

    def over(self, divisor: Expr) -> Adjoint:
        return replace(self, value=self.value / divisor)

    def as_expr(self) -> Expr:
        return select(self.guard, self.value, 0, lazy=self.lazy)


def merged(adjoints: Sequence[Adjoint]) -> Adjoint:
    """The sum over the uses of one node."""
    same_guard = all(each.guard is adjoints[0].guard for each in adjoints)
    terms = [each.value if same_guard else each.as_expr() for each in adjoints]
    guard = adjoints[0].guard if same_guard else any_of(*(each.guard for each in adjoints))
    return Adjoint(functools.reduce(Expr.__add__, terms), guard, any(each.lazy for each in adjoints))


def leaf_adjoints(root: Expr, seed: Adjoint, varies: Callable[[Expr], bool]) -> dict[Expr, Adjoint]:
    """The adjoint of each read or variable that `varies`, given that of `root`, which has no reduction."""
    ordered = sorted(nodes(root), key=lambda node: node.order[1])  # a node is made after its operands
    active: set[Expr] = set()
    for node in ordered:
        if isinstance(node, Read | Var):
            is_active = varies(node)
        elif isinstance(node, Call) and node.intrinsic is intrinsics.REINTERPRET:
            is_active = not active.isdisjoint(nodes(node))  # to be refused, rather than to give zero
        else:
            is_active = not active.isdisjoint(node.operands)
        if is_active and node.dtype.is_float:
            active.add(node)
    uses: defaultdict[Expr, list[Adjoint]] = defaultdict(list, {root: [seed]})
    leaves: dict[Expr, Adjoint] = {}
    for node in reversed(ordered):
        if node not in active or node not in uses:
            continue
        if isinstance(node, Read | Var):
            leaves[node] = merged(uses[node])
        else:
            for operand, adjoint in _operand_adjoints(node, merged(uses[node])):
                uses[operand].append(adjoint)
    return leaves


def _operand_adjoints(node: Expr, g: Adjoint) -> Iterator[tuple[Expr, Adjoint]]:
    if isinstance(node, Select):
        condition, if_true, if_false = node.operands
        if not node.lazy and condition.detail == "lt" and set(condition.operands) == {if_true, if_false}:
            condition |= if_true.equal(if_false)  # it spells a max or a min, and breaks ties as those do
        yield if_true, g.where(condition, lazy=node.lazy)
        yield if_false, g.where(logical_not(condition), lazy=node.lazy)
    elif isinstance(node, Cast):
        yield node.value, replace(g, value=cast(g.value, wide_type(node.value.dtype)))
    elif (exponent := _logistic_exponent(node)) is not None:
        # Step by step, an exponential that overflows would make it NaN.
        yield exponent, g.times(wide(node) * (wide(node) - 1))
    elif isinstance(node, Binary):
        yield from zip(node.operands, _BINARY[node.op](g, wide(node.a), wide(node.b), wide(node)), strict=False)
    elif isinstance(node, Call) and type(node.intrinsic) is intrinsics.Intrinsic and node.intrinsic.name in _CALLS:
        adjoints = _CALLS[node.intrinsic.name](g, *map(wide, node.operands), wide(node))
        yield from zip(node.operands, adjoints, strict=False)
    else:
        what = "a vector of equal lanes" if isinstance(node, Broadcast) else node
        raise Error(f"can't differentiate {node.intrinsic.name + '()' if isinstance(node, Call) else what}")


def _logistic_exponent(node: Expr) -> Expr | None:
    """The u of 1 / (1 + exp(u))."""
    if not (isinstance(node, Binary) and node.op == "div" and constant_value(node.a) == 1):
        return None
    if isinstance(node.b, Binary) and node.b.op == "add":
        for one, other in (node.b.operands, node.b.operands[::-1]):
            if constant_value(one) == 1 and isinstance(other, Call) and other.intrinsic.name == "exp":
                return other.operands[0]
    return None


def _either(g: Adjoint, second_wins: Expr) -> list[Adjoint]:
    return [g.where(logical_not(second_wins)), g.where(second_wins)]


def _power(g: Adjoint, a: Expr, b: Expr, y: Expr) -> list[Adjoint]:
    """a ** 0 doesn't vary with a, nor 0 ** b with b, though the formulas give NaN there."""
    return [g.times(b * power(a, b - 1)).where(b != 0), g.times(y * log(a)).where((a != 0) | (b < 0))]


# Each rule takes the result's adjoint, the operands and the result. It gives the adjoints of the first operands, and
# none for those in which the result is piecewise constant. At a kink, the first operand or the positive side wins.
_Rule = Callable[..., Sequence[Adjoint]]
_BINARY: dict[str, _Rule] = {
    "add": lambda g, a, b, y: [g, g],
    "sub": lambda g, a, b, y: [g, g.times(-1.0)],
    "mul": lambda g, a, b, y: [g.times(b), g.times(a)],
    "div": lambda g, a, b, y: [g.over(b), g.times(-(y / b))],
    "mod": lambda g, a, b, y: [g, g.times(-intrinsics.round_even((a - y) / b))],
    "floormod": lambda g, a, b, y: [g, g.times(-intrinsics.round_even((a - y) / b))],
    "floordiv": lambda g, a, b, y: [],
    "max": lambda g, a, b, y: _either(g, a < b),
    "min": lambda g, a, b, y: _either(g, b < a),
}
_CALLS: dict[str, _Rule] = {
    "exp": lambda g, x, y: [g.times(y)],
    "exp2": lambda g, x, y: [g.times(y * math.log(2))],
    "expm1": lambda g, x, y: [g.times(exp(x))],
    "log": lambda g, x, y: [g.over(x)],
    "log2": lambda g, x, y: [g.over(x * math.log(2))],
    "log10": lambda g, x, y: [g.over(x * math.log(10))],
    "log1p": lambda g, x, y: [g.over(x + 1)],
    "sqrt": lambda g, x, y: [g.over(y * 2)],
    "erf": lambda g, x, y: [g.times(exp(-(x * x)) * (2 / math.sqrt(math.pi)))],
    "sin": lambda g, x, y: [g.times(cos(x))],
    "cos": lambda g, x, y: [g.times(-sin(x))],
    "tan": lambda g, x, y: [g.times(1 + y * y)],
    "asin": lambda g, x, y: [g.over(sqrt((1 - x) * (1 + x)))],
    "acos": lambda g, x, y: [g.over(-sqrt((1 - x) * (1 + x)))],
    "atan": lambda g, x, y: [g.over(1 + x * x)],
    "atan2": lambda g, a, b, y: [g.times(b / (a * a + b * b)), g.times(-a / (a * a + b * b))],
    "sinh": lambda g, x, y: [g.times(cosh(x))],
    "cosh": lambda g, x, y: [g.times(sinh(x))],
    "tanh": lambda g, x, y: [g.times((1 - y) * (1 + y))],
    "asinh": lambda g, x, y: [g.over(sqrt(x * x + 1))],
    "acosh": lambda g, x, y: [g.over(sqrt(x - 1) * sqrt(x + 1))],
    "atanh": lambda g, x, y: [g.over((1 - x) * (1 + x))],
    "pow": _power,
    "fabs": lambda g, x, y: [g.times(select(x < 0, const(-1, x.dtype), 1))],
    "copysign": lambda g, a, b, y: [g.times(intrinsics.copysign(1, a) * intrinsics.copysign(1, b))],
    "fma": lambda g, a, b, c, y: [g.times(b), g.times(a), g],
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), lambda g, x, y: []),
}
