from __future__ import annotations

from typing import Any

import numpy as np

from ...dialects.dist.tensors import Spec
from ..dispatch import kernel
from ..dtypes import Array


@kernel("full")
def full(value: Any, results: list[Spec]) -> Array:
    return np.full(results[0].shape, value)


@kernel("full_int_array")
def full_int_array(value: tuple[int, ...]) -> Array:
    return np.array(value, np.int64)
