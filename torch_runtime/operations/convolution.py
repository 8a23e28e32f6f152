"""Convolution."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import Shape, Wanted, widened_where_emulated


def padded_images(x: Tensor, pads: Sequence[Shape], is_last: bool) -> tuple[Tensor, list[int]]:
    """With channels first, and the padding that is left for the convolution to add."""
    if is_last:
        x = x.permute(0, 3, 1, 2)
    vertical, horizontal = pads
    if all(before == after for before, after in pads):
        return x, [vertical[0], horizontal[0]]
    return F.pad(x, (*horizontal, *vertical)), [0, 0]


@widened_where_emulated
def convolve(
    x: Tensor, filter: Tensor, pads: Any, strides: Any, dilations: Any, groups: int, is_last: bool, shape: Shape
) -> Tensor:
    if not filter.numel():
        return x.new_zeros(shape)
    images, padding = padded_images(x, pads, is_last)
    out = F.conv2d(images, filter, None, strides, padding, dilations, groups)
    if is_last:
        return out.permute(0, 2, 3, 1)
    return out


@widened_where_emulated
def convolve_grad(
    x: Tensor,
    filter: Tensor,
    grad: Tensor,
    pads: Any,
    strides: Any,
    dilations: Any,
    groups: int,
    is_last: bool,
    wanted: Wanted,
) -> Any:
    if not filter.numel():
        return torch.zeros_like(x), torch.zeros_like(filter)
    images, padding = padded_images(x, pads, is_last)
    if is_last:
        grad = grad.permute(0, 3, 1, 2)
    x_grad, filter_grad, _ = torch.ops.aten.convolution_backward(
        grad, images, filter, None, strides, padding, dilations, False, [0, 0], groups, [*wanted, False]
    )
    if wanted[0]:
        # This crops the padding that the convolution has not added itself.
        x_grad = F.pad(x_grad, [left - count for left, pair in zip(padding[::-1], pads[::-1]) for count in pair])
        if is_last:
            x_grad = x_grad.permute(0, 2, 3, 1)
    return x_grad, filter_grad
