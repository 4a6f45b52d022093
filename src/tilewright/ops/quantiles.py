"""The smallest keys of each row, up to a weight, with no sorting."""

from __future__ import annotations

from tilewright import ir, te
from tilewright.dtype import FLOAT32
from tilewright.errors import Error
from tilewright.ir import Expr
from tilewright.ops.definition import Kind, operator
from tilewright.ops.properties import Arrangement, Properties
from tilewright.te import Tensor, compute

DIGIT_BITS = 4
"""Of a bound, found in each pass over a row. More mean fewer passes, and more comparisons."""
DIGITS = 1 << DIGIT_BITS
SHIFTS = range(32 - DIGIT_BITS, -1, -DIGIT_BITS)


def trial(bound: Expr, digit: Expr | int, shift: int) -> Expr:
    return bound + (ir.cast(digit, bound.dtype) << shift)


@operator(Kind.HEAVY, Properties(arrangement=Arrangement.ROW_MAJOR, reread=lambda call: call.operands))
def among_first(keys: Tensor, limit: Tensor, weights: Tensor | None) -> Tensor:
    """Whether the smaller keys of a row weigh less than its `limit`. Without weights, they are counted.

    That holds up to some key, which a radix search finds, from its highest digit down. A key of 0 always passes.
    """
    if keys.ndim != 2 or keys.dtype != "uint32" or limit.ndim != 1:
        raise Error("among_first takes rows of uint32 keys, and a limit for each")
    rows, size = keys.shape

    def narrowed(bounds: Tensor, shift: int) -> Tensor:
        def weigh(row: Expr, digit: Expr) -> Expr:
            k = te.reduce_axis(size)
            weight = ir.const(1, FLOAT32) if weights is None else weights[row, k]
            return te.sum(ir.select(keys[row, k] < trial(bounds[row], digit, shift), weight, 0.0), k)

        def choose(row: Expr) -> Expr:
            digit = te.reduce_axis(DIGITS)
            return te.max(trial(bounds[row], ir.select(before[row, digit] < limit[row], digit, 0), shift), digit)

        before = compute((rows, DIGITS), weigh, "before")
        return compute((rows,), choose, "bounds")

    bounds = compute((rows,), lambda _: ir.const(0, keys.dtype), "bounds")
    for shift in SHIFTS:
        bounds = narrowed(bounds, shift)
    return compute(keys.shape, lambda row, k: keys[row, k] <= bounds[row], "among_first")
