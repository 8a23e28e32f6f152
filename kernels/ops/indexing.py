from __future__ import annotations

import numpy as np

from ...core.diagnostics import PirError
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Shape
from ...dialects.pd_op.indexing import slices_for
from ..dispatch import kernel
from ..dtypes import Array
from .reshaping import shape_like


def check_indices(name: str, indices: Array, limit: int, lowest: int = 0) -> None:
    outside = indices[(indices < lowest) | (indices >= limit)]
    if outside.size:
        raise PirError(f"{name} holds {outside[0]}, which is not an index into {limit} entries")


def _scattered(out_grad: Array, shape: Shape, slices: tuple[slice, ...]) -> Array:
    grad = np.zeros(shape, out_grad.dtype)
    grad[slices] = out_grad.reshape(grad[slices].shape)
    return grad


@kernel("slice")
def slice_(input: Array, starts: Shape, ends: Shape, axes: Shape, decrease_axis: Shape) -> Array:
    return input[slices_for(input.ndim, axes, starts, ends, dropped=decrease_axis)].squeeze(decrease_axis)


@kernel("slice_grad")
def slice_grad(
    input: Array,
    out_grad: Array,
    starts: Shape,
    ends: Shape,
    axes: Shape,
    decrease_axis: Shape,
    results: list[Spec],
) -> Array:
    shape = shape_like(results[0], input)
    return _scattered(out_grad, shape, slices_for(len(shape), axes, starts, ends, dropped=decrease_axis))


@kernel("strided_slice")
def strided_slice(x: Array, starts: Shape, ends: Shape, strides: Shape, axes: Shape) -> Array:
    return x[slices_for(x.ndim, axes, starts, ends, strides)]


@kernel("strided_slice_grad")
def strided_slice_grad(
    x: Array, out_grad: Array, starts: Shape, ends: Shape, strides: Shape, axes: Shape, results: list[Spec]
) -> Array:
    shape = shape_like(results[0], x)
    return _scattered(out_grad, shape, slices_for(len(shape), axes, starts, ends, strides))


@kernel("pad")
def pad(x: Array, pad_value: float, paddings: Shape) -> Array:
    return np.pad(x, list(zip(paddings[::2], paddings[1::2])), constant_values=pad_value) if x.ndim else x


@kernel("pad_grad")
def pad_grad(out_grad: Array, paddings: Shape) -> Array:
    sizes = zip(paddings[::2], out_grad.shape, paddings[1::2])
    return out_grad[tuple(slice(before, size - after) for before, size, after in sizes)]


def _positions(index: Array, limit: int) -> Array:
    check_indices("index", index, limit, -limit)
    return index.reshape(index.shape[:1])


@kernel("gather")
def gather(x: Array, index: Array, axis: int) -> Array:
    return x[(slice(None),) * (axis % x.ndim) + (_positions(index, x.shape[axis]),)]


@kernel("gather_grad")
def gather_grad(x: Array, index: Array, out_grad: Array, axis: int, results: list[Spec]) -> Array:
    grad = np.zeros(shape_like(results[0], x), out_grad.dtype)
    rows = np.moveaxis(out_grad, axis, 0) if index.ndim else out_grad[None]
    np.add.at(np.moveaxis(grad, axis, 0), _positions(index, grad.shape[axis]).ravel(), rows)
    return grad


@kernel("tril")
def tril(x: Array, diagonal: int) -> Array:
    return np.tril(x, diagonal)


@kernel("tril_grad")
def tril_grad(out_grad: Array, diagonal: int) -> Array:
    return np.tril(out_grad, diagonal)


@kernel("triu")
def triu(x: Array, diagonal: int) -> Array:
    return np.triu(x, diagonal)


@kernel("triu_grad")
def triu_grad(out_grad: Array, diagonal: int) -> Array:
    return np.triu(out_grad, diagonal)
