"""What scans, sorts and scatters share on all devices: rows along an axis, keys to sort by, and lists of updates."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright import ops
from tilewright.dtype import INT32, INT64, DType
from tilewright.graph.layout import Order
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Dim, Expr, as_dim, as_index, binary, cast, const, minimum, select
from tilewright.ir.intrinsics import absolute, reinterpret
from tilewright.ir.shapes import Shape, product, unravel
from tilewright.ir.summation import REDUCTION, carry
from tilewright.kernels.fused import Fused, Piece
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.ops.indexing import position
from tilewright.ops.ordering import top_positions
from tilewright.ops.rules import accumulator, normal_axis, widen
from tilewright.te.reduction import Reducer, operator_reducer

SCANS = {ops.cumsum: "add", ops.cumprod: "mul", ops.cummax: "max"}
SORTS = (ops.argsort, top_positions)
SCATTERS = (ops.scatter_along_axis, ops.scatter_nd)
_MOST_BITS = 36
"""No axis is longer."""


class Along:
    """A shape's rows along one axis. The other axes lie `outer` or `inner` to it in memory."""

    def __init__(self, shape: Shape, axis: int, order: Order) -> None:
        self.shape, self.axis = shape, normal_axis(axis, len(shape))
        split = order.index(self.axis)
        self._others = order[:split], order[split + 1 :]
        self.outer, self.inner = (product(shape[n] for n in axes) for axes in self._others)
        self.length, self.count = shape[self.axis], product([self.outer, self.inner])

    def at(self, outer: Dim, along: Dim, inner: Dim) -> list[Expr]:
        known = {self.axis: as_index(along)}
        for axes, number in zip(self._others, (outer, inner), strict=True):
            known.update(zip(axes, unravel(number, [self.shape[n] for n in axes]), strict=True))
        return [known[n] for n in range(len(self.shape))]

    def in_row(self, row: Expr, along: Dim) -> list[Expr]:
        outer, inner = unravel(row, [self.outer, self.inner])
        return self.at(outer, along, inner)


class Scan(Along):
    """A cumulative sum, product or maximum, whose steps are counted in the direction that it runs in.

    Its state is two elements, `total` and `running`. A long sum is carried from the second into the first.
    """

    def __init__(self, fused: Fused) -> None:
        super().__init__(fused.shape, fused.attrs["axis"], fused.order)
        self.reducer: Reducer = operator_reducer(SCANS[fused.op], accumulator(fused.dtype))
        self.identity, self._fused = self.reducer.identity[0], fused
        self._is_blocked = fused.op is ops.cumsum and REDUCTION.are_needed(self.identity.dtype, self.length)

    def at(self, outer: Dim, along: Dim, inner: Dim) -> list[Expr]:
        return super().at(outer, self.length - 1 - along if self._fused.attrs.get("reverse") else along, inner)

    def term(self, b: Builder, at: Sequence[Expr]) -> Expr:
        return b.let(widen(self._fused.operands[0][at]), "term")

    def combine(self, a: Expr, b: Expr) -> Expr:
        return self.reducer.combine([a], [b])[0]

    def value(self, total: Expr, running: Expr) -> Expr:
        return total + running if self._is_blocked else running

    def carry(self, b: Builder, total: Expr, running: Expr, when: Expr) -> None:
        """It must be exact, or the value could step back, though no term is negative."""
        if self._is_blocked:
            with b.if_(when):
                old, part = b.let(total), b.let(running)
                is_larger = absolute(part) > absolute(old)
                b.store(total, select(is_larger, part, old))
                b.store(running, select(is_larger, old, part))
                carry(b, total, running)

    def advance(self, b: Builder, total: Expr, running: Expr, at: Sequence[Expr]) -> None:
        """Takes one more element into `running`, and stores the result there."""
        before = b.let(running)
        after = b.let(self.combine(before, self.term(b, at)))
        b.store(running, after)
        self._fused.store(b, at, self.value(total, before if self._fused.attrs.get("exclusive") else after))


class Sort(Along):
    """The positions of each row's `kept` least keys. Keys are signed integers, whatever the elements are."""

    def __init__(self, fused: Fused) -> None:
        self._x: Operand = fused.operands[0]
        super().__init__(self._x.shape, fused.attrs.get("axis", -1), fused.order)
        self.kept, self.dtype = fused.shape[self.axis], INT64 if self._x.dtype.bits == 64 else INT32
        self._descending = fused.attrs.get("descending") or fused.attrs.get("largest")

    def key(self, row: Expr, along: Expr) -> Expr:
        key = ordered_bits(self._x[self.in_row(row, along)], self.dtype)
        return ~key if self._descending else key


