"""Tensors that are computed by hand-written statements or Python functions, and the buffers that those see."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.dtype import FLOAT32, INT32
from tilewright.errors import Error
from tilewright.ir import Buffer, Builder, Expr, ExprLike, Var, as_dim, as_expr
from tilewright.ir.expr import Access, Address, Call, Intrinsic, address, call, load
from tilewright.ir.shapes import format_shape, same_shape
from tilewright.ir.stmt import Block, Evaluate, Stmt, Store
from tilewright.ir.traverse import map_expressions, rewrite_statements, rewriter
from tilewright.te.tensor import Operation, Tensor


class DeclaredBuffer(Buffer):
    """A view that a user describes. The variables in its shape and strides are bound to those of what it stands for.

    With `broadcast`, an axis of size one repeats its element.
    """

    elem_offset: Var | None = None
    broadcast = False


def decl_buffer(
    shape: Sequence[ExprLike],
    dtype: Any = FLOAT32,
    name: str = "buffer",
    strides: Sequence[ExprLike] | None = None,
    elem_offset: Any = None,
    scope: str = "",
    broadcast: bool = False,
) -> DeclaredBuffer:
    """Without strides, the buffer is row-major with no gaps. It takes the scope of what it is bound to."""
    if strides and len(strides) != len(shape):
        raise Error(f"buffer '{name}' has {len(shape)} axes, but {len(strides)} strides")
    if not (elem_offset is None or isinstance(elem_offset, Var) or elem_offset == 0):
        raise Error(f"the elem_offset of buffer '{name}' must be a variable or zero, since arrays start at their data")
    buffer = DeclaredBuffer(name, dtype, list(map(as_dim, shape)), list(map(as_dim, strides)) if strides else None)
    buffer.elem_offset, buffer.broadcast = elem_offset if isinstance(elem_offset, Var) else None, broadcast
    return buffer


def buffer_for(tensor: Tensor, declared: DeclaredBuffer | None = None) -> DeclaredBuffer:
    """`declared` if it fits the tensor; without it, a plain buffer."""
    if declared is None:
        return decl_buffer(tensor.shape, tensor.dtype, tensor.name)
    sizes = [(a, b) for a, b in zip(declared.shape, tensor.shape, strict=False) if not isinstance(a, Var)]
    fits = declared.broadcast or all(same_shape([a], [b]) for a, b in sizes)
    if declared.dtype != tensor.dtype or len(declared.shape) != tensor.ndim or not fits:
        raise Error(f"the buffer {declared} doesn't fit '{tensor.name}', a {tensor.dtype}{format_shape(tensor.shape)}")
    return declared


def as_block(body: Any) -> Block:
    """What a user's function gave, as statements."""
    if isinstance(body, Builder):
        return body.block()
    if isinstance(body, tuple | list):
        return tuple(stmt for part in body for stmt in as_block(part))
    if isinstance(body, Stmt | Expr):
        return (body if isinstance(body, Stmt) else Evaluate(body),)
    raise Error(f"expected a call, a statement or a builder, but the function gave {body!r}")


def redirect(block: Block, places: Mapping[Buffer, tuple[Buffer, Expr]]) -> Block:
    """`block` with each buffer in `places` replaced by another, from an offset on."""

    def access(node: Expr) -> Expr:
        if not (isinstance(node, Access) and node.buffer in places):
            return node
        buffer, offset = places[node.buffer]
        return (address if isinstance(node, Address) else load)(buffer, offset + node.index)

    def store(stmt: Stmt) -> Block:
        if not (isinstance(stmt, Store) and stmt.buffer in places):
            return (stmt,)
        buffer, offset = places[stmt.buffer]
        return (replace(stmt, buffer=buffer, index=offset + stmt.index),)

    return rewrite_statements(map_expressions(block, rewriter(access)), store)


class ExternOp(Operation):
    def __init__(
        self,
        name: str,
        inputs: Sequence[Tensor],
        in_buffers: Sequence[DeclaredBuffer],
        out_buffers: Sequence[DeclaredBuffer],
        body: Block,
    ) -> None:
        self.name, self.inputs, self.body = name, tuple(inputs), body
        self.in_buffers, self.out_buffers = tuple(in_buffers), tuple(out_buffers)
        self.outputs = tuple(Tensor(self, buffer.shape, buffer.dtype, n) for n, buffer in enumerate(out_buffers))

    @property
    def input_tensors(self) -> list[Tensor]:
        return list(self.inputs)


def extern(
    shapes: Sequence[Sequence[ExprLike]],
    inputs: Sequence[Tensor],
    body: Callable[[list[DeclaredBuffer], list[DeclaredBuffer]], Any],
    name: str = "extern",
    dtypes: Sequence[Any] | None = None,
    in_buffers: Sequence[DeclaredBuffer] | None = None,
    out_buffers: Sequence[DeclaredBuffer] | None = None,
) -> tuple[Tensor, ...]:
    """A tensor for each shape, written by what `body(input buffers, output buffers)` gives."""
    if len(in_buffers or inputs) != len(inputs) or {len(out_buffers or shapes), len(dtypes or shapes)} != {len(shapes)}:
        raise Error(f"extern '{name}' needs one buffer for each input, and one buffer or type for each shape")
    ins = [buffer_for(tensor, in_buffers[n] if in_buffers else None) for n, tensor in enumerate(inputs)]
    if not (out_buffers or dtypes):
        if len({tensor.dtype for tensor in inputs}) != 1:
            raise Error(f"extern '{name}' can't take its outputs' types from its inputs; name them")
        dtypes = [inputs[0].dtype] * len(shapes)
    outs = list(out_buffers or (decl_buffer(*pair, name) for pair in zip(shapes, dtypes or (), strict=True)))
    return ExternOp(name, inputs, ins, outs, as_block(body(ins, outs))).outputs


@dataclass(frozen=True)
class Packed(Intrinsic):
    """A Python function. Each of `constants` is an argument, or None to stand for the call's next operand."""

    constants: tuple[str | float | None, ...] = ()


def call_packed(name: str, *arguments: Any) -> Expr:
    """A call of the Python function that is registered under `name`. It sees each buffer as an array."""
    constants = tuple(each if isinstance(each, str | float) else None for each in arguments)
    operands = [
        each.address()
        if isinstance(each, Buffer)
        else as_expr(int(each) if isinstance(each, numbers.Integral) else each)
        for each, constant in zip(arguments, constants, strict=True)
        if constant is None
    ]
    return call(Packed(name, lanewise=False, has_effects=True, constants=constants), INT32, *operands)


def is_packed_call(stmt: Stmt) -> bool:
    return isinstance(stmt, Evaluate) and isinstance(stmt.value, Call) and isinstance(stmt.value.intrinsic, Packed)
