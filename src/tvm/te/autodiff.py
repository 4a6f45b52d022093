"""Gradients of tensor expressions. See docs/gradients.md."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import te
from tvm._views import classic
from tvm.error import InvalidValue
from tvm.te.tensor import Tensor


def gradient(output: Tensor, inputs: Tensor | Sequence[Tensor], head: Tensor | None = None) -> list[Tensor]:
    """For each input, `head` times the Jacobian of `output`, or without a head the whole Jacobian.

    `head` has the shape `prefix + output.shape`, and a result the shape `prefix + input.shape`.
    """
    tensors = list(inputs) if isinstance(inputs, Sequence) else [inputs]
    for each in (output, *tensors, output if head is None else head):
        if not isinstance(each, Tensor):
            raise InvalidValue(f"te.gradient takes tensors, not a {type(each).__name__}")
    return classic(te.gradient(output.native, [x.native for x in tensors], None if head is None else head.native))
