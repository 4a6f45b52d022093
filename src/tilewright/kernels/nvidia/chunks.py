"""A GEMM's factors in chunks that threads can copy: the left one's rows are gathered, and the right one is packed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright import ops
from tilewright.dtype import DType
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, Var, as_dim, as_index, clamp, select
from tilewright.ir.shapes import ceil_div, is_one, product, ravel, round_up, unravel
from tilewright.kernels.gemm import Gemm
from tilewright.kernels.nvidia.boxes import Pitched
from tilewright.kernels.nvidia.instructions import CHUNK, LINE, WARP_GROUP, find_multiply
from tilewright.kernels.nvidia.operands import Strided, in_place, is_multiple, padded, rearranged, with_runs
from tilewright.kernels.nvidia.slabs import find_outlet
from tilewright.kernels.operand import Arrange, Array, Indices
from tilewright.kernels.recorder import Recorder
from tilewright.ops.products import IndexMap
from tilewright.ops.rules import accumulator
from tilewright.ops.windows import Slide
from tilewright.target import GpuTarget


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
    pitched: Pitched | None = None
    """If each row is one run, at a fixed step from the row before."""


@dataclass(frozen=True)
class RightInPlace:
    """A right factor that TMA reads as it lies. Its rows in memory are its columns, or else it is `row_major`."""

    pitched: Pitched
    row_major: bool
    start: Callable[[Expr], Expr]
    """The offset of the matrix for a product of the batch."""


@dataclass(frozen=True)
class ChunkedGemm:
    """Its batch and its rows are each one number, and its `depth` includes the padding to whole chunks."""

    gemm: Gemm
    depth: Dim
    left: Gather
    arrange: Arrange
    """Gives the right factor the shape (matrices, columns, depth)."""
    right: RightInPlace | None = None
    outlet: Pitched | None = None
    """Where the epilogue writes, if TMA can do that."""

    @property
    def dtype(self) -> DType:
        return self.gemm.left.operand.dtype

    @property
    def sums_dtype(self) -> DType:
        return accumulator(self.gemm.dtype)

    @property
    def batch(self) -> Dim:
        return product(self.gemm.batch)

    @property
    def rows(self) -> Dim:
        return product(self.gemm.rows)

    @property
    def columns(self) -> Dim:
        return self.gemm.columns

    @property
    def steps(self) -> Dim:
        return ceil_div(self.depth, LINE // self.dtype.bytes)

    def matrix(self, batch: Expr) -> Expr:
        return ravel(self.gemm.matrix(unravel(batch, self.gemm.batch)), self.gemm.matrices)

    def store(self, b: Builder, batch: Expr, row: Expr, column: Expr, total: Expr) -> None:
        self.gemm.store(b, unravel(batch, self.gemm.batch), unravel(row, self.gemm.rows), column, total)


def chunked(gemm: Gemm, recorder: Recorder, target: GpuTarget) -> ChunkedGemm:
    """A launch first copies a left factor that isn't in chunks as it lies."""
    problem = (_windows if gemm.window else _rows)(gemm, recorder, target)
    if find_multiply(target, problem.dtype, WARP_GROUP) is None:
        return problem
    batch, row, column = (Var(name, is_size=True) for name in ("batch", "row", "column"))
    draft = Builder()
    problem.store(draft, batch, row, column, Var("total", problem.sums_dtype, is_data=True))
    outlet = find_outlet(recorder, draft.block(), row, problem.rows, column, problem.columns)
    left, pitched = problem.left, None
    if math.prod(gemm.taps) == 1 and not left.limits:
        pitched = Pitched.at(left.buffer, left.row(batch, row)[0] + column, row, problem.rows, column, gemm.inner)
    return replace(problem, left=replace(left, pitched=pitched), right=_right_in_place(gemm, recorder), outlet=outlet)


def _right_in_place(gemm: Gemm, recorder: Recorder) -> RightInPlace | None:
    """Constants are packed instead. Tensor cores transpose only elements of 16 bits."""
    loops, factor = gemm.loops, gemm.right
    if factor.operand.is_constant or gemm.window:
        return None
    matrices = factor.arranged(IndexMap(*gemm.matrix_loops, loops.column, loops.inner)).operand
    for run, other in ((-1, -2), (-2, -1))[: 1 + (matrices.dtype.bits == 16)]:
        if (found := in_place(recorder, matrices, run)) is not None:
            pitched = Pitched.of(found.buffer, matrices.shape[other], matrices.shape[run], found.strides[other])
            if pitched is not None:
                return RightInPlace(pitched, run == -2, functools.partial(_matrix_start, gemm, found))
    return None


def _matrix_start(gemm: Gemm, matrices: Strided, batch: Expr) -> Expr:
    return matrices.offset(gemm.matrix(unravel(batch, gemm.batch)))


def _counter(depth: Dim, run: Dim, lanes: int) -> Callable[[Expr], Expr]:
    """For a depth that is made of runs, each padded to whole chunks."""
    if is_multiple(run, lanes):
        return lambda k: select(k < depth, as_index(lanes), 0)
    return lambda k: select(k < depth, clamp(run - k % round_up(run, lanes), 0, lanes), 0)


