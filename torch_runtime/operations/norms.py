"""Layer norm and RMS norm."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .common import Shape, Wanted, wide


def _shaped_like(weight: Tensor | None, shape: Shape, dtype: torch.dtype) -> Tensor | None:
    if weight is None:
        return None
    return weight.reshape(shape).to(dtype)


def layer_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float, begin_norm_axis: int) -> Any:
    rows = x.shape[:begin_norm_axis]
    shape = x.shape[begin_norm_axis:]
    values = x
    if any(weight is not None and weight.dtype != x.dtype for weight in (scale, bias)):
        values = wide(x)
    scale = _shaped_like(scale, shape, values.dtype)
    bias = _shaped_like(bias, shape, values.dtype)
    out, mean, inverse = torch.native_layer_norm(values, shape, scale, bias, epsilon)
    variance = wide(inverse).pow(-2).sub_(epsilon)
    return out.to(x.dtype), wide(mean).reshape(rows), variance.reshape(rows)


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
    values = x
    if not x.is_cuda or any(dtype not in (None, x.dtype) for dtype in dtypes):
        values = wide(x)
    weight = _shaped_like(scale, shape, values.dtype)
    if weight is None:
        weight = values.new_ones(shape)
    statistics = mean.contiguous(), (variance + epsilon).rsqrt().contiguous()
    x_grad, *weight_grads = torch.ops.aten.native_layer_norm_backward(
        out_grad.to(values.dtype).contiguous(), values.contiguous(), shape, *statistics, weight, weight, wanted
    )
    flat_grads = [dtype and grad.flatten().to(dtype) for grad, dtype in zip(weight_grads, dtypes[1:])]
    return [dtypes[0] and x_grad.to(dtypes[0]), *flat_grads]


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
    if scale is not None:
        y.mul_(scale)
    return y.to(x.dtype), inverse.reshape(rows)


def rms_norm_grad(
    x: Tensor, scale: Tensor | None, invvar: Tensor, y_grad: Tensor, normalized_shape: Shape, wanted: Wanted
) -> Any:
    inverse = invvar.reshape(*invvar.shape, *[1] * len(normalized_shape))
    if has_norm_kernel(x, scale):
        return torch.ops.aten._fused_rms_norm_backward(y_grad, x, normalized_shape, inverse, scale, wanted)
    normalized = x * inverse
    scaled = wide(y_grad)
    if scale is not None:
        scaled = scaled * scale
    along = (scaled * normalized).mean(tuple(range(invvar.ndim, x.ndim)), keepdim=True)
    x_grad = scaled.addcmul(normalized, along, value=-1).mul_(inverse).to(x.dtype)
    if scale is None:
        return x_grad, None
    return x_grad, normalized.mul_(y_grad).sum_to_size(scale.shape).to(scale.dtype)
