"""Schedules that are generated from a computation's structure.

`structure` decides what is inlined and which stages share a kernel. `cpu` and `gpu` lay out each kernel's loops. Where
they have a choice, they list its options with the best predicted first, and a tuner may take another.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.target import CpuTarget, Target, parse_target
from tilewright.te.auto import cpu, gpu
from tilewright.te.auto.script import Option, Script
from tilewright.te.schedule import Schedule
from tilewright.te.stage import ScheduleError
from tilewright.te.tensor import PlaceholderOp, Tensor, operations


def auto_schedule(tensors: Tensor | Sequence[Tensor], target: str = "cpu") -> Schedule:
    """A fast schedule, with nothing measured. `tensors` are the results, or all the arguments of `build`."""
    return generate(tensors, parse_target(target)).schedule


def generate(
    tensors: Tensor | Sequence[Tensor], target: Target, settings: Mapping[str, Option] | None = None
) -> Script:
    """Each knob that `settings` doesn't name takes its first option. The knobs don't depend on the settings."""
    script = Script(_default_schedule(tensors), settings or {})
    if isinstance(target, CpuTarget):
        cpu.schedule(script, target)
    else:
        gpu.schedule(script, target)
    return script


def _default_schedule(tensors: Tensor | Sequence[Tensor]) -> Schedule:
    given = tensors if isinstance(tensors, list | tuple) else [tensors]
    results = [each.op for each in given if isinstance(each, Tensor) and not isinstance(each.op, PlaceholderOp)]
    if not results:
        raise ScheduleError(f"auto_schedule takes a computed tensor, or a list that holds one, not {tensors!r}")
    # With the last results first, the stages are in the order that `create_schedule` of those alone would give.
    needed = set(operations(tensor for op in results for tensor in op.input_tensors))
    return Schedule(sorted(dict.fromkeys(results), key=needed.__contains__))
