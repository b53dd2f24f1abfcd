"""Exact, faster second derivatives of convolution and batch normalization.

Each is a hook on the operation's autograd node. torch computes the first derivative as usual, and
the hook gives it another graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .internals import BATCH_NORMS, CONVOLUTION, saved, unpacks_once

Gradients = Sequence[Tensor | None]
aten = torch.ops.aten


class _Regrafted(torch.autograd.Function):
    """Returns `results`, as functions of (grad_output, input, weight) with derivative `rule`."""

    @staticmethod
    def forward(ctx: Any, rule: Any, results: Gradients, *operands: Tensor | None) -> Any:
        ctx.rule = rule
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return tuple(None if result is None else result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *probes: Tensor | None) -> Any:
        return None, None, *ctx.rule(*ctx.saved_tensors, *probes, ctx.needs_input_grad[2:])


def _convolution(node: Any, results: Gradients, grads: Gradients) -> Gradients | None:
    """Convolution is bilinear, so its second derivative is more convolutions of the same shapes.

    torch instead swaps batch and channels, and convolves with a kernel as large as the image.
    """
    if grads[0] is None or unpacks_once(node) or grads[0].is_complex():
        return None
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    geometry = saved(node, *names)

    def rule(gy: Tensor, x: Tensor, w: Tensor, ux: Any, uw: Any, ub: Any, needs: Any) -> Any:
        mask = [needs[1] and uw is not None, needs[2] and ux is not None, False]
        operands = (x if ux is None else ux), (w if uw is None else uw)
        dx, dw, _ = aten.convolution_backward(gy, *operands, None, *geometry, mask)
        pairs = [(a, b) for a, b in ((ux, w), (x, uw)) if a is not None and b is not None]
        dgy = aten.convolution(*pairs.pop(), ub, *geometry) if pairs else None
        if pairs:
            dgy += aten.convolution(*pairs.pop(), None, *geometry)
        elif dgy is None and ub is not None:
            dgy = ub.view(-1, *[1] * (gy.ndim - 2)).expand_as(gy)
        return dgy, dx if mask[0] else None, dw if mask[1] else None

    return _Regrafted.apply(rule, results, grads[0], *saved(node, "input", "weight"))


def _batch_norm(node: Any, results: Gradients, grads: Gradients) -> Gradients | None:
    """With n = (x - mean) * r and P(v) = v - mean(v) - n * mean(v * n), the gradient is w r P(gy).

    P is what the fused first derivative computes, so that does most of the second one too.
    """
    if grads[0] is None or unpacks_once(node) or any(result is None for result in results):
        return None
    training, mean, r = saved(node, "training", "result1", "result2")
    if not training or r.itemsize < 4:
        return None
    _, gy_n, gy_sum = (result.detach() for result in results)  # type: ignore[union-attr]

    def rule(gy: Tensor, x: Tensor, w: Tensor, ux: Any, uw: Any, ub: Any, needs: Any) -> Any:
        ux = torch.zeros_like(x) if ux is None else ux
        uw, ub = (torch.zeros_like(w) if u is None else u for u in (uw, ub))
        count, shape = x.numel() // len(w), (-1, *[1] * (x.ndim - 2))
        p, ux_n, _ = aten.native_batch_norm_backward(  # p = r P(ux)
            ux, x, torch.ones_like(w), None, None, mean, r, True, 0.0, [True] * 3
        )
        dw = (p * gy).sum((0, *range(2, x.ndim)), dtype=w.dtype)
        centred, wr = x - mean.view(shape), w * r / count
        dgy = torch.addcmul(ub.view(shape), centred, (uw * r).view(shape)).addcmul_(
            p, w.view(shape)
        )
        by_gy = (uw - wr * ux_n) * r  # dx = by_gy P(gy) - wr (gy_n p + dw n)
        by_centred = -(by_gy * gy_n / count + wr * dw) * r
        dx = torch.addcmul((by_gy * gy_sum / -count).view(shape), centred, by_centred.view(shape))
        return dgy, dx.addcmul_(gy, by_gy.view(shape)).addcmul_(p, (-wr * gy_n).view(shape)), dw

    return _Regrafted.apply(rule, results, grads[0], *saved(node, "input", "weight"))


SHORTCUTS: dict[str, Callable[[Any, Gradients, Gradients], Gradients | None]] = {
    CONVOLUTION: _convolution,
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
}
