"""Helpers for writing computations and schedules."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from tilewright import ir
from tilewright.te.tensor import ComputeOp
from tvm._views import native, plain, size_expr
from tvm.error import InvalidValue
from tvm.tir.arithmetic import PrimExpr, const
from tvm.topi import tag


def simplify(expr: Any) -> Any:
    return PrimExpr(ir.simplify(ir.as_expr(expr))) if isinstance(native(expr), ir.Expr) else expr


def get_const_int(expr: Any) -> int:
    value = plain(simplify(expr))
    if not isinstance(value, int):
        raise InvalidValue(f"expected a constant integer, but got {expr}")
    return value


def get_const_float(expr: Any) -> float:
    value = plain(simplify(expr))
    if not isinstance(value, int | float):
        raise InvalidValue(f"expected a constant number, but got {expr}")
    return float(value)


def get_const_tuple(in_tuple: Iterable[Any]) -> tuple[Any, ...]:
    """Python integers for the sizes that are known, and expressions for the others."""
    dims = [ir.as_dim(plain(size)) for size in in_tuple]
    return tuple(size if isinstance(size, int) else size_expr(size) for size in dims)


def equal_const_int(expr: Any, value: int) -> bool:
    found = plain(simplify(expr))
    return isinstance(found, int) and found == value


def prod(x: Iterable[Any]) -> Any:
    return math.prod(x, start=const(1))


def nchw_pack_layout(layout_info: str) -> bool:
    """Whether a layout is NCHW with blocks of both the batch and the channels."""
    return layout_info.startswith("NCHW") and {"n", "c"} <= set(layout_info)


def traverse_inline(s: Any, final_op: Any, callback: Callable[[Any], None]) -> None:
    """Inlines the injective stages behind `final_op`, and calls `callback` on each operation that it reaches."""
    visited = set()

    def visit(op: Any) -> None:
        if op in visited:
            return
        visited.add(op)
        if tag.is_injective(op.tag):
            if op not in s.outputs:
                s[op].compute_inline()
            for tensor in op.input_tensors:
                if isinstance(native(tensor.op), ComputeOp):
                    visit(tensor.op)
        callback(op)

    visit(final_op)
