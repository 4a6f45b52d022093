"""Random weights for a network."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from nnvm._lower import Lowered
from nnvm.symbol import Symbol
from tvm._views import sizes
from tvm.relay.testing.init import Xavier
from tvm.runtime.ndarray import NDArray, array


def create_workload(
    net: Symbol,
    batch_size: int,
    image_shape: Sequence[int] | None = (3, 224, 224),
    dtype: str = "float32",
    initializer: Callable[[str, np.ndarray], None] | None = None,
    seed: int = 0,
) -> tuple[Symbol, dict[str, NDArray]]:
    """The network, and values for all of its inputs but "data"."""
    np.random.seed(seed)
    fill, shapes = initializer or Xavier(), {"data": (batch_size, *(image_shape or (3, 224, 224)))}
    inputs = Lowered(net, shapes, dtype).inputs
    params = {x.name: np.zeros(sizes(x.shape), x.dtype.numpy) for x in inputs if x.name != "data"}
    for name, values in params.items():
        fill(name, values)
    return net, {name: array(values) for name, values in params.items()}
