"""Arithmetic on sizes and shapes, known or symbolic."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from tilewright.ir.arith import as_dim
from tilewright.ir.expr import Dim, Expr, Var, as_index, maximum, minimum

Shape: TypeAlias = "tuple[Dim, ...]"


def product(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        total = total * size
    return as_dim(total)


def ceil_div(a: Any, b: Any) -> Any:
    """An integer for integers, else an expression."""
    return as_dim((a + b - 1) // b)


def round_up(a: Any, multiple: int) -> Any:
    return as_dim(ceil_div(a, multiple) * multiple)


def smaller(a: Dim, b: Dim) -> Dim:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else as_dim(minimum(a, b))


def larger(a: Dim, b: Dim) -> Dim:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else as_dim(maximum(a, b))


def same_size(a: Dim, b: Dim) -> bool:
    """Whether two canonical sizes are certainly equal."""
    return a is b or (isinstance(a, int) and isinstance(b, int) and a == b)


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def is_one(size: Dim) -> bool:
    return same_size(size, 1)


def is_empty(shape: Sequence[Dim]) -> bool:
    return any(same_size(size, 0) for size in shape)


def is_static(shape: Iterable[Dim]) -> bool:
    return all(isinstance(size, int) for size in shape)


def size_vars(sizes: Iterable[Any]) -> list[Var]:
    """The variables in some sizes, oldest first."""
    found = {var for size in sizes if isinstance(size, Expr) for var in size.free_vars}
    return sorted(found, key=lambda var: var.order)


def ravel(indices: Sequence[Any], shape: Sequence[Dim]) -> Expr:
    """The row-major position of an element."""
    position = as_index(0)
    for index, size in zip(indices, shape, strict=True):
        position = position * size + index
    return position


def unravel(position: Any, shape: Sequence[Dim]) -> list[Expr]:
    """The indices of the element at a row-major position, which must be in range."""
    rest, indices = as_index(position), []
    for axis in reversed(range(len(shape))):
        outermost = all(is_one(size) for size in shape[:axis]) and not is_one(shape[axis])
        indices.append(rest if outermost else rest % shape[axis])
        rest = rest // shape[axis]
    return indices[::-1]


def format_shape(shape: Sequence[Any]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"
