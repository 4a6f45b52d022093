"""What the quantiser chose, as users see it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class LayerChoice:
    name: str
    precision: str
    """The quantised type, or the layer's own if it was left wide."""
    note: str
    """How its activations are scaled, or why it was left wide."""
    harm: float | None
    """The relative error of the model's outputs when only this layer is quantised. None if it can't be."""
    work: float
    """Its share of the multiplications of all the layers that can be quantised."""


@dataclass(frozen=True)
class Quantisation:
    """What `compile` chose for each layer, and the relative L2 error that remains in each output."""

    precision: str
    samples: int
    layers: tuple[LayerChoice, ...]
    errors: dict[str, float]

    @property
    def error(self) -> float:
        """That of the worst output."""
        return max(self.errors.values(), default=0.0)

    def lines(self) -> list[tuple[str, str]]:
        """Labels and texts: the totals, and each layer that was left wide."""
        narrow = [layer for layer in self.layers if layer.precision == self.precision]
        work = sum(layer.work for layer in narrow)
        totals = f"{len(narrow)} of {len(self.layers)} layers to {self.precision}, with {work:.0%} of their work"
        lines = [("quantised", f"{totals}, on {self.samples} samples")]
        for layer in self.layers:
            if layer.precision != self.precision:
                harm = "" if layer.harm is None else f", alone it costs {layer.harm:.2%}"
                lines.append(("left wide", f"{layer.name}: {layer.note}{harm}"))
        return lines + [("error", f"{name}: {error:.2%}") for name, error in self.errors.items()]

    def __str__(self) -> str:
        return "\n".join(f"{label:9}  {text}" for label, text in self.lines())


def to_json(report: Quantisation) -> str:
    return json.dumps(asdict(report))


def from_json(text: str) -> Quantisation:
    fields = json.loads(text)
    return Quantisation(**fields | {"layers": tuple(LayerChoice(**layer) for layer in fields["layers"])})
