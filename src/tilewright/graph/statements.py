"""What a graph does besides applying operators. The compiler splits a graph at these statements.

Like a node, a statement hangs off its results, and runs only if they are needed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tilewright.dtype import DType
from tilewright.errors import Error
from tilewright.graph.nodes import Symbol, Value
from tilewright.ir import Dim
from tilewright.ir.shapes import format_shape, same_size, size_vars
from tilewright.runtime.sizes import FOUND

TYPICAL_SIZE = 64
_serials = itertools.count(1)


class Found(Symbol):
    """An integer that is found while the model runs: by a statement, or on entering a loop's body."""

    __slots__ = ("statement",)

    def __init__(self, *, typical: int = TYPICAL_SIZE, signed: bool = False) -> None:
        super().__init__(f"{FOUND}{next(_serials)}", typical)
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
    any_rank: bool = False
    """Whether it is a tensor whose rank varies, which no operator can take, but which a model can return."""

    @property
    def is_plain(self) -> bool:
        return not (self.sequence or self.optional or self.any_rank)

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
            raise Error(
                f"a value is {self} in one case and {other} in another, but its type and rank must be fixed; "
                "if the inputs' shapes decide the case, give them in `shapes`"
            )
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
        plain = kind.is_plain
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
    return not isinstance(value, Opaque) or value.type.is_plain


@dataclass(frozen=True, eq=False)
class Region:
    parameters: tuple[Opaque, ...]
    results: tuple[Value, ...]


class Statement:
    """`kind` is "read", "define", "branch", "loop", or that of a `SequenceOp`, as in `runtime/plan.py`.

    A loop takes the most iterations, whether to start, and the values that it carries. Its region takes the number of
    the iteration and those values, and gives whether to go on, the next values, and tensors to gather into sequences.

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
