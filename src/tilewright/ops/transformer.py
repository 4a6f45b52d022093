"""What surrounds attention in a transformer: heads, rotary positions, gates, and a cache of fixed length."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright import ir
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, ExprLike
from tilewright.ir.intrinsics import checked_index
from tilewright.ir.shapes import format_shape, same_size
from tilewright.ops import pointwise as pw
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.movement import reshape, split, transpose
from tilewright.ops.properties import Arrangement, Properties
from tilewright.ops.rules import Requirements, broadcast_indices, normal_axis, replaced, same_dtype, widen
from tilewright.te import Tensor, compute

__all__ = ["join_heads", "rotate_pairs", "split_heads", "write_cache"]

GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": pw.gelu,
    "gelu_tanh": lambda x: pw.gelu(x, approximate=True),
    "relu": pw.relu,
    "silu": lambda x: pw.multiply(x, pw.sigmoid(x)),
}


def split_heads(x: AnyTensor, heads: int) -> AnyTensor:
    """From (batch, length, heads * size) to (batch, heads, length, size)."""
    if x.ndim != 3 or heads < 1:
        raise Error(f"can't split a tensor of shape {format_shape(x.shape)} into {heads} heads")
    return transpose(reshape(x, shape=(*x.shape[:2], heads, x.shape[2] // heads)), axes=(0, 2, 1, 3))


def join_heads(x: AnyTensor) -> AnyTensor:
    batch, heads, length, size = x.shape
    return reshape(transpose(x, axes=(0, 2, 1, 3)), shape=(batch, length, heads * size))


@operator(Kind.MOVEMENT)
def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    """Turns a pair of elements of the last axis by each angle, and leaves the rest.

    A pair is two neighbours, or else two elements as far apart as there are angles. The other axes broadcast.
    """
    same_dtype(x, cos, sin)
    requires, count = Requirements(), cos.shape[-1]
    message = f"angles of shape {format_shape(cos.shape)} don't fit a tensor of shape {format_shape(x.shape)}"
    requires.that(ir.all_of(ir.equal(count, sin.shape[-1]), 2 * count <= x.shape[-1]), message)
    outer = requires.broadcast(x.shape[:-1], cos.shape[:-1], sin.shape[:-1])

    def element(*i: Expr) -> Expr:
        def read(tensor: Tensor, last: Expr) -> Expr:
            return widen(tensor[(*broadcast_indices(tensor.shape[:-1], i[:-1]), last)])

        def turned(angle: Expr, partner: Expr, sign: ExprLike) -> Expr:
            return read(x, i[-1]) * read(cos, angle) + sign * read(x, partner) * read(sin, angle)

        at = i[-1]
        if interleaved:
            value = turned(at // 2, at + 1 - 2 * (at % 2), ir.cast(2 * (at % 2) - 1, read(x, at).dtype))
        else:
            value = ir.if_then_else(at < count, turned(at, at + count, -1), turned(at - count, at - count, 1))
        if not same_size(2 * count, x.shape[-1]):
            value = ir.if_then_else(at < 2 * count, value, read(x, at))
        return ir.cast(value, x.dtype)

    return compute((*outer, x.shape[-1]), element, "rotate_pairs", requires)


@operator(Kind.HEAVY, Properties(arrangement=Arrangement.ROW_MAJOR))
def rotate_heads(
    x: Tensor, cos: Tensor, sin: Tensor, *, heads: Sequence[int], rotated: int, interleaved: bool
) -> tuple[Tensor, ...]:
    """Cuts the last axis into parts of so many heads, and turns the first `rotated` parts as `rotate_pairs` does."""
    size = x.shape[-1] // sum(heads)
    parts = split(x, -1, [count * size for count in heads])
    parts = [reshape(part, shape=(*x.shape[:-1], count, size)) for part, count in zip(parts, heads, strict=True)]
    return (*(rotate_pairs(part, cos, sin, interleaved=interleaved) for part in parts[:rotated]), *parts[rotated:])


@operator(Kind.HEAVY, Properties(arrangement=Arrangement.ROW_MAJOR))
def gate_halves(x: Tensor, *, activation: str) -> Tensor:
    """One of `GATES` of the first half of the last axis, times the second half."""
    gate, up = split(x, -1, [x.shape[-1] // 2] * 2)
    return pw.multiply(GATES[activation](gate), up)


@operator(Kind.MOVEMENT)
def token_positions(padding: Tensor, *, past: Dim, length: Dim) -> Tensor:
    """Of `length` tokens that follow `past` others, in sequences that each begin with so many tokens of padding."""

    def element(row: Expr, token: Expr) -> Expr:
        return ir.maximum(ir.cast(past + token, padding.dtype) - padding[row], 0)

    return compute((padding.shape[0], length), element, "token_positions")


@operator(Kind.HEAVY, Properties(arrangement=Arrangement.ROW_MAJOR))
def causal_mask(padding: Tensor, *, past: Dim, length: Dim, window: int | None) -> Tensor:
    """Which keys each of those tokens sees. One of padding sees only itself, which keeps its results finite."""

    def element(row: Expr, token: Expr, key: Expr) -> Expr:
        own, other = ir.cast(past + token, padding.dtype), ir.cast(key, padding.dtype)
        first = ir.minimum(padding[row], own)
        return ((first if window is None else ir.maximum(first, own - (window - 1))) <= other) & (other <= own)

    return compute((padding.shape[0], length, past + length), element, "causal_mask")


@operator(Kind.MOVEMENT)
def write_cache(cache: Tensor, update: Tensor, starts: Tensor | None, *, axis: int, circular: bool) -> Tensor:
    """The cache with `update[n]` in it from position `starts[n]` of the axis on. Unless circular, it must fit."""
    same_dtype(cache, update)
    axis, requires = normal_axis(axis, cache.ndim), Requirements()
    message = f"an update of shape {format_shape(update.shape)} doesn't fit a cache of {format_shape(cache.shape)}"
    requires.that(axis > 0 and update.ndim == cache.ndim, message)
    room, count = cache.shape[axis], update.shape[axis]
    requires.that(ir.all_of(count <= room, *map(ir.equal, replaced(update.shape, axis, room), cache.shape)), message)
    if starts is not None:
        requires.that(starts.ndim == 1 and ir.equal(starts.shape[0], cache.shape[0]), "each sequence needs one start")

    def element(*i: Expr) -> Expr:
        start = ir.as_index(0 if starts is None else starts[i[0]])
        at = (i[axis] - start) % room if circular else i[axis] - checked_index(start, room - count + 1)
        return ir.if_then_else((at >= 0) & (at < count), update[replaced(i, axis, at)], cache[i])

    return compute(cache.shape, element, "write_cache", requires)
