"""Plans a reshard: from any placements on any mesh to any others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...core.caching import bounded_cache
from ...core.sizes import divides, example
from ...dialects.dist.placement import REPLICATE, Partial, Placement, Shard, TensorDistAttr
from ...dialects.dist.tensors import DYNAMIC, Spec
from ...dialects.dist.tiles import tile
from .exchange import are_disjoint, received_elements
from .reshard_search import lacking, search


class Step(NamedTuple):
    # One of the `dist` dialect's STEPS.
    kind: str
    result: Spec


class ReshardPlan(NamedTuple):
    steps: tuple[Step, ...]
    # What the busiest rank receives, summed over the steps.
    bytes: float

    def then(self, other: ReshardPlan) -> ReshardPlan:
        return ReshardPlan(self.steps + other.steps, self.bytes + other.bytes)


@bounded_cache
def _without_unit_axes(dist: TensorDistAttr) -> tuple[tuple[int, ...], tuple[Placement, ...]]:
    kept = [axis for axis, ways in enumerate(dist.mesh.shape) if ways > 1]
    return tuple(dist.mesh.shape[axis] for axis in kept), tuple(dist.placements[axis] for axis in kept)


def _within_mesh(src: Spec, dst: Spec) -> ReshardPlan:
    (mesh, start), (_, end) = _without_unit_axes(src.placed), _without_unit_axes(dst.placed)
    path, elements = search(src.counted_shape, mesh, start, end)
    steps: list[Step] = []
    for kind, state in path:
        changed = iter(state)
        target = dst.placed
        placements = tuple(next(changed) if n > 1 else p for n, p in zip(target.mesh.shape, target.placements))
        steps.append(Step(kind, src.with_dist(TensorDistAttr(target.mesh, placements))))
    return ReshardPlan(tuple(steps), elements * src.itemsize)


def _spread(spec: Spec, axes: Sequence[int], like: TensorDistAttr) -> Spec:
    """Shards `axes` over dimensions that they divide evenly, and replicates those that divide none."""
    dist = spec.placed
    for axis in axes:
        dist = dist.with_axis(axis, REPLICATE)
    for axis in axes:
        sizes, ways = spec.with_dist(dist).largest_tile.shape, dist.mesh.shape[axis]
        preferred = like.placements[axis : axis + 1] if like.mesh.shape == dist.mesh.shape else ()
        for shard in (p for p in (*preferred, *map(Shard, range(spec.ndim))) if isinstance(p, Shard)):
            size = sizes[shard.dim]
            is_even = size != DYNAMIC and divides(ways, size) and divides(size, spec.shape[shard.dim])
            if ways > 1 and is_even and shard not in dist.placements[axis:]:
                dist = dist.with_axis(axis, shard)
                break
    return spec.with_dist(dist)


def _between_meshes(src: Spec, dst: Spec) -> ReshardPlan:
    source, target = src.placed, dst.placed
    kinds = [p for p in (*source.placements, *target.placements) if isinstance(p, Partial)]
    carries = source.mesh.shape == target.mesh.shape and all(kind.commutes_with(kinds[0]) for kind in kinds)
    kept = [a for a in source.partial_status if carries and source.placements[a] is target.placements[a]]
    leaving = _spread(src, [axis for axis in source.partial_status if axis not in kept], target)
    unsplit = [a for a, p in enumerate(target.placements) if not isinstance(p, Shard) and a not in kept]
    if are_disjoint(src, dst):
        # Each byte crosses once. The target mesh then gathers, over its own links.
        landing = _spread(dst, unsplit, leaving.placed)
        crossing = ReshardPlan((Step("exchange", landing),), landing.largest_tile.nbytes)
    else:
        placements = tuple(REPLICATE if a in unsplit else p for a, p in enumerate(target.placements))
        landing = dst.with_dist(TensorDistAttr(target.mesh, placements))
        elements = max(example(received_elements(leaving, landing, rank)) for rank in target.mesh.ranks)
        stays = not elements and all(
            rank in source.mesh and tile(src.shape, leaving.placed, rank) == tile(src.shape, landing.placed, rank)
            for rank in target.mesh.ranks
        )
        crossing = ReshardPlan((Step("relabel" if stays else "exchange", landing),), elements * src.itemsize)
    return _within_mesh(src, leaving).then(crossing).then(_within_mesh(landing, dst))


@bounded_cache
def plan_reshard(src: Spec, dst: Spec) -> ReshardPlan:
    """The steps that bring the busiest rank the fewest bytes. There is at least one, and the last yields `dst`."""
    a, b = src.placed.mesh, dst.placed.mesh
    if a is b:
        plan = _within_mesh(src, dst)
    elif a.shape == b.shape and a.ranks == b.ranks:
        plan = _within_mesh(src, dst.with_dist(TensorDistAttr(a, dst.placed.placements)))
    else:
        plan = _between_meshes(src, dst)
    return plan if plan.steps and plan.steps[-1].result is dst else plan.then(ReshardPlan((Step("relabel", dst),), 0))


@bounded_cache
def reshard_bytes(spec: Spec, src: TensorDistAttr, dst: TensorDistAttr) -> float:
    """The cost of `plan_reshard`, without the search where it has a closed form."""
    src = src.closed_like(dst)
    dst = dst.closed_like(src)
    if src is dst:
        return 0
    if src.mesh is dst.mesh and not src.partial_status and not dst.partial_status:
        (mesh, start), (_, end) = _without_unit_axes(src), _without_unit_axes(dst)
        return lacking(spec.counted_shape, mesh, start, end) * spec.itemsize
    return plan_reshard(spec.with_dist(src), spec.with_dist(dst)).bytes


@bounded_cache
def same_shards(a: TensorDistAttr, b: TensorDistAttr) -> bool:
    """Whether every rank's tile has the same place under both."""
    return a.mesh is b.mesh and _without_unit_axes(a.reduced) == _without_unit_axes(b.reduced)


@bounded_cache
def equivalent(a: TensorDistAttr, b: TensorDistAttr) -> bool:
    """Whether the two differ only on axes of one rank."""
    return a.mesh is b.mesh and _without_unit_axes(a) == _without_unit_axes(b)
