"""How a tensor on a mesh relates to its pieces on the sub-meshes that the mesh is cut into."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.diagnostics import require
from .mesh import Mesh
from .placement import REPLICATE, Partial, Shard, TensorDistAttr
from .tensors import DYNAMIC, Spec


def sub_meshes(mesh: Mesh, axes: Sequence[int]) -> list[Mesh]:
    """One for each place along `axes`, in row-major order. Those axes stay, with a size of 1."""
    shape = tuple(1 if axis in axes else ways for axis, ways in enumerate(mesh.shape))
    members: dict[tuple[int, ...], list[int]] = {}
    for rank in mesh.ranks:
        members.setdefault(tuple(mesh.coordinates[rank][axis] for axis in axes), []).append(rank)
    return [Mesh(mesh.names, shape, tuple(ranks)) for ranks in members.values()]


def cut_axes(mesh: Mesh, piece: Mesh) -> list[int]:
    """The axes of `mesh` along which the piece's ranks all have one place."""
    require(all(rank in mesh for rank in piece.ranks), f"{piece} is no part of {mesh}")
    places = zip(*(mesh.coordinates[rank] for rank in piece.ranks))
    return [axis for axis, along in enumerate(places) if mesh.shape[axis] > 1 and len(set(along)) == 1]


def _without(dist: TensorDistAttr, axes: Sequence[int]) -> list[object]:
    sized = enumerate(zip(dist.mesh.shape, dist.placements))
    return [pair for axis, pair in sized if pair[0] > 1 and axis not in axes]


def over_pieces(whole: Spec, pieces: Sequence[TensorDistAttr]) -> Spec:
    """The tensor on a mesh whose ranks are the indices of `pieces`, so that each piece is a tile of it."""
    dist, mesh = whole.placed, whole.placed.mesh
    axes = cut_axes(mesh, pieces[0].mesh)
    expected, given = [part.ranks for part in sub_meshes(mesh, axes)], [piece.mesh.ranks for piece in pieces]
    require(sorted(expected) == sorted(given), f"the pieces' meshes should be the slices of {mesh} along some axes")
    for piece in pieces:
        require(_without(piece, ()) == _without(dist, axes), f"a piece is placed as {piece}, but the whole as {dist}")
    for axis in axes:
        placement = dist.placements[axis]
        if isinstance(placement, Shard):
            splitting = [a for a, p in enumerate(dist.placements) if p is placement and mesh.shape[a] > 1]
            size = whole.shape[placement.dim]
            is_even = size != DYNAMIC and size % math.prod(mesh.shape[a] for a in splitting) == 0
            require(is_even, f"dimension {placement.dim} of {whole.plain} does not split evenly")
            require(all(a in axes for a in splitting if a < axis), "a piece should be one box of the whole")
        elif isinstance(placement, Partial):
            require(set(dist.partial_status.values()) <= {"sum", "avg"}, "pieces can only be summed or averaged")
    outer = Mesh.unnamed([mesh.shape[axis] for axis in axes] or [1], list(map(given.index, expected)))
    return whole.with_dist(TensorDistAttr(outer, tuple(dist.placements[axis] for axis in axes) or (REPLICATE,)))
