"""Converters for recurrent layers."""

from __future__ import annotations

from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.onnx.node import OnnxNode, converts
from tilewright.graph import Value
from tilewright.ir.shapes import format_shape, same_shape

_PARAMETERS = {
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
}
"""The default alpha and beta of each activation that has them."""


@converts("RNN", "GRU", "LSTM")
def _recurrent(node: OnnxNode, x: Value, w: Value, r: Value, bias: Value | None = None, *more: Any) -> list[Value]:
    batch_first, units = node.attr("layout", 0), node.attr("hidden_size", r.shape[-1])
    if not same_shape([units], r.shape[-1:]):
        raise Error(f"its hidden_size is {units}, but its recurrent weights have the shape {format_shape(r.shape)}")

    def swapped(value: Any) -> Any:
        return ops.transpose(value, axes=(1, 0, 2)) if batch_first and value is not None else value

    lengths, hidden, memory, peepholes = more + (None,) * (4 - len(more))
    options = {"lengths": lengths, "hidden": swapped(hidden), "clip": node.attr("clip", None)}
    options |= {"direction": node.attr("direction", "forward"), "activations": _activations(node)}
    if node.op_type == "LSTM":
        layer = ops.lstm
        options |= {
            "memory": swapped(memory),
            "peepholes": peepholes,
            "input_forget": bool(node.attr("input_forget", 0)),
        }
    elif node.op_type == "GRU":
        layer, options["linear_before_reset"] = ops.gru, bool(node.attr("linear_before_reset", 0))
    else:
        layer = ops.rnn
        # The standard's own default names two, whatever the direction.
        if options["direction"] != "bidirectional" and len(options["activations"]) == 2:
            del options["activations"][1]
    y, *states = layer(swapped(x), w, r, bias, **options)
    if lengths and (hidden or memory):
        # The standard is silent on a sequence of no steps. ONNX Runtime gives zeros, and not the initial states.
        states = [ops.where(ops.expand_dims(ops.equal(lengths, 0), [1]), 0, state) for state in states]
    return [ops.transpose(y, axes=(1, 0, 2, 3) if batch_first else (0, 2, 1, 3)), *map(swapped, states)]


def _activations(node: OnnxNode) -> list[ops.Activation]:
    """Each takes the next alpha and beta only if it has use for them."""
    given = [iter(node.attr(name, ())) for name in ("activation_alpha", "activation_beta")]
    names = [name.decode(errors="replace").lower() for name in node.attr("activations", ())]
    return [ops.Activation(name, *map(next, given, _PARAMETERS.get(name, ()))) for name in names]
