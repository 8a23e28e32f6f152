from __future__ import annotations

import numpy as np

from ..dispatch import kernel
from ..dtypes import Array
from .elementwise import register_binary, register_unary

register_binary(
    {
        "bitwise_and": np.bitwise_and,
        "bitwise_or": np.bitwise_or,
        "bitwise_xor": np.bitwise_xor,
        "bitwise_left_shift": np.left_shift,
    }
)
register_unary({"bitwise_not": np.invert})


@kernel("bitwise_right_shift")
def right_shift(x: Array, y: Array, is_arithmetic: bool) -> Array:
    unsigned = f"u{x.itemsize}"
    return x >> y if is_arithmetic else x.astype(unsigned) >> y.astype(unsigned)
