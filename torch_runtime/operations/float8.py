"""Products in 8 bits."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .common import rows_of, wide, wide_dtype

# The kernel needs a multiple of this for the contracted size and for the columns.
_ALIGNMENT = 16


def float8_scale(x: Tensor, axes: Sequence[int], largest: float) -> Tensor:
    if not x.numel():
        return x.new_zeros([1 if dim in axes else size for dim, size in enumerate(x.shape)], dtype=wide_dtype(x))
    peaks = x.abs()
    if axes:
        peaks = peaks.amax(list(axes), keepdim=True)
    return wide(peaks).clamp(min=1e-12) / largest


def quantize(x: Tensor, scale: Tensor, format: str) -> Tensor:
    kind = torch.finfo(getattr(torch, format))
    return (wide(x) / scale).clamp(kind.min, kind.max).to(getattr(torch, format))


def has_float8_kernel(x: Tensor, y: Tensor, dtype: torch.dtype, by_rows: bool) -> bool:
    """A GPU has one from Ada on. On a CPU, PyTorch's own only widens the operands, and more slowly."""
    if not x.is_cuda or torch.cuda.get_device_capability(x.device) < (8, 9):
        return False
    if y.shape[1] % _ALIGNMENT or not (x.numel() and y.numel()):
        return False
    if by_rows:
        return dtype == torch.bfloat16
    return dtype != torch.float64


def _aligned(x: Tensor) -> Tensor:
    """A weight's gradient sums over the tokens, which may be any number. Zeros then fill the rows up."""
    if statically_known_true(x.shape[1] % _ALIGNMENT == 0):
        return x.contiguous()
    return F.pad(x.view(torch.uint8), (0, -x.shape[1] % _ALIGNMENT)).contiguous().view(x.dtype)


def scaled_matmul(
    x: Tensor, y: Tensor, x_scale: Tensor, y_scale: Tensor, transpose_x: bool, transpose_y: bool, dtype: torch.dtype
) -> Tensor:
    left = rows_of(x)
    if transpose_x:
        left = left.T
    right = rows_of(y)
    if transpose_y:
        right = y.T
    by_rows = x_scale.numel() > 1 or y_scale.numel() > 1
    if by_rows:
        if not transpose_x:
            x_scale = x_scale.expand(*x.shape[:-1], 1)
        x_scale = x_scale.reshape(-1, 1).expand(left.shape[0], 1).contiguous()
        y_scale = y_scale.reshape(1, -1).expand(1, right.shape[1]).contiguous()
    else:
        x_scale = x_scale.reshape(())
        y_scale = y_scale.reshape(())
    if has_float8_kernel(left, right, dtype, by_rows):
        out = torch._scaled_mm(_aligned(left), _aligned(right.T).T, x_scale, y_scale, out_dtype=dtype)
    else:
        out = (left.to(x_scale.dtype) @ right.to(x_scale.dtype) * x_scale * y_scale).to(dtype)
    if transpose_x:
        return out
    return out.view(*x.shape[:-1], right.shape[1])
