"""Matrix products and convolutions as one problem: gathered rows times packed columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright import ops
from tilewright.dtype import DType
from tilewright.ir import Buffer, Builder, Dim, Expr, as_dim, as_index, clamp, select
from tilewright.ir.shapes import ceil_div, is_one, product, ravel, round_up, unravel
from tilewright.kernels.fused import Fused
from tilewright.kernels.nvidia.instructions import CHUNK, LINE
from tilewright.kernels.nvidia.operands import Strided, in_place, is_multiple, padded, rearranged, with_runs
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import broadcast_indices
from tilewright.ops.windows import Slide
from tilewright.target import GpuTarget

Store: TypeAlias = Callable[[Builder, Expr, Expr, Expr, Expr], None]
"""Takes a builder, the batch, the row, the column and the sum."""


@dataclass(frozen=True)
class Gather:
    """Where the left operand's chunks lie.

    `row(batch, row)` and `depth(k)` each give an offset, then a coordinate for each of `limits`; a chunk is at their
    sum. It is zero if a coordinate is outside its limit, and past its first `count(k)` elements.
    """

    buffer: Buffer
    row: Callable[[Expr, Expr], Sequence[Expr]]
    depth: Callable[[Expr], Sequence[Expr]]
    count: Callable[[Expr], Expr]
    limits: Sequence[Dim] = ()
    reads: float = 1
    """How many times the product reads each element, as the windows overlap."""


@dataclass(frozen=True)
class Product:
    name: str
    dtype: DType
    batch: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    left: Gather
    right: Operand
    arrange: Callable[[Any], Any]
    """Gives the right operand the shape (its batch, columns, depth)."""
    right_batch: Callable[[Expr], Expr]
    store: Store

    @property
    def steps(self) -> Dim:
        return ceil_div(self.depth, LINE // self.dtype.bytes)


def _counter(depth: Dim, run: Dim, lanes: int) -> Callable[[Expr], Expr]:
    """For a depth that is made of runs, each padded to whole chunks."""
    if is_multiple(run, lanes):
        return lambda k: select(k < depth, as_index(lanes), 0)
    return lambda k: select(k < depth, clamp(run - k % round_up(run, lanes), 0, lanes), 0)


def describe_matmul(fused: Fused, recorder: Recorder, target: GpuTarget) -> Product:
    a, w = fused.operands
    depth, columns, lanes = w.shape[-2], w.shape[-1], CHUNK // a.dtype.bytes
    # If all products share their right operand, they are the rows of one.
    split = 0 if all(map(is_one, w.shape[:-2])) else len(fused.shape) - 2
    batch_shape, row_shape = fused.shape[:split], fused.shape[split:-1]
    left = with_runs(recorder, target, a)

    def indices(batch: Expr, row: Expr) -> list[Expr]:
        return [*unravel(batch, batch_shape), *unravel(row, row_shape)]

    def right_batch(batch: Expr) -> Expr:
        return ravel(broadcast_indices(w.shape[:-2], unravel(batch, batch_shape)), w.shape[:-2]) if split else batch

    gather = Gather(
        left.buffer,
        lambda batch, row: [left.offset(broadcast_indices(a.shape[:-1], indices(batch, row)))],
        lambda k: [k],
        _counter(depth, depth, lanes),
    )
    return Product(
        "matmul",
        a.dtype,
        product(batch_shape),
        product(row_shape),
        columns,
        depth,
        gather,
        w,
        lambda right: ops.swap_last_axes(ops.reshape(right, shape=(product(w.shape[:-2]), depth, columns))),
        right_batch,
        lambda b, batch, row, column, total: fused.store(b, [*indices(batch, row), column], total),
    )


def describe_conv(fused: Fused, recorder: Recorder, target: GpuTarget) -> Product:
    """Rows are output positions. The depth is a run of neighbouring elements for each of some taps."""
    x, w = fused.operands
    window: Sequence[Slide] = fused.attrs["window"]
    groups, channels, lanes = fused.attrs.get("groups", 1), w.shape[1], CHUNK // x.dtype.bytes
    columns, row_shape = w.shape[0] // groups, (fused.shape[0], *fused.shape[2:])
    taps = [slide.size for slide in window]
    found = in_place(recorder, x, 1) if groups == 1 or channels % lanes == 0 else None
    if found:
        image = Strided(found.buffer, found.first, (found.strides[0], channels, *found.strides[2:]))
        pixel, run, outer_taps = channels, channels, taps
    else:
        # In a copy, the taps along the last axis are one run, so that a few channels waste little of a chunk.
        merged = window[-1].dilation == 1
        pixel = round_up(channels, lanes // math.gcd(lanes, window[-1].stride) if merged else lanes)
        run, outer_taps = (taps[-1] * pixel, [*taps[:-1], 1]) if merged else (pixel, taps)
        image = _copy_image(fused, recorder, target, pixel)
        window = [Slide(slide.size, slide.stride, slide.dilation) for slide in window]
    bounded = [axis for axis, slide in enumerate(window) if _may_leave(slide)]
    whole_run, runs = round_up(run, lanes), math.prod(outer_taps)

    def row_place(group: Expr, row: Expr) -> list[Expr]:
        n, *position = unravel(row, row_shape)
        at = [slide.source(p, 0) for slide, p in zip(window, position, strict=True)]
        return [image.offset([n, group, *at]), *(at[axis] for axis in bounded)]

    def depth_place(k: Expr) -> list[Expr]:
        tap, within = (k // whole_run, k % whole_run) if runs > 1 else (as_index(0), k)
        at = [index * slide.dilation for index, slide in zip(unravel(tap, outer_taps), window, strict=True)]
        return [image.offset([0, 0, *at]) - image.first + within, *(at[axis] for axis in bounded)]

    def arrange(weights: Any) -> Any:
        pixels = padded(ops.transpose(weights, axes=(0, *range(2, weights.ndim), 1)), [w.shape[0], *taps, pixel])
        whole = padded(ops.reshape(pixels, shape=(w.shape[0], runs, run)), [w.shape[0], runs, whole_run])
        return ops.reshape(whole, shape=(groups, columns, runs * whole_run))

    def store(b: Builder, group: Expr, row: Expr, column: Expr, total: Expr) -> None:
        n, *position = unravel(row, row_shape)
        fused.store(b, [n, group * columns + column, *position], total)

    depth, limits = runs * whole_run, [x.shape[2 + axis] for axis in bounded]
    reads = math.prod(max(1, slide.size / slide.stride) for slide in window)
    gather = Gather(image.buffer, row_place, depth_place, _counter(depth, run, lanes), limits, reads)
    return Product("conv", x.dtype, groups, product(row_shape), columns, depth, gather, w, arrange, lambda g: g, store)


def _may_leave(slide: Slide) -> bool:
    return not all(isinstance(side, int) and side <= 0 for side in (slide.before, slide.after))


def _copy_image(fused: Fused, recorder: Recorder, target: GpuTarget, pixel: int) -> Strided:
    """The input with its padding, as (image, group, *position) of pixels of that many channels."""
    x, w = fused.operands
    lanes, spatial = CHUNK // x.dtype.bytes, x.shape[2:]
    widths = [(slide.before, slide.after) for slide in fused.attrs["window"]]
    line = round_up(spatial[-1] + sum(widths[-1]), lanes // math.gcd(lanes, pixel))
    widths[-1] = (widths[-1][0], as_dim(line - spatial[-1] - widths[-1][0]))

    def arrange(image: Any) -> Any:
        grouped = ops.reshape(image, shape=(x.shape[0], fused.attrs.get("groups", 1), w.shape[1], *spatial))
        pixels = ops.transpose(grouped, axes=(0, 1, *range(3, grouped.ndim), 2))
        return ops.pad(pixels, widths=((0, 0), (0, 0), *widths, (0, pixel - w.shape[1])))

    buffer = rearranged(recorder, target, x, arrange)
    return Strided(buffer, 0, buffer.strides)
