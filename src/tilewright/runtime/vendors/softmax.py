"""What MIOpen and cuDNN share: softmax along any axis, as one over the channels of a 4-D tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tilewright.runtime.array import Array
from tilewright.runtime.vendors.library import Session

CHANNEL_MODE = 1
_ALGORITHMS = {"softmax": 1, "log_softmax": 2}  # both libraries number them alike


def softmaxes(forward: Callable[..., None]) -> dict[str, Callable[..., None]]:
    """The two routines, given `forward(session, algorithm, shape, x, y)`."""

    def call(algorithm: int, session: Session, x: Array, y: Array, axis: int) -> None:
        axis %= len(x.shape)
        forward(session, algorithm, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]), 1), x, y)

    return {name: functools.partial(call, algorithm) for name, algorithm in _ALGORITHMS.items()}
