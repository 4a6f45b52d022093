"""The tasks of a whole model: one for each of its kernels that has several candidates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.compiler.choices import Choices, Site
from tilewright.compiler.work import flops
from tilewright.graph.nodes import typical
from tilewright.runtime.module import Module
from tilewright.target import host_cpu
from tilewright.tuning.excerpt import Excerpt
from tilewright.tuning.ledger import KNOB, TASK
from tvm.autotvm.task.space import ConfigEntity, ConfigSpace
from tvm.autotvm.task.task import Task
from tvm.error import InvalidValue
from tvm.target import Target

# Our operators that have tasks, with the names in Relay that they come from.
_OPERATORS = {
    "conv_transpose": ("nn.conv1d_transpose", "nn.conv2d_transpose", "nn.conv3d_transpose"),
    "conv": ("nn.conv1d", "nn.conv2d", "nn.conv3d", "qnn.conv2d"),
    "matmul": ("nn.dense", "nn.matmul", "nn.batch_matmul", "qnn.dense"),
    "attention": ("nn.batch_matmul", "nn.softmax"),
    "max_pool": ("nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d"),
    "average_pool": ("nn.avg_pool1d", "nn.avg_pool2d", "nn.avg_pool3d"),
}


class KernelTask(Task):
    """Its one knob names a candidate of the kernel's family. They come best predicted first, so 0 is the default."""

    is_kernel = True

    def __init__(self, site: Site, target: Target) -> None:
        super().__init__(TASK, site.key)
        self.excerpt, self.flop = Excerpt.of(site), typical(flops(site.group))
        self.target, self.target_host, self.config_space = target, target.host, ConfigSpace()
        self.config_space.define_knob(KNOB, site.candidates)

    def instantiate(self, config: Any) -> tuple[Any, Any]:
        raise InvalidValue("a model's kernel has no schedule; apply its log to relay.build with apply_history_best")

    def build(self, config: ConfigEntity) -> Module:
        return self.excerpt.build_in_place(config[KNOB].val)

    def build_reference(self) -> Module:
        return replace(self.excerpt, target=host_cpu()).build_in_place(None)


def extract_from_program(
    mod: Any, params: Mapping[str, Any] | None = None, target: Any = None, target_host: Any = None, ops: Any = None
) -> list[Task]:
    """In the model's order. `ops` keeps only the kernels around those operators of Relay."""
    return extract_from_multiple_program([mod], [params], target, target_host, ops)


def extract_from_multiple_program(
    mods: Sequence[Any],
    params: Sequence[Mapping[str, Any] | None],
    target: Any = None,
    target_host: Any = None,
    ops: Iterable[Any] | None = None,
) -> list[Task]:
    from tvm.relay.build_module import build_with

    if len(mods) != len(params):
        raise InvalidValue(f"there are {len(mods)} modules, but {len(params)} sets of parameters")
    choices, classic = Choices(), Target(target or Target.current() or "llvm", target_host)
    for mod, values in zip(mods, params, strict=True):
        build_with(choices, mod, classic, target_host, values)
    wanted = None if ops is None else {_name(op) for op in ops}

    def is_wanted(site: Site) -> bool:
        ours = (name.removeprefix("integer_") for name in site.key.operator.split("+"))
        return wanted is None or any(not wanted.isdisjoint(_OPERATORS.get(name, ())) for name in ours)

    return [
        KernelTask(site, classic) for site in choices.sites.values() if len(site.candidates) > 1 and is_wanted(site)
    ]


def _name(op: Any) -> str:
    """Of an operator, of its name, or as in the oldest programs of the function that calls it."""
    return str(getattr(op, "name", None) or (f"nn.{op.__name__}" if callable(op) else op))
