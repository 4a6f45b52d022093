"""The tiled kernel that matrix products and convolutions share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright import ops
from tilewright.dtype import DType
from tilewright.graph import Value
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, Loop, Scope, as_dim, as_index, minimum
from tilewright.ir.intrinsics import barrier
from tilewright.ir.shapes import Shape, ceil_div, is_static, product, round_up, unravel
from tilewright.ir.summation import CONTRACTION, blocked
from tilewright.kernels.fused import store_into
from tilewright.kernels.gpu import grid, tiles
from tilewright.kernels.gpu.staging import LANES, Matrix, Patch, Transfer, Window, storing_vector
from tilewright.kernels.gpu.tiles import Problem, Tile
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.target import GpuTarget

Store: TypeAlias = Callable[[Builder, Sequence[Expr], Expr], None]
"""Takes the indices (*batch, row, column), and the sum."""


@dataclass(frozen=True)
class Contraction:
    """result[batch, row, column] = the sum over k of left(batch)[row, k] * right(batch)[k, column]."""

    name: str
    dtype: DType
    batch: Shape
    rows: Dim
    columns: Dim
    depth: Dim
    left: Callable[[Sequence[Expr]], Matrix]
    right: Callable[[Sequence[Expr]], Matrix]
    weights: Operand
    """What `right` reads."""
    arrange: Callable[[Value], Value]
    """Rearranges constant `weights`, with operators, to the shape (matrices, depth, columns)."""
    matrix_number: Callable[[Sequence[Expr]], Expr]
    """Which of those matrices a batch takes."""
    store: Store

    @property
    def packs_weights(self) -> bool:
        return self.weights.is_constant and is_static(self.weights.shape)


def candidates(problem: Contraction, target: GpuTarget, count: int = 1) -> list[Tile]:
    """The tiles that should be fastest, best first. There are none if the target's limits leave no room for one."""
    return tiles.candidates(describe(problem), target, count)


def describe(problem: Contraction) -> Problem:
    result = (product(problem.batch), problem.rows, problem.columns)
    batch, rows, columns, depth = (max(1, typical(size)) for size in (*result, problem.depth))
    first = [as_index(0)] * len(problem.batch)
    left, right = (grid.vector_width(x.run, x.dtype, LANES) for x in (problem.left(first), problem.right(first)))
    right = LANES if problem.packs_weights else right
    return Problem(batch, rows, columns, depth, problem.dtype.bytes, left, right, may_split=is_static(result))


