"""An operator's contraction with a group's operands and epilogue: what the GEMM kernels of every device are given.

A convolution is an implicit GEMM, whose rows are the positions of its result.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright import ops
from tilewright.ir import Builder, Dim, Expr, all_of, const, if_then_else
from tilewright.ir.shapes import Shape, is_one, product, same_shape
from tilewright.kernels.fused import Fused
from tilewright.kernels.operand import Array, Indices, Operand, inline
from tilewright.ops.products import Contraction, Index, IndexMap, Point
from tilewright.ops.rules import at_most_one
from tilewright.ops.windows import inside
from tilewright.te import Tensor


def is_contraction(fused: Fused) -> bool:
    return fused.op.properties.contraction is not None


@dataclass(frozen=True)
class Factor:
    """An operand, with the loops that its axes are made of. Along some of those it `may_broadcast`."""

    operand: Operand
    map: IndexMap
    may_broadcast: frozenset[Index]

    def extent(self, index: Index) -> Dim:
        """Its own, which differs from the loop's if it broadcasts or lies under a window."""
        axis = self.map.axis_of(index)
        return self.operand.shape[axis] if self.map.axes[axis] == (index,) else index.extent

    def broadcasts(self, index: Index) -> bool:
        return index in self.may_broadcast and at_most_one(self.extent(index))

    def own(self, indices: Sequence[Index]) -> list[Index]:
        return [index for index in indices if index in self.map.indices]

    def at(self, point: Point) -> list[Expr]:
        return self.map({index: 0 if self.broadcasts(index) else point[index] for index in self.map.indices})

    @functools.cached_property
    def strides(self) -> tuple[Dim, ...] | None:
        return self.operand.strides()

    def step(self, index: Index) -> Dim | None:
        """How far apart in memory its elements are along a loop, if each is one load at fixed steps."""
        if self.strides is None:
            return None
        axis = self.map.axis_of(index)
        within = self.map.axes[axis][self.map.axes[axis].index(index) + 1 :]
        return product([self.strides[axis], *(each.extent for each in within)])

    def runs_along(self, index: Index) -> bool:
        """Whether its elements along a loop are neighbours in memory."""
        step = self.step(index)
        return step is not None and is_one(step)

    def arrange(self, x: Array, layout: IndexMap) -> Array:
        """`x`, which has this factor's shape, with the axes of `layout`."""
        source = self.map
        if len(source.axes) == len(layout.axes) and all(source.axes.count(axis) == 1 for axis in layout.axes):
            return _transposed(x, [source.axes.index(axis) for axis in layout.axes])
        apart = reshaped(x, [self.extent(index) for index in source.indices])
        ordered = _transposed(apart, [source.indices.index(index) for index in layout.indices])
        return reshaped(ordered, [product(map(self.extent, axis)) for axis in layout.axes])

    def arranged(self, layout: IndexMap) -> Factor:
        """The same elements with the axes of `layout`, computed where they are read."""
        return replace(self, operand=self.operand.through(lambda x: self.arrange(x, layout)), map=layout)


def reshaped(x: Array, shape: Sequence[Dim]) -> Array:
    return x if same_shape(x.shape, shape) else ops.reshape(x, shape=tuple(shape))


def _transposed(x: Array, axes: list[int]) -> Array:
    return x if axes == sorted(axes) else ops.transpose(x, axes=tuple(axes))


