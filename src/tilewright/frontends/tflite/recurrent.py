"""The converter for the fused LSTM."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.tflite.table import REAL, activated
from tilewright.graph import Value, apply, containers, flow

_TANH = 4
_GATES = range(4)
"""Input, forget, cell and output. These are the positions of their operands, from the first of each kind."""
_WEIGHTS, _RECURRENT, _BIASES, _HIDDEN, _MEMORY = 0, 4, 11, 17, 18
STATE_POSITIONS = (_HIDDEN + 1, _MEMORY + 1)


@REAL.converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(
    x: Value, *operands: Value | None, activation: int = 0, cell_clip: float = 0, time_major: int = 0
) -> list[Value]:
    """Every step's output, and then the next values of its two variables.

    `ops.lstm` clips the gates' inputs, whereas this clips the memory, so it is a loop.
    """
    given = {n: operand for n, operand in enumerate(operands) if operand}
    if given.keys() != {_HIDDEN, _MEMORY, *(first + n for first in (_WEIGHTS, _RECURRENT, _BIASES) for n in _GATES)}:
        raise Error("peepholes, a projection, layer norms and coupled gates are not supported")
    w, r, bias = (
        ops.concatenate(*(given[first + n] for n in _GATES), axis=0) for first in (_WEIGHTS, _RECURRENT, _BIASES)
    )
    steps = x if time_major else ops.transpose(x, axes=(1, 0, 2))
    sums, units = ops.add(ops.matmul(steps, ops.swap_last_axes(w)), bias), r.shape[1]

    def squashed(y: Value) -> Value:
        return ops.tanh(y) if activation == _TANH else activated(y, activation)

    def step(time: Value, state: Sequence[Value]) -> tuple[None, list[Value]]:
        total = ops.add(ops.take(sums, time), ops.matmul(state[0], ops.swap_last_axes(r)))
        admit, keep, new, show = ops.split(total, 1, [units] * len(_GATES))
        memory = ops.add(ops.multiply(ops.sigmoid(keep), state[1]), ops.multiply(ops.sigmoid(admit), squashed(new)))
        memory = ops.clip(memory, -cell_clip, cell_clip) if cell_clip > 0 else memory
        hidden = ops.multiply(ops.sigmoid(show), squashed(memory))
        return None, [hidden, memory, hidden]

    first = [ops.reshape(given[n], shape=(steps.shape[1], units)) for n in (_HIDDEN, _MEMORY)]
    hidden, memory, outputs = flow.loop(step, first, apply(ops.sizes, values=steps.shape[:1]), None, [sums])
    y = ops.reshape(containers.stack(outputs), shape=(*steps.shape[:2], units))
    last = [ops.reshape(state, shape=given[n].shape) for state, n in ((hidden, _HIDDEN), (memory, _MEMORY))]
    return [y if time_major else ops.transpose(y, axes=(1, 0, 2)), *last]
