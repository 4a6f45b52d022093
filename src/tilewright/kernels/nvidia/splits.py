"""How attention is divided: heads that share their keys meet in a block, and with few queries blocks split the keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tilewright.dtype import FLOAT32
from tilewright.graph.nodes import typical
from tilewright.ir import Attributes, Buffer, Builder, Dim, Expr, as_dim, as_index, maximum, minimum, select
from tilewright.ir.intrinsics import multiply_add
from tilewright.ir.shapes import ceil_div, is_one, larger, product, smaller, unravel
from tilewright.kernels.attention import Attention, shift
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu import grid
from tilewright.kernels.gpu.grid import only_if
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia import overlap
from tilewright.kernels.recorder import Recorder
from tilewright.target import GpuTarget

FEW_ROWS = 16
_MOST_SPLITS = 16
_MOST_TYPICAL_QUERIES, _FEWEST_KEYS = 32, 512
_SPARE = 8
"""After a row's partial sums come its largest score and the total of its weights."""


class Grouped(Attention):
    """For each of `heads`, the `rows` are the queries of a `group` of heads that have the same keys and values."""

    def __init__(self, fused: Fused) -> None:
        super().__init__(fused)
        self.fused, self.heads, self.group = fused, fused.shape[:-2], 1
        is_shared = all(len(x.shape) < 3 or is_one(x.shape[-3]) for x in (self.keys, self.values))
        if self.heads and isinstance(last := self.heads[-1], int) and is_shared:
            self.heads, self.group = (*self.heads[:-1], 1), last
        self.rows = as_dim(self.group * self.query_count)
        # A positive scale can wait for the exponential, unless it is extreme or a mask brings numbers before that.
        self.scales_late = 2.0**-64 < self.scale < 2.0**64 and self.bias is None and self.fill == -math.inf
        self.early_scale = 1.0 if self.scales_late else self.scale
        self.exponent_scale = math.log2(math.e) * (self.scale if self.scales_late else 1)

    def query(self, head: Sequence[Expr], row: Expr) -> list[Expr]:
        """The indices of a row in the result."""
        return [*head[:-1], row % self.group, row // self.group] if self.group > 1 else [*head, row]

    def weight(self, score: Expr, peak: Expr, doublings: Expr | float = 0.0) -> Expr:
        """exp(score - peak) * 2**doublings, and zero while all scores are minus infinity."""
        return ptx.quick_exp2(multiply_add(score - shift(peak), self.exponent_scale, doublings))

    @property
    def decodes(self) -> Dim:
        """1 in a run that takes the kernel for few rows, and otherwise 0."""
        is_short = isinstance(self.key_count, int) and self.key_count < _FEWEST_KEYS
        if is_short or self.zeroes_nan_rows or typical(self.query_count) > _MOST_TYPICAL_QUERIES:
            return 0
        return only_if(self.rows <= FEW_ROWS)


class Splits:
    """So many blocks share the `steps` over each head's keys. If they are several, a second launch joins their sums."""

    def __init__(self, problem: Grouped, steps: Dim, recorder: Recorder, target: GpuTarget) -> None:
        self._problem, self._recorder, self._target = problem, recorder, target
        self._width, self._heads = typical(problem.fused.shape[-1]), product(problem.heads)
        self._most = smaller(as_dim(target.multiprocessors // larger(self._heads, 1)), _MOST_SPLITS)
        self.count = larger(smaller(self._most, steps), 1)
        self.partial = recorder.temporary("partial", FLOAT32, (target.multiprocessors, FEW_ROWS, self._width + _SPARE))

    def store(self, b: Builder, block: Expr, row: Expr, first: Expr, sums: Buffer, peak: Expr, total: Expr) -> None:
        """Some of a row's sums, unless they are whole. The split is the slowest digit of the block's number."""
        with b.if_(as_index(self.count) > 1):
            with b.vectorize(typical(sums.span)) as lane:
                b.store(self.partial[block, row, first + lane], sums[lane])
            with b.if_(first.equal(0)):
                b.store(self.partial[block, row, self._width], peak)
                b.store(self.partial[block, row, self._width + 1], total)

    def join(self) -> None:
        problem, width, b = self._problem, self._width, Builder()
        if is_one(self.count):
            return
        shape = (self._heads, smaller(problem.rows, FEW_ROWS), width)
        # Where only the device knows the count of the keys, the host can still tell that there are no blocks to spare.
        launches = [problem.decodes, *(only_if(count > 1) for count in (self._most, self.count))]
        threads = grid.block_threads(self._target)
        with grid.blocks(b, self._target, product([ceil_div(product(shape), threads), *launches]), threads) as place:
            number = place[0] * threads + place[1]
            head, row, column = map(b.let, unravel(minimum(number, product(shape) - 1), shape))
            count = b.let(self.count, "count")
            overlap.wait_briefly(b, self._target)

            def fetch(place: Dim) -> list[Expr]:
                """Before any is used, so that the loads overlap. Spare ones repeat the last."""
                blocks = (minimum(count - 1, split) * self._heads + head for split in range(_MOST_SPLITS))
                return [b.let(self.partial[block, row, place]) for block in blocks]

            peaks, totals, sums = fetch(width), fetch(width + 1), fetch(column)
            peak = b.let(functools.reduce(maximum, peaks), "peak")
            weights = [b.let(problem.weight(each, peak)) for each in peaks]

            def joined(parts: Sequence[Expr]) -> Expr:
                total = b.variable("total", parts[0] * weights[0])
                for split in range(1, _MOST_SPLITS):
                    b.store(total, select(split < count, multiply_add(parts[split], weights[split], total), total))
                return total

            at = [*problem.query(unravel(head, problem.heads), row), column]
            with b.if_(number < product(shape)):
                problem.fused.store(b, at, joined(sums) / problem.divisor(joined(totals)))
        self._recorder.launch(b, "attention", Attributes(starts_early=overlap.is_available(self._target)))
