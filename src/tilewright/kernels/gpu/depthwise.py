"""Depthwise convolution: a thread takes a vector of channels, for a few neighbouring outputs that share their loads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright import ops
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Loop, as_dim, cast, if_then_else
from tilewright.ir.shapes import ceil_div, is_one, is_static, product, unravel
from tilewright.ir.summation import CONTRACTION
from tilewright.kernels.fused import Fused
from tilewright.kernels.gemm import Gemm
from tilewright.kernels.gpu import grid
from tilewright.kernels.gpu.staging import LANES
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import accumulator
from tilewright.ops.windows import inside
from tilewright.target import GpuTarget

_WIDEST_WINDOW = 15
_MOST_UNROLLED_TAPS = 25
_MOST_COLUMNS = 4


@dataclass(frozen=True)
class Share:
    """The outputs along a line that one thread takes."""

    columns: int


def applies(fused: Fused, target: GpuTarget) -> bool:
    if fused.op not in (ops.conv, ops.integer_conv):
        return False
    w = fused.operands[1]
    window = fused.attrs["window"]
    narrow = window[-1].size <= _WIDEST_WINDOW and math.prod(slide.size for slide in window) <= CONTRACTION.plain
    return is_one(w.shape[1]) and fused.attrs.get("groups", 1) > 1 and is_static(w.shape) and narrow


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    gemm = Gemm(fused)
    x, w = gemm.left.operand, gemm.right.operand
    *leading, slide = window = fused.attrs["window"]
    images, channels, *lines, width = fused.shape
    dtype, multiplier = accumulator(fused.dtype), as_dim(channels // fused.attrs["groups"])
    lanes = grid.vector_width(channels, dtype, LANES)
    spare = typical(product(fused.shape)) // lanes // grid.saturating_threads(target)
    best = grid.power_of_two(min(spare, typical(width), _MOST_COLUMNS))
    others = [n for n in range(1, min(typical(width), 2 * _MOST_COLUMNS) + 1) if n != best]
    columns = recorder.choose(list(map(Share, [best, *others]))).columns
    packed = None
    if w.is_constant:
        packed = recorder.prepared(w, lambda weights: ops.transpose(weights, axes=(*range(1, weights.ndim), 0)))
    kind = Loop.UNROLLED if math.prod(each.size for each in window) <= _MOST_UNROLLED_TAPS else Loop.SERIAL

    b, counts = Builder(), [images, *lines, ceil_div(width, columns), as_dim(channels // lanes)]
    with grid.each_thread(b, target, product(counts)) as number, b.vectorize(lanes) as lane:
        image, *line, tile, vector = unravel(number, counts)
        channel, first = vector * lanes + lane, tile * columns
        sums = b.allocate("sums", dtype, [columns])
        with b.unroll(columns, "column") as column:
            b.store(sums[column], 0)
        with b.loops([each.size for each in leading], "tap", kind) as taps:
            rows = [each.source(position, tap) for each, position, tap in zip(leading, line, taps, strict=True)]
            weights = [
                b.let(cast(packed[(0, *taps, tap, channel)] if packed else w[(channel, 0, *taps, tap)], dtype))
                for tap in range(slide.size)
            ]
            for step, uses in slide.shared_sources(columns):
                at = [*rows, slide.source(first, 0) + step]
                value = cast(x[(image, channel // multiplier, *at)], dtype)
                value = b.let(if_then_else(inside(at, x.shape[2:]), value, 0))
                for offset, tap in uses:
                    b.store(sums[offset], value * weights[tap] + sums[offset])
        with b.unroll(columns, "column") as column, b.if_(first + column < width):
            fused.store(b, [image, channel, *line, first + column], sums[column])
    recorder.launch(b, "depthwise")
