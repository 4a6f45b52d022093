"""ONNX's element types, and how a file packs those that are smaller than a byte."""

from __future__ import annotations

import math

import numpy as np
import onnx

from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error

# By number, since an older release of onnx has no names for the later ones.
_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
    27: "float6_e2m3fn",
    28: "float6_e3m2fn",
}


def element_type(code: int, owner: str) -> DType:
    if code in _DTYPES:
        return as_dtype(_DTYPES[code])
    known = code in onnx.TensorProto.DataType.values()
    name = onnx.TensorProto.DataType.Name(code) if known else str(code)  # type: ignore[arg-type]
    raise Error(f"{owner} has the element type {name}, which is not supported")


def packed_bytes(dtype: DType, shape: tuple[int, ...]) -> int:
    return (math.prod(shape) * dtype.significant_bits + 7) // 8


def unpack(octets: np.ndarray, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
    """The elements in a file's bytes, which hold them end to end from the lowest bit up."""
    bits = dtype.significant_bits
    if len(octets) != packed_bytes(dtype, shape):
        raise ValueError("the bytes don't fill the shape")
    if bits < 8:
        period = math.lcm(bits, 8)
        rows = np.pad(octets, (0, -len(octets) % (period // 8))).reshape(-1, period // 8)
        codes = np.empty((len(rows), period // bits), np.uint8)
        for column in range(period // bits):
            byte, shift = divmod(column * bits, 8)
            spilled = rows[:, byte + 1] << (8 - shift) if shift + bits > 8 else 0
            codes[:, column] = (rows[:, byte] >> shift | spilled) & ((1 << bits) - 1)
        octets = codes.reshape(-1)[: math.prod(shape)]
    return octets.view(dtype.numpy).reshape(shape)


def to_array(tensor: onnx.TensorProto, dtype: DType) -> np.ndarray:
    """The elements that a message holds itself."""
    shape = tuple(tensor.dims)
    if dtype.coding is None:
        # Older releases of onnx give bfloat16 as a type of their own.
        return onnx.numpy_helper.to_array(tensor).view(dtype.numpy)
    if tensor.HasField("raw_data"):
        return unpack(np.frombuffer(tensor.raw_data, np.uint8), dtype, shape)
    octets = np.array(tensor.int32_data, np.int32).astype(np.uint8)
    # Here a 6-bit element has a number to itself.
    return (octets & 0x3F).view(dtype.numpy).reshape(shape) if dtype.coding.bits == 6 else unpack(octets, dtype, shape)
