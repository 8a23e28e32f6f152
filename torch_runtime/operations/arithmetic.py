"""Elementwise ops."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def added(xs: Sequence[Tensor]) -> Tensor:
    """Many small tensors take two kernels in all."""
    if xs[0].numel() == 1:
        return torch.stack(list(xs)).sum(0).to(xs[0].dtype)
    total = xs[0] + xs[1]
    for x in xs[2:]:
        total += x
    return total


def integer_power(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((y >= 0) | (x.abs() == 1), x ** y.abs(), 0)


def swiglu(x: Tensor, y: Tensor | None) -> Tensor:
    """Without `y`, `x` holds the gate and the value side by side."""
    if y is None:
        x, y = x.tensor_split(2, -1)
    return F.silu(x).mul_(y)


def swiglu_grad(x: Tensor, y: Tensor | None, out_grad: Tensor) -> Any:
    if y is None:
        gate, value = x.tensor_split(2, -1)
        return torch.cat(swiglu_grad(gate, value, out_grad), -1), None
    return torch.ops.aten.silu_backward(out_grad * y, x), F.silu(x).mul_(out_grad)


def bitwise_right_shift(x: Tensor, y: Tensor, is_arithmetic: bool) -> Tensor:
    if is_arithmetic or x.dtype == torch.uint8:
        return x >> y
    # The first step clears the sign.
    return torch.where(y == 0, x, (x >> 1 & torch.iinfo(x.dtype).max) >> (y - 1))
