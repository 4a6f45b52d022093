"""A transposed convolution as ordinary ones, so that it gets their kernels and no zero is multiplied.

Along an axis of stride s, every s-th output is reached by the same taps. These phases of the output are convolutions
of stride one, and phases that read the same inputs are more channels of one convolution.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright import ops
from tilewright.dtype import BOOL
from tilewright.graph import Node, constant
from tilewright.graph.constants import constant_array
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Dim, Expr, all_of, as_dim, const, if_then_else
from tilewright.ir.shapes import ceil_div, is_static, same_size, unravel
from tilewright.kernels.fused import Fused, Piece, restated, store_into
from tilewright.kernels.operand import Array, Operand, rearrange
from tilewright.kernels.recorder import Recorder
from tilewright.kernels.stages import pieces
from tilewright.ops.windows import Slide, inside
from tilewright.te import Tensor, compute

_FEW_CHANNELS = 16
"""Fewer don't fill a tile, so phases are joined even if some then reach past the edge of the output."""
_MOST_DEPTHWISE_PHASES = 8


@dataclass(frozen=True)
class _Phases:
    """Along one axis, `count` phases of `positions` outputs each. Output q of phase p is at start + q * stride + p."""

    count: int
    positions: Dim
    start: int
    taps: tuple[int, ...]
    """Those of the first phase, as the window meets them. Each further phase has the next ones."""
    window: Slide
    overhangs: bool


def may_need_repairs(anchor: Node) -> bool:
    """Whether it is a transposed convolution whose weights aren't known to be finite."""
    if anchor.op is not ops.conv_transpose or not anchor.output.dtype.is_float:
        return False
    w = anchor.operands[1]
    return not w.is_constant or w.is_late or not np.isfinite(constant_array(w)).all()


def applies(fused: Fused) -> bool:
    if fused.op is not ops.conv_transpose or fused.has_empty_tensor:
        return False
    return is_static([*fused.operands[1].shape, *(slide.before for slide in fused.attrs["window"])])


def parts(fused: Fused) -> Iterator[Fused]:
    """The one with the most work is last."""
    (x, w), window, groups = fused.operands, fused.attrs["window"], fused.attrs.get("groups", 1)
    depthwise = w.shape[:2] == (groups, 1) and groups > 1
    apart = depthwise and math.prod(slide.stride for slide in window) <= _MOST_DEPTHWISE_PHASES
    axes = zip(window, x.shape[2:], fused.shape[2:], strict=True)
    every = itertools.product(*(_phases(*axis, apart, typical(w.shape[1]) < _FEW_CHANNELS) for axis in axes))
    by_work = sorted(every, key=lambda phases: -math.prod(each.count * len(each.taps) for each in phases))
    for phases in reversed(by_work):
        store = functools.partial(_store, fused, phases)
        if all(each.taps for each in phases):
            weights = rearrange(w, functools.partial(_weights, phases=phases, groups=groups))
            attrs = {**fused.attrs, "window": tuple(each.window for each in phases), "groups": groups}
            yield restated(ops.conv, [x, weights], attrs, store)
        else:
            channels = fused.shape[1] * math.prod(each.count for each in phases)
            shape, zero = (fused.shape[0], channels, *(each.positions for each in phases)), constant(0, fused.dtype)
            operand = Operand(zero.dtype, (), lambda _: const(0, fused.dtype), zero)
            yield restated(ops.broadcast_to, [operand], {"shape": shape}, store)


def repairs(fused: Fused, recorder: Recorder) -> Iterator[Piece]:
    """Computes the result again by its definition, if a weight is not finite.

    The phases multiply weights by a padding that a transposed convolution doesn't have, which would give NaN.
    """
    if not may_need_repairs(fused.anchor) or fused.has_empty_tensor:
        return
    is_finite = recorder.temporary("is_finite", BOOL, ())
    all_finite = fused.operands[1].through(lambda w: ops.reduce_min(ops.isfinite(w)))
    yield Piece((), (), all_finite.__getitem__, functools.partial(store_into, is_finite))
    (plain,) = pieces(fused, recorder)

    def store(b: Builder, at: Sequence[Expr], value: Expr) -> None:
        with b.if_(~is_finite[()]):
            plain.store(b, at, value)

    yield replace(plain, element=lambda at: if_then_else(is_finite[()], 0, plain.element(at)), store=store)


def _phases(slide: Slide, extent: Dim, size: Dim, apart: bool, overhanging: bool) -> Iterator[_Phases]:
    """Phase r holds the outputs at q * stride + r, before the padding is cut, and reads the input at q - lag."""
    stride, before = slide.stride, typical(slide.before)

    def taps(phase: int) -> list[int]:
        return [tap for tap in reversed(range(slide.size)) if tap * slide.dilation % stride == phase]

    def lags(phase: int) -> list[int]:
        return [tap * slide.dilation // stride for tap in taps(phase)]

    def bounds(phase: int) -> tuple[int, Dim]:
        return ceil_div(before - phase, stride), ceil_div(size + before - phase, stride)

    def kind(phase: int) -> object:
        if apart:
            return phase
        return lags(phase) if overhanging else (lags(phase), bounds(phase))

    for _, alike in itertools.groupby(range(stride), kind):
        first, *others = alike
        last, reach = first + len(others), lags(first) or [0]
        begin, end = bounds(last)[0], bounds(first)[1]
        if not same_size(begin, end):
            dilation = slide.dilation // math.gcd(slide.dilation, stride)
            window = Slide(len(reach), 1, dilation, reach[0] - begin, as_dim(end - reach[-1] - extent))
            start, overhangs = begin * stride + first - before, bounds(first) != bounds(last)
            yield _Phases(1 + len(others), as_dim(end - begin), start, tuple(taps(first)), window, overhangs)


def _store(fused: Fused, phases: Sequence[_Phases], b: Builder, at: Sequence[Expr], value: Expr) -> None:
    (image, column, *positions), channels = at, fused.operands[1].shape[1]
    group, *offsets, channel = unravel(column, [fused.attrs.get("groups", 1), *(x.count for x in phases), channels])
    along = zip(phases, fused.attrs["window"], positions, offsets, strict=True)
    place = [each.start + position * slide.stride + offset for each, slide, position, offset in along]
    tests = (inside([place[n]], [fused.shape[2 + n]]) for n, each in enumerate(phases) if each.overhangs)
    with b.if_(all_of(*tests)):
        fused.store(b, [image, group * channels + channel, *place], value)


def _weights(w: Array, *, phases: Sequence[_Phases], groups: int) -> Array:
    """Those of the convolution, whose output channels are (group, *phases, channel)."""
    picked: Array = _picked_taps(
        w, groups=groups, taps=[each.taps for each in phases], counts=[x.count for x in phases]
    )
    return ops.reshape(picked, shape=(-1, *picked.shape[2 + len(phases) :]))


@ops.operator(ops.Kind.MOVEMENT)
def _picked_taps(w: Tensor, *, groups: int, taps: Sequence[Sequence[int]], counts: Sequence[int]) -> Tensor:
    rank, inputs = len(taps), w.shape[0] // groups

    def element(group: Expr, *i: Expr) -> Expr:
        output, source = i[rank : rank + 2]
        along = zip(taps, i[:rank], i[rank + 2 :], strict=True)
        at = [each[0] + phase + n * (each[1] - each[0] if each[1:] else 0) for each, phase, n in along]
        return w[(group * inputs + source, output, *at)]

    return compute((groups, *counts, w.shape[1], inputs, *map(len, taps)), element, "picked_taps")
