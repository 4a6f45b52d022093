"""An input's default is folded like any weight, so a run that feeds that input needs a compilation of its own."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

from tilewright.errors import Error
from tilewright.frontends.snapshot import Snapshot, Source
from tilewright.options import Shapes

_Compiled = TypeVar("_Compiled")
_REMEMBERED = 4
"""Each compilation holds the weights."""


class Overrides(Generic[_Compiled]):
    """The compilations of an ONNX model in which some inputs with defaults are fed. Each is made when first needed.

    `ranks` are those of these inputs. `compile_model` takes the source, and `shapes` by name.
    """

    def __init__(
        self,
        source: Source,
        snapshot: Snapshot,
        ranks: Mapping[str, int],
        shapes: Shapes,
        compile_model: Callable[..., _Compiled],
    ) -> None:
        # The caller may go on to change a ModelProto, or the files.
        self._source, self._snapshot = copy.deepcopy(source), snapshot
        self._ranks, self._shapes, self._compile = ranks, dict(shapes), compile_model
        self._compiled: dict[frozenset[str], _Compiled] = {}

    def __call__(self, inputs: Mapping[str, object]) -> _Compiled | None:
        """The compilation that takes these inputs, or None if they leave all the defaults alone."""
        fed = frozenset(name for name in inputs if name in self._ranks)
        if not fed:
            return None
        found = self._compiled.get(fed)
        if found is None:
            self._require_unchanged(min(fed))
            shapes = self._shapes | {name: (None,) * self._ranks[name] for name in fed}
            found = self._compile(self._source, shapes=shapes)
            self._require_unchanged(min(fed))
            self._compiled = dict([*self._compiled.items(), (fed, found)][-_REMEMBERED:])
        return found

    def _require_unchanged(self, name: str) -> None:
        if not isinstance(self._source, Path):
            return
        then, now = self._snapshot, self._snapshot.again(self._source)
        changed = [self._source] if now.model != then.model else []
        changed += [self._source.parent / each for each in then.data if now.data.get(each) != then.data[each]]
        if changed:
            raise Error(
                f"feeding {name!r} needs the model to be compiled again, but '{changed[0]}' has changed since; "
                f"compile it with {name!r} in shapes"
            )
