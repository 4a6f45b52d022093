"""Collects the launches that the families write for one group, with the memory that they need."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from tilewright.dtype import DType
from tilewright.graph import Symbol, Value
from tilewright.graph.layout import ALIGNMENT, Order, dense_strides
from tilewright.ir import Buffer, Builder, Dim, Function, Var
from tilewright.ir.expr import Access
from tilewright.ir.passes.guard import guarded_sizes
from tilewright.ir.shapes import size_vars
from tilewright.ir.stmt import NO_ATTRIBUTES, Allocate, Attributes, Store
from tilewright.ir.traverse import block_nodes, statements
from tilewright.kernels.fused import Piece, store_into
from tilewright.kernels.operand import Operand, Rearranged
from tilewright.kernels.recipe import Launched, Recipe, Repeated, Routine, Source, rewritten

Candidate = TypeVar("Candidate")


class Chooser(Protocol):
    def __call__(self, candidates: Sequence[Candidate], /) -> Candidate: ...


@dataclass(frozen=True)
class Parameter:
    """One of a group's inputs or outputs. Its address is a multiple of `alignment` bytes."""

    value: Value
    buffer: Buffer
    alignment: int


class Recorder:
    def __init__(self, parameters: Sequence[Parameter], chooser: Chooser | None = None) -> None:
        self._values, self._chooser = [each.value for each in parameters], chooser
        self._sources = {each.buffer: Source(slot) for slot, each in enumerate(parameters)}
        self._alignments = {each.buffer: each.alignment for each in parameters}
        self._temporaries: list[Buffer] = []
        self._launches: list[Launched] = []
        self.spared_flops: Dim = 0

    def choose(self, candidates: Sequence[Candidate]) -> Candidate:
        """Of the ways to do the job, which are dataclasses, the first, unless tuning says otherwise. Once a group."""
        return self._chooser(candidates) if self._chooser else candidates[0]

    @contextlib.contextmanager
    def untuned(self) -> Iterator[None]:
        """Meanwhile `choose` takes the first, and doesn't count as the group's one choice."""
        chooser, self._chooser = self._chooser, None
        try:
            yield
        finally:
            self._chooser = chooser

    def prepared(self, operand: Operand, prepare: Callable[[Value], Value], name: str = "weights") -> Buffer:
        """A constant operand, rearranged by operators when the model is compiled."""
        if isinstance(operand, Rearranged):
            return self.prepared(operand.source, lambda value: prepare(operand.operators(value)), name)
        assert operand.value is not None and operand.is_constant
        packed = prepare(operand.value)
        buffer = Buffer(name, packed.dtype, packed.shape)
        self._sources[buffer] = Source(self._values.index(operand.value), prepare)
        return buffer

    def temporary(self, name: str, dtype: DType | str, shape: Sequence[Dim], order: Order | None = None) -> Buffer:
        """Memory that passes from one of the group's launches to a later one."""
        self._temporaries.append(Buffer(name, dtype, shape, dense_strides(shape, order) if order else None))
        return self._temporaries[-1]

    def copy(self, operand: Operand, order: Order) -> tuple[Piece, Operand]:
        """The piece that computes an operand into memory, for a kernel that needs it there, and what it then is."""
        buffer = self.temporary("copy", operand.dtype, operand.shape, order)
        piece = Piece(operand.shape, order, operand.__getitem__, functools.partial(store_into, buffer))
        return piece, Operand.of(buffer)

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

    def alignment(self, buffer: Buffer) -> int:
        """The bytes of which a buffer's address is a multiple."""
        return self._alignments.get(buffer, ALIGNMENT)

    def is_fixed(self, buffer: Buffer) -> bool:
        """Whether its elements are known when the model is compiled, so that no kernel ever writes them."""
        if buffer not in self._sources:
            return False
        value = self._values[self._sources[buffer].slot]
        return value.is_constant and not value.is_late

    def rewrite_launches(self, change: Callable[[Function], Function]) -> None:
        self._launches[:] = rewritten(self._launches, change)

    def recipe(self) -> Recipe:
        calls = [f"{each.library}_{each.name}" for each in self._launches if isinstance(each, Routine)]
        names = [each.name for each in self._launches]
        # It is named for its last launch, of the most particular kind.
        names = calls or sorted(names, key=lambda name: (name != "map", name != "reduce")) or ["empty"]
        return Recipe(names[-1], tuple(self._launches), self._sources, self.spared_flops)
