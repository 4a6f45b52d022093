"""Which steps over the keys a tile of queries may skip, and in which it need not look at its mask.

A first launch looks at each tile of the mask, so this holds for any mask: causal, a window, padding, or a table.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.dtype import FLOAT32, INT32
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, Loop, Scope, as_index, cast, const, gpu, maximum, minimum, select
from tilewright.ir.intrinsics import barrier, isnan, multiply_add
from tilewright.ir.shapes import ceil_div, is_one, product, unravel
from tilewright.kernels.attention import Attention
from tilewright.kernels.nvidia.instructions import WARP
from tilewright.kernels.nvidia.operands import is_multiple
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import broadcast_indices

_NEEDED, _MASKED = 1, 2
_THREADS, _LANES = 256, 8


class Steps(NamedTuple):
    """Those from `first` up to `end` must be taken. From `first_plain` up to `end_plain`, all keys are seen."""

    first: Expr
    end: Expr
    first_plain: Expr
    end_plain: Expr


def _across_warp(b: Builder, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    for mask in (1, 2, 4, 8, 16):
        value = b.let(combine(value, gpu.shuffle_xor(value, mask)))
    return value


class Survey:
    """Making it adds the launch. Hidden values are needed too if they aren't finite, since zero times those is NaN."""

    def __init__(
        self, recorder: Recorder, problem: Attention, seen: Operand, rows: int, keys: int, skips_hidden: bool
    ) -> None:
        self._problem, self._seen, self._rows, self._keys = problem, seen, rows, keys
        self._steps = ceil_div(problem.key_count, keys)
        self._queries = seen.shape[-2] if len(seen.shape) > 1 else 1
        tiles = (*seen.shape[:-2], ceil_div(self._queries, rows), self._steps)
        self._tiles = recorder.temporary("tiles", INT32, tiles)
        self._values = None
        if not skips_hidden:
            self._values = recorder.temporary("infinite", INT32, (*problem.values.shape[:-2], self._steps))
        b, count = Builder(), product(tiles)
        blocks = count + (product(self._values.shape) if self._values else 0)
        with b.threads(blocks, "blockIdx.x") as block, b.threads(_THREADS, "threadIdx.x") as thread:
            found = b.variable("found", const(0, INT32))
            with b.if_(block < count):
                self._look_at_mask(b, unravel(block, tiles), thread, found)
            if self._values:
                with b.else_():
                    self._look_at_values(b, unravel(block - count, self._values.shape), thread, found)
            warps = b.allocate("warps", INT32, [_THREADS // WARP], Scope.SHARED)
            of_warp = _across_warp(b, found, lambda x, y: x | y)
            with b.if_((thread % WARP).equal(0)):
                b.store(warps[thread // WARP], of_warp)
            b.evaluate(barrier())
            with b.if_(thread.equal(0)):
                with b.unroll(_THREADS // WARP) as warp:
                    b.store(found, found | warps[warp])
                with b.if_(block < count):
                    b.store(self._tiles[unravel(block, tiles)], found)
                if self._values:
                    with b.else_():
                        b.store(self._values[unravel(block - count, self._values.shape)], found)
        recorder.launch(b, "survey")

    def _look_at_mask(self, b: Builder, tile: Sequence[Expr], thread: Expr, found: Expr) -> None:
        """Past the ends, it looks at the last query or the last keys again."""
        (*head, row_tile, step), queries, keys = tile, self._queries, self._problem.key_count
        rows = 1 if is_one(queries) else self._rows
        lanes = _LANES if is_multiple(keys, _LANES) else 1
        runs = self._keys // lanes
        with b.loop(ceil_div(rows * runs, _THREADS), "turn", Loop.UNROLLED if lanes > 1 else Loop.SERIAL) as turn:
            row, run = unravel(minimum(turn * _THREADS + thread, rows * runs - 1), (rows, runs))
            query, key = (
                minimum(row_tile * rows + row, queries - 1),
                minimum(step * self._keys + run * lanes, keys - lanes),
            )
            held = b.allocate("seen", self._seen.dtype, [lanes])
            with b.vectorize(lanes) as lane:
                b.store(held[lane], self._seen[broadcast_indices(self._seen.shape, [*head, query, key + lane])])
            with b.unroll(lanes) as lane:
                b.store(found, found | select(held[lane], const(_NEEDED, INT32), _MASKED))
        b.store(found, select((step + 1) * self._keys > keys, found | _MASKED, found))

    def _look_at_values(self, b: Builder, tile: Sequence[Expr], thread: Expr, found: Expr) -> None:
        (*head, step), values = tile, self._problem.values
        runs, zero = typical(values.shape[-1]) // _LANES, b.variable("zero", const(0.0, FLOAT32))
        held = b.allocate("values", values.dtype, [ceil_div(self._keys * runs, _THREADS), _LANES])
        with b.unroll(typical(held.shape[0])) as turn, b.vectorize(_LANES) as lane:
            row, run = unravel(minimum(turn * _THREADS + thread, self._keys * runs - 1), (self._keys, runs))
            key = minimum(step * self._keys + row, self._problem.key_count - 1)
            b.store(held[turn, lane], values[[*head, key, run * _LANES + lane]])
        with b.loops(held.shape, kind=Loop.UNROLLED) as at:
            b.store(zero, multiply_add(cast(held[at], FLOAT32), 0.0, zero))
        b.store(found, select(isnan(zero), const(_NEEDED, INT32), 0))

    def steps(self, b: Builder, head: Sequence[Expr], row_tile: Expr, lane: Expr) -> Steps:
        """By a whole warp. There is at least one step."""
        count = cast(self._steps, INT32)

        def entry(table: Buffer, *at: Dim) -> Expr:
            return table[[*broadcast_indices(table.shape[:-1], list(map(as_index, at[:-1]))), at[-1]]]

        def extreme(start: Expr, combine: Callable[[Expr, Expr], Expr], counts: Callable[[Expr, Expr], Expr]) -> Expr:
            """The least or the greatest of the steps that count, by their flags."""
            best = b.variable("best", start)
            with b.loop(ceil_div(self._steps, WARP), "turn") as turn:
                step = minimum(turn * WARP + lane, self._steps - 1)
                flags = entry(self._tiles, *head, row_tile, step)
                if self._values:
                    flags |= entry(self._values, *head, step)
                number = cast(step, INT32)
                b.store(best, select(counts(number, flags), combine(best, number), best))
            return _across_warp(b, best, combine)

        first = extreme(maximum(count - 1, 0), minimum, lambda _, flags: (flags & _NEEDED) > 0)
        last = extreme(first, maximum, lambda _, flags: (flags & _NEEDED) > 0)
        first_plain = extreme(count, minimum, lambda _, flags: flags < _MASKED)
        end_plain = extreme(count, minimum, lambda step, flags: (step > first_plain) & (flags >= _MASKED))
        return Steps(first, last + 1, first_plain, end_plain)
