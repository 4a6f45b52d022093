"""The kernel families, which turn a fused group into functions of the loop IR. Internal."""

from __future__ import annotations

from tilewright.errors import Error
from tilewright.kernels import cpu
from tilewright.kernels.fused import Fused
from tilewright.target import CpuTarget, Target


def build(fused: Fused, target: Target, threads: int) -> None:
    """Adds the group's launches to `fused`."""
    if not isinstance(target, CpuTarget):
        raise Error(f"whole models can't be compiled for {target.kind}; use the target 'cpu'")
    cpu.build(fused, cpu.Machine(target, threads))
