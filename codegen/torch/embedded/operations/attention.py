"""Attention and the rotary embedding."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import rows_of, wide


def rotated(
    xs: Any, tables: Any, ids: Tensor | None, pairs_neighbours: bool, time_major: bool, base: float, back: bool
) -> Any:
    q, (sin, cos) = xs[0], tables
    if sin is None:
        speeds = base ** -(torch.arange(q.shape[3], device=q.device) // 2 * 2 / q.shape[3]).double()
        angles = torch.arange(q.shape[0 if time_major else 1], device=q.device)[:, None] * speeds
        sin, cos = angles.sin().to(wide(q).dtype), angles.cos().to(wide(q).dtype)
    sin, cos = (rows_of(table)[None] if ids is None else F.embedding(ids, rows_of(table)) for table in (sin, cos))
    sin, cos = ((table.transpose(0, 1) if time_major else table)[:, :, None] for table in (sin, cos))
    width = sin.shape[3]
    halves = (
        (slice(0, width, 2), slice(1, width, 2)) if pairs_neighbours else (slice(width // 2), slice(width // 2, width))
    )

    def one(x: Tensor) -> Tensor:
        out = x[..., :width] * cos
        for own, other, sign in ((*halves, -1), (*halves[::-1], 1)):
            out[..., own].addcmul_(x[..., other], sin[..., other if back else own], value=-sign if back else sign)
        return (out if width == x.shape[3] else torch.cat([out, x[..., width:]], 3)).to(x.dtype)

    return [None if x is None else one(x) for x in xs]


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, band: Any, scale: float | None, dropout: float
) -> Tensor:
    """`band` is the first query's position, and how far before and after its own a query sees."""
    (first, left, right), queries, keys = band, q.shape[1], k.shape[1]
    if not q.numel() or not keys:
        return q.new_zeros(*q.shape[:3], v.shape[3]) + (q.sum() + k.sum() + v.sum()) * 0
    if mask is None and left == 0 <= first and right == math.inf and first + queries <= keys:
        # Read backwards, this is a causal mask, for which the kernels are fast.
        band = keys - first - queries, math.inf, 0
        return attend(q.flip(1), k[:, first:].flip(1), v[:, first:].flip(1), None, band, scale, dropout).flip(1)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    is_causal = mask is None and right == 0 <= first and left == math.inf and first + queries <= keys
    mask = mask if mask is None or mask.dtype == torch.bool else mask.to(q.dtype)
    if is_causal and first:
        from torch.nn.attention.bias import causal_lower_right

        k, v, mask = (
            k[:, :, : first + queries],
            v[:, :, : first + queries],
            causal_lower_right(queries, first + queries),
        )
    elif not is_causal and min(left, right) < math.inf:
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        seen = seen.tril_(int(min(first + right, keys))).triu_(int(max(first - left, -queries)))
        mask = seen if mask is None else mask & seen if mask.dtype == torch.bool else mask.masked_fill(~seen, -math.inf)
    if q.is_cuda and mask is not None:
        # The GPU's kernel for masks has no grouped heads.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    options = {"is_causal": is_causal and not first, "scale": scale, "enable_gqa": k.shape[1] != q.shape[1]}
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, **options).transpose(1, 2)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    band: Any,
    scale: Any,
    dropout: float = 0.0,
    random: Any = None,
) -> Any:
    """Autograd records this one call, so that PyTorch picks the device's best kernel. The record goes to backward."""
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    if random is not None:
        default = torch.cuda.default_generators[q.device.index] if q.is_cuda else torch.default_generator
        state = default.get_state()
        default.manual_seed(random.initial_seed())
        try:
            return attention(q, k, v, mask, band, scale, dropout)
        finally:
            default.set_state(state)
    with torch.enable_grad():
        out = attend(inputs[0], inputs[1], inputs[2], mask, band, scale, dropout)
    return out.detach(), (out, inputs)


def attention_grad(record: Any, out_grad: Tensor) -> Any:
    # A schedule may ask twice, for the inputs and for the weights. The record goes when its last name does.
    return torch.autograd.grad(record[0], record[1], out_grad, retain_graph=True)
