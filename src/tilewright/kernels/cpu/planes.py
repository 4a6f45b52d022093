"""Turns images between planes, as a model's inputs and outputs have them, and the channels-last order of our kernels.

A convolution or an interpolation that did so itself would touch a line of the cache for each element.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright import ops
from tilewright.graph.layout import channels_last
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Expr, Var, minimum
from tilewright.ir.expr import load
from tilewright.ir.shapes import Shape, ceil_div, is_empty, product, unravel
from tilewright.ir.stmt import Store
from tilewright.ir.traverse import statements
from tilewright.kernels.cpu import nest
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, parallel_loops
from tilewright.kernels.cpu.packing import transposed
from tilewright.kernels.fused import Fused, Piece, restated, store_into
from tilewright.kernels.recorder import Recorder
from tilewright.kernels.reductions import load_steps
from tilewright.ops.resampling import interpolate

_SIDE = 16
"""Of a block, which takes whole lines of the cache both ways."""
_BLOCKS_IN_A_RUN = 8
_FEWEST_POSITIONS = 64


@contextlib.contextmanager
def turned(fused: Fused, recorder: Recorder, machine: Machine) -> Iterator[Fused]:
    """The group to build instead, between the launches that turn its input and its result, if any pay."""
    resizes = fused.op is interpolate and all(each.axis > 1 for each in fused.attrs["stretches"])
    if not (resizes or fused.op in (ops.conv, ops.conv_transpose)) or fused.lead:
        yield fused
        return
    (x, *others), order = fused.operands, channels_last(len(fused.shape))
    operand, result = x, None
    if _is_large(x.shape) and _lies_in_planes(x.shape, x[at := _axes(x.shape)], at):
        piece, operand = recorder.copy(x, order)
        operand = replace(operand, value=x.value)
        _turn(recorder, machine, piece, to_planes=False)
    if _is_large(fused.shape) and _lies_in_planes(fused.shape, _stored(fused, at := _axes(fused.shape)), at):
        result = recorder.temporary("result", fused.dtype, fused.shape, order)

    def keep(b: Builder, at: Sequence[Expr], value: Expr) -> None:
        store_into(result, b, at, value.astype(fused.dtype)) if result else fused.store(b, at, value)

    unchanged = operand is x and result is None
    yield fused if unchanged else restated(fused.op, [operand, *others], fused.attrs, keep)
    if result:
        _turn(recorder, machine, Piece(fused.shape, order, lambda at: result[tuple(at)], fused.store), to_planes=True)


def _axes(shape: Shape) -> list[Var]:
    return [Var(f"i{n}") for n in range(len(shape))]


def _is_large(shape: Shape) -> bool:
    wide = isinstance(shape[1], int) and shape[1] >= _SIDE
    return wide and not is_empty(shape) and typical(product(shape[2:])) >= _FEWEST_POSITIONS


def _stored(fused: Fused, at: Sequence[Var]) -> Expr:
    """The element that a result ends up in."""
    trial = Builder()
    fused.store(trial, at, Var("result", fused.dtype, is_data=True))
    *_, last = (stmt for stmt in statements(trial.block()) if isinstance(stmt, Store))
    return load(last.buffer, last.index)


def _lies_in_planes(shape: Shape, element: Expr, at: Sequence[Var]) -> bool:
    steps = load_steps([element], dict(zip(at, shape, strict=True)))
    return steps[at[-1]] == 1 and steps[at[1]] > 1


def _turn(recorder: Recorder, machine: Machine, piece: Piece, *, to_planes: bool) -> None:
    b, (images, channels, *spatial) = Builder(), piece.shape
    merged = len(spatial) if nest.is_contiguous(piece, range(2, len(piece.shape))) else 1
    outer, inner = spatial[:-merged], spatial[-merged:]
    dtype = piece.element(_axes(piece.shape)).dtype
    lanes = min(machine.lanes(dtype), _SIDE)
    across, along = Spans(channels, lanes), Spans.of(product(inner), lanes)
    read, written = (across, along) if to_planes else (along, across)
    count = _SIDE // lanes
    run = _BLOCKS_IN_A_RUN * count
    extents = [images, *outer, ceil_div(along.count, run), ceil_div(across.count, count)]
    with parallel_loops(b, extents, machine, _BLOCKS_IN_A_RUN * _SIDE**2) as (image, *line, part, group):
        with b.loop(minimum(along.count - part * run, run), "span") as span, b.loop(count, "vector") as vector:
            sources, destinations = (group * count + vector, part * run + span)[:: 1 if to_planes else -1]

            def at(source: Expr, destination: Expr) -> list[Expr]:
                channel, position = (source, destination) if to_planes else (destination, source)
                return [image, channel, *line, *unravel(position, inner)]

            block = b.allocate("block", dtype, [lanes, lanes])
            with _each(b, written, destinations) as (destination, row), read.vector(b, sources) as (source, lane):
                b.store(block[row, lane], piece.element(at(source, destination)))
            block = transposed(b, block, lanes)
            with _each(b, read, sources) as (source, row), written.vector(b, destinations) as (destination, lane):
                piece.store(b, at(source, destination), block[row, lane])
    recorder.launch(b, "map", TILED)


@contextlib.contextmanager
def _each(b: Builder, spans: Spans, span: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Like `Spans.vector`, but unrolled."""
    with b.unroll(spans.width, "row") as row:
        with b.if_(isinstance(spans.extent, int) or spans.start(span) + row < spans.extent):
            yield spans.start(span) + row, row
