"""A fused group as a kernel family sees it: an operator, operands to index, and somewhere to put each result.

All that was fused is behind `operand[indices]` and `store`, so a family is written for its operator alone.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tilewright import ops
from tilewright.graph import Node, Symbol, Value
from tilewright.graph.constants import constant_array, scalar_value
from tilewright.graph.fusion import Group
from tilewright.graph.layout import ALIGNMENT, Layout, Order, dense_strides
from tilewright.ir import Analyzer, Buffer, Builder, Dim, Expr, Function, Load, Var, as_dim, as_index, const
from tilewright.ir.expr import Access
from tilewright.ir.passes.guard import guarded_sizes
from tilewright.ir.polynomial import Polynomial
from tilewright.ir.shapes import Shape, is_empty, size_vars
from tilewright.ir.stmt import NO_ATTRIBUTES, Allocate, Attributes, Store
from tilewright.ir.traverse import block_nodes, statements
from tilewright.kernels.stages import stored_stages
from tilewright.ops.rules import normal_axis
from tilewright.te import Tensor, placeholder
from tilewright.te.inline import inliner


class Operand:
    """A tensor that a kernel reads. An element may be a load, or any expression of loads."""

    def __init__(
        self, dtype: Any, shape: Shape, read: Callable[[Sequence[Expr]], Expr], value: Value | None = None
    ) -> None:
        self.dtype, self.shape, self.value, self._read = dtype, shape, value, read

    @staticmethod
    def of(buffer: Buffer) -> Operand:
        return Operand(buffer.dtype, buffer.shape, lambda indices: buffer[tuple(indices)])

    def __getitem__(self, indices: Sequence[Any]) -> Expr:
        return self._read(tuple(map(as_index, indices)))

    @property
    def is_constant(self) -> bool:
        return self.value is not None and self.value.is_constant

    @property
    def is_fixed(self) -> bool:
        """Whether its elements are known when the model is compiled, so that no kernel ever writes them."""
        return self.value is not None and self.value.is_constant and not self.value.is_late

    def through(self, operators: Callable[[Tensor], Tensor]) -> Operand:
        """What some operators make of this operand, computed where it is read."""
        source = placeholder(self.shape, self.dtype)
        result = operators(source)
        return Operand(result.dtype, result.shape, functools.partial(_inline, result, {source: self}))

    def strides(self) -> tuple[Dim, ...] | None:
        """If each element is one load at a fixed step along each axis, those steps. An axis of size 1 has 0."""
        analyzer, axes = Analyzer(), [Var(f"i{n}") for n in range(len(self.shape))]
        for axis, size in zip(axes, self.shape, strict=True):
            analyzer.bind(axis, size)
        element = analyzer.simplify(self[axes])
        return linear_steps(element.index, axes, analyzer) if isinstance(element, Load) else None


def linear_steps(index: Expr, axes: Sequence[Var], analyzer: Analyzer) -> tuple[Dim, ...] | None:
    """How much an index grows with each of `axes`, if it is linear in all of them."""
    rest, steps = analyzer.polynomial(index), []
    for axis in axes:
        step, rest = rest.divide(Polynomial.of(axis))
        steps.append(step.to_expr(index.dtype))
    if any(not part.free_vars.isdisjoint(axes) for part in (*steps, *rest.atoms())):
        return None
    return tuple(map(as_dim, steps))


@dataclass(frozen=True)
class Piece:
    """A tensor to compute by its definition. An element may hold reductions."""

    shape: Shape
    order: Order
    element: Callable[[Sequence[Any]], Expr]
    store: Callable[[Builder, Sequence[Any], Expr], None]


@dataclass(frozen=True)
class Source:
    """Which of a group's inputs and outputs, counted in that order, a buffer is. `prepare` rearranges a constant."""

    slot: int
    prepare: Callable[[Value], Value] | None = None


@dataclass(frozen=True)
class Dense:
    """The start of a buffer, seen as a row-major array."""

    buffer: Buffer
    shape: Shape


