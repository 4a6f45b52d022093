"""The fragments of a hand-written schedule (`te/fragments.py`), as each thread's registers and instructions.

Where the target has no matrix instruction for them, each thread holds both factors whole, and sums its share plainly.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error
from tilewright.ir import (
    Buffer,
    Builder,
    Expr,
    Function,
    Loop,
    Scope,
    as_index,
    cast,
    const,
    if_then_else,
    intrinsics,
    prove,
)
from tilewright.ir.expr import Access, Address, Call, address, load
from tilewright.ir.gpu import multiply_fragments, run_of, split_launch
from tilewright.ir.shapes import ceil_div, unravel
from tilewright.ir.stmt import Allocate, Block, Evaluate, Stmt, Store
from tilewright.ir.traverse import block_nodes, rewrite_statements, statements
from tilewright.kernels.nvidia.instructions import load_matrices
from tilewright.matrix_instructions import Digit, MatrixInstruction, Share
from tilewright.target import GpuTarget, Target
from tilewright.te.fragments import WARP_SIZE, Action, FragmentCall, Shape, calls_in

_WORD = as_dtype("uint32")
_CHUNK = 8
"""The 16-bit elements in a row of one of `ldmatrix`'s matrices."""


class _Role(enum.Enum):
    LEFT = "left factor"
    RIGHT = "right factor"
    SUMS = "accumulator"

    def sides(self, shape: Shape) -> tuple[int, int]:
        m, n, k = shape
        return {_Role.LEFT: (m, k), _Role.RIGHT: (k, n), _Role.SUMS: (m, n)}[self]


@dataclass(frozen=True)
class _Held:
    """A buffer of fragments. Each is cut into blocks, padded with zeros, of which a thread holds its `share`."""

    source: Buffer
    role: _Role
    shape: Shape
    block: tuple[int, int]
    share: Share
    grid: tuple[int, int, int]
    """A fragment's blocks down and across, and the registers of a block."""
    registers: Buffer
    """By fragment, and then by `grid`."""

    @property
    def sides(self) -> tuple[int, int]:
        return self.role.sides(self.shape)

    @property
    def packing(self) -> int:
        return self.share.elements // self.grid[2]

    @property
    def is_padded(self) -> bool:
        return any(side % part for side, part in zip(self.sides, self.block, strict=True))

    def number(self, data: Expr, further: Expr) -> Expr:
        assert isinstance(data, Address)
        return data.index // (self.sides[0] * self.sides[1]) + further

    def place(self, lane: Expr, down: Expr, across: Expr, element: Expr) -> tuple[Expr, Expr]:
        """The row and the column of a thread's element."""
        row, column = down * self.block[0], across * self.block[1]
        for number, digits in ((lane, self.share.lane), (element, self.share.element)):
            for digit in digits:
                step, number = number % digit.values, number // digit.values
                row, column = row + step * digit.rows, column + step * digit.columns
        return row, column

    def holds(self, row: Expr, column: Expr) -> Expr:
        return (row < self.sides[0]) & (column < self.sides[1]) if self.is_padded else const(True)

    @contextmanager
    def each_register(self, b: Builder) -> Iterator[Sequence[Expr]]:
        is_whole = self.share.elements == self.sides[0] * self.sides[1]
        with b.loops(self.grid, "r", Loop.ROLLED if is_whole else Loop.UNROLLED) as point:
            yield point


def expand_fragments(name: str, body: Block, target: Target) -> Block:
    """A kernel's body, with its thread loops, in which no fragment is left."""
    calls = calls_in(body)
    if not calls:
        return body
    if not isinstance(target, GpuTarget):
        raise Error(f"'{name}' uses the fragments of tensor cores, so it must be built for a GPU")
    threads = split_launch(Function(name, (), body))[0].get("threadIdx.x")
    if threads is None or not prove((threads.extent % WARP_SIZE).equal(0)):
        found = 1 if threads is None else threads.extent
        raise Error(f"'{name}' uses fragments, so its threadIdx.x must count whole warps of {WARP_SIZE}, not {found}")
    expansion = _Expansion(calls, threads.var % WARP_SIZE, target)
    expanded = rewrite_statements(body, expansion.statement)
    touched = [node.buffer for node in block_nodes(expanded) if isinstance(node, Access)]
    for buffer in touched + [stmt.buffer for stmt in statements(expanded) if isinstance(stmt, Store)]:
        if buffer in expansion.held:
            raise Error(f"'{buffer.name}' holds fragments, so each stage that writes or reads it must be tensorized")
    return expanded


def _buffer(operand: Expr) -> Buffer:
    assert isinstance(operand, Address)
    return operand.buffer


def _intrinsic(node: Call) -> FragmentCall:
    assert isinstance(node.intrinsic, FragmentCall)
    return node.intrinsic


