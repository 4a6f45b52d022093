"""Float sums whose error doesn't grow with their length.

A running sum takes one block of terms at a time, and is then carried into a total. What that addition rounds off
stays in the running sum, so only the roundings within a block are ever lost.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewright.dtype import DType
from tilewright.ir.arith import as_dim
from tilewright.ir.buffer import Buffer
from tilewright.ir.builder import Builder
from tilewright.ir.expr import Dim, Expr, select
from tilewright.ir.intrinsics import absolute
from tilewright.ir.stmt import Loop


@dataclass(frozen=True)
class Blocks:
    """A sum of more than `plain` steps is carried after each `size` of them."""

    size: int
    plain: int

    def in_steps_of(self, terms: int) -> Blocks:
        return Blocks(max(self.size // terms, 1), max(self.plain // terms, 1))

    def are_needed(self, dtype: DType, steps: Dim) -> bool:
        count = as_dim(steps)
        is_short = isinstance(count, int) and count <= self.plain
        return dtype.is_float and not is_short

    def end_at(self, step: Expr) -> Expr:
        return (step % self.size).equal(self.size - 1)


REDUCTION = Blocks(64, 128)
CONTRACTION = Blocks(256, 8192)
"""Its sums fill the registers, so totals beside them have a price, which the layers of networks don't pay."""


def carry(b: Builder, total: Expr, running: Expr) -> None:
    """Moves the element `running` into the element `total`. Unless it is the larger, their sum stays exact."""
    old, part = b.let(total), b.let(running)
    new = b.let(old + part)
    b.store(total, new)
    b.store(running, select(absolute(new) < math.inf, part - (new - old), 0))


@contextlib.contextmanager
def blocked(
    b: Builder, sums: Buffer, steps: Dim, blocks: Blocks = REDUCTION, *, vectorized: bool = False
) -> Iterator[Callable[[Expr], None]]:
    """Goes around a loop of `steps` that adds to `sums`, whose last axis may be `vectorized`.

    Gives a function to call at the end of each step, with its number. Short sums and integers get no code.
    """
    if not blocks.are_needed(sums.dtype, steps):
        yield lambda step: None
        return
    totals = b.allocate("totals", sums.dtype, sums.shape)

    @contextlib.contextmanager
    def each() -> Iterator[tuple[Expr, Expr]]:
        with b.loops(sums.shape[:-1] if vectorized else sums.shape, kind=Loop.UNROLLED) as outer:
            with b.loops(sums.shape[-1:] if vectorized else (), "lane", Loop.VECTORIZED) as lane:
                yield totals[(*outer, *lane)], sums[(*outer, *lane)]

    def end_step(step: Expr) -> None:
        with b.if_(blocks.end_at(step)), each() as (total, running):
            carry(b, total, running)

    with each() as (total, _):
        b.store(total, 0)
    yield end_step
    with each() as (total, running):
        b.store(running, total + running)
