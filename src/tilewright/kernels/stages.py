"""An operator by its definition, and which of its inner stages are worth storing rather than computing where read."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

from tilewright.ir import Var
from tilewright.ir.shapes import is_empty
from tilewright.ir.traverse import nodes
from tilewright.kernels.fused import Fused, Piece, store_into
from tilewright.kernels.operand import Operand, inline
from tilewright.kernels.recorder import Recorder
from tilewright.te.reduction import Reduce
from tilewright.te.tensor import ComputeOp, Operation, Read, Tensor, operations

_MOST_COPIES = 8


def pieces(fused: Fused, recorder: Recorder) -> list[Piece]:
    """Tensors to compute one after another, each by a launch."""
    definition = fused.anchor.definition
    given: dict[Tensor | None, Operand | None] = dict(zip(definition.inputs, fused.inputs, strict=True))
    found = []
    for stage in _stored_stages(definition.outputs):
        buffer = recorder.temporary(stage.name, stage.dtype, stage.shape)
        element = functools.partial(inline, stage, dict(given))
        found.append(Piece(stage.shape, tuple(range(stage.ndim)), element, functools.partial(store_into, buffer)))
        given[stage] = Operand.of(buffer)
    for number, (tensor, result) in enumerate(zip(definition.outputs, fused.results, strict=True)):
        if result.is_wanted:
            element = functools.partial(inline, tensor, given)
            found.append(Piece(tensor.shape, result.order, element, functools.partial(fused.store, result=number)))
    return [piece for piece in found if not is_empty(piece.shape)]


def _stored_stages(outputs: Sequence[Tensor]) -> list[Tensor]:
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
