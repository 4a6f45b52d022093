"""Converters for elementwise operators and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.onnx.node import CONVERTERS, Converter, OnnxNode, converts
from tilewright.frontends.onnx.rounding import converted, rounding_once, widened
from tilewright.graph import Value
from tilewright.graph.constants import scalar_value
from tilewright.graph.measuring import stretched
from tilewright.ops.rules import accumulator, same_dtype

_PLAIN: dict[str, Callable[..., Value]] = {
    "Abs": ops.absolute,
    "Acos": ops.acos,
    "Acosh": ops.acosh,
    "Asin": ops.asin,
    "Asinh": ops.asinh,
    "Atan": ops.atan,
    "Atanh": ops.atanh,
    "BitwiseNot": ops.bitwise_not,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Det": ops.determinant,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "IsNaN": ops.isnan,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Round": ops.round_even,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Softplus": ops.softplus,
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
    "Where": ops.where,
}
# These take operands of one type: two, or for some any number.
_FOLDED = {
    "Add": ops.add,
    "And": ops.bitwise_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Div": ops.divide,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Max": ops.maximum,
    "Min": ops.minimum,
    "Mul": ops.multiply,
    "Or": ops.bitwise_or,
    "Sub": ops.subtract,
    "Xor": ops.bitwise_xor,
}


@converts(*_PLAIN)
def _plain(node: OnnxNode, *inputs: Value) -> Value:
    return _PLAIN[node.op_type](*inputs)


@converts(*_FOLDED)
def _folded(node: OnnxNode, *inputs: Any) -> Value:
    same_dtype(*inputs)
    return functools.reduce(_FOLDED[node.op_type], inputs)


CONVERTERS.update(
    Identity=lambda node, x: x,
    Mod=lambda node, a, b: (ops.fmod if node.attr("fmod", 0) else ops.floor_mod)(a, b),
    BitShift=lambda node, a, b: {"LEFT": ops.left_shift, "RIGHT": ops.right_shift}[node.attr("direction")](a, b),
    PRelu=lambda node, x, slope: ops.prelu(*stretched([x, slope])),
    Elu=lambda node, x: ops.elu(x, alpha=node.attr("alpha", 1.0)),
    HardSigmoid=lambda node, x: ops.hard_sigmoid(x, alpha=node.attr("alpha", 0.2), beta=node.attr("beta", 0.5)),
    Gelu=lambda node, x: ops.gelu(x, approximate={"none": False, "tanh": True}[node.attr("approximate", "none")]),
)
_ACTIVATIONS_IN_STEPS: dict[str, Converter] = {
    "LeakyRelu": lambda node, x: ops.prelu(x, node.attr("alpha", 0.01)),
    "Selu": lambda node, x: ops.multiply(
        ops.elu(x, alpha=node.attr("alpha", 1.67326319)), node.attr("gamma", 1.05070102)
    ),
    "Celu": lambda node, x: _celu(x, node.attr("alpha", 1.0)),
    "HardSwish": lambda node, x: ops.multiply(x, ops.hard_sigmoid(x)),
    "Swish": lambda node, x: ops.multiply(x, ops.sigmoid(ops.multiply(x, node.attr("alpha", 1.0)))),
    "Mish": lambda node, x: ops.multiply(x, ops.tanh(ops.softplus(x))),
    "Softsign": lambda node, x: ops.divide(x, ops.add(ops.absolute(x), 1)),
    "ThresholdedRelu": lambda node, x: ops.where(ops.greater(x, node.attr("alpha", 1.0)), x, 0),
}
CONVERTERS.update({name: rounding_once(converter) for name, converter in _ACTIVATIONS_IN_STEPS.items()})


def _celu(x: Value, alpha: float) -> Value:
    return ops.where(ops.less(x, 0), ops.multiply(ops.expm1(ops.divide(x, alpha)), alpha), x)


@converts("Pow")
def _pow(node: OnnxNode, base: Value, exponent: Value) -> Value:
    power, known = ops.power(base, exponent), scalar_value(exponent)
    if not (base.dtype.is_float and exponent.dtype.is_integer) or (known is not None and abs(known) <= 2**24):
        return power
    # As a float32, a larger exponent is always even.
    return ops.where(ops.equal(ops.bitwise_and(exponent, 1), 1), ops.copysign(power, base), power)


@converts("Sum", "Mean")
def _sum(node: OnnxNode, *inputs: Any) -> Value:
    dtype = same_dtype(*inputs)
    total = functools.reduce(ops.add, map(widened, inputs))
    return converted(total if node.op_type == "Sum" else ops.divide(total, len(inputs)), dtype)


@converts("IsInf")
def _is_inf(node: OnnxNode, x: Value) -> Value:
    positive, negative = node.attr("detect_positive", 1), node.attr("detect_negative", 1)
    return ops.bitwise_or(
        ops.equal(x, math.inf if positive else math.nan), ops.equal(x, -math.inf if negative else math.nan)
    )


@converts("Clip")
def _clip(node: OnnxNode, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    # A bound that is left out is the type's furthest finite number.
    largest = float(ml_dtypes.finfo(x.dtype.numpy).max) if x.dtype.is_float else None
    least = None if largest is None else -largest
    for op, bound in ((ops.maximum, low or node.attr("min", least)), (ops.minimum, high or node.attr("max", largest))):
        x = x if bound is None else op(x, bound)
    return x


def _log_sum_exp(x: Value, **attrs: Any) -> Value:
    peak = ops.reduce_max(x, axes=attrs["axes"], keepdims=True)
    peak = ops.where(ops.isinf(peak), 0, peak)
    total = ops.reduce_sum(ops.exp(ops.subtract(x, peak)), **attrs)
    return ops.add(ops.log(total), ops.reshape(peak, shape=total.shape))


def _sum_of_squares(x: Value, **attrs: Any) -> Value:
    return ops.reduce_sum(ops.integer_power(x, exponent=2), **attrs)


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceSum": ops.reduce_sum,
    "ReduceProd": ops.reduce_prod,
    "ReduceMean": ops.reduce_mean,
    "ReduceMax": ops.reduce_max,
    "ReduceMin": ops.reduce_min,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda x, **attrs: ops.reduce_sum(ops.absolute(x), **attrs),
    "ReduceL2": lambda x, **attrs: ops.sqrt(_sum_of_squares(x, **attrs)),
    "ReduceLogSum": lambda x, **attrs: ops.log(ops.reduce_sum(x, **attrs)),
    "ReduceLogSumExp": _log_sum_exp,
}
# Their sums may be beyond a narrow type though their results are not.
_WIDENED = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


@converts(*_REDUCTIONS)
def _reduce(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    default = () if node.attr("noop_with_empty_axes", 0) else None
    chosen = node.integers("axes", axes) or default
    reduce = functools.partial(_REDUCTIONS[node.op_type], axes=chosen, keepdims=bool(node.attr("keepdims", 1)))
    if node.op_type == "ReduceSumSquare":
        return converted(reduce(widened(x)), x.dtype)
    if node.op_type not in _WIDENED:
        return reduce(x)
    return ops.cast(reduce(ops.cast(x, dtype=accumulator(x.dtype) if x.dtype.is_float else "float64")), dtype=x.dtype)


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: OnnxNode, x: Value) -> Value:
    keepdims, last = bool(node.attr("keepdims", 1)), bool(node.attr("select_last_index", 0))
    return ops.arg_extreme(x, axis=node.attr("axis", 0), largest=node.op_type == "ArgMax", keepdims=keepdims, last=last)


@converts("CumSum", "CumProd")
def _cumulative(node: OnnxNode, x: Value, axis: Value) -> Value:
    axes = node.integers("axis", axis)
    if len(axes) != 1:
        raise Error("it needs exactly one axis")
    op = ops.cumsum if node.op_type == "CumSum" else ops.cumprod
    return op(x, axis=axes[0], exclusive=bool(node.attr("exclusive", 0)), reverse=bool(node.attr("reverse", 0)))
