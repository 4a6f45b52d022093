"""The kernel families, which turn a fused group into functions of the loop IR. Internal."""

from __future__ import annotations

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
    else:
        for part in transposed.parts(fused) if transposed.applies(fused) else [fused]:
            _build_own(part, target, threads)


def _build_own(fused: Fused, target: Target, threads: int) -> None:
    if isinstance(target, CpuTarget):
        cpu.build(fused, cpu.Machine(target, threads))
    elif target.kind == "cuda":
        nvidia.build(fused, target)
    else:
        gpu.build(fused, target)
