"""One conversation or stream of a model with state."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.executor import Executor
from tilewright.runtime.inputs import as_input, bind_symbols, describe
from tilewright.runtime.plan import Plan, State
from tilewright.runtime.sizes import evaluate_size, symbols_in
from tilewright.signature import TensorSpec, as_declared, by_name, spec


class Session:
    """Made by `Model.session`. It holds the model's state on its device, and each run replaces that.

    A run that raises an error leaves the state as it was. Calls from several threads take turns.
    """

    def __init__(self, executor: Executor, initial: Mapping[str, Any] | None = None) -> None:
        self._plan, self._lock = executor.plan, threading.Lock()
        self._states = {state.current.name: state for state in self._plan.states}
        self._held = executor.open_state(_first_values(self._plan, {} if initial is None else initial))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(spec, self._plan.inputs))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(spec, self._plan.outputs))

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Like `Model.run`, without the inputs and the outputs that are state."""
        if isinstance(inputs, Mapping) and not self._states.keys().isdisjoint(inputs):
            name = next(name for name in inputs if name in self._states)
            raise Error(
                f"input {name!r} is state, which the session holds; give its first value in session(initial=...)"
            )
        with self._lock:
            return self._held.run(inputs)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Like `run`, with inputs by position or by name. Gives the one output, or a tuple of several."""
        outputs = self.run(by_name(self._plan.inputs, positional, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def reset(self) -> None:
        """Starts again from what the session started with."""
        with self._lock:
            self._held.reset()

    def read(self) -> dict[str, np.ndarray]:
        """A copy of the state, as `Model.session` takes it. What still has its default is left out."""
        with self._lock:
            held = self._held.read()
        return {name: _as_given(self._states[name], array) for name, array in held.items()}

    def __reduce__(self) -> NoReturn:
        raise TypeError("a session can't be copied or pickled; use model.session(session.read())")

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(describe, ports)) for ports in (self._plan.inputs, self._plan.outputs))
        return f"<tilewright.Session {inputs} -> {outputs}>"


def _first_values(plan: Plan, initial: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Copies of the user's arrays as they are held, and zeros for the states whose sizes those decide."""
    if not isinstance(initial, Mapping):
        raise Error(f"initial must be a dictionary from the names of state to arrays, not a {type(initial).__name__}")
    ports = {state.current.name: as_declared(state, state.current) for state in plan.states}
    for name in initial:
        if name not in ports:
            known = f"its state is {', '.join(map(describe, ports.values()))}" if ports else "it has no state"
            raise Error(f"initial names {name!r}, which is no state of the model: {known}")
    arrays = {name: as_input(ports[name], value) for name, value in initial.items()}
    sizes = bind_symbols([ports[name] for name in arrays], (), [array.shape for array in arrays.values()])
    own = sizes.keys() - set(symbols_in(size for port in plan.inputs for size in port.shape))
    held = {}
    for state in plan.states:
        name = state.current.name
        if name in arrays:
            held[name] = _as_held(state, arrays[name], sizes)
        elif state.start is None or not own.isdisjoint(state.current.shape):
            held[name] = _zeros(state, sizes)
    return held


def _zeros(state: State, sizes: Mapping[str, int]) -> np.ndarray:
    shape = []
    for size, start in zip(state.current.shape, state.start or state.current.shape, strict=True):
        wanted = size if size in sizes else start
        if not sizes.keys() >= set(symbols_in([wanted])):
            port = describe(as_declared(state, state.current))
            raise Error(
                f"the state {port} needs a first value in `initial`, since nothing else gives its size {size!r}"
            )
        shape.append(evaluate_size(wanted, sizes))
    return np.zeros(shape, as_dtype(state.current.dtype).numpy)


def _as_held(state: State, given: np.ndarray | Array, sizes: Mapping[str, int]) -> np.ndarray:
    for size, most in zip(state.current.shape, state.layout, strict=True):
        if isinstance(size, str) and sizes[size] > evaluate_size(most, sizes):
            name = state.current.name
            raise Error(
                f"the size {size!r} is {sizes[size]} in the state {name!r}, but max_sizes allows at most {most}"
            )
    array = given.numpy() if isinstance(given, Array) else given
    with np.errstate(over="ignore"):
        return array.transpose(state.declaration.order).astype(as_dtype(state.current.dtype).numpy, order="C")


def _as_given(state: State, array: np.ndarray) -> np.ndarray:
    axes = np.argsort(state.declaration.order).tolist()
    return array.transpose(axes).astype(as_dtype(state.declaration.dtype).numpy, order="C", copy=False)
