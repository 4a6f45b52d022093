"""A convolution's weights in the forms that Winograd's method reads: made once of constants, or else at each run."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from tilewright import ops, te
from tilewright.dtype import FLOAT32
from tilewright.graph import Value, constant
from tilewright.ir import Buffer, Builder, Dim, Expr, as_dim, as_index, cast, const, minimum
from tilewright.ir.intrinsics import multiply_add
from tilewright.ir.shapes import ceil_div, product, ravel
from tilewright.kernels.cpu import nest
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, parallel_loops
from tilewright.kernels.cpu.packing import LiveColumns, pack_columns
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.cpu.winograd import evenness
from tilewright.kernels.cpu.winograd.choice import Choice, transforms_first
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import replaced
from tilewright.te import Tensor


@ops.operator(ops.Kind.HEAVY)
def transform_filters(w: Tensor, matrix: Tensor, *, tile: Tile, group_panels: int, terms: int = 1) -> Tensor:
    """Each filter times `matrix` along each of its axes, as (groups, *point, panels, steps, vectors, lanes, terms).

    A step is `terms` channels.
    """
    size, taps = matrix.shape
    spans = Spans(w.shape[0], tile.lanes)
    groups = ceil_div(spans.count, tile.vectors * group_panels)
    rest = (group_panels, as_dim(w.shape[1] // terms), tile.vectors, tile.lanes, terms)

    def packed(*i: Expr) -> Expr:
        g, *tap, p, step, v, lane, term = i
        return cast(
            w[(spans.start((g * group_panels + p) * tile.vectors + v) + lane, step * terms + term, *tap)], matrix.dtype
        )

    def along(filters: Tensor, axis: int) -> Tensor:
        r, shape = te.reduce_axis(taps), replaced(filters.shape, axis, size)
        return te.compute(shape, lambda *i: te.sum(matrix[i[axis], r] * filters[replaced(i, axis, r)], r))

    return functools.reduce(along, range(1, w.ndim - 1), te.compute((groups, *w.shape[2:], *rest), packed))


class Filters:
    plain: Buffer
    """As (vectors of output channels, *taps, channels, 1, lanes, 1)."""
    gains: Operand
    is_selective: Operand
    transformed: Buffer | None
    """Flat, in the order of `transform_filters`. Without it, each task transforms what it needs."""

    def __init__(self, w: Operand, recorder: Recorder, machine: Machine, choice: Choice, row_tiles: int) -> None:
        self._recorder, self._machine, self._choice = recorder, machine, choice
        tile = choice.tile
        self._channels, self._taps, self._vectors = w.shape[1], w.shape[2:], Spans(w.shape[0], tile.lanes).count
        self.lines = choice.filtering.size ** (len(self._taps) - 1)
        """Of points."""
        self._line_shape = (choice.filtering.size, choice.group_panels, self._channels, tile.vectors, tile.lanes)
        if w.is_constant:
            self.transformed = recorder.prepared(w, self._transform_constants)
            self.plain = recorder.prepared(w, self._pack_constants, "filters")
            gains = recorder.prepared(w, lambda x: evenness.gains(evenness.kernel_sizes(x)), "gains")
            is_selective = recorder.prepared(
                w, lambda x: evenness.is_selective(evenness.kernel_sizes(x)), "is_selective"
            )
            self.gains, self.is_selective = Operand.of(gains), Operand.of(is_selective)
        else:
            self._launch_packing(w)
            kernels = nest.stored(recorder, machine, self._unpacked().through(evenness.kernel_sizes), (1, 0))
            self.gains = nest.stored(recorder, machine, kernels.through(evenness.gains), (0,))
            self.is_selective = nest.stored(recorder, machine, kernels.through(evenness.is_selective), ())
            self.transformed = self._launch_transform() if transforms_first(choice, row_tiles) else None

    def line(self, b: Builder, group: Expr, line: Expr) -> tuple[Buffer, Expr]:
        """Where a group's transformed filters start, for one line of points."""
        if self.transformed is not None:
            return self.transformed, (group * self.lines + line) * product(self._line_shape)
        own = b.allocate("transformed", FLOAT32, [product(self._line_shape)])
        self._transform(b, group, line, own, 0)
        return own, as_index(0)

    def _transform_constants(self, w: Value) -> Value:
        choice = self._choice
        matrix = constant(choice.filtering.filter_matrix, FLOAT32)
        return ops.reshape(
            transform_filters(w, matrix, tile=choice.tile, group_panels=choice.group_panels), shape=(-1,)
        )

    def _pack_constants(self, w: Value) -> Value:
        turned = ops.transpose(w, axes=(*range(2, w.ndim), 1, 0))
        return pack_columns(turned, w.ndim - 1, 1, self._choice.tile.lanes)

    def _launch_packing(self, w: Operand) -> None:
        b, recorder, lanes = Builder(), self._recorder, self._choice.tile.lanes
        self.plain = recorder.temporary("filters", FLOAT32, [self._vectors, *self._taps, self._channels, 1, lanes, 1])
        columns, taps = LiveColumns(w, lanes), self._choice.filtering.taps ** len(self._taps)
        cycles = product([taps, self._channels, columns.cycles])
        with parallel_loops(b, [self._vectors], self._machine, cycles) as (span,):
            columns.copy(b, span, 1, lambda point, _, lane: self.plain[(span, *point[1:], point[0], 0, lane, 0)])
        recorder.launch(b, "map", TILED)

    def _unpacked(self) -> Operand:
        """`plain` as (filters, channels, *taps), where the filters lie side by side. The last few may repeat."""
        lanes = self._choice.tile.lanes

        def read(at: Sequence[Expr]) -> Expr:
            return self.plain[(at[0] // lanes, *at[2:], at[1], 0, at[0] % lanes, 0)]

        return Operand(FLOAT32, (self._vectors * lanes, self._channels, *self._taps), read)

    def _launch_transform(self) -> Buffer:
        b, words = Builder(), product(self._line_shape)
        groups = ceil_div(self._vectors, self._choice.group_panels * self._choice.tile.vectors)
        transformed = self._recorder.temporary("transformed", FLOAT32, [groups * self.lines * words])
        with parallel_loops(b, [groups, self.lines], self._machine, words // 4) as (group, line):
            self._transform(b, group, line, transformed, (group * self.lines + line) * words)
        self._recorder.launch(b, "map", TILED)
        return transformed

    def _transform(self, b: Builder, group: Expr, line: Expr, destination: Buffer, start: Dim) -> None:
        """One line of points at a time, since all of a group's would not stay in the core's cache."""
        tile, panels, filtering = self._choice.tile, self._choice.group_panels, self._choice.filtering
        matrix = b.allocate("matrix", FLOAT32, filtering.filter_matrix.shape)
        for at in itertools.product(range(filtering.size), range(filtering.taps)):
            b.store(matrix[at], const(float(filtering.filter_matrix[at]), FLOAT32))
        factors = [b.let(matrix[line, tap]) for tap in range(filtering.taps)]
        with b.loops([panels, self._channels, tile.vectors], "k") as (panel, channel, vector):
            span = minimum((group * panels + panel) * tile.vectors + vector, self._vectors - 1)
            with b.vectorize(tile.lanes) as lane:

                def folded(column: int) -> Expr:
                    """A column of taps as one."""
                    if len(self._taps) == 1:
                        return self.plain[span, column, channel, 0, lane, 0]
                    first, *rest = (self.plain[span, tap, column, channel, 0, lane, 0] for tap in range(filtering.taps))
                    total = first * factors[0]
                    for weight, factor in zip(rest, factors[1:], strict=True):
                        total = multiply_add(weight, factor, total)
                    return total

                taps = [b.let(folded(column)) for column in range(filtering.taps)]
                for point, value in enumerate(filtering.transform(taps)):
                    b.store(destination[start + ravel([point, panel, channel, vector, lane], self._line_shape)], value)
