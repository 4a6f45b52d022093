"""Spreads long reductions with few results over the whole device, by launches that find partial results first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright import te
from tilewright.graph.nodes import Symbol, typical
from tilewright.ir import Dim, Expr, Var, as_dim, if_then_else, substitute
from tilewright.ir.shapes import Shape, ceil_div, is_one, product, round_up, same_size, unravel
from tilewright.ir.traverse import rewriter
from tilewright.kernels.fused import Piece, store_into
from tilewright.kernels.recorder import Recorder
from tilewright.kernels.reductions import memory_steps
from tilewright.target import GpuTarget
from tilewright.te.reduction import Reduce, can_regroup, reduce

_SHORTEST = 1 << 15
_SHORTEST_PART = 1 << 12
_BLOCKS_PER_MULTIPROCESSOR = 8


def spread(
    recorder: Recorder,
    target: GpuTarget,
    piece: Piece,
    axes: Sequence[Var],
    value: Expr,
    launch: Callable[[Piece], None],
) -> Piece | None:
    """If `value`, the piece's element at `axes`, has such reductions, the piece that reads their results instead."""
    sizes = dict(zip(axes, piece.shape, strict=True))

    def stored(variables: Sequence[Var], shape: Shape, element: Expr) -> Expr:
        buffer = recorder.temporary("partial", element.dtype, shape)
        order = tuple(range(len(shape)))
        launch(Piece(shape, order, functools.partial(_at, element, variables), functools.partial(store_into, buffer)))
        return buffer[tuple(variables)]

    def rule(node: Expr) -> Expr:
        if not (isinstance(node, Reduce) and _is_plain(node, axes)):
            return node
        rows = [axes[axis] for axis in piece.order if axes[axis] in node.free_vars]
        shape, length = tuple(sizes[row] for row in rows), product(as_dim(extent) for _, extent in node.ranges)
        parts = target.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR // max(typical(product(shape)), 1)
        # A tensor of symbolic size that comes down to one number may be of any length.
        long = typical(length) >= _SHORTEST or (is_one(product(shape)) and not isinstance(length, int))
        if not (long and parts > 1 and can_regroup(node.reducer)):
            return node
        size = round_up(max(typical(length) // parts, 1), _SHORTEST_PART)
        part, count = Var("part"), ceil_div(length, size)
        partials = [stored([part, *rows], (count, *shape), x) for x in _partial(node, length, part, size)]
        k = te.reduce_axis(count)
        whole = reduce(node.reducer, [substitute(x, {part: k}) for x in partials], k)[node.value_index]
        is_used_once = node is value and same_size(product(shape), product(piece.shape))
        return whole if is_used_once else stored(rows, shape, whole)

    rest = rewriter(rule)(value)
    return None if rest is value else replace(piece, element=functools.partial(_at, rest, axes))


def _at(element: Expr, variables: Sequence[Var], indices: Sequence[Expr]) -> Expr:
    return substitute(element, dict(zip(variables, indices, strict=True)))


def _is_plain(reduction: Reduce, axes: Sequence[Var]) -> bool:
    """Whether it is the same within any reduction around it, and has one range for all results."""
    bounds = [bound for pair in reduction.ranges for bound in pair]
    fixed = all(not bound.is_data and all(isinstance(var, Symbol) for var in bound.free_vars) for bound in bounds)
    return fixed and all(isinstance(var, Symbol) for var in reduction.free_vars.difference(axes))


def _partial(reduction: Reduce, length: Dim, part: Var, size: int) -> list[Expr]:
    """The reduction's values for `size` of its terms, taken in the order of memory."""
    ranges, steps = dict(zip(reduction.axes, reduction.ranges, strict=True)), memory_steps(reduction, {})
    axes, k = sorted(ranges, key=lambda axis: -steps[axis]), te.reduce_axis(size)
    offsets = unravel(part * size + k, [as_dim(ranges[axis][1]) for axis in axes])
    at = [ranges[axis][0] + offset for axis, offset in zip(axes, offsets, strict=True)]
    condition, *sources = (_at(x, axes, at) for x in (reduction.condition, *reduction.sources))
    return reduce(reduction.reducer, sources, k, if_then_else(part * size + k < length, condition, False))