def ordered_bits(value: Expr, dtype: DType) -> Expr:
    """The two zeros are equal, and so are all NaNs, which come last."""
    if value.dtype.is_float:
        value = widen(value)
        bits = reinterpret(value, dtype)
        magnitude, infinity = bits & dtype.highest, reinterpret(const(math.inf, value.dtype), dtype)
        return select(magnitude > infinity, const(dtype.highest, dtype), select(bits < 0, -magnitude, magnitude))
    if value.dtype.kind == "uint" and value.dtype.bits == dtype.bits:
        return reinterpret(value, dtype) ^ dtype.lowest
    return cast(value, dtype)


def bit_length(size: Dim) -> Dim:
    return as_dim(sum(as_index(as_index(size) >= 1 << n) for n in range(_MOST_BITS)))


def search(fused: Fused) -> Piece:
    """`searchsorted` by bisection. Every value takes as many steps, so that lanes and threads keep together."""
    ordered, values = fused.operands
    size, dtype = ordered.shape[-1], INT64 if values.dtype.bits == 64 else INT32

    def find(b: Builder, at: Sequence[Expr], value: Expr) -> None:
        # With a 64-bit count and a known size, lavapipe compiles this loop wrongly.
        key, count = b.let(ordered_bits(value, dtype)), b.variable("count", cast(0, position_type(size)))
        with b.loop(bit_length(size), "step") as step:
            more = b.let(count + (as_index(1) << bit_length(size) - 1 - step))
            entry = ordered_bits(ordered[(*at[: len(ordered.shape) - 1], minimum(more, size) - 1)], dtype)
            passes = entry <= key if fused.attrs.get("right") else entry < key
            b.store(count, select((more <= size) & passes, cast(more, count.dtype), count))
        fused.store(b, at, as_index(count))

    return Piece(fused.shape, fused.order, values.__getitem__, find)


def position_type(length: Dim) -> DType:
    return INT32 if isinstance(length, int) and length <= INT32.highest else INT64


class Scatter:
    """Updates of the shape (`outer`, `count`, `inner`), applied in the order of `count` to a copy of the operand.

    Updates that differ in `outer` or `inner` never meet. With `in_slices`, `inner` doesn't change their destination.
    """

    outer: Dim

    def __init__(self, fused: Fused, recorder: Recorder, launch: Callable[[Piece], None]) -> None:
        self._fused, self._launch = fused, launch
        x, self._indices, self._updates = fused.operands
        self._combine = fused.attrs.get("combine", "replace")
        self.in_slices = fused.op is ops.scatter_nd
        shape = self._indices.shape
        if self.in_slices:
            axes = typical(shape[-1])
            self.extents = x.shape[:axes]
            self.outer, self.count, self.inner = 1, product(shape[:-1]), product(x.shape[axes:])
        else:
            self._along = along = Along(shape, fused.attrs.get("axis", 0), fused.order)
            self.extents = (x.shape[along.axis],)
            self.outer, self.count, self.inner = along.outer, along.length, along.inner
        dtype = x.dtype if self._combine == "replace" else accumulator(x.dtype)
        self._bare = fused.results[0].memory if dtype is x.dtype else None
        self._result = self._bare or Operand.of(recorder.temporary("scattered", dtype, x.shape, fused.order))

    def begin(self) -> None:
        def keep(b: Builder, at: Sequence[Expr], value: Expr) -> None:
            b.store(self._result[at], cast(value, self._result.dtype))

        self._launch(Piece(self._fused.shape, self._fused.order, self._fused.operands[0].__getitem__, keep))

    def destination(self, outer: Dim, number: Dim, inner: Dim) -> list[Expr]:
        """Where an update goes, within `extents`. One out of range goes to zero, and is reported."""
        if not self.in_slices:
            return [position(self._indices[self._along.at(outer, number, inner)], self.extents[0])]
        at = unravel(number, self._indices.shape[:-1])
        return [position(self._indices[(*at, axis)], size) for axis, size in enumerate(self.extents)]

    def apply(self, b: Builder, outer: Dim, number: Dim, inner: Dim, destination: Sequence[Expr]) -> None:
        if self.in_slices:
            within = unravel(inner, self._fused.shape[len(self.extents) :])
            source, at = [*unravel(number, self._indices.shape[:-1]), *within], [*destination, *within]
        else:
            source, axis = self._along.at(outer, number, inner), self._along.axis
            at = [*source[:axis], *destination, *source[axis + 1 :]]
        old, new = self._result[at], b.let(cast(self._updates[source], self._result.dtype))
        b.store(old, new if self._combine == "replace" else binary(self._combine, old, new))

    def end(self) -> None:
        if self._bare is None:
            self._launch(Piece(self._fused.shape, self._fused.order, self._result.__getitem__, self._fused.store))
