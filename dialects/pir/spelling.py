"""Tells a misspelt attribute, which would be ignored in silence, from one that Paddle or a user adds on purpose."""

from __future__ import annotations

from difflib import SequenceMatcher

from ...core.diagnostics import PirError
from ..opdef.operation import Op

# What passes read from any op.
MARKS = (
    *("op_dist_attr", "op_role", "job", "chunk_id", "struct_name", "fwd_recompute_id", "bwd_recompute_id"),
    *("stop_gradient", "trainable", "persistable", "is_parameter", "need_clip", "anchored", "repeatable", "regather"),
    *("layout", "layouts", "group", "async_op", "starts_early", "bucket", "cause", "rng_id", "rng_shape", "rng_offset"),
    *("l1_decay", "l2_decay", "aliases", "stored_as", "is_constant", "in_float32", "tp_style", "gradient_scale"),
    *("on_host", "starts_with_next", "with_matmul", "per_update"),
)
# Paddle's own, which are close to some op's.
_PADDLES = ("is_distributed", "use_calc_stream", "use_model_parallel", "ring_id", "rank", "ranks")


def _resembles(given: str, name: str, cutoff: float) -> bool:
    a, b = (word.lower().replace("_", "").replace("-", "") for word in (given, name))
    return a == b or (min(len(a), len(b)) > 3 and SequenceMatcher(None, a, b).ratio() >= cutoff)


def verify_spelling(op: Op) -> None:
    """A name with a dot, as in `mine.note`, passes. So does one that stands beside the name that it resembles."""
    declared = op.definition.attrs
    for given in op.attributes.keys() - {
        *declared,
        *MARKS,
        *_PADDLES,
        op.definition.declares,
        op.definition.publishes,
    }:
        near = [
            name for name in declared if _resembles(given, name, 0.75) or (len(given) > 2 and name.startswith(given))
        ]
        near += [name for name in MARKS if _resembles(given, name, 0.85)]
        missing = [name for name in near if name not in op.attributes]
        if missing and "." not in given:
            meant = max(missing, key=lambda name: SequenceMatcher(None, given.lower(), name.lower()).ratio())
            hint = f"the nearest name is {meant}; give an attribute of your own a prefix, as in mine.{given}"
            raise PirError(f"{op.name} has no attribute '{given}'", hint=hint)
