"""What the tiled kernels are made of: windows of matrices in shared memory, and their product in registers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from tilewright.dtype import DType
from tilewright.ir import Buffer, Builder, Dim, Expr, Scope, Var, as_index, cast, const, if_then_else, minimum
from tilewright.ir.shapes import ceil_div, is_one, unravel
from tilewright.ir.stmt import Block, If, Stmt, Store
from tilewright.ir.traverse import rewrite_statements
from tilewright.kernels.gpu import grid
from tilewright.kernels.operand import Operand
from tilewright.kernels.reductions import FAR, load_steps
from tilewright.ops.rules import broadcast_indices

LANES = 4
"""Elements in one access to shared memory."""


def padded(length: int, vector: int) -> int:
    """A stride of an odd number of vectors, which puts neighbouring lines in different banks."""
    return (ceil_div(length, vector) | 1) * vector


def nearest_axis(operand: Operand) -> int:
    """The axis along which the operand's elements lie closest in memory; of equals, the last."""
    axes = [Var(f"i{n}") for n in range(len(operand.shape))]
    steps = load_steps([operand[axes]], dict(zip(axes, operand.shape, strict=True)))
    return min(reversed(range(len(axes))), key=lambda n: FAR if is_one(operand.shape[n]) else steps[axes[n]])


@dataclass(frozen=True)
class Matrix:
    """Its elements lie side by side along the axis `along`, in runs of `run`. It is zero outside its `shape`."""

    element: Callable[[Expr, Expr], Expr]
    dtype: DType
    shape: tuple[Dim, Dim]
    along: int
    run: Dim


def matrix_of(operand: Operand, batch: Sequence[Expr]) -> Matrix:
    """The last two axes of an operand, whose others broadcast to those of `batch`."""
    *leading, rows, columns = operand.shape
    along = 0 if nearest_axis(operand) == len(leading) else 1
    at = broadcast_indices(leading, batch)
    return Matrix(lambda i, j: operand[(*at, i, j)], operand.dtype, (rows, columns), along, (rows, columns)[along])


@dataclass(frozen=True)
class Window:
    """A part of a shared buffer, which holds a matrix by rows or `by_columns`."""

    buffer: Buffer
    start: Dim
    stride: int
    by_columns: bool = False

    def __getitem__(self, at: Sequence[Dim]) -> Expr:
        line, place = reversed(at) if self.by_columns else at
        return self.buffer[self.start + line * self.stride + place]


