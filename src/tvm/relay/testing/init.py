"""Weights for a network. They come from NumPy's global generator, so that a seed gives TVM's values."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tilewright.ops.rules import one_of
from tvm.error import InvalidValue
from tvm.ir import IRModule
from tvm.relay import transform
from tvm.relay.expr import Expr
from tvm.runtime.ndarray import NDArray, array

Workload = tuple[IRModule, dict[str, NDArray]]
_ROLES = ("weight", "bias", "gamma", "beta", "mean", "var")


class Initializer:
    """Fills an array by the end of its name, with the method `_init_<end>`. A subclass gives `_init_weight`."""

    def __init__(self, **kwargs: object) -> None:
        self._kwargs = kwargs

    def __call__(self, desc: str, arr: np.ndarray) -> None:
        role = next((role for role in _ROLES if desc.endswith(role)), "default")
        getattr(self, f"_init_{role}")(desc, arr)

    def _zeros(self, name: str, arr: np.ndarray) -> None:
        arr[...] = 0

    def _ones(self, name: str, arr: np.ndarray) -> None:
        arr[...] = 1

    _init_bias = _init_beta = _init_mean = _zeros
    _init_gamma = _init_var = _ones

    def _init_weight(self, name: str, arr: np.ndarray) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs a method _init_weight, to fill {name!r}")

    def _init_default(self, name: str, arr: np.ndarray) -> None:
        raise InvalidValue(f"can't tell how to fill {name!r}; its name must end in one of {', '.join(_ROLES)}")


class Constant(Initializer):
    """The elements of a weight are equal, and add up to 1."""

    def _init_weight(self, name: str, arr: np.ndarray) -> None:
        arr[...] = 1 / max(arr.size, 1)


class Xavier(Initializer):
    """Random weights, scaled by their fan (Glorot and Bengio, 2010). An array of any other name counts as a weight."""

    def __init__(self, rnd_type: str = "uniform", factor_type: str = "avg", magnitude: float = 3) -> None:
        one_of(rnd_type, ("uniform", "gaussian"), "rnd_type")
        one_of(factor_type, ("avg", "in", "out"), "factor_type")
        super().__init__(rnd_type=rnd_type, factor_type=factor_type, magnitude=magnitude)
        self.rnd_type, self.factor_type, self.magnitude = rnd_type, factor_type, float(magnitude)

    def _init_weight(self, name: str, arr: np.ndarray) -> None:
        window = math.prod(arr.shape[2:])
        outputs, inputs = (size * window for size in (*arr.shape, 1, 1)[:2])
        fans = {"avg": (inputs + outputs) / 2, "in": inputs, "out": outputs}
        scale = math.sqrt(self.magnitude / (window if "depthwise" in name else fans[self.factor_type]))
        if self.rnd_type == "uniform":
            arr[...] = np.random.uniform(-scale, scale, arr.shape)
        else:
            arr[...] = np.random.normal(0, scale, arr.shape)

    _init_default = _init_weight


def create_workload(net: Expr, initializer: Callable[[str, np.ndarray], None] | None = None, seed: int = 0) -> Workload:
    """The typed module, and values for all of its parameters but "data"."""
    mod = transform.InferType()(IRModule.from_expr(net))
    np.random.seed(seed)
    fill, params = initializer or Xavier(), {}
    for name, kind in {param.name_hint: param.checked_type for param in mod["main"].params}.items():
        if name != "data":
            values = np.zeros(kind.concrete_shape, kind.dtype.numpy)
            fill(name, values)
            params[name] = array(values)
    return mod, params
