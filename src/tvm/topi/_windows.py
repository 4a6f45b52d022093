"""The classic spellings of windows and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.ir import Dim
from tilewright.ops import Slide
from tvm._views import plain, sizes
from tvm.error import InvalidValue
from tvm.topi._adapt import per_axis


def get_pad_tuple(padding: Any, kernel: Sequence[int]) -> tuple[Any, ...]:
    """The padding before each axis, and then that after each: (top, left, bottom, right) in two dimensions."""
    reaches = plain(kernel)
    if isinstance(padding, str):
        if padding not in ("SAME", "VALID"):
            raise InvalidValue(f"unknown padding {padding!r}; use SAME, VALID or numbers")
        totals = [reach - 1 if padding == "SAME" else 0 for reach in reaches]
        return (*((total + 1) // 2 for total in totals), *(total // 2 for total in totals))
    given = sizes(padding)
    return given if len(given) == 2 * len(reaches) else per_axis(given, len(reaches), "the padding") * 2


def window(kernel: Sequence[Dim], stride: Any, dilation: Any, padding: Any, ceil: bool = False) -> tuple[Slide, ...]:
    rank, sizes = len(kernel), [size for size in kernel if isinstance(size, int)]
    if len(sizes) != rank:
        raise InvalidValue(f"a window's size must be known when building, but it is {list(kernel)}")
    strides, dilations = per_axis(stride, rank, "the stride"), per_axis(dilation, rank, "the dilation")
    pads = get_pad_tuple(padding, [(size - 1) * gap + 1 for size, gap in zip(sizes, dilations, strict=True)])
    return tuple(Slide(sizes[n], strides[n], dilations[n], pads[n], pads[rank + n], bool(ceil)) for n in range(rank))
