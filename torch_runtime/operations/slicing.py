"""Slices, assignments to them, padding and tiling."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import Shape


def strided(x: Tensor, axes: Shape, starts: Shape, ends: Shape, strides: Shape) -> tuple[Tensor, list[int]]:
    """A view of the elements, and the axes along which their order is the reverse."""
    index = [slice(None)] * x.ndim
    backwards: list[int] = []
    for axis, start, end, stride in zip(axes, starts, ends, strides):
        if stride > 0:
            index[axis] = slice(start, end, stride)
            continue
        backwards.append(axis)
        index[axis] = slice(0)
        if places := range(x.shape[axis])[start:end:stride]:
            index[axis] = slice(places[-1], places[0] + 1, -stride)
    return x[tuple(index)], backwards


def strided_slice(x: Tensor, starts: Shape, ends: Shape, strides: Shape, axes: Shape) -> Tensor:
    view, backwards = strided(x, axes, starts, ends, strides)
    return view.flip(backwards)


def strided_slice_grad(
    out_grad: Tensor, starts: Shape, ends: Shape, strides: Shape, axes: Shape, shape: Shape
) -> Tensor:
    grad = out_grad.new_zeros(shape)
    view, backwards = strided(grad, axes, starts, ends, strides)
    view.copy_(out_grad.flip(backwards))
    return grad


def embedded_in(part: Tensor, shape: Shape, index: tuple[slice, ...]) -> Tensor:
    whole = part.new_zeros(shape)
    whole[index] = part.reshape(whole[index].shape)
    return whole


def set_value_with_tensor(
    x: Tensor,
    values: Tensor,
    starts: Shape,
    ends: Shape,
    steps: Shape,
    axes: Shape,
    decrease_axes: Shape,
    none_axes: Shape,
) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    view, backwards = strided(out, axes, starts, ends, steps)
    shape: list[int] = []
    dropped = [axis % x.ndim for axis in decrease_axes]
    for axis, size in enumerate(view.shape):
        shape += [1] * none_axes.count(axis)
        if axis not in dropped:
            shape.append(size)
    shape += [1 for axis in none_axes if axis >= x.ndim]
    shape = [1] * (values.ndim - len(shape)) + shape
    view.copy_(values.expand(shape).reshape(view.shape).flip(backwards))
    return out


def pad(x: Tensor, pad_value: float, paddings: Shape) -> Tensor:
    if not x.ndim:
        return x.clone()
    counts = [count for dim in reversed(range(x.ndim)) for count in paddings[2 * dim : 2 * dim + 2]]
    return F.pad(x, counts, value=pad_value)


def pad_grad(out_grad: Tensor, paddings: Shape, shape: Shape) -> Tensor:
    return out_grad[tuple(slice(start, start + size) for start, size in zip(paddings[::2], shape))].clone()


def tile_grad(out_grad: Tensor, shape: Shape) -> Tensor:
    sizes = [1] * (out_grad.ndim - len(shape)) + list(shape)
    copies = out_grad.reshape([n for total, size in zip(out_grad.shape, sizes) for n in (total // max(size, 1), size)])
    return copies[None].sum([0, *range(1, copies.ndim, 2)]).reshape(shape)
