"""Packs the weights of dense layers and embeddings: those that are quantised already, and on request, floats."""

from __future__ import annotations

import functools

import numpy as np

from tilewright import ops
from tilewright.dtype import BFLOAT16, FLOAT16, FLOAT32, UINT8, DType, SmallInteger
from tilewright.graph.constants import constant_array
from tilewright.graph.nodes import Graph, Node, Value, typical
from tilewright.graph.packed import PackedMatrix, can_pack, pads_finitely
from tilewright.graph.passes.compact import is_fixed, is_lookup, matrix_origin, narrow_form, tied_table
from tilewright.graph.passes.matching import New
from tilewright.ir.shapes import is_one
from tilewright.ops.gguf import dequantize_blocks
from tilewright.ops.packed import PANEL, UNIT, PackedFormat
from tilewright.ops.quantiser import quantise_matrix
from tilewright.ops.quantization import spread_blocks
from tilewright.ops.repacking import GGUF_FORMATS

_FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
_LARGEST_WEIGHT = 65504.0
"""A matrix with more is a mask or the like."""
_LEAST_HALF_SCALE = 2.0**-18
"""Below this, float16 has fewer than seven bits."""


def quantise_weights(graph: Graph, bits: int) -> Graph:
    """docs/quantisation.md lists the matrices that are left alone."""
    lookups = [node for node in graph.nodes if is_lookup(node) and _is_worth_packing(node.operands[0])]
    factors = {node.operands[0] for node in lookups if _multiplies_activations(node.output, graph)}
    tables = list(dict.fromkeys(node.operands[0] for node in lookups if node.operands[0] not in factors))

    @functools.cache
    def packed(weights: Value, is_flipped: bool) -> PackedMatrix | None:
        stored = narrow_form(weights) or weights
        return _quantised(ops.transpose(stored, axes=(1, 0)) if is_flipped else stored, bits)

    def rule(node: Node, new: New) -> Value | None:
        if is_lookup(node) and node.operands[0] in tables:
            matrix = packed(node.operands[0], False)
            return _converted(matrix.take(new(node.operands[1])), node.output.dtype) if matrix else None
        if not _is_dense_layer(node):
            return None
        table = tied_table(node, tables)
        matrix = packed(table, False) if table else packed(node.operands[1], True)
        return _product(node, new, matrix, may_quantise=True) if matrix else None

    return graph.rewrite(rule)


def _is_worth_packing(matrix: Value, *, is_flipped: bool = False) -> bool:
    if not is_fixed(matrix) or matrix.ndim != 2 or matrix.dtype not in _FLOATS:
        return False
    rows, columns = map(typical, matrix.shape[:: -1 if is_flipped else 1])
    return rows >= PANEL and columns >= UNIT


def _is_dense_layer(node: Node) -> bool:
    if node.op is not ops.matmul or not {node.operands[0].dtype, node.output.dtype}.issubset(_FLOATS):
        return False
    return _is_worth_packing(node.operands[1], is_flipped=True)


def _multiplies_activations(rows: Value, graph: Graph) -> bool:
    """As the cosines of a rotary embedding do. They are looked up like weights, but are none."""
    pending, seen = [rows], {rows}
    while pending:
        value = pending.pop()
        for user in graph.users.get(value, ()):
            others = [x for x in user.operands if x is not value and not x.is_constant]
            if user.op is ops.multiply and any(x.ndim and not is_one(x.shape[-1]) for x in others):
                return True
            if (user.op.kind is ops.Kind.MOVEMENT or user.op in (ops.cast, ops.negative)) and user.output not in seen:
                seen.add(user.output)
                pending.append(user.output)
    return False


