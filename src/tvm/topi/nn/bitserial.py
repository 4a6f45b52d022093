"""Layers on integers of a few bits. They are the common layers, on the values that those bits stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import ops
from tilewright.dtype import as_dtype
from tilewright.graph import Value
from tilewright.ir import intrinsics
from tilewright.ops.pointwise import elementwise
from tilewright.ops.rules import normal_axis
from tvm.error import InvalidValue
from tvm.topi._adapt import as_type, operator
from tvm.topi._values import composite, count_to
from tvm.topi.nn.convolution import conv

__all__ = [
    "binarize_pack",
    "binary_dense",
    "binary_op_multiplier",
    "bitpack",
    "bitserial_conv2d_nchw",
    "bitserial_conv2d_nhwc",
    "bitserial_dense",
]

_popcount = elementwise(intrinsics.popcount, "popcount")


def binary_op_multiplier(pack_dtype: str) -> int:
    return as_dtype(pack_dtype).bits


def _packed(bits: Value, axis: int, dtype: str) -> Value:
    """Ones and zeros along an axis as words, whose highest bit is the first."""
    width, size = as_dtype(dtype).bits, bits.shape[axis]
    if isinstance(size, int) and size % width:
        raise InvalidValue(f"can't pack an axis of {size} elements into words of {width} bits")
    words = ops.reshape(as_type(bits, dtype), shape=(*bits.shape[:axis], size // width, width, *bits.shape[axis + 1 :]))
    places = ops.along_axis(ops.flip(count_to(width, dtype), 0), axis + 1, words.ndim)
    return as_type(ops.reduce_sum(ops.left_shift(words, places), axes=axis + 1), dtype)


def bitpack(data: Any, bits: int, pack_axis: int, bit_axis: int, pack_type: str, name: str = "QuantizeInput") -> Any:
    """A new axis, at `bit_axis` of the result, has a plane for each of the lowest bits."""

    @composite("bitpack", name)
    def planes(x: Any) -> Any:
        new, along = normal_axis(bit_axis, x.ndim + 1), normal_axis(pack_axis, x.ndim)
        places = ops.along_axis(count_to(bits, x.dtype), new, x.ndim + 1)
        ones = ops.bitwise_and(ops.right_shift(ops.expand_dims(x, [new]), places), 1)
        return _packed(ones, along + (new <= along), pack_type)

    return planes(data)


def binarize_pack(data: Any, axis: int | None = None, name: str = "PackedInput") -> Any:
    """A bit for each element, which is set unless that is negative."""

    @composite("binarize_pack", name)
    def signs(x: Any) -> Any:
        return _packed(ops.greater_equal(x, 0), normal_axis(-1 if axis is None else axis, x.ndim), "uint32")

    return signs(data)


@composite("binary_dense")
def binary_dense(data: Any, weight: Any) -> Any:
    """Of rows from `binarize_pack`, whose bits stand for 1 and -1."""
    differing = as_type(_popcount(ops.bitwise_xor(ops.expand_dims(data, [1]), weight)), "int32")
    return as_type(ops.reduce_sum(ops.subtract(32, ops.multiply(differing, 2)), axes=-1), "float32")


@operator("elemwise")
def _levels(x: Any, bits: int, pack_dtype: str, dtype: str, signed: bool) -> Any:
    """The number in the lowest bits. If it is `signed`, a clear bit counts against it as much as a set one for it."""
    if as_dtype(pack_dtype).is_float or not x.dtype.is_integer:
        raise InvalidValue(f"bit-serial operators take integers, not {x.dtype} packed as {pack_dtype}")
    mask = (1 << bits) - 1
    value = ops.bitwise_and(as_type(x, "int64"), mask)
    return as_type(ops.subtract(ops.multiply(value, 2), mask) if signed else value, dtype)


@composite("elemwise")
def _unpacked(planes: Any) -> Any:
    """The matrix of numbers that (rows, bits, words) holds."""
    rows, bits, words = planes.shape
    places = ops.flip(count_to(planes.dtype.bits, planes.dtype), 0)
    ones = as_type(ops.bitwise_and(ops.right_shift(ops.expand_dims(planes, [-1]), places), 1), "int64")
    numbers = ops.reduce_sum(ops.left_shift(ones, ops.along_axis(count_to(bits), 1, 4)), axes=1)
    return ops.reshape(numbers, shape=(rows, words * planes.dtype.bits))


def bitserial_dense(
    data: Any,
    weight: Any,
    data_bits: int,
    weight_bits: int,
    pack_dtype: str = "uint32",
    out_dtype: str = "int16",
    unipolar: bool = True,
) -> Any:
    """A weight with three axes is what `bitpack` made of the matrix, with both `pack_axis` and `bit_axis` 1."""
    weight = _unpacked(weight) if weight.ndim == 3 else weight
    x, w = (
        _levels(data, data_bits, pack_dtype, out_dtype, False),
        _levels(weight, weight_bits, pack_dtype, out_dtype, unipolar),
    )
    return operator("bitserial_dense")(lambda a, b: ops.matmul(a, ops.swap_last_axes(b)))(x, w)


def _convolution(layout: str) -> Callable[..., Any]:
    def convolution(
        data: Any,
        kernel: Any,
        stride: Any,
        padding: Any,
        activation_bits: int,
        weight_bits: int,
        pack_dtype: str = "uint32",
        out_dtype: str = "int16",
        unipolar: bool = True,
    ) -> Any:
        x = _levels(data, activation_bits, pack_dtype, out_dtype, False)
        w = _levels(kernel, weight_bits, pack_dtype, out_dtype, unipolar)
        return conv(x, w, stride, padding, 1, 1, layout, name=f"bitserial_conv2d_{layout.lower()}")

    return convolution


bitserial_conv2d_nchw, bitserial_conv2d_nhwc = _convolution("NCHW"), _convolution("NHWC")
