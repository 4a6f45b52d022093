"""Splits vectors into lanes, since a GPU thread computes on scalars and only moves vectors.

Afterwards all buffers hold scalars, and a vector is one of: a variable, a `Pack`, an aligned load or store at a `Ramp`,
a lazy choice by a scalar condition, or an instruction's result.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from tilewright.codegen.gpu.shared import ALIGNMENT
from tilewright.dtype import INT64
from tilewright.errors import Error
from tilewright.ir import Buffer, Scope, as_dim, gpu, intrinsics
from tilewright.ir.expr import (
    Address,
    Binary,
    Broadcast,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Pack,
    Ramp,
    Select,
    Var,
    address,
    binary,
    call,
    cast,
    constant_value,
    load,
    ramp,
    select,
)
from tilewright.ir.intrinsics import extract, reinterpret
from tilewright.ir.stmt import Alias, Allocate, Block, Function, Let, Stmt, Store
from tilewright.ir.traverse import map_operands, map_statement

_ACROSS_LANES = {intrinsic: op for op, intrinsic in intrinsics.ACROSS_LANES.items()}


def split_lanes(function: Function, widest: int) -> tuple[Function, tuple[int, ...]]:
    """The function with no access wider than `widest` bytes, and the alignment that it needs of each parameter."""
    splitter = _Splitter(widest)
    promised = function.attributes.alignments
    params: list[Buffer | Var] = []
    for position, param in enumerate(function.params):
        alignment = promised[position] if position < len(promised) else ALIGNMENT
        params.append(splitter.introduce(param, alignment) if isinstance(param, Buffer) else param)
    body = splitter.block(function.body)
    needed = tuple(splitter.needed[param] if isinstance(param, Buffer) else 0 for param in params)
    return replace(function, params=tuple(params), body=body), needed


class _Splitter:
    def __init__(self, widest: int) -> None:
        self._widest = widest
        self._flat: dict[Buffer, Buffer] = {}
        self._roots: dict[Buffer, Buffer] = {}
        self._alignments: dict[Buffer, int] = {}
        self.needed: dict[Buffer, int] = {}
        self._factors: dict[Expr, int] = {}
        self._whole: dict[Expr, Expr] = {}
        self._lanes: dict[tuple[Expr, int, bool], Expr] = {}

    def introduce(self, buffer: Buffer, alignment: int, root: Buffer | None = None) -> Buffer:
        if buffer not in self._flat:
            size = as_dim(buffer.span * buffer.dtype.lanes)
            self._flat[buffer] = Buffer(buffer.name, buffer.dtype.scalar, [size], scope=(root or buffer).scope)
        flat = self._flat[buffer]
        self._roots[flat], self._alignments[flat] = root or flat, alignment
        self._need(flat, flat.dtype.bytes)
        return flat

    def _need(self, flat: Buffer, alignment: int) -> None:
        root = self._roots[flat]
        self.needed[root] = max(self.needed.get(root, 1), alignment)

    def block(self, block: Block) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt))

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        match stmt:
            case Allocate(buffer):
                yield Allocate(self.introduce(buffer, ALIGNMENT))
            case Alias(buffer, Address() as place):
                start = self.expr(place)
                assert isinstance(start, Address)
                alignment = self._alignment(start.buffer, start.index)
                yield Alias(self.introduce(buffer, alignment, self._roots[start.buffer]), start)
            case Alias(buffer):
                raise Error(f"on a GPU, '{buffer.name}' must lie within another buffer")
            case Store(buffer, index, value) if value.dtype.lanes > 1:
                yield from self._store(buffer, index, value)
            case Store(buffer, index, value):
                yield Store(self._flat[buffer], self.expr(index), self.expr(value))
            case Let(var, value):
                split = self.expr(value)
                self._factors[var] = self._factor(split)
                yield Let(var, split)
            case _:
                yield map_statement(stmt, self.expr, self.block)

    def _store(self, buffer: Buffer, index: Expr, value: Expr) -> Iterator[Stmt]:
        # All lanes are computed before any is written.
        vector = Var("v", value.dtype, is_data=True)
        yield Let(vector, self.expr(value))
        flat, width = self._flat[buffer], self._width(buffer, index)
        for first in range(0, value.dtype.lanes, width):
            lanes = _pack([extract(vector, first + lane) for lane in range(width)])
            yield Store(flat, ramp(self._position(buffer, index, first, False), 1, width), lanes)

    # Memory

    def _position(self, buffer: Buffer, index: Expr, lane: int, masked: bool) -> Expr:
        element, part = divmod(lane, buffer.dtype.lanes)
        return cast(self._lane(index, element, masked), INT64) * buffer.dtype.lanes + part

    def _width(self, buffer: Buffer, index: Expr) -> int:
        """How many lanes of the access can move at once."""
        flat = self._flat[buffer]
        contiguous = index.dtype.lanes == 1 or (isinstance(index, Ramp) and constant_value(index.stride) == 1)
        if not contiguous or flat.scope is Scope.LOCAL:
            return 1
        lanes = buffer.dtype.lanes * index.dtype.lanes
        alignment = self._alignment(flat, self._position(buffer, index, 0, False))
        width = max(1, min(lanes & -lanes, min(alignment, self._widest) // flat.dtype.bytes))
        self._need(flat, width * flat.dtype.bytes)
        return width

    def _alignment(self, flat: Buffer, position: Expr) -> int:
        return min(self._alignments[flat], self._factor(position) * flat.dtype.bytes)

    def _factor(self, node: Expr) -> int:
        """A power of two that divides the value."""
        if node not in self._factors:
            self._factors[node] = min(ALIGNMENT, self._find_factor(node)) if node.dtype.is_integer else 1
        return self._factors[node]

    def _find_factor(self, node: Expr) -> int:
        if isinstance(node, Const):
            return node.value & -node.value or ALIGNMENT
        if isinstance(node, Cast | Select):
            return min(map(self._factor, node.operands[-2:]))
        if not isinstance(node, Binary):
            return 1
        a, b = self._factor(node.a), self._factor(node.b)
        if node.op in ("add", "sub", "min", "max", "or", "xor", "mod", "floormod"):
            return min(a, b)
        if node.op == "shl":
            return a << (constant_value(node.b) or 0)
        return a * b if node.op == "mul" else max(a, b) if node.op == "and" else 1

    # Expressions

    def expr(self, node: Expr) -> Expr:
        if node not in self._whole:
            lanes = range(node.dtype.lanes)
            if len(lanes) > 1:
                self._whole[node] = _pack([self._lane(node, lane, False) for lane in lanes])
            else:
                self._whole[node] = self._scalar(node)
        return self._whole[node]

    def _scalar(self, node: Expr) -> Expr:
        if isinstance(node, Load | Address):
            position = self._position(node.buffer, node.index, 0, False)
            return (load if isinstance(node, Load) else address)(self._flat[node.buffer], position)
        if isinstance(node, Call) and node.intrinsic is intrinsics.EXTRACT:
            vector, lane = node.operands
            if isinstance(lane, Const):
                return self._lane(vector, lane.value, False)
            result = self._lane(vector, 0, False)
            for other in range(1, vector.dtype.lanes):
                result = select(self.expr(lane).equal(other), self._lane(vector, other, False), result)
            return result
        if isinstance(node, Call) and node.intrinsic in _ACROSS_LANES:
            lanes = [self._lane(node.operands[0], lane, False) for lane in range(node.operands[0].dtype.lanes)]
            return functools.reduce(functools.partial(binary, _ACROSS_LANES[node.intrinsic]), lanes)
        if isinstance(node, Call) and node.intrinsic in gpu.SHUFFLES:
            return _shuffle_words(node, *map(self.expr, node.operands))
        return map_operands(node, self.expr)

    def _lane(self, node: Expr, lane: int, masked: bool) -> Expr:
        """One lane's value. If it is `masked`, the other lanes' memory may be out of bounds."""
        if node.dtype.lanes == 1:
            return self.expr(node)
        key = (node, lane, masked)
        if key not in self._lanes:
            self._lanes[key] = self._find_lane(node, lane, masked)
        return self._lanes[key]

    def _find_lane(self, node: Expr, lane: int, masked: bool) -> Expr:
        if isinstance(node, Broadcast | Pack):
            return self.expr(node.operands[lane if isinstance(node, Pack) else 0])
        if isinstance(node, Ramp):
            return self.expr(node.base) + self.expr(node.stride) * lane
        if isinstance(node, Load):
            width = 1 if masked else self._width(node.buffer, node.index)
            first = self._position(node.buffer, node.index, lane - lane % width, masked)
            return extract(load(self._flat[node.buffer], ramp(first, 1, width)), lane % width)
        if isinstance(node, Select) and node.lazy and node.operands[0].dtype.lanes == 1 and not masked:
            chosen = map_operands(node, self.expr)
            return chosen.operands[lane] if isinstance(chosen, Pack) else extract(chosen, lane)
        if isinstance(node, Select) and node.lazy:
            condition = self._lane(node.operands[0], lane, masked)
            return node.rebuild([condition, *(self._lane(branch, lane, True) for branch in node.operands[1:])])
        if isinstance(node, Var) or (
            isinstance(node, Call) and node.intrinsic not in gpu.SHUFFLES and not node.intrinsic.lanewise
        ):
            return extract(map_operands(node, self.expr), lane)
        operands = [self._lane(operand, lane, masked) for operand in node.operands]
        if isinstance(node, Call) and node.intrinsic in gpu.SHUFFLES:
            return _shuffle_words(node, *operands)
        return call(node.intrinsic, node.dtype.scalar, *operands) if isinstance(node, Call) else node.rebuild(operands)


def _pack(lanes: list[Expr]) -> Expr:
    return lanes[0] if len(lanes) == 1 else Pack.intern(lanes[0].dtype.with_lanes(len(lanes)), tuple(lanes))


def _shuffle_words(node: Call, value: Expr, lane: Expr) -> Expr:
    """A shuffle of any scalar, as shuffles of 32 bits."""
    dtype, unsigned = value.dtype, f"uint{value.dtype.bits}"
    if dtype.bits == 32:
        return call(node.intrinsic, dtype, value, lane)
    bits = cast(value, unsigned) if dtype.is_bool else reinterpret(value, unsigned)
    moved = cast(call(node.intrinsic, "uint32", cast(bits, "uint32"), lane), unsigned)
    if dtype.bits == 64:
        moved = moved | cast(call(node.intrinsic, "uint32", cast(bits >> 32, "uint32"), lane), unsigned) << 32
    return cast(moved, dtype) if dtype.is_bool else reinterpret(moved, dtype)
