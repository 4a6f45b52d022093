"""The loops around the micro-kernel that matrix products and direct convolutions share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright import ops
from tilewright.dtype import DType
from tilewright.graph import Value
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, as_dim, as_index, cast, minimum
from tilewright.ir.shapes import Shape, ceil_div, product, ravel, unravel
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.blocking import Blocking, Problem, candidates
from tilewright.kernels.cpu.machine import Machine, Spans, share
from tilewright.kernels.fused import Fused, Operand
from tilewright.te import Tensor, compute

Left: TypeAlias = Callable[[Expr, Sequence[Expr]], Expr]
"""The left operand's element at a row and a point of the depth."""


@dataclass(frozen=True)
class Rows:
    """The rows of one task: `count` from `first` on, which is at most `most`."""

    batch: Sequence[Expr]
    first: Expr
    count: Expr
    most: int


@dataclass(frozen=True)
class Contraction:
    """result[batch, row, column] = the sum over k of left[batch, row, k] * right[batch, k, column]."""

    name: str
    dtype: DType
    batch: Shape
    rows: Dim
    depth: Shape
    columns: Dim
    left: Callable[[Builder, Rows], Left]
    """Gives a task its left operand, which it may first copy to somewhere nearer."""
    right: Operand
    arrange: Callable[[Any], Any]
    """Rearranges the right operand, with operators, to the shape (*its own batch, *depth, columns)."""
    read_right: Callable[[Sequence[Expr], Sequence[Expr], Expr], Expr]
    """The same, by batch, k and column, for a right operand that is not constant."""
    right_batch: Callable[[Sequence[Expr]], Sequence[Any]]
    store: Callable[[Builder, Sequence[Expr], Expr, Expr, Expr], None]
    """Takes the batch, the row, the column and the sum."""
    costs: dict[str, Any]
    """The fields of `Problem` that only the operator knows."""
    linear_rows: bool
    """Whether rows lie at even steps, so that one pointer serves a whole tile."""


@ops.operator(ops.Kind.MOVEMENT)
def pack_columns(x: Tensor, *, depth_axes: int, vectors: int, lanes: int) -> Tensor:
    """From (*batch, *depth, columns) to (*batch, panels, *depth, vectors, lanes), the order that tiles read."""
    spans, split = Spans(x.shape[-1], lanes), x.ndim - 1 - depth_axes
    shape = (*x.shape[:split], ceil_div(spans.count, vectors), *x.shape[split:-1], vectors, lanes)
    return compute(
        shape, lambda *i: x[(*i[:split], *i[split + 1 : -2], spans.start(i[split] * vectors + i[-2]) + i[-1])]
    )


def choose(problem: Contraction, machine: Machine) -> Blocking:
    spans = Spans.of(problem.columns, machine.lanes(problem.dtype))
    sizes = (
        max(1, typical(size)) for size in (product(problem.batch), problem.rows, product(problem.depth), spans.count)
    )
    described = Problem(
        *sizes,  # type: ignore[arg-type]
        lanes=spans.width,
        element_bytes=problem.dtype.bytes,
        packs_right=not problem.right.is_constant,
        most_rows=14 if problem.linear_rows and isinstance(problem.rows, int) else 8,
        rows_vary=not isinstance(problem.rows, int),
        **problem.costs,
    )
    return candidates(described, machine)[0]


