"""Converters for matrix products, whether they come whole or as PyTorch has taken them apart."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.dtype import DType
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import CONVERTERS, Result, converted, converts, expanded, reshaped
from tilewright.frontends.pytorch.maths import scaled
from tilewright.graph import Value
from tilewright.graph.measuring import measure_size
from tilewright.ir import as_dim
from tilewright.ir.shapes import Shape, same_shape
from tilewright.ops.rules import accumulator

CONVERTERS.update(
    {
        "aten.matmul.default": lambda a, b: ops.dot(a, b),
        **dict.fromkeys(("aten.mv.default", "aten.dot.default", "aten.vdot.default"), lambda a, b: ops.dot(a, b)),
        "aten._int_mm": lambda a, b: ops.matmul(a, b, out_dtype="int32"),
    }
)


@converts("aten.einsum.default")
def _einsum(equation: str, operands: Sequence[Value], *, path: Any = None) -> Value:
    return ops.einsum(equation, *operands)


def unrounded(x: Value) -> dict[str, DType]:
    """The attribute with which a product of narrow floats gives its sums as they are, for more to join them."""
    return {} if accumulator(x.dtype) is x.dtype else {"out_dtype": accumulator(x.dtype)}


@converts("aten.linear.default")
def linear(x: Value, w: Value, bias: Value | None = None) -> Value:
    w = ops.swap_last_axes(w) if w.ndim > 1 else w
    if bias is None:
        return ops.dot(x, w)
    y = ops.dot(x, w, functools.partial(ops.matmul, **unrounded(x)))
    return converted(ops.add(y, converted(bias, y.dtype)), x.dtype)


def _unflattened(x: Value, shape: Shape) -> Value:
    """`x` in that shape, or what it was broadcast from."""
    if x.node and x.node.op is ops.reshape and same_shape(x.node.operands[0].shape, shape):
        x = x.node.operands[0]
    x = reshaped(x, shape)
    if x.node and x.node.op is ops.broadcast_to and same_shape(x.node.operands[0].shape[-2:], shape[-2:]):
        return x.node.operands[0]
    return x


def _product(a: Value, b: Value, shape: Shape, **attrs: DType) -> Value:
    """PyTorch flattens the batch axes around a product. Putting them back lets it fuse with its neighbours."""
    if b.ndim == 2:
        return expanded(ops.matmul(_unflattened(a, (*shape[:-1], a.shape[-1])), b, **attrs), shape)
    return expanded(ops.matmul(*(_unflattened(x, (*shape[:-2], *x.shape[-2:])) for x in (a, b)), **attrs), shape)


def _whole_shape(out: Result) -> Shape:
    viewed, kept = out.viewed_shape, len(out.shape) - 1
    return viewed if len(viewed) > len(out.shape) and same_shape(viewed[-kept:], out.shape[-kept:]) else out.shape


@converts("aten.mm.default", "aten.bmm.default")
def _matrix_product(a: Value, b: Value, *, out: Result) -> Value:
    return reshaped(_product(a, b, _whole_shape(out)), out.shape)


def _with_bias(product: Value, bias: Value, beta: Any, alpha: Any, out: Result) -> Value:
    """Where `beta` is zero, the bias isn't read."""
    y = scaled(product, alpha)
    if not (isinstance(beta, int | float) and beta == 0):
        y = ops.add(y, scaled(converted(bias, y.dtype), beta))
    return reshaped(converted(y, out.dtype), out.shape)


@converts("aten.addmm.default", "aten.baddbmm.default")
def _add_product(bias: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1, out: Result) -> Value:
    shape = _whole_shape(out) if bias.ndim <= 1 and b.ndim == 2 else out.shape
    return _with_bias(_product(a, b, shape, **unrounded(a)), bias, beta, alpha, out)


@converts("aten.addmv.default")
def _add_vector_product(bias: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1, out: Result) -> Value:
    return _with_bias(ops.dot(a, b, functools.partial(ops.matmul, **unrounded(a))), bias, beta, alpha, out)


@converts("aten.addbmm.default")
def _add_products(bias: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1, out: Result) -> Value:
    return _with_bias(ops.reduce_sum(ops.matmul(a, b, **unrounded(a)), axes=(0,)), bias, beta, alpha, out)


@converts("aten._grouped_mm", "transformers.grouped_mm_fallback")
def _grouped_product(x: Value, weights: Value, ends: Value | None = None, bias: Any = None, _: Any = None) -> Value:
    """A mixture of experts: each run of rows has its own matrix. The runs' lengths are read back."""
    if ends is None or bias is not None or (x.ndim, weights.ndim) != (2, 3) or not isinstance(weights.shape[0], int):
        raise Error("only the rows of one matrix may be grouped, by offsets, for a fixed number of groups")
    bounds = [0, *(measure_size(ops.slice_axis(ends, 0, n, n + 1)) for n in range(weights.shape[0]))]
    parts = []
    for n, (start, end) in enumerate(itertools.pairwise(bounds)):
        rows = ops.strided_view(x, axis=0, start=start, size=as_dim(end - start))
        parts.append(ops.matmul(rows, ops.squeeze(ops.slice_axis(weights, 0, n, n + 1), [0])))
    return ops.pad(ops.concatenate(*parts, axis=0), widths=[(0, as_dim(x.shape[0] - bounds[-1])), (0, 0)])
