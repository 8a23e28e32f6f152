"""Kernels that index or order each row along one axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.diagnostics import require
from ...dialects.dist.tiles import Shape
from ..dispatch import kernel
from ..dtypes import Array

_REDUCTIONS: dict[str, np.ufunc] = {
    **dict.fromkeys(("add", "mean"), np.add),
    **dict.fromkeys(("mul", "multiply"), np.multiply),
    "amax": np.maximum,
    "amin": np.minimum,
}


def _places(indices: Array, shape: Shape, axis: int) -> tuple[Any, ...]:
    outside = indices[(indices < -shape[axis]) | (indices >= shape[axis])]
    require(not outside.size, f"the index {outside[:1].sum()} is out of range for a size of {shape[axis]}")
    others = (size <= shape[dim] for dim, size in enumerate(indices.shape) if dim != axis % len(shape))
    require(all(others), f"indices of shape {list(indices.shape)} do not fit in {list(shape)}")
    places = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


@kernel("take_along_axis")
def take_along_axis(arr: Array, indices: Array, axis: int) -> Array:
    return arr[_places(indices, arr.shape, axis)]


@kernel("take_along_axis_grad")
def take_along_axis_grad(arr: Array, indices: Array, out_grad: Array, axis: int) -> Array:
    return put_along_axis(np.zeros(arr.shape, out_grad.dtype), indices, out_grad, axis, "add", True)


@kernel("put_along_axis")
def put_along_axis(arr: Array, indices: Array, values: Array, axis: int, reduce: str, include_self: bool) -> Array:
    require(reduce == "assign" or reduce in _REDUCTIONS, f"the reduction '{reduce}' is unknown")
    out, places, values = arr.copy(), _places(indices, arr.shape, axis), values[tuple(map(slice, indices.shape))]
    if reduce == "assign":
        out[places] = values
        return out
    combine = _REDUCTIONS[reduce]
    if not include_self:
        # A maximum is the same if one of its elements counts twice.
        out[places] = values if combine.identity is None else combine.identity
    combine.at(out, places, values)
    if reduce != "mean":
        return out
    counts = put_along_axis(np.ones_like(arr), indices, np.ones_like(values), axis, "add", include_self)
    require(arr.dtype.kind == "f", "a mean needs floats")
    return out / counts


@kernel("argsort")
def argsort(x: Array, axis: int, descending: bool) -> tuple[Array, Array]:
    rows = np.atleast_1d(x)
    order = np.argsort(np.flip(rows, axis) if descending else rows, axis, kind="stable")
    order = rows.shape[axis] - 1 - np.flip(order, axis) if descending else order
    return np.take_along_axis(rows, order, axis).reshape(x.shape), order.reshape(x.shape)


@kernel("argsort_grad")
def argsort_grad(indices: Array, out_grad: Array, axis: int) -> Array:
    return take_along_axis_grad(out_grad, indices, out_grad, axis) if out_grad.ndim else out_grad
