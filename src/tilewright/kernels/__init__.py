"""The kernel families, which turn a fused group into functions of the loop IR. Internal."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.graph.fusion import Group
from tilewright.kernels import cpu, gpu, nvidia, transposed, vendor
from tilewright.kernels.fused import Fused
from tilewright.target import CpuTarget, Target


def chains(lead: Group, follower: Group, target: Target, threads: int) -> bool:
    """Whether two groups, the second of which reads the first's result, are faster as one."""
    return isinstance(target, CpuTarget) and cpu.chain.pays(lead, follower, cpu.Machine(target, threads))


def build(fused: Fused, target: Target, threads: int) -> None:
    """Adds the group's launches to `fused`."""
    if library := vendor.choose(fused, target):
        vendor.build(fused, target, threads, library)
    elif isinstance(target, CpuTarget):
        machine = cpu.Machine(target, threads)
        with cpu.planes.turned(fused, machine) as whole:
            for part in _parts(whole):
                cpu.build(part, machine)
        for piece in transposed.repairs(fused):
            cpu.nest.launch(fused, machine, piece)
    else:
        for part in _parts(fused):
            (nvidia if target.kind == "cuda" else gpu).build(part, target)
        for piece in transposed.repairs(fused):
            gpu.nest.launch(fused, target, piece)


def _parts(fused: Fused) -> Iterable[Fused]:
    return transposed.parts(fused) if transposed.applies(fused) else [fused]
