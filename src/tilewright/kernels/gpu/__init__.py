"""The portable kernel families, which run on every GPU, and which one a group gets."""

from __future__ import annotations

from tilewright import ops
from tilewright.kernels import along
from tilewright.kernels.family import Family, always, has_empty_tensor, is_one_of
from tilewright.kernels.gpu import (
    attention,
    contraction,
    depthwise,
    nest,
    packed,
    quantiles,
    recurrent,
    scan,
    sort,
    suppression,
)
from tilewright.ops.recurrent import recur
from tilewright.ops.rules import accumulator
from tilewright.target import GpuTarget

FAMILIES: tuple[Family[GpuTarget], ...] = (
    Family(is_one_of(recur), recurrent.build),
    Family(is_one_of(ops.greedy_picks), suppression.build),
    Family(has_empty_tensor, nest.build),
    Family(is_one_of(*along.SCANS), scan.build),
    Family(is_one_of(*along.SCATTERS), sort.build_scatter),
    Family(is_one_of(*along.SORTS), sort.build),
    Family(is_one_of(ops.searchsorted), sort.build_search),
    Family(quantiles.applies, quantiles.build),
    Family(lambda fused, _: accumulator(fused.dtype).bits < 32, nest.build),
    Family(depthwise.applies, depthwise.build),
    Family(packed.applies, packed.build),
    Family(contraction.applies, contraction.build),
    Family(attention.applies, attention.build),
    Family(always, nest.build),
)
