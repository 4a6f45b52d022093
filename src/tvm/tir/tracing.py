"""Watching values from Python while a CPU kernel computes them."""

from __future__ import annotations

import ctypes
import hashlib
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import ir
from tilewright.ir.intrinsics import call_extern
from tilewright.runtime.callbacks import FUNCTIONS, SYMBOLS
from tvm.error import InvalidValue
from tvm.tir.arithmetic import PrimExpr

_PRINT = "tvm.default_trace_action"


def trace(args: Sequence[Any], trace_action: str = _PRINT) -> PrimExpr:
    """The value of the last of `args`. On the way, the function registered as `trace_action` gets them all."""
    if not isinstance(args, list | tuple) or not args or isinstance(args[-1], str):
        raise InvalidValue("trace takes a list of expressions and strings that ends with an expression")
    texts = [arg if isinstance(arg, str) else None for arg in args]
    values = [ir.as_expr(arg) for arg in args if not isinstance(arg, str)]
    wide = [ir.cast(value, "float64" if value.dtype.is_float else "int64") for value in values]

    def watch(*numbers: Any) -> Any:
        given = iter(numbers)
        try:
            action = print if trace_action == _PRINT and _PRINT not in FUNCTIONS else FUNCTIONS[trace_action]
            action(*(next(given) if text is None else text for text in texts))
        except Exception:  # it can't unwind through the kernel
            traceback.print_exc()
        return numbers[-1]

    types = [np.ctypeslib.as_ctypes_type(value.dtype.numpy) for value in wide]
    key = repr((trace_action, texts, [value.dtype for value in wide]))
    symbol = f"tvm_trace_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    SYMBOLS.setdefault(symbol, ctypes.CFUNCTYPE(types[-1], *types)(watch))
    return PrimExpr(ir.cast(call_extern(symbol, wide[-1].dtype, *wide), values[-1].dtype))
