"""What passes ask of an operator. Each default gives correct results, so an operator states only what differs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tilewright.dtype import DType
from tilewright.ir import Dim, Expr
from tilewright.ir.shapes import Shape, same_shape
from tilewright.ops.products import Contraction


class TensorLike(Protocol):
    """A tensor, or a value of a graph."""

    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def ndim(self) -> int: ...


class Application(Protocol):
    """An operator with its operands, as a node of a graph has them. `operands` leaves out those that are None."""

    @property
    def operands(self) -> Sequence[TensorLike]: ...

    @property
    def output(self) -> TensorLike: ...

    @property
    def attrs(self) -> Mapping[str, Any]: ...


class Backward(Application, Protocol):
    """An application, and the gradient at its result."""

    @property
    def cotangent(self) -> TensorLike: ...


class Arrangement(enum.Enum):
    """The order in memory in which a result is best computed."""

    LIKE_LARGEST = enum.auto()
    """That of the largest operand of the same rank."""
    LIKE_FIRST = enum.auto()
    ROW_MAJOR = enum.auto()
    CHANNELS_LAST = enum.auto()


class Magnitude(enum.Enum):
    """How large a result can be, which decides whether 16 bits may hold it."""

    FOLLOWS = enum.auto()
    """It is moderate if the operands are."""
    PRODUCT = enum.auto()
    """A sum of products: a layer's activation. Its factors are worth narrowing."""
    EMBEDDING = enum.auto()
    """An activation if it is looked up in a large constant."""
    NORMALISED = enum.auto()
    """An activation, whatever the operands are."""
    BOUNDED = enum.auto()
    """In range, whatever the operands are."""
    GROWS = enum.auto()
    """It may be out of range even if the operands are moderate."""


@dataclass(frozen=True)
class Channels:
    """Each slice of the result along one axis is linear in that slice of the weights, and needs no other."""

    of_result: int
    of_weights: int


def always(call: Application) -> bool:
    return True


def never(call: Application) -> bool:
    return False


def broadcast_operands(call: Application) -> Sequence[TensorLike]:
    return [x for x in call.operands if not same_shape(x.shape, call.output.shape)]


@dataclass(frozen=True, kw_only=True)
class Properties:
    # Kernels
    contraction: Callable[[Application], Contraction] | None = None
    """Describes a sum of products. It then gets the GEMM kernels of every device."""

    # Work
    flops: Callable[[Application], Dim] | None = None
    """By default, two for each term of a contraction, or else one for each element of an elementwise result or of a
    heavy operator's first operand."""
    gathers: bool = False
    """Whether it reads no more of its first operand than it gives."""

    # Layout
    arrangement: Arrangement = Arrangement.LIKE_LARGEST

    # Weights
    takes_weights: Callable[[Application], bool] = always
    """Whether a heavy operator's operands after the first are likely to stay the same from run to run."""
    channels: Channels | None = None
    """With these, a factor for each channel of the result is folded into the weights, its second operand."""

    # Precision
    magnitude: Magnitude = Magnitude.FOLLOWS
    factors: int = 0
    """How many operands, from the first, the result's magnitude is a product of."""
    keeps_wide_sums: bool = False
    """Whether it is given `out_dtype` to keep a float32 result when its factors are narrowed."""
    selects: bool = False
    """Whether each result is one of the operand's elements, as a movement's is, so that any type is exact."""

    # Fusion and rewriting
    reread: Callable[[Application], Sequence[TensorLike]] | None = None
    """The operands whose elements it reads too often to compute them each time. By default, those that an elementwise
    operator broadcasts."""
    widens: Callable[[Application], bool] = never
    """Whether the result takes more memory than the operand, from which it is cheap to compute."""
    destination: Callable[[Application, Sequence[Expr]], Sequence[Expr]] | None = None
    """For a movement that takes each element to one place, the indices of that place. It can be in an epilogue."""
    is_identity: Callable[[Application], bool] = never
    """Whether the result is the first operand, provided that it has the same type and shape."""

    # Gradients
    gradient: Callable[[Backward, int], TensorLike | None] | None = None
    """The gradient at the operand of that position, where the one from the tensor expression would be slow or
    misleading. It may give None, for that one."""
    shares_ties: bool = False
    """Whether equal maxima or minima of a reduction share its gradient evenly. Otherwise the first gets it all."""


PLAIN = Properties()
