"""Weights that lie in a file as plain bytes."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from tilewright.dtype import DType
from tilewright.errors import Error


def read_array(path: Path, dtype: DType, shape: tuple[int, ...], offset: int = 0) -> np.ndarray:
    try:
        return (
            np.fromfile(path, np.uint8, math.prod(shape) * dtype.bytes, offset=offset).view(dtype.numpy).reshape(shape)
        )
    except (OSError, ValueError) as error:
        raise Error(f"'{path}' is missing or cut short ({error})") from None
