"""Process meshes, and the groups of ranks along their axes."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...core.diagnostics import PirError, require
from ...core.interning import Interned

MAX_RANKS = 1 << 20
MAX_AXES = 8


@dataclass(frozen=True, eq=False)
class Mesh(Interned):
    """Ranks laid out row-major on named axes."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    ranks: tuple[int, ...]

    def __post_init__(self) -> None:
        _check_shape(self.shape)
        require(len(self.names) == len(self.shape), f"a mesh of {len(self.shape)} axes has {len(self.names)} names")
        require(len(set(self.names)) == len(self.names), f"the mesh repeats an axis name: {', '.join(self.names)}")
        size = math.prod(self.shape)
        if len(self.ranks) != size:
            raise PirError(
                f"the mesh has {size} places but lists {len(self.ranks)} ranks", hint="list one rank for each place"
            )
        rank, count = Counter(self.ranks).most_common(1)[0]
        if count > 1:
            raise PirError(f"process id {rank} is repeated in the mesh", hint="list each rank once")
        require(min(self.ranks) >= 0, f"process id {min(self.ranks)} is negative")
        require(max(self.ranks) < MAX_RANKS, f"process id {max(self.ranks)} is beyond the limit of {MAX_RANKS}")

    @staticmethod
    def of(axes: Mapping[str, int], ranks: Sequence[int] | None = None) -> Mesh:
        """A mesh with the given axis sizes, on ranks 0, 1, ... unless `ranks` says otherwise."""
        shape = tuple(axes.values())
        _check_shape(shape)
        return Mesh(tuple(axes), shape, tuple(range(math.prod(shape)) if ranks is None else ranks))

    @staticmethod
    def unnamed(shape: Sequence[int], ranks: Sequence[int]) -> Mesh:
        return Mesh(tuple(f"d{i}" for i in range(len(shape))), tuple(shape), tuple(ranks))

    @staticmethod
    def union(meshes: Sequence[Mesh]) -> Mesh:
        """The first of `meshes` that covers them all, or else one axis over all their ranks."""
        ranks = sorted({rank for mesh in meshes for rank in mesh.ranks})
        covering = (mesh for mesh in meshes if len(mesh.ranks) == len(ranks))
        return next(covering, None) or Mesh.of({"world": len(ranks)}, ranks)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def coordinates(self) -> dict[int, tuple[int, ...]]:
        """Each rank's position."""
        return dict(zip(self.ranks, itertools.product(*map(range, self.shape))))

    @cached_property
    def strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))

    def __contains__(self, rank: int) -> bool:
        return rank in self.coordinates

    def rank_at(self, coordinates: Sequence[int]) -> int:
        return self.ranks[sum(c * stride for c, stride in zip(coordinates, self.strides))]

    def shifted(self, offset: int) -> Mesh:
        return Mesh(self.names, self.shape, tuple(rank + offset for rank in self.ranks))

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in zip(self.names, self.shape))
        return f"mesh({axes}; ranks {describe_ranks(self.ranks)})"


def _check_shape(shape: tuple[int, ...]) -> None:
    require(0 < len(shape) <= MAX_AXES, f"a mesh has 1 to {MAX_AXES} axes, not {len(shape)}")
    require(min(shape) > 0, f"a mesh axis has size {min(shape)}; sizes start at 1")
    require(math.prod(shape) <= MAX_RANKS, f"the mesh has {math.prod(shape)} ranks; the limit is {MAX_RANKS}")


def describe_ranks(ranks: Sequence[int]) -> str:
    """Ranks with runs shortened, as in `0-3, 8`."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def name_ranks(ranks: Sequence[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {describe_ranks(ranks)}"


@dataclass(frozen=True, eq=False)
class Group(Interned):
    """The ranks that differ only along `axes`. Which ranks those are depends on who asks."""

    mesh: Mesh
    axes: tuple[int, ...]

    @cached_property
    def size(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @cached_property
    def _steps(self) -> list[int]:
        ranges = ([i * self.mesh.strides[axis] for i in range(self.mesh.shape[axis])] for axis in self.axes)
        return [sum(steps) for steps in itertools.product(*ranges)]

    def members(self, rank: int) -> tuple[int, ...]:
        mesh = self.mesh
        first = sum(c * mesh.strides[a] for a, c in enumerate(mesh.coordinates[rank]) if a not in self.axes)
        return tuple(mesh.ranks[first + step] for step in self._steps)

    @cached_property
    def rings(self) -> list[tuple[int, ...]]:
        """Every concrete group."""
        places = self.mesh.coordinates.items()
        return [self.members(rank) for rank, place in places if not any(place[axis] for axis in self.axes)]

    @property
    def label(self) -> str:
        return ",".join(self.mesh.names[axis] for axis in self.axes)
