"""Functions that AOTAutograd takes apart whatever it is told, into pieces that are slow or don't mean what eager does.

It leaves another's operator alone, so each of them has a stand-in that calls an operator of ours.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from tilewright.frontends.pytorch.decomposing import refuse_mistaken


def _interpolate(
    x: torch.Tensor,
    size: Sequence[int] | None,
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
    antialias: bool,
) -> torch.Tensor:
    return functional.interpolate(x, size, scales, mode, align_corners, antialias=antialias)


def _one_hot(x: torch.Tensor, classes: int) -> torch.Tensor:
    return functional.one_hot(x, classes)


def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    return functional.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
    )


torch.library.custom_op("tilewright::attention", _attention, mutates_args=()).register_fake(_attention)
torch.library.custom_op("tilewright::interpolate", _interpolate, mutates_args=()).register_fake(_interpolate)
torch.library.custom_op("tilewright::one_hot", _one_hot, mutates_args=()).register_fake(_one_hot)


def _whole_interpolation(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    def plainly() -> torch.Tensor:
        return functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)

    if mode in ("area", "lanczos"):
        return plainly()
    # PyTorch's own call checks the arguments, and says what size and, under autocast, what type the result has.
    like = plainly()
    if scale_factor is None or recompute_scale_factor:
        sizes, scales = like.shape[2:], None
    else:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * (input.ndim - 2)
        sizes, scales = None, list(map(float, factors))
    return torch.ops.tilewright.interpolate(input.to(like.dtype), sizes, scales, mode, align_corners, antialias)


def _whole_one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    if isinstance(num_classes, int) and num_classes == -1:
        return torch.ops.tilewright.one_hot(input, functional.one_hot(input).shape[-1])
    return torch.ops.tilewright.one_hot(input, num_classes)


def _whole_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """PyTorch would add minus infinity to the scores of hidden keys, which doesn't hide a NaN."""
    like = functional.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    hides_keys = is_causal if attn_mask is None else attn_mask.dtype is torch.bool
    if dropout_p or not hides_keys:
        return like
    q, k, v = (x.to(like.dtype) for x in (query, key, value))
    return torch.ops.tilewright.attention(q, k, v, attn_mask, 0.0, is_causal, **options)


STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.interpolate: _whole_interpolation,
    functional.upsample: _whole_interpolation,
    functional.upsample_nearest: _whole_interpolation,
    functional.upsample_bilinear: lambda input, size=None, scale_factor=None: _whole_interpolation(
        input, size, scale_factor, "bilinear", True
    ),
    functional.one_hot: _whole_one_hot,
    functional.scaled_dot_product_attention: _whole_attention,
}


def keep_whole(module: fx.GraphModule) -> None:
    """Changes Dynamo's graph, and those of its branches and loops."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            refuse_mistaken(node.target for node in part.graph.nodes)
            for node in part.graph.nodes:
                if node.op == "call_function":
                    node.target = STAND_INS.get(node.target, node.target)
            part.recompile()
