"""Control flow: what a graph does besides applying operators. The compiler splits a graph at these statements.

Like a node, a statement hangs off its results, and runs only if they are needed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright import ops
from tilewright.dtype import BOOL, INT64, DType
from tilewright.errors import Error
from tilewright.graph.constants import elements
from tilewright.graph.nodes import Symbol, Value, constant
from tilewright.ir import Dim
from tilewright.ir.shapes import format_shape, same_size, size_vars

TYPICAL_SIZE = 64
_MOST_UNROLLED = 16
_serials = itertools.count(1)


class Found(Symbol):
    """An integer that is found while the model runs: by a statement, or on entering a loop's body."""

    __slots__ = ("statement",)

    def __init__(self, *, typical: int = TYPICAL_SIZE, signed: bool = False) -> None:
        super().__init__(f"size#{next(_serials)}", typical)
        self.is_size = not signed
        self.statement: Statement | None = None


@dataclass(frozen=True, eq=False)
class Type:
    """Of a tensor, or of a sequence's tensors. A size of None may be any, and with no shape, so may the rank."""

    dtype: DType
    shape: tuple[Dim | None, ...] | None
    sequence: bool = False
    optional: bool = False
    empty: bool = False
    """Whether it certainly holds no tensor, so that its shape says nothing."""

    def join(self, other: Type) -> Type:
        """The type that holds both: this very one, if it does."""
        a, b = (other.shape if self.empty else self.shape), (self.shape if other.empty else other.shape)
        if a is None or b is None or len(a) != len(b):
            shape = None
        else:
            shape = tuple(
                x if x is not None and y is not None and same_size(x, y) else None for x, y in zip(a, b, strict=True)
            )
        lost_rank = shape is None and not self.sequence and not (self.empty and other.empty)
        if self.dtype is not other.dtype or self.sequence != other.sequence or lost_rank:
            raise Error(f"a value is {self} in one case and {other} in another, but its type and rank must be fixed")
        joined = Type(self.dtype, shape, self.sequence, self.optional or other.optional, self.empty and other.empty)
        return self if joined._openness() == self._openness() else joined

    def _openness(self) -> tuple[object, ...]:
        return self.shape and [size is None for size in self.shape], self.optional, self.empty

    def outside(self, known: Iterable[Value]) -> Type:
        """Without the sizes that only a region knows, given the values that are known around it."""
        shared = set(size_vars(size for value in known for size in type_of(value).shape or ()))

        def leaves(size: Dim | None) -> bool:
            return all(var in shared or not isinstance(var, Found) for var in size_vars([size]))

        return replace(self, shape=self.shape and tuple(size if leaves(size) else None for size in self.shape))

    def __str__(self) -> str:
        shape = "" if self.shape is None else format_shape(["?" if size is None else size for size in self.shape])
        return f"{'an optional ' * self.optional}{'a sequence of ' * self.sequence}{self.dtype}{shape}"


class Opaque(Value):
    """A statement's result, a parameter of a loop's body, or an input that is not a plain tensor.

    `found` are the axes whose sizes become known only with the tensor itself.
    """

    __slots__ = ("found", "statement", "type")

    def __init__(self, kind: Type, statement: Statement | None = None, name: str = "") -> None:
        plain = not (kind.sequence or kind.optional)
        if plain and kind.shape is None:
            raise Error(f"the rank of this {kind.dtype} tensor is not fixed; give the shapes of the model's inputs")
        sizes = (kind.shape or ()) if plain else ()
        self.found = {axis: Found() for axis, size in enumerate(sizes) if size is None}
        super().__init__(kind.dtype, [self.found[n] if size is None else size for n, size in enumerate(sizes)], name)
        self.type, self.statement = Type(self.dtype, self.shape) if plain else kind, statement
        for symbol in self.found.values():
            symbol.statement = statement


def type_of(value: Value) -> Type:
    return value.type if isinstance(value, Opaque) else Type(value.dtype, value.shape)


def is_tensor(value: Value) -> bool:
    return not (isinstance(value, Opaque) and (value.type.sequence or value.type.optional))


@dataclass(frozen=True, eq=False)
class Region:
    parameters: tuple[Opaque, ...]
    results: tuple[Value, ...]