class _Expansion:
    def __init__(self, calls: Sequence[Call], lane: Expr, target: GpuTarget) -> None:
        self.lane, self.calls = lane, set(calls)
        shapes: dict[Buffer, Shape] = {}
        for node in calls:
            buffer, shape = _buffer(node.operands[0]), _intrinsic(node).shape
            if shape and shapes.setdefault(buffer, shape) != shape:
                raise Error(f"'{buffer.name}' is used with the shapes {shapes[buffer]} and {shape}")
        products = [
            list(map(_buffer, node.operands[::2])) for node in calls if _intrinsic(node).action is Action.MULTIPLY
        ]
        roles: dict[Buffer, _Role] = {}
        for buffers in products:
            _check_product(buffers, shapes)
            for buffer, role in zip(buffers, (_Role.SUMS, _Role.LEFT, _Role.RIGHT, _Role.SUMS), strict=True):
                if roles.setdefault(buffer, role) is not role:
                    raise Error(f"'{buffer.name}' is used both as {roles[buffer].value} and as {role.value}")
                shapes.setdefault(buffer, shapes[buffers[1]])
        self.instruction = _instruction({(left.dtype, right.dtype) for _, left, right, _ in products}, target)
        self.held = {buffer: self._hold(buffer, roles.get(buffer, _Role.SUMS), shapes[buffer]) for buffer in shapes}

    def _hold(self, buffer: Buffer, role: _Role, shape: Shape) -> _Held:
        if buffer.scope is not Scope.LOCAL:
            raise Error(
                f"'{buffer.name}' is used as fragments, so it needs a wmma scope, and compute_at inside the kernel"
            )
        sides, instruction, dtype = role.sides(shape), self.instruction, buffer.dtype
        if instruction is not None:
            assert instruction.factor_shares is not None
            block = role.sides((instruction.rows, instruction.columns, instruction.depth))
            share = dict(zip(_Role, (*instruction.factor_shares, instruction.sums_share), strict=True))[role]
        elif role is _Role.SUMS:
            block, share = (4, 8), Share((Digit(8, columns=1), Digit(4, rows=1)))
        else:
            block, share = sides, Share(element=(Digit(sides[1], columns=1), Digit(sides[0], rows=1)))
        count = share.elements
        if role is _Role.SUMS:
            dtype = _sum_type(dtype)
        elif instruction is not None:
            dtype, count = _WORD, count * dtype.bits // _WORD.bits
        fragments = buffer.span // math.prod(sides)
        if not (isinstance(fragments, int) and fragments):
            raise Error(f"'{buffer.name}' has {buffer.span} elements, which is no number of fragments of {sides}")
        grid = ceil_div(sides[0], block[0]), ceil_div(sides[1], block[1]), count
        registers = Buffer(buffer.name, dtype, [fragments, *grid], scope=Scope.LOCAL)
        return _Held(buffer, role, shape, block, share, grid, registers)

    def statement(self, stmt: Stmt) -> Block:
        if isinstance(stmt, Allocate) and stmt.buffer in self.held:
            return (Allocate(self.held[stmt.buffer].registers),)
        if not (isinstance(stmt, Evaluate) and isinstance(stmt.value, Call) and stmt.value in self.calls):
            return (stmt,)
        b, intrinsic, operands = Builder(), _intrinsic(stmt.value), stmt.value.operands
        held = self.held[_buffer(operands[0])]
        number = held.number(*operands[:2])
        if intrinsic.action is Action.MULTIPLY:
            self._multiply(b, operands)
        elif intrinsic.action is Action.FILL:
            self._write(b, held, number, lambda row, column: cast(operands[2], held.source.dtype))
        else:
            matrix = _Matrix(operands[2], operands[3], intrinsic.column_major)
            if matrix.buffer.dtype != held.source.dtype:
                raise Error(
                    f"'{held.source.name}' holds {held.source.dtype}, but '{matrix.buffer.name}' {matrix.buffer.dtype}"
                )
            (self._load if intrinsic.action is Action.LOAD else self._store)(b, held, number, matrix)
        return b.block()

    def _write(self, b: Builder, held: _Held, number: Expr, value: Callable[[Expr, Expr], Expr]) -> None:
        with held.each_register(b) as (down, across, register):
            places = [held.place(self.lane, down, across, register * held.packing + n) for n in range(held.packing)]
            values = [if_then_else(held.holds(*at), value(*at), const(0, held.source.dtype)) for at in places]
            stored = _word(values) if held.packing > 1 else cast(values[0], held.registers.dtype)
            b.store(held.registers[number, down, across, register], stored)

    def _load(self, b: Builder, held: _Held, number: Expr, matrix: _Matrix) -> None:
        shape, count = held.grid, math.prod(held.grid)
        if held.packing != 2 or held.is_padded or count % 4 or not matrix.has_shared_chunks:
            self._write(b, held, number, matrix.element)
            return
        # Each register of the warp is one of ldmatrix's matrices, whose rows eight lanes name.
        transposed = matrix.column_major == (held.role is _Role.LEFT)
        for first in range(0, count, 4):
            down, across, register = unravel(self.lane // _CHUNK + first, shape)
            corner = matrix.index(*held.place(as_index(0), down, across, register * 2))
            chunk = address(matrix.buffer, corner + self.lane % _CHUNK * matrix.stride)
            words = run_of(held.registers, number, *unravel(as_index(first), shape), count=4)
            b.store(words, load_matrices(chunk, transposed=transposed))

    def _store(self, b: Builder, held: _Held, number: Expr, matrix: _Matrix) -> None:
        if held.role is not _Role.SUMS:
            raise Error(f"only an accumulator can be stored, but '{held.source.name}' is a {held.role.value}")
        with held.each_register(b) as point:
            place = held.place(self.lane, *point)
            with b.if_(held.holds(*place)):
                b.store(matrix.element(*place), cast(held.registers[(number, *point)], matrix.buffer.dtype))

    def _multiply(self, b: Builder, operands: Sequence[Expr]) -> None:
        result, left, right, sums = helds = [self.held[_buffer(data)] for data in operands[::2]]
        d, x, y, c = (held.number(*operands[2 * n : 2 * n + 2]) for n, held in enumerate(helds))
        if result is not sums or d is not c:
            with result.each_register(b) as point:
                b.store(result.registers[(d, *point)], sums.registers[(c, *point)])
        if self.instruction is None:
            _, n, depth = result.shape
            with b.loop(depth, "k") as k, result.each_register(b) as point:
                (row, column), total = result.place(self.lane, *point), result.registers[(d, *point)]
                factors = left.registers[x, 0, 0, row * depth + k], right.registers[y, 0, 0, k * n + column]
                b.store(total, total + cast(factors[0], total.dtype) * cast(factors[1], total.dtype))
            return
        with b.loops([left.grid[1], *result.grid[:2]], "block", Loop.UNROLLED) as (k, i, j):
            blocks = (result, d, i, j), (left, x, i, k), (right, y, k, j)
            runs = [run_of(held.registers, *at, 0, count=held.grid[2]) for held, *at in blocks]
            multiply_fragments(b, self.instruction, *runs)


@dataclass(frozen=True)
class _Matrix:
    """A matrix in memory."""

    start: Expr
    stride: Expr
    column_major: bool

    @property
    def buffer(self) -> Buffer:
        return _buffer(self.start)

    def index(self, row: Expr, column: Expr) -> Expr:
        major, minor = (column, row) if self.column_major else (row, column)
        return self.start.operands[0] + major * self.stride + minor

    def element(self, row: Expr, column: Expr) -> Expr:
        return load(self.buffer, self.index(row, column))

    @property
    def has_shared_chunks(self) -> bool:
        aligned = (prove((each % _CHUNK).equal(0)) for each in (self.start.operands[0], self.stride))
        return self.buffer.scope is Scope.SHARED and all(aligned)


def _sum_type(dtype: DType) -> DType:
    """Sums of 16-bit floats are rounded once, when they are stored."""
    return as_dtype("float32") if dtype.is_float and dtype.bits < 32 else dtype


def _word(parts: Sequence[Expr]) -> Expr:
    bits = parts[0].dtype.bits
    shifted = [cast(intrinsics.reinterpret(part, f"uint{bits}"), _WORD) << n * bits for n, part in enumerate(parts)]
    return functools.reduce(operator.or_, shifted)


def _check_product(buffers: Sequence[Buffer], shapes: dict[Buffer, Shape]) -> None:
    result, left, right, sums = buffers
    for factor in (left, right):
        if factor not in shapes:
            raise Error(f"'{factor.name}' is multiplied as fragments, but no intrinsic loads it. Tensorize its stage")
    if len({shapes[buffer] for buffer in buffers if buffer in shapes}) > 1:
        found = ", ".join(f"'{buffer.name}' {shapes[buffer]}" for buffer in buffers if buffer in shapes)
        raise Error(f"the fragments of a product must have one shape: {found}")
    wanted = "float32" if left.dtype.is_float else "int32"
    if left.dtype.is_float != right.dtype.is_float or {_sum_type(result.dtype), _sum_type(sums.dtype)} != {wanted}:
        raise Error(f"tensor cores can't sum products of {left.dtype} and {right.dtype} in {result.dtype}")


def _instruction(factors: set[tuple[DType, DType]], target: GpuTarget) -> MatrixInstruction | None:
    """The one that multiplies all of a kernel's fragments exactly."""
    for each in target.matrix_instructions if target.kind == "cuda" else ():
        if each.lanes == WARP_SIZE and not each.ignored_bits and factors == {(each.left, each.right)}:
            return each
    if factors:
        types = ", ".join(sorted(f"{left} by {right}" for left, right in factors))
        message = f"'{target}' has no tensor-core instruction in Tilewright for {types}, so fragments use plain sums"
        warnings.warn(message, stacklevel=2)
    return None
