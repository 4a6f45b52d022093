"""Depthwise convolution: lanes run over channels, and a tile of neighbouring outputs shares its loads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright import ops
from tilewright.graph import Value
from tilewright.graph.layout import channels_last
from tilewright.ir import Builder, Dim, Expr, as_index, cast, const, if_then_else, maximum, minimum
from tilewright.ir.shapes import ceil_div, is_one, is_static, same_size
from tilewright.kernels.cpu import nest
from tilewright.kernels.cpu.contraction import pack_columns
from tilewright.kernels.cpu.machine import Machine, Spans, parallel_loops
from tilewright.kernels.fused import Fused
from tilewright.ops.rules import accumulator
from tilewright.ops.windows import Slide, inside

_WIDEST_WINDOW = 15


def applies(fused: Fused) -> bool:
    w, window = fused.operands[1], fused.attrs["window"]
    one_to_one = is_one(w.shape[1]) and same_size(w.shape[0], fused.attrs.get("groups", 1))
    return one_to_one and w.is_constant and not is_one(w.shape[0]) and window[-1].size <= _WIDEST_WINDOW


def build(fused: Fused, machine: Machine) -> None:
    x, w = fused.operands
    strides = x.strides()
    if strides is None or not is_one(strides[1]):
        x = nest.stored(fused, machine, x, channels_last(len(x.shape)))
    *leading, slide = fused.attrs["window"]
    dtype, images, (*lines, width) = accumulator(fused.dtype), fused.shape[0], fused.shape[2:]
    channels = Spans.of(w.shape[0], machine.lanes(dtype))
    columns = Spans.of(width, _tile_width(width, slide, machine))
    weights = fused.prepared(w, lambda value: pack_weights(value, dtype, channels.width))

    def compute_tile(b: Builder, image: Expr, line: Sequence[Expr], first: Expr, checked: bool) -> None:
        with b.loop(channels.count, "span") as span, channels.vector(b, span) as (channel, lane):
            sums = b.allocate("sums", dtype, [columns.width])
            with b.unroll(columns.width) as column:
                b.store(sums[column], const(0, dtype))
            ranges = [_taps_inside(*each) for each in zip(leading, line, x.shape[2:], strict=False)]
            with b.loops([count for _, count in ranges], "tap") as offsets:
                taps = [start + offset for (start, _), offset in zip(ranges, offsets, strict=True)]
                at = [each.source(position, tap) for each, position, tap in zip(leading, line, taps, strict=True)]
                for step, uses in _window_steps(slide, columns.width):
                    source = slide.source(first, 0) + step
                    value = cast(x[(image, channel, *at, source)], dtype)
                    value = b.let(if_then_else(inside([source], x.shape[-1:]), value, 0) if checked else value)
                    for column, tap in uses:
                        b.store(sums[column], value * weights[(span, *taps, tap, 0, lane)] + sums[column])
            with b.unroll(columns.width) as column, b.if_(isinstance(width, int) or first + column < width):
                fused.store(b, [image, channel, *line, first + column], sums[column])

    b = Builder()
    cycles = math.prod(each.size for each in fused.attrs["window"]) * channels.count * width
    with parallel_loops(b, [images, *lines], machine, cycles) as (image, *line):
        for first, checked in _column_tiles(b, columns, slide, x.shape[-1]):
            compute_tile(b, image, line, first, checked)
    fused.launch(b, "depthwise", tiled=True)


def pack_weights(weights: Value, dtype: str, lanes: int) -> Value:
    """To (vectors of channels, *window, 1, lanes)."""
    window = ops.squeeze(ops.transpose(ops.cast(weights, dtype=dtype), axes=(*range(1, weights.ndim), 0)), [0])
    return pack_columns(window, depth_axes=window.ndim - 1, vectors=1, lanes=lanes)


def _tile_width(width: Dim, slide: Slide, machine: Machine) -> int:
    """As wide as the registers allow beside one row of weights, and as even a part of the row as can be."""
    most = max(2, min(machine.target.registers - slide.size - 2, 8))
    return math.ceil(width / math.ceil(width / most)) if isinstance(width, int) else most


def _taps_inside(slide: Slide, position: Expr, extent: Dim) -> tuple[Expr, Expr]:
    """The first tap that is not in the padding, and how many there are."""
    start = slide.source(position, 0)
    first = maximum(as_index(ceil_div(-start, slide.dilation)), 0)
    return first, minimum(as_index(ceil_div(extent - start, slide.dilation)), slide.size) - first


def _window_steps(slide: Slide, width: int) -> list[tuple[int, list[tuple[int, int]]]]:
    """Each input column under a tile, with the output columns and taps that use it."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for column in range(width):
        for tap in range(slide.size):
            uses.setdefault(column * slide.stride + tap * slide.dilation, []).append((column, tap))
    return sorted(uses.items())


def _column_tiles(b: Builder, columns: Spans, slide: Slide, extent: Dim) -> Iterator[tuple[Expr, bool]]:
    """Opens code for each kind of tile in turn. Gives its first column, and whether it may touch the padding."""

    def clear(number: Any) -> Expr:
        first = columns.start(number)
        return (slide.source(first, 0) >= 0) & (slide.source(first + columns.width - 1, slide.size - 1) < extent)

    if is_static([columns.extent, extent, slide.before]):
        edges = [number for number in range(int(columns.count)) if not clear(number)]  # type: ignore[arg-type]
        interior = [number for number in range(int(columns.count)) if number not in edges]  # type: ignore[arg-type]
        if len(edges) <= 2:
            yield from ((columns.start(number), True) for number in edges if not interior or number < interior[0])
            if interior:
                with b.loop(len(interior), "tile") as number:
                    yield columns.start(number + interior[0]), False
                yield from ((columns.start(number), True) for number in edges if number > interior[0])
            return
    with b.loop(columns.count, "tile") as number:
        with b.if_(clear(number)):
            yield columns.start(number), False
        with b.else_():
            yield columns.start(number), True
