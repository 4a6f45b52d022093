"""A compiled model, as users hold it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.quantisation import Quantisation
from tilewright.runtime.array import Array
from tilewright.runtime.executor import Executor
from tilewright.runtime.inputs import describe, in_order
from tilewright.runtime.memory import aligned_copy
from tilewright.runtime.plan import Plan
from tilewright.runtime.saved import save_plan
from tilewright.session import Session
from tilewright.signature import TensorSpec, all_inputs, all_outputs, by_name, merged, spec

_Overrides: TypeAlias = Callable[[Mapping[str, Any]], "Model | None"]
"""Gives the model that takes these inputs, if some of them replace defaults that were compiled as constants."""


class Model:
    """Made by `compile` and `load`. Any number of threads may run one model at once."""

    def __init__(
        self, plan: Plan, threads: int, overrides: _Overrides | None = None, quantisation: Quantisation | None = None
    ) -> None:
        self._plan, self._threads, self._overrides, self._quantisation = plan, threads, overrides, quantisation
        self._inputs = all_inputs(plan)
        self._loaded: Executor | None = None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(spec, self._inputs))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(spec, all_outputs(self._plan)))

    @property
    def target(self) -> str:
        return self._plan.target

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def quantisation(self) -> Quantisation | None:
        """What `compile` chose on calibration data, and the error that remains. A saved file doesn't keep it."""
        return self._quantisation

    @property
    def _executor(self) -> Executor:
        """Made at the first run, since a model for another machine can be compiled and saved here, but not loaded."""
        if self._loaded is None:
            self._loaded = Executor(self._plan, self._threads)
        return self._loaded

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs, in the model's order, as new NumPy arrays. An input is an array, or any DLPack tensor.

        A model with state takes and gives that too. A `session` holds it instead.
        """
        if self._overrides is not None and isinstance(inputs, Mapping) and (other := self._overrides(inputs)):
            return other.run(inputs)
        return self._run_with_state(inputs) if self._plan.states else self._executor.run(inputs)

    def _run_with_state(self, inputs: Mapping[str, Any]) -> list[Any]:
        session, feed = self._session_for(inputs)
        outputs = session.run(feed)
        following: dict[str, Any] = session.read()
        if on_gpu := next((y for y in outputs if isinstance(y, Array)), None):
            following = {name: Array.wrap(array).copy_to(on_gpu.device) for name, array in following.items()}
        return merged(outputs, {state.declaration.output: following[state.current.name] for state in self._plan.states})

    def _session_for(self, inputs: Mapping[str, Any]) -> tuple[Session, dict[str, Any]]:
        """A session that starts from the state among all of the model's inputs, and the other inputs."""
        names = [state.current.name for state in self._plan.states]
        if isinstance(inputs, Mapping) and (missing := [name for name in names if name not in inputs]):
            raise Error(f"input {missing[0]!r} is state; give it too, or use model.session(), which holds it")
        in_order(self._inputs, inputs)
        feed = {name: value for name, value in inputs.items() if name not in names}
        return self.session({name: inputs[name] for name in names}), feed

    def session(self, initial: Mapping[str, Any] | None = None) -> Session:
        """A new holder of the model's state. What `initial` doesn't name starts as zeros, with growing axes empty."""
        return Session(self._executor, initial)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Like `run`, with inputs by position or by name. Gives the one output, or a tuple of several.

        Given only a dictionary of columns, as a stage of Ray Data is, it gives those with the outputs among them.
        """
        if len(positional) == 1 and not named and isinstance(columns := positional[0], Mapping):
            if self._overrides is not None and (other := self._overrides(columns)):
                return other(columns)
            results = self.run({port.name: columns[port.name] for port in self._inputs if port.name in columns})
            return {**columns, **{port.name: y for port, y in zip(all_outputs(self._plan), results, strict=True)}}
        outputs = self.run(by_name(self._inputs, positional, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file that `load` reads; or for a name that ends in .so, a library for C and its header beside it.

        An existing file is replaced only once the new one is whole.
        """
        if as_path(path).lower().endswith(".so"):
            from tilewright.deploy.standalone import save_library

            save_library(self._plan, self._threads, as_path(path))
        else:
            save_plan(self._plan, as_path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        """Loaded code can't be copied or sent to another process, so the copy loads its own."""
        return _restore, (self._plan, self._threads, self._overrides, self._quantisation)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(describe, ports)) for ports in (self._inputs, all_outputs(self._plan)))
        return f"<tilewright.Model {inputs} -> {outputs}>"


def _restore(
    plan: Plan, threads: int, overrides: _Overrides | None = None, quantisation: Quantisation | None = None
) -> Model:
    return Model(replace(plan, constants=aligned_copy(plan.constants)), threads, overrides, quantisation)
