from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..dispatch import kernel
from ..dtypes import Array
from .elementwise import Results, summed_to


def _flipped(matrices: Array, flip: bool = True) -> Array:
    return matrices.swapaxes(-1, -2) if flip and matrices.ndim > 1 else matrices


def _rows(matrices: Array) -> Array:
    """A batch of matrices as one tall matrix."""
    return matrices.reshape(math.prod(matrices.shape[:-1]), matrices.shape[-1])


def _blas_ready(matrices: Array) -> Array:
    """Before 2.3, NumPy falls back to a slow loop unless rows or columns are contiguous."""
    strides = matrices.strides[-2:]
    return matrices if matrices.itemsize in strides and min(strides) > 0 else np.ascontiguousarray(matrices)


def _product(x: Array, y: Array) -> Array:
    if x.ndim > 2 and y.ndim == 2:
        # One large call, where NumPy would make one for each matrix of the batch.
        return _product(_rows(x), y).reshape(*x.shape[:-1], y.shape[-1])
    return _blas_ready(x) @ _blas_ready(y)


@kernel("matmul")
def matmul(x: Array, y: Array, transpose_x: bool, transpose_y: bool) -> Array:
    return _product(_flipped(x, transpose_x), _flipped(y, transpose_y))


def _contracted_rows(a: Array, b: Array, batch: tuple[int, ...]) -> Array:
    """The transpose of `a` times `b`, summed down to the batch shape `batch`."""
    if not batch and a.shape[:-2] == b.shape[:-2]:
        return _product(_rows(a).T, _rows(b))
    return summed_to(_product(_flipped(a), b), (*batch, a.shape[-1], b.shape[-1]))


@kernel("matmul_grad")
def matmul_grad(x: Array, y: Array, out_grad: Array, transpose_x: bool, transpose_y: bool, results: Results) -> Any:
    left, right = _flipped(x, transpose_x), _flipped(y, transpose_y)
    if y.ndim == 1:
        right, out_grad, transpose_y = y[:, None], out_grad[..., None], False
    if x.ndim == 1:
        left, out_grad, transpose_x = x[None], out_grad[..., None, :], False
    x_grad = y_grad = None
    if results[0]:
        x_grad = _flipped(summed_to(_product(out_grad, _flipped(right)), left.shape), transpose_x).reshape(x.shape)
    if results[1]:
        pair = (out_grad, left) if transpose_y else (left, out_grad)
        y_grad = _contracted_rows(*pair, y.shape[:-2]).reshape(y.shape)
    return x_grad, y_grad
