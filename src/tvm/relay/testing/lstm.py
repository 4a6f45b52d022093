"""A long short-term memory (Hochreiter and Schmidhuber, 1997), unrolled, with weights of its own at each step."""

from __future__ import annotations

from tvm.error import InvalidValue
from tvm.relay import op
from tvm.relay.expr import Function, Tuple, TupleGetItem, Var, as_function, var
from tvm.relay.scope_builder import ScopeBuilder
from tvm.relay.testing import layers
from tvm.relay.ty import TensorType, TupleType


def _weights(suffix: str, num_hidden: int, dtype: str) -> list[Var]:
    shapes = {"weight": (4 * num_hidden, num_hidden), "bias": (4 * num_hidden,)}
    return [
        var(f"{source}{suffix}_{role}", shape=shape, dtype=dtype)
        for source in ("i2h", "h2h")
        for role, shape in shapes.items()
    ]


def lstm_cell(num_hidden: int, batch_size: int = 1, dtype: str = "float32", name: str = "") -> Function:
    """One step: from an input, the states (h, c) and four weights, to the output and the next states.

    The weights are parameters of the function, so `name` names nothing.
    """
    rows = TensorType((batch_size, num_hidden), dtype)
    pair, weights, scope = TupleType([rows, rows]), _weights("", num_hidden, dtype), ScopeBuilder()
    inputs, states = Var("inputs", rows), Var("states", pair)
    from_input = scope.let("i2h", layers.dense_add_bias(inputs, weights[0], weights[1], 4 * num_hidden))
    from_state = scope.let(
        "h2h", layers.dense_add_bias(TupleGetItem(states, 0), weights[2], weights[3], 4 * num_hidden)
    )
    gates = scope.let("gates", op.split(op.add(from_input, from_state), 4, axis=1).astuple())
    enter, forget, candidate, leave = (TupleGetItem(gates, n) for n in range(4))
    cell = scope.let("next_c", op.sigmoid(forget) * TupleGetItem(states, 1) + op.sigmoid(enter) * op.tanh(candidate))
    hidden = scope.let("next_h", op.sigmoid(leave) * op.tanh(cell))
    scope.ret(Tuple([hidden, Tuple([hidden, cell])]))
    return Function([inputs, states, *weights], scope.get(), TupleType([rows, pair]))


def get_net(iterations: int, num_hidden: int, batch_size: int = 1, dtype: str = "float32") -> Function:
    """It gives the last output. As in TVM, each step has an input, and all of those are called "data"."""
    if iterations < 1:
        raise InvalidValue(f"an LSTM needs at least one step, not {iterations}")
    scope = ScopeBuilder()
    zeros = scope.let("zeros", op.zeros((batch_size, num_hidden), dtype))
    states = scope.let("init_states", Tuple([zeros, zeros]))
    for step in range(iterations):
        data = var("data", shape=(batch_size, num_hidden), dtype=dtype)
        cell = lstm_cell(num_hidden, batch_size, dtype)
        results = scope.let(f"call_{step}", cell(data, states, *_weights(f"_{step}", num_hidden, dtype)))
        states = scope.let(f"states_{step}", TupleGetItem(results, 1))
    scope.ret(TupleGetItem(results, 0))
    return as_function(scope.get())


get_workload = layers.workload(get_net)
