"""An input's default is folded like any weight, so a run that feeds that input needs a compilation of its own."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

import onnx

from tilewright.errors import Error
from tilewright.frontends.inputs import Declared
from tilewright.frontends.onnx.reader import ModelFile, read_model
from tilewright.frontends.onnx.signature import defaults

_Compiled = TypeVar("_Compiled")
_REMEMBERED = 4
"""Each compilation holds the weights."""


class Overrides(Generic[_Compiled]):
    """The compilations of a model in which some inputs with defaults are fed. Each is made when it is first needed."""

    def __init__(
        self, file: ModelFile, shapes: Mapping[str, Declared] | None, compile_model: Callable[..., _Compiled]
    ) -> None:
        self._shapes, self._compile = dict(shapes or {}), compile_model
        self._ranks = {name: rank for name, rank in defaults(file.model).items() if name not in self._shapes}
        # The caller may go on to change a ModelProto, or the files.
        self._source = file.path or copy.deepcopy(file.model)
        self._stamps = {path: _stamp(path) for path in file.paths()}
        self._compiled: dict[frozenset[str], _Compiled] = {}

    def __call__(self, inputs: Mapping[str, object]) -> _Compiled | None:
        """The compilation that takes these inputs, or None if they leave all the defaults alone."""
        fed = frozenset(name for name in inputs if name in self._ranks)
        if not fed:
            return None
        found = self._compiled.get(fed)
        if found is None:
            self._require_unchanged(min(fed))
            shapes = self._shapes | {name: [None] * self._ranks[name] for name in fed}
            found = self._compile(self._source, shapes=shapes)
            self._compiled = dict([*self._compiled.items(), (fed, found)][-_REMEMBERED:])
        return found

    def _require_unchanged(self, name: str) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise Error(
                    f"feeding {name!r} needs the model to be compiled again, but '{path}' has changed since; "
                    f"compile it with {name!r} in shapes"
                )


def find_overrides(
    source: str | os.PathLike[str] | onnx.ModelProto,
    shapes: Mapping[str, Declared] | None,
    compile_model: Callable[..., _Compiled],
) -> Overrides[_Compiled] | None:
    """`compile_model` takes the source, and `shapes` by name. None for a model with no default left to override."""
    file = ModelFile(source) if isinstance(source, onnx.ModelProto) else read_model(source)
    return Overrides(file, shapes, compile_model) if defaults(file.model).keys() - set(shapes or ()) else None


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
