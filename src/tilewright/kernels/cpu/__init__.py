"""The CPU's kernel families, and which one a group gets."""

from __future__ import annotations

from tilewright import ops
from tilewright.ir.shapes import is_empty
from tilewright.kernels.cpu import attention, contraction, conv, depthwise, matmul, nest, winograd
from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.fused import Fused

__all__ = ["Machine", "build"]


def build(fused: Fused, machine: Machine) -> None:
    if any(is_empty(x.shape) for x in (fused, *fused.operands) if x) or fused.dtype.is_bool:
        nest.build(fused, machine)
    elif fused.op is ops.matmul:
        matmul.build(fused, machine)
    elif fused.op is ops.conv and depthwise.applies(fused):
        depthwise.build(fused, machine)
    elif fused.op is ops.conv:
        direct = conv.describe(fused, machine)
        blocking, fast = contraction.choose(direct, machine), winograd.candidates(fused, machine)
        if fast and fast[0].cycles < blocking.cycles:
            winograd.build(fused, machine, fast[0])
        else:
            contraction.build(fused, machine, direct, blocking)
    elif fused.op is ops.attention and attention.applies(fused):
        attention.build(fused, machine)
    else:
        nest.build(fused, machine)
