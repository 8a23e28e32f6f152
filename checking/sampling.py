"""Makes up inputs for a program: valid indices, and weights of a size that keeps values finite."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
from xdsl.ir import SSAValue

from ..dialects.opdef.calls import call_of
from ..dialects.opdef.operation import Op, spec_of, walk
from ..dialects.opdef.schema import NotConstant
from ..dialects.pir.module import LEARNING_RATE, is_variable, is_weight, layout_of, name_of
from ..kernels.dtypes import Array

_DEFAULT_LIMIT = 4
# Where the floats lie. The later ones are for a program that takes a logarithm, an arcsine or the like of its inputs.
Domain = Literal["any", "positive", "below one", "above one"]
DOMAINS: tuple[Domain, ...] = get_args(Domain)


class IndexUse(NamedTuple):
    """The smallest table that a value indexes, and the indices that are treated apart, as an ignored label is."""

    limit: int
    special: frozenset[int] = frozenset()

    def joined(self, other: IndexUse | None) -> IndexUse:
        if other is None:
            return self
        limit = min(self.limit, other.limit)
        in_range = {index for index in self.special | other.special if 0 <= index < limit}
        return IndexUse(limit, self.special & other.special | in_range)


def index_uses(ops: Sequence[Op]) -> dict[str, IndexUse]:
    """For each named integer input that ends up as an index, the values that it may hold."""
    uses: dict[SSAValue, IndexUse] = {}
    named: dict[str, IndexUse] = {}
    for op in reversed(list(walk(ops))):
        later = [uses[result] for result in op.results if result in uses]
        inherited = functools.reduce(IndexUse.joined, later) if later else None
        found: dict[SSAValue | None, IndexUse] = {
            value: inherited for value in op.operand_values if inherited is not None
        }
        try:
            special = op.definition.special_indices(call_of(op))
            for name, limit in op.definition.index_limits(call_of(op)).items():
                found[op.operand(name)] = IndexUse(limit, frozenset([special[name]] if name in special else ()))
        except NotConstant:
            continue
        for value, use in found.items():
            if value is not None and not getattr(spec_of(value), "is_float", False):
                uses[value] = use.joined(uses.get(value))
        if op.definition.declares and inherited is not None:
            named[name_of(op)] = inherited.joined(named.get(name_of(op)))
    return named


def _plant(indices: Array, limit: int, special: Collection[int], rng: np.random.Generator) -> Array:
    """Adds the indices where an error by one shows, and special ones. Each micro-batch keeps an ordinary one."""
    edges = [0, limit - 1, limit // 2, max(limit // 2 - 1, 0)]
    draw = rng.random(indices.shape)
    draw.reshape(len(draw), -1)[:, :1] = 1
    indices = np.where(draw < 0.4, rng.choice(edges, indices.shape), indices)
    return np.where(draw < 0.25, rng.choice(sorted(special), indices.shape), indices) if special else indices


def sample(op: Op, micro_batches: int, use: IndexUse | None, seed: int, domain: Domain = "any") -> Array:
    """A value for a declared variable, or for a feed one for each micro-batch."""
    spec, name = layout_of(op), name_of(op)
    rng = np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace"))])
    shape = spec.shape if is_variable(op) else (micro_batches, *spec.shape)
    is_state = is_variable(op) and not is_weight(op)
    if not spec.is_float:
        high = 2 if spec.dtype == "bool" else use.limit if use else 1 if is_state else _DEFAULT_LIMIT
        high = max(min(high, 127 if spec.itemsize == 1 else high), 1)
        indices = rng.integers(high, size=shape)
        if use is None or is_variable(op) or spec.dtype == "bool" or not indices.size:
            return indices
        fitting = np.iinfo(spec.dtype)
        return _plant(indices, high, [index for index in use.special if fitting.min <= index <= fitting.max], rng)
    if is_state or name == LEARNING_RATE:
        # Moments, powers of beta and rates are all positive and below one.
        return np.asarray(rng.uniform(0.2, 0.8, shape) * (0.05 if spec.size == 1 else 1), np.float32)
    values = rng.standard_normal(shape, np.float32)
    if is_weight(op) and spec.ndim > 1:
        values /= np.sqrt(max(spec.shape[0], 1), dtype=np.float32)
    if domain == "any" or not values.size:
        return np.asarray(values)
    values = np.abs(values) + 0.1 * np.abs(values).mean()
    if domain == "below one":
        return np.asarray(values / (1 + values))
    if domain == "above one":
        return np.asarray(1 + values)
    return np.asarray(values)
