"""Replacing reads of tensors by the expressions that define them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.ir import Expr, substitute
from tilewright.ir.traverse import rewriter, substituter
from tilewright.te.reduction import Reduce
from tilewright.te.tensor import Axis, ComputeOp, Read, Tensor


def element(tensor: Tensor, indices: Sequence[Expr]) -> Expr:
    """The definition of one element of a computed tensor."""
    op = tensor.op
    assert isinstance(op, ComputeOp)
    body = rewriter(rename_axes)(op.body[tensor.value_index])
    return substitute(body, dict(zip(op.axis, indices, strict=True)))


def rename_axes(node: Expr) -> Expr:
    """A reduction over axes of its own, so that it can't capture those of one that it is put into."""
    if not isinstance(node, Reduce):
        return node
    axes = tuple(Axis(axis.name, axis.extent, axis.begin, is_reduction=True, dtype=axis.dtype) for axis in node.axes)
    operands = tuple(map(substituter(dict(zip(node.axes, axes, strict=True))), node.operands))
    return Reduce.intern(node.dtype, operands, (node.reducer, node.value_index, axes), is_data=True)


def inliner(read: Callable[[Tensor, Sequence[Expr]], Expr | None]) -> Callable[[Expr], Expr]:
    """A function that inlines every tensor, except where `read` gives an expression for the element itself."""

    def resolve(node: Expr) -> Expr:
        if not isinstance(node, Read):
            return node
        known = read(node.tensor, node.operands)
        return inline(element(node.tensor, node.operands)) if known is None else known

    inline = rewriter(resolve)
    return inline
