"""Equals of the operations whose second derivative torch lacks, or gets wrong.

Each is a handler: it takes the operation that it stands in for, and then that one's arguments.
It returns NotImplemented where that one will do.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import internals
from .watcher import Handlers


def attention(
    fused: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """torch's math backend, which it can otherwise only choose for the whole process."""
    device = query.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        operands = [
            t.to(dtype) if t is not None and t.is_floating_point() and t.itemsize < 8 else t
            for t in (query, key, value, attn_mask)
        ]
        with torch.autocast(device, enabled=False):
            return attention(fused, *operands, dropout_p, is_causal, **options)  # type: ignore[arg-type, call-arg]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    operation = internals.math_attention
    return operation(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


_multi_head = internals.opened(
    F.multi_head_attention_forward,
    scaled_dot_product_attention=lambda *args, **kwargs: attention(None, *args, **kwargs),
)


def multi_head_attention(fused: Any, *args: Any, **kwargs: Any) -> Any:
    return _multi_head(*args, **kwargs)


def weight_norm(fused: Any, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused one's backward pass takes the norm for a constant."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def layer_norm(
    fused: Any,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """torch's second derivative fails on a bias without a weight."""
    if weight is not None or bias is None:
        return NotImplemented
    return fused(input, normalized_shape, torch.ones_like(bias), bias, *args, **kwargs)


SUBSTITUTES: Handlers = {
    F.scaled_dot_product_attention: attention,
    F.multi_head_attention_forward: multi_head_attention,
    internals.weight_norm: weight_norm,
    F.layer_norm: layer_norm,
    torch.layer_norm: layer_norm,
}
