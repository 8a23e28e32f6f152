"""Reductions and scans."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math

import torch
from torch import Tensor

from .common import Shape, wide


def extreme(x: Tensor, axes: Shape, is_max: bool, shape: Shape) -> Tensor:
    if x.numel():
        return (x.amax(tuple(axes)) if is_max else x.amin(tuple(axes))).reshape(shape)
    if x.is_floating_point() or x.dtype == torch.bool:
        return x.new_full(shape, (-math.inf if is_max else math.inf) if x.is_floating_point() else not is_max)
    return x.new_full(shape, torch.iinfo(x.dtype).min if is_max else torch.iinfo(x.dtype).max)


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
    x = x.nan_to_num(-math.inf if is_max else math.inf, math.inf, -math.inf) if x.is_floating_point() else x.long()
    return (x.argmax(axis) if is_max else x.argmin(axis)).reshape(shape).to(dtype)


def cumsum(x: Tensor, axis: int, flatten: bool, exclusive: bool, reverse: bool, shape: Shape) -> Tensor:
    terms = torch.atleast_1d(x.flatten() if flatten else x)
    terms = terms.flip(axis) if reverse else terms
    if exclusive and terms.numel():
        terms = terms.roll(1, axis).index_fill_(axis, torch.zeros(1, dtype=torch.long, device=x.device), 0)
    sums = wide(terms).cumsum(axis).to(x.dtype)
    return (sums.flip(axis) if reverse else sums).reshape(shape)


def cumsum_grad(out_grad: Tensor, axis: int, flatten: bool, exclusive: bool, reverse: bool, shape: Shape) -> Tensor:
    return cumsum(out_grad, axis, flatten, exclusive, not reverse, shape)
