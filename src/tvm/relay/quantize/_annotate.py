"""Marks the factors of the layers that are to be quantized."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright import ops
from tilewright.graph import Value
from tvm.error import TVMError
from tvm.relay import op
from tvm.relay._operator import Op, operator
from tvm.relay.expr import Call, Constant, Expr, Function, const, rewrite
from tvm.relay.quantize._config import QAnnotateKind, current_qconfig
from tvm.relay.transform import InferType, function_pass, module_pass
from tvm.transform import Pass

Rewrite: TypeAlias = Callable[[Call, Sequence[Expr], "QuantizeContext"], Expr | None]
"""From a typed call and its new arguments to what replaces it, or None to keep it."""
Rules: TypeAlias = dict[str, tuple[int, Rewrite]]
LAYERS = ("nn.conv1d", "nn.conv2d", "nn.dense")
SIMULATED = "relay.op.annotation.simulated_quantize"
_ANNOTATE: Rules = {}
_PARTITION: Rules = {}


@operator("relay.op.annotation")
def simulated_quantize(
    data: Value,
    dom_scale: Value,
    clip_min: Value,
    clip_max: Value,
    kind: int,
    sign: bool = True,
    rounding: str = "round",
) -> Value:
    """The nearest multiple of `dom_scale` within the limits. Halves go away from zero, or else "upward"."""
    if kind == QAnnotateKind.IDENTITY:
        return data
    steps = ops.clip(ops.divide(data, dom_scale), clip_min, clip_max)
    return ops.multiply(ops.floor(ops.add(steps, 0.5)) if rounding == "upward" else ops.round_away(steps), dom_scale)


class QuantizeContext:
    """What a pass over one function has met so far."""

    Current: QuantizeContext | None = None

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._convolutions, self._is_stopped = 0, False
        self.after_layers: set[Expr] = set()
        """The calls that follow a quantized layer, or are one."""
        self.marks: dict[tuple[Expr, int], Expr] = {}

    def check_to_skip(self, ref_call: Call) -> bool:
        """To be asked once for each call, in order."""
        if ref_call.op.name != "nn.conv2d":
            return self._is_stopped
        self._convolutions += 1
        return self._is_stopped or self._convolutions - 1 in (current_qconfig().skip_conv_layers or ())

    def stop_quantize(self) -> None:
        self._is_stopped = True


_context: contextvars.ContextVar[QuantizeContext] = contextvars.ContextVar("quantize")


def quantize_context() -> QuantizeContext:
    if _context.get(None) is None:
        _context.set(QuantizeContext())
    QuantizeContext.Current = _context.get()
    return _context.get()


def _register(rules: Rules, op_name: str, frewrite: Rewrite | None, level: int) -> Callable[..., object]:
    if frewrite is None:
        return lambda function: _register(rules, op_name, function, level)
    held = rules.get(op_name, (-1,))[0]
    if held == level:
        raise TVMError(f"{op_name} has a function of level {level} already; give this one a higher level")
    if held < level:
        rules[op_name] = level, frewrite
    return frewrite


def register_annotate_function(op_name: str, frewrite: Rewrite | None = None, level: int = 10) -> Callable[..., object]:
    return _register(_ANNOTATE, op_name, frewrite, level)


def register_partition_function(
    op_name: str, frewrite: Rewrite | None = None, level: int = 10
) -> Callable[..., object]:
    return _register(_PARTITION, op_name, frewrite, level)


def attach_simulated_quantize(data: Expr, kind: int, sign: bool = True, rounding: str = "round") -> Expr:
    """Until it is calibrated, its scale is NaN."""
    marks = quantize_context().marks
    if (data, kind) not in marks:
        marks[data, kind] = simulated_quantize(
            data, *[const(float("nan"))] * 3, kind=kind, sign=sign, rounding=rounding
        )
    return marks[data, kind]


def _is_wanted(call: Call, context: QuantizeContext) -> bool:
    if call.op.name == "nn.dense" and current_qconfig().skip_dense_layer:
        return False
    return not context.check_to_skip(call) and call.checked_type.dtype == call.args[0].checked_type.dtype == "float32"


def _annotate_layer(call: Call, args: Sequence[Expr], context: QuantizeContext) -> Expr | None:
    if not _is_wanted(call, context):
        return None
    if not isinstance(args[1], Constant):
        raise TVMError(f"the weights of {call.op.name} must be constants to be quantized: give them in params")
    is_upward = call.args[0] in context.after_layers and current_qconfig().rounding == "UPWARD"
    data = attach_simulated_quantize(args[0], QAnnotateKind.INPUT, rounding="upward" if is_upward else "round")
    context.after_layers.add(call)
    return call.with_children([call.op, data, attach_simulated_quantize(args[1], QAnnotateKind.WEIGHT)])


def _end_section(call: Call, args: Sequence[Expr], context: QuantizeContext) -> Expr | None:
    return op.annotation.stop_fusion(call.with_children([call.op, *args])) if _is_wanted(call, context) else None


def _stop(call: Call, args: Sequence[Expr], context: QuantizeContext) -> None:
    """As in TVM, the head of a network stays in floats, once there is a quantized layer before it."""
    if call in context.after_layers:
        context.stop_quantize()


for _name in LAYERS:
    register_annotate_function(_name, _annotate_layer)
    register_partition_function(_name, _end_section)
register_annotate_function("nn.global_avg_pool2d", _stop)


def _apply(rules: Rules, function: Function, *_: object) -> Function:
    context, config = quantize_context(), current_qconfig()

    def rule(old: Expr, new: Expr) -> Expr:
        if not context.after_layers.isdisjoint(old.children):
            context.after_layers.add(old)
        if not (isinstance(old, Call) and isinstance(old.op, Op) and old.op.name in rules and config.guard(old)):
            return new
        replacement = rules[old.op.name][1](old, new.children[1:], context)
        return new if replacement is None else replacement

    context.reset()
    try:
        return rewrite(function, rule)
    finally:
        context.reset()


def _pass_of(rules: Rules, name: str) -> Pass:
    apply = function_pass(functools.partial(_apply, rules), 1, name)
    return module_pass(lambda mod, _: apply(InferType()(mod)), 1, name)


def annotate() -> Pass:
    return _pass_of(_ANNOTATE, "QuantizeAnnotate")


def partition() -> Pass:
    """Ends each section of low precision, which here is one layer, with `stop_fusion`."""
    return _pass_of(_PARTITION, "QuantizePartition")
