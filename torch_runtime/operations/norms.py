"""Layer norm and RMS norm."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .common import Shape, Wanted, wide


def layer_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float, begin_norm_axis: int) -> Any:
    shape, rows = x.shape[begin_norm_axis:], x.shape[:begin_norm_axis]
    is_alike = all(part is None or part.dtype == x.dtype for part in (scale, bias))
    values = x if is_alike else wide(x)
    scale, bias = (part if part is None else part.reshape(shape).to(values.dtype) for part in (scale, bias))
    out, mean, inverse = torch.native_layer_norm(values, shape, scale, bias, epsilon)
    return out.to(x.dtype), wide(mean).reshape(rows), wide(inverse).pow(-2).sub_(epsilon).reshape(rows)


def layer_norm_grad(
    x: Tensor,
    scale: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    out_grad: Tensor,
    epsilon: float,
    begin_norm_axis: int,
    wanted: Wanted,
    dtypes: Sequence[Any],
) -> Any:
    shape = x.shape[begin_norm_axis:]
    # Only the GPU's kernel takes float32 statistics of 16-bit rows.
    values = x if x.is_cuda and all(dtype in (None, x.dtype) for dtype in dtypes) else wide(x)
    weight = values.new_ones(shape) if scale is None else scale.reshape(shape).to(values.dtype)
    statistics = mean.contiguous(), (variance + epsilon).rsqrt().contiguous()
    grads = torch.ops.aten.native_layer_norm_backward(
        out_grad.to(values.dtype).contiguous(), values.contiguous(), shape, *statistics, weight, weight, wanted
    )
    return [
        dtype and (grad.flatten() if index else grad).to(dtype)
        for index, (grad, dtype) in enumerate(zip(grads, dtypes))
    ]


def has_norm_kernel(x: Tensor, scale: Tensor | None) -> bool:
    """A compiler does better with the formula, which it fuses with its neighbours."""
    return x.is_cuda and (scale is None or scale.dtype == x.dtype) and not torch.compiler.is_compiling()


def rms_norm(x: Tensor, scale: Tensor | None, normalized_shape: Shape, epsilon: float) -> Any:
    rows = x.shape[: -len(normalized_shape)]
    if has_norm_kernel(x, scale):
        y, inverse = torch.ops.aten._fused_rms_norm(x, normalized_shape, scale, epsilon)
        return y, inverse.reshape(rows)
    inverse = wide(x).square().mean(tuple(range(len(rows), x.ndim)), keepdim=True).add_(epsilon).rsqrt_()
    y = x * inverse
    return (y if scale is None else y.mul_(scale)).to(x.dtype), inverse.reshape(rows)


def rms_norm_grad(
    x: Tensor, scale: Tensor | None, invvar: Tensor, y_grad: Tensor, normalized_shape: Shape, wanted: Wanted
) -> Any:
    inverse = invvar.reshape(*invvar.shape, *[1] * len(normalized_shape))
    if has_norm_kernel(x, scale):
        return torch.ops.aten._fused_rms_norm_backward(y_grad, x, normalized_shape, inverse, scale, wanted)
    normalized, scaled = x * inverse, wide(y_grad) if scale is None else wide(y_grad) * scale
    along = (scaled * normalized).mean(tuple(range(invvar.ndim, x.ndim)), keepdim=True)
    x_grad = scaled.addcmul(normalized, along, value=-1).mul_(inverse).to(x.dtype)
    return x_grad, None if scale is None else normalized.mul_(y_grad).sum_to_size(scale.shape).to(scale.dtype)
