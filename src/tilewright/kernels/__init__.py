"""The kernel families, which turn a fused group into functions of the loop IR. Internal."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.graph.fusion import Group
from tilewright.graph.layout import Layout
from tilewright.kernels import cpu, gpu, nvidia, transposed, vendor
from tilewright.kernels.family import Device, Family, build_first
from tilewright.kernels.fused import Fused
from tilewright.kernels.group import parameters_of, pose
from tilewright.kernels.nvidia.overlap import overlapping
from tilewright.kernels.recipe import Recipe
from tilewright.kernels.recorder import Chooser, Recorder
from tilewright.target import CpuTarget, Target


def chains(lead: Group, follower: Group, target: Target, threads: int) -> bool:
    """Whether two groups, the second of which reads the first's result, are faster as one."""
    if isinstance(target, CpuTarget):
        return lead.lead is None and cpu.chain.pays(lead, follower, cpu.Machine(target, threads))
    return nvidia.serves(target) and nvidia.streamed.chains(lead, follower, target)


def recipe_for(group: Group, layout: Layout, target: Target, threads: int, chooser: Chooser | None = None) -> Recipe:
    parameters = parameters_of(group, layout)
    recorder = Recorder(parameters, chooser)
    _build(pose(group, layout, parameters), recorder, target, threads)
    return recorder.recipe()


def _build(fused: Fused, recorder: Recorder, target: Target, threads: int) -> None:
    if library := vendor.choose(fused, target):
        vendor.build(fused, recorder, target, threads, library)
    elif isinstance(target, CpuTarget):
        machine = cpu.Machine(target, threads)
        with cpu.planes.turned(fused, recorder, machine) as whole:
            _build_parts(cpu.FAMILIES, whole, recorder, machine)
        for piece in transposed.repairs(fused, recorder):
            cpu.nest.launch(recorder, machine, piece)
    else:
        _build_parts(nvidia.FAMILIES if nvidia.serves(target) else gpu.FAMILIES, fused, recorder, target)
        recorder.rewrite_launches(lambda function: overlapping(function, target, recorder.is_fixed))
        for piece in transposed.repairs(fused, recorder):
            gpu.nest.launch(recorder, target, piece)


def _build_parts(families: Sequence[Family[Device]], fused: Fused, recorder: Recorder, device: Device) -> None:
    """A group has one choice to tune, which goes to its largest part."""
    *lesser, largest = transposed.parts(fused) if transposed.applies(fused) else [fused]
    with recorder.untuned():
        for part in lesser:
            build_first(families, part, recorder, device)
    build_first(families, largest, recorder, device)