class Statement:
    """`kind` names an instruction of `runtime/flow.py`, where its meaning is given.

    `captured` are computed before it, for its regions to use. They compute whatever else they need themselves.
    """

    def __init__(
        self,
        kind: str,
        inputs: Sequence[Value],
        types: Iterable[Type] = (),
        *,
        symbols: Sequence[Found] = (),
        sizes: Sequence[Dim] = (),
        regions: Sequence[Region] = (),
        captured: Sequence[Value] = (),
    ) -> None:
        self.kind, self.inputs, self.symbols, self.sizes = kind, tuple(inputs), tuple(symbols), tuple(sizes)
        self.regions, self.captured = tuple(regions), tuple(captured)
        self.outputs = tuple(Opaque(each, self) for each in types)
        self.origin = ""
        """The user's name of the node that it stands for."""
        for symbol in symbols:
            symbol.statement = self


def scalar(value: Value, dtype: DType, what: str) -> Value:
    if not is_tensor(value) or not (value.dtype is dtype or (value.dtype.is_integer and dtype.is_integer)):
        raise Error(f"{what} must be one {dtype} value, not {type_of(value)}")
    value = ops.reshape(value, shape=()) if value.ndim else value
    return value if value.dtype is dtype else ops.cast(value, dtype=dtype)


def known_scalar(value: Value) -> int | None:
    found = elements(value)
    return int(found[0]) if found and isinstance(found[0], int) else None


Branch: TypeAlias = Callable[[], Sequence[Value]]


def branch(condition: Value, then: Branch, otherwise: Branch, captured: Sequence[Value] = ()) -> Sequence[Value]:
    """The results of one of two functions. A condition that is known already leaves no trace."""
    condition = scalar(condition, BOOL, "the condition")
    if (known := known_scalar(condition)) is not None:
        return then() if known else otherwise()
    first, second = regions = [Region((), tuple(build())) for build in (then, otherwise)]
    if len(first.results) != len(second.results):
        raise Error(f"one branch has {len(first.results)} results, and the other {len(second.results)}")
    types = [type_of(a).join(type_of(b)).outside(captured) for a, b in zip(first.results, second.results, strict=True)]
    return Statement("branch", [condition], types, regions=regions, captured=captured).outputs


Body: TypeAlias = Callable[[Value, Sequence[Value]], tuple[Value | None, Sequence[Value]]]
"""From the number of the turn and the state, to whether to go on (None for yes), the next state, and more results."""


def loop(
    body: Body, state: Sequence[Value], count: Value | None, start: Value | None, captured: Sequence[Value] = ()
) -> Sequence[Value]:
    """The last state, and then a sequence for each further result. It takes at most `count` turns, and none if `start`
    is false. A few turns that are certain are written out, so that the graph stays in one piece."""
    count = scalar(count, INT64, "the number of turns") if count else constant(2**63 - 1, INT64)
    start = scalar(start, BOOL, "the condition") if start else constant(True)
    turns = known_scalar(count)
    is_short = turns is not None and 0 < turns <= _MOST_UNROLLED and known_scalar(start)
    if is_short and (unrolled := _unroll(body, state, turns or 0)) is not None:
        return unrolled
    types = list(map(type_of, state))
    while True:  # until the state's types also hold what the body makes of it
        turn, *held = parameters = tuple(map(Opaque, [Type(INT64, ()), *types]))
        goes_on, results = _turn(body, turn, held)
        made = [type_of(result).outside([*captured, *state]) for result in results]
        joined = [kind.join(other) for kind, other in zip(types, made, strict=False)]
        if all(a is b for a, b in zip(joined, types, strict=True)):
            break
        types = joined
    types += [replace(kind, sequence=True) for kind in made[len(state) :]]
    region = Region(parameters, (goes_on, *results))
    return Statement("loop", [count, start, *state], types, regions=[region], captured=captured).outputs


def _turn(body: Body, turn: Value, state: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
    goes_on, results = body(turn, state)
    if len(results) < len(state) or not all(map(is_tensor, results[len(state) :])):
        raise Error(f"the body must give the {len(state)} values that it carries, and after them only tensors")
    return scalar(goes_on, BOOL, "the body's condition") if goes_on else constant(True), results


def _unroll(body: Body, state: Sequence[Value], turns: int) -> list[Value] | None:
    rows = []
    for turn in range(turns):
        goes_on, results = _turn(body, constant(turn, INT64), state)
        if not known_scalar(goes_on) and turn + 1 < turns:
            return None
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [*state, *(sequence_of(column, column[0].dtype) for column in zip(*rows, strict=True))]


def sequence_of(tensors: Sequence[Value], dtype: DType) -> Value:
    kind = Type(dtype, None, sequence=True, empty=True)
    for tensor in tensors:
        if not is_tensor(tensor) or tensor.dtype is not dtype:
            raise Error(f"a sequence of {dtype} tensors can't hold {type_of(tensor)}")
        kind = kind.join(replace(type_of(tensor), sequence=True))
    return Statement("sequence", tensors, [kind]).outputs[0]
