"""Replacing reads of tensors by the expressions that define them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.ir import Expr, substitute
from tilewright.ir.traverse import rewriter
from tilewright.te.reduction import rename_axes
from tilewright.te.tensor import ComputeOp, Read, Tensor


def element(tensor: Tensor, indices: Sequence[Expr]) -> Expr:
    """The definition of one element of a computed tensor."""
    op = tensor.op
    assert isinstance(op, ComputeOp)
    body = rewriter(rename_axes)(op.body[tensor.value_index])
    return substitute(body, dict(zip(op.axis, indices, strict=True)))


def inliner(read: Callable[[Tensor, Sequence[Expr]], Expr | None]) -> Callable[[Expr], Expr]:
    """A function that inlines every tensor, except where `read` gives an expression for the element itself."""

    def resolve(node: Expr) -> Expr:
        if not isinstance(node, Read):
            return node
        known = read(node.tensor, node.operands)
        return inline(element(node.tensor, node.operands)) if known is None else known

    inline = rewriter(resolve)
    return inline
