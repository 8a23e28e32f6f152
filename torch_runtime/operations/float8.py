"""Products in 8 bits."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .common import rows_of, wide, wide_dtype


def float8_scale(x: Tensor, axes: Sequence[int], largest: float) -> Tensor:
    if not x.numel():
        return x.new_zeros([1 if dim in axes else size for dim, size in enumerate(x.shape)], dtype=wide_dtype(x))
    return wide(x.abs().amax(list(axes), keepdim=True) if axes else x.abs()).clamp(min=1e-12) / largest


def quantize(x: Tensor, scale: Tensor, format: str) -> Tensor:
    kind = torch.finfo(getattr(torch, format))
    return (wide(x) / scale).clamp(kind.min, kind.max).to(getattr(torch, format))


def has_float8_kernel(x: Tensor, y: Tensor, dtype: torch.dtype, by_rows: bool) -> bool:
    """A GPU has one from Ada on. On a CPU, PyTorch's own only widens the operands, and more slowly."""
    fits = x.shape[1] % 16 == y.shape[1] % 16 == 0 < x.numel() * y.numel() and dtype != torch.float64
    is_new = x.is_cuda and torch.cuda.get_device_capability(x.device) >= (8, 9)
    return is_new and fits and (dtype == torch.bfloat16 or not by_rows)


def scaled_matmul(
    x: Tensor, y: Tensor, x_scale: Tensor, y_scale: Tensor, transpose_x: bool, transpose_y: bool, dtype: torch.dtype
) -> Tensor:
    left = rows_of(x).T if transpose_x else rows_of(x)
    right = y.T if transpose_y else rows_of(y)
    by_rows = x_scale.numel() > 1 or y_scale.numel() > 1
    if by_rows:
        x_scale = (x_scale if transpose_x else x_scale.expand(*x.shape[:-1], 1)).reshape(-1, 1).expand(len(left), 1)
        x_scale, y_scale = x_scale.contiguous(), y_scale.reshape(1, -1).expand(1, right.shape[1]).contiguous()
    else:
        x_scale, y_scale = x_scale.reshape(()), y_scale.reshape(())
    if has_float8_kernel(left, right, dtype, by_rows):
        out = torch._scaled_mm(left.contiguous(), right.T.contiguous().T, x_scale, y_scale, out_dtype=dtype)
    else:
        out = (left.to(x_scale.dtype) @ right.to(x_scale.dtype) * x_scale * y_scale).to(dtype)
    return out if transpose_x else out.view(*x.shape[:-1], right.shape[1])
