"""Converters for matrix products, whether they come whole or as PyTorch has taken them apart."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import CONVERTERS, Result, converts, expanded, reshaped
from tilewright.frontends.pytorch.maths import scaled
from tilewright.graph import Value
from tilewright.graph.measuring import measure_size
from tilewright.ir import as_dim
from tilewright.ir.shapes import Shape, same_shape

CONVERTERS.update(
    {
        "aten.matmul.default": lambda a, b: ops.dot(a, b),
        "aten._int_mm": lambda a, b: ops.matmul(a, b, out_dtype="int32"),
    }
)


@converts("aten.einsum.default")
def _einsum(equation: str, operands: Sequence[Value], *, path: Any = None) -> Value:
    return ops.einsum(equation, *operands)


@converts("aten.linear.default")
def linear(x: Value, w: Value, bias: Value | None = None) -> Value:
    y = ops.dot(x, ops.swap_last_axes(w) if w.ndim > 1 else w)
    return y if bias is None else ops.add(y, bias)


def _unflattened(x: Value, shape: Shape) -> Value:
    """`x` in that shape, or what it was broadcast from."""
    if x.node and x.node.op is ops.reshape and same_shape(x.node.operands[0].shape, shape):
        x = x.node.operands[0]
    x = reshaped(x, shape)
    if x.node and x.node.op is ops.broadcast_to and same_shape(x.node.operands[0].shape[-2:], shape[-2:]):
        return x.node.operands[0]
    return x


def _product(a: Value, b: Value, shape: Shape) -> Value:
    """PyTorch flattens the batch axes around a product. Putting them back lets it fuse with its neighbours."""
    if b.ndim == 2:
        return expanded(ops.matmul(_unflattened(a, (*shape[:-1], a.shape[-1])), b), shape)
    return expanded(ops.matmul(*(_unflattened(x, (*shape[:-2], *x.shape[-2:])) for x in (a, b))), shape)


def _whole_shape(out: Result) -> Shape:
    viewed, kept = out.viewed_shape, len(out.shape) - 1
    return viewed if len(viewed) > len(out.shape) and same_shape(viewed[-kept:], out.shape[-kept:]) else out.shape


@converts("aten.mm.default", "aten.bmm.default")
def _matrix_product(a: Value, b: Value, *, out: Result) -> Value:
    return reshaped(_product(a, b, _whole_shape(out)), out.shape)


@converts("aten.addmm.default")
def _add_product(bias: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1, out: Result) -> Value:
    shape = _whole_shape(out) if bias.ndim <= 1 else out.shape
    y = scaled(_product(a, b, shape), alpha)
    return reshaped(y if isinstance(beta, int | float) and beta == 0 else ops.add(y, scaled(bias, beta)), out.shape)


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
