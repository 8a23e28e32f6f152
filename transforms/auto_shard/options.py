"""The layouts and strategies that the search chooses from, and what they cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ...analysis.cost.cluster import Cluster
from ...analysis.sharding.reshard_plan import plan_reshard, reshard_bytes
from ...analysis.sharding.strategies import Choice, Space
from ...core.caching import bounded_cache
from ...dialects.dist.mesh import Group, Mesh
from ...dialects.dist.placement import REPLICATE, Partial, Shard, TensorDistAttr, splitting_axes
from ...dialects.dist.tensors import Spec


def _moving(src: TensorDistAttr, dst: TensorDistAttr) -> Group:
    pairs = enumerate(zip(src.placements, dst.placements))
    return Group(src.mesh, tuple(axis for axis, (old, new) in pairs if old is not new and old is not REPLICATE))


@bounded_cache
def _collective_for(src: TensorDistAttr, dst: TensorDistAttr) -> tuple[str, Group]:
    """What a reshard without partials comes to, told without the planner's search."""
    group = _moving(src, dst)
    dims = {p.dim for p in (*src.placements, *dst.placements) if isinstance(p, Shard)}
    splits = ((splitting_axes(src.placements, dim), splitting_axes(dst.placements, dim)) for dim in dims)
    targets = {dst.placements[axis] is REPLICATE for axis in group.axes}
    if all(a[: len(b)] == b[: len(a)] for a, b in splits) and len(targets) < 2:
        return "all_gather" if True in targets else "all_to_all", group
    return "exchange", Group(src.mesh, tuple(range(src.mesh.ndim)))


def is_regular(src: TensorDistAttr, dst: TensorDistAttr) -> bool:
    """Leaving out the other reshards, where there is a choice, more than halves the problem."""
    return _collective_for(src, dst)[0] != "exchange"


@bounded_cache
def reshard_seconds(cluster: Cluster, spec: Spec, src: TensorDistAttr, dst: TensorDistAttr) -> float:
    if not src.partial_status:
        received, (kind, group) = reshard_bytes(spec, src, dst.reduced), _collective_for(src, dst.reduced)
        return received and cluster.seconds(kind, received, group)
    total = 0.0
    for step in plan_reshard(spec.with_dist(src), spec.with_dist(dst)).steps:
        after, group = step.result.placed, _moving(src, step.result.placed)
        if step.kind in ("all_reduce", "reduce_scatter"):
            share = (group.size - 1) * (2 / group.size if step.kind == "all_reduce" else 1)
            total += cluster.seconds(step.kind, share * step.result.largest_tile.nbytes, group)
        elif step.kind in ("exchange", "permute"):
            total += cluster.seconds(
                "exchange", reshard_bytes(spec, src, after), Group(src.mesh, tuple(range(src.mesh.ndim)))
            )
        else:
            total += reshard_seconds(cluster, spec, src.reduced, after.reduced)
        src = after
    return total


def tile_bytes(spec: Spec, dist: TensorDistAttr) -> int:
    return spec.with_dist(dist).largest_tile.nbytes


def layouts(spec: Spec, mesh: Mesh) -> list[TensorDistAttr]:
    """Those that leave no rank without a share."""
    rows = itertools.product(*([REPLICATE, *map(Shard, range(spec.ndim if ways > 1 else 0))] for ways in mesh.shape))
    options = (TensorDistAttr(mesh, row) for row in rows)
    return [dist for dist in options if spec.with_dist(dist).local(mesh.ranks[-1]).size or not dist.is_split]


def strategies(space: Space, mesh: Mesh) -> list[tuple[Choice, ...]]:
    def has_shares(choices: Sequence[Choice]) -> bool:
        ways = {
            c.factor: math.prod(n for n, other in zip(mesh.shape, choices) if other is c) for c in choices if c.factor
        }
        return all(min(space.sizes[factor]) >= n for factor, n in ways.items())

    rows = itertools.product(*([space.replicate, *(space.splits.values() if ways > 1 else ())] for ways in mesh.shape))
    return [row for row in rows if has_shares(row) and space.allows(row, mesh)]


def share_of_work(space: Space, choices: Sequence[Choice], mesh: Mesh) -> float:
    left = {choice.factor: max(space.sizes[choice.factor]) for choice in choices if choice.factor}
    whole = math.prod(left.values())
    for ways, choice in zip(mesh.shape, choices):
        if choice.factor:
            left[choice.factor] = -(-left[choice.factor] // ways)
    return math.prod(left.values()) / whole if whole > 0 else 1


def gradient_layout(choices: Sequence[Choice], slot: int, mesh: Mesh) -> TensorDistAttr:
    """An operand that every rank of a split reads whole has a partial gradient."""
    row = (Partial() if c.factor and c.operands[slot] is REPLICATE else c.operands[slot] for c in choices)
    return TensorDistAttr(mesh, tuple(row))
