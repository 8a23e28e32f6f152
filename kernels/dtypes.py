"""NumPy's dtypes for Paddle's."""

from __future__ import annotations

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from ..core.diagnostics import require
from ..dialects.dist.tensors import DTYPES

Array = np.ndarray[Any, Any]
_NARROW = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)))


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    require(name in DTYPES, f"values of type {name} cannot be run")
    return np.dtype(getattr(ml_dtypes, name, name))


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype in _NARROW


def typical_size(magnitudes: Array) -> float:
    """Their mean, unless a few huge ones, such as a mask's, would drown out the rest."""
    sizes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)].astype(np.float64)
    return min(float(sizes.mean()), 30 * float(np.quantile(sizes, 0.1))) if sizes.size else 0.0


def widened(array: Array) -> Array:
    """Narrow floats as float32, in which kernels and reductions compute."""
    return array.astype(np.float32) if array.dtype in _NARROW else array


def reduction_identity(reduce_type: str, dtype: np.dtype[Any]) -> Any:
    """What a max, min, sum or product over nothing gives."""
    if reduce_type not in ("max", "min"):
        return int(reduce_type in ("prod", "all"))
    if dtype.kind == "b":
        return reduce_type == "min"
    if is_float(dtype):
        return -np.inf if reduce_type == "max" else np.inf
    return np.iinfo(dtype).min if reduce_type == "max" else np.iinfo(dtype).max