def _rows(gemm: Gemm, recorder: Recorder, target: GpuTarget) -> ChunkedGemm:
    loops, factor = gemm.loops, gemm.left
    if factor.map.axes[-1] != (loops.inner,):
        factor = factor.arranged(IndexMap(*factor.own([*loops.batch, *loops.rows]), loops.inner))
    left = with_runs(recorder, target, factor.operand)

    def row_place(batch: Expr, row: Expr) -> list[Expr]:
        return [left.offset(factor.at(gemm.left_point(unravel(batch, gemm.batch), unravel(row, gemm.rows), 0)))]

    def arrange(right: Array) -> Array:
        matrices = gemm.right.arrange(right, IndexMap(gemm.matrix_loops, loops.column, loops.inner))
        # A reshape reads an axis of size 1 at 0, so that the padding along it needs no branch.
        return ops.reshape(matrices, shape=matrices.shape)

    count = _counter(gemm.inner, gemm.inner, CHUNK // left.buffer.dtype.bytes)
    return ChunkedGemm(gemm, gemm.inner, Gather(left.buffer, row_place, lambda k: [k], count), arrange)


def _windows(gemm: Gemm, recorder: Recorder, target: GpuTarget) -> ChunkedGemm:
    """The depth is a run of neighbouring elements for each of some taps."""
    loops, factor, window, taps = gemm.loops, gemm.left, gemm.window, list(gemm.taps)
    channels, lanes = typical(gemm.inner), CHUNK // factor.operand.dtype.bytes
    if found := _image_in_place(gemm, recorder):
        image, pixel, run, outer_taps = found, channels, channels, taps
    else:
        # In a copy, the taps along the last axis are one run, so that a few channels waste little of a chunk.
        merged = window[-1].dilation == 1
        pixel = round_up(channels, lanes // math.gcd(lanes, window[-1].stride) if merged else lanes)
        run, outer_taps = (taps[-1] * pixel, [*taps[:-1], 1]) if merged else (pixel, taps)
        images, positions = loops.rows[: gemm.image_axes], loops.rows[gemm.image_axes :]
        factor = factor.arranged(IndexMap(*factor.own([*images, *loops.batch]), *positions, loops.inner))
        image = _copy_image(gemm, factor.map, pixel, recorder, target)
        window = [Slide(slide.size, slide.stride, slide.dilation) for slide in window]
    bounded = [axis for axis, slide in enumerate(window) if _may_leave(slide)]
    whole_run, runs = round_up(run, lanes), math.prod(outer_taps)

    def offset(batch: Indices, source: Indices) -> Expr:
        return image.offset(factor.at(gemm.left_point(batch, source, 0)))

    def row_place(batch: Expr, row: Expr) -> list[Expr]:
        own = unravel(row, gemm.rows)
        at = [slide.source(p, 0) for slide, p in zip(window, own[gemm.image_axes :], strict=True)]
        return [offset(unravel(batch, gemm.batch), [*own[: gemm.image_axes], *at]), *(at[axis] for axis in bounded)]

    def depth_place(k: Expr) -> list[Expr]:
        tap, within = (k // whole_run, k % whole_run) if runs > 1 else (as_index(0), k)
        at = [index * slide.dilation for index, slide in zip(unravel(tap, outer_taps), window, strict=True)]
        moved = offset([0] * len(gemm.batch), [*[0] * gemm.image_axes, *at]) - image.first
        return [moved + within, *(at[axis] for axis in bounded)]

    def arrange(weights: Array) -> Array:
        filters = gemm.right.arrange(weights, IndexMap([*gemm.matrix_loops, loops.column], *loops.taps, loops.inner))
        count = filters.shape[0]
        pixels = padded(filters, [count, *taps, pixel])
        whole = padded(ops.reshape(pixels, shape=(count, runs, run)), [count, runs, whole_run])
        return ops.reshape(whole, shape=(product(gemm.matrices), gemm.columns, runs * whole_run))

    depth, limits = runs * whole_run, [gemm.edges[axis] for axis in bounded]
    reads = math.prod(max(1, slide.size / slide.stride) for slide in window)
    gather = Gather(image.buffer, row_place, depth_place, _counter(depth, run, lanes), limits, reads)
    return ChunkedGemm(gemm, depth, gather, arrange)


def _may_leave(slide: Slide) -> bool:
    return not all(isinstance(side, int) and side <= 0 for side in (slide.before, slide.after))


def _image_in_place(gemm: Gemm, recorder: Recorder) -> Strided | None:
    """If each group's channels are a run that starts a chunk."""
    x, axis = gemm.left.operand, gemm.left.map.axis_of(gemm.loops.inner)
    *groups, last = gemm.left.map.axes[axis]
    is_aligned = all(is_one(group.extent) for group in groups) or is_multiple(gemm.inner, CHUNK // x.dtype.bytes)
    return in_place(recorder, x, axis) if last is gemm.loops.inner and is_aligned else None


def _copy_image(gemm: Gemm, layout: IndexMap, pixel: int, recorder: Recorder, target: GpuTarget) -> Strided:
    """The left factor with its padding, in a layout that ends with the positions and pixels of that many channels."""
    lanes, width = CHUNK // gemm.left.operand.dtype.bytes, gemm.edges[-1]
    widths = [(slide.before, slide.after) for slide in gemm.window]
    line = round_up(width + sum(widths[-1]), lanes // math.gcd(lanes, pixel))
    widths[-1] = (widths[-1][0], as_dim(line - width - widths[-1][0]))
    unpadded = [(0, 0)] * (len(layout.axes) - len(widths) - 1)

    def arrange(image: Array) -> Array:
        return ops.pad(gemm.left.arrange(image, layout), widths=(*unpadded, *widths, (0, pixel - gemm.inner)))

    buffer = rearranged(recorder, target, gemm.left.operand, arrange)
    return Strided(buffer, 0, buffer.strides)
