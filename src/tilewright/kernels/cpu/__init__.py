"""The CPU's kernel families, and which one a group gets."""

from __future__ import annotations

from typing import Any

from tilewright import ops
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
from tilewright.kernels.recorder import Recorder
from tilewright.ops.recurrent import recur

__all__ = ["Machine", "build", "planes"]


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    if fused.lead:
        chain.build(fused, recorder, machine)
    elif fused.op is recur:
        recurrent.build(fused, recorder, machine)
    elif fused.op is ops.greedy_picks:
        suppression.build(fused, recorder, machine)
    elif fused.has_empty_tensor:
        nest.build(fused, recorder, machine)
    elif fused.op in along.SCANS:
        scan.build_scan(fused, recorder, machine)
    elif fused.op in along.SCATTERS:
        scan.build_scatter(fused, recorder, machine)
    elif fused.op in along.SORTS:
        sort.build(fused, recorder, machine)
    elif fused.op is ops.searchsorted:
        nest.launch(recorder, machine, along.search(fused))
    elif fused.dtype.is_bool:
        nest.build(fused, recorder, machine)
    elif window.applies(fused.anchor):
        window.build(fused, recorder, machine)
    elif fused.op is ops.matmul and not gives_dot_products(fused, machine):
        product = Matmul(fused, machine)
        contraction.build(product, recorder, recorder.choose(product.candidates()))
    elif fused.op is ops.conv:
        _convolve(fused, recorder, machine)
    elif fused.op is ops.attention and attention.applies(fused):
        attention.build(fused, recorder, machine)
    else:
        nest.build(fused, recorder, machine)


def _convolve(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    direct, folded = Convolution(fused, machine), winograd.folded(fused, machine)
    candidates: list[Any] = [*direct.candidates(), *winograd.candidates(folded, machine)]
    chosen = recorder.choose(sorted(candidates, key=lambda candidate: candidate.cycles))
    if isinstance(chosen, Blocking):
        contraction.build(direct, recorder, chosen)
    else:
        winograd.build(folded, recorder, machine, chosen)
