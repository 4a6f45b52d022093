"""Recurrent layers, written out step by step. Each gives the outputs in the order computed, and its last state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tvm.relay import op
from tvm.relay.expr import Expr, const

Activation = Callable[[Expr], Expr]


def _linear(x: Expr, weight: Expr, bias: Expr | None) -> Any:
    return op.nn.dense(x, weight) if bias is None else op.nn.dense(x, weight) + bias


def _steps(inputs: Sequence[Expr], backwards: bool) -> list[tuple[int, Expr]]:
    return list(enumerate(inputs))[:: -1 if backwards else 1]


def rnn_cell(
    input_seqs: Sequence[Expr],
    hidden_state: Expr,
    w_inp: Expr,
    w_hid: Expr,
    b_inp: Expr | None = None,
    b_hid: Expr | None = None,
    backwards: bool = False,
    act: Activation = op.tanh,
) -> tuple[list[Expr], Expr]:
    outputs = []
    for _, x in _steps(input_seqs, backwards):
        hidden_state = act(_linear(x, w_inp, b_inp) + _linear(hidden_state, w_hid, b_hid))
        outputs.append(hidden_state)
    return outputs, hidden_state


def gru_cell(
    input_seqs: Sequence[Expr],
    hidden_state: Any,
    w_inp: Expr,
    w_hid: Expr,
    b_inp: Expr | None = None,
    b_hid: Expr | None = None,
    rz_act: Activation = op.sigmoid,
    n_act: Activation = op.tanh,
    backwards: bool = False,
    linear_before_reset: bool = True,
    sequence_lens: Expr | None = None,
) -> tuple[list[Expr], Expr]:
    """The gates are reset, update and new. Past a row's length its state stays, and its output is zero."""
    outputs = []
    weights, biases = op.split(w_hid, 3), [None] * 3 if b_hid is None else op.split(b_hid, 3)
    for step, x in _steps(input_seqs, backwards):
        given = op.split(_linear(x, w_inp, b_inp), 3, 1)
        reset, update = (rz_act(given[n] + _linear(hidden_state, weights[n], biases[n])) for n in range(2))
        if linear_before_reset:
            recalled = reset * _linear(hidden_state, weights[2], biases[2])
        else:
            recalled = _linear(reset * hidden_state, weights[2], biases[2])
        new = n_act(given[2] + recalled)
        output = state = (hidden_state - new) * update + new
        if sequence_lens is not None:
            is_inside = op.expand_dims(op.cast(sequence_lens, "int32") > const(step), 1)
            output, state = (op.where(is_inside, state, other) for other in (op.zeros_like(state), hidden_state))
        outputs.append(output)
        hidden_state = state
    return outputs, hidden_state


def lstm_cell(
    input_seqs: Sequence[Expr],
    hidden_state: Expr,
    cell_state: Any,
    w_inp: Expr,
    w_hid: Expr,
    b_inp: Expr | None = None,
    b_hid: Expr | None = None,
    proj: Expr | None = None,
    p_i: Expr | None = None,
    p_f: Expr | None = None,
    p_o: Expr | None = None,
    f_act: Activation = op.sigmoid,
    g_act: Activation = op.tanh,
    h_act: Activation = op.tanh,
    backwards: bool = False,
) -> tuple[list[Expr], Expr, Expr]:
    """The gates are input, forget, cell and output. The `p_` weights are peepholes."""

    def gate(value: Any, peephole: Expr | None, cell: Any) -> Any:
        return f_act(value if peephole is None else value + peephole * cell)

    outputs = []
    for _, x in _steps(input_seqs, backwards):
        i, f, g, o = op.split(_linear(x, w_inp, b_inp) + _linear(hidden_state, w_hid, b_hid), 4, -1)
        cell_state = gate(f, p_f, cell_state) * cell_state + gate(i, p_i, cell_state) * g_act(g)
        hidden_state = gate(o, p_o, cell_state) * h_act(cell_state)
        hidden_state = hidden_state if proj is None else op.nn.dense(hidden_state, proj)
        outputs.append(hidden_state)
    return outputs, hidden_state, cell_state
