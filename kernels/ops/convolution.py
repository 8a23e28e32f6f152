"""Convolution, as one matrix product for each place in the filter."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...dialects.dist.tiles import Shape
from ...dialects.pd_op.convolution import paddings_of
from ..dispatch import kernel
from ..dtypes import Array


class _Windows:
    """Images are held as [groups, batch, height, width, channels], and filters as [groups, height, width, in, out]."""

    def __init__(
        self,
        input: Array,
        filter: Array,
        strides: Shape,
        paddings: Shape,
        algorithm: str,
        dilations: Shape,
        groups: int,
        data_format: str,
    ) -> None:
        self.groups, self.is_last, self.strides = groups, data_format == "NHWC", strides
        self.dilations = (1, 1) if algorithm == "SAME" else dilations
        images = self.grouped(input)
        self.sizes = images.shape[2:4]
        self.pads = paddings_of(self.sizes, filter.shape[2:], strides, paddings, algorithm)
        self.images = np.pad(images, [(0, 0), (0, 0), *self.pads, (0, 0)])
        self.filters = filter.reshape(groups, len(filter) // groups, *filter.shape[1:]).transpose(0, 3, 4, 2, 1)

    def grouped(self, x: Array) -> Array:
        x = x if self.is_last else x.transpose(0, 2, 3, 1)
        return np.moveaxis(x.reshape(*x.shape[:3], self.groups, x.shape[3] // self.groups), 3, 0)

    def ungrouped(self, x: Array) -> Array:
        x = np.moveaxis(x, 0, 3).reshape(*x.shape[1:4], self.groups * x.shape[4])
        return x if self.is_last else x.transpose(0, 3, 1, 2)

    def places(self) -> Iterator[tuple[Any, Any]]:
        """Each place in the filter, with the pixels that it meets."""
        window = self.filters.shape[1:3]
        for place in np.ndindex(window):
            sides = zip(place, window, self.images.shape[2:4], self.strides, self.dilations)
            pixels = [slice(i * d, max(n - (k - 1 - i) * d, 0), stride) for i, k, n, stride, d in sides]
            yield (slice(None), *place), (slice(None), slice(None), *pixels)


def _rows(x: Array) -> Array:
    return x.reshape(len(x), math.prod(x.shape[1:4]), x.shape[4])


@kernel("conv2d")
def conv2d(
    input: Array,
    filter: Array,
    strides: Shape,
    paddings: Shape,
    padding_algorithm: str,
    dilations: Shape,
    groups: int,
    data_format: str,
) -> Array:
    w = _Windows(input, filter, strides, paddings, padding_algorithm, dilations, groups, data_format)
    places = list(w.places())
    total = np.asarray(sum(_rows(w.images[pixels]) @ w.filters[place] for place, pixels in places))
    return w.ungrouped(total.reshape(*w.images[places[0][1]].shape[:4], total.shape[2]))


@kernel("conv2d_grad")
def conv2d_grad(
    input: Array,
    filter: Array,
    out_grad: Array,
    strides: Shape,
    paddings: Shape,
    padding_algorithm: str,
    dilations: Shape,
    groups: int,
    data_format: str,
) -> tuple[Array, Array]:
    w = _Windows(input, filter, strides, paddings, padding_algorithm, dilations, groups, data_format)
    gradient, images, filters = _rows(w.grouped(out_grad)), np.zeros_like(w.images), np.zeros_like(w.filters)
    for place, pixels in w.places():
        images[pixels] += (gradient @ w.filters[place].swapaxes(1, 2)).reshape(images[pixels].shape)
        filters[place] = _rows(w.images[pixels]).swapaxes(1, 2) @ gradient
    rows, columns = (slice(before, before + size) for (before, _), size in zip(w.pads, w.sizes))
    return w.ungrouped(images[:, :, rows, columns]), filters.transpose(0, 4, 3, 1, 2).reshape(filter.shape)
