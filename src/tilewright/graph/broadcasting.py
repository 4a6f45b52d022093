"""The size of an axis along which symbolic sizes are broadcast, when only the run tells which of them are 1.

Operators take such sizes to be equal, so an importer whose source lets them differ stretches the operands first.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable

from tilewright.ir import Dim, Expr, as_dim, as_index, equal, prove, select, substitute
from tilewright.ir.expr import Binary, Select
from tilewright.ir.shapes import size_vars
from tilewright.ir.traverse import nodes

_MOST_SYMBOLS = 3
"""Each triples the cases of a proof."""


def broadcast_size(sizes: Iterable[Dim]) -> Dim:
    """The first of the sizes that is not 1. The same sizes give the same formula, in whatever order they meet."""
    members = {member for size in sizes for member in members_of(size)} - {1}
    fixed = [size for size in members if isinstance(size, int)]
    if fixed or not members:
        return max(fixed, default=1)
    symbolic = sorted(map(as_index, members), key=lambda size: size.order)
    for size in symbolic:
        if all(_is_one_only_with(size, other) for other in symbolic):
            return size
    return as_dim(functools.reduce(lambda later, size: select(equal(size, 1), later, size), reversed(symbolic)))


def members_of(size: Dim) -> list[Dim]:
    """The sizes that `broadcast_size` made this one of, or else itself."""
    members: list[Dim] = []
    while isinstance(size, Select) and is_broadcast_size(size):
        _, later, first = size.operands
        members.append(as_dim(first))
        size = as_dim(later)
    return [*members, size]


def is_broadcast_size(size: Expr) -> bool:
    if not isinstance(size, Select):
        return False
    condition, _, first = size.operands
    return isinstance(condition, Binary) and condition is equal(first, 1)


def nesting(size: Dim) -> int:
    """How many times over it is a broadcast of sizes that are computed from a broadcast."""
    if isinstance(size, int):
        return 0
    depths: dict[Expr, int] = {}
    for node in sorted(nodes(size), key=lambda node: node.order):
        if is_broadcast_size(node):
            _, later, first = node.operands
            depths[node] = max(depths[first] + 1, depths[later] + (not is_broadcast_size(later)))
        else:
            depths[node] = max((depths[operand] for operand in node.operands), default=0)
    return depths[size]


def may_stretch(size: Dim, whole: Dim) -> bool:
    """Whether `size` could be 1 while `whole` is not."""
    return isinstance(size, Expr) and not _is_one_only_with(size, as_index(whole))


@functools.lru_cache(maxsize=1024)
def _is_one_only_with(size: Expr, other: Expr) -> bool:
    """As min(n, 512) is only with n. It is proved apart for each symbol being 0, 1 or more."""
    if size is other or _is_never_one(size):
        return True
    symbols = size_vars([size])
    if len(symbols) > _MOST_SYMBOLS or not all(symbol.is_size for symbol in symbols):
        return False
    for case in itertools.product(*((0, 1, symbol + 2) for symbol in symbols)):
        own, partner = (substitute(each, dict(zip(symbols, case, strict=True))) for each in (size, other))
        if not (_is_never_one(own) or prove(equal(own, partner))):
            return False
    return True


def _is_never_one(size: Expr) -> bool:
    return prove(size != 1) or prove(equal(size % 2, 0))