class Gemm:
    """The attributes are the extents of the `loops`, and the methods take a number for each loop."""

    def __init__(self, fused: Fused) -> None:
        assert fused.op.properties.contraction is not None
        self.loops = loops = fused.op.properties.contraction(fused.anchor)
        self.name, self.dtype, self.window, self._fused = fused.op.name, fused.dtype, loops.window, fused
        self.batch, self.rows = _extents(loops.batch), _extents(loops.rows)
        self.columns, self.inner = loops.column.extent, loops.inner.extent
        self.taps = tuple(slide.size for slide in loops.window)
        self.image_axes = len(loops.rows) - len(loops.window)
        """How many of the rows, from the first, the window doesn't slide along."""
        may_broadcast = frozenset([*loops.batch, *loops.rows[: self.image_axes]])
        left, right = _factors(fused, loops)
        self.left, self.right = Factor(left, loops.left, may_broadcast), Factor(right, loops.right, may_broadcast)
        self.edges = tuple(map(self.left.extent, loops.rows[self.image_axes :]))
        """The left factor's extents under the window."""
        self.matrix_loops = self.right.own(loops.batch)
        self.matrices = tuple(map(self.right.extent, self.matrix_loops))
        """The right factor's own batch."""

    def left_point(self, batch: Indices, source: Indices, inner: Dim) -> Point:
        """`source` is a row of the left factor itself."""
        loops = self.loops
        return dict(zip([*loops.batch, *loops.rows, loops.inner], [*batch, *source, inner], strict=True))

    def left_element(self, batch: Indices, source: Indices, inner: Dim) -> Expr:
        return self.left.operand[self.left.at(self.left_point(batch, source, inner))]

    def source(self, row: Sequence[Expr], taps: Indices) -> list[Expr]:
        """The row of the left factor that a row of the result takes at these taps. It may be past the `edges`."""
        along = zip(self.window, row[self.image_axes :], taps, strict=True)
        if self.loops.is_transposed:
            positions = [(at - slide.source(0, tap)) // slide.stride for slide, at, tap in along]
        else:
            positions = [slide.source(at, tap) for slide, at, tap in along]
        return [*row[: self.image_axes], *positions]

    def left_or_zero(self, batch: Indices, row: Sequence[Expr], inner: Dim, taps: Indices) -> Expr:
        """What a row of the result takes: zero past the edges, and where transposed taps fall between positions."""
        source, along = self.source(row, taps), zip(self.window, row[self.image_axes :], taps, strict=True)
        hits = const(True)
        if self.loops.is_transposed:
            hits = all_of(*(((at - slide.source(0, tap)) % slide.stride).equal(0) for slide, at, tap in along))
        exists = hits & inside(source[self.image_axes :], self.edges)
        return if_then_else(exists, self.left_element(batch, source, inner), const(0, self.left.operand.dtype))

    def matrix(self, batch: Indices) -> list[Dim]:
        """Which of the right factor's `matrices` a product of the batch takes."""
        point = dict(zip(self.loops.batch, batch, strict=True))
        return [0 if self.right.broadcasts(index) else point[index] for index in self.matrix_loops]

    def right_element(self, matrix: Indices, inner: Dim, taps: Indices, column: Dim) -> Expr:
        indices = [*self.matrix_loops, self.loops.inner, *self.loops.taps, self.loops.column]
        return self.right.operand[self.right.map(dict(zip(indices, [*matrix, inner, *taps, column], strict=True)))]

    def depth_loops(self, *, planar: bool) -> list[Index]:
        """Those of the sum, in the order of an image that lies in planes, or else has its channels last."""
        return [self.loops.inner, *self.loops.taps] if planar else [*self.loops.taps, self.loops.inner]

    def store(self, b: Builder, batch: Indices, row: Indices, column: Dim, total: Expr) -> None:
        """Takes a sum through the epilogue."""
        indices = [*self.loops.batch, *self.loops.rows, self.loops.column]
        self._fused.store(b, self.loops.result(dict(zip(indices, [*batch, *row, column], strict=True))), total)


def _extents(indices: Sequence[Index]) -> Shape:
    return tuple(index.extent for index in indices)


def _factors(fused: Fused, loops: Contraction) -> Sequence[Operand]:
    if loops.decode is None:
        return fused.operands[:2]
    tensors = fused.anchor.definition.inputs
    given = dict(zip(tensors, fused.inputs, strict=True))

    def operand(factor: Tensor) -> Operand:
        return given.get(factor) or Operand(factor.dtype, factor.shape, functools.partial(inline, factor, given))

    return list(map(operand, loops.decode(*tensors)))
