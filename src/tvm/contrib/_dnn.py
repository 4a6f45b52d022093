"""What MIOpen and cuDNN share: softmax along any axis, as one over the channels of a 4-D tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tvm import topi
from tvm.contrib._vendor import Session, Vendor
from tvm.runtime.ndarray import NDArray

CHANNEL_MODE = 1
_ACCURATE, _LOGARITHMIC = 1, 2  # both libraries number the algorithms alike


def softmaxes(vendor: Vendor, forward: Callable[..., None], dtypes: tuple[str, ...]) -> list[Callable[..., Any]]:
    """The functions softmax and log_softmax, given `forward(session, algorithm, shape, x, y)`."""

    def call(algorithm: int, session: Session, x: NDArray, y: NDArray, axis: int) -> None:
        axis %= len(x.shape)
        forward(session, algorithm, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]), 1), x, y)

    def function(name: str, algorithm: int) -> Callable[..., Any]:
        tensor = vendor.operator(f"{name}.forward", getattr(topi.nn, name), functools.partial(call, algorithm), dtypes)
        return lambda x, axis=-1: tensor([x], axis)

    return [function("softmax", _ACCURATE), function("log_softmax", _LOGARITHMIC)]
