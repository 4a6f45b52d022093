"""The CPU's kernel families, and which one a group gets."""

from __future__ import annotations

from typing import Any

from tilewright import ops
from tilewright.ir.shapes import is_empty
from tilewright.kernels import along
from tilewright.kernels.cpu import (
    attention,
    chain,
    contraction,
    nest,
    planes,
    recurrent,
    scan,
    sort,
    suppression,
    window,
    winograd,
)
from tilewright.kernels.cpu.blocking import Blocking
from tilewright.kernels.cpu.conv import Convolution
from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.cpu.matmul import Matmul, gives_dot_products
from tilewright.kernels.fused import Fused
from tilewright.ops.recurrent import recur

__all__ = ["Machine", "build", "planes"]


def build(fused: Fused, machine: Machine) -> None:
    if fused.has_lead:
        chain.build(fused, machine)
    elif fused.op is recur:
        recurrent.build(fused, machine)
    elif fused.op is ops.greedy_picks:
        suppression.build(fused, machine)
    elif any(is_empty(x.shape) for x in (fused, *fused.operands) if x):
        nest.build(fused, machine)
    elif fused.op in along.SCANS:
        scan.build_scan(fused, machine)
    elif fused.op in along.SCATTERS:
        scan.build_scatter(fused, machine)
    elif fused.op in along.SORTS:
        sort.build(fused, machine)
    elif fused.op is ops.searchsorted:
        nest.launch(fused, machine, along.search(fused))
    elif fused.dtype.is_bool:
        nest.build(fused, machine)
    elif window.applies(fused.anchor):
        window.build(fused, machine)
    elif fused.op is ops.matmul and not gives_dot_products(fused, machine):
        product = Matmul(fused, machine)
        contraction.build(product, fused.choose(product.candidates()))
    elif fused.op is ops.conv:
        _convolve(fused, machine)
    elif fused.op is ops.attention and attention.applies(fused):
        attention.build(fused, machine)
    else:
        nest.build(fused, machine)


def _convolve(fused: Fused, machine: Machine) -> None:
    direct, folded = Convolution(fused, machine), winograd.folded(fused, machine)
    candidates: list[Any] = [*direct.candidates(), *winograd.candidates(folded, machine)]
    chosen = fused.choose(sorted(candidates, key=lambda candidate: candidate.cycles))
    if isinstance(chosen, Blocking):
        contraction.build(direct, chosen)
    else:
        winograd.build(folded, machine, chosen)
