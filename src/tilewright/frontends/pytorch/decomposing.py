"""Where PyTorch's own decompositions don't give what eager does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tilewright.errors import Error

_ROUNDING_AT_EACH_STEP = {
    "_euclidean_dist",
    "binary_cross_entropy_with_logits",
    "native_dropout_backward",
    "nll_loss2d_forward",
    "nll_loss_forward",
    "renorm",
}
_MISTAKEN = {"multi_margin_loss", "multilabel_margin_loss", "multilabel_margin_loss_forward"}
"""PyTorch applies these whatever it is told. They differ from eager at a NaN, and count the labels after the last."""


def _name(target: Any) -> str:
    return getattr(target, "__name__", "").partition(".")[0]


def rounding_once(target: Any, rule: Callable[..., Any]) -> Callable[..., Any]:
    """An operator's decomposition, made to take the steps for narrow floats in float32 if it doesn't already."""

    def in_float32(*arguments: Any, **keywords: Any) -> Any:
        narrow = arguments[0].dtype
        if narrow not in (torch.float16, torch.bfloat16):
            return rule(*arguments, **keywords)
        arguments, keywords = pytree.tree_map_only(
            torch.Tensor, lambda x: x.float() if x.dtype is narrow else x, (arguments, keywords)
        )
        return pytree.tree_map_only(torch.Tensor, lambda y: y.to(narrow), rule(*arguments, **keywords))

    return in_float32 if _name(target) in _ROUNDING_AT_EACH_STEP else rule


def refuse_mistaken(targets: Iterable[Any]) -> None:
    """For the functions or operators that a graph calls before it is decomposed."""
    for name in _MISTAKEN.intersection(map(_name, targets)):
        raise Error(f"{name} is not supported: the form that PyTorch gives it for compilers has other values")
