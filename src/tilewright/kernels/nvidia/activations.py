"""Quicker forms of activations, for results that are stored in 16 bits or fewer. Each is within 1e-6."""

from __future__ import annotations

import math

from tilewright.dtype import FLOAT32
from tilewright.ir import Expr, select
from tilewright.ir.expr import Call, const
from tilewright.ir.intrinsics import absolute, copysign, erf, exp, multiply_add
from tilewright.ir.stmt import Block
from tilewright.ir.traverse import map_expressions, rewriter
from tilewright.kernels.nvidia import instructions as ptx

# log2(1 - erf(x)) / x on [0, 4], from the highest power down. Further out it only falls.
_ERFC_EXPONENT = (-0.0029441597, 0.029590049, -0.14866564, -0.91850936, -1.627889)
_ROOT_HALF = math.sqrt(0.5)


def with_quick_activations(body: Block) -> Block:
    for rule in (_gelu, _erf, _sigmoid):
        body = map_expressions(body, rewriter(rule))
    return body


def _argument(node: Expr, function: str) -> Expr | None:
    is_call = isinstance(node, Call) and node.intrinsic.name == function and node.dtype is FLOAT32
    return node.operands[0] if is_call else None


def _inner_arguments(node: Expr, function: str) -> list[Expr]:
    """Of the calls among the operands' operands."""
    found = (_argument(inner, function) for operand in node.operands for inner in operand.operands)
    return [x for x in found if x is not None]


def _erfc(x: Expr, scale: float = 1, doublings: float = 0) -> Expr:
    """erfc(|x| * scale) * 2**doublings."""
    highest, *terms = (each * scale ** (len(_ERFC_EXPONENT) - n) for n, each in enumerate(_ERFC_EXPONENT))
    size = absolute(x)
    exponent = const(highest, FLOAT32)
    for term in (*terms, doublings):
        exponent = multiply_add(exponent, size, term)
    return ptx.quick_exp2(exponent)


def _gelu(node: Expr) -> Expr:
    for x in (factor for scaled in _inner_arguments(node, "erf") for factor in scaled.operands):
        if x.dtype is FLOAT32 and node is (0.5 * x * (1 + erf(x * _ROOT_HALF))):
            tail = _erfc(x, _ROOT_HALF, -1)
            return x * select(x > 0, 1.0 - tail, tail)
    return node


def _erf(node: Expr) -> Expr:
    x = _argument(node, "erf")
    return node if x is None else copysign(1.0 - _erfc(x), x)


def _sigmoid(node: Expr) -> Expr:
    for x in _inner_arguments(node, "exp"):
        if node is 1.0 / (1.0 + exp(x)):
            return ptx.quick_reciprocal(1.0 + ptx.quick_exp2(x * math.log2(math.e)))
    return node
