"""MXNet's arithmetic and reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tilewright import ops
from tilewright.frontends.mxnet.layers import CONVERTERS, converts
from tilewright.graph import Value
from tilewright.ops.rules import normal_axes

_UNARY: dict[str, Callable[[Value], Any]] = {
    **{name: getattr(ops, name) for name in ("ceil", "cos", "cosh", "erf", "exp", "floor", "log", "log10", "log2")},
    **{name: getattr(ops, name) for name in ("negative", "reciprocal", "relu", "rsqrt", "sigmoid", "sign", "sin")},
    **{name: getattr(ops, name) for name in ("sinh", "sqrt", "tan", "tanh", "trunc")},
    **{f"arc{name}": getattr(ops, f"a{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **dict.fromkeys(("BlockGrad", "_copy", "make_loss", "MakeLoss"), lambda x: x),
    **dict.fromkeys(("LinearRegressionOutput", "MAERegressionOutput"), lambda x: x),
    "LogisticRegressionOutput": ops.sigmoid,
    "abs": ops.absolute,
    "fix": ops.trunc,
    "round": ops.round_away,
    "square": lambda x: ops.multiply(x, x),
    "softsign": lambda x: ops.divide(x, ops.add(ops.absolute(x), 1)),
    "zeros_like": lambda x: ops.multiply(ops.integer_power(x, exponent=0), 0),
    "ones_like": lambda x: ops.integer_power(x, exponent=0),
}
CONVERTERS.update(_UNARY)

_BINARY = [
    # The operator, and its names on two tensors of one shape, on two that broadcast, and with a number.
    (ops.add, "elemwise_add", "add", "plus"),
    (ops.subtract, "elemwise_sub", "sub", "minus"),
    (ops.multiply, "elemwise_mul", "mul", "mul"),
    (ops.divide, "elemwise_div", "div", "div"),
    (ops.floor_mod, "_mod", "mod", "mod"),
    (ops.less, "_lesser", "lesser", "lesser"),
    (ops.less_equal, "_lesser_equal", "lesser_equal", "lesser_equal"),
    *(
        (getattr(ops, name), f"_{name}", name, name)
        for name in ("power", "maximum", "minimum", "equal", "not_equal", "greater", "greater_equal")
    ),
]


def _binary(op: ops.Operator, plain: str, broadcasting: str, with_number: str) -> None:
    """A comparison gives 0 or 1 in the type of its operands."""

    def typed(result: Value, x: Value) -> Any:
        return result if result.dtype == x.dtype else ops.cast(result, dtype=x.dtype)

    converts(plain, f"broadcast_{broadcasting}")(lambda a, b: typed(op(a, b), a))
    converts(f"_{with_number}_scalar")(lambda x, *, scalar, is_int=False: typed(op(x, scalar), x))
    converts(f"_r{with_number}_scalar")(lambda x, *, scalar, is_int=False: typed(op(scalar, x), x))


for _row in _BINARY:
    _binary(*_row)
CONVERTERS.update(_Plus=CONVERTERS["elemwise_add"], _plus=CONVERTERS["elemwise_add"])


@converts("add_n", "ElementWiseSum")
def add_n(*terms: Value) -> Any:
    return functools.reduce(ops.add, terms)


@converts("clip")
def clip(x: Value, *, a_min: float, a_max: float) -> Any:
    return ops.clip(x, a_min, a_max)


@converts("hard_sigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return ops.hard_sigmoid(x, alpha=alpha, beta=beta)


@converts("Cast", "amp_cast")
def cast(x: Value, *, dtype: str) -> Any:
    return ops.cast(x, dtype=dtype)


@converts("where")
def where(condition: Value, a: Value, b: Value) -> Any:
    """A vector of conditions chooses rows."""
    chosen = ops.cast(condition, dtype="bool")
    return ops.where(ops.along_axis(chosen, 0, a.ndim) if condition.ndim == 1 else chosen, a, b)


def _reduction(op: ops.Operator) -> Callable[..., Any]:
    def convert(x: Value, *, axis: Any = (), keepdims: bool = False, exclude: bool = False) -> Any:
        axes = normal_axes(None if axis == () else axis, x.ndim)
        axes = tuple(n for n in range(x.ndim) if n not in axes) if exclude and axis != () else axes
        return _never_a_scalar(op(x, axes=axes, keepdims=bool(keepdims)))

    return convert


def _position(largest: bool) -> Callable[..., Any]:
    def convert(x: Value, *, axis: int, keepdims: bool = False) -> Any:
        found = ops.arg_extreme(x, axis=axis, largest=largest, keepdims=bool(keepdims))
        return _never_a_scalar(ops.cast(found, dtype=x.dtype))

    return convert


def _never_a_scalar(x: Value) -> Any:
    return x if x.ndim else ops.reshape(x, shape=(1,))


CONVERTERS.update({name: _reduction(getattr(ops, f"reduce_{name}")) for name in ("sum", "mean", "prod", "max", "min")})
CONVERTERS.update(argmax=_position(True), argmin=_position(False))


@converts("dot")
def dot(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """A transposed operand gives the axis at its other end."""
    return _never_a_scalar(
        ops.tensordot(a, b, (0 if transpose_a else a.ndim - 1,), (b.ndim - 1 if transpose_b else 0,))
    )


@converts("batch_dot")
def batch_dot(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    return ops.matmul(ops.swap_last_axes(a) if transpose_a else a, ops.swap_last_axes(b) if transpose_b else b)
