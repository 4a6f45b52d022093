"""The values of knobs, as a template reads them and applies them to its schedule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.tuning.measure import InvalidCandidate
from tilewright.tuning.space import ANNOTATION, OPTION, ORDER, SPLIT
from tvm import te


class InstantiationError(InvalidCandidate, ValueError):
    """A template raises this to reject a configuration."""


class Entity:
    kind: str

    @property
    def value(self) -> Any:
        """The one field, whatever its classic name."""
        return next(iter(vars(self).values()))

    def __repr__(self) -> str:
        return str(self.value)


@dataclass(repr=False)
class SplitEntity(Entity):
    size: list[int]
    kind = SPLIT

    def apply(self, sch: Any, op: Any, axis: Any) -> list[Any]:
        """The new axes, outermost first."""
        axes = []
        for position in range(1, len(self.size)):
            outer, axis = sch[op].split(axis, factor=int(math.prod(self.size[position:])))
            axes.append(outer)
        return [*axes, axis]


@dataclass(repr=False)
class ReorderEntity(Entity):
    perm: list[int]
    kind = ORDER

    def apply(self, sch: Any, op: Any, axes: Sequence[Any]) -> list[Any]:
        ordered = [axes[number] for number in self.perm if number < len(axes)]
        sch[op].reorder(*ordered)
        return ordered


@dataclass(repr=False)
class AnnotateEntity(Entity):
    anns: list[Any]
    kind = ANNOTATION

    def apply(
        self,
        sch: Any,
        op: Any,
        axes: Sequence[Any],
        axis_lens: Sequence[int] | None = None,
        max_unroll: int | None = None,
        vec_size: Sequence[int] | None = None,
        cfg: Any = None,
        source: Sequence[Sequence[Any]] | None = None,
    ) -> list[Any]:
        """Marks the axes. With `source`, computes each of its groups of tensors at the axis chosen for it instead."""
        axes, stage = list(axes), sch[op]
        if source is not None:
            for tensors, number in zip(source, self.anns, strict=False):
                for tensor in tensors:
                    sch[tensor].compute_at(stage, axes[number])
            return axes
        for position, mark in enumerate(self.anns):
            length = axis_lens[position] if axis_lens else None
            if length and mark == "unroll" and max_unroll and length > max_unroll:
                _reject(cfg, f"a loop of {length} is too long to unroll")
            if length and mark == "vec" and vec_size and length not in vec_size:
                _reject(cfg, f"a vector can't have {length} lanes")
            if mark == "unroll":
                stage.unroll(axes[position])
            elif mark == "vec":
                stage.vectorize(axes[position])
            elif mark == "fuse":
                axes[position + 1] = stage.fuse(axes[position], axes[position + 1])
            elif mark != "none":
                stage.bind(axes[position], te.thread_axis(mark))
        return axes


def _reject(cfg: Any, reason: str) -> None:
    if cfg is None:
        raise InstantiationError(reason)
    cfg.raise_error(reason)


@dataclass(repr=False)
class OtherOptionEntity(Entity):
    val: Any
    kind = OPTION


def entity(kind: str, value: Any) -> Entity:
    if kind == OPTION:
        return OtherOptionEntity(value)
    return {SPLIT: SplitEntity, ORDER: ReorderEntity, ANNOTATION: AnnotateEntity}[kind](list(value))
