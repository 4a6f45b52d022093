"""The texture scopes: three ways to lay a tensor whose last axis is 4 long into a two-dimensional RGBA image."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime.plan import Image

CHANNELS = 4
RANK = 5
SCOPES = {"global.texture-weight": 1, "global.texture-nhwc": 2, "global.texture": 3}
"""How many of the leading axes make up the image's rows. Of equally good scopes, the first is preferred."""


def image_bytes(image: Image) -> int:
    return image.height * image.width * CHANNELS * as_dtype(image.dtype).bytes


def image_of(scope: str, dtype: str, shape: Sequence[int]) -> Image | None:
    """Read row by row, the image has the bytes of the row-major tensor. None for a tensor in a buffer."""
    if scope in ("", "global"):
        return None
    if scope not in SCOPES:
        raise Error(f"unknown storage scope {scope!r}; use one of global, {', '.join(SCOPES)}")
    if len(shape) != RANK or shape[-1] != CHANNELS:
        raise Error(f"a tensor in {scope} needs {RANK} axes, the last of size {CHANNELS}, not the shape {tuple(shape)}")
    return Image(dtype, *_sides(scope, shape))


def best_scope(shape: Sequence[int], limit: int) -> str:
    """The scope with the squarest image, of those whose sides are below `limit`; "global" if there is none."""
    sides = {scope: _sides(scope, shape) for scope in SCOPES}
    fitting = [scope for scope in SCOPES if all(0 < side < limit for side in sides[scope])]
    return min(fitting, key=lambda scope: max(sides[scope]) - min(sides[scope]), default="global")


def _sides(scope: str, shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[: SCOPES[scope]]), math.prod(shape[SCOPES[scope] : -1])
