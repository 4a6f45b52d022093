"""Matrix products and convolutions on tensor cores."""

from __future__ import annotations

from tilewright.graph.nodes import typical
from tilewright.ir import Attributes, Builder
from tilewright.ir.shapes import is_one, is_static, product
from tilewright.kernels.fused import Fused, Piece
from tilewright.kernels.gemm import Gemm, is_contraction
from tilewright.kernels.gpu import nest
from tilewright.kernels.nvidia import costs, overlap, specialised, staged
from tilewright.kernels.nvidia.chunks import chunked
from tilewright.kernels.nvidia.instructions import LINE, WARP, find_multiply
from tilewright.kernels.nvidia.tile import Tiling
from tilewright.kernels.recorder import Recorder
from tilewright.target import GpuTarget

_FEWEST_GROUP_CHANNELS = 4


def applies(fused: Fused, target: GpuTarget) -> bool:
    if not is_contraction(fused) or fused.has_empty_tensor or target.max_shared_bytes < costs.LEAST_BYTES:
        return False
    gemm = Gemm(fused)
    left, right = gemm.left.operand, gemm.right.operand
    if gemm.window and (gemm.loops.is_transposed or not is_static(right.shape) or _has_thin_groups(gemm)):
        return False
    instruction = find_multiply(target, left.dtype, WARP)
    if instruction is None or right.dtype is not instruction.right:
        return False
    return gemm.dtype is instruction.sums or (gemm.dtype is left.dtype and left.dtype.is_float)


def _has_thin_groups(gemm: Gemm) -> bool:
    return not is_one(product(gemm.batch)) and typical(gemm.inner) < _FEWEST_GROUP_CHANNELS


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    problem = chunked(Gemm(fused), recorder, target)
    tile = recorder.choose(costs.candidates(problem, target))
    tiling, b = Tiling(recorder, target, problem, tile), Builder()
    (specialised if tile.teams else staged).write(b, tiling)
    attributes = Attributes(
        shared_alignment=8 * LINE,
        min_blocks=tile.resident,
        cluster=tile.splits if tiling.clustered else tile.sharing,
        starts_early=overlap.is_available(target),
    )
    recorder.launch(b, problem.gemm.name, attributes)
    if (partial := tiling.partial) is not None:
        total = Piece(
            partial.shape[1:],
            (0, 1, 2),
            lambda at: sum((partial[(split, *at)] for split in range(1, tile.splits)), partial[(0, *at)]),
            lambda b, at, value: problem.store(b, at[0], at[1], at[2], value),
        )
        nest.launch(recorder, target, total)
