"""The devices that a model runs on, and which of its operators go where."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tilewright.errors import Error
from tilewright.target.cpu import CpuTarget
from tilewright.target.parse import Target, parse_target


@dataclass(frozen=True)
class Placement:
    """Devices go by their kind, such as "cpu" or "cuda", and there is one target for each."""

    targets: Mapping[str, Target]
    fallback: str
    rules: Mapping[str, str] = field(default_factory=dict)
    """The device for the user's name of a node, or else for the user's name of its operator."""
    shares_copies: bool = True
    """Whether the operators that read a value from another device make do with one copy of it."""

    def __post_init__(self) -> None:
        wanted = {"the fallback device": self.fallback} | {f"the device of {k!r}": v for k, v in self.rules.items()}
        for what, device in wanted.items():
            if device not in self.targets:
                raise Error(f"{what} is {device}, but there are targets only for {' and '.join(self.targets)}")

    @staticmethod
    def on(target: Target) -> Placement:
        return Placement({target.kind: target}, target.kind)

    @property
    def host(self) -> CpuTarget:
        target = self.targets.get("cpu") or self.targets[self.fallback]
        return target if isinstance(target, CpuTarget) else target.host

    def device_for(self, names: Iterable[str]) -> str:
        """By the first of a node's names that has a rule."""
        return next((self.rules[name] for name in names if name in self.rules), self.fallback)

    def __str__(self) -> str:
        return " + ".join(map(str, self.targets.values()))


def parse_placement(target: Target, rules: object) -> Placement:
    """From a target for each name of a node or an operator. A bare kind of device means the target named for it."""
    if not isinstance(rules, Mapping):
        raise Error(f"placement must map names of nodes or operators to targets, not be a {type(rules).__name__}")
    for name in rules:
        if not isinstance(name, str):
            raise Error(f"placement names {name!r}, but nodes and operators go by their names")
    targets, devices = {target.kind: target}, {}
    for name, spec in sorted(rules.items(), key=lambda rule: " " not in str(rule[1])):
        wanted = parse_target(spec)
        devices[name] = kind = wanted.kind
        if targets.setdefault(kind, wanted) != wanted and spec != kind:
            raise Error(f"a model can have one target for each kind of device, not '{targets[kind]}' and '{wanted}'")
    return Placement(targets, target.kind, devices)