@dataclass(frozen=True)
class Routine:
    """A call to a vendor's library. The last of the arrays is its result."""

    library: str
    name: str
    arrays: tuple[Dense, ...]
    options: tuple[int, ...]

    @property
    def params(self) -> tuple[Buffer, ...]:
        return tuple(array.buffer for array in self.arrays)


@dataclass(frozen=True)
class Repeated:
    """Launches that run `count` times, with `symbol` counting from zero. Only GPUs' kernels are repeated."""

    symbol: Symbol
    count: Dim
    body: tuple[Function, ...]

    @property
    def name(self) -> str:
        return self.body[-1].name

    @property
    def params(self) -> tuple[Buffer | Var, ...]:
        return tuple(param for function in self.body for param in function.params)


Launched: TypeAlias = Function | Routine | Repeated


def rewritten(launches: Sequence[Launched], change: Callable[[Function], Function]) -> list[Launched]:
    return [
        replace(each, body=tuple(map(change, each.body)))
        if isinstance(each, Repeated)
        else change(each)
        if isinstance(each, Function)
        else each
        for each in launches
    ]


@dataclass(frozen=True)
class Recipe:
    """How to run any group with the same `group_key`. A buffer with no source is a temporary."""

    family: str
    launches: tuple[Launched, ...]
    sources: dict[Buffer, Source]

    @property
    def functions(self) -> list[Function]:
        parts = (part for each in self.launches for part in (each.body if isinstance(each, Repeated) else [each]))
        return [part for part in parts if isinstance(part, Function)]


def may_need_repairs(anchor: Node) -> bool:
    """Whether it is a transposed convolution whose weights aren't known to be finite."""
    if anchor.op is not ops.conv_transpose or not anchor.output.dtype.is_float:
        return False
    w = anchor.operands[1]
    return not w.is_constant or w.is_late or not np.isfinite(constant_array(w)).all()


def group_key(group: Group, layout: Layout) -> Hashable:
    """All that a group's kernels depend on. It holds no name, so the layers of a model share their kernels."""
    numbers = {value: n for n, value in enumerate([*group.inputs, *(y for node in group.nodes for y in node.outputs)])}
    return (
        tuple((node.definition, *(numbers[x] for x in node.operands)) for node in group.nodes),
        tuple(numbers[node.output] for part in (group, group.lead) if part for node in (part.anchor, *part.epilogue)),
        tuple(
            (numbers[x], x.is_constant, x.is_late, repr(scalar_value(x)), layout.place(x).strides) for x in group.inputs
        ),
        tuple((numbers[y], layout.place(y).strides) for y in group.outputs),
        tuple(map(layout.order, group.anchor.outputs)),
        tuple(layout.place(value).alignment for value in group.inputs + group.outputs),
        may_need_repairs(group.anchor),
    )


