"""Attention, on [batch, sequence, heads, width]. Whatever the mask, nothing holds all queries by all keys."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention_blocks import InBlocks, uses_cudnn
from .attention_flash import Flash, suits_flash
from .attention_flex import Flex, suits_flex
from .attention_scores import AttentionUse, Scores, by_head, by_position
from .common import LOW, Compiled, opaque, wide, wide_dtype


def _method_for(use: AttentionUse, compiled: Compiled | None) -> InBlocks | Flash | Flex:
    """The fastest that can do it. Inside a compiled function there is no `compiled`, which `flex_attention` needs."""
    if use.is_empty or uses_cudnn(use):
        return InBlocks(use)
    if compiled and suits_flex(use):
        return Flex(use, compiled)
    if suits_flash(use):
        return Flash(use)
    return InBlocks(use)


def _attended(
    use: AttentionUse, like: Tensor, random: torch.Generator | None, compiled: Compiled | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the log-sum-exp, and what dropout's gradient needs to draw the same."""
    out, lse, seed = _method_for(use, compiled).forward(random)
    return by_position(out, like), lse.contiguous(), seed


def _gradients(
    use: AttentionUse, out: Tensor, lse: Tensor, grad: Tensor, seed: Tensor | None, compiled: Compiled | None
) -> tuple[Tensor, Tensor, Tensor]:
    q_grad, k_grad, v_grad = _method_for(use, compiled).backward(by_head(out), lse, by_head(grad), seed)
    return by_position(q_grad, out), by_position(k_grad, out), by_position(v_grad, out)


@opaque(
    lambda q, k, v, *_: (
        q.new_empty(*q.shape[:3], v.shape[3]),
        q.new_empty(q.transpose(1, 2).shape[:3], dtype=wide_dtype(q)),
    )
)
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    first: int,
    left: int | None,
    right: int | None,
    scale: float,
    soft_cap: float | None,
    mask_value: float | None,
) -> tuple[Tensor, Tensor]:
    use = AttentionUse(q, k, v, mask, Scores(first, left, right, scale, soft_cap, mask_value), 0.0)
    return _attended(use, q, None, None)[:2]


@opaque(lambda out, lse, grad, q, k, v, *_: (q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)))
def attend_grad(
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    first: int,
    left: int | None,
    right: int | None,
    scale: float,
    soft_cap: float | None,
    mask_value: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    use = AttentionUse(q, k, v, mask, Scores(first, left, right, scale, soft_cap, mask_value), 0.0)
    return _gradients(use, out, lse, grad, None, None)


def _share_of_keys(q: Tensor, lse: Tensor) -> Tensor:
    """The weight that each query's sink, which is its last channel, leaves to the keys."""
    return (lse.mT[..., None] - wide(q[..., -1:])).sigmoid()


def flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    scores: Scores,
    dropout: float = 0.0,
    random: torch.Generator | None = None,
    stored_as: tuple[int, torch.dtype] | None = None,
    compiled: Compiled | None = None,
) -> Any:
    """Without `compiled`, it may be part of a compiled function. Paddle's programs store a longer log-sum-exp."""
    queries = q[..., : k.shape[3]]
    seed = None
    if compiled:
        out, lse, seed = _attended(AttentionUse(queries, k, v, attn_mask, scores, dropout), q, random, compiled)
    else:
        out, lse = attend(queries, k, v, attn_mask, *scores)
    if q.shape[3] > k.shape[3]:
        out = (out * _share_of_keys(q, lse)).to(out.dtype)
    if stored_as:
        length, dtype = stored_as
        lse = F.pad(lse, (0, length - lse.shape[2])).to(dtype)
    if not dropout:
        seed = q.new_zeros(2, dtype=torch.int64)
    return out, None, lse, seed


def flash_attn_grad(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    attn_mask: Tensor | None,
    out_grad: Tensor,
    scores: Scores,
    dropout: float = 0.0,
    seed_offset: Tensor | None = None,
    compiled: Compiled | None = None,
) -> Any:
    lse = softmax_lse[..., : q.shape[1]]
    if lse.dtype in LOW:
        # One that was rounded to 16 bits is too coarse.
        lse = flash_attn(q, k, v, attn_mask, scores, compiled=compiled)[2]
    sink_grad = None
    if q.shape[3] > k.shape[3]:
        # The kernels read `out` only for its product with its gradient, and that is then right for a sink too.
        share = _share_of_keys(q, lse)
        sink_grad = ((share - 1) * (out * out_grad).sum(3, keepdim=True, dtype=share.dtype)).to(q.dtype)
        out_grad = (out_grad * share).to(out.dtype)
    queries = q[..., : k.shape[3]]
    if compiled:
        use = AttentionUse(queries, k, v, attn_mask, scores, dropout)
        q_grad, k_grad, v_grad = _gradients(use, out, lse, out_grad, seed_offset, compiled)
    else:
        q_grad, k_grad, v_grad = attend_grad(out, lse, out_grad, queries, k, v, attn_mask, *scores)
    if sink_grad is not None:
        q_grad = torch.cat([q_grad, sink_grad], 3)
    return q_grad, k_grad, v_grad
