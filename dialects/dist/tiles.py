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
from .placement import Placement, Placements, Shard, TensorDistAttr

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]


def tile_at(shape: Shape, mesh_shape: Shape, placements: Placements, place: Sequence[int]) -> Box:
    return box_at(shape, mesh_shape, [p.dim if isinstance(p, Shard) else None for p in placements], place, smaller)


def tile(shape: Shape, dist: TensorDistAttr, rank: int) -> Box:
    return tile_at(shape, dist.mesh.shape, dist.placements, dist.mesh.coordinates[rank])


def flat_cuts(shape: Shape, mesh_shape: Shape, placements: Sequence[Placement]) -> tuple[int, ...] | None:
    """For each mesh axis, the number of equal runs of the flat tensor of which it cuts each into its parts.

    That is 0 for an axis that cuts nothing. Two shapes with equal cuts give each rank the same elements. A split that
    is uneven has none.
    """
    ways = [1] * len(shape)
    cuts: list[int] = []
    for size, placement in zip(mesh_shape, placements):
        if size == 1 or not isinstance(placement, Shard):
            cuts.append(0)
            continue
        cuts.append(math.prod(shape[: placement.dim]) * ways[placement.dim])
        ways[placement.dim] *= size
    if any(size % count for size, count in zip(shape, ways)):
        return None
    return tuple(cuts)


def _flat_runs(shape: Shape, sizes: Shape) -> list[tuple[int, int]]:
    """The stride and the count of each loop over a box, innermost first. Loops that continue each other are one."""
    runs: list[tuple[int, int]] = []
    for dim in reversed(range(len(shape))):
        stride = math.prod(shape[dim + 1 :])
        if runs and math.prod(runs[-1]) == stride:
            runs[-1] = (runs[-1][0], runs[-1][1] * sizes[dim])
        elif sizes[dim] != 1:
            runs.append((stride, sizes[dim]))
    return runs


def regrouped_start(shape: Shape, box: Box, new_shape: Shape, new_sizes: Shape) -> Shape | None:
    """Where the box of `new_sizes` begins that has the same elements once the tensor is reshaped, if there is one."""
    if not volume(box) or _flat_runs(shape, box_shape(box)) != _flat_runs(new_shape, new_sizes):
        return None
    flat = sum(start * math.prod(shape[dim + 1 :]) for dim, (start, _) in enumerate(box))
    start = tuple(flat // math.prod(new_shape[dim + 1 :]) % size for dim, size in enumerate(new_shape))
    if any(first + count > size for first, count, size in zip(start, new_sizes, new_shape)):
        return None
    return start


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
