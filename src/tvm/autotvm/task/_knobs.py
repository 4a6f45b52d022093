"""The definition of one knob: the values that it may take, and the axes that applying it makes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.te.tensor import Axis
from tilewright.tuning.space import ANNOTATION, OPTION, ORDER, SPLIT, Knob, divisors
from tvm._views import plain
from tvm.autotvm.task import _policies
from tvm.autotvm.task._entities import Entity, entity


def get_factors(n: int) -> list[int]:
    return divisors(n)


def get_pow2s(n: int) -> list[int]:
    return [1 << bit for bit in range(n.bit_length())]


class TransformSpace:
    kind = OPTION
    values: Sequence[Any] = ()
    product = 0
    """The length of the loop that a split cuts."""

    def knob(self, name: str) -> Knob:
        return Knob(name, self.kind, self.values, self.product)

    @property
    def entities(self) -> list[Entity]:
        return [entity(self.kind, value) for value in self.values]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> Entity:
        return entity(self.kind, self.values[index])

    @staticmethod
    def get_num_output(*definition: Any, **options: Any) -> int:
        return 0


class VirtualAxis(TransformSpace):
    """Stands for a loop in a knob's definition. Its length is -1 if that is not a constant."""

    length: int
    name_ct = 0

    def __init__(self, var: Any, name: str | None = None) -> None:
        given = var.length if isinstance(var, VirtualAxis) else plain(var)
        length = given.extent if isinstance(given, Axis) else given
        self.name, self.length = name or f"axis_{VirtualAxis.name_ct}", length if isinstance(length, int) else -1
        VirtualAxis.name_ct += name is None

    @staticmethod
    def get_num_output(var: Any, name: str | None = None) -> int:  # type: ignore[override]
        return 1


class SplitSpace(TransformSpace):
    kind = SPLIT

    def __init__(self, axes: Sequence[Any], policy: str, **kwargs: Any) -> None:
        self.policy, self.product = policy, VirtualAxis(axes[0], "split").length
        self.values = _policies.split_values(self.product, policy, kwargs)
        self.num_output = self.get_num_output(axes, policy, **kwargs)

    @staticmethod
    def get_num_output(axes: Sequence[Any], policy: str, **kwargs: Any) -> int:  # type: ignore[override]
        return kwargs["num_outputs"] if "num_outputs" in kwargs else max(map(len, kwargs["candidate"]), default=0)


class _OfEachAxis(TransformSpace):
    @staticmethod
    def get_num_output(axes: Sequence[Any], policy: str, **kwargs: Any) -> int:  # type: ignore[override]
        return len(axes)


class ReorderSpace(_OfEachAxis):
    kind = ORDER

    def __init__(self, axes: Sequence[Any], policy: str, **kwargs: Any) -> None:
        self.policy, self.values = policy, _policies.order_values(axes, policy, kwargs)


class AnnotateSpace(_OfEachAxis):
    kind = ANNOTATION

    def __init__(self, axes: Sequence[Any], policy: str, **kwargs: Any) -> None:
        self.policy, self.values = policy, _policies.annotation_values(len(axes), policy, kwargs)


class OtherOptionSpace(TransformSpace):
    def __init__(self, axes: Sequence[Any], policy: str | None, **kwargs: Any) -> None:
        self.values = list(kwargs["candidate"])
