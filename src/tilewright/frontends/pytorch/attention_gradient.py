"""The gradient of attention, in PyTorch's operators, so that it is traced into the backward graph.

It computes the weights again. Only the queries, keys and values and the result are kept from the forward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def attention_gradient(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """At the queries, the keys, the values and the scores."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scale = 1 / torch.sym_sqrt(max(q.shape[-1], 1)) if scale is None else scale  # type: ignore[attr-defined]
    keys, values = _for_each_head(k, q), _for_each_head(v, q)
    scores = q.to(wide) @ keys.to(wide).mT * scale
    if is_causal:
        rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -torch.inf)
    if mask is not None:
        scores = torch.where(mask, scores, -torch.inf) if mask.dtype is torch.bool else scores + mask
    weights = aten._safe_softmax(scores, -1)
    mean = (gradient.to(wide) * result.to(wide)).sum(-1, keepdim=True)
    at_scores = weights * (gradient.to(wide) @ values.to(wide).mT - mean)
    at_products = (at_scores * scale).to(q.dtype)
    at_queries, at_keys, at_values = at_products @ keys, at_products.mT @ q, weights.to(q.dtype).mT @ gradient
    return at_queries.sum_to_size(q.shape), _summed(at_keys, k), _summed(at_values, v), at_scores


def _shares_heads(x: Tensor, full: Tensor) -> bool:
    return min(x.ndim, full.ndim) >= 3 and 1 < x.shape[-3] < full.shape[-3]


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if _shares_heads(x, q) else x


def _summed(gradient: Tensor, x: Tensor) -> Tensor:
    """Over the heads and the batches that share `x`."""
    if _shares_heads(x, gradient):
        gradient = gradient.unflatten(-3, (x.shape[-3], -1)).sum(-3)
    return gradient.sum_to_size(x.shape)


def _decomposition(target: Any) -> Callable[..., Any]:
    """Each of PyTorch's fused kernels has a backward operator of its own. Their parameters have the same names."""
    names = [parameter.name for parameter in target._schema.arguments]

    def decompose(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False)) | keywords
        q, k = given["query"], given["key"]
        mask, is_causal = given.get("attn_mask", given.get("attn_bias")), given.get("is_causal", False)
        if given["dropout_p"]:  # only that kernel knows what it has dropped
            return NotImplemented
        if is_causal and target is aten._scaled_dot_product_flash_attention_backward.default:  # from the lower right
            rows, columns = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
            mask, is_causal = columns <= rows[:, None] + (k.shape[-2] - q.shape[-2]), False
        *found, at_scores = attention_gradient(
            arguments[0], q, k, given["value"], given["out"], mask, is_causal, given.get("scale")
        )
        return tuple(found) if len(target._schema.returns) == 3 else (*found, _at_bias(at_scores, mask, given))

    return decompose


def _at_bias(at_scores: Tensor, bias: Tensor | None, given: dict[str, Any]) -> Tensor | None:
    return (
        at_scores.sum_to_size(bias.shape).to(bias.dtype) if bias is not None and given["grad_input_mask"][3] else None
    )


ATTENTION_GRADIENTS = {
    target: _decomposition(target)
    for target in (
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
        aten._scaled_dot_product_flash_attention_backward.default,
        aten._scaled_dot_product_efficient_attention_backward.default,
        aten._scaled_dot_product_cudnn_attention_backward.default,
    )
}
