"""Makes up inputs for a program: valid indices, and weights of a size that keeps values finite."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from ..dialects.opdef.calls import call_of
from ..dialects.opdef.operation import Op, spec_of, walk
from ..dialects.opdef.schema import NotConstant
from ..dialects.pir.module import LEARNING_RATE, is_variable, is_weight, layout_of, name_of
from ..runtime.dtypes import Array

_DEFAULT_LIMIT = 4


def index_limits(ops: Sequence[Op]) -> dict[str, int]:
    """For each named integer input that ends up as an index, the smallest table that it indexes."""
    limits: dict[SSAValue, int] = {}
    named: dict[str, int] = {}
    for op in reversed(list(walk(ops))):
        inherited = min((limits[result] for result in op.results if result in limits), default=None)
        found = {value: inherited for value in op.operand_values if inherited is not None}
        try:
            found |= {op.operand(name): limit for name, limit in op.definition.index_limits(call_of(op)).items()}
        except NotConstant:
            continue
        for value, limit in found.items():
            if value is not None and not getattr(spec_of(value), "is_float", False):
                limits[value] = min(limit, limits.get(value, limit))
        if op.definition.declares and inherited is not None:
            named[name_of(op)] = min(inherited, named.get(name_of(op), inherited))
    return named


def sample(op: Op, micro_batches: int, limit: int | None, seed: int, positive: bool) -> Array:
    """A value for a declared variable, or for a feed one for each micro-batch."""
    spec, name = layout_of(op), name_of(op)
    rng = np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace"))])
    shape = spec.shape if is_variable(op) else (micro_batches, *spec.shape)
    is_state = is_variable(op) and not is_weight(op)
    if not spec.is_float:
        high = 2 if spec.dtype == "bool" else 1 if is_state and limit is None else limit or _DEFAULT_LIMIT
        return rng.integers(max(min(high, 127 if spec.itemsize == 1 else high), 1), size=shape)
    if is_state or name == LEARNING_RATE:
        # Moments, powers of beta and rates are all positive and below one.
        return np.asarray(rng.uniform(0.2, 0.8, shape) * (0.05 if spec.size == 1 else 1), np.float32)
    values = rng.standard_normal(shape, np.float32)
    if is_weight(op) and spec.ndim > 1:
        values /= np.sqrt(max(spec.shape[0], 1), dtype=np.float32)
    return np.asarray(np.abs(values) + 0.1 * np.abs(values).mean() if positive and values.size else values)
