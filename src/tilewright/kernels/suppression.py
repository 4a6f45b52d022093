"""What non-maximum suppression shares on all devices: a row for each class of each image, and its boxes."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dtype import INT32, INT64
from tilewright.ir import Builder, Expr
from tilewright.ir.shapes import product, unravel
from tilewright.kernels.along import ordered_bits
from tilewright.kernels.fused import Fused
from tilewright.ops.greedy import corners, is_eligible, only, overlap
from tilewright.ops.rules import accumulator


class Suppression:
    """Each of `count` rows picks at most `most` of `length` boxes, those with the least keys first."""

    def __init__(self, fused: Fused) -> None:
        self._fused = fused
        self._scores, self._boxes, self._most_overlap = fused.operands[:3]
        self._least_score = fused.inputs[3]
        *self._rows, self.length = self._scores.shape
        self.count, self.most = product(self._rows), fused.shape[2]
        self.key_type = INT64 if self._scores.dtype.bits == 64 else INT32
        self.corner_type = accumulator(self._boxes.dtype)

    def is_eligible(self, row: Expr, box: Expr) -> Expr:
        return is_eligible(self._score(row, box), self._least_score)

    def key(self, row: Expr, box: Expr) -> Expr:
        """That of an eligible box is below the type's highest."""
        return ~ordered_bits(self._score(row, box), self.key_type)

    def corners(self, b: Builder, row: Expr, box: Expr) -> list[Expr]:
        image, _ = unravel(row, self._rows)
        return [b.let(x) for x in corners(self._boxes, image, box, self._fused.attrs["centred"])]

    def clash(self, first: Sequence[Expr], second: Sequence[Expr]) -> Expr:
        return overlap(first, second) > only(self._most_overlap)

    def store_pick(self, b: Builder, row: Expr, rank: Expr, box: Expr) -> None:
        self._fused.store(b, [*unravel(row, self._rows), rank], box)

    def store_count(self, b: Builder, row: Expr, count: Expr) -> None:
        self._fused.store(b, unravel(row, self._rows), count, result=1)

    def _score(self, row: Expr, box: Expr) -> Expr:
        return self._scores[(*unravel(row, self._rows), box)]
