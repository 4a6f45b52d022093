"""The portable kernel families, which run on every GPU, and which one a group gets."""

from __future__ import annotations

from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu import nest
from tilewright.target import GpuTarget


def build(fused: Fused, target: GpuTarget) -> None:
    nest.build(fused, target)
