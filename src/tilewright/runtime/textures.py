"""The texture scopes: three ways to lay a tensor whose last axis is 4 long into a two-dimensional RGBA image."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.runtime.plan import Image

CHANNELS = 4
RANK = 5
SCOPES = {"global.texture-weight": 1, "global.texture-nhwc": 2, "global.texture": 3}
"""How many of the leading axes make up the image's rows. Of equally good scopes, the first is preferred."""


def image_of(scope: str, dtype: str, shape: Sequence[int]) -> Image:
    """Read row by row, the image has the bytes of the row-major tensor."""
    if scope not in SCOPES:
        raise Error(f"unknown storage scope {scope!r}; use one of global, {', '.join(SCOPES)}")
    if len(shape) != RANK or shape[-1] != CHANNELS:
        raise Error(f"a tensor in {scope} needs {RANK} axes, the last of size {CHANNELS}, not the shape {tuple(shape)}")
    return Image(dtype, math.prod(shape[: SCOPES[scope]]), math.prod(shape[SCOPES[scope] : -1]))


def best_scope(shape: Sequence[int], limit: int) -> str:
    """The scope with the squarest image, of those whose sides are below `limit`; "global" if there is none."""
    images = {scope: image_of(scope, "", shape) for scope in SCOPES}
    fitting = [scope for scope, image in images.items() if 0 < image.height < limit and 0 < image.width < limit]
    return min(fitting, key=lambda scope: abs(images[scope].height - images[scope].width), default="global")
