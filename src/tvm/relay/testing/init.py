"""Random weights for a network."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.ops.rules import one_of
from tvm.ir import IRModule
from tvm.relay import transform
from tvm.runtime.ndarray import NDArray, array


class Xavier:
    """Fills an array by the end of its name: a scale or a variance with ones, a shift with zeros, others at random."""

    def __init__(
        self, rnd_type: str = "uniform", factor_type: str = "avg", magnitude: float = 3, seed: int = 0
    ) -> None:
        one_of(rnd_type, ("uniform", "gaussian"), "rnd_type")
        one_of(factor_type, ("avg", "in", "out"), "factor_type")
        self._uniform, self._factor_type, self._magnitude = rnd_type == "uniform", factor_type, magnitude
        self._random = np.random.default_rng(seed)

    def __call__(self, desc: str, arr: np.ndarray) -> None:
        if desc.endswith(("bias", "beta", "mean", "gamma", "var")):
            arr[...] = desc.endswith(("gamma", "var"))
            return
        outputs, inputs = (size * math.prod(arr.shape[2:]) for size in (*arr.shape, 1, 1)[:2])
        fan = {"avg": (inputs + outputs) / 2, "in": inputs, "out": outputs}[self._factor_type]
        noise = self._random.uniform(-1, 1, arr.shape) if self._uniform else self._random.standard_normal(arr.shape)
        arr[...] = noise * math.sqrt(self._magnitude / fan)


def create_workload(
    net: Any, initializer: Callable[[str, np.ndarray], None] | None = None, seed: int = 0
) -> tuple[IRModule, dict[str, NDArray]]:
    """The typed module, and values for all of its parameters but "data"."""
    mod = transform.InferType()(IRModule.from_expr(net))
    fill, params = initializer or Xavier(seed=seed), {}
    for param in mod["main"].params:
        if param.name_hint != "data":
            values = np.zeros(param.checked_type.concrete_shape, param.checked_type.dtype.numpy)
            fill(param.name_hint, values)
            params[param.name_hint] = array(values)
    return mod, params
