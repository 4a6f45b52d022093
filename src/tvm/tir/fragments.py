"""The calls that tensor intrinsics make to tensor cores."""

from __future__ import annotations

from typing import Any

from tilewright.te import fragments
from tilewright.te.fragments import Action
from tvm._views import native, plain
from tvm.tir.arithmetic import PrimExpr

__all__ = ["tvm_fill_fragment", "tvm_load_matrix_sync", "tvm_mma_sync", "tvm_store_matrix_sync"]


def _fragment(data: Any, index: Any) -> fragments.Fragment:
    """A buffer of `ir_builder` stands for its data."""
    given = native(data)
    return given.address() if hasattr(given, "address") else given, native(index)


def tvm_fill_fragment(fragment: Any, m: Any, n: Any, k: Any, index: Any, value: Any) -> PrimExpr:
    return PrimExpr(fragments.fill(_fragment(fragment, index), plain([m, n, k]), native(value)))


def tvm_load_matrix_sync(
    fragment: Any, m: Any, n: Any, k: Any, index: Any, buffer_ptr: Any, stride: Any, layout: Any
) -> PrimExpr:
    matrix = native(buffer_ptr), native(stride), getattr(layout, "value", layout)
    return PrimExpr(fragments.transfer(Action.LOAD, _fragment(fragment, index), plain([m, n, k]), *matrix))


def tvm_store_matrix_sync(
    fragment: Any, m: Any, n: Any, k: Any, index: Any, buffer_ptr: Any, stride: Any, layout: Any
) -> PrimExpr:
    matrix = native(buffer_ptr), native(stride), getattr(layout, "value", layout)
    return PrimExpr(fragments.transfer(Action.STORE, _fragment(fragment, index), plain([m, n, k]), *matrix))


def tvm_mma_sync(
    fragment_d: Any,
    index_d: Any,
    fragment_a: Any,
    index_a: Any,
    fragment_b: Any,
    index_b: Any,
    fragment_c: Any,
    index_c: Any,
) -> PrimExpr:
    data, indices = (fragment_d, fragment_a, fragment_b, fragment_c), (index_d, index_a, index_b, index_c)
    return PrimExpr(fragments.multiply(*map(_fragment, data, indices)))
