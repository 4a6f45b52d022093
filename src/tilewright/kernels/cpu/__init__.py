"""The CPU's kernel families, and which one a group gets."""

from __future__ import annotations

from tilewright import ops
from tilewright.ir.shapes import is_empty
from tilewright.kernels.cpu import attention, chain, contraction, nest, window, winograd
from tilewright.kernels.cpu.conv import Convolution
from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.cpu.matmul import Matmul
from tilewright.kernels.fused import Fused

__all__ = ["Machine", "build"]


def build(fused: Fused, machine: Machine) -> None:
    if fused.has_lead:
        chain.build(fused, machine)
    elif any(is_empty(x.shape) for x in (fused, *fused.operands) if x) or fused.dtype.is_bool:
        nest.build(fused, machine)
    elif window.applies(fused.anchor):
        window.build(fused, machine)
    elif fused.op is ops.matmul:
        product = Matmul(fused, machine)
        contraction.build(product, product.candidates()[0])
    elif fused.op is ops.conv:
        _convolve(fused, machine)
    elif fused.op is ops.attention and attention.applies(fused):
        attention.build(fused, machine)
    else:
        nest.build(fused, machine)


def _convolve(fused: Fused, machine: Machine) -> None:
    direct = Convolution(fused, machine)
    blocking, fast = direct.candidates()[0], winograd.candidates(fused, machine)
    if fast and fast[0].cycles < blocking.cycles:
        winograd.build(fused, machine, fast[0])
    else:
        contraction.build(direct, blocking)
