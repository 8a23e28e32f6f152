"""Finds the cheapest collectives between two placements on one mesh, by A* search.

A state is a tuple of placements. Costs count the elements that the busiest rank receives. Once nothing is left
to reduce, the elements that it lacks are an exact estimate, because one exchange brings just those.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from ...core.caching import bounded_cache
from ...core.sizes import Size, divides, example
from ...dialects.dist.placement import REPLICATE, Partial, Placement, Placements, Shard
from ...dialects.dist.steps import axes_by_dim, fits, kept_partials, may_reduce
from ...dialects.dist.tiles import Shape, intersect, tile_at, volume

Path = tuple[tuple[str, Placements], ...]
_MOST_PLACES_TO_COUNT = 64
# With more axes, a step changes one axis or all that it can, which keeps the search small.
_MOST_AXES_FOR_SUBSETS = 4
# Up to here, a partial may be scattered along any dimension that is split at either end.
_MOST_AXES_FOR_ANY_DIMENSION = 3


@bounded_cache
def _largest_tile(shape: Shape, mesh: Shape, state: Placements) -> Shape:
    sizes = list(shape)
    for ways, placement in zip(mesh, state):
        if isinstance(placement, Shard):
            sizes[placement.dim] = -(-sizes[placement.dim] // ways)
    return tuple(sizes)


@bounded_cache
def _is_even(shape: Shape, mesh: Shape, state: Placements) -> bool:
    return all(n % math.prod(mesh[a] for a in axes) == 0 for n, axes in zip(shape, axes_by_dim(state, len(shape))))


@bounded_cache
def lacking(shape: Shape, mesh: Shape, src: Placements, dst: Placements) -> int:
    """The most elements of its `dst` tile that any rank lacks under `src`."""
    shape = tuple(map(example, shape))
    if not (_is_even(shape, mesh, src) and _is_even(shape, mesh, dst)):
        used = [n if Shard in (type(a), type(b)) else 1 for n, a, b in zip(mesh, src, dst)]
        if math.prod(used) <= _MOST_PLACES_TO_COUNT:
            boxes = (
                (tile_at(shape, mesh, src, at), tile_at(shape, mesh, dst, at))
                for at in itertools.product(*map(range, used))
            )
            return max(volume(new) - volume(intersect(old, new)) for old, new in boxes)
    old, new = _largest_tile(shape, mesh, src), _largest_tile(shape, mesh, dst)
    nested = all(a[: len(b)] == b[: len(a)] for a, b in zip(axes_by_dim(src, len(shape)), axes_by_dim(dst, len(shape))))
    return math.prod(new) - (math.prod(map(min, old, new)) if nested else 0)


class _Search:
    def __init__(self, shape: Shape, mesh: Shape, src: Placements, dst: Placements) -> None:
        self.symbolic_shape = shape
        shape = tuple(map(example, shape))
        self.shape, self.mesh, self.src, self.dst = shape, mesh, src, dst
        self.kept = kept_partials(src, dst)
        # Axes become partial in the last step. This is the state before it.
        self.goal = tuple(REPLICATE if isinstance(p, Partial) and a not in self.kept else p for a, p in enumerate(dst))
        self.largest = max(self.size(src), self.size(self.goal))
        spare = sorted(
            range(len(shape)), key=lambda d: (Shard(d) in (*src, *dst), -math.gcd(shape[d], math.prod(mesh)))
        )
        wanted = [p for p in dst if isinstance(p, Shard)]
        if len(mesh) <= _MOST_AXES_FOR_ANY_DIMENSION:
            extra = [*map(Shard, spare[:2]), *wanted, *(p for p in src if isinstance(p, Shard))]
        else:
            extra = list(map(Shard, spare[:1]))
        extra = extra if self.to_reduce(src) else []
        self.shards = [
            [p for p in dict.fromkeys([b, a, *extra]) if isinstance(p, Shard)] for a, b in zip(src, self.goal)
        ]

    def size(self, state: Placements) -> int:
        return math.prod(_largest_tile(self.shape, self.mesh, state))

    def to_reduce(self, state: Placements) -> list[int]:
        return [a for a, p in enumerate(state) if isinstance(p, Partial) and a not in self.kept]

    def changes(
        self, state: Placements, options: Mapping[int, Sequence[Placement]]
    ) -> Iterator[tuple[Placements, list[int]]]:
        options = {axis: targets for axis, targets in options.items() if targets}
        counts = range(1, len(options) + 1) if len(self.mesh) <= _MOST_AXES_FOR_SUBSETS else {1, len(options)} - {0}
        for axes in (axes for count in counts for axes in itertools.combinations(options, count)):
            narrow = len(self.mesh) > _MOST_AXES_FOR_SUBSETS
            for targets in itertools.product(*(options[axis][: 1 if narrow else None] for axis in axes)):
                new = list(state)
                for axis, target in zip(axes, targets):
                    new[axis] = target
                yield tuple(new), list(axes)

    def ways(self, axes: Sequence[int]) -> int:
        return math.prod(self.mesh[axis] for axis in axes)

    def moves(self, state: Placements) -> Iterator[tuple[str, Placements, float]]:
        size, partial = self.size(state), self.to_reduce(state)
        replicated = [a for a, p in enumerate(state) if p is REPLICATE]
        if state is self.src or not partial:
            for new, _ in self.changes(state, {a: self.shards[a] for a in replicated}):
                if fits(self.shape, self.mesh, state, new, padded=False):
                    yield "slice", new, 0
        if partial:
            for new, axes in self.changes(state, dict.fromkeys(partial, (REPLICATE,))):
                if may_reduce(state, axes):
                    yield "all_reduce", new, 2 * size * (self.ways(axes) - 1) / self.ways(axes)
            for new, axes in self.changes(state, {a: self.shards[a] for a in partial}):
                if may_reduce(state, axes) and fits(self.shape, self.mesh, state, new, padded=True):
                    yield "reduce_scatter", new, (self.ways(axes) - 1) * self.size(new)
            return
        sharded = [a for a, p in enumerate(state) if isinstance(p, Shard)]
        for new, axes in self.changes(state, dict.fromkeys(sharded, (REPLICATE,))):
            if self.size(new) <= self.largest and fits(self.shape, self.mesh, state, new, padded=True):
                yield "all_gather", new, (self.ways(axes) - 1) * size
        tile = _largest_tile(self.shape, self.mesh, state)
        for new, axes in self.changes(state, {a: [p for p in self.shards[a] if p is not state[a]] for a in sharded}):
            if fits(self.shape, self.mesh, state, new, padded=True):
                block = math.prod(map(min, tile, _largest_tile(self.shape, self.mesh, new)))
                yield "all_to_all", new, (self.ways(axes) - 1) * block
        if _is_even(self.shape, self.mesh, state):
            options = {a: [p for p in (REPLICATE, *self.shards[a]) if p is not state[a]] for a in sharded + replicated}
            for new, _ in self.changes(state, options):
                if self.have_one_tile(state, new) and _is_even(self.shape, self.mesh, new):
                    yield "permute", new, size
        yield "exchange", self.goal, lacking(self.shape, self.mesh, state, self.goal)

    def have_one_tile(self, first: Placements, second: Placements) -> bool:
        shape = self.symbolic_shape
        return _largest_tile(shape, self.mesh, first) == _largest_tile(shape, self.mesh, second)

    def splits_symbols_evenly(self, state: Placements) -> bool:
        pairs = zip(self.symbolic_shape, axes_by_dim(state, len(self.shape)))
        return all(divides(self.ways(axes), size) for size, axes in pairs if isinstance(size, Size))

    def may_finish(self, state: Placements) -> bool:
        """Whether `dst` is `state`, or needs only axes to become partial. A shard pads with zeros to be an addend."""
        changed = [axis for axis, (p, q) in enumerate(zip(state, self.dst)) if p is not q]
        if self.to_reduce(state) or any(not isinstance(self.dst[axis], Partial) for axis in changed):
            return False
        only_sums = all(self.dst[axis] is Partial() for axis in changed)
        return state == self.goal or (only_sums and fits(self.shape, self.mesh, state, self.goal, padded=False))

    def estimate(self, state: Placements) -> float:
        partial = self.to_reduce(state)
        if partial:
            spread = self.ways([a for a, p in enumerate(state) if p is REPLICATE]) if state is self.src else 1
            return self.size(state) // spread * (1 - 1 / self.ways(partial))
        return 0 if self.may_finish(state) else lacking(self.shape, self.mesh, state, self.goal)

    def run(self) -> tuple[Path, float]:
        # Ordered by elements, then by whether an exchange is used, then by collectives, then by steps.
        queue: list[tuple[float, bool, int, int, int, float, Placements, Path]] = [(0, False, 0, 0, 0, 0, self.src, ())]
        done: set[Placements] = set()
        counter = itertools.count(1)
        while True:
            _, exchanged, collectives, steps, _, cost, state, path = heapq.heappop(queue)
            if self.may_finish(state):
                return path if state == self.dst else (*path, ("to_partial", self.dst)), cost
            if state in done:
                continue
            done.add(state)
            for kind, new, price in self.moves(state):
                if new not in done and (new == self.goal or self.splits_symbols_evenly(new)):
                    bound = round(cost + price + self.estimate(new), 6)
                    order = (bound, exchanged or kind == "exchange", collectives + (kind != "slice"), steps + 1)
                    heapq.heappush(queue, (*order, next(counter), cost + price, new, (*path, (kind, new))))


@bounded_cache
def search(shape: Shape, mesh: Shape, src: Placements, dst: Placements) -> tuple[Path, float]:
    """The steps from `src` to `dst`, and their cost. Every axis of `mesh` has more than one rank."""
    return _Search(shape, mesh, src, dst).run()
