"""The `cfg` of a template: a space while its knobs are being found, and afterwards one point of it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright.te.tensor import Axis
from tilewright.tuning.space import ANNOTATION, OPTION, ORDER, SPLIT, Knob, Setting, Space, divisors, frozen
from tvm._modules import missing_attribute
from tvm._views import plain
from tvm.autotvm.task import _policies
from tvm.autotvm.task._entities import AnnotateEntity as AnnotateEntity
from tvm.autotvm.task._entities import Entity, entity
from tvm.autotvm.task._entities import InstantiationError as InstantiationError
from tvm.autotvm.task._entities import OtherOptionEntity as OtherOptionEntity
from tvm.autotvm.task._entities import ReorderEntity as ReorderEntity
from tvm.autotvm.task._entities import SplitEntity as SplitEntity
from tvm.error import InvalidValue, TVMError


class MissingKnob(TVMError, KeyError):
    __str__ = TVMError.__str__


class IndexOutsideSpace(TVMError, IndexError):
    pass


class VirtualAxis:
    """Stands for a loop in a knob's definition. Its length is -1 if that is not a constant."""

    length: int

    def __init__(self, var: Any, name: str | None = None) -> None:
        given = var.length if isinstance(var, VirtualAxis) else plain(var)
        length = given.extent if isinstance(given, Axis) else given
        self.name, self.length = name, length if isinstance(length, int) else -1


class ConfigSpace:
    """Collects the knobs that a template defines, and meanwhile answers with the first value of each."""

    is_fallback = False
    axis = reduce_axis = VirtualAxis

    def __init__(self) -> None:
        self.space_map: dict[str, Knob] = {}
        self._entity_map: dict[str, Any] = {}
        self.errors: list[str] = []
        self.flop: float = 0
        self.cost: float | None = None
        self.code_hash: str | None = None

    def _define(self, name: str, kind: str, values: Callable[[], Sequence[Any]], length: int = 0) -> None:
        try:
            knob = Knob(name, kind, values(), length)
        except InvalidValue as error:
            raise InvalidValue(f"can't define the knob {name!r}: {error}") from None
        if not knob.values:
            raise InvalidValue(f"the knob {name!r} has no value to choose from")
        self.space_map[name], self[name] = knob, entity(kind, knob.values[0])

    def define_split(self, name: str, axis: Any, policy: str = "factors", **kwargs: Any) -> list[VirtualAxis]:
        length = VirtualAxis(axis).length
        self._define(name, SPLIT, lambda: _policies.split_values(length, policy, kwargs), length)
        return [VirtualAxis(None, f"{name}.{number}") for number in range(len(self[name].size))]

    def define_reorder(self, name: str, axes: Sequence[Any], policy: str, **kwargs: Any) -> list[Any]:
        self._define(name, ORDER, lambda: _policies.order_values(axes, policy, kwargs))
        return list(axes)

    def define_annotate(self, name: str, axes: Sequence[Any], policy: str, **kwargs: Any) -> list[Any]:
        self._define(name, ANNOTATION, lambda: _policies.annotation_values(len(axes), policy, kwargs))
        return list(axes)

    def define_knob(self, name: str, candidate: Iterable[Any]) -> None:
        self._define(name, OPTION, lambda: list(candidate))

    def multi_filter(self, filter: Callable[[Mapping[str, Any]], bool]) -> None:
        """A condition on several knobs. It is tried on each configuration, not on the space."""

    def add_flop(self, flop: Any) -> None:
        self.flop += float(plain(flop))

    def raise_error(self, msg: str) -> None:
        """Marks the configuration as one not to build."""
        self.errors.append(msg)

    def valid(self) -> bool:
        return not self.errors

    @property
    def native(self) -> Space:
        return Space(list(self.space_map.values()))

    def __len__(self) -> int:
        return self.native.size

    range_length = property(__len__)

    def get(self, index: int) -> ConfigEntity:
        index, space = operator.index(index), self.native
        if not 0 <= index < space.size:
            raise IndexOutsideSpace(f"there is no configuration {index} in a space of {space.size}")
        return ConfigEntity(index, self.code_hash, space.settings(index))

    def __getitem__(self, name: str) -> Any:
        if name not in self._entity_map:
            raise MissingKnob(
                f"the configuration has no knob {name!r}, only {list(self._entity_map)}; "
                "if it is from a log, the template has changed since that was written"
            )
        return self._entity_map[name]

    def __setitem__(self, name: str, value: Entity) -> None:
        self._entity_map[name] = value

    def __contains__(self, name: str) -> bool:
        return name in self._entity_map

    def __repr__(self) -> str:
        lines = [f"  {n:2} {knob.name}: {len(knob)} values\n" for n, knob in enumerate(self.space_map.values())]
        return f"ConfigSpace (len={self.native.size}, space_map=\n{''.join(lines)})"


class ConfigEntity(ConfigSpace):
    """A value for each knob. Defining the knobs again leaves them as they are."""

    def __init__(self, index: int, code_hash: str | None, settings: Iterable[Sequence[Any]]) -> None:
        super().__init__()
        self.index, self.code_hash = index, code_hash
        self._entity_map = {name: entity(kind, value) for name, kind, value in settings}

    def _define(self, name: str, kind: str, values: Callable[[], Sequence[Any]], length: int = 0) -> None:
        chosen = self[name]
        if chosen.kind != kind:
            raise InvalidValue(f"the knob {name!r} is now of another kind than its logged value, {chosen}")
        if kind == OPTION:  # a log can't tell a tuple from a list, but the template may
            chosen.val = next((value for value in values() if frozen(value) == frozen(chosen.val)), chosen.val)

    def multi_filter(self, filter: Callable[[Mapping[str, Any]], bool]) -> None:
        if not filter(self._entity_map):
            self.raise_error("the template's multi_filter rejects it")

    @property
    def settings(self) -> tuple[Setting, ...]:
        return tuple(Setting(name, each.kind, each.value) for name, each in self._entity_map.items())

    def get_other_option(self) -> dict[str, Any]:
        return {name: value for name, kind, value in self.settings if kind == OPTION}

    def to_json_dict(self) -> dict[str, Any]:
        return {"index": self.index, "code_hash": self.code_hash, "entity": list(map(tuple, self.settings))}

    @staticmethod
    def from_json_dict(json_dict: Mapping[str, Any]) -> ConfigEntity:
        return ConfigEntity(json_dict["index"], json_dict["code_hash"], json_dict["entity"])

    def __repr__(self) -> str:
        return f"{list(self._entity_map.items())},{self.code_hash},{self.index}"


class FallbackConfigEntity(ConfigSpace):
    """What a template gets when nothing was tuned: first values, which it may replace."""

    is_fallback = True

    def fallback_split(self, name: str, constraints: Sequence[int]) -> None:
        """From the innermost loop outward, takes the largest divisor within each bound. -1 is no bound."""
        if name not in self.space_map or len(constraints) != len(self[name].size):
            raise InvalidValue(f"fallback_split needs a split named {name!r} into {len(constraints)} loops")
        left = self.space_map[name].length
        for position, bound in reversed(list(enumerate(constraints))):
            extent = max((n for n in divisors(left) if bound == -1 or n <= bound), default=1)
            self[name].size[position], left = extent, left // extent

    def __repr__(self) -> str:
        return f"{list(self._entity_map.items())},{self.code_hash}"


__getattr__ = missing_attribute(__name__)
