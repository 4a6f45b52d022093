"""Converters for stacks of recurrent layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import CONVERTERS, TRAINING
from tilewright.graph import Value
from tilewright.ir import as_dim


def _stack_of(layer: Callable[..., Sequence[Value]], gates: Sequence[int]) -> Callable[..., list[Value]]:
    """`gates` says where PyTorch keeps each of ours."""

    def reordered(x: Value) -> Value:
        parts = ops.split(x, 0, [as_dim(x.shape[0] // len(gates))] * len(gates))
        return ops.concatenate(*(parts[gate] for gate in gates), axis=0)

    def convert(
        x: Value,
        state: Value | Sequence[Value],
        weights: Sequence[Value],
        has_biases: bool,
        depth: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Value]:
        directions, each = 1 + bidirectional, 4 if has_biases else 2
        if training and dropout:
            raise Error(TRAINING)
        if len(weights) != depth * directions * each:
            raise Error("an LSTM with projections is not supported")
        states = [state] if isinstance(state, Value) else state
        x, lasts = ops.transpose(x, axes=(1, 0, 2)) if batch_first else x, []
        for first in range(0, depth * directions, directions):
            own = [reordered(w) for w in weights[first * each : (first + directions) * each]]
            w, r, *biases = (ops.stack(own[n::each]) for n in range(each))
            initial = [ops.slice_axis(part, 0, first, first + directions) for part in states]
            y, *last = layer(
                x,
                w,
                r,
                ops.concatenate(*biases, axis=1) if biases else None,
                direction="bidirectional" if bidirectional else "forward",
                **dict(zip(("hidden", "memory"), initial, strict=False)),
            )
            x = ops.reshape(y, shape=(*y.shape[:2], directions * y.shape[3]))
            lasts.append(last)
        y = ops.transpose(x, axes=(1, 0, 2)) if batch_first else x
        return [y, *(ops.concatenate(*parts, axis=0) for parts in zip(*lasts, strict=True))]

    return convert


def _relu_layer(x: Value, w: Value, *rest: Any, **options: Any) -> Sequence[Value]:
    return ops.rnn(x, w, *rest, activations=[ops.Activation("relu")] * w.shape[0], **options)  # type: ignore[operator]


CONVERTERS.update(
    {
        "aten.lstm.input": _stack_of(ops.lstm, (0, 3, 1, 2)),
        "aten.gru.input": _stack_of(functools.partial(ops.gru, linear_before_reset=True), (1, 0, 2)),
        "aten.rnn_tanh.input": _stack_of(ops.rnn, (0,)),
        "aten.rnn_relu.input": _stack_of(_relu_layer, (0,)),
    }
)
