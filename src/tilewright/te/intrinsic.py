"""Tensor intrinsics: hand-written statements that `tensorize` puts in the place of a loop nest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import Error
from tilewright.ir import Dim, Expr, Var, as_dim, as_index
from tilewright.ir.shapes import format_shape, same_size
from tilewright.ir.stmt import Block
from tilewright.ir.traverse import rewriter, substituter
from tilewright.te.external import DeclaredBuffer, as_block, buffer_for
from tilewright.te.fragments import calls_in
from tilewright.te.reduction import principal_reduction, reduce, rename_axes
from tilewright.te.tensor import Axis, ComputeOp, Read, Tensor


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
    scalars: Mapping[Var, Expr] = field(default_factory=dict)
    """The values of its scalar parameters, in terms of the axes of the stage that calls it."""

    @property
    def uses_fragments(self) -> bool:
        return any(calls_in(part) for part in (self.body, self.reset, self.update) if part)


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
    whole, reset, update = (None if part is None else as_block(part) for part in [*parts, None, None][:3])
    return TensorIntrin(name, op, tuple(ins), tuple(outs), whole, reset, update)


class IntrinsicOp(ComputeOp):
    """A compute whose `inner` loops are an intrinsic's, so that its stage is tensorized from the start."""

    def __init__(
        self,
        name: str,
        outer: Sequence[Axis],
        inner_shape: Sequence[Dim],
        intrinsic: TensorIntrin,
        parts: Sequence[tuple[Tensor, Sequence[Expr]]],
        reduce_axes: Sequence[Axis],
    ) -> None:
        """`parts` gives each input's tensor, and its first element. The results are reduced over `reduce_axes` too."""
        model = intrinsic.op
        if len(parts) != len(model.input_tensors):
            raise Error(f"the intrinsic '{intrinsic.name}' takes {len(model.input_tensors)} tensors, not {len(parts)}")
        wanted = model.outputs[0].shape
        if len(inner_shape) != len(wanted) or not all(map(same_size, inner_shape, wanted)):
            raise Error(
                f"'{name}' leaves the shape {format_shape(inner_shape)} to the intrinsic '{intrinsic.name}', "
                f"which gives {format_shape(wanted)}"
            )
        sources = dict(zip(model.input_tensors, parts, strict=True))

        def move(node: Expr) -> Expr:
            if not (isinstance(node, Read) and node.tensor in sources):
                return rename_axes(node)
            tensor, origin = sources[node.tensor]
            if tensor.ndim < node.tensor.ndim or tensor.dtype != node.dtype:
                raise Error(f"the intrinsic '{intrinsic.name}' takes a part of {node.tensor!r}, not of {tensor!r}")
            indices = [0] * (tensor.ndim - node.tensor.ndim) + [*node.operands]
            return tensor[[as_index(first) + index for first, index in zip(origin, indices, strict=True)]]

        axes = [Axis(f"ax{n}", as_dim(axis.extent), dtype=axis.dtype) for n, axis in enumerate(model.axis)]
        place = substituter({**intrinsic.scalars, **dict(zip(model.axis, axes, strict=True))})
        body = list(map(place, map(rewriter(move), model.body)))
        reduction = principal_reduction(body)
        self.intrinsic, self.inner = intrinsic, (*axes, *(() if reduction is None else reduction.axes))
        if reduce_axes:
            if reduction is None:
                raise Error(f"'{name}' reduces over calls of '{intrinsic.name}', which must then be a reduction itself")
            body = reduce(reduction.reducer, reduction.sources, [*reduce_axes, *reduction.axes], reduction.condition)
        if not self.inner:
            raise Error(f"the intrinsic '{intrinsic.name}' has no loops to stand for")
        super().__init__(name, [*outer, *axes], body)