class Transfer:
    """Moves a part of a matrix to shared memory, in two halves so that other work can hide the wait between them."""

    def __init__(
        self, b: Builder, thread: Expr, threads: int, matrix: Matrix, shape: tuple[int, int], window: Window
    ) -> None:
        self._b, self._thread, self._threads, self._matrix, self._window = b, thread, threads, matrix, window
        self._width = math.gcd(grid.vector_width(matrix.run, matrix.dtype, LANES), shape[matrix.along])
        vectors, lines = shape[matrix.along] // self._width, shape[1 - matrix.along]
        # To transpose, neighbours take different lines, and so write to different banks.
        transposes = (matrix.along == 0) != window.by_columns
        together = math.gcd(vectors, 2 * LANES // self._width) if transposes else vectors
        self._items = (vectors // together, lines, together)
        self._held = b.allocate("held", matrix.dtype, [ceil_div(vectors * lines, threads), self._width])

    def fetch(self, origin: Sequence[Dim]) -> None:
        matrix = self._matrix
        with self._each_element() as (held, first, at):
            inside = [start + offset < size for start, offset, size in zip(origin, first, matrix.shape, strict=True)]
            element = matrix.element(origin[0] + at[0], origin[1] + at[1])
            self._b.store(held, if_then_else(inside[0] & inside[1], element, const(0, matrix.dtype)))

    def stash(self, factor: float = 1) -> None:
        with self._each_element() as (held, _, at):
            element = cast(held, self._window.buffer.dtype)
            self._b.store(self._window[at], element if factor == 1 else element * factor)

    @contextlib.contextmanager
    def _each_element(self) -> Iterator[tuple[Expr, Sequence[Expr], Sequence[Expr]]]:
        """Gives the register, and the place in the window of the vector's first element and of this one."""
        b, order = self._b, 1 if self._matrix.along == 1 else -1
        with b.unroll(int(self._held.shape[0]), "turn") as turn:  # type: ignore[arg-type]
            item = turn * self._threads + self._thread
            with b.if_(item < math.prod(self._items)), b.vectorize(self._width) as lane:
                group, line, vector = unravel(item, self._items)
                first = (group * self._items[2] + vector) * self._width
                yield self._held[turn, lane], (line, first)[::order], (line, first + lane)[::order]


@dataclass(frozen=True)
class Patch:
    """One thread's part of a tile of sums. `down` by `across` threads each hold `rows` by `vectors` vectors.

    The parts interleave, so that threads side by side read shared memory without conflict.
    """

    thread: Expr
    down: int
    across: int
    rows: int
    vectors: int

    @property
    def position(self) -> tuple[Expr, Expr]:
        """Pairs of threads lie one above the other: NVIDIA's GPUs then serve twice the lanes in a cycle."""
        pair = min(self.down, 2)
        high, column, low = unravel(self.thread, [self.down // pair, self.across, pair])
        return high * pair + low, column

    def row(self, number: Dim) -> Expr:
        return as_index(number * self.down + self.position[0])

    def column(self, vector: Dim) -> Expr:
        """Of the vector's first lane."""
        return as_index((vector * self.across + self.position[1]) * LANES)

    @contextlib.contextmanager
    def each(self, b: Builder) -> Iterator[tuple[Expr, Expr]]:
        with b.unroll(self.rows, "row") as row, b.unroll(self.vectors, "vector") as vector:
            yield row, vector

    def zeros(self, b: Builder, name: str, dtype: DType) -> Buffer:
        sums = b.allocate(name, dtype, [self.rows, self.vectors, LANES])
        with self.each(b) as (row, vector), b.vectorize(LANES) as lane:
            b.store(sums[row, vector, lane], 0)
        return sums

    def multiply(self, b: Builder, sums: Buffer, left: Window, right: Window, first: Dim) -> None:
        """Adds as many terms as its `Multiplier` takes at once, from `first` on."""
        lefts = b.allocate("lefts", sums.dtype, [self.rows, LANES])
        with b.unroll(self.rows, "row") as row, b.vectorize(LANES) as k:
            b.store(lefts[row, k], left[self.row(row), first + k])
        with b.unroll(LANES, "k") as k:
            rights = b.allocate("rights", sums.dtype, [self.vectors, LANES])
            with b.unroll(self.vectors, "vector") as vector, b.vectorize(LANES) as lane:
                b.store(rights[vector, lane], right[first + k, self.column(vector) + lane])
            with self.each(b) as (row, vector), b.vectorize(LANES) as lane:
                b.store(sums[row, vector, lane], lefts[row, k] * rights[vector, lane] + sums[row, vector, lane])


@dataclass(frozen=True)
class Multiplier:
    """How a block multiplies windows of `dtype`. Here each thread does so by itself."""

    dtype: DType

    depth: ClassVar[int] = LANES
    """The terms that a patch adds at once."""
    right_by_columns: ClassVar[bool] = False

    @property
    def vector(self) -> int:
        """The elements that a window's lines are aligned to."""
        return LANES

    @property
    def least(self) -> tuple[int, int, int]:
        """What a patch's `down`, `across` and `vectors` must be multiples of."""
        return 1, 1, 1

    def patch(self, thread: Expr, down: int, across: int, rows: int, vectors: int) -> Patch:
        return Patch(thread, down, across, rows, vectors)


@contextlib.contextmanager
def storing_vector(
    b: Builder, place: tuple[Expr, Expr], shape: tuple[Dim, Dim], wanted: Expr | bool = True
) -> Iterator[tuple[Builder, list[Expr], Expr]]:
    """For the vector at `place`, which may overhang a matrix: gives a builder, a lane's indices, and that lane.

    The indices are kept in range and only the stores are guarded, so what an epilogue loads for several vectors can all
    be under way at once.
    """
    width, inner = grid.dividing_width(shape[1], LANES), Builder()
    with b.unroll(LANES // width, "part") as part, b.vectorize(width) as lane:
        row, column = place[0], place[1] + part * width
        yield inner, [minimum(row, shape[0] - 1), minimum(column, shape[1] - width) + lane], part * width + lane

        def guard(stmt: Stmt) -> Block:
            visible = isinstance(stmt, Store) and stmt.buffer.scope is Scope.GLOBAL
            return (If((row < shape[0]) & (column < shape[1]) & wanted, (stmt,)),) if visible else (stmt,)

        b.emit(*rewrite_statements(inner.block(), guard))
