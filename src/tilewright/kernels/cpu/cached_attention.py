"""Attention over a language model's float16 cache, one block of keys at a time, with a running softmax.

The heads that share keys and values are rows of one problem, so a block is read once for all of them. Hidden blocks
are skipped. With few rows, tasks split the keys between them. A second launch merges what they found, and divides.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright import ops
from tilewright.dtype import FLOAT16, FLOAT32, UINT8
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, Load, as_dim, as_index, const, maximum, minimum, ramp, select
from tilewright.ir.expr import address
from tilewright.ir.intrinsics import across_lanes, multiply_add, prefetch
from tilewright.ir.passes.approximate import exp_of_nonpositive
from tilewright.ir.shapes import ceil_div, is_one, product, unravel
from tilewright.ir.stmt import Loop
from tilewright.kernels.attention import Attention, element, shift
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.machine import TILED, Machine, parallel_loops, share
from tilewright.kernels.cpu.packing import transposed
from tilewright.kernels.cpu.tile import CACHE_LINE, Tile
from tilewright.kernels.fused import Fused
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import broadcast_indices

_KEYS = 64
"""In a block."""
_MOST_ROWS = 256
"""Of a task, whose queries and sums stay in the second cache."""
_FEW_ROWS = 12
"""With more, it pays to stage each block in float32."""
_VECTORS = 4
_LINE = CACHE_LINE // FLOAT16.bytes


def applies(fused: Fused, machine: Machine) -> bool:
    if fused.op is not ops.attention or not fused.attrs.get("skips_hidden") or fused.dtype is not FLOAT16:
        return False
    attention, lanes = Attention(fused), machine.lanes(FLOAT32)
    are_shared = all(len(x.shape) > 2 and is_one(x.shape[-3]) for x in (attention.keys, attention.values))
    sizes = attention.keys.shape[-2], fused.shape[-1]
    is_plain = attention.bias is None and attention.fill == -math.inf and not attention.zeroes_nan_rows
    return are_shared and is_plain and all(isinstance(size, int) and size % lanes == 0 for size in sizes)


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    kernel = _Kernel(fused, machine)
    shape = [*kernel.heads, kernel.splits, kernel.rows]
    found = _Running(*(recorder.temporary(name, FLOAT32, [*shape, size]) for name, size in kernel.running.items()))
    recorder.launch(kernel.attend(found), "attention", TILED)
    recorder.launch(kernel.merge(found), "map", TILED)


@dataclass(frozen=True)
class _Running:
    """For each row: its largest score so far, and relative to that, the sums of its weights and weighted values."""

    peak: Buffer
    total: Buffer
    sums: Buffer


@dataclass(frozen=True)
class _Task:
    head: Sequence[Expr]
    first: Expr
    count: Expr
    """Of its rows."""
    queries: Buffer
    running: _Running


@dataclass(frozen=True)
class _Block:
    head: Sequence[Expr]
    start: Expr
    count: Expr


class _Kernel(Attention):
    """A row is one query of one of a `group` of heads. Rows go query by query, so neighbours see much the same keys."""

    def __init__(self, fused: Fused, machine: Machine) -> None:
        super().__init__(fused)
        self.fused, self.machine, self.lanes = fused, machine, machine.lanes(FLOAT32)
        *self.heads, self.group = fused.shape[:-2]
        self.depth, self.width = typical(self.keys.shape[-2]), typical(fused.shape[-1])
        self.rows = as_dim(self.query_count * self.group)
        # Of the heights that fit the registers, the one that wastes least on a single query.
        heights = (6, 5, 4, 3) if machine.target.registers == 32 else (3,)
        self.height = min(heights, key=lambda height: -typical(self.group) % height)
        self.blocks, self.chunks = ceil_div(self.key_count, _KEYS), ceil_div(self.rows, _MOST_ROWS)
        heads = max(typical(self.heads[-1]), 1) if self.heads else 1
        even = machine.threads // math.gcd(heads, machine.threads)
        self.splits = as_dim(select(as_index(self.chunks) > 1, 1, maximum(minimum(as_index(self.blocks), even), 1)))
        self.running = {"peak": 1, "total": self.lanes, "sums": self.width}

    def attend(self, found: _Running) -> Builder:
        b, extents, room = Builder(), [*self.heads, self.chunks, self.splits], _MOST_ROWS + self.height
        with b.parallel(product(extents)) as number:
            *head, chunk, split = unravel(number, extents)
            running = _Running(*(b.allocate(name, FLOAT32, [room, size]) for name, size in self.running.items()))
            first, count = (b.let(each) for each in share(self.rows, self.chunks, chunk))
            task = _Task(head, first, count, b.allocate("queries", FLOAT32, [room, self.depth]), running)
            self._begin(b, task)
            with b.loop(ceil_div(self.blocks - split, self.splits), "block") as block:
                self._block(b, task, (block * self.splits + split) * _KEYS)
            with b.loop(count, "row") as row:
                for name, size in self.running.items():
                    with b.loop(max(size // self.lanes, 1)) as vector, b.vectorize(min(size, self.lanes)) as lane:
                        at = vector * self.lanes + lane
                        b.store(vars(found)[name][(*head, split, first + row, at)], vars(running)[name][row, at])
        return b

    def _place(self, task: _Task, row: Expr) -> tuple[list[Expr], Expr]:
        """The head and the query. Rows past the last repeat it."""
        query, member = unravel(task.first + minimum(row, task.count - 1), [self.query_count, self.group])
        return [*task.head, member], query

    def _begin(self, b: Builder, task: _Task) -> None:
        with b.loop(ceil_div(task.count, self.height) * self.height, "row") as row:
            with b.loop(self.depth // self.lanes) as vector, b.vectorize(self.lanes) as lane:
                k = vector * self.lanes + lane
                b.store(task.queries[row, k], element(self.queries, *self._place(task, row), k) * self.query_scale)
            b.store(task.running.peak[row, 0], -math.inf)
            with b.vectorize(self.lanes) as lane:
                b.store(task.running.total[row, lane], 0)
            with b.loop(self.width // self.lanes) as vector, b.vectorize(self.lanes) as lane:
                b.store(task.running.sums[row, vector * self.lanes + lane], 0)

    def _block(self, b: Builder, task: _Task, start: Expr) -> None:
        block = _Block([*task.head, as_index(0)], start, b.let(minimum(self.key_count - start, _KEYS)))
        keys = b.allocate("keys", FLOAT32, [self.depth, _KEYS])
        values = b.allocate("values", FLOAT32, [_KEYS, self.width])
        is_few, is_staged = task.count <= _FEW_ROWS, b.variable("is_staged", const(False))
        with b.loop(ceil_div(task.count, self.height), "tile") as tile:
            top, seen = tile * self.height, b.allocate("seen", UINT8, [self.height, _KEYS])
            with b.if_(self._find_seen(b, task, top, start, seen)):
                scores = b.allocate("scores", FLOAT32, [self.height, _KEYS])
                with b.if_(is_few):
                    self._score_in_place(b, task, top, block, scores)
                with b.else_():
                    with b.if_(~is_staged):
                        self._stage(b, block, keys, values)
                        b.store(is_staged, True)
                    self._score(b, task, top, keys, scores)
                factors = self._softmax(b, task, top, scores, seen)
                with b.if_(is_few):
                    self._weigh(b, task, top, block, scores, factors, None)
                with b.else_():
                    self._weigh(b, task, top, block, scores, factors, values)

    def _find_seen(self, b: Builder, task: _Task, top: Expr, start: Expr, seen: Buffer) -> Expr:
        """Gives whether any of the tile's rows sees any key of the block."""
        with b.loop(self.height, "row") as row:
            with b.vectorize(_KEYS) as key:
                b.store(seen[row, key], 0)
            with b.vectorize(_KEYS) as key, b.if_(start + key < self.key_count):
                flag, _ = self.masks(*self._place(task, top + row), start + key)
                b.store(seen[row, key], 1 if flag is None else flag.astype(UINT8))
        flags = functools.reduce(operator.or_, (seen[row, ramp(0, 1, _KEYS)] for row in range(self.height)))
        return across_lanes("or", flags > 0)

    def _stage(self, b: Builder, block: _Block, keys: Buffer, values: Buffer) -> None:
        """Widens a block, with its keys transposed."""
        lanes = self.lanes
        with b.loop(_KEYS // lanes, "keys") as across, b.loop(self.depth // lanes, "span") as span:
            square = b.allocate("square", FLOAT32, [lanes, lanes])
            with b.unroll(lanes, "row") as row, b.vectorize(lanes) as lane:
                key = minimum(block.start + across * lanes + row, self.key_count - 1)
                b.store(square[row, lane], element(self.keys, block.head, span * lanes + lane, key))
            square = transposed(b, square, lanes)
            with b.unroll(lanes, "row") as row, b.vectorize(lanes) as lane:
                b.store(keys[span * lanes + row, across * lanes + lane], square[row, lane])
        with b.loop(block.count, "key") as key, b.unroll(self.width // lanes) as span, b.vectorize(lanes) as lane:
            column = span * lanes + lane
            b.store(values[key, column], element(self.values, block.head, block.start + key, column))

    def _score(self, b: Builder, task: _Task, top: Expr, keys: Buffer, scores: Buffer) -> None:
        tile = Tile(self.height, _VECTORS, self.lanes)
        with b.loop(_KEYS // tile.columns, "panel") as panel:
            first = panel * tile.columns
            with _sums(b, tile, self.depth) as (sums, k), micro.each_sum(b, tile) as (row, vector, lane):
                _add(
                    b, sums[row, vector, lane], task.queries[top + row, k], keys[k, first + vector * tile.lanes + lane]
                )
            with micro.each_sum(b, tile) as (row, vector, lane):
                b.store(scores[row, first + vector * tile.lanes + lane], sums[row, vector, lane])

    def _score_in_place(self, b: Builder, task: _Task, top: Expr, block: _Block, scores: Buffer) -> None:
        """The lanes run along each key, and are then added up for a vector of keys at once."""
        lanes, tile = self.lanes, Tile(self.height, 1, self.lanes)
        with b.loop(_KEYS // lanes, "keys") as across:
            partial = b.allocate("partial", FLOAT32, [self.height, lanes, lanes])
            with b.loop(lanes, "key") as number:
                key = block.start + minimum(across * lanes + number, block.count - 1)
                for line in range(0, self.depth, _LINE):
                    self._fetch(b, self.keys, [*block.head, line, key + self.splits * _KEYS])
                with _sums(b, tile, self.depth // lanes, Loop.UNROLLED) as (sums, span):
                    with micro.each_sum(b, tile) as (row, _, lane):
                        k = span * lanes + lane
                        _add(b, sums[row, 0, lane], task.queries[top + row, k], element(self.keys, block.head, k, key))
                with micro.each_sum(b, tile) as (row, _, lane):
                    b.store(partial[row, number, lane], sums[row, 0, lane])
            with b.loop(self.height, "row") as row:
                totals = _row_sums(b, b.alias("square", FLOAT32, [lanes, lanes], partial.address(row, 0, 0)), lanes)
                with b.vectorize(lanes) as lane:
                    b.store(scores[row, across * lanes + lane], totals[0, lane])

    def _weigh(
        self, b: Builder, task: _Task, top: Expr, block: _Block, weights: Buffer, factors: Buffer, staged: Buffer | None
    ) -> None:
        vectors = max(n for n in range(1, _VECTORS + 1) if self.width // self.lanes % n == 0)
        tile = Tile(self.height, vectors, self.lanes)
        with b.loop(self.width // tile.columns, "panel") as panel:
            first = panel * tile.columns
            with _sums(b, tile, block.count) as (sums, key):
                for column in range(0, 0 if staged else tile.columns, _LINE):
                    self._fetch(b, self.values, [*block.head, block.start + key + self.splits * _KEYS, first + column])
                with micro.each_sum(b, tile) as (row, vector, lane):
                    at = first + vector * tile.lanes + lane
                    value = staged[key, at] if staged else element(self.values, block.head, block.start + key, at)
                    _add(b, sums[row, vector, lane], weights[row, key], value)
            with micro.each_sum(b, tile) as (row, vector, lane):
                total = task.running.sums[top + row, first + vector * tile.lanes + lane]
                b.store(total, multiply_add(total, factors[row], sums[row, vector, lane]))

    @staticmethod
    def _fetch(b: Builder, operand: Operand, indices: Sequence[Dim]) -> None:
        """An element that may lie past the end, if it is one load."""
        place = operand[broadcast_indices(operand.shape, indices)]
        if isinstance(place, Load) and not place.index.is_data:
            b.evaluate(prefetch(address(place.buffer, place.index)))

    def _softmax(self, b: Builder, task: _Task, top: Expr, scores: Buffer, seen: Buffer) -> Buffer:
        """Turns products into weights. Gives for each row the factor by which its earlier sums shrink."""
        factors, shifts = b.allocate("factors", FLOAT32, [self.height]), b.allocate("shifts", FLOAT32, [self.height])
        spans = range(0, _KEYS, self.lanes)
        with b.loop(self.height, "row") as row:
            old, largest = b.let(task.running.peak[top + row, 0]), b.allocate("largest", FLOAT32, [self.lanes])
            with b.vectorize(self.lanes) as lane:
                for key in (span + lane for span in spans):
                    b.store(
                        scores[row, key], self.score(scores[row, key], self.product_scale, seen[row, key] > 0, None)
                    )
                b.store(largest[lane], functools.reduce(_larger, (scores[row, span + lane] for span in spans), old))
            for bit in (1 << n for n in range(self.lanes.bit_length() - 1)):
                other = b.allocate("largest", FLOAT32, [self.lanes])
                with b.vectorize(self.lanes) as lane:
                    b.store(other[lane], _larger(largest[lane], largest[lane ^ bit]))
                largest = other
            b.store(task.running.peak[top + row, 0], largest[0])
            b.store(shifts[row], shift(largest[0]))
            b.store(factors[row], exp_of_nonpositive(old - shifts[row]))
        with b.loop(self.height, "row") as row, b.vectorize(self.lanes) as lane:
            weights = [b.let(exp_of_nonpositive(scores[row, span + lane] - shifts[row])) for span in spans]
            for span, weight in zip(spans, weights, strict=True):
                b.store(scores[row, span + lane], weight)
            total = task.running.total[top + row, lane]
            b.store(total, multiply_add(total, factors[row], functools.reduce(operator.add, weights)))
        return factors

    def merge(self, found: _Running) -> Builder:
        b = Builder()
        with parallel_loops(b, [*self.heads, self.rows], self.machine, self.width) as (*head, row):
            peak, total = b.variable("peak", const(-math.inf, FLOAT32)), b.variable("total", const(0, FLOAT32))
            factors = b.allocate("factors", FLOAT32, [self.machine.threads])
            with b.loop(self.splits, "split") as split:
                b.store(peak, _larger(peak, found.peak[(*head, split, row, 0)]))
            with b.loop(self.splits, "split") as split:
                b.store(factors[split], exp_of_nonpositive(found.peak[(*head, split, row, 0)] - shift(peak)))
                weights = across_lanes("add", found.total[(*head, split, row, ramp(0, 1, self.lanes))])
                b.store(total, total + weights * factors[split])
            inverse, (query, member) = b.let(1.0 / self.divisor(total)), unravel(row, [self.query_count, self.group])
            with b.loop(self.width // self.lanes, "span") as span, b.vectorize(self.lanes) as lane:
                column, weighted = span * self.lanes + lane, b.variable("weighted", const(0, FLOAT32))
                with b.loop(self.splits, "split") as split:
                    b.store(weighted, weighted + found.sums[(*head, split, row, column)] * factors[split])
                self.fused.store(b, [*head, member, query, column], weighted * inverse)
        return b


def _larger(peak: Expr, score: Expr) -> Expr:
    """A NaN need not win: it makes its own weight NaN, and so the total."""
    return select(score > peak, score, peak)


@contextlib.contextmanager
def _sums(b: Builder, tile: Tile, steps: Dim, kind: Loop = Loop.SERIAL) -> Iterator[tuple[Buffer, Expr]]:
    """Zeros, and a loop that adds to them. It is too short to need blocks."""
    sums = b.allocate("sums", FLOAT32, [tile.rows, tile.vectors, tile.lanes])
    with micro.each_sum(b, tile) as at:
        b.store(sums[at], 0)
    with b.loop(steps, "k", kind) as step:
        yield sums, step


def _add(b: Builder, total: Expr, left: Expr, right: Expr) -> None:
    b.store(total, multiply_add(left, right, total))


def _row_sums(b: Builder, square: Buffer, lanes: int) -> Buffer:
    """As one row. Each round adds the halves of two rows, and so makes one of them."""
    for half in (lanes >> n for n in range(1, lanes.bit_length())):
        folded = b.allocate("folded", FLOAT32, [half, lanes])
        for row in range(half):
            with b.vectorize(lanes) as lane:
                own, other = (
                    select((lane & half).equal(0), square[row, at], square[row + half, at])
                    for at in (lane, lane ^ half)
                )
                b.store(folded[row, lane], own + other)
        square = folded
    return square
