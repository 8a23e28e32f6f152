"""The kernels behind attention. Each takes [batch, heads, sequence, width], and yields the log-sum-exp too."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import LOW, capability, wide


class AttentionBlock(NamedTuple):
    """Some queries with the keys that they see. `is_causal` lines the first query up with the first key."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    is_causal: bool
    scale: float


class CpuKernel:
    def forward(self, b: AttentionBlock) -> Any:
        run = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return run(b.q, b.k, b.v, 0.0, b.is_causal, attn_mask=b.bias, scale=b.scale)

    def backward(self, b: AttentionBlock, out: Tensor, lse: Tensor, grad: Tensor) -> Any:
        run = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return run(grad, b.q, b.k, b.v, out, lse, 0.0, b.is_causal, attn_mask=b.bias, scale=b.scale)


class CudnnKernel:
    """The fastest from Hopper on. It gets no bias."""

    def forward(self, b: AttentionBlock) -> Any:
        run = torch.ops.aten._scaled_dot_product_cudnn_attention
        out, lse, *_ = run(b.q, b.k, b.v, None, True, 0.0, b.is_causal, False, scale=b.scale)
        return out, lse.reshape(out.shape[:3])

    def backward(self, b: AttentionBlock, out: Tensor, lse: Tensor, grad: Tensor) -> Any:
        run, seed = torch.ops.aten._scaled_dot_product_cudnn_attention_backward, out.new_empty((), dtype=torch.int64)
        unused, lengths = (seed, seed, None, None, None), (b.q.shape[2], b.k.shape[2])
        return run(
            grad, b.q, b.k, b.v, out, lse.contiguous()[..., None], *unused, *lengths, 0.0, b.is_causal, scale=b.scale
        )


class EfficientKernel:
    """It takes any bias, and float32, but no grouped heads."""

    def _operands(self, b: AttentionBlock) -> list[Any]:
        keys, shared = b.k.shape[2], b.q.shape[1] // b.k.shape[1]
        # The bias's rows must begin at multiples of 16.
        bias = None if b.bias is None else F.pad(b.bias.expand(*b.bias.shape[:3], keys), (0, -keys % 16))[..., :keys]
        k, v = (x if shared == 1 else x.repeat_interleave(shared, 1) for x in (b.k, b.v))
        return [b.q, k, v, None if bias is None else bias.expand(*b.q.shape[:3], keys)]

    def forward(self, b: AttentionBlock) -> Any:
        run = torch.ops.aten._scaled_dot_product_efficient_attention
        out, lse, *_ = run(*self._operands(b), True, 0.0, b.is_causal, scale=b.scale)
        return out, lse[..., : out.shape[2]]

    def backward(self, b: AttentionBlock, out: Tensor, lse: Tensor, grad: Tensor) -> Any:
        run, seed = torch.ops.aten._scaled_dot_product_efficient_attention_backward, torch.empty((), dtype=torch.int64)
        lse, wanted = F.pad(lse, (0, -lse.shape[2] % 32), value=math.inf), [True, True, True, False]
        q, k, v, _ = run(grad, *self._operands(b), out, lse, seed, seed, 0.0, wanted, b.is_causal, scale=b.scale)
        return q, summed_by_group(k, b.k.shape[1]), summed_by_group(v, b.k.shape[1])


class PlainKernel(NamedTuple):
    """Holds a block's scores, so it can do what the others cannot. It is never told `is_causal`."""

    soft_cap: float | None
    dropout: float
    random: torch.Generator | None

    def _weights(self, b: AttentionBlock) -> tuple[Tensor, Tensor, Any, Any]:
        """The softmax, its log-sum-exp, dropout's factors, and the slope of the scores."""
        scores, slope = self._product(wide(b.q) * b.scale, wide(b.k).mT), b.scale
        if self.soft_cap:
            bent = scores.div_(self.soft_cap).tanh_()
            scores, slope = bent * self.soft_cap, (1 - bent.square()) * b.scale
        scores = scores if b.bias is None else scores.add_(b.bias)
        top = scores.amax(3, keepdim=True)
        weights = scores.sub_(top.masked_fill(top == -math.inf, 0)).exp_()
        total, kept = weights.sum(3, keepdim=True), 1.0
        if self.dropout:
            kept = torch.empty_like(weights).bernoulli_(1 - self.dropout, generator=self.random) / (1 - self.dropout)
        return weights.div_(total.masked_fill(total == 0, 1)), (top + total.log())[..., 0], kept, slope

    def _product(self, x: Tensor, shared: Tensor) -> Tensor:
        """Neighbouring heads of `x` share one of the other's."""
        return (self._by_group(x, shared) @ shared).view(*x.shape[:3], shared.shape[3])

    def _by_group(self, x: Tensor, shared: Tensor) -> Tensor:
        return x.reshape(*shared.shape[:2], -1, x.shape[3])

    def forward(self, b: AttentionBlock) -> Any:
        weights, lse, kept, _ = self._weights(b)
        return self._product(weights.mul_(kept), wide(b.v)), lse

    def backward(self, b: AttentionBlock, out: Tensor, lse: Tensor, grad: Tensor) -> Any:
        (weights, _, kept, slope), grad = self._weights(b), wide(grad)
        v_grad = self._by_group(weights * kept, b.k).mT @ self._by_group(grad, b.k)
        scores = self._product(grad, wide(b.v).mT).mul_(kept)
        scores = scores.sub_((scores * weights).sum(3, keepdim=True)).mul_(weights).mul_(slope)
        return self._product(scores, wide(b.k)), self._by_group(scores, b.k).mT @ self._by_group(wide(b.q), b.k), v_grad


def summed_by_group(x: Tensor, groups: int) -> Tensor:
    return x if x.shape[1] == groups else x.unflatten(1, (groups, -1)).sum(2)


def suits_cudnn(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> bool:
    # What it can do depends on whether there will be a gradient.
    with torch.enable_grad():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        asked = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, is_causal, True)
        return capability(q) >= 9 and torch.backends.cuda.can_use_cudnn_attention(asked)


def suits_flash(q: Tensor, v: Tensor, dropout: float) -> bool:
    """Below Hopper, its gradient with dropout is not there for the widest heads on all GPUs."""
    widest = 192 if dropout and capability(q) < 9 else 256
    return capability(q) >= 8 and q.dtype in LOW and q.shape[3] == v.shape[3] <= widest and q.shape[3] % 8 == 0


def masked_kernel(q: Tensor, v: Tensor) -> Any:
    """The device's kernel that takes a bias, if it has one for these tensors."""
    if q.is_cuda:
        is_aligned = q.shape[3] % 8 == v.shape[3] % 8 == 0 and (q.dtype != torch.bfloat16 or capability(q) >= 8)
        return EfficientKernel() if is_aligned and q.dtype != torch.float64 else None
    return CpuKernel() if q.is_cpu and q.shape[3] == v.shape[3] else None


@contextmanager
def seeded(q: Tensor, random: torch.Generator | None) -> Iterator[None]:
    """The GPU's kernel draws from the default generator, which gets its state back."""
    default: Any = random and torch.cuda.default_generators[q.device.index]
    state = default and default.get_state()
    try:
        yield default and random and default.manual_seed(random.initial_seed())
    finally:
        if default:
            default.set_state(state)
