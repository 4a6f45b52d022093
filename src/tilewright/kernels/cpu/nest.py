"""The family that follows an operator's definition: maps, row reductions, pooling, and whatever has no family."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from tilewright.dtype import DType
from tilewright.graph.layout import Order
from tilewright.graph.nodes import typical
from tilewright.ir import Analyzer, Builder, Dim, Expr, Var, as_dim, as_index, ramp
from tilewright.ir.expr import Binary, Call
from tilewright.ir.intrinsics import across_lanes
from tilewright.ir.shapes import ceil_div, is_one, product, unravel
from tilewright.ir.stmt import Store
from tilewright.ir.summation import REDUCTION
from tilewright.ir.traverse import block_nodes, nodes, statements, substitute
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, parallel_loops
from tilewright.kernels.fused import Fused, Piece
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.kernels.reductions import FAR, memory_steps
from tilewright.kernels.stages import pieces
from tilewright.te.reduction import Reduce
from tilewright.te.serial import (
    accumulate,
    has_reductions,
    in_blocks,
    outer_reductions,
    point_count,
    points,
    reduce_serially,
    resolve,
)

_INDEPENDENT_SUMS = 4
"""Vectors that a reduction keeps at once, to hide the latency of its operator."""


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    for piece in pieces(fused, recorder):
        launch(recorder, machine, piece)


def stored(recorder: Recorder, machine: Machine, operand: Operand, order: Order) -> Operand:
    """The operand, computed into memory by a launch of its own."""
    piece, copy = recorder.copy(operand, order)
    launch(recorder, machine, piece)
    return copy


def launch(recorder: Recorder, machine: Machine, piece: Piece) -> None:
    b, axes = Builder(), [Var(f"i{n}") for n in range(len(piece.shape))]
    value = piece.element([0 if is_one(size) else axis for axis, size in zip(axes, piece.shape, strict=True)])
    if has_reductions(value):
        _reduce(b, machine, piece, axes, value)
    else:
        _map(b, machine, piece, value.dtype)
    recorder.launch(b, "reduce" if has_reductions(value) else "map", TILED)


def _map(b: Builder, machine: Machine, piece: Piece, dtype: DType) -> None:
    shape = piece.shape
    axes = [axis for axis in piece.order if not is_one(shape[axis])]
    merged = min(1, len(axes))
    while merged < len(axes) and is_contiguous(piece, axes[-merged - 1 :]):
        merged += 1
    outer, inner = axes[: len(axes) - merged], axes[len(axes) - merged :]
    spans = Spans.of(product(shape[axis] for axis in inner), machine.lanes(dtype))
    with parallel_loops(b, [*(shape[axis] for axis in outer), spans.count], machine, cycles=4) as (*at, span):
        with spans.vector(b, span) as (position, _):
            indices = dict(zip(outer + inner, at + unravel(position, [shape[axis] for axis in inner]), strict=True))
            at = [indices.get(axis, as_index(0)) for axis in range(len(shape))]
            piece.store(b, at, piece.element(at))


def is_contiguous(piece: Piece, axes: Sequence[int]) -> bool:
    """Whether one loop over all of `axes` would need no division."""
    shape, analyzer, position = piece.shape, Analyzer(), Var("position")
    indices: list[Expr] = []
    for size in shape:
        indices.append(var := Var("i"))
        analyzer.bind(var, size)
    analyzer.bind(position, product(shape[axis] for axis in axes))
    for axis, index in zip(axes, unravel(position, [shape[axis] for axis in axes]), strict=True):
        indices[axis] = index
    trial = Builder()
    piece.store(trial, indices, piece.element(indices))
    roots = [stmt.index for stmt in statements(trial.block()) if isinstance(stmt, Store)]
    roots += [node for node in block_nodes(trial.block()) if node.is_data]
    return not any(
        isinstance(node, Binary) and node.op.startswith("floor") and position in node.free_vars
        for node in nodes(*map(analyzer.simplify, roots))
    )


def _reduce(b: Builder, machine: Machine, piece: Piece, axes: Sequence[Var], value: Expr) -> None:
    """Each row's reductions are computed once, and then the elements that share them.

    The lanes run across rows if those are nearer in memory than the reduction's own elements, else along it.
    """
    shape, reductions = piece.shape, outer_reductions(value)
    looped = [axis for axis in piece.order if not is_one(shape[axis])]
    rows = [axis for axis in looped if any(axes[axis] in reduction.free_vars for reduction in reductions)]
    within = [axis for axis in looped if axis not in rows]
    lanes, first = machine.lanes(value.dtype), reductions[0]
    steps = memory_steps(first, {axes[axis]: shape[axis] for axis in rows})
    across = min(reversed(rows), key=lambda axis: steps[axes[axis]], default=None)
    along = min((steps[axis] for axis in first.axes), default=FAR)
    cycles = _cycles(value)

    def indices(known: Mapping[int, Expr]) -> list[Expr]:
        return [as_index(known.get(axis, 0)) for axis in range(len(shape))]

    def located(expr: Expr, known: Mapping[int, Expr]) -> Expr:
        return substitute(expr, {axes[axis]: index for axis, index in known.items()})

    varying = frozenset(axes[axis] for axis in within)
    if across is not None and (steps[axes[across]] < along or first.reducer.op is None):
        rows.remove(across)
        spans = _widest_spans(shape[across], lanes)
        extents = [*(shape[axis] for axis in rows), spans.count]
        with parallel_loops(b, extents, machine, cycles * max(1, spans.width // lanes)) as (*at, span):
            with spans.vector(b, span) as (position, _):
                row = dict(zip([*rows, across], [*at, position], strict=True))
                shared = resolve(b, located(value, row), reduce_serially, varying)
                with b.loops([shape[axis] for axis in within]) as rest:
                    known = dict(zip(within, rest, strict=True))
                    piece.store(b, indices(row | known), resolve(b, located(shared, known), reduce_serially))
        return
    with parallel_loops(b, [shape[axis] for axis in rows], machine, 30 + cycles // lanes) as at:
        row = dict(zip(rows, at, strict=True))
        shared = resolve(b, located(value, row), functools.partial(_reduce_along, machine), varying)
        spans = Spans.of(shape[within[-1]] if within else 1, lanes)
        with b.loops([*(shape[axis] for axis in within[:-1]), spans.count]) as (*rest, span):
            with spans.vector(b, span) as (position, _):
                inner = dict(zip(within, [*rest, position], strict=False))
                piece.store(b, indices(row | inner), resolve(b, located(shared, inner), reduce_serially))


def _cycles(value: Expr) -> int:
    """A rough count of the steps that one row takes."""
    total = 4
    for node in nodes(value):
        if isinstance(node, Reduce):
            steps = product(as_dim(extent) for _, extent in node.ranges)
            total += max(1, typical(steps)) * (8 if any(isinstance(x, Call) for x in nodes(*node.sources)) else 2)
    return total


def _widest_spans(extent: Dim, lanes: int) -> Spans:
    """Spans of several vectors, unless the overlap of the last would waste too much."""
    for count in range(_INDEPENDENT_SUMS, 1, -1):
        if isinstance(extent, int) and -extent % (count * lanes) <= extent // 8 and extent >= count * lanes:
            return Spans(extent, count * lanes)
    return Spans.of(extent, lanes)


def _reduce_along(machine: Machine, b: Builder, reduction: Reduce) -> Sequence[Expr]:
    """Keeps a partial result in each lane along the last axis, and combines the lanes at the end."""
    op, lanes = reduction.reducer.op, machine.lanes(reduction.dtype)
    if op is None or not reduction.axes or not reduction.ranges[-1][1].free_vars.isdisjoint(reduction.axes):
        return reduce_serially(b, reduction)
    axis, (begin, extent) = reduction.axes[-1], reduction.ranges[-1]
    length = typical(extent)
    width = lanes * (_INDEPENDENT_SUMS if length >= 2 * _INDEPENDENT_SUMS * lanes else 1)
    if isinstance(as_dim(extent), int) and length < lanes:
        return reduce_serially(b, reduction)
    partial, total = b.allocate("partial", reduction.dtype, [width]), b.allocate("total", reduction.dtype)
    b.store(total[()], reduction.reducer.identity[0])
    with b.vectorize(width) as lane:
        b.store(partial[lane], reduction.reducer.identity[0])
    lines = point_count(reduction, len(reduction.axes) - 1)
    with (
        in_blocks(b, reduction, partial, product([lines, ceil_div(extent, width)]), vectorized=True) as end_span,
        in_blocks(b, reduction, total, lines, REDUCTION.in_steps_of(lanes)) as end_rest,
        points(b, reduction, len(reduction.axes) - 1) as (at, line),
    ):

        def take(running: Expr, position: Expr) -> None:
            accumulate(b, reduction, [running], at | {axis: begin + position}, reduce_serially)

        with b.loop(extent // width) as span:
            with b.vectorize(width) as lane:
                take(partial[lane], span * width + lane)
            end_span(line * (extent // width) + span)
        if width > lanes:
            with b.loop(extent % width // lanes) as span, b.vectorize(lanes) as lane:
                take(partial[lane], extent // width * width + span * lanes + lane)
            end_span(line)  # a line may be too short for the loop above
        with b.loop(extent % lanes) as rest:
            take(total[()], extent // lanes * lanes + rest)
        end_rest(line)
    return [b.let(reduction.reducer.combine([total[()]], [across_lanes(op, partial[ramp(0, 1, width)])])[0])]
