"""The tiled kernel that matrix products and convolutions share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from tilewright import ops
from tilewright.graph import Value
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, Loop, Scope, as_dim, as_index, minimum
from tilewright.ir.intrinsics import barrier
from tilewright.ir.shapes import ceil_div, is_static, product, ravel, round_up, unravel
from tilewright.ir.summation import CONTRACTION, blocked
from tilewright.kernels.fused import Fused, Store, store_into
from tilewright.kernels.gemm import Gemm, is_contraction
from tilewright.kernels.gpu import grid, tiles
from tilewright.kernels.gpu.factors import Factors
from tilewright.kernels.gpu.matrix_cores import choose_multiplier
from tilewright.kernels.gpu.staging import LANES, Matrix, Multiplier, Patch, Transfer, Window, storing_vector
from tilewright.kernels.gpu.tiles import Problem, Tile
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import accumulator
from tilewright.target import GpuTarget

_TILES_OFFERED = 200


def applies(fused: Fused, target: GpuTarget) -> bool:
    return is_contraction(fused) and tiles.has_room(target, Multiplier(accumulator(fused.dtype)))


def _multiplier(gemm: Gemm, factors: Factors, target: GpuTarget) -> Multiplier:
    dtypes = gemm.left.operand.dtype, gemm.right.operand.dtype
    sizes = [typical(size) for size in (factors.rows, gemm.columns, factors.depth)]
    best = choose_multiplier(target, dtypes, gemm.dtype, sizes)
    return best if tiles.has_room(target, best) else Multiplier(accumulator(gemm.dtype))


def candidates(gemm: Gemm, factors: Factors, target: GpuTarget) -> list[Tile]:
    """The tiles that should be fastest, best first."""
    result = (product(gemm.batch), factors.rows, gemm.columns)
    batch, rows, columns, depth = (max(1, typical(size)) for size in (*result, factors.depth))
    first = [as_index(0)] * len(gemm.batch)
    left, right = (grid.vector_width(x.run, x.dtype, LANES) for x in (factors.left(first), factors.right(first)))
    right, multiplier = LANES if factors.packs_right else right, _multiplier(gemm, factors, target)
    problem = Problem(batch, rows, columns, depth, multiplier, left, right, may_split=is_static(result))
    return tiles.candidates(problem, target, _TILES_OFFERED)


def build(fused: Fused, recorder: Recorder, target: GpuTarget, launches: Dim = 1) -> None:
    """`launches` is 0 in a run that another kernel serves. It can vary only where the result's shape does."""
    gemm, dtype = Gemm(fused), accumulator(fused.dtype)
    factors = Factors(gemm)
    tile, shape = recorder.choose(candidates(gemm, factors, target)), (*gemm.batch, factors.rows, gemm.columns)

    def store(b: Builder, at: Sequence[Expr], total: Expr) -> None:
        gemm.store(b, at[:-2], unravel(at[-2], gemm.rows), at[-1], total)

    if tile.splits == 1:
        _multiply(recorder, target, gemm, factors, tile, lambda b, at, total: store(b, at[1:], total), launches)
        return
    partials = recorder.temporary("partials", dtype, (tile.splits, *shape))
    _multiply(recorder, target, gemm, factors, tile, functools.partial(store_into, partials), launches)
    b, width = Builder(), grid.vector_width(gemm.columns, dtype, LANES)
    with grid.each_thread(b, target, as_dim(product(shape) // width)) as number, b.vectorize(width) as lane:
        at = unravel(number * width + lane, shape)
        store(b, at, _sum(tile.splits, lambda split: partials[(split, *at)]))
    recorder.launch(b, gemm.name)


def _sum(count: int, term: Callable[[int], Expr]) -> Expr:
    return functools.reduce(lambda total, n: total + term(n), range(1, count), term(0))


def _multiply(
    recorder: Recorder, target: GpuTarget, gemm: Gemm, factors: Factors, tile: Tile, store: Store, launches: Dim
) -> None:
    """`store` takes the indices (split, *batch, row, column)."""
    multiplier = _multiplier(gemm, factors, target)
    b, steps = Builder(), as_dim(ceil_div(factors.depth, tile.depth * tile.splits))
    counts = [*gemm.batch, tile.splits, ceil_div(factors.rows, tile.rows), ceil_div(gemm.columns, tile.columns)]
    with grid.blocks(b, target, product([*counts, launches]), tile.threads) as (block, thread):
        *batch, split, row_tile, column_tile = unravel(block, counts)
        first_row, first_column = row_tile * tile.rows, column_tile * tile.columns
        number, member = unravel(thread, [tile.slices, tile.down * tile.across])
        patch = multiplier.patch(member, tile.down, tile.across, tile.thread_rows, tile.thread_vectors)
        shared = b.allocate("tiles", multiplier.dtype, [int(tile.shared_elements(multiplier))], Scope.SHARED)
        by_columns = multiplier.right_by_columns
        left_window = Window(shared, 0, tile.depth + multiplier.vector)
        stride = (tile.depth if by_columns else tile.columns) + multiplier.vector
        right_window = Window(shared, tile.rows * left_window.stride, stride, by_columns)
        if factors.packs_right:
            right = _packed(recorder, gemm, factors, tile, batch, by_columns)
        else:
            right = factors.right(batch)
        lefts = Transfer(b, thread, tile.threads, factors.left(batch), (tile.rows, tile.depth), left_window)
        rights = Transfer(b, thread, tile.threads, right, (tile.depth, tile.columns), right_window)
        sums = patch.zeros(b, "sums", accumulator(gemm.dtype))

        kind = Loop.ROLLED if target.kind == "rocm" else Loop.SERIAL  # AMD's compiler would unroll it, and spill

        # Each turn loads one step's operands while it multiplies those of the step before. A second copy in shared
        # memory would save a barrier, but is no faster than twice the depth in one.
        carried = blocked(b, sums, ceil_div(factors.depth, tile.slice_depth), CONTRACTION.in_steps_of(tile.slice_depth))
        with carried as end_step, b.loop(steps + 1, "step", kind) as step:
            with b.if_(step < steps):
                first = (split * steps + step) * tile.depth
                lefts.fetch([first_row, first])
                rights.fetch([first, first_column])
            with b.if_(step > 0), b.unroll(tile.slice_depth // multiplier.depth, "part") as part:
                patch.multiply(b, sums, left_window, right_window, number * tile.slice_depth + part * multiplier.depth)
            end_step(step)
            b.evaluate(barrier())
            with b.if_(step < steps):
                lefts.stash()
                rights.stash()
            b.evaluate(barrier())

        with _results(b, tile, thread, patch, sums, shared) as (row, column, total):
            place, shape = (first_row + row, first_column + column), (factors.rows, gemm.columns)
            with storing_vector(b, place, shape, row < tile.rows) as (inner, at, lane):
                store(inner, [split, *batch, *at], total(lane))
    recorder.launch(b, gemm.name)


@contextlib.contextmanager
def _results(
    b: Builder, tile: Tile, thread: Expr, patch: Patch, sums: Buffer, shared: Buffer
) -> Iterator[tuple[Expr, Expr, Callable[[Expr], Expr]]]:
    """Each vector that this thread stores: its row, which may be past the tile, its column, and each lane's sum."""
    if tile.slices == 1:
        with patch.each(b) as (row, vector):
            yield patch.row(row), patch.column(vector), lambda lane: sums[row, vector, lane]
        return

    def window(number: Dim) -> Window:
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


def _packed(
    recorder: Recorder, gemm: Gemm, factors: Factors, tile: Tile, batch: Sequence[Expr], by_columns: bool
) -> Matrix:
    """Constant weights in whole tiles, each of which lies together, as it will in shared memory."""
    depth, columns = round_up(factors.depth, tile.depth * tile.splits), round_up(gemm.columns, tile.columns)

    def pack(weights: Value) -> Value:
        widths = ((0, 0), (0, depth - factors.depth), (0, columns - gemm.columns))
        matrices = factors.arrange(weights)
        whole = ops.pad(matrices, widths=widths) if any(after for _, after in widths) else matrices
        panels = ops.reshape(whole, shape=(-1, depth, columns // tile.columns, tile.columns))
        steps = (-1, depth // tile.depth, tile.depth, tile.columns)
        by_rows = ops.reshape(ops.transpose(panels, axes=(0, 2, 1, 3)), shape=steps)
        return ops.transpose(by_rows, axes=(0, 1, 3, 2)) if by_columns else by_rows

    packed, number = recorder.prepared(gemm.right.operand, pack), ravel(gemm.matrix(batch), gemm.matrices)

    def element(k: Expr, column: Expr) -> Expr:
        panel = number * (columns // tile.columns) + column // tile.columns
        within = k % tile.depth, column % tile.columns
        return packed[(panel, k // tile.depth, *(reversed(within) if by_columns else within))]

    along, run = (0, tile.depth) if by_columns else (1, tile.columns)
    return Matrix(element, packed.dtype, (depth, columns), along, run)
