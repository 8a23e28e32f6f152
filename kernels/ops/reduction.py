from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...dialects.dist.tensors import Spec
from ...dialects.pd_op.reduction import reduced_axes
from ..dispatch import kernel
from ..dtypes import Array, numpy_dtype, reduction_identity, widened

Axes = Sequence[int]


def _spread(reduced: Array, x: Array, axes: Axes) -> Array:
    """A reduction's result or its gradient, repeated to the shape of `x`."""
    return np.broadcast_to(reduced.reshape([1 if i in axes else size for i, size in enumerate(x.shape)]), x.shape)


def _count(x: Array, axes: Axes) -> int:
    return math.prod(x.shape[i] for i in axes)


@kernel("sum")
def sum_over(x: Array, axis: Axes, keepdim: bool, results: list[Spec]) -> Array:
    terms = widened(x.astype(numpy_dtype(results[0].dtype), copy=False))
    return terms.sum(reduced_axes(x.ndim, axis), keepdims=keepdim)


@kernel("sum_grad")
def sum_grad(x: Array, out_grad: Array, axis: Axes, reduce_all: bool) -> Array:
    return _spread(out_grad, x, reduced_axes(x.ndim, axis, reduce_all))


@kernel("mean")
def mean(x: Array, axis: Axes, keepdim: bool) -> Array:
    axes = reduced_axes(x.ndim, axis)
    return x.sum(axes, keepdims=keepdim) / _count(x, axes)


@kernel("mean_grad")
def mean_grad(x: Array, out_grad: Array, axis: Axes, reduce_all: bool) -> Array:
    axes = reduced_axes(x.ndim, axis, reduce_all)
    return _spread(out_grad / _count(x, axes), x, axes)


@kernel("max")
def max_over(x: Array, axis: Axes, keepdim: bool) -> Array:
    return np.max(x, reduced_axes(x.ndim, axis), keepdims=keepdim, initial=reduction_identity("max", x.dtype))


@kernel("min")
def min_over(x: Array, axis: Axes, keepdim: bool) -> Array:
    return np.min(x, reduced_axes(x.ndim, axis), keepdims=keepdim, initial=reduction_identity("min", x.dtype))


@kernel("max_grad", "min_grad")
def extreme_grad(x: Array, out: Array, out_grad: Array, axis: Axes, reduce_all: bool) -> Array:
    axes = reduced_axes(x.ndim, axis, reduce_all)
    chosen = x == _spread(out, x, axes)
    ties = np.sum(chosen, axes).reshape(out_grad.shape).astype(out_grad.dtype)
    # Nothing equals a NaN, and 0 / 0 then passes it on.
    return chosen * _spread(out_grad / ties, x, axes)


@kernel("prod")
def prod(x: Array, axis: Axes, keepdim: bool, reduce_all: bool) -> Array:
    return np.prod(x, reduced_axes(x.ndim, axis, reduce_all), keepdims=keepdim)


@kernel("prod_grad")
def prod_grad(x: Array, out_grad: Array, axis: Axes, reduce_all: bool) -> Array:
    axes = reduced_axes(x.ndim, axis, reduce_all)
    zero = x == 0
    nonzero = np.where(zero, 1, x)
    others = np.prod(nonzero, axes, keepdims=True) / nonzero
    another_is_zero = np.sum(zero, axes, keepdims=True) > zero
    return np.where(another_is_zero, 0, others) * _spread(out_grad, x, axes)


kernel("any")(lambda x, axis, keepdim: np.any(x, reduced_axes(x.ndim, axis), keepdims=keepdim))
kernel("all")(lambda x, axis, keepdim: np.all(x, reduced_axes(x.ndim, axis), keepdims=keepdim))


def _without_nan(x: Array, losing: float) -> Array:
    """Paddle never picks a NaN over a number."""
    return np.where(np.isnan(x), losing, x) if x.dtype.kind == "f" else x


@kernel("argmax")
def argmax(x: Array, axis: int, keepdims: bool, flatten: bool) -> Array:
    return np.argmax(_without_nan(x, -np.inf), None if flatten or not x.ndim else axis, keepdims=keepdims)


@kernel("argmin")
def argmin(x: Array, axis: int, keepdims: bool, flatten: bool) -> Array:
    return np.argmin(_without_nan(x, np.inf), None if flatten or not x.ndim else axis, keepdims=keepdims)


@kernel("cumsum")
def cumsum(x: Array, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Array:
    source = x.ravel() if flatten else x
    direction = slice(None, None, -1 if reverse else 1)
    terms = np.moveaxis(np.atleast_1d(source), axis, 0)[direction]
    if exclusive:
        terms = np.concatenate([np.zeros_like(terms[:1]), terms[:-1]])
    return np.moveaxis(terms.cumsum(0)[direction], 0, axis).reshape(source.shape)


@kernel("cumsum_grad")
def cumsum_grad(x: Array, out_grad: Array, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Array:
    return cumsum(out_grad, axis, flatten, exclusive, not reverse).reshape(x.shape)


kernel("squared_l2_norm")(lambda x: np.square(x).sum().reshape(1))
kernel("squared_l2_norm_grad")(lambda x, out_grad: x * (2 * out_grad.reshape(())))
