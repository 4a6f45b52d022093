"""The portable kernel families, which run on every GPU, and which one a group gets."""

from __future__ import annotations

from tilewright import ops
from tilewright.kernels import along
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu import attention, contraction, depthwise, nest, products, recurrent, scan, sort, suppression
from tilewright.kernels.recorder import Recorder
from tilewright.ops.recurrent import recur
from tilewright.ops.rules import accumulator
from tilewright.target import GpuTarget

_TILES_OFFERED = 200
_CONTRACTIONS = {
    **dict.fromkeys((ops.matmul, ops.integer_matmul), products.matmul),
    **dict.fromkeys((ops.conv, ops.integer_conv, ops.conv_transpose), products.convolution),
}


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    if fused.op is recur:
        recurrent.build(fused, recorder, target)
    elif fused.op is ops.greedy_picks:
        suppression.build(fused, recorder, target)
    elif fused.has_empty_tensor:
        nest.build(fused, recorder, target)
    elif fused.op in along.SCANS:
        scan.build(fused, recorder, target)
    elif fused.op in along.SCATTERS:
        sort.build_scatter(fused, recorder, target)
    elif fused.op in along.SORTS:
        sort.build(fused, recorder, target)
    elif fused.op is ops.searchsorted:
        nest.launch(recorder, target, along.search(fused))
    elif accumulator(fused.dtype).bits < 32:
        nest.build(fused, recorder, target)
    elif fused.op in (ops.conv, ops.integer_conv) and depthwise.applies(fused):
        depthwise.build(fused, recorder, target)
    elif fused.op in _CONTRACTIONS:
        problem = _CONTRACTIONS[fused.op](fused)
        tiles = contraction.candidates(problem, target, _TILES_OFFERED)
        if tiles:
            contraction.build(recorder, target, problem, recorder.choose(tiles))
        else:
            nest.build(fused, recorder, target)
    elif fused.op is ops.attention and (blockings := attention.candidates(fused, target)):
        attention.build(fused, recorder, target, recorder.choose(blockings))
    else:
        nest.build(fused, recorder, target)
