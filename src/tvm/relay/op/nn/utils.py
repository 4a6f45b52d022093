"""Padding in full: before each axis, and then after each."""

from __future__ import annotations

from typing import Any

from tvm.topi.nn.utils import get_pad_tuple


def get_pad_tuple1d(padding: Any) -> tuple[Any, ...]:
    return get_pad_tuple(padding, (1,))


def get_pad_tuple2d(padding: Any) -> tuple[Any, ...]:
    return get_pad_tuple(padding, (1, 1))


def get_pad_tuple3d(padding: Any) -> tuple[Any, ...]:
    return get_pad_tuple(padding, (1, 1, 1))
