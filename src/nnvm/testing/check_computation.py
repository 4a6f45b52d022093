"""Compares a symbol with a NumPy function."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from nnvm._lower import Lowered
from nnvm.compiler import build
from nnvm.symbol import Symbol
from nnvm.testing.config import ctx_list
from tvm._views import sizes
from tvm.contrib import graph_executor
from tvm.error import OpNotImplemented
from tvm.testing import assert_allclose


def _by_name(option: Any, names: Collection[str]) -> dict[str, Any]:
    """From one value for all the inputs, or a dictionary by their names or their symbols."""
    if not isinstance(option, Mapping):
        return {} if option is None else dict.fromkeys(names, option)
    return {key.attr("name") if isinstance(key, Symbol) else key: value for key, value in option.items()}  # type: ignore[misc]


def check_function(
    symbol: Symbol,
    forward: Callable[..., Any] | None = None,
    backward: Callable[..., Any] | None = None,
    grad_input_vars: Any = None,
    shape: Any = None,
    dtype: Any = None,
    in_range: Any = None,
    values: Mapping[Any, Any] | None = None,
    exclude_targets: Collection[str] | None = None,
    only_targets: Collection[str] | None = None,
    additional_params: Mapping[str, Any] | None = None,
    numerical_grads: Any = None,
    numerical_grads_params: Any = None,
    atol: float = 1e-5,
    rtol: float = 1e-5,
    quiet: bool = False,
) -> None:
    """Runs `symbol` on each device of `ctx_list`. Inputs that are not among `values` are random, within `in_range`."""
    if forward is None or backward is not None or numerical_grads is True:
        raise OpNotImplemented("check_function checks `forward` only: gradients are out of Tilewright's scope")
    names = symbol.list_input_names()
    given = {name: np.asarray(value) for name, value in _by_name(values, names).items()}
    shapes = {name: value.shape for name, value in given.items()} | _by_name(shape, names)
    dtypes = {name: value.dtype.name for name, value in given.items()} | _by_name(dtype, names)
    ranges, inputs = _by_name(in_range, names), {}
    for x in Lowered(symbol, shapes, dtypes).inputs:
        low, high = ranges.get(x.name, (-1, 1))
        random = np.random.uniform(low, high, sizes(x.shape))
        inputs[x.name] = np.asarray(given.get(x.name, random)).astype(x.dtype.numpy)
    expected = forward(**inputs, **(additional_params or {}))
    expected = list(expected) if isinstance(expected, list | tuple) else [expected]
    assert len(expected) == len(symbol.outputs), f"forward gives {len(expected)} results for {symbol}"
    for target, device in ctx_list():
        if target in (exclude_targets or ()) or (only_targets is not None and target not in only_targets):
            continue
        graph, library, _ = build(symbol, target, shapes, dtypes)
        module = graph_executor.create(graph, library, device)
        module.run(**inputs)
        for number, result in enumerate(expected):
            assert_allclose(module.get_output(number).numpy(), result, rtol=rtol, atol=atol)
