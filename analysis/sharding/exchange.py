"""Which rank sends which box to which, when a tensor changes its tiling."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from ...core.caching import bounded_cache
from ...core.sizes import is_at_most, larger, smaller
from ...dialects.dist.placement import splitting_axes
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Box, piece, tile, volume


class Transfer(NamedTuple):
    sender: int
    receiver: int
    box: Box


@bounded_cache
def _pieces(spec: Spec, dim: int) -> list[tuple[tuple[int, int], dict[int, int]]]:
    """Each non-empty piece of a dimension, with the coordinates of the ranks that hold it."""
    pieces: list[tuple[tuple[int, int], dict[int, int]]] = [((0, spec.shape[dim]), {})]
    for axis in splitting_axes(spec.placed.placements, dim):
        ways = spec.placed.mesh.shape[axis]
        pieces = [(piece(*span, ways, i, smaller), {**at, axis: i}) for span, at in pieces for i in range(ways)]
    return [(span, at) for span, at in pieces if span[0] != span[1]]


def _overlap(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int] | None:
    start = larger(first[0], second[0])
    stop = smaller(first[1], second[1])
    if is_at_most(stop, start):
        return None
    return start, stop


@bounded_cache
def transfers_to(src: Spec, dst: Spec, receiver: int) -> list[Transfer]:
    """The boxes that make up the receiver's new tile. Those that it holds already come from itself."""
    source, target = src.placed.mesh, dst.placed.mesh
    # Among replicas, take the one at the receiver's own position, which spreads the senders' load.
    if receiver in source and not (src.placed.partial_status and source.ranks != target.ranks):
        nearest = source.coordinates[receiver]
    elif source.shape == target.shape:
        nearest = target.coordinates[receiver]
    else:
        index = sum(c * stride for c, stride in zip(target.coordinates[receiver], target.strides))
        nearest = source.coordinates[source.ranks[index % len(source.ranks)]]
    overlaps = [
        [(span, at) for own, at in _pieces(src, dim) if (span := _overlap(own, wanted))]
        for dim, wanted in enumerate(tile(dst.shape, dst.placed, receiver))
    ]
    found: list[Transfer] = []
    for parts in itertools.product(*overlaps):
        place = dict(enumerate(nearest))
        for _, at in parts:
            place.update(at)
        found.append(Transfer(source.rank_at(list(place.values())), receiver, tuple(span for span, _ in parts)))
    return found


@bounded_cache
def messages(src: Spec, dst: Spec) -> dict[int, list[Transfer]]:
    """For each rank, the transfers that it sends or receives.

    All ranks follow one total order, so they cannot deadlock although each send blocks.
    """
    remote = [t for rank in dst.placed.mesh.ranks for t in transfers_to(src, dst, rank) if t.sender != t.receiver]
    by_rank: dict[int, list[Transfer]] = {}
    # Pairs with the same XOR share no rank, so they can proceed at once.
    for transfer in sorted(remote, key=lambda t: (t.sender ^ t.receiver, t.sender)):
        by_rank.setdefault(transfer.sender, []).append(transfer)
        by_rank.setdefault(transfer.receiver, []).append(transfer)
    return by_rank


def received_elements(src: Spec, dst: Spec, rank: int) -> int:
    if rank not in dst.placed.mesh:
        return 0
    return sum(volume(t.box) for t in transfers_to(src, dst, rank) if t.sender != rank)


@bounded_cache
def are_disjoint(src: Spec, dst: Spec) -> bool:
    return src.placed.mesh.coordinates.keys().isdisjoint(dst.placed.mesh.ranks)


@bounded_cache
def is_one_to_one(src: Spec, dst: Spec) -> bool:
    """Whether each rank sends its whole tile to the rank at its position in another mesh."""
    a, b = src.placed, dst.placed
    if a.mesh.shape != b.mesh.shape or not are_disjoint(src, dst):
        return False
    if any(ways > 1 and p is not q for ways, p, q in zip(a.mesh.shape, a.placements, b.placements)):
        return False
    return src.local(a.mesh.ranks[-1]).size != 0 and src.largest_tile is src.local(a.mesh.ranks[-1])


def counterpart(src: Spec, dst: Spec, rank: int) -> int:
    """The other end of a one-to-one transfer."""
    here, there = (src, dst) if rank in src.placed.mesh else (dst, src)
    return there.placed.mesh.rank_at(here.placed.mesh.coordinates[rank])
