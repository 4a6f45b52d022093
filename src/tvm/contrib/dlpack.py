"""Calling built functions on other frameworks' tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm.runtime.ndarray import from_dlpack


def convert_func(tvm_func: Callable[..., Any], tensor_type: type, to_dlpack_func: Callable[[Any], Any]) -> Any:
    return lambda *args: tvm_func(*(from_dlpack(to_dlpack_func(x)) if isinstance(x, tensor_type) else x for x in args))


def to_pytorch_func(tvm_func: Callable[..., Any]) -> Any:
    import torch

    return convert_func(tvm_func, torch.Tensor, torch.utils.dlpack.to_dlpack)
