"""One of a computation's schedules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.target import Target, TargetSpec
from tilewright.te.auto.script import Option
from tvm._modules import refuse_member


@dataclass(frozen=True)
class State:
    """The settings of the knobs of the schedules for a target. Without a target, it is the unscheduled computation."""

    target: Target | TargetSpec | None
    settings: Mapping[str, Option]

    def __str__(self) -> str:
        return "\n".join(f"{name} = {value}" for name, value in self.settings.items())

    __getattr__ = refuse_member


StateObject = State
