"""Gives Winograd's method more 1-D and 3-D convolutions, by taking some of their taps as further channels."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright import ops
from tilewright.dtype import FLOAT32
from tilewright.ir import Builder, Dim, Expr, cast, if_then_else, select
from tilewright.ir.shapes import ceil_div, unravel
from tilewright.kernels.cpu.machine import Machine, Spans
from tilewright.kernels.fused import Fused, restated
from tilewright.kernels.operand import Array, rearrange
from tilewright.ops.rules import widen
from tilewright.ops.windows import Slide, inside
from tilewright.te import Tensor, compute

_TAPS = 3
_MOST_COPIES = 4
"""Of the input, which the restated convolution computes into memory."""


def folded(fused: Fused, machine: Machine) -> Fused:
    """The same convolution with a window that the method may take, or else `fused` itself."""
    w, (slide, *others) = fused.operands[1], fused.attrs["window"]
    if fused.attrs.get("groups", 1) != 1 or not w.is_constant or w.shape[1] % machine.lanes(FLOAT32):
        return fused
    if len(others) == 2 and slide.size <= _MOST_COPIES:
        return _without_depth(fused, slide, others)
    needs_it = _TAPS < slide.size <= _TAPS * _MOST_COPIES or (slide.size == _TAPS and slide.dilation > 1)
    return _in_threes(fused, slide) if not others and slide.stride == 1 and needs_it else fused


def _without_depth(fused: Fused, slide: Slide, others: Sequence[Slide]) -> Fused:
    """Each layer of the output is an image, whose channels are those of all the input's layers under it."""
    (x, w), layers = fused.operands, [fused.shape[0], fused.shape[2]]

    def weights(w: Array) -> Array:
        return ops.reshape(ops.transpose(w, axes=(0, 2, 1, 3, 4)), shape=(w.shape[0], -1, *w.shape[3:]))

    def store(b: Builder, at: Sequence[Expr], value: Expr) -> None:
        image, layer = unravel(at[0], layers)
        fused.store(b, [image, at[1], layer, *at[2:]], value)

    operands = [rearrange(x, functools.partial(_layers, slide=slide, count=layers[1])), rearrange(w, weights)]
    return restated(ops.conv, operands, {**fused.attrs, "window": tuple(others)}, store)


@ops.operator(ops.Kind.MOVEMENT)
def _layers(x: Tensor, *, slide: Slide, count: Dim) -> Tensor:
    def element(number: Expr, column: Expr, *at: Expr) -> Expr:
        (image, layer), (tap, channel) = unravel(number, [x.shape[0], count]), unravel(column, [slide.size, x.shape[1]])
        source = slide.source(layer, tap)
        return if_then_else(inside([source], x.shape[2:3]), x[(image, channel, source, *at)], 0)

    return compute((x.shape[0] * count, slide.size * x.shape[1], *x.shape[3:]), element, "layers")


def _in_threes(fused: Fused, slide: Slide) -> Fused:
    """Outputs that lie a dilation apart are a line of their own, and each three taps have their own channels.

    The last three are moved back to fit, since a tap of zero would bring in a NaN from outside the window.
    """
    (x, w), length = fused.operands, fused.shape[2]

    def weights(w: Array) -> Array:
        return ops.reshape(_threes(w), shape=(w.shape[0], -1, _TAPS))

    def store(b: Builder, at: Sequence[Expr], value: Expr) -> None:
        image, phase = unravel(at[0], [fused.shape[0], slide.dilation])
        with b.if_(at[2] * slide.dilation + phase < length):
            fused.store(b, [image, at[1], at[2] * slide.dilation + phase], value)

    lines = functools.partial(_lines, slide=slide, count=ceil_div(length, slide.dilation))
    attrs = {**fused.attrs, "window": (Slide(_TAPS),)}
    return restated(ops.conv, [rearrange(x, lines), rearrange(w, weights)], attrs, store)


@ops.operator(ops.Kind.MOVEMENT)
def _threes(w: Tensor) -> Tensor:
    """As (filters, threes, channels, taps). A tap that is in the last two threes gives half its weight to each."""
    filters, channels, size = w.shape
    threes = Spans(size, _TAPS)

    def element(output: Expr, three: Expr, channel: Expr, offset: Expr) -> Expr:
        tap = threes.start(three) + offset
        is_shared = (tap >= size - _TAPS) & (tap < (threes.count - 1) * _TAPS)
        return cast(widen(w[output, channel, tap]) * select(is_shared, 0.5, 1.0), w.dtype)

    return compute((filters, threes.count, channels, _TAPS), element, "threes")


@ops.operator(ops.Kind.MOVEMENT)
def _lines(x: Tensor, *, slide: Slide, count: Dim) -> Tensor:
    (images, channels, length), threes = x.shape, Spans(slide.size, _TAPS)

    def element(line: Expr, column: Expr, position: Expr) -> Expr:
        image, phase = unravel(line, [images, slide.dilation])
        three, channel = unravel(column, [threes.count, channels])
        source = slide.source(phase, position + threes.start(three))
        return if_then_else(inside([source], [length]), x[image, channel, source], 0)

    return compute((images * slide.dilation, threes.count * channels, count + _TAPS - 1), element, "lines")
