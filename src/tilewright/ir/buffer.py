"""Buffers: typed memory that statements load from and store to."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.ir.expr import Dim, Expr, address, as_index, load


class Scope(enum.Enum):
    GLOBAL = "global"
    """A parameter, or memory that all threads see."""
    SHARED = "shared"
    """One copy for each block of GPU threads."""
    LOCAL = "local"
    """Private to a thread: registers if it is small and its indices unroll to constants, else stack or scratch."""


class Buffer:
    """A strided array. Indexing it flattens the indices, so the IR holds one index for each access."""

    def __init__(
        self,
        name: str,
        dtype: Any,
        shape: Sequence[Dim],
        strides: Sequence[Dim] | None = None,
        scope: Scope = Scope.GLOBAL,
    ) -> None:
        self.name, self.dtype, self.shape, self.scope = name, as_dtype(dtype), tuple(shape), scope
        self.strides = row_major_strides(self.shape) if strides is None else tuple(strides)

    @property
    def span(self) -> Dim:
        """How many elements lie from the first to the last, both included."""
        if any(isinstance(size, int) and size == 0 for size in self.shape):
            return 0
        span: Dim = 1
        for size, stride in zip(self.shape, self.strides, strict=True):
            span = span + (size - 1) * stride
        return span

    def offset(self, indices: Any) -> Expr:
        indices = indices if isinstance(indices, tuple | list) else (indices,)
        if len(indices) != len(self.shape):
            raise Error(f"buffer '{self.name}' has {len(self.shape)} axes, but got {len(indices)} indices")
        offset = as_index(0)
        for index, stride in zip(indices, self.strides, strict=True):
            offset = offset + as_index(index) * as_index(stride)
        return offset

    def __getitem__(self, indices: Any) -> Expr:
        return load(self, self.offset(indices))

    def address(self, *indices: Any) -> Expr:
        """The address of an element; with no indices, of the first."""
        return address(self, self.offset(indices) if indices else 0)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


def row_major_strides(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    strides: list[Dim] = []
    stride: Dim = 1
    for size in reversed(shape):
        strides.append(stride)
        stride = stride * (size if isinstance(size, int) else as_index(size))
    return tuple(reversed(strides))
