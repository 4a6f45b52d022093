"""Converters for ONNX Runtime's operators on block-quantised weights, which stay packed if they are constants."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT32, FLOAT64, UINT8
from tilewright.errors import Error
from tilewright.frontends.onnx.node import OnnxNode, converts
from tilewright.frontends.onnx.quantised import dequantised
from tilewright.frontends.onnx.rounding import converted, plus, unrounded_dot, widened
from tilewright.graph import Value, apply, constant
from tilewright.graph.constants import constant_array
from tilewright.graph.nodes import typical
from tilewright.graph.packed import PackedMatrix, can_pack, pads_finitely
from tilewright.ir.shapes import ceil_div, format_shape, is_empty, is_static, product
from tilewright.ops.rules import normal_axis

_INT8_ACTIVATIONS = 4
"""The one `accuracy_level` that changes anything here. The others allow less precision, and don't ask for it."""


def _fields(octets: Value, bits: int) -> Value:
    """The numbers that are packed in bytes along the last axis, from the lowest bits up."""
    if octets.dtype is not UINT8 or bits not in (2, 4, 8):
        raise Error(f"it takes 2, 4 or 8 bits packed in uint8, not {bits} bits in {octets.dtype}")
    shifted = ops.right_shift(ops.expand_dims(octets, [octets.ndim]), constant(range(0, 8, bits), UINT8))
    shape = (*octets.shape[:-1], octets.shape[-1] * (8 // bits))
    return ops.reshape(ops.bitwise_and(shifted, (1 << bits) - 1), shape=shape)


@dataclass(frozen=True)
class _Blocks:
    """Codes of so many `bits` in bytes, with a scale and maybe a zero point for each `block`."""

    octets: Value
    scale: Value
    zero: Value | None
    bits: int
    block: int
    is_spread: bool = False
    """Whether each code has a byte to itself."""

    @property
    def codes(self) -> Value:
        return self.octets if self.is_spread else _fields(self.octets, self.bits)

    @property
    def zero_points(self) -> Value:
        """Those that are bytes are packed too. Without any, zero is in the middle of the range."""
        if self.zero is None:
            return constant(1 << (self.bits - 1), UINT8)
        if self.zero.dtype is UINT8:
            return ops.slice_axis(_fields(self.zero, self.bits), -1, 0, self.scale.shape[-1])
        return self.zero

    def floats(self, axis: int) -> Value:
        return dequantised(self.codes, self.scale, self.zero_points, axis, self.block)

    def packed(self, columns: int) -> PackedMatrix | None:
        """For a matrix whose blocks lie along its rows."""
        parts = [x for x in (self.codes, self.scale, self.zero) if x is not None]
        are_matrices = all(x.is_constant and x.ndim == 2 and not is_empty(x.shape) for x in parts)
        if not (are_matrices and can_pack(self.block, columns)) or self.scale.dtype is FLOAT64:
            return None
        if self.scale.shape != (self.octets.shape[0], ceil_div(columns, self.block)) or not pads_finitely(
            self.scale, columns
        ):
            return None
        zero = 1 << (self.bits - 1) if self.zero is None else self.zero_points
        per_byte = 1 if self.is_spread else 8 // self.bits
        return PackedMatrix.from_codes(
            self.octets, self.scale, zero, bits=self.bits, block=self.block, columns=columns, per_byte=per_byte
        )


def _with_rows(x: Value, rows: int) -> Value:
    """As a matrix, in one step from what is stored, so that an embedding and the layer tied to it come to one."""
    while x.is_constant and x.node and x.node.op is ops.reshape:
        x = x.node.operands[0]
    return ops.reshape(x, shape=(rows, -1))


@converts("com.microsoft.MatMulNBits")
def _matmul_n_bits(node: OnnxNode, a: Value, b: Value, scale: Value, *optional: Value | None) -> Value:
    zero, groups, bias = [*optional, None, None, None][:3]
    if node.attr("weight_prepacked", 0):
        raise Error("weights that are packed for one device (weight_prepacked) are not supported")
    rows, columns, bits, block = node.attr("N"), node.attr("K"), node.attr("bits", 4), node.attr("block_size")
    may_quantise = node.attr("accuracy_level", 0) == _INT8_ACTIVATIONS
    if is_empty(b.shape):  # a projection that is left out
        zeros = ops.broadcast_to(constant(0, FLOAT32), shape=(*a.shape[:-1], rows))
        return converted(plus(zeros, bias), a.dtype)
    if min(rows, columns, block) <= 0:
        raise Error(f"its N, K and block_size must be positive, not {rows}, {columns} and {block}")
    blocks = -(-columns // block)
    for name, x, length in (("weights", b, blocks * -(-block * bits // 8)), ("scales", scale, blocks)):
        if is_static(x.shape) and product(x.shape) != rows * length:
            raise Error(f"its {name} have the shape {format_shape(x.shape)}, but need {rows} rows of {length}")
    weights = _Blocks(_with_rows(b, rows), _with_rows(scale, rows), zero and _with_rows(zero, rows), bits, block)
    if groups is not None and (order := _order_of_blocks(groups, columns, block)) is not None:
        if (np.diff(order) < 0).any():
            a = ops.take(ops.reshape(a, shape=(*a.shape[:-1], columns)), constant(order), axis=-1)
            weights = replace(weights, octets=ops.take(weights.codes, constant(order), axis=1), is_spread=True)
        groups = None
    if groups is None and (matrix := weights.packed(columns)):
        total = matrix.linear(a if bias is None else widened(a), may_quantise=may_quantise)
    else:
        total = unrounded_dot(a, ops.transpose(_dequantised_rows(weights, columns, groups), axes=(1, 0)))
    return converted(plus(total, bias), a.dtype)


def _order_of_blocks(groups: Value, columns: int, block: int) -> np.ndarray | None:
    """The order of the columns in which those that share a scale make whole blocks, if there is one."""
    if not groups.is_constant:
        return None
    numbers = constant_array(groups).reshape(-1)[:columns]
    if (outside := numbers[(numbers < 0) | (numbers * 1.0 * block >= columns)]).size:
        raise Error(f"its g_idx has {outside[0]}, but there are {-(-columns // block)} blocks")
    order = np.argsort(numbers, kind="stable").astype(np.int32)
    return order if np.array_equal(numbers[order], np.arange(columns) // block) else None


def _dequantised_rows(weights: _Blocks, columns: int, groups: Value | None) -> Value:
    """`groups` has the number of each column's scale."""
    if groups is None:
        return ops.slice_axis(weights.floats(axis=1), 1, 0, columns)
    numbers = ops.slice_axis(ops.reshape(groups, shape=(-1,)), 0, 0, columns)
    scale, zero = (ops.take(x, numbers, axis=1) if x.ndim else x for x in (weights.scale, weights.zero_points))
    return dequantised(ops.slice_axis(weights.codes, 1, 0, columns), scale, zero)


@converts("com.microsoft.GatherBlockQuantized")
def _gather_blocks(node: OnnxNode, x: Value, indices: Value, scale: Value, zero: Value | None = None) -> Value:
    axis, bits = normal_axis(node.attr("quantize_axis", 1), x.ndim), node.attr("bits", 4)
    along, block = normal_axis(node.attr("gather_axis", 0), x.ndim), node.attr("block_size", 128)
    weights, matrix = _Blocks(x, scale, zero, bits, block), None
    table = weights.floats(axis) if x.dtype is UINT8 else dequantised(x, scale, zero, axis, block)
    if x.dtype is UINT8 and (x.ndim, along, axis) == (2, 0, 1) and table.is_constant and not is_empty(table.shape):
        rows, columns = map(typical, table.shape)
        parts = _with_rows(x, rows), _with_rows(scale, rows), zero and _with_rows(zero, rows)
        matrix = _Blocks(*parts, bits, block).packed(columns) if scale.shape[:1] == (rows,) else None
    wanted = ops.cast(indices, dtype="int64")
    count = ops.reshape(apply(ops.sizes, values=(table.shape[along],)), shape=())
    # Unlike Gather, it gives zeros for an index that is out of range.
    exists = ops.bitwise_and(ops.less(wanted, count), ops.greater_equal(wanted, ops.negative(count)))
    safe = ops.where(exists, wanted, 0)
    found = converted(matrix.take(safe), table.dtype) if matrix else ops.take(table, safe, axis=along)
    return ops.where(ops.reshape(exists, shape=(*indices.shape, *[1] * (x.ndim - 1 - along))), found, 0)
