"""How many kernels the host launches on a GPU for an op that is not compiled.

The kernels that take the time are the op's own. Its function in the runtime may have small ones around them.
"""

from __future__ import annotations

import math

from ...dialects.opdef.schema import Call
from ...dialects.opdef.work import made_by
from ...dialects.pir.head_loss import chunk_rows
from .kernels import kernels_of

# As counted in dry runs.
_IN_ALL = {
    "adam_": 8,
    "adamw_": 8,
    "arange": 3,
    "argsort": 5,
    "biased_expert_ffn": 48,
    "biased_expert_ffn_grad": 24,
    "c_embedding": 10,
    "c_embedding_grad": 25,
    "dropout": 5,
    "dropout_grad": 4,
    "embedding_grad": 20,
    "expert_ffn": 48,
    "expert_ffn_grad": 21,
    "expert_ffn_grad_from_kept": 19,
    "expert_ffn_keeping": 48,
    "flash_attn": 2,
    "gather": 4,
    "gather_grad": 7,
    "layer_norm": 3,
    "layer_norm_grad": 4,
    "take_along_axis": 4,
    "take_along_axis_grad": 5,
}
# PyTorch's kernel takes no scale of another type than its rows.
_BY_FORMULA = {"rms_norm": 9, "rms_norm_grad": 11}
_FOR_EACH_RESULT = {"fused_rotary_position_embedding": 5, "fused_rotary_position_embedding_grad": 5}
_HEADS = ("linear_cross_entropy", "linear_cross_entropy_grad", "softmax_parts")


def _of_a_head(c: Call, is_compiled: bool) -> int:
    """It checks the labels once, and its softmax is compiled or not with the rest of the program."""
    chunks = math.ceil(c.label.size / chunk_rows(c))
    if is_compiled:
        return 20 + 8 * chunks
    return 20 + 27 * chunks


def launches_of(c: Call, is_compiled: bool) -> int:
    name = c.definition.short_name
    if name in _IN_ALL:
        return _IN_ALL[name]
    if name in _BY_FORMULA and c.scale is not None and c.scale.dtype != c.x.dtype:
        return _BY_FORMULA[name]
    if name in _FOR_EACH_RESULT:
        return _FOR_EACH_RESULT[name] * len(made_by(c))
    if name in _HEADS:
        return _of_a_head(c, is_compiled)
    if name == "add_n" and c.out.size == 1:
        return 2
    return len(kernels_of(c))
