"""Calling built functions on MXNet's arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from tvm.runtime.ndarray import from_dlpack


def to_mxnet_func(func: Callable[..., Any], const_loc: Collection[int] | None = None) -> Callable[..., None]:
    """It waits for MXNet's work on the arrays, and for its own. Those at the positions `const_loc` are only read."""

    def shared(position: int, argument: Any) -> Any:
        if not hasattr(argument, "to_dlpack_for_write"):
            return argument
        is_constant = position in (const_loc or ())
        return from_dlpack(argument.to_dlpack_for_read() if is_constant else argument.to_dlpack_for_write())

    def call(*args: Any) -> None:
        arguments = [shared(position, argument) for position, argument in enumerate(args)]
        func(*arguments)
        for device in {argument.device for argument in arguments if hasattr(argument, "device")}:
            device.sync()

    return call
