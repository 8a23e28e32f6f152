"""Pooling, resizing, and the convolutions that are forms of `conv2d`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ...core.diagnostics import require
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.terms import Term
from ...dialects.pd_op.convolution import Conv2d, paddings_of
from .indexing import flip
from .table import decomposition


def _mixed(x: Term, axis: int, rows: Sequence[dict[int, float]]) -> Term:
    """Entry i along `axis` is the sum of the entries in `rows[i]`, by their weights."""
    terms = []
    for column in itertools.zip_longest(*(row.items() for row in rows)):
        places = [entry[0] if entry else next(iter(row)) for entry, row in zip(column, rows)]
        weights = x.table([entry[1] if entry else 0 for entry in column], [len(rows)], x.dtype)
        terms.append(x.pick(axis, places) * weights.along(axis, x.ndim))
    return reduce(Term.__add__, terms)


def _largest(x: Term, axis: int, windows: Sequence[range]) -> Term:
    """The first of equal entries wins, and so gets the gradient."""
    columns = (x.pick(axis, [w[min(i, len(w) - 1)] for w in windows]) for i in range(max(map(len, windows))))
    return reduce(lambda best, other: (other > best).choose(other, best), columns)


def _spatial_axes(x: Term, data_format: str) -> range:
    return range(2, x.ndim) if data_format.startswith("NC") else range(1, x.ndim - 1)


@decomposition("pool2d", "pool3d", widens=True)
def pool(
    x: Term,
    window: Term | None,
    *,
    kernel_size: Sequence[int] = (),
    strides: Sequence[int],
    paddings: Sequence[int],
    exclusive: bool,
    data_format: str,
    pooling_type: str,
    global_pooling: bool,
    adaptive: bool,
    padding_algorithm: str,
    results: Sequence[Spec],
) -> Term:
    require(pooling_type in ("max", "avg"), f"the pooling type '{pooling_type}' is unknown")
    axes, kernel = _spatial_axes(x, data_format), window.known() if window else kernel_size
    pads = paddings_of([x.shape[axis] for axis in axes], kernel, strides, paddings, padding_algorithm)
    # The last axis first, so that ties go to the first element in row-major order.
    for axis, size, stride, (before, _) in reversed(list(zip(axes, kernel, strides, pads))):
        length, count = x.shape[axis], results[0].shape[axis]
        if adaptive or global_pooling:
            full = [range(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
        else:
            full = [range(i * stride - before, min(i * stride - before + size, length + before)) for i in range(count)]
        windows = [range(max(window.start, 0), min(window.stop, length)) for window in full]
        require(all(windows), "one of its windows holds only padding")
        if pooling_type == "max":
            x = _largest(x, axis, windows)
        elif windows == [range(length)] and (exclusive or full == windows):
            x = x.mean([axis], keepdim=True)
        else:
            x = _mixed(x, axis, [dict.fromkeys(w, 1 / len(w if exclusive else f)) for w, f in zip(windows, full)])
    return x


@decomposition("max_pool2d_with_index", "max_pool3d_with_index", widens=True)
def max_pool(x: Term, *, kernel_size: Sequence[int], results: Sequence[Spec], **attrs: Any) -> Term:
    require(set(attrs.get("dilations", ())) <= {1}, "it is dilated")
    settings = {name: attrs[name] for name in ("strides", "paddings", "global_pooling", "adaptive")}
    fixed: dict[str, Any] = {
        "exclusive": True,
        "data_format": "NCHW",
        "pooling_type": "max",
        "padding_algorithm": "EXPLICIT",
    }
    return pool(x, None, kernel_size=kernel_size, results=results, **settings, **fixed)


def _cubic_weights(place: float, length: int) -> dict[int, float]:
    """Cubic convolution with a = -0.75. The entries at the edges stand for those beyond."""
    weights: dict[int, float] = {}
    for neighbour in range(math.floor(place) - 1, math.floor(place) + 3):
        d, index = abs(place - neighbour), min(max(neighbour, 0), length - 1)
        weight = (1.25 * d - 2.25) * d * d + 1 if d <= 1 else -0.75 * (d - 1) * (d - 2) ** 2
        weights[index] = weights.get(index, 0) + weight
    return weights


@decomposition("nearest_interp", "linear_interp", "bilinear_interp", "bicubic_interp", "trilinear_interp", widens=True)
def interpolate(
    x: Term,
    _size: Term | None,
    _sizes: Sequence[Term] | None,
    factors: Term | None,
    *,
    data_format: str,
    scale: Sequence[float],
    interp_method: str,
    align_corners: bool,
    align_mode: int,
    results: Sequence[Spec],
) -> Term:
    scales = factors.known() if factors else list(scale)
    for axis, factor in zip(_spatial_axes(x, data_format), itertools.cycle(scales or [0])):
        length, count = x.shape[axis], results[0].shape[axis]
        ratio = (length - 1) / max(count - 1, 1) if align_corners else 1 / factor if factor > 0 else length / count
        # Paddle finds the positions in float32, and that decides which side of a whole number they fall on.
        ratio = np.float32(ratio if count > 1 else 0)
        if interp_method == "nearest":
            x = x.pick(axis, [min(int(ratio * np.float32(i) + align_corners / 2), length - 1) for i in range(count)])
            continue
        if interp_method == "bicubic":
            shift = 0 if align_corners else 0.5
            x = _mixed(x, axis, [_cubic_weights(float(ratio) * (i + shift) - shift, length) for i in range(count)])
            continue
        shift, rows = 0 if align_corners or align_mode else 0.5, []
        for place in (max(float(ratio) * (i + shift) - shift, 0) for i in range(count)):
            low = min(math.floor(place), length - 1)
            rows.append({low: 1 - (place - low), low + 1: place - low} if low < length - 1 else {low: 1})
        x = _mixed(x, axis, rows)
    return x


@decomposition("pixel_shuffle")
def pixel_shuffle(x: Term, *, upscale_factor: int, data_format: str, results: Sequence[Spec]) -> Term:
    n, square = x.shape[0], (upscale_factor, upscale_factor)
    if data_format == "NCHW":
        return x.view(n, -1, *square, *x.shape[2:]).permuted(0, 1, 4, 2, 5, 3).view(*results[0].shape)
    return x.view(*x.shape[:3], -1, *square).permuted(0, 1, 4, 2, 5, 3).view(*results[0].shape)


@decomposition("pixel_unshuffle")
def pixel_unshuffle(x: Term, *, downscale_factor: int, data_format: str, results: Sequence[Spec]) -> Term:
    shape, n = results[0].shape, downscale_factor
    if data_format == "NCHW":
        return x.view(*x.shape[:2], shape[2], n, shape[3], n).permuted(0, 1, 3, 5, 2, 4).view(*shape)
    return x.view(*shape[:2], n, shape[2], n, -1).permuted(0, 1, 3, 5, 2, 4).view(*shape)


@decomposition("unfold")
def unfold(
    x: Term, *, kernel_sizes: Sequence[int], strides: Sequence[int], paddings: Sequence[int], dilations: Sequence[int]
) -> Term:
    top, left, bottom, right = paddings
    x, counts = x.pad(0.0, paddings=[0, 0, 0, 0, top, bottom, left, right]) if any(paddings) else x, list[int]()
    for axis, size, stride, dilation in zip((2, 3), kernel_sizes, strides, dilations):
        starts = range(0, x.shape[axis] - dilation * (size - 1), stride)
        x = x.pick(axis, [start + i * dilation for i in range(size) for start in starts])
        counts += [size, len(starts)]
    return x.view(*x.shape[:2], *counts).permuted(0, 1, 2, 4, 3, 5).view(x.shape[0], -1, counts[1] * counts[3])


@decomposition("maxout")
def maxout(x: Term, *, groups: int, axis: int) -> Term:
    return _largest(x, axis, [range(start, start + groups) for start in range(0, x.shape[axis], groups)])


@decomposition("channel_shuffle")
def channel_shuffle(x: Term, *, groups: int, data_format: str) -> Term:
    axis = 1 if data_format == "NCHW" else 3
    return x.pick(axis, [i % groups * (x.shape[axis] // groups) + i // groups for i in range(x.shape[axis])])


@decomposition("depthwise_conv2d")
def depthwise_conv2d(x: Term, filter: Term, **attrs: Any) -> Term:
    return x.conv2d(filter, **{name: attrs[name] for name in Conv2d.attrs})


@decomposition("conv3d")
def conv3d(
    x: Term,
    filter: Term,
    *,
    strides: Sequence[int] = (1, 1, 1),
    paddings: Sequence[int] = (0, 0, 0),
    padding_algorithm: str = "EXPLICIT",
    dilations: Sequence[int],
    groups: int,
    data_format: str,
) -> Term:
    """The window's depth joins the channels, and the result's depth joins the batch."""
    is_last = not data_format.startswith("NC")
    x = x.permuted(0, 4, 1, 2, 3) if is_last else x
    (batch, channels, depth, *plane), (outputs, _, size, *window) = x.shape, filter.shape
    (before, after), *pads = paddings_of(x.shape[2:], filter.shape[2:], strides, paddings, padding_algorithm)
    dilations = (1, 1, 1) if padding_algorithm == "SAME" else dilations
    x = x.pad(0.0, paddings=[0, 0, 0, 0, before, after, 0, 0, 0, 0]) if before or after else x
    starts = range(0, before + depth + after - dilations[0] * (size - 1), strides[0])
    x = x.pick(2, [start + i * dilations[0] for start in starts for i in range(size)])
    x = x.view(batch, channels, len(starts), size, *plane).permuted(0, 2, 1, 3, 4, 5).view(-1, channels * size, *plane)
    attrs = {"strides": [*strides[1:]], "paddings": [*pads[0], *pads[1]], "dilations": [*dilations[1:]]}
    y = x.conv2d(filter.view(outputs, -1, *window), groups=groups, **attrs)
    y = y.view(batch, len(starts), *y.shape[1:])
    return y.permuted(0, 1, 3, 4, 2) if is_last else y.permuted(0, 2, 1, 3, 4)


@decomposition("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def conv_transpose(
    x: Term,
    filter: Term,
    _size: Term | None,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    padding_algorithm: str,
    groups: int,
    dilations: Sequence[int],
    data_format: str,
    results: Sequence[Spec],
) -> Term:
    """A convolution with the mirrored filter, over the input with zeros between its entries."""
    require(padding_algorithm != "SAME", "its padding is SAME")
    axes = _spatial_axes(x, data_format)
    pads = paddings_of([x.shape[axis] for axis in axes], filter.shape[2:], strides, paddings, padding_algorithm)
    for axis, size, stride, dilation, (before, _) in zip(axes, filter.shape[2:], strides, dilations, pads):
        length, reach = x.shape[axis], dilation * (size - 1)
        places = (divmod(i + before - reach, stride) for i in range(results[0].shape[axis] + reach))
        with_zero = x.pad(0.0, paddings=[int(index == 2 * axis + 1) for index in range(2 * x.ndim)])
        x = with_zero.pick(axis, [place if 0 <= place < length and not rest else length for place, rest in places])
    inputs, outputs, *window = filter.shape
    swapped = filter.view(groups, inputs // groups, outputs, *window).permuted(0, 2, 1, *range(3, x.ndim + 1))
    mirrored = flip(swapped.view(groups * outputs, inputs // groups, *window), axis=range(2, x.ndim))
    convolve = partial(conv3d, x) if x.ndim == 5 else x.conv2d
    return convolve(mirrored, dilations=list(dilations), groups=groups, data_format=data_format)


def _with_bias(out: Term, bias: Term | None, data_format: str) -> Term:
    if bias is None:
        return out
    return out + bias.along(1 if data_format.startswith("NC") else -1, out.ndim)


@decomposition("depthwise_conv2d_bias")
def depthwise_conv2d_bias(x: Term, filter: Term, bias: Term | None, **attrs: Any) -> Term:
    return _with_bias(depthwise_conv2d(x, filter, **attrs), bias, attrs["data_format"])


@decomposition("depthwise_conv3d_bias")
def depthwise_conv3d_bias(x: Term, filter: Term, bias: Term | None, **attrs: Any) -> Term:
    out = conv3d(x, filter, **{name: attrs[name] for name in Conv2d.attrs})
    return _with_bias(out, bias, attrs["data_format"])
