"""Helpers for writing computations and schedules."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tilewright import ir
from tilewright.te.tensor import ComputeOp
from tvm import tir
from tvm._views import classic, native, plain, size_expr
from tvm.error import InvalidValue
from tvm.target import Target
from tvm.tir.arithmetic import PrimExpr, const
from tvm.topi import tag
from tvm.topi._values import table


class InvalidShapeError(ValueError):
    pass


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


def get_float_tuple(in_tuple: Iterable[Any]) -> tuple[float, ...]:
    return tuple(map(get_const_float, in_tuple))


def ceil_div(a: Any, b: Any) -> Any:
    return tir.indexdiv(a + (b - 1), b)


def get_max_power2_factor(n: int, max_value: int | None = None) -> int:
    """The largest power of two that divides `n`, and is at most `max_value`."""
    return min(n & -n, n if max_value is None else 1 << (max(max_value, 1).bit_length() - 1))


def is_empty_shape(shape: Iterable[Any]) -> bool:
    return any(equal_const_int(size, 0) for size in shape)


def is_dynamic_shape(shape: Iterable[Any]) -> bool:
    return not all(isinstance(plain(size), int) for size in shape)


def is_target(names: str | Iterable[str]) -> bool:
    """Whether the enclosing target has one of these keys."""
    target = Target.current(allow_none=False)
    assert target is not None
    return any(name in target.keys for name in ([names] if isinstance(names, str) else names))


def _has_blocks(layout: str, axes: str, blocks: str) -> bool:
    return layout.startswith(axes) and sorted(re.findall("[a-z]", layout)) == sorted(blocks)


def nchw_pack_layout(layout_info: str) -> bool:
    """Whether a layout is NCHW with blocks of both the batch and the channels."""
    return _has_blocks(layout_info, "NCHW", "nc")


def nchw_xc_layout(layout_info: str) -> bool:
    return _has_blocks(layout_info, "NCHW", "c")


def ncw_pack_layout(layout_info: str) -> bool:
    return _has_blocks(layout_info, "NCW", "nc")


def ncw_xc_layout(layout_info: str) -> bool:
    return _has_blocks(layout_info, "NCW", "c")


def get_shape(src_shape: Sequence[Any], src_layout: Any, dst_layout: Any) -> Any:
    """The same sizes in the order of another layout."""
    old, new = (re.findall("[A-Za-z]", getattr(layout, "name", layout)) for layout in (src_layout, dst_layout))
    if sorted(old) != sorted(new):
        raise InvalidValue(f"the layouts {src_layout} and {dst_layout} don't have the same axes")
    return get_const_tuple(src_shape[old.index(axis)] for axis in new)


def swap(arr: Sequence[Any], axis: int) -> list[Any]:
    """With the element at `axis` and the last in each other's places."""
    result = list(arr)
    result[axis], result[-1] = result[-1], result[axis]
    return result


def ravel_index(indices: Sequence[Any], shape: Sequence[Any]) -> Any:
    position = indices[0]
    for index, size in zip(indices[1:], shape[1:], strict=True):
        position = position * size + index
    return position


def unravel_index(idx: Any, shape: Sequence[Any]) -> list[Any]:
    indices = []
    for size in reversed(shape):
        indices.append(tir.indexmod(idx, size))
        idx = tir.indexdiv(idx, size)
    return indices[::-1]


def within_index(b: Any, e: Any, s: Any, i: Any) -> Any:
    """Whether the slice `b:e:s` takes position `i`."""
    between = tir.Select(s < 0, tir.all(i <= b, i > e), tir.all(i >= b, i < e))
    return tir.all(between, tir.floormod(i - b, s).equal(0))


def make_idx(b: Any, e: Any, s: Any, z: Any, i: Any) -> Any:
    """Where position `i` of an axis of size `z` stands in the slice `b:e:s`, which must take it."""
    start = tir.Select(s < 0, tir.min(b, z - 1), b)
    return tir.Select(within_index(start, e, s, i), tir.floordiv(i - start, s), 0)


def const_matrix(matrix: Any, name: str = "const_matrix", attrs: Any = None) -> Any:
    result = table(np.asarray(matrix), name)
    result.op.attrs = dict(attrs or {"const_matrix": True})
    return classic(result)


def const_vector(vector: Any, name: str = "const_vector") -> Any:
    return classic(table(np.asarray(vector), name))


def traverse_inline(s: Any, final_op: Any, callback: Callable[[Any], None]) -> None:
    """Hands a schedule's author the computations that matter, with the cheap ones after them out of the way.

    The injective stages that lead to `final_op` are inlined, unless they are outputs. `callback` gets each of those
    and each other computation that they read, once, producers first.
    """

    def sources(op: Any) -> list[Any]:
        read = [tensor.op for tensor in op.input_tensors] if tag.is_injective(op.tag) else []
        return [source for source in read if isinstance(native(source), ComputeOp)]

    order, path = [], [(final_op, iter(sources(final_op)))]
    met = {final_op}
    while path:
        source = next((op for op in path[-1][1] if op not in met), None)
        if source is None:
            order.append(path.pop()[0])
        else:
            met.add(source)
            path.append((source, iter(sources(source))))

    for op in order:
        if tag.is_injective(op.tag) and op not in s.outputs:
            s[op].compute_inline()
    for op in order:
        callback(op)
