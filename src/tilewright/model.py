"""A compiled model, as users hold it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.executor import Executor
from tilewright.runtime.inputs import describe
from tilewright.runtime.memory import aligned_copy
from tilewright.runtime.plan import Plan, Port
from tilewright.runtime.saved import load_plan, save_plan
from tilewright.runtime.sizes import format_size

_Overrides: TypeAlias = Callable[[Mapping[str, Any]], "Model | None"]
"""Gives the model that takes these inputs, if some of them replace defaults that were compiled as constants."""


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output of a model. A size that is not an integer is symbolic, or computed from some that are.

    A size of "?" may be any, and the shape ("...",) too. A `sequence` is a list of such tensors, and an `optional` may
    be None.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    sequence: bool = False
    optional: bool = False


def _spec(port: Port) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else format_size(size) for size in port.shape)
    return TensorSpec(port.name, str.__str__(port.dtype), shape, port.sequence, port.optional)


class Model:
    """Made by `compile` and `load`. Any number of threads may run one model at once."""

    def __init__(self, plan: Plan, threads: int, overrides: _Overrides | None = None) -> None:
        self._plan, self._threads, self._overrides = plan, threads, overrides
        self._loaded: Executor | None = None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(_spec, self._plan.inputs))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(_spec, self._plan.outputs))

    @property
    def target(self) -> str:
        return self._plan.target

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def _executor(self) -> Executor:
        """Made at the first run, since a model for another machine can be compiled and saved here, but not loaded."""
        if self._loaded is None:
            self._loaded = Executor(self._plan, self._threads)
        return self._loaded

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs, in the model's order, as new NumPy arrays. An input is an array, or any DLPack tensor."""
        if self._overrides is not None and isinstance(inputs, Mapping) and (other := self._overrides(inputs)):
            return other.run(inputs)
        return self._executor.run(inputs)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Like `run`, with inputs by position or by name. Gives the one output, or a tuple of several."""
        ports = self._plan.inputs
        if len(positional) > len(ports):
            raise Error(
                f"{len(positional)} inputs were given, but the model takes {', '.join(map(describe, ports)) or 'none'}"
            )
        for port, value in zip(ports, positional, strict=False):
            if port.name in named:
                raise Error(f"input {port.name!r} was given both by position and by name")
            named[port.name] = value
        outputs = self.run(named)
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
        return _restore, (self._plan, self._threads, self._overrides)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(describe, ports)) for ports in (self._plan.inputs, self._plan.outputs))
        return f"<tilewright.Model {inputs} -> {outputs}>"


def _restore(plan: Plan, threads: int, overrides: _Overrides | None = None) -> Model:
    return Model(replace(plan, constants=aligned_copy(plan.constants)), threads, overrides)


def load(path: str | os.PathLike[str], *, threads: int | None = None, mmap: bool = False) -> Model:
    """Opens a saved model. The file holds native code, so load only what you would also run.

    With `mmap`, processes share the file's weights instead of reading a copy each. Nothing may then write to the file.
    """
    model = Model(load_plan(as_path(path), mapped=mmap), thread_count(threads))
    try:
        _ = model._executor
    except Error as error:
        raise Error(f"can't load '{path}': {error}") from None
    return model