class Fused:
    """`shape`, `dtype` and `order` are those of the anchor's (first) result.

    A family that has several ways to do the job gives them to `choose`, once, as dataclasses and the best first.
    """

    def __init__(self, group: Group, layout: Layout, choose: Callable[[Sequence[Any]], Any] | None = None) -> None:
        self._layout, self.choose = layout, choose or (lambda candidates: candidates[0])
        self._focus(group)
        self._slots = {value: slot for slot, value in enumerate(group.inputs + group.outputs)}
        self._buffers = {
            value: Buffer(
                f"{'x' if slot < len(group.inputs) else 'y'}{slot}",
                value.dtype,
                value.shape,
                layout.place(value).strides,
            )
            for value, slot in self._slots.items()
        }
        self._sources = {self._buffers[value]: Source(slot) for value, slot in self._slots.items()}
        self._alignments = {buffer: layout.place(value).alignment for value, buffer in self._buffers.items()}
        self._temporaries: list[Buffer] = []
        self._launches: list[Launched] = []
        self._elements: dict[tuple[Any, ...], Expr] = {}

    def _focus(self, group: Group) -> None:
        anchor = self.anchor = group.anchor
        self.op, self.attrs, self.has_lead = anchor.op, anchor.attrs, group.lead is not None
        self.shape, self.dtype, self.order = anchor.output.shape, anchor.output.dtype, self._layout.order(anchor.output)
        self._orders = list(map(self._layout.order, anchor.outputs))
        self.operands: list[Any] = [x and self._operand(x) for x in anchor.inputs]
        self._group = group

    def lead(self, place: Operand) -> Fused:
        """The group that leads this one, storing its result at the elements of `place`."""
        assert self._group.lead is not None
        inner = copy.copy(self)
        inner._focus(self._group.lead)
        inner._buffers = {**self._buffers, self._group.lead.outputs[0]: place}  # type: ignore[dict-item]
        return inner

    def pieces(self) -> list[Piece]:
        """The anchor by its definition: tensors to compute one after another, each by a launch."""
        anchor = self.anchor
        given: dict[Tensor | None, Operand | None] = dict(zip(anchor.definition.inputs, self.operands, strict=True))
        pieces = []
        for stage in stored_stages(anchor.definition.outputs):
            buffer = self.temporary(stage.name, stage.dtype, stage.shape)
            element = functools.partial(_inline, stage, dict(given))
            pieces.append(Piece(stage.shape, tuple(range(stage.ndim)), element, functools.partial(store_into, buffer)))
            given[stage] = Operand.of(buffer)
        for number, (tensor, order) in enumerate(zip(anchor.definition.outputs, self._orders, strict=True)):
            if self.is_wanted(number):
                element = functools.partial(_inline, tensor, given)
                pieces.append(Piece(tensor.shape, order, element, functools.partial(self.store, result=number)))
        return [piece for piece in pieces if not is_empty(piece.shape)]

    def is_wanted(self, result: int) -> bool:
        return len(self.anchor.outputs) == 1 or self.anchor.outputs[result] in self._slots

    def store(self, b: Builder, indices: Sequence[Any], value: Expr, result: int = 0) -> None:
        """Takes an element of the anchor's result through the epilogue, and writes whatever is wanted of it."""
        first = self._group.anchor.outputs[result]
        at = {first: list(map(as_index, indices))}
        known = {first: b.let(value.astype(first.dtype))}
        for node in self._group.epilogue:
            x, y = next(x for x in node.operands if x in known), node.output
            if node.op is ops.reshape:
                at[y], known[y] = ops.reshape_indices(at[x], x.shape, y.shape), known[x]
            elif node.op is ops.transpose:
                at[y], known[y] = [at[x][normal_axis(axis, x.ndim)] for axis in node.attrs["axes"]], known[x]
            else:
                operands = [_uniform(v, known[v]) if v in known else self._operand(v) for v in node.operands]
                at[y], known[y] = at[x], b.let(_define(node, 0, at[x], operands))
        for y in self._group.outputs:
            if y in known:
                b.store(self._buffers[y][tuple(at[y])], known[y])

    def prepared(self, operand: Operand, prepare: Callable[[Value], Value], name: str = "weights") -> Buffer:
        """A constant operand, rearranged by operators when the model is compiled."""
        assert operand.value is not None and operand.is_constant
        packed = prepare(operand.value)
        buffer = Buffer(name, packed.dtype, packed.shape)
        self._sources[buffer] = Source(self._slots[operand.value], prepare)
        return buffer

    def temporary(self, name: str, dtype: Any, shape: Sequence[Dim], order: Order | None = None) -> Buffer:
        """Memory that passes from one of the group's launches to a later one."""
        self._temporaries.append(Buffer(name, dtype, shape, dense_strides(shape, order) if order else None))
        return self._temporaries[-1]

    def copy(self, operand: Operand, order: Order) -> tuple[Piece, Operand]:
        """The piece that computes an operand into memory, for a kernel that needs it there, and what it then is."""
        buffer = self.temporary("copy", operand.dtype, operand.shape, order)
        return Piece(operand.shape, order, operand.__getitem__, functools.partial(store_into, buffer)), Operand.of(
            buffer
        )

    def launch(self, b: Builder, name: str, attributes: Attributes = NO_ATTRIBUTES) -> None:
        """Adds what was built as the group's next launch. Its parameters are the buffers and the symbols it uses."""
        body = b.block()
        found = list(block_nodes(body))
        used = {node.buffer for node in found if isinstance(node, Access)}
        used |= {stmt.buffer for stmt in statements(body) if isinstance(stmt, Store)}
        spans = [stmt.buffer.span for stmt in statements(body) if isinstance(stmt, Allocate)]
        spans += guarded_sizes(used)
        symbols = [
            var for var in size_vars([*spans, *(n for n in found if isinstance(n, Var))]) if isinstance(var, Symbol)
        ]
        buffers = [buffer for buffer in (*self._sources, *self._temporaries) if buffer in used]
        alignments = tuple(map(self.alignment, buffers))
        if min(alignments, default=ALIGNMENT) < ALIGNMENT:
            attributes = replace(attributes, alignments=alignments)
        self._launches.append(b.function(name, [*buffers, *symbols], attributes))

    @contextlib.contextmanager
    def repeat(self, count: Dim) -> Iterator[Symbol]:
        """The launches that are added meanwhile run `count` times. Gives the number of the turn."""
        turn, first = Symbol("#turn", typical=0), len(self._launches)
        yield turn
        body = tuple(each for each in self._launches[first:] if isinstance(each, Function))
        self._launches[first:] = [Repeated(turn, count, body)]

    def call(self, routine: Routine) -> None:
        self._launches.append(routine)

    def bare_result(self) -> Operand | None:
        """The memory of the anchor's result, if there is no epilogue for `store` to compute."""
        return None if self._group.epilogue else Operand.of(self._buffers[self.anchor.output])

    def alignment(self, buffer: Buffer) -> int:
        """The bytes of which a buffer's address is a multiple."""
        return self._alignments.get(buffer, ALIGNMENT)

    def is_fixed(self, buffer: Buffer) -> bool:
        source, values = self._sources.get(buffer), list(self._slots)
        return source is not None and self._operand(values[source.slot]).is_fixed

    def rewrite_launches(self, change: Callable[[Function], Function]) -> None:
        self._launches[:] = rewritten(self._launches, change)

    def recipe(self) -> Recipe:
        calls = [f"{each.library}_{each.name}" for each in self._launches if isinstance(each, Routine)]
        names = [each.name for each in self._launches]
        # It is named for its last launch, of the most particular kind.
        names = calls or sorted(names, key=lambda name: (name != "map", name != "reduce")) or ["empty"]
        return Recipe(names[-1], tuple(self._launches), self._sources)

    def _operand(self, value: Value) -> Operand:
        return Operand(value.dtype, value.shape, lambda indices: self._read(value, indices), value)

    def _read(self, value: Value, indices: Sequence[Expr]) -> Expr:
        key = (value, *indices)
        if key not in self._elements:
            number = scalar_value(value)
            if number is not None:
                self._elements[key] = const(number, value.dtype)
            elif value in self._slots:
                self._elements[key] = self._buffers[value][tuple(indices)]
            else:
                assert value.node is not None
                operands = [self._operand(x) if x else None for x in value.node.inputs]
                self._elements[key] = _define(value.node, value.index, indices, operands)
        return self._elements[key]


def _uniform(value: Value, element: Expr) -> Operand:
    return Operand(value.dtype, value.shape, lambda _: element)


def store_into(buffer: Buffer, b: Builder, indices: Sequence[Any], value: Expr) -> None:
    b.store(buffer[tuple(indices)], value)


def _define(node: Node, result: int, indices: Sequence[Any], operands: Sequence[Operand | None]) -> Expr:
    return _inline(node.definition.outputs[result], dict(zip(node.definition.inputs, operands, strict=True)), indices)


def _inline(tensor: Tensor, given: Mapping[Tensor | None, Operand | None], indices: Sequence[Any]) -> Expr:
    def read(source: Tensor, at: Sequence[Expr]) -> Expr | None:
        operand = given.get(source)
        return operand[at] if operand else None

    return inliner(read)(tensor[tuple(indices)])
