"""Turns layers whose factors are marked into products of integers. Their results are float32 again."""

from __future__ import annotations

import functools
import math

import numpy as np

from tilewright.graph.constants import constant_array, scalar_value
from tvm.error import TVMError
from tvm.relay import op
from tvm.relay._operator import Op
from tvm.relay.expr import Attrs, Call, Constant, Expr, Function, const, rewrite
from tvm.relay.quantize._annotate import LAYERS
from tvm.relay.quantize._calibrate import is_mark
from tvm.relay.quantize._config import current_qconfig
from tvm.relay.transform import FoldConstant, function_pass, module_pass
from tvm.transform import Pass


def _numbers(mark: Call) -> list[float]:
    """Its scale and its limits."""
    numbers = [scalar_value(x.value) if isinstance(x, Constant) else math.nan for x in mark.args[1:]]
    if any(map(math.isnan, numbers)):
        raise TVMError("the module has no scales yet: run calibrate() between annotate() and realize()")
    return numbers


def _codes(mark: Call) -> Expr:
    scale, lowest, highest = _numbers(mark)
    steps = op.multiply(mark.args[0], const(1 / scale, "float32"))
    whole = op.floor(op.add(steps, const(0.5))) if mark.attrs.rounding == "upward" else op.round(steps)
    return op.cast(op.clip(whole, lowest, highest), current_qconfig().get_dtype_by_kind(mark.attrs.kind))


def _require_room(layer: Call, data: Call, weights: Call) -> None:
    """No input may make a sum overflow."""
    nbit, source = current_qconfig().nbit_activation, weights.args[0]
    assert isinstance(source, Constant)
    codes = np.minimum(np.abs(constant_array(source.value)) / _numbers(weights)[0] + 0.5, _numbers(weights)[2]) // 1
    outputs = layer.attrs.get("kernel_layout", "OI").find("O")
    sums = codes.sum(axis=tuple(axis for axis in range(codes.ndim) if axis != outputs), dtype=np.float64)
    if sums.max(initial=0) * _numbers(data)[2] >= 2.0 ** (nbit - 1):
        raise TVMError(
            f"the sums of {layer.op.name} could overflow nbit_activation={nbit}; "
            "raise it and dtype_activation, or lower nbit_input or nbit_weight"
        )


def _realized(function: Function, *_: object) -> Function:
    codes = functools.cache(_codes)

    def rule(old: Expr, new: Expr) -> Expr:
        if not (isinstance(new, Call) and isinstance(new.op, Op) and new.op.name in LAYERS):
            return new
        data, weights = new.args
        if not (isinstance(data, Call) and isinstance(weights, Call) and is_mark(data) and is_mark(weights)):
            return new
        _require_room(new, data, weights)
        attrs = Attrs({**new.attrs.given, "out_dtype": current_qconfig().dtype_activation}, new.attrs)
        sums = Call(new.op, [codes(data), codes(weights)], attrs, span=new.span)
        return op.multiply(op.cast(sums, "float32"), const(_numbers(data)[0] * _numbers(weights)[0], "float32"))

    return rewrite(function, rule)


def realize() -> Pass:
    apply = function_pass(_realized, 1, "QuantizeRealize")
    return module_pass(lambda mod, _: FoldConstant()(apply(mod)), 1, "QuantizeRealize")
