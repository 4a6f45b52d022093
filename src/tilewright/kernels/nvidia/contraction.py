"""Matrix products and convolutions on tensor cores."""

from __future__ import annotations

from tilewright.ir import Attributes, Builder
from tilewright.kernels.fused import Piece
from tilewright.kernels.gpu import nest
from tilewright.kernels.nvidia import overlap, specialised, staged
from tilewright.kernels.nvidia.instructions import LINE
from tilewright.kernels.nvidia.products import Product
from tilewright.kernels.nvidia.tile import Tile, Tiling
from tilewright.kernels.recorder import Recorder
from tilewright.target import GpuTarget


def build(recorder: Recorder, target: GpuTarget, problem: Product, tile: Tile) -> None:
    tiling, b = Tiling(recorder, target, problem, tile), Builder()
    (specialised if tile.teams else staged).write(b, tiling)
    attributes = Attributes(
        shared_alignment=8 * LINE,
        min_blocks=tile.resident,
        cluster=tile.splits if tiling.clustered else 1,
        starts_early=overlap.is_available(target),
    )
    recorder.launch(b, problem.name, attributes)
    if (partial := tiling.partial) is not None:
        total = Piece(
            partial.shape[1:],
            (0, 1, 2),
            lambda at: sum((partial[(split, *at)] for split in range(1, tile.splits)), partial[(0, *at)]),
            lambda b, at, value: problem.store(b, at[0], at[1], at[2], value),
        )
        nest.launch(recorder, target, total)
