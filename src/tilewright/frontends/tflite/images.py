"""TFLite's images have their channels last, and those of our operators first. Only the meaning differs, not the memory.

What follows a convolution is done in its order, so that no transpose stands between the nodes that passes look for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright import ops
from tilewright.errors import Error
from tilewright.graph import Value
from tilewright.graph.measuring import stretched
from tilewright.graph.passes.matching import made_by
from tilewright.ir.shapes import format_shape


def channels_last(x: Value) -> Value:
    return ops.transpose(x, axes=(0, *range(2, x.ndim), 1))


def _behind(x: Value) -> Value | None:
    """What `channels_last` was given, if `x` is its result."""
    view = made_by(x, ops.transpose)
    return view.operands[0] if view and x.ndim > 2 and tuple(view.attrs["axes"]) == (0, *range(2, x.ndim), 1) else None


def is_image(x: Value) -> bool:
    return _behind(x) is not None


def channels_first(x: Value) -> Value:
    if x.ndim < 3:
        raise Error(f"expected an image, not a tensor of shape {format_shape(x.shape)}")
    return _behind(x) or ops.transpose(x, axes=(0, x.ndim - 1, *range(1, x.ndim - 1)))


def each_position(function: Callable[..., Value], operands: Sequence[Value]) -> Value:
    """An elementwise function of operands that broadcast."""
    rank = max(x.ndim for x in operands)
    if not any(is_image(x) and x.ndim == rank for x in operands):
        return function(*stretched(operands))
    full = [x if x.ndim in (0, rank) else ops.expand_dims(x, range(rank - x.ndim)) for x in operands]
    return channels_last(function(*stretched([channels_first(x) if x.ndim else x for x in full])))
