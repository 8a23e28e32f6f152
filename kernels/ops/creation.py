from __future__ import annotations

from typing import Any

import numpy as np

from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Shape
from ...dialects.pd_op.creation import range_length
from ..dispatch import kernel
from ..dtypes import Array
from .indexing import check_indices
from .reshaping import shape_like


@kernel("shape", "shape64")
def shape_of(input: Array) -> Array:
    return np.array(input.shape, np.int64)


@kernel("full_like")
def full_like(x: Array, value: float, results: list[Spec]) -> Array:
    return np.full(shape_like(results[0], x), value)


@kernel("full_with_tensor")
def full_with_tensor(value: Array, shape: Shape) -> Array:
    return np.full(shape, value.reshape(()))


@kernel("arange")
def arange(start: float, end: float, step: float) -> Array:
    return start + step * np.arange(range_length(start, end, step))


@kernel("assign_value", "assign_value_")
def assign_value(values: tuple[Any, ...], results: list[Spec]) -> Array:
    return np.array(values).reshape(results[0].shape)


@kernel("one_hot")
def one_hot(x: Array, num_classes: int) -> Array:
    check_indices("x", x, num_classes)
    return x[..., None] == np.arange(num_classes)
