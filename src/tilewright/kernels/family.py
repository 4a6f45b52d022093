"""How a group gets its kernels: each kind of device has a table of families, and the first that applies builds them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tilewright.kernels.fused import Fused
from tilewright.kernels.recorder import Recorder
from tilewright.ops import Operator

Device = TypeVar("Device")


@dataclass(frozen=True)
class Family(Generic[Device]):
    applies: Callable[[Fused, Device], bool]
    build: Callable[[Fused, Recorder, Device], None]


def build_first(families: Sequence[Family[Device]], fused: Fused, recorder: Recorder, device: Device) -> None:
    next(family for family in families if family.applies(fused, device)).build(fused, recorder, device)


def is_one_of(*operators: Operator) -> Callable[[Fused, object], bool]:
    return lambda fused, device: fused.op in operators


def has_empty_tensor(fused: Fused, device: object) -> bool:
    return fused.has_empty_tensor


def always(fused: Fused, device: object) -> bool:
    return True
