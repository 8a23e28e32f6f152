"""The routed layer of a mixture of experts."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import rows_of


def by_expert(ids: Tensor, first: int, count: int) -> list[tuple[int, Tensor]]:
    """The rows of each expert that has any."""
    shifted = torch.where(ids < 0, 0, ids - first + 1).flatten()
    sizes = shifted.bincount(minlength=count + 1).tolist()
    if len(sizes) > count + 1:
        raise IndexError(f"there is no expert {first + len(sizes) - 2}")
    return [(expert, rows) for expert, rows in enumerate(shifted.argsort(stable=True).split(sizes)[1:]) if len(rows)]


def activated(parts: Tensor, activation: str, count: int) -> Tensor:
    first, *rest = parts.tensor_split(count, -1)
    gate = F.gelu(first, approximate="tanh") if activation == "gelu_tanh" else getattr(F, activation)(first)
    return gate * rest[0] if rest else gate


def expert_ffn(x: Tensor, ids: Tensor, up: Tensor, down: Tensor | None, activation: str, first_expert: int) -> Tensor:
    x, out = rows_of(x), x.new_zeros(ids.numel(), up.shape[2] if down is None else down.shape[1])
    for expert, rows in by_expert(ids, first_expert, len(up)):
        parts = x[rows] @ rows_of(up[expert]).T
        out[rows] = parts if down is None else activated(parts, activation, up.shape[1]) @ down[expert].T
    return out.reshape(*ids.shape, out.shape[1])


def expert_ffn_grad(
    x: Tensor, ids: Tensor, up: Tensor, down: Tensor | None, out_grad: Tensor, activation: str, first_expert: int
) -> Any:
    x_grad, up_grad = rows_of(x).new_zeros(rows_of(x).shape), up.new_zeros(up.shape)
    down_grad, inputs, grads = None if down is None else down.new_zeros(down.shape), rows_of(x), rows_of(out_grad)
    for expert, rows in by_expert(ids, first_expert, len(up)):
        own, grad, weight = inputs[rows], grads[rows], rows_of(up[expert])
        if down is not None and down_grad is not None:
            with torch.enable_grad():
                parts = (own @ weight.T).requires_grad_()
                inner = activated(parts, activation, up.shape[1])
            down_grad[expert] = grad.T @ inner.detach()
            (grad,) = torch.autograd.grad(inner, parts, grad @ down[expert])
        x_grad[rows], up_grad[expert] = grad @ weight, (grad.T @ own).reshape(up.shape[1:])
    return x_grad.reshape(x.shape), up_grad, down_grad
