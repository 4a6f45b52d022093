"""Converters that change a tensor's element type."""

from __future__ import annotations

import math

from tilewright import ops
from tilewright.dtype import FLOAT32, UINT8, DType, Minifloat, SmallInteger
from tilewright.errors import Error
from tilewright.frontends.onnx.elements import element_type
from tilewright.frontends.onnx.node import OnnxNode, converts
from tilewright.graph import Value

_INFINITY_ALWAYS_SATURATES = 24
"""Before this opset, it becomes NaN in the types that have no negative zero."""


@converts("Cast", "CastLike")
def _cast(node: OnnxNode, x: Value, like: Value | None = None) -> Value:
    dtype = like.dtype if like else element_type(node.attr("to"), "its result")
    saturate, rounding = bool(node.attr("saturate", 1)), node.attr("round_mode", "up")
    if dtype.coding is None:
        return ops.cast(x, dtype=dtype)
    if isinstance(x.dtype.coding, SmallInteger):
        x = ops.cast(x, dtype="int8")
    elif x.dtype.coding:
        x = ops.cast(x, dtype=FLOAT32)
    # Where the standard is silent, these two are what ONNX Runtime does.
    if isinstance(dtype.coding, SmallInteger) and x.dtype.is_float:
        x = ops.round_away(x)
    if dtype == "float8_e8m0fnu":
        x = ops.where(ops.less(x, 0), 0, x)
    if node.opset < _INFINITY_ALWAYS_SATURATES and _lacks_negative_zero(dtype):
        x = x if x.dtype.is_float else ops.cast(x, dtype=FLOAT32)
        x = ops.where(ops.isinf(x), math.nan, x)
    return ops.encode(x, dtype=dtype, saturate=saturate, rounding=rounding)


def _lacks_negative_zero(dtype: DType) -> bool:
    return isinstance(dtype.coding, Minifloat) and dtype.coding.nan == dtype.coding.sign


@converts("BitCast")
def _bit_cast(node: OnnxNode, x: Value) -> Value:
    dtype = element_type(node.attr("to"), "its result")
    if dtype.significant_bits != x.dtype.significant_bits:
        raise Error(f"{x.dtype} has {x.dtype.significant_bits} bits, but {dtype} has {dtype.significant_bits}")
    if dtype.is_bool:
        return ops.cast(_as_bytes(x), dtype=dtype)
    return ops.reinterpret(_as_bytes(x) if x.dtype.is_bool else x, dtype=dtype)


def _as_bytes(x: Value) -> Value:
    return (ops.cast if x.dtype.is_bool else ops.reinterpret)(x, dtype=UINT8)
