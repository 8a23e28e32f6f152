"""Products, and elementwise ops."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import Wanted


def matmul_grad(x: Tensor, y: Tensor, out_grad: Tensor, transpose_x: bool, transpose_y: bool, wanted: Wanted) -> Any:
    a = x[None] if x.ndim == 1 else x.mT if transpose_x else x
    b = y[:, None] if y.ndim == 1 else y.mT if transpose_y else y
    grad = out_grad.reshape(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    x_grad = y_grad = None
    if wanted[0]:
        x_grad = (grad @ b.mT).sum_to_size(a.shape)
        x_grad = x_grad[0] if x.ndim == 1 else x_grad.mT if transpose_x else x_grad
    if wanted[1]:
        y_grad = (a.mT @ grad).sum_to_size(b.shape)
        y_grad = y_grad[:, 0] if y.ndim == 1 else y_grad.mT if transpose_y else y_grad
    return x_grad, y_grad


def integer_power(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((y >= 0) | (x.abs() == 1), x ** y.abs(), 0)


def if_larger(a: Tensor, b: Tensor, grad: Tensor) -> Tensor:
    """A tie gives each side half."""
    return torch.where(a > b, grad, torch.where(a == b, grad / 2, 0))


def swiglu(x: Tensor, y: Tensor | None) -> Tensor:
    gate, value = x.tensor_split(2, -1) if y is None else (x, y)
    return F.silu(gate).mul_(value)


def swiglu_grad(x: Tensor, y: Tensor | None, out_grad: Tensor) -> Any:
    gate, value = x.tensor_split(2, -1) if y is None else (x, y)
    grads = torch.ops.aten.silu_backward(out_grad * value, gate), F.silu(gate).mul_(out_grad)
    return (torch.cat(grads, -1), None) if y is None else grads


def bitwise_right_shift(x: Tensor, y: Tensor, is_arithmetic: bool) -> Tensor:
    if is_arithmetic or x.dtype == torch.uint8:
        return x >> y
    # The first step clears the sign.
    return torch.where(y == 0, x, (x >> 1 & torch.iinfo(x.dtype).max) >> (y - 1))
