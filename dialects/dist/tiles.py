"""The tile algebra: which box of a global tensor a rank holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...core.interning import Interned
from ...core.sizes import larger, smaller
from ...core.tiles import box_at, piece
from .mesh import Group
from .placement import Placements, Shard, TensorDistAttr

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]


def tile_at(shape: Shape, mesh_shape: Shape, placements: Placements, place: Sequence[int]) -> Box:
    return box_at(shape, mesh_shape, [p.dim if isinstance(p, Shard) else None for p in placements], place, smaller)


def tile(shape: Shape, dist: TensorDistAttr, rank: int) -> Box:
    return tile_at(shape, dist.mesh.shape, dist.placements, dist.mesh.coordinates[rank])


def box_shape(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(stop - start for start, stop in box)


def intersect(a: Box, b: Box) -> Box:
    return tuple((larger(s, t), larger(larger(s, t), smaller(e, f))) for (s, e), (t, f) in zip(a, b))


def relative(box: Box, outer: Box) -> Box:
    return tuple((start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, outer))


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


@dataclass(frozen=True, eq=False)
class Offset(Interned):
    """An integer that depends on the rank: `sign * start + plus`.

    `start` is where the rank's piece begins when the group's axes split `size` items.
    It lets ranks that differ only in their offsets share one program.
    """

    group: Group
    size: int
    plus: int = 0
    sign: int = 1

    @property
    def symbolic_parts(self) -> tuple[int, int]:
        return self.size, self.plus

    def at(self, rank: int) -> int:
        mesh, bounds = self.group.mesh, (0, self.size)
        for axis in self.group.axes:
            bounds = piece(*bounds, mesh.shape[axis], mesh.coordinates[rank][axis], smaller)
        return self.sign * bounds[0] + self.plus


def resolved(value: Any, rank: int) -> Any:
    """An attribute's value, with each `Offset` replaced by what it is for `rank`."""
    if type(value) is tuple:
        return tuple(resolved(element, rank) for element in value)
    return value.at(rank) if isinstance(value, Offset) else value