def _converted(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else ops.cast(x, dtype=dtype)


def _product(node: Node, new: New, matrix: PackedMatrix, *, may_quantise: bool) -> Value:
    x, dtype = new(node.operands[0]), node.output.dtype
    return _converted(
        matrix.linear(x if x.dtype is dtype else _converted(x, FLOAT32), may_quantise=may_quantise), dtype
    )


def _quantised(matrix: Value, bits: int) -> PackedMatrix | None:
    largest, zero = _largest_of_each_row(constant_array(matrix)), 1 << bits - 1
    if not (largest <= _LARGEST_WEIGHT).all():
        return None
    has_faint_rows = ((largest > 0) & (largest < zero * _LEAST_HALF_SCALE)).any()
    form = PackedFormat(bits=bits, block=UNIT, zero=zero, scales=FLOAT32 if has_faint_rows else FLOAT16)
    return PackedMatrix(quantise_matrix(matrix, form=form), form, len(largest), typical(matrix.shape[1]))


def _largest_of_each_row(matrix: np.ndarray) -> np.ndarray:
    """In magnitude, or NaN. The bits of floats of one sign are in their order, and NumPy compares those far faster."""
    signed = np.dtype(f"i{matrix.itemsize}")
    negative = matrix.view(f"u{matrix.itemsize}").max(axis=1).view(signed) & np.iinfo(signed).max
    return np.maximum(negative, matrix.view(signed).max(axis=1)).view(matrix.dtype).astype(np.float32)


def keep_codes_packed(graph: Graph) -> Graph:
    """Weights that are dequantised by block, by output or as a whole keep their codes and scales."""

    @functools.cache
    def packed(source: Value, is_flipped: bool) -> PackedMatrix | None:
        if source.node and source.node.op is ops.dequantize:
            return _from_dequantised(source.node, is_flipped)
        return None if is_flipped else _from_gguf(source)

    def rule(node: Node, new: New) -> Value | None:
        is_table = is_lookup(node) and _is_worth_packing(node.operands[0])
        if not (is_table or _is_dense_layer(node)):
            return None
        weights = node.operands[0 if is_table else 1]
        source, casts, is_flipped = matrix_origin(weights)
        if len(casts) > 1:
            return None
        # A float32 product would show that the weights were no longer rounded to 16 bits.
        if casts and weights.dtype is FLOAT32 and not is_table:
            return None
        matrix = packed(source, is_flipped == is_table)
        if matrix is None:
            return None
        if is_table:
            return _converted(_converted(matrix.take(new(node.operands[1])), source.dtype), weights.dtype)
        return _product(node, new, matrix, may_quantise=False)

    return graph.rewrite(rule)


def _from_gguf(matrix: Value) -> PackedMatrix | None:
    node = matrix.node.operands[0].node if matrix.node and matrix.node.op is ops.reshape else None
    if node is None or node.op is not dequantize_blocks or node.attrs["name"] not in GGUF_FORMATS:
        return None
    if typical(matrix.shape[1]) % typical(node.output.shape[-1]):
        return None
    return PackedMatrix.from_gguf(ops.reshape(node.operands[0], shape=(matrix.shape[0], -1)), node.attrs["name"])


def _from_dequantised(node: Node, is_flipped: bool) -> PackedMatrix | None:
    """The matrix is the node's result, or if it `is_flipped`, the transpose of that."""
    integers, scale, zero = node.operands
    kind = _narrowest_type(integers)
    bits, along = int(kind.highest - kind.lowest).bit_length(), 0 if is_flipped else 1
    if bits > 8 or integers.shape != node.output.shape or scale.dtype not in _FLOATS:
        return None
    rows, columns = typical(integers.shape[1 - along]), typical(integers.shape[along])
    (scale, block), (zero, zero_block) = (_by_block(x, along, columns) for x in (scale, zero))
    if not can_pack(block, columns) or zero_block not in (block, columns) or not pads_finitely(scale, columns):
        return None
    zeros = constant_array(zero).astype(np.int64) - int(kind.lowest)
    if zeros.min() < 0 or zeros.max() > 255:
        return None

    def upright(x: Value, length: int) -> Value:
        return ops.broadcast_to(ops.transpose(x, axes=(1, 0)) if is_flipped else x, shape=(rows, length))

    def unsigned(x: Value) -> Value:
        return ops.cast(ops.subtract(ops.cast(x, dtype="int16"), int(kind.lowest)), dtype=UINT8)

    blocks = -(-columns // block)
    zero_points = int(zeros.min()) if zeros.min() == zeros.max() else upright(unsigned(zero), blocks)
    codes, scales = upright(unsigned(integers), columns), upright(scale, blocks)
    return PackedMatrix.from_codes(codes, scales, zero_points, bits=bits, block=block, columns=columns)


def _narrowest_type(integers: Value) -> DType:
    """The one that they were widened from, unless that wrapped the negative ones around."""
    if integers.node is None or integers.node.op is not ops.cast:
        return integers.dtype
    stored = integers.node.operands[0].dtype
    is_kept = isinstance(stored.coding, SmallInteger) and integers.dtype.lowest <= stored.lowest
    return stored if is_kept else integers.dtype


def _by_block(parameter: Value, axis: int, size: int) -> tuple[Value, int]:
    """A scale or a zero point with two axes, and how many neighbours along `axis` share each of its elements."""
    node = parameter.node
    if node and node.op is spread_blocks and parameter.ndim == 2 and node.attrs["axis"] == axis:
        return node.operands[0], min(node.attrs["block"], size)
    matrix = ops.reshape(parameter, shape=(*[1] * (2 - parameter.ndim), *parameter.shape))
    return matrix, size if is_one(matrix.shape[axis]) else 1
