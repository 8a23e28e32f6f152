"""Cuts global arrays into ranks' tiles, and joins tiles again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from ..core.diagnostics import PirError
from ..dialects.dist.placement import Partial, Shard
from ..dialects.dist.tensors import Spec
from ..dialects.dist.tiles import as_slices, tile
from ..kernels.dtypes import Array, is_float, typical_size, widened

_COMBINE = {"sum": np.add, "avg": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_COMBINE |= {"any": np.maximum, "all": np.minimum}


def reduced(arrays: Sequence[Array], reduce_type: str) -> Array:
    with np.errstate(all="ignore"):
        total = reduce(_COMBINE[reduce_type], map(widened, arrays))
        return np.asarray(total / len(arrays) if reduce_type == "avg" else total).astype(arrays[0].dtype, copy=False)


def _addend(value: Array, kind: str, index: int, ways: int, noise: np.random.Generator | None) -> Array:
    """What the `index`-th of `ways` ranks holds of a partial. With `noise`, the parts have mixed signs."""
    if noise is not None and is_float(value.dtype) and kind in ("sum", "avg", "max", "min"):
        parts = noise.standard_normal((ways, *value.shape))
        if kind in ("max", "min"):
            return value + (parts[index] - getattr(parts, kind)(0)).astype(value.dtype)
        parts -= parts.mean(0)
        return (parts[index] + (value / ways if kind == "sum" else value)).astype(value.dtype)
    return np.full_like(value, kind == "prod") if index and kind in ("sum", "prod") else value


def scatter(array: Array, layout: Spec, rank: int, noise_seed: int | None = None) -> Array:
    """The rank's tile. It may be a view."""
    dist = layout.dist
    if dist is None:
        return array
    noise = None if noise_seed is None else np.random.default_rng(noise_seed)
    for axis, kind in dist.partial_status.items():
        array = _addend(array, kind, dist.mesh.coordinates[rank][axis], dist.mesh.shape[axis], noise)
    return array[(*as_slices(tile(array.shape, dist, rank)), ...)]


def replicas_agree(a: Array, b: Array) -> bool:
    """Up to rounding, since a BLAS may order its sums by how the memory is aligned."""
    if a.shape != b.shape or np.array_equal(a, b) or not is_float(a.dtype):
        return np.array_equal(a, b)
    tolerance = 1e-2 if a.itemsize == 2 else 1e-5
    a, b = widened(a), widened(b)
    return np.allclose(a, b, tolerance, tolerance * typical_size(np.asarray(np.abs(a))), equal_nan=True)


def gather(name: str, layout: Spec, tiles: Mapping[int, Array]) -> Array:
    """The global array. Replicas that disagree are an error."""
    dist = layout.dist
    if dist is None:
        return agreed(name, list(tiles.items()))
    missing = next((rank for rank in dist.mesh.ranks if rank not in tiles), None)
    if missing is not None:
        raise PirError(f"rank {missing} does not yield its part of '{name}'")
    parts = [(rank, tiles[rank]) for rank in dist.mesh.ranks]
    for ways, placement in reversed(list(zip(dist.mesh.shape, dist.placements))):
        groups = [parts[start : start + ways] for start in range(0, len(parts), ways)]
        if isinstance(placement, Shard) and ways > 1:
            parts = [(g[0][0], np.concatenate([array for _, array in g], placement.dim)) for g in groups]
        elif isinstance(placement, Partial):
            parts = [(g[0][0], reduced([array for _, array in g], placement.reduce_type)) for g in groups]
        else:
            parts = [(g[0][0], agreed(name, g)) for g in groups]
    return parts[0][1]


def agreed(name: str, replicas: Sequence[tuple[int, Array]]) -> Array:
    first, array = replicas[0]
    for rank, other in replicas[1:]:
        if not replicas_agree(array, other):
            raise PirError(f"the replicas of '{name}' disagree: rank {first} and rank {rank} hold different values")
    return array
