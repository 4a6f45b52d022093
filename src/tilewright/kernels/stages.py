"""Which inner stages of an operator's definition are worth storing, rather than computing where they are read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tilewright.ir import Var
from tilewright.ir.traverse import nodes
from tilewright.te.reduction import Reduce
from tilewright.te.tensor import ComputeOp, Operation, Read, Tensor, operations

_MOST_COPIES = 8


def stored_stages(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Producers first: each reduction that another would repeat, and each stage that would be copied too often."""
    copies: defaultdict[Operation, int] = defaultdict(int, {tensor.op: 1 for tensor in outputs})
    swept: defaultdict[Operation, set[Var]] = defaultdict(set)  # the axes that a consumer's reduction runs along
    stored: list[Tensor] = []
    for op in reversed(operations(outputs)):
        if not isinstance(op, ComputeOp):
            continue
        parts = list(nodes(*op.body))
        reduction_axes = {axis for part in parts if isinstance(part, Reduce) for axis in part.axes}
        if op.input_tensors and (copies[op] > _MOST_COPIES or (reduction_axes and swept[op])):
            stored[:0] = op.outputs
            copies[op], swept[op] = 1, set()
        for read in parts:
            if isinstance(read, Read) and isinstance(producer := read.tensor.op, ComputeOp):
                copies[producer] += copies[op]
                indices = zip(producer.axis, read.operands, strict=True)
                swept[producer] |= {axis for axis, index in indices if index.free_vars & (reduction_axes | swept[op])}
    return stored
