"""A long short-term memory, as a scan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import te, tir
from tvm.error import InvalidValue

__all__ = ["lstm"]


def lstm(
    Xs: Any,
    Wi: Any,
    Wh: Any,
    Bi: Any = None,
    Bh: Any = None,
    h_init: Any = None,
    c_init: Any = None,
    proj: Any = None,
    p_i: Any = None,
    p_f: Any = None,
    p_o: Any = None,
    f_act: Callable[[Any], Any] = tir.sigmoid,
    g_act: Callable[[Any], Any] = tir.tanh,
    h_act: Callable[[Any], Any] = tir.tanh,
    reverse: bool = False,
    weight_layout: str = "IFGO",
) -> Any:
    """The hidden and the cell states after each step of `Xs`, which is (steps, batch, features)."""
    if sorted(weight_layout) != sorted("IFGO"):
        raise InvalidValue(f"weight_layout must be the letters I, F, G and O in some order, not {weight_layout!r}")
    (steps, batch, features), cells, outputs = Xs.shape, Wh.shape[0] // 4, Wh.shape[1]
    zero = tir.const(0, Xs.dtype)

    def each_step(width: Any, element: Callable[..., Any], name: str) -> Any:
        """Step 0 is the first state."""
        return te.compute((steps + 1, batch, width), element, name)

    def product(read: Callable[..., Any], weight: Any, depth: Any) -> Callable[..., Any]:
        k = te.reduce_axis((0, depth), "k")
        return lambda t, b, j: te.sum(read(t, b, k) * weight[j, k], axis=k)

    def first(given: Any, width: Any, name: str) -> Any:
        return te.compute((1, batch, width), lambda _, b, j: zero if given is None else given[b, j], name)

    h, c = (te.placeholder((steps + 1, batch, n), Xs.dtype, name) for n, name in ((outputs, "h"), (cells, "c")))
    from_input = te.compute((steps, batch, 4 * cells), product(Xs, Wi, features), "from_input")
    from_state = each_step(4 * cells, product(lambda t, b, k: h[t - 1, b, k], Wh, outputs), "from_state")

    def gate(letter: str, t: Any, b: Any, j: Any, peephole: Any = None, cell: Any = None) -> Any:
        row = weight_layout.index(letter) * cells + j
        total = from_input[steps - t if reverse else t - 1, b, row] + from_state[t, b, row]
        total = sum((bias[row] for bias in (Bi, Bh) if bias is not None), total)
        return total if peephole is None else total + peephole[b, j] * cell

    def cell_at(t: Any, b: Any, j: Any) -> Any:
        old = c[t - 1, b, j]
        kept, added = f_act(gate("F", t, b, j, p_f, old)), f_act(gate("I", t, b, j, p_i, old))
        return kept * old + added * g_act(gate("G", t, b, j))

    new_c = each_step(cells, cell_at, "next_c")
    new_h = each_step(
        cells, lambda t, b, j: f_act(gate("O", t, b, j, p_o, new_c[t, b, j])) * h_act(new_c[t, b, j]), "next_h"
    )
    if proj is not None:
        new_h = each_step(outputs, product(new_h, proj, cells), "projected_h")
    firsts = [first(h_init, outputs, "h_init"), first(c_init, cells, "c_init")]
    states = te.scan(firsts, [new_h, new_c], [h, c], name="lstm_scan")

    def without_first(state: Any, name: str) -> Any:
        return te.compute((steps, *state.shape[1:]), lambda t, b, j: state[t + 1, b, j], name)

    return without_first(states[0], "hidden_states"), without_first(states[1], "cell_states")
