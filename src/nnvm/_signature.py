"""What an operator takes and gives, as read from the signature of its definition."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from tvm.error import TVMError

Rule = Callable[[Any], Any]
"""A function of a node's inputs and attributes, which it gets as the attributes of one object."""


@dataclass(frozen=True)
class Operator:
    """The parameters of `definition` that are not keyword-only are its inputs, and the others its attributes.

    `weights` gives the shapes of the inputs after the first, for variables that have none. `outputs` counts results.
    With `one_shape`, all inputs have the shape of the result, so that any of them tells the others'.
    """

    definition: Callable[..., Any]
    weights: Rule | None = None
    outputs: Rule | None = None
    one_shape: bool = False

    def _parameters(self, *kinds: Any) -> list[inspect.Parameter]:
        return [p for p in inspect.signature(self.definition).parameters.values() if p.kind in kinds]

    @property
    def is_variadic(self) -> bool:
        return bool(self._parameters(inspect.Parameter.VAR_POSITIONAL))

    def input_names(self, attrs: Mapping[str, Any]) -> list[str]:
        names = [p.name.rstrip("_") for p in self._parameters(inspect.Parameter.POSITIONAL_OR_KEYWORD)]
        return [name for name in names if name != "bias" or attrs.get("use_bias", True)]

    def attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """With the defaults put in. Hints, which are named like `__this__`, are left out."""
        defaults = {p.name: p.default for p in self._parameters(inspect.Parameter.KEYWORD_ONLY)}
        attrs = defaults | {name: value for name, value in given.items() if not name.startswith("__")}
        for name, value in reversed(attrs.items()):  # a misspelt name is the likely cause of a missing one
            if name not in defaults:
                raise TVMError(f"it has no attribute {name!r}; it takes {', '.join(defaults) or 'none'}")
            if value is inspect.Parameter.empty:
                raise TVMError(f"it needs the attribute {name!r}")
        return attrs

    def output_count(self, attrs: Mapping[str, Any]) -> int:
        return self.outputs(SimpleNamespace(**attrs)) if self.outputs else 1
