"""Which of a model's operators run on which device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import Error
from tilewright.graph import Graph, Node
from tilewright.graph.dependence import everything
from tilewright.target import CpuTarget, Target, parse_target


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

    def device_of(self, node: Node) -> str:
        return next((self.rules[key] for key in (*node.origin, node.kind) if key in self.rules), self.fallback)

    def __str__(self) -> str:
        return " + ".join(map(str, self.targets.values()))


def parse_placement(graph: Graph, target: Target, rules: Mapping[str, Any]) -> Placement:
    """From a target for each name of a node or an operator. A bare kind of device means the target named for it."""
    if not isinstance(rules, Mapping):
        raise Error(f"placement must map names of nodes or operators to targets, not be a {type(rules).__name__}")
    nodes = [item for item in everything(graph.outputs) if isinstance(item, Node)] if rules else []
    kinds = sorted({node.kind for node in nodes} - {""})
    unknown = set(rules) - {name for node in nodes for name in node.origin} - set(kinds)
    if unknown:
        raise Error(
            f"placement names {', '.join(sorted(map(repr, unknown)))}, but the model computes no node or operator "
            f"so called. Its operators are {', '.join(kinds)}"
        )
    targets, devices = {target.kind: target}, {}
    for name, spec in sorted(rules.items(), key=lambda rule: " " not in str(rule[1])):
        wanted = parse_target(spec)
        devices[name] = kind = wanted.kind
        if targets.setdefault(kind, wanted) != wanted and spec != kind:
            raise Error(f"a model can have one target for each kind of device, not '{targets[kind]}' and '{wanted}'")
    return Placement(targets, target.kind, devices)
