from __future__ import annotations

import numpy as np

from ...dialects.pir.float8 import LARGEST
from ..dispatch import kernel
from ..dtypes import Array


@kernel("pir.float8_scale")
def float8_scale(x: Array, axes: tuple[int, ...], largest: float) -> Array:
    return np.abs(x).max(tuple(axes), keepdims=True, initial=1e-12) / largest


@kernel("pir.quantize")
def quantize(x: Array, scale: Array, format: str) -> Array:
    return np.clip(x / scale, -LARGEST[format], LARGEST[format])


@kernel("pir.scaled_matmul")
def scaled_matmul(x: Array, y: Array, x_scale: Array, y_scale: Array, transpose_x: bool, transpose_y: bool) -> Array:
    x, y = x.astype(x_scale.dtype) * x_scale, y.astype(y_scale.dtype) * y_scale
    rows = list(range(x.ndim - 1))
    return np.tensordot(x, y, (rows, rows)) if transpose_x else x @ (y.T if transpose_y else y)
