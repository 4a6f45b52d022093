"""The kernel families for NVIDIA's GPUs from sm_80 on. What they don't take goes to the portable ones."""

from __future__ import annotations

from tilewright.graph.nodes import Node
from tilewright.kernels import gpu
from tilewright.kernels.family import Family
from tilewright.kernels.nvidia import attention, contraction, norm, specialised_attention, streamed
from tilewright.target import GpuTarget

_THREADS = 384
FAMILIES: tuple[Family[GpuTarget], ...] = (
    Family(streamed.applies, streamed.build),
    Family(lambda fused, _: norm.applies(fused), norm.build),
    Family(specialised_attention.applies, specialised_attention.build),
    Family(attention.applies, attention.build),
    Family(contraction.applies, contraction.build),
    *gpu.FAMILIES,
)


def serves(target: GpuTarget) -> bool:
    return target.capability >= 80 and target.max_threads >= _THREADS


def packs_weights(node: Node, target: GpuTarget) -> bool:
    """Whether a matmul is much slower unless its right factor is a constant."""
    return serves(target) and node.operands[0].dtype.bits == 16
