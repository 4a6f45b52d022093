"""Helpers for the authors of convolutions and their schedules."""

from __future__ import annotations

from typing import Any

from tvm.topi._windows import get_pad_tuple as get_pad_tuple
from tvm.topi._windows import window as window

get_pad_tuple1d = get_pad_tuple3d = get_pad_tuple_generic = get_pad_tuple


def infer_pad(data: Any, data_pad: Any) -> tuple[int, ...]:
    """The padding on either side of the height and the width, from the stages before and after it."""
    return infer_pad3d(data, data_pad, "NCHW")


def infer_pad3d(data: Any, data_pad: Any, layout: str) -> tuple[int, ...]:
    axes = [n for n, axis in enumerate(layout) if axis in "DHW"]
    return tuple(0 if data_pad is None else (int(data_pad.shape[n]) - int(data.shape[n])) // 2 for n in axes)


def infer_stride(data: Any, kernel: Any, out: Any) -> tuple[int, ...]:
    """From the stages of a convolution in NCHW, whose data has been padded."""
    return tuple(max((int(data.shape[n]) - int(kernel.shape[n])) // max(int(out.shape[n]) - 1, 1), 1) for n in (2, 3))
