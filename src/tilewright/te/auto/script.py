"""A schedule in the making, with the knobs that it has met and the Python program that makes it again."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from tilewright.te.schedule import Schedule
from tilewright.te.stage import Stage, thread_axis
from tilewright.te.tensor import Axis, ComputeOp, Tensor

Option: TypeAlias = int | str
_Option = TypeVar("_Option", int, str)


class Script:
    """Its methods are the primitives of a schedule. The program expects `te`, and the default schedule as `s`."""

    def __init__(self, schedule: Schedule, settings: Mapping[str, Option]) -> None:
        self.schedule, self._settings = schedule, settings
        self.knobs: dict[str, tuple[Option, ...]] = {}
        self._names: dict[Stage | Axis, str] = {}
        self._taken = {"s", "te", "stage"}
        names = [self._declare(stage, stage.name) for stage in schedule.stages]
        self._lines = [f"{_targets(names)} = (stage.op.output(0) for stage in s.stages)"]

    @property
    def program(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    def choose(self, stage: Stage, what: str, options: Iterable[_Option]) -> _Option:
        """The setting of a knob, if that is among its options, and otherwise the first of those."""
        name, offered = f"{self._names[stage]}.{what}", tuple(dict.fromkeys(options))
        self.knobs[name] = offered
        return next((option for option in offered if option == self._settings.get(name)), offered[0])

    def split(self, stage: Stage, axis: Axis, factor: int, *, shift: bool = False) -> tuple[Axis, Axis]:
        """It shifts only where the axis is known to need and to allow that."""
        shift = shift and isinstance(axis.extent, int) and axis.extent > factor and axis.extent % factor != 0
        call = self._call(stage, "split", axis, f"factor={factor}", *["shift=True"] * shift)
        parts = stage.split(axis, factor, shift=shift)
        outer, inner = (
            self._declare(part, f"{self._names[axis]}_{end}") for part, end in zip(parts, "oi", strict=True)
        )
        self._lines.append(f"{outer}, {inner} = {call}")
        return parts

    def fuse(self, stage: Stage, axes: Sequence[Axis]) -> Axis:
        if len(axes) == 1:
            return axes[0]
        call, fused = self._call(stage, "fuse", *axes), stage.fuse(*axes)
        self._lines.append(f"{self._declare(fused, f'{self._names[stage]}_fused')} = {call}")
        return fused

    def reorder(self, stage: Stage, axes: Sequence[Axis]) -> None:
        if [leaf for leaf in stage.leaves if leaf in axes] != list(axes):
            self._lines.append(self._call(stage, "reorder", *axes))
            stage.reorder(*axes)

    def reorder_storage(self, stage: Stage, last: Axis) -> None:
        """Makes one axis contiguous."""
        axes = stage.require_compute("schedule").axis
        if last is not axes[-1]:
            order = [*(axis for axis in axes if axis is not last), last]
            self._lines.append(self._call(stage, "reorder_storage", *order))
            stage.reorder_storage(*order)

    def storage_align(self, stage: Stage, axis: Axis, factor: int, offset: int) -> None:
        self._lines.append(self._call(stage, "storage_align", axis, str(factor), str(offset)))
        stage.storage_align(axis, factor, offset)

    def vectorize(self, stage: Stage, axis: Axis) -> None:
        self._lines.append(self._call(stage, "vectorize", axis))
        stage.vectorize(axis)

    def unroll(self, stage: Stage, *axes: Axis) -> None:
        for axis in axes:
            self._lines.append(self._call(stage, "unroll", axis))
            stage.unroll(axis)

    def parallel(self, stage: Stage, axis: Axis) -> None:
        self._lines.append(self._call(stage, "parallel", axis))
        stage.parallel(axis)

    def bind(self, stage: Stage, axis: Axis, tag: str) -> None:
        self._lines.append(self._call(stage, "bind", axis, f'te.thread_axis("{tag}")'))
        stage.bind(axis, thread_axis(tag))

    def set_scope(self, stage: Stage, scope: str) -> None:
        self._lines.append(self._call(stage, "set_scope", f'"{scope}"'))
        stage.set_scope(scope)

    def double_buffer(self, stage: Stage) -> None:
        self._lines.append(self._call(stage, "double_buffer"))
        stage.double_buffer()

    def compute_inline(self, stage: Stage) -> None:
        self._lines.append(self._call(stage, "compute_inline"))
        stage.compute_inline()

    def compute_at(self, stage: Stage, parent: Stage, axis: Axis) -> None:
        self._lines.append(self._call(stage, "compute_at", f"s[{self._names[parent]}]", self._axis(parent, axis)))
        stage.compute_at(parent, axis)

    def cache_read(self, tensor: Tensor, scope: str, reader: Stage) -> Stage:
        source = self._names[self.schedule[tensor]]
        argument = f"{source}.op.output({tensor.value_index})" if tensor.value_index else source
        call = f's.cache_read({argument}, "{scope}", [{self._names[reader]}])'
        return self._added(self.schedule.cache_read(tensor, scope, [reader.op]), f"{source}_{scope}", call)

    def cache_write(self, stage: Stage, scope: str) -> Stage:
        name = self._names[stage]
        cache = self.schedule.cache_write(stage.op.outputs[0], scope)
        return self._added(cache, f"{name}_{scope}", f's.cache_write({name}, "{scope}")')

    def rfactor(self, stage: Stage, axis: Axis, position: int) -> Stage:
        name = self._names[stage]
        call = f"s.rfactor({name}, {self._axis(stage, axis)}, {position})"
        return self._added(self.schedule.rfactor(stage.op.outputs[0], axis, position), f"{name}_rf", call)

    def _added(self, tensor: Tensor, name: str, call: str) -> Stage:
        stage = self.schedule[tensor]
        self._lines.append(f"{self._declare(stage, name)} = {call}")
        return stage

    def _call(self, stage: Stage, method: str, *arguments: Axis | str) -> str:
        texts = [each if isinstance(each, str) else self._axis(stage, each) for each in arguments]
        return f"s[{self._names[stage]}].{method}({', '.join(texts)})"

    def _axis(self, stage: Stage, axis: Axis) -> str:
        """Names the operation's own axes when one of them is first used."""
        if axis not in self._names:
            assert isinstance(stage.op, ComputeOp)
            owner, kind = self._names[stage], "reduce_axis" if axis.is_reduction else "axis"
            names = [self._declare(each, f"{owner}_{each.name}") for each in getattr(stage.op, kind)]
            self._lines.append(f"{_targets(names)} = s[{owner}].op.{kind}")
        return self._names[axis]

    def _declare(self, thing: Stage | Axis, wanted: str) -> str:
        stem = re.sub(r"\W|^(?=\d)|^$", "_", wanted, flags=re.ASCII)
        name, number = stem, 1
        while name in self._taken or keyword.iskeyword(name):
            name, number = f"{stem}_{number}", number + 1
        self._taken.add(name)
        self._names[thing] = name
        return name


def _targets(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) > 1 else f"({names[0]},)"
