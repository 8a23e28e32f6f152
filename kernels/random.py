"""Counter-based random numbers, which are the same on every mesh and under recompute."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..dialects.dist.tiles import Shape
from .dtypes import Array

_GOLDEN = 0x9E3779B97F4A7C15
_MASK = (1 << 64) - 1


def _mix(bits: Array) -> Array:
    """The output function of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _hash(*numbers: int) -> int:
    state = 0
    for number in numbers:
        state = int(_mix(np.array([(state + number + _GOLDEN) & _MASK], np.uint64))[0])
    return state


def key_for(seed: int, op_id: int, step: int) -> int:
    """A positive 31-bit key, so that a `seed` op can yield it."""
    return _hash(seed, op_id, step) % ((1 << 31) - 1) + 1


@dataclass(frozen=True)
class Random:
    """The random numbers of one op in one step. Each depends on `key` and the element's global index."""

    key: int
    # The global shape and this tile's offset in it. None means that the tile is the whole tensor.
    shape: Shape | None = None
    offset: Shape | None = None

    def with_key(self, key: int) -> Random:
        return replace(self, key=key)

    def uniform(self, local_shape: Shape, stream: int = 0) -> Array:
        """Float64 values in (0, 1). Different streams are independent."""
        index = np.zeros(1, np.uint64)
        for size, start, count in zip(self.shape or local_shape, self.offset or [0] * len(local_shape), local_shape):
            index = index[..., None] * np.uint64(size) + np.arange(start, start + count, dtype=np.uint64)
        bits = _mix(index * np.uint64(_GOLDEN) + np.uint64(_hash(self.key, stream)))
        return (((bits >> np.uint64(12)) + 0.5) / (1 << 52)).reshape(local_shape)
