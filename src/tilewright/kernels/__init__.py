"""The kernel families, which turn a fused group into functions of the loop IR. Internal."""

from __future__ import annotations

from tilewright.kernels import cpu, gpu
from tilewright.kernels.fused import Fused
from tilewright.target import CpuTarget, Target


def build(fused: Fused, target: Target, threads: int) -> None:
    """Adds the group's launches to `fused`."""
    if isinstance(target, CpuTarget):
        cpu.build(fused, cpu.Machine(target, threads))
    else:
        gpu.build(fused, target)
