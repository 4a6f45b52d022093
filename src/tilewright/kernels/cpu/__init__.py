"""The CPU's kernel families, and which one a group gets."""

from __future__ import annotations

from tilewright import ops
from tilewright.kernels import along
from tilewright.kernels.cpu import (
    amx,
    attention,
    blocks,
    cached_attention,
    chain,
    conv,
    matmul,
    nest,
    planes,
    quantiles,
    recurrent,
    scan,
    sort,
    suppression,
    window,
)
from tilewright.kernels.cpu.amx import attention as tile_attention
from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.family import Family, always, has_empty_tensor, is_one_of
from tilewright.ops.quantiles import among_first
from tilewright.ops.recurrent import recur

__all__ = ["FAMILIES", "Machine", "planes"]

FAMILIES: tuple[Family[Machine], ...] = (
    Family(lambda fused, _: fused.lead is not None, chain.build),
    Family(is_one_of(recur), recurrent.build),
    Family(is_one_of(ops.greedy_picks), suppression.build),
    Family(has_empty_tensor, nest.build),
    Family(is_one_of(*along.SCANS), scan.build_scan),
    Family(is_one_of(*along.SCATTERS), scan.build_scatter),
    Family(is_one_of(*along.SORTS), sort.build),
    Family(is_one_of(ops.searchsorted), sort.build_search),
    Family(is_one_of(among_first), quantiles.build),
    Family(lambda fused, _: fused.dtype.is_bool, nest.build),
    Family(lambda fused, _: window.applies(fused.anchor), window.build),
    Family(blocks.applies, blocks.build),
    Family(amx.applies, amx.build),
    Family(matmul.applies, matmul.build),
    Family(conv.applies, conv.build),
    Family(cached_attention.applies, cached_attention.build),
    Family(tile_attention.applies, tile_attention.build),
    Family(lambda fused, _: fused.op is ops.attention and attention.applies(fused), attention.build),
    Family(always, nest.build),
)
