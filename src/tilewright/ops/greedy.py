"""The steps of operators that repeat or count until their data says to stop. `graph/varying.py` puts them together."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir, te
from tilewright.ir import Expr, as_index
from tilewright.ops.definition import Kind, operator
from tilewright.ops.rules import Requirements, widen
from tilewright.te import Tensor, compute
from tilewright.te.reduction import reduce_by

__all__ = ["best_alive", "outlive", "row_ranks"]


def overlap(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """The intersection of two boxes over their union. Each is two opposite corners."""
    shared = own_a = own_b = ir.const(1, a[0].dtype)
    for axis in range(2):
        (low_a, high_a), (low_b, high_b) = ((ir.minimum(*box[axis::2]), ir.maximum(*box[axis::2])) for box in (a, b))
        shared = shared * ir.maximum(ir.minimum(high_a, high_b) - ir.maximum(low_a, low_b), 0)
        own_a, own_b = own_a * (high_a - low_a), own_b * (high_b - low_b)
    union = own_a + own_b - shared
    return ir.select(union > 0, shared / union, 0)


@operator(Kind.HEAVY)
def best_alive(scores: Tensor, alive: Tensor) -> Tensor:
    """Along the last of three axes, the first place of the highest score that is alive, or else the last place."""
    batches, classes, size = scores.shape

    def highest(b: Expr, c: Expr) -> Expr:
        k = te.reduce_axis(size)
        return reduce_by("max", ir.select(alive[b, c, k], scores[b, c, k], -float("inf")), k)

    top = compute((batches, classes), highest, "highest")

    def place(b: Expr, c: Expr, _: Expr) -> Expr:
        k = te.reduce_axis(size)
        return reduce_by("min", ir.select(alive[b, c, k] & scores[b, c, k].equal(top[b, c]), k, size - 1), k)

    return compute((batches, classes, 1), place, "best_alive")


@operator(Kind.HEAVY)
def outlive(boxes: Tensor, alive: Tensor, best: Tensor, most_overlap: Tensor) -> Tensor:
    """Which of `boxes[batch, class]` are still alive once the best has been taken, with those that overlap it."""
    requires = Requirements()
    requires.equal(boxes.shape[3], 4, f"a box has 4 numbers, not {boxes.shape[3]}")

    def element(b: Expr, c: Expr, n: Expr) -> Expr:
        taken = ir.clamp(best[b, c, 0], 0, alive.shape[2] - 1)
        corners = ([widen(boxes[b, c, box, side]) for side in range(4)] for box in (n, taken))
        return alive[b, c, n] & ~n.equal(taken) & ~(overlap(*corners) > widen(most_overlap[()]))

    return compute(alive.shape, element, "outlive", requires)


@operator(Kind.HEAVY)
def row_ranks(rows: Tensor) -> Tensor:
    """For each row of a matrix, how many come before it in a dictionary's order. It compares every pair."""
    count, width = rows.shape

    def first_difference(i: Expr, j: Expr) -> Expr:
        k = te.reduce_axis(width)
        return reduce_by("min", ir.select(rows[i, k].equal(rows[j, k]), width - 1, k), k)

    deciding = compute((count, count), first_difference, "first_difference")

    def rank(i: Expr) -> Expr:
        j = te.reduce_axis(count)
        k = ir.clamp(deciding[i, j], 0, width - 1)
        return te.sum(as_index(ir.if_then_else(as_index(width) > 0, rows[j, k] < rows[i, k], ir.const(False))), j)

    return compute([count], rank, "row_ranks")
