"""Cross-entropy."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def cross_entropy_with_softmax(
    input: Tensor, label: Tensor, soft_label: bool, use_softmax: bool, ignore_index: int, axis: int
) -> Any:
    if use_softmax:
        logs = input.log_softmax(axis)
    else:
        logs = input.log()
    if soft_label:
        loss = -torch.where(label == 0, 0, label * logs).sum(axis, keepdim=True).to(input.dtype)
    else:
        is_ignored = label == ignore_index
        loss = logs.gather(axis, label.masked_fill(is_ignored, 0).long()).neg_().masked_fill_(is_ignored, 0)
    return logs.exp_(), loss


def cross_entropy_with_softmax_grad(
    softmax: Tensor,
    label: Tensor,
    loss_grad: Tensor,
    soft_label: bool,
    use_softmax: bool,
    ignore_index: int,
    axis: int,
    reuse: bool,
) -> Tensor:
    if not soft_label:
        counts = label != ignore_index
        classes = (label * counts).long()
        loss_grad = torch.where(counts, loss_grad, 0)
        if use_softmax:
            if not reuse:
                softmax = softmax.clone()
            return softmax.scatter_add_(axis, classes, -counts.to(softmax.dtype)).mul_(loss_grad)
        label = torch.zeros_like(softmax).scatter_(axis, classes, counts.to(softmax.dtype))
    if use_softmax:
        error = softmax - label
    else:
        error = torch.where(label == 0, 0, -label / softmax)
    return (loss_grad * error).to(softmax.dtype)
