from __future__ import annotations

import numpy as np

from .elementwise import register_binary, register_unary

register_binary(
    {
        "equal": np.equal,
        "not_equal": np.not_equal,
        "less_than": np.less,
        "less_equal": np.less_equal,
        "greater_than": np.greater,
        "greater_equal": np.greater_equal,
        "logical_and": np.logical_and,
        "logical_or": np.logical_or,
        "logical_xor": np.logical_xor,
    }
)
register_unary({"logical_not": np.logical_not, "isfinite": np.isfinite, "isnan": np.isnan, "isinf": np.isinf})
