from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...dialects.pd_op.assignment import assigned_axes
from ..dispatch import kernel
from ..dtypes import Array


@kernel("set_value_with_tensor")
def set_value_with_tensor(
    x: Array,
    values: Array,
    starts: Sequence[int],
    ends: Sequence[int],
    steps: Sequence[int],
    axes: Sequence[int],
    decrease_axes: Sequence[int],
    none_axes: Sequence[int],
) -> Array:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(*bounds)
    out = x.copy()
    region = out[(*index, ...)]
    shape = [1 if axis is None else region.shape[axis] for axis in assigned_axes(x.ndim, decrease_axes, none_axes)]
    # Only dimensions of size 1 come and go, so this is still a view.
    region.reshape(shape)[...] = values
    return out


@kernel("set_value")
def set_value(
    x: Array,
    starts: Sequence[int],
    ends: Sequence[int],
    steps: Sequence[int],
    axes: Sequence[int],
    decrease_axes: Sequence[int],
    none_axes: Sequence[int],
    shape: Sequence[int],
    values: Sequence[float],
) -> Array:
    return set_value_with_tensor(x, np.reshape(values, shape), starts, ends, steps, axes, decrease_axes, none_axes)
