"""What the CPU families share: the machine's figures, and how work is cut into vectors and tasks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.dtype import DType
from tilewright.graph.nodes import typical
from tilewright.ir import Attributes, Builder, Dim, Expr, as_dim, as_index, minimum
from tilewright.ir.shapes import ceil_div, larger, product, smaller, unravel
from tilewright.target import CpuTarget

TILED = Attributes(tiled=True)
_TASKS_PER_THREAD = 4
"""Enough for the others to take over from a thread that falls behind."""
_CYCLES_PER_TASK = 2500
"""Less work than this isn't worth handing to another core."""


@dataclass(frozen=True)
class Machine:
    target: CpuTarget
    threads: int

    def lanes(self, dtype: DType) -> int:
        """Narrow types count as 32 bits, which is what they are mostly computed in."""
        return self.target.vector_bits // max(dtype.bits, 32)

    def copy_lanes(self, dtype: DType) -> int:
        return self.target.vector_bits // max(dtype.bits, 16)

    def tasks(self, units: Dim, cycles: Dim) -> Dim:
        """How many tasks to make of `units` pieces of work that take `cycles` in all."""
        if self.threads == 1:
            return smaller(units, 1)
        wanted = larger(smaller(as_dim(cycles // _CYCLES_PER_TASK), self.threads * _TASKS_PER_THREAD), 1)
        if isinstance(wanted, int) and wanted > self.threads:
            wanted -= wanted % self.threads
        return smaller(units, wanted)


@dataclass(frozen=True)
class Spans:
    """An extent cut into spans of one width. The last is moved back to fit, so there is no code for a remainder.

    What overlaps is computed twice, to the same value. A symbolic extent, which may be less than one span, is guarded.
    """

    extent: Dim
    width: int

    @staticmethod
    def of(extent: Dim, most: int) -> Spans:
        return Spans(extent, max(1, min(most, extent)) if isinstance(extent, int) else most)

    @property
    def count(self) -> Dim:
        return ceil_div(self.extent, self.width)

    def start(self, span: Dim) -> Expr:
        first = as_index(span * self.width)
        return minimum(first, self.extent - self.width) if isinstance(self.extent, int) else first

    @contextlib.contextmanager
    def vector(self, b: Builder, span: Dim) -> Iterator[tuple[Expr, Expr]]:
        """A vectorized loop over one span. Gives the position and the lane."""
        with (
            b.vectorize(self.width) as lane,
            b.if_(isinstance(self.extent, int) or self.start(span) + lane < self.extent),
        ):
            yield self.start(span) + lane, lane


def share(total: Dim, parts: Dim, part: Dim) -> tuple[Expr, Expr]:
    """The start and the length of one of `parts` nearly equal shares."""
    start, stop = (as_index(total) * n // parts for n in (part, part + 1))
    return start, stop - start


@contextlib.contextmanager
def parallel_loops(b: Builder, extents: Sequence[Dim], machine: Machine, cycles: Dim) -> Iterator[list[Expr]]:
    """A nest whose outer loops are shared out among tasks. One iteration takes about `cycles`."""
    enough = 1 if machine.threads == 1 else 3 * machine.threads * _TASKS_PER_THREAD
    shared = next((n for n in range(len(extents)) if typical(product(extents[:n])) >= enough), len(extents))
    units = product(extents[:shared])
    tasks = machine.tasks(units, as_dim(product(extents) * cycles))
    with b.parallel(tasks) as task:
        start, count = share(units, tasks, task)
        with b.loop(count, "unit") as unit, b.loops(extents[shared:]) as inner:
            yield [*unravel(start + unit, extents[:shared]), *inner]
