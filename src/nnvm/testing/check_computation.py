"""Compares a symbol with a NumPy function."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nnvm._gradient import gradients
from nnvm._lower import Lowered
from nnvm.compiler import build
from nnvm.symbol import Group, Symbol, Variable
from nnvm.testing.config import ctx_list
from tilewright.graph import Value
from tvm._views import sizes
from tvm.contrib import graph_executor
from tvm.error import InvalidValue
from tvm.runtime.devices import Device
from tvm.testing import assert_allclose, check_numerical_grads

Arrays = Mapping[str, np.ndarray]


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
    """Runs `symbol` on each device of `ctx_list`. Inputs that are not among `values` are random, within `in_range`.

    `backward` also takes random `head_grads`, and gives the gradients at `grad_input_vars`, in order or by name.
    Gradients are compared with finite differences too, unless `numerical_grads` is false. By default, a check of
    `forward` alone leaves that out, since its function need not be smooth.
    """
    if numerical_grads not in (None, "if_possible", True, False):
        raise InvalidValue(f"numerical_grads must be a bool or 'if_possible', not {numerical_grads!r}")
    if numerical_grads in (None, "if_possible"):
        numerical_grads = backward is not None or forward is None
    if forward is None and backward is None and not numerical_grads:
        raise InvalidValue("there is nothing to check: give forward or backward, or allow numerical_grads")
    names = symbol.list_input_names()
    given = {name: np.asarray(value) for name, value in _by_name(values, names).items()}
    shapes = {name: value.shape for name, value in given.items()} | _by_name(shape, names)
    dtypes = {name: value.dtype.name for name, value in given.items()} | _by_name(dtype, names)
    lowered, ranges = Lowered(symbol, shapes, dtypes), _by_name(in_range, names)
    inputs = {x.name: _filled(x, given.get(x.name), ranges.get(x.name, (-1, 1))) for x in lowered.inputs}
    heads = {f"head_grads_{n}": _filled(y, None, (-1, 1)) for n, (_, y) in enumerate(lowered.outputs)}
    varied = [x.name for x in lowered.inputs if x.dtype.is_float] if grad_input_vars is None else grad_input_vars
    varied = [x.attr("name") if isinstance(x, Symbol) else x for x in varied]
    more = additional_params or {}
    for target, device in ctx_list():
        if target in (exclude_targets or ()) or (only_targets is not None and target not in only_targets):
            continue
        run = _compiled(symbol, inputs, target, device)
        if forward is not None:
            _compare(run(inputs), forward(**inputs, **more), rtol, atol)
        if backward is None and not numerical_grads:
            continue
        variables = {x.attr("name"): x for x in symbol.list_input_variables()}
        backwards = Group(gradients(symbol, [variables[name] for name in varied], list(map(Variable, heads))))
        found = dict(zip(varied, _compiled(backwards, inputs | heads, target, device)(inputs | heads), strict=True))
        if backward is not None:
            head_grads = list(heads.values()) if len(heads) > 1 else heads["head_grads_0"]
            expected = backward(head_grads=head_grads, **inputs, **more)
            is_named = isinstance(expected, Mapping)
            ours = [found[name] for name in (expected if is_named else varied)]
            _compare(ours, list(expected.values()) if is_named else expected, rtol, atol)
        if numerical_grads:
            check_numerical_grads(_weighted_sum(run, heads), inputs, found, **(numerical_grads_params or {}))


def _filled(x: Value, given: np.ndarray | None, bounds: Sequence[float]) -> np.ndarray:
    values = np.random.uniform(bounds[0], bounds[1], sizes(x.shape)) if given is None else given
    return np.asarray(values).astype(x.dtype.numpy)


def _compiled(symbol: Symbol, examples: Arrays, target: str, device: Device) -> Callable[[Arrays], list[np.ndarray]]:
    shapes, dtypes = {n: x.shape for n, x in examples.items()}, {n: x.dtype.name for n, x in examples.items()}
    graph, library, _ = build(symbol, target, shapes, dtypes)
    module = graph_executor.create(graph, library, device)

    def run(inputs: Arrays) -> list[np.ndarray]:
        module.run(**{name: np.asarray(inputs[name], dtypes[name]) for name in graph.index.input_names})
        return [module.get_output(number).numpy() for number in range(len(symbol.outputs))]

    return run


def _weighted_sum(run: Callable[[Arrays], list[np.ndarray]], weights: Arrays) -> Callable[..., float]:
    return lambda **inputs: sum(
        np.sum(y * w, dtype="float64") for y, w in zip(run(inputs), weights.values(), strict=True)
    )


def _compare(found: Sequence[np.ndarray], expected: object, rtol: float, atol: float) -> None:
    results = list(expected) if isinstance(expected, list | tuple) else [expected]
    assert len(results) == len(found), f"the reference gives {len(results)} results, but there are {len(found)}"
    for ours, theirs in zip(found, results, strict=True):
        assert_allclose(ours, theirs, rtol=rtol, atol=atol)
