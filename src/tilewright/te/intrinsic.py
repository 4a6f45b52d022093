"""Tensor intrinsics: hand-written statements that `tensorize` puts in the place of a loop nest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.errors import Error
from tilewright.ir.stmt import Block
from tilewright.te.external import DeclaredBuffer, as_block, buffer_for
from tilewright.te.tensor import ComputeOp, Tensor


@dataclass(frozen=True, eq=False)
class TensorIntrin:
    """`body` computes `op`. Under an outer reduction loop, `reset` starts the output and `update` adds to it."""

    name: str
    op: ComputeOp
    inputs: tuple[DeclaredBuffer, ...]
    outputs: tuple[DeclaredBuffer, ...]
    body: Block | None
    reset: Block | None = None
    update: Block | None = None


def decl_tensor_intrin(
    op: Any,
    body: Callable[[list[DeclaredBuffer], list[DeclaredBuffer]], Any],
    name: str = "tensor_intrin",
    binds: Mapping[Tensor, DeclaredBuffer] | None = None,
) -> TensorIntrin:
    """`body(input buffers, output buffers)` gives the statements, or the three parts (body, reset, update)."""
    op = op.op if isinstance(op, Tensor) else op
    if not isinstance(op, ComputeOp):
        raise Error(f"the intrinsic '{name}' must be described by the operation of a compute()")
    ins, outs = ([buffer_for(t, (binds or {}).get(t)) for t in tensors] for tensors in (op.input_tensors, op.outputs))
    given = body(ins, outs)
    parts = given if isinstance(given, tuple | list) else (given,)
    if len(parts) not in (1, 3):
        raise Error(f"the intrinsic '{name}' must give a body, or (body, reset, update), not {len(parts)} parts")
    return TensorIntrin(name, op, tuple(ins), tuple(outs), *(None if p is None else as_block(p) for p in parts))
