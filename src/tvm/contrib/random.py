"""Tensors of random numbers, drawn afresh by NumPy at each call."""

from __future__ import annotations

from typing import Any

import numpy as np

from tvm import te
from tvm.runtime.ndarray import NDArray
from tvm.runtime.registry import register_func


def _drawn(distribution: str, parameters: tuple[Any, Any], size: Any, dtype: str) -> te.Tensor:
    name = f"tvm.contrib.random.{distribution}"
    return te.extern(size, [], lambda _, outs: te.call_packed(name, *parameters, outs[0]), distribution, dtype)


def randint(low: int, high: int, size: Any, dtype: str = "int32") -> te.Tensor:
    return _drawn("randint", (int(low), int(high)), size, dtype)


def uniform(low: float, high: float, size: Any) -> te.Tensor:
    return _drawn("uniform", (float(low), float(high)), size, "float32")


def normal(loc: float, scale: float, size: Any) -> te.Tensor:
    return _drawn("normal", (float(loc), float(scale)), size, "float32")


def _register(distribution: str) -> None:
    def fill(first: Any, second: Any, out: NDArray) -> None:
        out.copyfrom(getattr(np.random, distribution)(first, second, out.shape))

    register_func(f"tvm.contrib.random.{distribution}", fill)


for _distribution in ("randint", "uniform", "normal"):
    _register(_distribution)


@register_func("tvm.contrib.random.random_fill")
def _random_fill(out: NDArray) -> None:
    """Values that are neither zero nor huge, to time kernels on."""
    dtype = out.native.dtype
    values = np.random.uniform(1, 10 if dtype.significant_bits >= 8 else 2, out.native.numpy_shape)
    out.copyfrom(values if dtype.is_float else values.astype("int8"))


register_func("tvm.contrib.random.random_fill_for_measure", _random_fill)
