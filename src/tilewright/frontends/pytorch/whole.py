"""Functions that AOTAutograd takes apart whatever it is told, into pieces that are slow or don't mean what eager does.

It leaves another's operator alone, so each of them has a stand-in that calls an operator of ours.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright.frontends.pytorch.attention_gradient import attention_gradient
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


def _interpolate_backward(
    gradient: torch.Tensor,
    shape: Sequence[int],
    size: Sequence[int] | None,
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
    antialias: bool,
) -> torch.Tensor:
    _, pull_back, *_ = torch.func.vjp(
        lambda x: _interpolate(x, size, scales, mode, align_corners, antialias), gradient.new_zeros(shape)
    )
    return pull_back(gradient)[0].contiguous()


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
torch.library.custom_op("tilewright::interpolate_backward", _interpolate_backward, mutates_args=()).register_fake(
    lambda gradient, shape, *_: gradient.new_empty(shape)
)


def _note_interpolation(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.arguments = (inputs[0].shape, *inputs[1:])


def _through_interpolation(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return torch.ops.tilewright.interpolate_backward(gradient, *ctx.arguments), None, None, None, None, None


def _note_attention(ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Any, output: torch.Tensor) -> None:
    q, k, v, mask, _, ctx.is_causal = inputs
    ctx.scale = keyword_only_inputs["scale"]
    ctx.save_for_backward(q, k, v, output, mask)


def _through_attention(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    q, k, v, output, mask = ctx.saved_tensors
    with torch.autocast(gradient.device.type, enabled=False):
        return *attention_gradient(gradient, q, k, v, output, mask, ctx.is_causal, ctx.scale)[:3], None, None, None


torch.library.register_autograd("tilewright::interpolate", _through_interpolation, setup_context=_note_interpolation)
torch.library.register_autograd("tilewright::attention", _through_attention, setup_context=_note_attention)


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
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    like = functional.scaled_dot_product_attention(*arguments, **options)
    if dropout_p:  # a fused kernel would keep to itself what it drops
        with sdpa_kernel(SDPBackend.MATH):
            return torch.empty_like(like).copy_(functional.scaled_dot_product_attention(*arguments, **options))
    hides_keys = is_causal if attn_mask is None else attn_mask.dtype is torch.bool
    if not hides_keys:
        return like
    q, k, v = (x.to(like.dtype) for x in (query, key, value))
    return torch.ops.tilewright.attention(q, k, v, attn_mask, 0.0, is_causal, **options)


def _multi_head_attention(*arguments: Any, **keywords: Any) -> Any:
    """Its call of attention is hidden from `_whole_attention`."""
    given = inspect.signature(functional.multi_head_attention_forward).bind(*arguments, **keywords).arguments
    drops = given["dropout_p"] and given.get("training", True)
    with sdpa_kernel(SDPBackend.MATH) if drops else contextlib.nullcontext():
        return functional.multi_head_attention_forward(*arguments, **keywords)


STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.interpolate: _whole_interpolation,
    functional.upsample: _whole_interpolation,
    functional.upsample_nearest: _whole_interpolation,
    functional.upsample_bilinear: lambda input, size=None, scale_factor=None: _whole_interpolation(
        input, size, scale_factor, "bilinear", True
    ),
    functional.one_hot: _whole_one_hot,
    functional.scaled_dot_product_attention: _whole_attention,
    functional.multi_head_attention_forward: _multi_head_attention,
}


@functools.cache
def _stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        """Our operators have no rules for `torch.func` or for forward-mode gradients."""
        is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
        return (function if is_transformed else STAND_INS[function])(*arguments, **keywords)

    return stand_in


@contextlib.contextmanager
def keeping_whole(module: fx.GraphModule) -> Iterator[None]:
    """Changes Dynamo's graph, and those of its branches and loops, for the time that it takes to trace them."""
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    calls = {node: node.target for part in parts for node in part.graph.nodes if node.op == "call_function"}
    refuse_mistaken(calls.values())

    def retarget(choose: Callable[[Any], Any]) -> None:
        for node, target in calls.items():
            if target in STAND_INS:
                node.target = choose(target)
        for part in parts:
            part.recompile()

    retarget(_stand_in)
    try:
        yield
    finally:
        retarget(lambda target: target)
