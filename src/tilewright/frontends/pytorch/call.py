"""An ATen operator's call as its converter sees it, and the table of converters.

A converter takes the operator's own arguments: a tensor is a `Value`, and a symbolic size an expression. If it has the
keyword `out`, it is also told what PyTorch has inferred of the result, so that no rule for types or shapes is repeated.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tilewright import ops
from tilewright.dtype import FLOAT32, DType, Minifloat, as_dtype
from tilewright.errors import Error
from tilewright.frontends.converters import Converters
from tilewright.frontends.pytorch.sizes import Sizes, as_tensor, text_of
from tilewright.graph import Value, constant, lazy_constant
from tilewright.ir.shapes import Shape, same_shape
from tilewright.ops.rules import accumulator

# Where and how a tensor is stored is our own choice, and `out` has the type.
CONVERTERS = Converters(["out", "dtype", "device", "layout", "memory_format", "non_blocking", "pin_memory"])
"""By an overload's name, such as "aten.max.dim", or for all that have none of their own, "aten.max"."""
converts = CONVERTERS.converts

TRAINING = "only inference is supported, but the model is in training mode; call its eval() first"


def element_type(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    try:
        return as_dtype(name)
    except Error:
        raise Error(f"the element type {name} is not supported") from None


def tensor_constant(tensor: torch.Tensor, name: str = "") -> Value:
    if tensor.is_meta or tensor.layout != torch.strided or type(tensor.detach()) is not torch.Tensor:
        kind = "on the meta device" if tensor.is_meta else f"a {type(tensor).__name__} with the layout {tensor.layout}"
        raise Error(f"the weight {name!r} is {kind}; only dense tensors with values are supported")
    dtype = element_type(tensor.dtype)

    def load() -> np.ndarray:
        # NumPy lacks some of PyTorch's types, so the bits are passed.
        bits = tensor.detach().resolve_neg().cpu().view(getattr(torch, f"int{8 * dtype.bytes}"))
        return np.from_dlpack(bits).view(dtype.numpy)

    return lazy_constant(dtype, tensor.shape, load, name)


class Result:
    """What PyTorch has inferred of a node's first result."""

    def __init__(self, node: torch.fx.Node, sizes: Sizes) -> None:
        self.node, self._sizes = node, sizes
        example = node.meta.get("val")
        self.example: Any = example[0] if isinstance(example, tuple | list) and example else example

    @property
    def dtype(self) -> DType:
        return element_type(self.example.dtype)

    @property
    def shape(self) -> Shape:
        return self.sizes(self.example.shape)

    @property
    def is_known(self) -> bool:
        """Whether its shape follows from what came before."""
        return not any(self._sizes.unbound(text_of(size)) for size in self.example.shape)

    def sizes(self, numbers: Any) -> Shape:
        return tuple(self._sizes(text_of(number)) for number in numbers)

    @property
    def wants_more(self) -> bool:
        """Whether any result but the first is read."""
        return any(user.args[1] and user.users for user in self.node.users if user.target is operator.getitem)

    def fitted(self, results: Sequence[Value]) -> list[Value]:
        """Several results, each in the type and the shape that PyTorch has for it."""
        pairs = zip(results, self.node.meta["val"], strict=False)
        return [reshaped(converted(y, element_type(like.dtype)), self.sizes(like.shape)) for y, like in pairs]

    @property
    def operands(self) -> list[Any]:
        """PyTorch's stand-in for each argument."""
        return [x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in self.node.args]

    @property
    def viewed_shape(self) -> Shape:
        """The shape that its only reader gives it."""
        readers = list(self.node.users)
        views = (torch.ops.aten.reshape.default, torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
        return (
            self.sizes(readers[0].meta["val"].shape) if len(readers) == 1 and readers[0].target in views else self.shape
        )


def converted(x: Any, dtype: DType | str) -> Value:
    """A tensor or a number, as a tensor of that type."""
    if isinstance(x, int | float):
        with np.errstate(all="ignore"):
            return constant(np.asarray(x).astype(as_dtype(dtype).numpy))
    x = as_tensor(x)
    return x if x.dtype == dtype else _cast(x, as_dtype(dtype))


def _cast(x: Value, dtype: DType) -> Value:
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 32:  # it wraps, as an integer would
        return ops.cast(ops.cast(x, dtype="int32"), dtype=dtype)
    if dtype.coding is None:
        return ops.cast(x, dtype=dtype)
    x = converted(x, FLOAT32)
    if isinstance(dtype.coding, Minifloat):
        return ops.encode(x, dtype=dtype, saturate=_saturates(dtype))
    # Of the powers of two, the least stands for all that is smaller, but none for what is too large.
    return ops.encode(ops.where(ops.less(ops.absolute(x), 1.5 * 2**127), x, math.nan), dtype=dtype, saturate=True)


@functools.cache
def _saturates(dtype: DType) -> bool:
    """It depends on the type, and on PyTorch's version."""
    with unset_fake_temporarily():
        return bool(torch.tensor(1e30, device="cpu").to(getattr(torch, dtype)).float().isfinite())


def widened(x: Value) -> Value:
    """An operator of several steps takes them in float32 and rounds once, if its type is narrower."""
    return converted(x, accumulator(x.dtype))


def reshaped(x: Value, shape: Shape) -> Value:
    return x if same_shape(x.shape, shape) else ops.reshape(x, shape=tuple(shape))


def expanded(x: Value, shape: Shape) -> Value:
    return x if same_shape(x.shape, shape) else ops.broadcast_to(x, shape=tuple(shape))
