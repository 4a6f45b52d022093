"""Which keys a query sees."""

from __future__ import annotations

from tilewright import ir
from tilewright.ir import Dim, Expr
from tilewright.ir.shapes import Shape, format_shape, is_one, same_size
from tilewright.ops.definition import Kind, operator
from tilewright.ops.rules import Requirements, broadcast_indices
from tilewright.te import Tensor, compute


@operator(Kind.MOVEMENT)
def visible_keys(
    mask: Tensor | None,
    lengths: Tensor | None,
    *,
    queries: Dim,
    keys: Dim,
    past: Dim = 0,
    behind: int | None = None,
    ahead: int | None = None,
) -> Tensor:
    """Bools that broadcast to scores of shape (batch, heads, queries, keys).

    A mask of any type hides the keys beyond its last axis, and one of bools also those for which it is false.
    Only the first `lengths[n]` keys of sequence n exist, and the queries are its last. Without lengths, the queries
    follow `past` keys. Each sees at most `behind` keys before its own and `ahead` after it.
    """
    requires = Requirements()
    shapes: list[Shape] = [(1 if behind is ahead is None else queries, keys)]
    if lengths is not None:
        requires.that(lengths.ndim == 1, f"the lengths must be a vector, not of shape {format_shape(lengths.shape)}")
        shapes.append((lengths.shape[0], 1, 1, 1))
    if mask is not None:
        message = f"a mask of shape {format_shape(mask.shape)} doesn't fit {queries} queries and {keys} keys"
        requires.that(1 <= mask.ndim <= 4 and mask.shape[-1] <= keys, message)
        if mask.dtype.is_bool:
            shapes.append((*mask.shape[:-1], 1))

    def element(*i: Expr) -> Expr:
        query, key = i[-2:]
        seen, own = ir.const(True), query + past
        if lengths is not None:
            length = ir.as_index(lengths[0 if is_one(lengths.shape[0]) else i[0]])
            seen, own = key < length, query + length - queries
        if behind is not None:
            seen &= key >= own - behind
        if ahead is not None:
            seen &= key <= own + ahead
        if mask is not None:
            given = mask[(*broadcast_indices(mask.shape[:-1], i[:-1]), key)] if mask.dtype.is_bool else ir.const(True)
            seen &= given if same_size(mask.shape[-1], keys) else ir.if_then_else(key < mask.shape[-1], given, False)
        return seen

    return compute(requires.broadcast(*shapes), element, "visible_keys", requires)
