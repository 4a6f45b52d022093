"""Exact products of bytes by `pmaddubsw`, whose sums of two products saturate at 16 bits.

They can't if the two unsigned bytes sum to at most 256, as most activations after a ReLU do. So a task copies its rows
without the top bits of the other words. It lists those bits, and each tile adds their products afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.dtype import INT32, UINT8
from tilewright.ir import Buffer, Builder, Expr, Load, as_dim, as_index, ramp, select
from tilewright.ir.expr import address
from tilewright.ir.intrinsics import across_lanes
from tilewright.ir.shapes import Shape, product, ravel
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.tile import Tile

_TOP_BITS, _LOW_BYTES, _CARRIES = -0x7F7F7F80, 0x00FF00FF, 0x01000100
_ROW_BITS = 4
STAGING_CYCLES = 0.15
"""For each byte."""


def most_rows(vectors: int) -> int:
    """Of a tile. A wide one takes fewer turns through its list."""
    return 12 // min(vectors, 3)


def _excess(word: Expr) -> Expr:
    is_small = ((word & _LOW_BYTES) + (word >> 8 & _LOW_BYTES) & _CARRIES).equal(0)
    return select(is_small, 0, word & _TOP_BITS)


class SmallRows:
    """The left operand of up to `most_tiles` tiles. `steps` is its depth in words."""

    def __init__(self, b: Builder, tile: Tile, most_tiles: int, steps: Shape) -> None:
        self._b, self._tile, self._steps = b, tile, steps
        depth = product(steps)
        stride = micro.uncrowded(depth, INT32)
        self._words = b.allocate("small", INT32, [most_tiles, tile.rows, stride])
        self._bytes = b.alias("bytes", UINT8, [most_tiles, tile.rows, as_dim(4 * stride)], self._words.address())
        self._excesses = b.allocate("excesses", INT32, [most_tiles, as_dim(tile.rows * depth), 2])
        """Each is its place, and its bits."""
        self._counts = b.allocate("counts", "int64", [most_tiles])

    def copy(self, number: Expr, left: Callable[[Expr, Sequence[Expr]], Expr]) -> None:
        """One tile's rows. `left` loads a row's first byte of a step."""
        b, (*outer_steps, run), lanes = self._b, self._steps, self._tile.lanes
        assert isinstance(run, int)
        count = b.variable("count", as_index(0))
        with b.loop(self._tile.rows, "row") as row, b.loops(outer_steps, "k") as outer:
            first, start = left(row, [*outer, as_index(0)]), ravel([*outer, 0], self._steps)
            assert isinstance(first, Load)
            source = b.alias("source", INT32, [run], address(first.buffer, first.index))

            def span(offset: Expr, width: int) -> None:
                excess = b.allocate("excess", INT32, [width])
                with b.vectorize(width) as lane:
                    word = b.let(source[offset + lane])
                    b.store(excess[lane], _excess(word))
                    b.store(self._words[number, row, start + offset + lane], word ^ excess[lane])
                has_any = across_lanes("or", excess[ramp(0, 1, width)] != 0) if width > 1 else excess[0] != 0
                with b.if_(has_any), b.unroll(width) as lane:
                    b.store(
                        self._excesses[number, count, 0], ((start + offset + lane << _ROW_BITS) + row).astype(INT32)
                    )
                    b.store(self._excesses[number, count, 1], excess[lane])
                    b.store(count, count + (excess[lane] != 0).astype(count.dtype))

            with b.loop(run // lanes, "span") as whole:
                span(whole * lanes, lanes)
            with b.loop(run % lanes, "rest") as rest:
                span(run - run % lanes + rest, 1)
        b.store(self._counts[number], count)

    def element(self, number: Expr, row: Expr, k: Sequence[Expr]) -> Expr:
        return self._bytes[number, row, 4 * ravel(k, self._steps)]

    def add_excesses(
        self, number: Expr, sums: Buffer, arithmetic: Arithmetic, right: Callable[[Expr, Expr, Expr], Expr]
    ) -> None:
        """`right` gives the weights' word at a step, a vector and a lane."""
        b, tile = self._b, self._tile
        with b.if_(self._counts[number] > 0):
            spilled = micro.spill(b, tile, sums)
            with b.loop(self._counts[number], "excess") as n:
                place, bits = b.let(as_index(self._excesses[number, n, 0])), b.let(self._excesses[number, n, 1])
                with b.unroll(tile.vectors, "vector") as vector, b.vectorize(tile.lanes) as lane:
                    total = spilled[place & (1 << _ROW_BITS) - 1, vector, lane]
                    b.store(total, arithmetic.word_step(total, bits, right(place >> _ROW_BITS, vector, lane)))
            with micro.each_sum(b, tile) as at:
                b.store(sums[at], spilled[at])
