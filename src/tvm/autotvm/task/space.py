"""The `cfg` of a template: a space while its knobs are being found, and afterwards one point of it."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.tuning.search import RandomSearch
from tilewright.tuning.space import OPTION, SPLIT, Setting, Space, divisors, frozen
from tvm._views import plain
from tvm.autotvm.task._entities import AnnotateEntity as AnnotateEntity
from tvm.autotvm.task._entities import Entity, entity
from tvm.autotvm.task._entities import InstantiationError as InstantiationError
from tvm.autotvm.task._entities import OtherOptionEntity as OtherOptionEntity
from tvm.autotvm.task._entities import ReorderEntity as ReorderEntity
from tvm.autotvm.task._entities import SplitEntity as SplitEntity
from tvm.autotvm.task._knobs import (
    AnnotateSpace,
    OtherOptionSpace,
    ReorderSpace,
    SplitSpace,
    TransformSpace,
    VirtualAxis,
)
from tvm.autotvm.task._knobs import get_factors as get_factors
from tvm.autotvm.task._knobs import get_pow2s as get_pow2s
from tvm.error import InvalidValue, TVMError


class Axis(NamedTuple):
    """One of the axes that a transformation makes."""

    space: TransformSpace
    index: int  # type: ignore[assignment]


_THREADS = [f"{level}Idx.{x}" for level in ("block", "thread") for x in "xyz"]
_MARKS = ("none", "vec", "unroll", *_THREADS, "vthread", "fuse")


class MissingKnob(TVMError, KeyError):
    __str__ = TVMError.__str__


class IndexOutsideSpace(TVMError, IndexError):
    pass


class ConfigSpace:
    """Collects the knobs that a template defines, and meanwhile answers with the first value of each."""

    is_fallback = False
    axis = reduce_axis = VirtualAxis

    def __init__(self) -> None:
        self.space_map: dict[str, TransformSpace] = {}
        self._entity_map: dict[str, Any] = {}
        self.errors: list[str] = []
        self.flop: float = 0
        self.cost: float | None = None
        self.code_hash: str | None = None
        self._filter: Callable[[Mapping[str, Any]], bool] | None = None
        self._verdicts: dict[int, bool] = {}

    def _define(self, name: str, kind: type[Any], axes: Sequence[Any], policy: str, **options: Any) -> None:
        try:
            knob = kind(axes, policy, **options)
        except InvalidValue as error:
            raise InvalidValue(f"can't define the knob {name!r}: {error}") from None
        if not knob.values:
            raise InvalidValue(f"the knob {name!r} has no value to choose from")
        # What `fallback_split` or an assignment has chosen survives a second definition.
        if not (self.is_fallback and name in self and self[name].kind == knob.kind):
            self[name] = knob[0]
        self.space_map[name] = knob
        self.clear_cache()

    def define_split(self, name: str, axis: Any, policy: str = "factors", **kwargs: Any) -> list[VirtualAxis]:
        self._define(name, SplitSpace, [axis], policy, **kwargs)
        return [VirtualAxis(None, f"{name}.{number}") for number in range(len(self[name].size))]

    def define_reorder(self, name: str, axes: Sequence[Any], policy: str, **kwargs: Any) -> list[Any]:
        self._define(name, ReorderSpace, axes, policy, **kwargs)
        return list(axes)

    def define_annotate(self, name: str, axes: Sequence[Any], policy: str, **kwargs: Any) -> list[Any]:
        self._define(name, AnnotateSpace, axes, policy, **kwargs)
        return list(axes)

    def define_knob(self, name: str, candidate: Iterable[Any]) -> None:
        self._define(name, OtherOptionSpace, [], "", candidate=candidate)

    def multi_filter(self, filter: Callable[[Mapping[str, Any]], bool]) -> None:
        """A condition on several knobs. Configurations that fail it keep their numbers, but are not in the space."""
        self._filter = filter
        self.clear_cache()

    def clear_cache(self) -> None:
        self._verdicts.clear()

    def add_flop(self, flop: Any) -> None:
        self.flop += float(plain(flop))

    def raise_error(self, msg: str) -> None:
        """Marks the configuration as one not to build."""
        self.errors.append(msg)

    def valid(self) -> bool:
        return not self.errors

    @property
    def native(self) -> Space:
        return Space([each.knob(name) for name, each in self.space_map.items()])

    @property
    def dims(self) -> list[int]:
        return list(map(len, self.space_map.values()))

    @property
    def range_length(self) -> int:
        return math.prod(self.dims)

    def __len__(self) -> int:
        return self.subrange_length(0, self.range_length)

    def point2knob(self, point: int) -> list[int]:
        return self.native.digits(point)

    def knob2point(self, knob: Sequence[int]) -> int:
        return self.native.index(knob)

    def is_index_valid(self, index: int) -> bool:
        if not 0 <= index < self.range_length:
            return False
        if self._filter and index not in self._verdicts:
            entities = {name: entity(kind, value) for name, kind, value in self.native.settings(index)}
            self._verdicts[index] = bool(self._filter(entities))
        return self._verdicts.get(index, True)

    def subrange_length(self, start: int, end: int) -> int:
        return sum(map(self.is_index_valid, range(start, end))) if self._filter else end - start

    def _range(self, start: int | None, end: int | None) -> range:
        return range(start or 0, self.range_length if end is None else end)

    def get_next_index(self, index: int, n: int = 1, start: int | None = None, end: int | None = None) -> int | None:
        """The `n`th valid index after this one or, if `n` is negative, before it."""
        within = self._range(start, end)
        onward = range(index + 1, within.stop) if n > 0 else range(index - 1, within.start - 1, -1)
        return next(itertools.islice(filter(self.is_index_valid, onward), abs(n) - 1, None), None)

    def _shuffled(self, within: range) -> Iterable[int]:
        search = RandomSearch(self.native, int(np.random.randint(2**31)), within)
        while drawn := search.propose(1):
            yield from filter(self.is_index_valid, drawn)

    def get_rand_index(
        self, start: int | None = None, end: int | None = None, to_exclude: Container[int] | None = None
    ) -> int:
        for index in self._shuffled(self._range(start, end)):
            if to_exclude is None or index not in to_exclude:
                return index
        raise IndexOutsideSpace("no configuration is left to choose")

    def sample_ints(self, m: int) -> np.ndarray:
        drawn = list(itertools.islice(self._shuffled(range(self.range_length)), m))
        if len(drawn) < m:
            raise IndexOutsideSpace(f"can't choose {m} of {len(drawn)} configurations")
        return np.array(drawn)

    def random_walk(self, point: int) -> int:
        """Another valid index: if there is any, one that differs in a single knob."""
        digits = self.point2knob(point)
        moves = [[*digits[:n], value, *digits[n + 1 :]] for n, size in enumerate(self.dims) for value in range(size)]
        nearby = [index for index in map(self.native.index, moves) if index != point and self.is_index_valid(index)]
        return nearby[np.random.randint(len(nearby))] if nearby else self.get_rand_index(to_exclude=[point])

    def get(self, index: int) -> ConfigEntity:
        index, space = operator.index(index), self.native
        if not 0 <= index < space.size:
            raise IndexOutsideSpace(f"there is no configuration {index} in a space of {space.size}")
        if not self.is_index_valid(index):
            raise IndexOutsideSpace(f"the template's multi_filter rejects configuration {index}; see is_index_valid")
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
        lines = [f"  {n:2} {name}: {len(knob)} values\n" for n, (name, knob) in enumerate(self.space_map.items())]
        return f"ConfigSpace (len={self.native.size}, space_map=\n{''.join(lines)})"


class ConfigEntity(ConfigSpace):
    """A value for each knob. Defining the knobs again leaves them as they are."""

    def __init__(self, index: int, code_hash: str | None, entity_map: Any, constraints: Any = ()) -> None:
        """`entity_map` has entities by name, or is a list of (name, kind, value)."""
        super().__init__()
        self.index, self.code_hash = index, code_hash
        self._constraints = constraints
        is_made = isinstance(entity_map, Mapping)
        self._entity_map = (
            dict(entity_map) if is_made else {name: entity(kind, value) for name, kind, value in entity_map}
        )

    def _define(self, name: str, kind: type[Any], axes: Sequence[Any], policy: str, **options: Any) -> None:
        chosen = self[name]
        if chosen.kind != kind.kind:
            raise InvalidValue(f"the knob {name!r} is now of another kind than its logged value, {chosen}")
        if kind is OtherOptionSpace:  # a log can't tell a tuple from a list, but the template may
            alike = (value for value in options["candidate"] if frozen(value) == frozen(chosen.val))
            chosen.val = next(alike, chosen.val)

    def multi_filter(self, filter: Callable[[Mapping[str, Any]], bool]) -> None:
        if not filter(self._entity_map):
            self.raise_error("the template's multi_filter rejects it")

    @property
    def settings(self) -> tuple[Setting, ...]:
        return tuple(Setting(name, each.kind, each.value) for name, each in self._entity_map.items())

    def get_flatten_feature(self) -> np.ndarray:
        """The knobs' values as numbers. An annotation is one-hot."""
        numbers: list[float] = []
        for each in self._entity_map.values():
            if isinstance(each, AnnotateEntity):
                numbers += [mark == known for mark in each.anns for known in _MARKS]
            else:
                numbers += [each.val] if isinstance(each, OtherOptionEntity) else each.value
        return np.array(numbers, np.float32)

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
        left = self.space_map[name].product
        for position, bound in reversed(list(enumerate(constraints))):
            extent = max((n for n in divisors(left) if bound == -1 or n <= bound), default=1)
            self[name].size[position], left = extent, left // extent

    def fallback_with_reference_log(self, ref_log: Iterable[tuple[Any, Any]]) -> None:
        """Imitates the logged configuration whose loops have the most divisors in common with these."""
        splits = {name: knob.product for name, knob in self.space_map.items() if knob.kind == SPLIT}

        def likeness(config: ConfigEntity) -> int:
            tiles = {name: abs(math.prod(config[name].size)) for name in splits if name in config}
            return sum(len(divisors(math.gcd(tile, splits[name]))) for name, tile in tiles.items())

        nearest = max((tried.config for tried, _ in ref_log), key=likeness, default=None)
        if nearest is None:
            return
        for name in self.space_map:
            if name in splits and name in nearest:
                self.fallback_split(name, nearest[name].size)
            elif name in nearest:
                self[name] = nearest[name]

    def __repr__(self) -> str:
        return f"{list(self._entity_map.items())},{self.code_hash}"