def build(fused: Fused, machine: Machine, problem: Contraction, blocking: Blocking) -> None:
    b, tile = Builder(), blocking.tile
    spans = Spans(problem.columns, tile.lanes)
    panels, row_tiles = ceil_div(spans.count, tile.vectors), ceil_div(problem.rows, tile.rows)
    row_splits = ceil_div(row_tiles, blocking.block_tiles)
    packed = _pack_weights(fused, problem, tile) if problem.right.is_constant else None

    grid = [*problem.batch, row_splits]
    grid.insert(0 if blocking.columns_first else len(grid), blocking.column_splits)
    with b.parallel(product(grid)) as task:
        at = unravel(task, grid)
        column_split = at.pop(0 if blocking.columns_first else -1)
        *batch, row_split = at
        first_panel, panel_count = share(panels, blocking.column_splits, column_split)
        first_tile, tile_count = share(row_tiles, row_splits, row_split)
        end_row = minimum((first_tile + tile_count) * tile.rows, problem.rows)
        # The last tile is moved back to fit if it can be; else its spare rows repeat the last.
        shifts = problem.linear_rows and isinstance(problem.rows, int)
        first_row = Spans(problem.rows, tile.rows).start(first_tile) if shifts else first_tile * tile.rows
        left = problem.left(b, Rows(batch, first_row, end_row - first_row, blocking.block_tiles * tile.rows))

        def compute_tile(number: Expr, panel: Expr, right: Buffer, start: Expr) -> None:
            def row_at(row: Expr) -> Expr:
                if shifts:
                    return Spans(problem.rows, tile.rows).start(first_tile + number) + row
                return minimum((first_tile + number) * tile.rows + row, problem.rows - 1)

            def finish(b: Builder, row: Expr, vector: Expr, total: Callable[[Any], Expr]) -> None:
                with spans.vector(b, panel * tile.vectors + vector) as (column, lane):
                    problem.store(b, batch, row_at(row), column, total(lane))

            def weight(k: Sequence[Expr], vector: Expr, lane: Expr) -> Expr:
                return right[start + ravel(k, problem.depth) * tile.columns + vector * tile.lanes + lane]

            streams = packed is not None and blocking.rows_inside
            depth = product(problem.depth)
            ahead = micro.stream(right, start, depth, tile, number, blocking.block_tiles) if streams else None
            sums = micro.multiply(b, tile, problem.dtype, problem.depth, lambda r, k: left(row_at(r), k), weight, ahead)
            micro.finish(b, tile, sums, finish)

        @contextlib.contextmanager
        def each_panel() -> Iterator[tuple[Expr, Buffer, Expr]]:
            with b.loop(panel_count, "panel") as offset:
                panel = first_panel + offset
                if packed is None:
                    yield panel, _pack_panel(b, problem, tile, batch, panel), as_index(0)
                else:
                    own = [*problem.right_batch(batch), panel]
                    yield panel, packed[1], ravel(own, packed[0]) * product(problem.depth) * tile.columns

        if blocking.rows_inside:
            with each_panel() as columns, b.loop(tile_count, "tile") as number:
                compute_tile(number, *columns)
        else:
            with b.loop(tile_count, "tile") as number, each_panel() as columns:
                compute_tile(number, *columns)
    fused.launch(b, problem.name, tiled=True)


def _pack_weights(fused: Fused, problem: Contraction, tile: micro.Tile) -> tuple[Shape, Buffer]:
    """How many panels there are along each axis, and their elements."""

    def pack(weights: Value) -> Value:
        arranged = problem.arrange(
            weights if weights.dtype is problem.dtype else ops.cast(weights, dtype=problem.dtype)
        )
        return pack_columns(arranged, depth_axes=len(problem.depth), vectors=tile.vectors, lanes=tile.lanes)

    buffer = fused.prepared(problem.right, pack)
    counts = buffer.shape[: -2 - len(problem.depth)]
    buffer.shape, buffer.strides = (product(buffer.shape),), (1,)
    return counts, buffer


def _pack_panel(b: Builder, problem: Contraction, tile: micro.Tile, batch: Sequence[Expr], panel: Expr) -> Buffer:
    packed = b.allocate("panel", problem.dtype, [as_dim(product(problem.depth) * tile.columns)])
    spans = Spans(problem.columns, tile.lanes)
    with b.loops(problem.depth, "k") as k, b.unroll(tile.vectors) as vector:
        start = ravel(k, problem.depth) * tile.columns + vector * tile.lanes
        if not isinstance(problem.columns, int):
            with b.vectorize(tile.lanes) as lane:
                b.store(packed[start + lane], 0)  # whatever was here could be a denormal, which is slow
        with spans.vector(b, panel * tile.vectors + vector) as (column, lane):
            b.store(packed[start + lane], cast(problem.read_right(batch, k, column), problem.dtype))
    return packed


def copy_rows(
    b: Builder, machine: Machine, dtype: DType, rows: Rows, depth: Dim, element: Callable[[Expr, Expr], Expr]
) -> Left:
    """Computes a task's block of the left operand into its own memory."""
    spans = Spans.of(depth, machine.lanes(dtype))
    block = b.allocate("block", dtype, [rows.most, depth], strides=[micro.uncrowded(depth, dtype), 1])
    with b.loop(rows.count, "row") as row, b.loop(spans.count) as span, spans.vector(b, span) as (k, _):
        b.store(block[row, k], cast(element(rows.first + row, k), dtype))
    return lambda row, k: block[row - rows.first, k[0]]
