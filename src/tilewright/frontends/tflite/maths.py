"""Converters for elementwise operators and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tilewright import ops
from tilewright.frontends.converters import Converter
from tilewright.frontends.tflite.images import channels_first, channels_last, each_position, is_image
from tilewright.frontends.tflite.table import MOVING, REAL, activated, clamped, known
from tilewright.frontends.tflite.tensors import Tensor
from tilewright.graph import Value, constant
from tilewright.ops.rules import normal_axis

RECTIFIERS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_LEAST_NORM = 1e-6


def _elementwise(function: Callable[..., Value]) -> Converter:
    def convert(*operands: Value, activation: int = 0) -> Value:
        return each_position(lambda *each: activated(function(*each), activation), operands)

    return convert


def _square(x: Value) -> Value:
    return ops.multiply(x, x)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "ABS": ops.absolute,
    "ADD": ops.add,
    "ADD_N": lambda *terms: functools.reduce(ops.add, terms),
    "ATAN2": ops.atan2,
    "BITWISE_XOR": ops.bitwise_xor,
    "CEIL": ops.ceil,
    "COS": ops.cos,
    "DIV": ops.divide,
    "ELU": ops.elu,
    "EQUAL": ops.equal,
    "EXP": ops.exp,
    "FLOOR": ops.floor,
    "FLOOR_DIV": ops.floor_divide,
    "FLOOR_MOD": ops.floor_mod,
    "GREATER": ops.greater,
    "GREATER_EQUAL": ops.greater_equal,
    "HARD_SWISH": lambda x: ops.multiply(x, ops.hard_sigmoid(x)),
    "LESS": ops.less,
    "LESS_EQUAL": ops.less_equal,
    "LOG": ops.log,
    "LOGICAL_AND": ops.bitwise_and,
    "LOGICAL_NOT": ops.logical_not,
    "LOGICAL_OR": ops.bitwise_or,
    "LOGISTIC": ops.sigmoid,
    "MUL": ops.multiply,
    "NEG": ops.negative,
    "NOT_EQUAL": ops.not_equal,
    "POW": ops.power,
    "PRELU": ops.prelu,
    "RIGHT_SHIFT": lambda x, count: ops.right_shift(x, ops.clip(count, 0, x.dtype.bits - 1)),
    "ROUND": ops.round_even,
    "RSQRT": ops.rsqrt,
    "SIGN": ops.sign,
    "SIN": ops.sin,
    "SQRT": ops.sqrt,
    "SQUARE": _square,
    "SQUARED_DIFFERENCE": lambda a, b: _square(ops.subtract(a, b)),
    "SUB": ops.subtract,
    "TANH": ops.tanh,
    **{kind: functools.partial(clamped, low=low, high=high) for kind, (low, high) in RECTIFIERS.items()},
}
REAL.update({kind: _elementwise(function) for kind, function in _FUNCTIONS.items()})
MOVING.update(MAXIMUM=_elementwise(ops.maximum), MINIMUM=_elementwise(ops.minimum), SELECT_V2=_elementwise(ops.where))


@REAL.converts("DEQUANTIZE", "QUANTIZE")
def _convert(x: Value) -> Value:
    """The importer does the rest, as for any operator on numbers."""
    return each_position(lambda y: ops.cast(y, dtype="float32"), [x]) if x.dtype != "float32" else x


@MOVING.converts("CAST")
def _cast(x: Value, *, results: Sequence[Tensor]) -> Value:
    return each_position(lambda y: ops.cast(y, dtype=results[0].dtype), [x])


@MOVING.converts("SELECT")
def _select(condition: Value, a: Value, b: Value) -> Value:
    """A vector of conditions chooses whole rows."""
    return ops.where(ops.along_axis(condition, 0, a.ndim) if condition.ndim == 1 < a.ndim else condition, a, b)


@REAL.converts("LEAKY_RELU")
def _leaky_relu(x: Value, *, alpha: float = 0.0) -> Value:
    return each_position(ops.prelu, [x, constant(alpha, x.dtype)])


@REAL.converts("GELU")
def _gelu(x: Value, *, approximate: int = 0) -> Value:
    return each_position(lambda y: ops.gelu(y, approximate=bool(approximate)), [x])


@REAL.converts("SOFTMAX")
def _softmax(x: Value, *, beta: float = 0.0) -> Value:
    return ops.softmax(x if beta == 1 else ops.multiply(x, beta))


@REAL.converts("LOG_SOFTMAX")
def _log_softmax(x: Value) -> Value:
    return ops.log_softmax(x)


@REAL.converts("L2_NORMALIZATION")
def _l2_normalization(x: Value) -> Value:
    return ops.divide(x, ops.maximum(ops.sqrt(ops.reduce_sum(_square(x), axes=-1, keepdims=True)), _LEAST_NORM))


@REAL.converts("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(x: Value, *, radius: int = 0, bias: float = 0.0, alpha: float = 0.0, beta: float = 0.0) -> Value:
    size = 2 * radius + 1
    return ops.local_response_norm(x, size=size, alpha=alpha * size, beta=beta, bias=bias, axis=-1)


def reduced_axes(x: Value, axes: Value) -> tuple[int, ...]:
    return tuple(sorted({normal_axis(axis, x.ndim) for axis in known(axes, "axes")})) if x.ndim else ()


def reduced(reduce: ops.Operator, x: Value, axes: tuple[int, ...], keep_dims: int) -> Value:
    if not axes:
        return x
    if not (is_image(x) and axes == tuple(range(1, x.ndim - 1))):
        return reduce(x, axes=axes, keepdims=bool(keep_dims))
    y = reduce(channels_first(x), axes=tuple(range(2, x.ndim)), keepdims=bool(keep_dims))
    return channels_last(y) if keep_dims else y


def _reduction(reduce: ops.Operator) -> Converter:
    def convert(x: Value, axes: Value, *, keep_dims: int = 0) -> Value:
        return reduced(reduce, x, reduced_axes(x, axes), keep_dims)

    return convert


REAL.update(MEAN=_reduction(ops.reduce_mean), SUM=_reduction(ops.reduce_sum), REDUCE_PROD=_reduction(ops.reduce_prod))
MOVING.update(dict.fromkeys(["REDUCE_MAX", "REDUCE_ANY"], _reduction(ops.reduce_max)))
MOVING.update(dict.fromkeys(["REDUCE_MIN", "REDUCE_ALL"], _reduction(ops.reduce_min)))


@MOVING.converts("ARG_MAX", "ARG_MIN")
def _arg_extreme(x: Value, axis: Value, *, kind: str, results: Sequence[Tensor]) -> Value:
    (along,) = known(axis, "axis")
    return ops.cast(ops.arg_extreme(x, axis=along, largest=kind == "ARG_MAX"), dtype=results[0].dtype)


@REAL.converts("CUMSUM")
def _cumsum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    (along,) = known(axis, "axis")
    return ops.cumsum(x, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))
