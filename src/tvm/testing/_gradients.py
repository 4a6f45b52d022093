"""Compares gradients with finite differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

Arrays = Mapping[str, np.ndarray] | Sequence[np.ndarray]


def check_numerical_grads(
    function: Callable[..., float],
    input_values: Arrays,
    grad_values: Arrays,
    function_value: float | None = None,
    delta: float = 1e-3,
    atol: float = 1e-2,
    rtol: float = 0.1,
) -> None:
    """Asserts that each of `grad_values` is the gradient of a scalar function at the input of that name or position.

    The distance between the two may be `atol * sqrt(size) + rtol * the gradient's norm`. Where the slopes on the two
    sides of a point differ, as at a kink, any value between them is right.
    """
    inputs = {key: np.array(value) for key, value in _keyed(input_values).items()}

    def evaluate() -> float:
        is_named = isinstance(input_values, Mapping)
        return float(function(**{str(key): x for key, x in inputs.items()}) if is_named else function(*inputs.values()))

    middle = evaluate() if function_value is None else function_value
    for key, gradient in _keyed(grad_values).items():
        x = inputs[key]
        if np.shape(gradient) != x.shape:
            raise AssertionError(f"the gradient at {key!r} has the shape {np.shape(gradient)}, and not {x.shape}")
        nearest = np.zeros(x.shape)
        for index in np.ndindex(x.shape):
            origin, slopes = x[index], []
            for step in (delta, -delta):
                x[index] = origin + step
                slopes.append((evaluate() - middle) / step)
            x[index] = origin
            nearest[index] = np.clip(gradient[index], np.min(slopes), np.max(slopes))
        distance, allowed = (
            np.linalg.norm(nearest - gradient),
            atol * math.sqrt(x.size) + rtol * np.linalg.norm(nearest),
        )
        if not distance <= allowed < math.inf:
            raise AssertionError(
                f"the gradient at {key!r} is {distance:.3g} from the numerical one, and {allowed:.3g} is allowed:\n"
                f"{gradient}\nshould be\n{nearest}"
            )


def _keyed(arrays: Arrays) -> dict[str | int, np.ndarray]:
    return dict(arrays.items() if isinstance(arrays, Mapping) else enumerate(arrays))
