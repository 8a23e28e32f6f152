from __future__ import annotations

import math

import numpy as np

from ...dialects.dist.tiles import Shape
from ..dispatch import kernel
from ..dtypes import Array


def _mean(x: Array, shape: Shape) -> Array:
    return x.sum(tuple(range(-len(shape), 0)), keepdims=True) / math.prod(shape)


@kernel("rms_norm")
def rms_norm(x: Array, scale: Array | None, normalized_shape: Shape, epsilon: float) -> tuple[Array, Array]:
    inverse = 1 / np.sqrt(_mean(x * x, normalized_shape) + epsilon)
    return x * inverse * (1 if scale is None else scale), inverse.reshape(x.shape[: -len(normalized_shape)])


@kernel("rms_norm_grad")
def rms_norm_grad(
    x: Array, scale: Array | None, invvar: Array, y_grad: Array, normalized_shape: Shape
) -> tuple[Array, Array]:
    inverse = invvar.reshape(invvar.shape + (1,) * len(normalized_shape))
    normalized, scaled = x * inverse, y_grad if scale is None else y_grad * scale
    x_grad = (scaled - normalized * _mean(scaled * normalized, normalized_shape)) * inverse
    return x_grad, (y_grad * normalized).sum(tuple(range(invvar.ndim)))
