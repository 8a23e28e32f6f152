from __future__ import annotations

import numpy as np

from ...dialects.dist.tensors import DYNAMIC, Spec
from ...dialects.dist.tiles import Shape
from ...dialects.pd_op.reshaping import expanded, flattened, reshaped, squeezed_axes, tiling, unsqueezed
from ..dispatch import kernel
from ..dtypes import Array


def shape_like(result: Spec, like: Array) -> Shape:
    """The shape of a result that has that of `like`. Only dynamic sizes need the operand."""
    return tuple(like.shape[i] if size == DYNAMIC else size for i, size in enumerate(result.shape))


@kernel("reshape")
def reshape(x: Array, shape: Shape) -> Array:
    return x.reshape(reshaped(x.shape, shape))


@kernel("flatten")
def flatten(x: Array, start_axis: int, stop_axis: int) -> Array:
    return x.reshape(flattened(x.shape, start_axis, stop_axis))


@kernel("squeeze")
def squeeze(x: Array, axis: Shape, results: list[Spec]) -> Array:
    # A dynamic dimension stays, even when it turns out to have size 1.
    if results[0].shape.count(DYNAMIC) == 1 and x.size:
        return x.reshape(results[0].shape)
    return x.squeeze(squeezed_axes(x.shape, axis))


@kernel("unsqueeze")
def unsqueeze(x: Array, axis: Shape) -> Array:
    return x.reshape(unsqueezed(x.shape, axis))


@kernel("reshape_grad", "flatten_grad", "squeeze_grad", "unsqueeze_grad")
def reshape_grad(x: Array, out_grad: Array, results: list[Spec]) -> Array:
    return out_grad.reshape(shape_like(results[0], x))


@kernel("transpose")
def transpose(x: Array, perm: Shape) -> Array:
    return x.transpose(perm)


@kernel("transpose_grad")
def transpose_grad(out_grad: Array, perm: Shape) -> Array:
    return np.moveaxis(out_grad, range(out_grad.ndim), perm)


@kernel("expand")
def expand(x: Array, shape: Shape) -> Array:
    return np.broadcast_to(x, expanded(x.shape, shape)).copy()


@kernel("expand_grad")
def expand_grad(x: Array, out_grad: Array, results: list[Spec]) -> Array:
    shape = shape_like(results[0], x)
    padded = (1,) * (out_grad.ndim - len(shape)) + shape
    return out_grad.sum(tuple(i for i, size in enumerate(padded) if size == 1)).reshape(shape)


@kernel("tile")
def tile(x: Array, repeat_times: Shape) -> Array:
    return np.tile(x, repeat_times)


@kernel("tile_grad")
def tile_grad(x: Array, out_grad: Array, repeat_times: Shape, results: list[Spec]) -> Array:
    shape = shape_like(results[0], x)
    copies = out_grad.reshape([size for pair in tiling(shape, repeat_times) for size in pair])
    return copies.sum(tuple(range(0, copies.ndim, 2))).reshape(shape)


@kernel("pir.rotate")
def rotate(x: Array, axis: int, shift: int) -> Array:
    return np.roll(x, shift, axis)
