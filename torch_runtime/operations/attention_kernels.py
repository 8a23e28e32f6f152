"""The kernels behind attention. Each takes [batch, heads, sequence, width], and yields the log-sum-exp too."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import capability, wide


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
        run = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
        seed = out.new_empty((), dtype=torch.int64)
        tensors = (grad, b.q, b.k, b.v, out, lse.contiguous()[..., None])
        unused = (seed, seed, None, None, None)
        return run(*tensors, *unused, b.q.shape[2], b.k.shape[2], 0.0, b.is_causal, scale=b.scale)


class EfficientKernel:
    """It takes any bias, and float32, but no grouped heads."""

    def _operands(self, b: AttentionBlock) -> list[Any]:
        k = b.k
        v = b.v
        keys = k.shape[2]
        shared = b.q.shape[1] // k.shape[1]
        if shared > 1:
            k = k.repeat_interleave(shared, 1)
            v = v.repeat_interleave(shared, 1)
        if b.bias is None:
            return [b.q, k, v, None]
        # The bias's rows must begin at multiples of 16.
        bias = F.pad(b.bias.expand(*b.bias.shape[:3], keys), (0, -keys % 16))[..., :keys]
        return [b.q, k, v, bias.expand(*b.q.shape[:3], keys)]

    def forward(self, b: AttentionBlock) -> Any:
        run = torch.ops.aten._scaled_dot_product_efficient_attention
        out, lse, *_ = run(*self._operands(b), True, 0.0, b.is_causal, scale=b.scale)
        return out, lse[..., : out.shape[2]]

    def backward(self, b: AttentionBlock, out: Tensor, lse: Tensor, grad: Tensor) -> Any:
        run = torch.ops.aten._scaled_dot_product_efficient_attention_backward
        seed = torch.empty((), dtype=torch.int64)
        lse = F.pad(lse, (0, -lse.shape[2] % 32), value=math.inf)
        wanted = [True, True, True, False]
        q, k, v, _ = run(grad, *self._operands(b), out, lse, seed, seed, 0.0, wanted, b.is_causal, scale=b.scale)
        return q, _summed_by_group(k, b.k.shape[1]), _summed_by_group(v, b.k.shape[1])


class _Softmax(NamedTuple):
    weights: Tensor
    lse: Tensor
    # Dropout's factors, and the derivative of the scores by the products.
    kept: Tensor | float
    slope: Tensor | float


def _by_group(x: Tensor, shared: Tensor) -> Tensor:
    """Neighbouring heads of `x` share one of the other's."""
    return x.reshape(*shared.shape[:2], -1, x.shape[3])


def _product(x: Tensor, shared: Tensor) -> Tensor:
    return (_by_group(x, shared) @ shared).view(*x.shape[:3], shared.shape[3])


def _summed_by_group(x: Tensor, groups: int) -> Tensor:
    if x.shape[1] == groups:
        return x
    return x.unflatten(1, (groups, -1)).sum(2)


class PlainKernel(NamedTuple):
    """Holds a block's scores, so it can do what the others cannot. It is never told `is_causal`."""

    soft_cap: float | None
    dropout: float
    random: torch.Generator | None

    def _softmax(self, b: AttentionBlock) -> _Softmax:
        scores = _product(wide(b.q) * b.scale, wide(b.k).mT)
        slope = b.scale
        if self.soft_cap:
            bent = scores.div_(self.soft_cap).tanh_()
            scores = bent * self.soft_cap
            slope = (1 - bent.square()) * b.scale
        if b.bias is not None:
            scores.add_(b.bias)
        top = scores.amax(3, keepdim=True)
        weights = scores.sub_(top.masked_fill(top == -math.inf, 0)).exp_()
        total = weights.sum(3, keepdim=True)
        weights.div_(total.masked_fill(total == 0, 1))
        kept = 1.0
        if self.dropout:
            kept = torch.empty_like(weights).bernoulli_(1 - self.dropout, generator=self.random) / (1 - self.dropout)
        return _Softmax(weights, (top + total.log())[..., 0], kept, slope)

    def forward(self, b: AttentionBlock) -> Any:
        softmax = self._softmax(b)
        return _product(softmax.weights.mul_(softmax.kept), wide(b.v)), softmax.lse

    def backward(self, b: AttentionBlock, out: Tensor, lse: Tensor, grad: Tensor) -> Any:
        weights, _, kept, slope = self._softmax(b)
        grad = wide(grad)
        v_grad = _by_group(weights * kept, b.k).mT @ _by_group(grad, b.k)
        scores = _product(grad, wide(b.v).mT).mul_(kept)
        scores.sub_((grad * out).sum(3, keepdim=True)).mul_(weights).mul_(slope)
        k_grad = _by_group(scores, b.k).mT @ _by_group(wide(b.q), b.k)
        return _product(scores, wide(b.k)), k_grad, v_grad


def suits_cudnn(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> bool:
    # What it can do depends on whether there will be a gradient.
    with torch.enable_grad():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        asked = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, is_causal, True)
        return capability(q) >= 9 and torch.backends.cuda.can_use_cudnn_attention(asked)


def masked_kernel(q: Tensor, v: Tensor) -> CpuKernel | EfficientKernel | None:
    """The device's kernel that takes a bias, if it has one for these tensors."""
    if q.is_cpu and q.shape[3] == v.shape[3]:
        return CpuKernel()
    has_type = q.dtype != torch.float64 and (q.dtype != torch.bfloat16 or capability(q) >= 8)
    if q.is_cuda and has_type and q.shape[3] % 8 == v.shape[3] % 8 == 0:
        return EfficientKernel()
    return None
