"""Runs passes on bare expressions."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from tvm.ir import IRModule
from tvm.relay import analysis, transform
from tvm.relay._operator import refused
from tvm.relay.expr import Function
from tvm.runtime.ndarray import NDArray, array

check_grad = refused("gradients are")


def run_opt_pass(expr: Any, opt_pass: Any, import_prelude: bool = False) -> Any:
    """A function for a function, and an expression for any other."""
    main = transform.InferType()(opt_pass(IRModule.from_expr(expr)))["main"]
    return main if isinstance(expr, Function) else main.body


def run_infer_type(expr: Any) -> Any:
    return run_opt_pass(expr, lambda mod: mod)


def count_ops(expr: Any) -> Counter[str]:
    return Counter(analysis.list_op_freqs({"main": expr}))


def rand(dtype: str, *shape: int) -> NDArray:
    return array(np.random.rand(*shape).astype(dtype))
