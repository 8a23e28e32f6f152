from __future__ import annotations

import math

import numpy as np

from ..dispatch import kernel
from ..dtypes import Array


def _less_maximum(x: Array, axis: int) -> Array:
    return x - x.max(axis if x.ndim else None, keepdims=True, initial=-np.inf)


def _total(x: Array, axis: int) -> Array:
    return x.sum(axis if x.ndim else None, keepdims=True)


@kernel("softmax")
def softmax(x: Array, axis: int) -> Array:
    exponentials = np.exp(_less_maximum(x, axis))
    return exponentials / _total(exponentials, axis)


@kernel("softmax_grad")
def softmax_grad(out: Array, out_grad: Array, axis: int) -> Array:
    return out * (out_grad - _total(out * out_grad, axis))


@kernel("log_softmax")
def log_softmax(x: Array, axis: int) -> Array:
    shifted = _less_maximum(x, axis)
    return shifted - np.log(_total(np.exp(shifted), axis))


@kernel("log_softmax_grad")
def log_softmax_grad(out: Array, out_grad: Array, axis: int) -> Array:
    return out_grad - np.exp(out) * _total(out_grad, axis)


def _as_rows(x: Array, begin_norm_axis: int) -> Array:
    return x.reshape(math.prod(x.shape[:begin_norm_axis]), math.prod(x.shape[begin_norm_axis:]))


def _row_mean(rows: Array) -> Array:
    return rows.sum(1, keepdims=True) / rows.shape[1]


@kernel("layer_norm")
def layer_norm(
    x: Array, scale: Array | None, bias: Array | None, epsilon: float, begin_norm_axis: int
) -> tuple[Array, Array, Array]:
    rows, leading = _as_rows(x, begin_norm_axis), x.shape[:begin_norm_axis]
    mean = _row_mean(rows)
    centered = rows - mean
    variance = _row_mean(centered * centered)
    out = centered / np.sqrt(variance + epsilon)
    if scale is not None:
        out *= scale
    if bias is not None:
        out += bias
    return out.reshape(x.shape), mean.reshape(leading), variance.reshape(leading)


@kernel("layer_norm_grad")
def layer_norm_grad(
    x: Array,
    scale: Array | None,
    mean: Array,
    variance: Array,
    out_grad: Array,
    epsilon: float,
    begin_norm_axis: int,
) -> tuple[Array, Array, Array]:
    deviation = np.sqrt(variance.reshape(-1, 1) + epsilon)
    normalized = (_as_rows(x, begin_norm_axis) - mean.reshape(-1, 1)) / deviation
    grad = _as_rows(out_grad, begin_norm_axis)
    scaled = grad if scale is None else grad * scale
    x_grad = (scaled - _row_mean(scaled) - normalized * _row_mean(scaled * normalized)) / deviation
    return x_grad.reshape(x.shape), (grad * normalized).sum(0), grad.sum(0)
