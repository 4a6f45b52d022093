"""Operators that keep some of their elements. Results keep their shapes: what is kept comes first, with a count."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir, te
from tilewright.dtype import INT64
from tilewright.errors import Error
from tilewright.ir import Dim, Expr
from tilewright.ir.shapes import ceil_div, format_shape, same_shape, smaller
from tilewright.ops import pointwise as pw
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.greedy import overlap
from tilewright.ops.indexing import take, take_along_axis
from tilewright.ops.movement import broadcast_to, expand_dims, squeeze
from tilewright.ops.ordering import argsort
from tilewright.ops.rearrange import sequence_mask
from tilewright.ops.reductions import cumsum, reduce_sum
from tilewright.ops.rules import widen
from tilewright.ops.scatter import scatter_along_axis
from tilewright.te import Tensor, compute
from tilewright.te.reduction import make_reducer, reduce, reduce_by

__all__ = ["count_true", "kept_first", "pick_rows", "survivors", "unique"]

_BITS = 64
WORDS_AT_ONCE = 4
"""The code that decides so many words of boxes grows with the square of their number."""


def count_true(mask: AnyTensor) -> AnyTensor:
    return reduce_sum(pw.cast(mask, dtype="int64"), axes=-1)


def pick_rows(x: AnyTensor, order: AnyTensor) -> AnyTensor:
    """`x[b, order[b, n]]`, which may have more axes."""
    spread = broadcast_to(expand_dims(order, range(2, x.ndim)), shape=(*order.shape, *x.shape[2:]))
    return take_along_axis(x, spread, axis=1)


def kept_first(keep: AnyTensor, *tensors: AnyTensor, fill: float) -> list[AnyTensor]:
    """Each tensor with the rows `keep[b, n]` first along axis 1, in their order, and then `fill`."""
    order, count = argsort(pw.cast(keep, dtype="int32"), descending=True), count_true(keep)
    return [sequence_mask(pick_rows(x, order), count, axis=1, batch_axis=0, fill=fill) for x in tensors]


@operator(Kind.MOVEMENT)
def run_starts(x: Tensor) -> Tensor:
    return compute(x.shape, lambda i: i.equal(0) | ~x[i].equal(x[ir.maximum(i - 1, 0)]), "run_starts")


def unique(x: AnyTensor, *, ordered: bool = True) -> list[AnyTensor]:
    """A vector's distinct elements, where each first stands, each element's place among them, how many there are, and
    how often each occurs. They are sorted, or else in the order of their first occurrences. Zeros fill the rest."""
    if x.ndim != 1:
        raise Error(f"unique needs a vector, not the shape {format_shape(x.shape)}")
    order = argsort(x)
    starts = run_starts(take(x, order))
    is_first = expand_dims(starts if ordered else take(starts, argsort(order)), [0])
    rank = pw.subtract(cumsum(pw.cast(starts, dtype="int64"), axis=0), 1)
    inverse = take(rank, argsort(order))
    values, firsts = (take(x, order), order) if ordered else (x, argsort(pw.multiply(order, 0)))
    values, firsts = (
        squeeze(y, [0]) for y in kept_first(is_first, *(expand_dims(y, [0]) for y in (values, firsts)), fill=0)
    )
    if not ordered:
        (leaders,) = kept_first(expand_dims(starts, [0]), expand_dims(order, [0]), fill=0)
        places = pw.subtract(cumsum(pw.cast(squeeze(is_first, [0]), dtype="int64"), axis=0), 1)
        inverse = take(places, take(squeeze(leaders, [0]), inverse))
    zeros = pw.multiply(order, 0)
    counts = scatter_along_axis(zeros, inverse, pw.add(zeros, 1), combine="add")
    return [values, firsts, inverse, count_true(is_first), counts]


def _bit(word: Expr, position: Expr) -> Expr:
    return ~(ir.binary("shr", word, position % _BITS) & 1).equal(0)


@operator(Kind.HEAVY)
def rivals(boxes: Tensor, classes: Tensor, counts: Tensor, threshold: Tensor) -> Tensor:
    """For each box, a bit for each later one that it suppresses if it survives."""
    if boxes.ndim != 3 or not same_shape(boxes.shape, (*classes.shape, 4)):
        raise Error(f"suppression needs boxes of 4 numbers, not the shape {format_shape(boxes.shape)}")
    size = boxes.shape[1]

    def element(b: Expr, box: Expr, word: Expr) -> Expr:
        first, count = ir.maximum(word * _BITS, box + 1), ir.clamp(ir.cast(counts[b], INT64), 0, size)
        other = te.reduce_axis(ir.maximum(ir.minimum((word + 1) * _BITS, count) - first, 0), begin=first)
        corners = ([widen(boxes[b, n, side]) for side in range(4)] for n in (box, other))
        hit = (overlap(*corners) >= widen(threshold[(0,) * threshold.ndim])) & classes[b, box].equal(classes[b, other])
        return reduce_by("or", ir.binary("shl", ir.cast(hit, INT64), other % _BITS), other)

    return compute((*classes.shape, ceil_div(size, _BITS)), element, "rivals")


@operator(Kind.HEAVY)
def suppressed(rivals: Tensor, counts: Tensor, before: Tensor | None, *, first: Dim, words: int) -> Tensor:
    """The bits `before`, and those that are set by the survivors among the boxes of `words` words from word `first`.

    That is a loop with state, written as a reduction. Its running values are the box's number, the word of the result,
    and the bits of these boxes themselves.
    """

    def step(held: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
        box, own = held[0], ir.const(0, INT64)
        for number, word in enumerate(held[2:]):
            own = ir.select((box // _BITS).equal(number), word, own)
        gone = _bit(own | new[0], box)
        return [box + 1, *(ir.select(gone, a, a | b) for a, b in zip(held[1:], new[1:], strict=True))]

    reducer = make_reducer("suppress", step, [ir.const(0, INT64)] * (2 + words))

    def element(b: Expr, word: Expr) -> Expr:
        def earlier(at: Expr) -> Expr:
            return ir.const(0, INT64) if before is None else before[b, at]

        left = ir.minimum(ir.cast(counts[b], INT64), rivals.shape[1]) - first * _BITS
        box = te.reduce_axis(ir.clamp(left, 0, words * _BITS), begin=first * _BITS)
        own = [smaller(first + n, rivals.shape[2] - 1) for n in range(words)]  # no box has a bit past the last word
        sources = [earlier(box // _BITS), *(rivals[b, box, n] for n in (word, *own))]
        return earlier(word) | reduce(reducer, sources, box)[1]

    return compute((rivals.shape[0], rivals.shape[2]), element, "suppressed")


@operator(Kind.MOVEMENT)
def unmarked(bits: Tensor, counts: Tensor, *, size: Dim) -> Tensor:
    return compute((bits.shape[0], size), lambda b, n: (n < counts[b]) & ~_bit(bits[b, n // _BITS], n), "unmarked")


def survivors(boxes: AnyTensor, classes: AnyTensor, counts: AnyTensor, threshold: AnyTensor) -> AnyTensor:
    """Greedy non-maximum suppression among the first `counts[b]` of `boxes[b]`, which come best first.

    A box survives unless a surviving earlier one of its class overlaps it by `threshold` or more.
    """
    marks, bits = rivals(boxes, classes, counts, threshold), None
    words = marks.shape[2]
    if not isinstance(words, int):
        raise Error(f"suppression needs a known number of boxes, not the shape {format_shape(boxes.shape)}")
    for first in range(0, max(words, 1), WORDS_AT_ONCE):
        bits = suppressed(marks, counts, bits, first=first, words=min(WORDS_AT_ONCE, words - first))
    return unmarked(bits, counts, size=boxes.shape[1])
