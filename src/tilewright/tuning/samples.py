"""Values for a model's inputs and weights, where the user gave none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error
from tilewright.runtime.inputs import as_host_array, describe, in_order
from tilewright.runtime.plan import ANY_SIZE, ANY_SIZES, Port
from tilewright.runtime.sizes import evaluate_size


def made_up(shape: tuple[int, ...], dtype: DType, seed: int, scale: float = 1) -> np.ndarray:
    """Random floats and bytes. Wider integers are ones, which make sense as indices, masks and divisors alike."""
    random = np.random.default_rng(seed)
    if not (dtype.is_integer or dtype.is_bool):
        return np.asarray((random.random(shape, np.float32) - 0.5) * (2 * scale)).astype(dtype.numpy)
    if dtype.bits > 8:
        return np.ones(shape, dtype.numpy)
    low, high = max(int(dtype.lowest), -16), min(int(dtype.highest), 16)
    return np.asarray(random.integers(low, high + 1, shape)).astype(dtype.numpy)


def sizes_of(ports: Sequence[Port], given: Mapping[str, Any]) -> dict[str, int]:
    """The symbols that the given inputs settle."""
    return {
        symbol: size
        for port in ports
        for symbol, size in zip(port.shape, getattr(given.get(port.name), "shape", ()), strict=False)
        if isinstance(symbol, str)
    }


def complete_inputs(ports: Sequence[Port], given: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    """All of them, as arrays on the host."""
    missing = {port.name: _input(port, sizes, seed) for seed, port in enumerate(ports, 1000) if port.name not in given}
    return {
        port.name: value if value is None or getattr(port, "sequence", False) else as_host_array(port, value)
        for port, value in zip(ports, in_order(ports, {**missing, **given}), strict=True)
    }


def _input(port: Port, sizes: Mapping[str, int], seed: int) -> np.ndarray:
    if getattr(port, "sequence", False) or ANY_SIZE in port.shape or ANY_SIZES in port.shape:
        raise Error(f"can't make up a value for the input {describe(port)}; give one to tune with")
    return made_up(tuple(max(0, evaluate_size(size, sizes)) for size in port.shape), as_dtype(port.dtype), seed)
