"""The description of a sum of products, from which every device's GEMM kernels are made."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from tilewright.ir import Dim, Expr
from tilewright.ir.shapes import ravel
from tilewright.te import Tensor

if TYPE_CHECKING:
    from tilewright.ops.windows import Slide


@dataclass(frozen=True, eq=False)
class Index:
    """A loop of a contraction: what a letter is in Einstein's notation."""

    extent: Dim


Point: TypeAlias = Mapping[Index, Dim]


class IndexMap:
    """The indices that each axis of a tensor is made of: one, or several with the outermost first, or none."""

    def __init__(self, *axes: Index | Sequence[Index]) -> None:
        self.axes = tuple((axis,) if isinstance(axis, Index) else tuple(axis) for axis in axes)
        self.indices = tuple(index for axis in self.axes for index in axis)

    def axis_of(self, index: Index) -> int:
        return next(number for number, axis in enumerate(self.axes) if index in axis)

    def __call__(self, point: Point) -> list[Expr]:
        return [ravel([point[i] for i in axis], [i.extent for i in axis]) for axis in self.axes]


@dataclass(frozen=True, kw_only=True)
class Contraction:
    """result[batch, rows, column] = the sum of left[batch, rows, inner] * right[batch, inner, column] over `inner`.

    A factor broadcasts along a batch or a row that it lacks, or has with the size 1.

    With a `window`, the sum is also over its `taps`, which the right factor has. The last of the rows are then
    positions: the left factor is read under the window there, and is zero outside its edges.
    """

    batch: Sequence[Index] = ()
    rows: Sequence[Index]
    column: Index
    inner: Index
    left: IndexMap
    right: IndexMap
    result: IndexMap
    window: Sequence[Slide] = ()
    taps: Sequence[Index] = ()
    is_transposed: bool = False
    """Whether the window lies over the result instead, at the left factor's positions."""
    decode: Callable[..., tuple[Tensor, Tensor]] | None = None
    """Makes the two factors from all of the operands, such as packed words, scales and zero points, with no sum.

    Kernels compute the factors where they read them, so packed weights stay packed. By default they are the first two
    operands.
    """

    @property
    def terms(self) -> list[Dim]:
        """The extents of all the loops."""
        return [index.extent for index in (*self.batch, *self.rows, self.column, self.inner, *self.taps)]
