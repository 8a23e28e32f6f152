"""Draws and dropout."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .common import Shape


def uniform(shape: Shape, min: float, max: float, dtype: torch.dtype, random: torch.Generator) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=random.device).uniform_(min, max, generator=random)


def gaussian(shape: Shape, mean: float, std: float, dtype: torch.dtype, random: torch.Generator) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=random.device).normal_(mean, std, generator=random)


def truncated_gaussian_random(
    shape: Shape, mean: float, std: float, a: float, b: float, dtype: torch.dtype, random: torch.Generator
) -> Tensor:
    # Probabilities are precise only in the lower tail, so a range above the mean is drawn mirrored.
    scale = std
    if a > mean:
        scale = -std
    low, high = sorted(math.erfc((mean - bound) / scale / math.sqrt(2)) / 2 for bound in (a, b))
    return (mean + scale * torch.special.ndtri(uniform(shape, low, high, torch.float64, random))).clamp_(a, b).to(dtype)


def dropout_grad(mask: Tensor | None, out_grad: Tensor, p: float, is_test: bool, mode: str) -> Tensor:
    upscales = mode == "upscale_in_train"
    if is_test or mask is None:
        if upscales:
            return out_grad.clone()
        return out_grad * (1 - p)
    kept = torch.where(mask.bool(), out_grad, 0)
    if upscales and p < 1:
        kept.mul_(1 / (1 - p))
    return kept


def drawn_mask(shape: Shape, p: float, random: torch.Generator) -> Tensor:
    return torch.empty(shape, dtype=torch.uint8, device=random.device).bernoulli_(1 - p, generator=random)


def dropout(x: Tensor, p: float, is_test: bool, mode: str, mask: Tensor) -> Any:
    return dropout_grad(mask, x, p, is_test, mode), mask


def fused_dropout_add(x: Tensor, y: Tensor, p: float, is_test: bool, mode: str, random: torch.Generator) -> Any:
    out = dropout_grad(drawn_mask(x.shape, p, random), x, p, is_test, mode)
    return out.add_(y), torch.tensor([random.initial_seed(), 0])


def fused_dropout_add_grad(out_grad: Tensor, seed: int, p: float, is_test: bool, mode: str) -> Any:
    random = torch.Generator(out_grad.device).manual_seed(seed)
    return dropout_grad(drawn_mask(out_grad.shape, p, random), out_grad, p, is_test, mode), out_grad.clone()
