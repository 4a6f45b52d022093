"""The steps of operators that repeat or count until their data says to stop. `graph/varying.py` puts them together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright import ir, te
from tilewright.dtype import BOOL, INT64
from tilewright.ir import Dim, Expr, as_index
from tilewright.ir.intrinsics import isnan
from tilewright.ir.shapes import format_shape, product, unravel
from tilewright.ops.definition import Kind, operator
from tilewright.ops.rules import Requirements, widen
from tilewright.te import Tensor, compute
from tilewright.te.recurrence import scan
from tilewright.te.reduction import reduce_by

__all__ = ["greedy_picks", "listed_picks"]


def overlap(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """The intersection of two boxes over their union. Each is two opposite corners."""
    shared = own_a = own_b = ir.const(1, a[0].dtype)
    for axis in range(2):
        (low_a, high_a), (low_b, high_b) = ((ir.minimum(*box[axis::2]), ir.maximum(*box[axis::2])) for box in (a, b))
        shared = shared * ir.maximum(ir.minimum(high_a, high_b) - ir.maximum(low_a, low_b), 0)
        own_a, own_b = own_a * (high_a - low_a), own_b * (high_b - low_b)
    union = own_a + own_b - shared
    return ir.select(union > 0, shared / union, 0)


def corners(boxes: Any, image: Expr, box: Expr, centred: bool) -> list[Expr]:
    """Two opposite corners of a box, which is given as those, or if `centred` as its middle and its size."""
    given = [widen(boxes[image, box, n]) for n in range(4)]
    return [given[n] + given[n + 2] * half for half in (-0.5, 0.5) for n in range(2)] if centred else given


def only(x: Any) -> Expr:
    """The one number in a tensor of any rank."""
    return widen(x[(0,) * len(x.shape)])


def is_eligible(score: Expr, least_score: Any) -> Expr:
    return ~isnan(score) if least_score is None else widen(score) > only(least_score)


@operator(Kind.HEAVY)
def greedy_picks(
    scores: Tensor, boxes: Tensor, most_overlap: Tensor, least_score: Tensor | None, *, most: Dim, centred: bool
) -> tuple[Tensor, Tensor]:
    """Non-maximum suppression of `boxes[image, box]` by `scores[image, class, box]`.

    For each class, it gives the first `most` boxes that stay, the best first and then -1, and how many those are. A box
    goes if it overlaps a better one by more than `most_overlap`, or scores no more than `least_score`.
    """
    (*rows, size), requires = scores.shape, Requirements()
    message = f"the boxes {format_shape(boxes.shape)} don't fit the scores {format_shape(scores.shape)}"
    requires.that(ir.all_of(*map(ir.equal, boxes.shape, (rows[0], size, 4))), message)
    for limit in (x for x in (most_overlap, least_score) if x is not None):
        requires.equal(product(limit.shape), 1, f"a threshold must be one number, not {format_shape(limit.shape)}")
    alive = te.placeholder((most + 1, *scores.shape), BOOL, "alive")
    picks = te.placeholder((most + 1, *rows), INT64, "picks")

    def highest(turn: Expr, b: Expr, c: Expr) -> Expr:
        k = te.reduce_axis(size)
        return reduce_by("max", ir.select(alive[turn - 1, b, c, k], scores[b, c, k], -math.inf), k)

    top = compute(picks.shape, highest, "highest")

    def first_best(turn: Expr, b: Expr, c: Expr) -> Expr:
        k = te.reduce_axis(size)
        box = reduce_by("min", ir.select(alive[turn - 1, b, c, k] & scores[b, c, k].equal(top[turn, b, c]), k, size), k)
        return ir.select(box < size, box, -1)

    best = compute(picks.shape, first_best, "best")

    def outlives(turn: Expr, b: Expr, c: Expr, box: Expr) -> Expr:
        taken = ir.maximum(best[turn, b, c], 0)
        clash = overlap(*(corners(boxes, b, n, centred) for n in (box, taken))) > only(most_overlap)
        return alive[turn - 1, b, c, box] & ~box.equal(taken) & ~clash

    at_first = [
        compute((1, *scores.shape), lambda _, *i: is_eligible(scores[i], least_score), "eligible"),
        compute((1, *rows), lambda *_: as_index(-1), "none"),
    ]
    _, taken = scan(at_first, [compute(alive.shape, outlives, "outlives"), best], [alive, picks], name="suppress")

    def count(b: Expr, c: Expr) -> Expr:
        turn = te.reduce_axis(most)
        return te.sum(as_index(taken[turn + 1, b, c] >= 0), turn)

    picked = compute((*rows, most), lambda b, c, turn: taken[turn + 1, b, c], "greedy_picks", requires)
    return picked, compute(rows, count, "count")


@operator(Kind.HEAVY)
def listed_picks(picks: Tensor, ends: Tensor, rows: Tensor) -> Tensor:
    """The image, class and box of each pick. `rows` number their classes over all images, whose picks end at `ends`."""

    def element(n: Expr, column: Expr) -> Expr:
        row = ir.clamp(rows[n], 0, ends.shape[0] - 1)
        image, kind = unravel(row, picks.shape[:2])
        rank = ir.clamp(n - ir.select(row > 0, ends[ir.maximum(row - 1, 0)], 0), 0, picks.shape[2] - 1)
        return ir.select(column.equal(0), image, ir.select(column.equal(1), kind, picks[image, kind, rank]))

    return compute((rows.shape[0], 3), element, "listed_picks")
