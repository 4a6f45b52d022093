"""References for the layers of sequence models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tvm.topi.testing.arrays import Array, softmax_python


def attention_python(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    qk_scale: float | None,
    causal: str | None,
    window_size: int | None = None,
    layout: str = "BSNH",
) -> Array:
    """A causal mask's diagonal starts at the "TopLeft", or ends at the "BottomRight". Heads may share keys.

    As in TVM, a window reaches back from the top left diagonal in both cases.
    """
    order = [layout.index(axis) for axis in "BNSH"]
    q, k, v = (x.transpose(order) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if qk_scale is None else qk_scale)
    scores = scores if bias is None else scores + bias
    if causal not in (None, "none"):
        queries, keys = scores.shape[-2:]
        age, lead = np.arange(queries)[:, None] - np.arange(keys), {"TopLeft": 0, "BottomRight": abs(keys - queries)}
        scores = np.where((age >= -lead[causal]) & (age < (window_size or np.inf)), scores, -np.inf)
    return np.asarray(softmax_python(scores, -1) @ v, q.dtype).transpose(np.argsort(order))


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def lstm_python(
    Xs: Array,
    Wi: Array,
    Wh: Array,
    Bi: Array | None = None,
    Bh: Array | None = None,
    h_init: Array | None = None,
    c_init: Array | None = None,
    proj: Array | None = None,
    p_i: Array | None = None,
    p_f: Array | None = None,
    p_o: Array | None = None,
    f_act: Callable[[Array], Array] = _sigmoid,
    g_act: Callable[[Array], Array] = np.tanh,
    h_act: Callable[[Array], Array] = np.tanh,
    reverse: bool = False,
    weight_layout: str = "IFGO",
) -> tuple[Array, Array]:
    h = np.zeros((Xs.shape[1], Wh.shape[1]), Xs.dtype) if h_init is None else h_init
    c = np.zeros((Xs.shape[1], len(Wh) // 4), Xs.dtype) if c_init is None else c_init
    bias = sum(b for b in (Bi, Bh) if b is not None)
    into, forget, out = (0 if p is None else p for p in (p_i, p_f, p_o))
    hidden, cells = [], []
    for x in Xs[::-1] if reverse else Xs:
        gates = dict(zip(weight_layout, np.split(x @ Wi.T + h @ Wh.T + bias, 4, -1), strict=True))
        c = f_act(gates["F"] + forget * c) * c + f_act(gates["I"] + into * c) * g_act(gates["G"])
        h = f_act(gates["O"] + out * c) * h_act(c)
        h = h if proj is None else h @ proj.T
        hidden.append(h)
        cells.append(c)
    return np.stack(hidden), np.stack(cells)
