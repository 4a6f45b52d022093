"""Quantization that is simulated in floats, with the integer type as a code that may be chosen when running."""

from __future__ import annotations

from typing import Any

from tilewright import ops
from tilewright.dtype import as_dtype
from tilewright.graph import Value
from tvm.topi._adapt import as_type
from tvm.topi._values import composite, scalar

SQNN_DISABLE, SQNN_INT8, SQNN_UINT8, SQNN_INT32 = range(4)
SQNN_DTYPE_TO_CODE = {"disable": SQNN_DISABLE, "int8": SQNN_INT8, "uint8": SQNN_UINT8, "int32": SQNN_INT32}
SQNN_CODE_TO_DTYPE = {code: name for name, code in SQNN_DTYPE_TO_CODE.items()}


def _steps(data: Value, axis: int, scale: Any, zero_point: Any) -> list[Value]:
    given = (1.0 if scale is None else scale, 0 if zero_point is None else zero_point)
    return [
        ops.along_axis(as_type(x, data.dtype), axis, data.ndim)
        if getattr(x, "shape", ()) not in ((), (1,))
        else scalar(x, data.dtype)
        for x in given
    ]


@composite("elemwise")
def simulated_quantize(
    data: Any, out_dtype: Any, output_scale: Any = None, output_zero_point: Any = None, axis: int = -1
) -> Any:
    scale, zero = _steps(data, axis, output_scale, output_zero_point)
    steps, result = ops.add(ops.round_away(ops.divide(data, scale)), zero), data
    for code in (SQNN_INT8, SQNN_UINT8, SQNN_INT32):
        kind = as_dtype(SQNN_CODE_TO_DTYPE[code])
        result = ops.where(
            ops.equal(scalar(out_dtype, "int32"), code), ops.clip(steps, kind.lowest, kind.highest), result
        )
    return result


@composite("elemwise")
def simulated_dequantize(
    data: Any, in_dtype: Any, input_scale: Any = None, input_zero_point: Any = None, axis: int = -1
) -> Any:
    scale, zero = _steps(data, axis, input_scale, input_zero_point)
    is_off = ops.equal(scalar(in_dtype, "int32"), SQNN_DISABLE)
    return ops.where(is_off, data, ops.multiply(ops.subtract(data, zero), scale))
