"""For the attribute "FInferCorrectLayout", by which a program says how its own operator follows other layouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm._views import Object


@dataclass(eq=False)
class InferCorrectLayoutOutput(Object):
    """The layouts that a call with these attributes takes and gives."""

    input_layouts: Sequence[object]
    output_layouts: Sequence[object]
    new_attrs: Mapping[str, object] | None