def build(recorder: Recorder, target: GpuTarget, problem: Contraction, tile: Tile) -> None:
    if tile.splits == 1:
        _multiply(recorder, target, problem, tile, lambda _: problem.store)
        return
    shape = (*problem.batch, problem.rows, problem.columns)
    partials = recorder.temporary("partials", problem.dtype, (tile.splits, *shape))
    _multiply(recorder, target, problem, tile, lambda n: lambda b, at, total: store_into(partials, b, (n, *at), total))
    b, width = Builder(), grid.vector_width(problem.columns, problem.dtype, LANES)
    with grid.each_thread(b, target, as_dim(product(shape) // width)) as number, b.vectorize(width) as lane:
        at = unravel(number * width + lane, shape)
        problem.store(b, at, _sum(tile.splits, lambda split: partials[(split, *at)]))
    recorder.launch(b, problem.name)


def _sum(count: int, term: Callable[[int], Expr]) -> Expr:
    return functools.reduce(lambda total, n: total + term(n), range(1, count), term(0))


def _multiply(
    recorder: Recorder, target: GpuTarget, problem: Contraction, tile: Tile, store_for: Callable[[Expr], Store]
) -> None:
    b, steps = Builder(), as_dim(ceil_div(problem.depth, tile.depth * tile.splits))
    counts = [*problem.batch, tile.splits, ceil_div(problem.rows, tile.rows), ceil_div(problem.columns, tile.columns)]
    with grid.blocks(b, target, product(counts), tile.threads) as (block, thread):
        *batch, split, row_tile, column_tile = unravel(block, counts)
        first_row, first_column = row_tile * tile.rows, column_tile * tile.columns
        number, member = unravel(thread, [tile.slices, tile.down * tile.across])
        patch = Patch(member, tile.down, tile.across, tile.thread_rows, tile.thread_vectors)
        shared = b.allocate("tiles", problem.dtype, [int(tile.shared_elements)], Scope.SHARED)
        right = _packed(recorder, problem, tile, batch) if problem.packs_weights else problem.right(batch)
        lefts = Transfer(b, thread, tile.threads, problem.left(batch), (tile.rows, tile.depth))
        rights = Transfer(b, thread, tile.threads, right, (tile.depth, tile.columns))
        sums = patch.zeros(b, "sums", problem.dtype)
        left_window = Window(shared, 0, tile.depth + LANES)
        right_window = Window(shared, tile.rows * left_window.stride, tile.columns + LANES)

        kind = Loop.ROLLED if target.kind == "rocm" else Loop.SERIAL  # AMD's compiler would unroll it, and spill

        # Each turn loads one step's operands while it multiplies those of the step before. A second copy in shared
        # memory would save a barrier, but is no faster than twice the depth in one.
        carried = blocked(b, sums, ceil_div(problem.depth, tile.slice_depth), CONTRACTION.in_steps_of(tile.slice_depth))
        with carried as end_step, b.loop(steps + 1, "step", kind) as step:
            with b.if_(step < steps):
                first = (split * steps + step) * tile.depth
                lefts.fetch([first_row, first])
                rights.fetch([first, first_column])
            with b.if_(step > 0), b.unroll(tile.slice_depth // LANES, "part") as part:
                patch.multiply(b, sums, left_window, right_window, number * tile.slice_depth + part * LANES)
            end_step(step)
            b.evaluate(barrier())
            with b.if_(step < steps):
                lefts.stash(left_window)
                rights.stash(right_window)
            b.evaluate(barrier())

        with _results(b, tile, thread, patch, sums, shared) as (row, column, total):
            place, shape = (first_row + row, first_column + column), (problem.rows, problem.columns)
            with storing_vector(b, place, shape, row < tile.rows) as (inner, at, lane):
                store_for(split)(inner, [*batch, *at], total(lane))
    recorder.launch(b, problem.name)


@contextlib.contextmanager
def _results(
    b: Builder, tile: Tile, thread: Expr, patch: Patch, sums: Buffer, shared: Buffer
) -> Iterator[tuple[Expr, Expr, Callable[[Expr], Expr]]]:
    """Each vector that this thread stores: its row, which may be past the tile, its column, and each lane's sum."""
    if tile.slices == 1:
        with patch.each(b) as (row, vector):
            yield patch.row(row), patch.column(vector), lambda lane: sums[row, vector, lane]
        return

    def window(number: Any) -> Window:
        return Window(shared, number * tile.rows * tile.columns, tile.columns)

    with patch.each(b) as (row, vector), b.vectorize(LANES) as lane:
        own = window(thread // (tile.down * tile.across))
        b.store(own[patch.row(row), patch.column(vector) + lane], sums[row, vector, lane])
    b.evaluate(barrier())
    vectors = tile.rows * tile.columns // LANES
    with b.if_(thread < vectors), b.unroll(ceil_div(vectors, tile.threads), "turn") as turn:
        first = (turn * tile.threads + thread) * LANES
        line, column = minimum(first // tile.columns, tile.rows - 1), first % tile.columns
        yield first // tile.columns, column, lambda lane: _sum(tile.slices, lambda n: window(n)[line, column + lane])


def _packed(recorder: Recorder, problem: Contraction, tile: Tile, batch: Sequence[Expr]) -> Matrix:
    """Constant weights in whole tiles, each of which lies together."""
    depth, columns = round_up(problem.depth, tile.depth * tile.splits), round_up(problem.columns, tile.columns)

    def pack(weights: Value) -> Value:
        widths = ((0, 0), (0, depth - problem.depth), (0, columns - problem.columns))
        matrices = problem.arrange(weights)
        whole = ops.pad(matrices, widths=widths) if any(after for _, after in widths) else matrices
        panels = ops.reshape(whole, shape=(-1, depth, columns // tile.columns, tile.columns))
        steps = (-1, depth // tile.depth, tile.depth, tile.columns)
        return ops.reshape(ops.transpose(panels, axes=(0, 2, 1, 3)), shape=steps)

    packed, number = recorder.prepared(problem.weights, pack), problem.matrix_number(batch)

    def element(k: Expr, column: Expr) -> Expr:
        panel = number * (columns // tile.columns) + column // tile.columns
        return packed[panel, k // tile.depth, k % tile.depth, column % tile.columns]

    return Matrix(element, packed.dtype, (depth, columns), along=1, run=tile.columns)
