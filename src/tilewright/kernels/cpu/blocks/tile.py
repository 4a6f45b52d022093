"""What the ways to multiply have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.ir import Buffer, Builder, Dim, Expr
from tilewright.ir.dot_products import look_up_bytes
from tilewright.ops.packed import UNIT, Decoder, PackedFormat


@dataclass(frozen=True)
class Tile:
    """One unit of the depth, for some rows of activations and some vectors of weights, as one `lane` sees it."""

    sums: Buffer
    """Of the shape (rows, vectors, lanes)."""
    lane: Expr
    weights: Sequence[Decoder]
    """For each vector."""
    unit: Expr
    """Its number in its group."""
    records: Buffer
    """The staged activations of each row."""

    @property
    def rows(self) -> int:
        assert isinstance(self.sums.shape[0], int)
        return self.sums.shape[0]

    def block(self, part: int) -> Expr:
        """The number in its group of one of the `parts` of this unit."""
        return (self.unit * UNIT + part * UNIT // parts(self.weights[0].form)) // self.weights[0].form.block

    def levels(self, weights: Decoder, quad: Dim) -> Expr:
        """Four, as unsigned bytes."""
        codes = weights.quad(self.unit, quad)
        return look_up_bytes(weights.form.table, codes) if weights.form.table else codes


def parts(form: PackedFormat) -> int:
    """How many blocks have a part in a unit."""
    return max(UNIT // form.block, 1)


class Products(Protocol):
    lanes: int
    record: int
    """How many words a unit of one row's activations takes, once it is staged."""
    heights: tuple[int, ...]
    """Those of its tiles. They fall, to 1."""
    cycles: int
    """For a unit of one row of a band."""

    def vectors(self, height: int) -> int:
        """How wide a tile is."""

    def stage(self, b: Builder, values: Buffer, record: Buffer) -> None:
        """From a unit of float32."""

    def add(self, b: Builder, tile: Tile) -> None:
        """The unit's products, to the sums."""
