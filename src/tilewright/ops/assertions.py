"""Conditions on values. `graph/effects.py` is how a graph comes by them."""

from __future__ import annotations

from tilewright import ir
from tilewright.dtype import INT32
from tilewright.ir.intrinsics import checked_index
from tilewright.ops.definition import Kind, operator
from tilewright.te import Tensor, compute


@operator(Kind.HEAVY)
def assertion(holds: Tensor, *, message: str) -> Tensor:
    """Faults as a bad index does, unless the scalar is true. The result means nothing, and is never folded."""
    return compute((), lambda: ir.cast(checked_index(ir.select(holds[()], 1, 2), 2), INT32), "assertion")


@operator(Kind.MOVEMENT)
def after(*operands: Tensor) -> Tensor:
    """The last operand itself. Whatever needs it needs the checks before it too, in their order."""
    x = operands[-1]
    return compute(x.shape, lambda *i: x[i], "after")
