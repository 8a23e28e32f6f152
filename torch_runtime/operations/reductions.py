"""Reductions and scans."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .common import Shape, wide


def _limits(x: Tensor) -> tuple[Any, Any]:
    """The least and the largest value of its type."""
    if x.is_floating_point():
        return -math.inf, math.inf
    if x.dtype == torch.bool:
        return False, True
    return torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max


def extreme(x: Tensor, axes: Shape, is_max: bool, shape: Shape) -> Tensor:
    if not x.numel():
        return x.new_full(shape, _limits(x)[int(not is_max)])
    if is_max:
        return x.amax(tuple(axes)).reshape(shape)
    return x.amin(tuple(axes)).reshape(shape)


def extreme_grad(x: Tensor, out: Tensor, out_grad: Tensor) -> Tensor:
    chosen = x == out
    return chosen * (out_grad / chosen.long().sum_to_size(out.shape))


def product(x: Tensor, axes: Shape) -> Tensor:
    """With the dimensions kept."""
    total = wide(x).clone()
    for axis in axes:
        total = total.prod(axis, keepdim=True)
    return total.to(x.dtype)


def product_grad(x: Tensor, out_grad: Tensor, axes: Shape) -> Tensor:
    is_zero = x == 0
    others = product(x.masked_fill(is_zero, 1), axes) / x.masked_fill(is_zero, 1)
    return others.masked_fill_(is_zero.long().sum_to_size(out_grad.shape) > is_zero, 0) * out_grad


def position_of(x: Tensor, axis: int | None, is_max: bool, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A NaN never wins."""
    if x.is_floating_point():
        x = x.nan_to_num(_limits(x)[int(not is_max)], math.inf, -math.inf)
    else:
        x = x.long()
    if is_max:
        return x.argmax(axis).reshape(shape).to(dtype)
    return x.argmin(axis).reshape(shape).to(dtype)


def cumsum(x: Tensor, axis: int, flatten: bool, exclusive: bool, reverse: bool, shape: Shape) -> Tensor:
    terms = torch.atleast_1d(x)
    if flatten:
        terms = x.flatten()
    if reverse:
        terms = terms.flip(axis)
    if exclusive and terms.numel():
        terms = terms.roll(1, axis).index_fill_(axis, torch.zeros(1, dtype=torch.long, device=x.device), 0)
    sums = wide(terms).cumsum(axis).to(x.dtype)
    if reverse:
        sums = sums.flip(axis)
    return sums.reshape(shape)


def cumsum_grad(out_grad: Tensor, axis: int, flatten: bool, exclusive: bool, reverse: bool, shape: Shape) -> Tensor:
    return cumsum(out_grad, axis, flatten, exclusive, not reverse, shape)
