"""Operators that say where or how to compute, and change no value."""

from __future__ import annotations

from typing import Any

from tilewright import ops
from tilewright.graph import Value
from tvm.relay._operator import operator


@operator()
def on_device(body: Value, device: Any, constrain_result: bool = False, constrain_body: bool = True) -> Any:
    """Places the call that gives `body`. The copies to and from its device are inserted."""
    return body


@operator()
def device_copy(data: Value, src_device: Any, dst_device: Any) -> Any:
    return ops.copy(data)


@operator("annotation")
def checkpoint(data: Value) -> Any:
    return data


@operator("annotation")
def stop_fusion(data: Value) -> Any:
    """A hint, which the compiler does not take."""
    return data
