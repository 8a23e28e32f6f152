"""What each step of a reshard can do, for the planner and for the verifier."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import UnionType

from ...core.caching import bounded_cache
from ...core.diagnostics import PirError, require
from ...core.sizes import divides
from .placement import REPLICATE, Partial, Placements, Replicate, Shard, TensorDistAttr
from .tensors import Spec
from .tiles import Shape, tile


@bounded_cache
def axes_by_dim(state: Placements, ndim: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(a for a, p in enumerate(state) if p is Shard(dim)) for dim in range(ndim))


def may_reduce(state: Placements, axes: Sequence[int]) -> bool:
    """Later axes reduce first, so an axis can go ahead of them only if the reductions commute."""
    kind = state[axes[0]]
    assert isinstance(kind, Partial)
    later = (p for a, p in enumerate(state) if a > axes[0] and a not in axes and isinstance(p, Partial))
    return all(state[a] is kind for a in axes) and all(kind.commutes_with(p) for p in later)


def fits(shape: Shape, mesh: Shape, old: Placements, new: Placements, padded: bool) -> bool:
    """A collective adds or removes the innermost axes of a dimension. It can pad for one uneven axis."""
    ndim = len(shape)
    for size, a, b in zip(shape, axes_by_dim(old, ndim), axes_by_dim(new, ndim)):
        if a != b:
            short, long = (a, b) if len(a) < len(b) else (b, a)
            if long[: len(short)] != short:
                return False
            if padded and len(long) - len(short) > 1 and not divides(math.prod(mesh[axis] for axis in long), size):
                return False
    return True


def kept_partials(src: Placements, dst: Placements) -> list[int]:
    """The axes that can stay partial all the way."""
    kept: list[int] = []
    for axis, placement in enumerate(src):
        earlier = [p for a in range(axis) if a not in kept for p in (src[a], dst[a])]
        if isinstance(placement, Partial) and placement is dst[axis]:
            commutes = all(placement.commutes_with(p) for p in earlier if isinstance(p, Partial))
            kept += [axis] if commutes else []
    return kept


# What a collective turns the placements of its axes from, and into.
_CHANGES: dict[str, tuple[type | UnionType, type, str]] = {
    "slice": (Replicate, Shard, "replicated axes into sharded ones"),
    "all_gather": (Shard, Replicate, "sharded axes into replicated ones"),
    "all_reduce": (Partial, Replicate, "partial axes into replicated ones"),
    "reduce_scatter": (Partial, Shard, "partial axes into sharded ones"),
    "all_to_all": (Shard, Shard, "sharded axes into ones that split other dimensions"),
    "to_partial": (Replicate | Shard, Partial, "axes that are not partial into partial ones"),
}


def _pending(dist: TensorDistAttr) -> dict[int, str]:
    return {axis: kind for axis, kind in dist.partial_status.items() if dist.mesh.shape[axis] > 1}


def _verify_copy(kind: str, src: Spec, dst: Spec) -> None:
    """For the steps that only copy boxes."""
    old, new = src.placed, dst.placed
    is_aligned = old.mesh.shape == new.mesh.shape and (kind == "exchange" or old.mesh.ranks == new.mesh.ranks)
    require(_pending(old) == _pending(new) and (is_aligned or not _pending(old)), "it cannot change what is partial")
    if kind == "permute":
        require(
            old.mesh is new.mesh and src.largest_tile is dst.largest_tile, "it needs tiles of one shape on one mesh"
        )
    if kind == "relabel":
        shape = src.counted_shape
        for rank in new.mesh.ranks:
            is_same = rank in old.mesh and tile(shape, old, rank) == tile(shape, new, rank)
            require(is_same or dst.local(rank).size == 0, f"the two types give rank {rank} different tiles")


def _verify_collective(kind: str, src: Spec, dst: Spec) -> None:
    mesh = src.placed.mesh
    require(mesh is dst.placed.mesh, "it cannot change the mesh")
    # An axis of one rank does nothing, whatever its placement.
    old, new = (tuple(p if n > 1 else REPLICATE for n, p in zip(mesh.shape, s.placed.placements)) for s in (src, dst))
    changed = [axis for axis in range(mesh.ndim) if old[axis] is not new[axis]]
    before, after, what = _CHANGES[kind]
    for axis in changed:
        fitting = isinstance(old[axis], before) and isinstance(new[axis], after)
        require(fitting, f"it turns {what}, but '{mesh.names[axis]}' goes from {old[axis]} to {new[axis]}")
    is_padded = kind not in ("slice", "to_partial")
    splits = fits(src.counted_shape, mesh.shape, old, new, is_padded)
    require(splits, "it can add or remove only the last axes that split a dimension, and several only if they are even")
    if changed and before is Partial:
        require(may_reduce(old, changed), "it reduces by one type, and later axes reduce first")
    if kind == "to_partial":
        pads = any(isinstance(old[axis], Shard) for axis in changed)
        require(not pads or all(new[axis] is Partial() for axis in changed), "a shard can only become a partial sum")
        staying = [axis for axis, placement in enumerate(old) if isinstance(placement, Partial)]
        require(kept_partials(old, new) == staying, "the new reduction does not commute with one that is pending")


@bounded_cache
def verify_step(kind: str, src: Spec, dst: Spec) -> None:
    """Raises an error unless the step takes `src` to `dst`."""
    try:
        (_verify_collective if kind in _CHANGES else _verify_copy)(kind, src, dst)
    except PirError as error:
        hint = "write dist.reshard, and --lower-reshard finds the steps"
        raise PirError(f"dist.{kind} cannot take {src} to {dst}: {error.message}", hint=hint) from None
