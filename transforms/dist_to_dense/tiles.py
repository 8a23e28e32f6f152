"""The casts between a distributed tensor and a rank's tile, which let each pattern lower one op by itself."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache

from xdsl.ir import SSAValue

from ...analysis.slots import members_of
from ...core.caching import bounded_cache
from ...core.sizes import divides, smaller
from ...core.tiles import piece
from ...dialects.dist import DtensorFromLocalOp
from ...dialects.dist.attributes import Ranks
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import splitting_axes
from ...dialects.dist.tensors import Kind, Spec, specs_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, kind_of
from ...dialects.pir.module import program_of, ranks_of, specs_in


@lru_cache(32)
def tile_sizes(mesh: Mesh, axes: tuple[int, ...], size: int) -> dict[int, int]:
    """What each rank holds of a dimension that those axes split."""
    bounds = {(): (0, size)}
    for axis in axes:
        ways = mesh.shape[axis]
        bounds = {
            (*at, index): piece(*own, ways, index, smaller) for at, own in bounds.items() for index in range(ways)
        }
    places = zip(*(map(operator.itemgetter(axis), mesh.coordinates.values()) for axis in axes))
    return {rank: stop - start for rank, (start, stop) in zip(mesh.ranks, map(bounds.__getitem__, places))}


def uneven_splits(spec: Spec) -> Iterator[tuple[Mesh, tuple[int, ...], int]]:
    for dim, size in enumerate(() if spec.is_even else spec.shape):
        axes = splitting_axes(spec.placed.placements, dim)
        if axes and not divides(math.prod(spec.placed.mesh.shape[axis] for axis in axes), size):
            yield spec.placed.mesh, tuple(axes), size


@bounded_cache
def _are_equal(ranks: Ranks, mesh: Mesh, axes: tuple[int, ...], size: int) -> bool:
    return len(set(map(tile_sizes(mesh, axes, size).__getitem__, ranks))) == 1


def rank_for(op: Op) -> int | None:
    """A rank that stands for all that run the op. There is none before pruning, or where their tiles differ."""
    program = program_of(op)
    if program is None:
        return None
    ranks = ranks_of(program)
    for value in (*op.operand_values, *op.results):
        for spec in specs_of(kind_of(value)):
            if not spec.is_even and not all(_are_equal(ranks, *split) for split in uneven_splits(spec)):
                return None
    return ranks[0]


def to_local(b: Emitter, value: SSAValue, rank: int) -> SSAValue:
    kind, maker = kind_of(value), value.owner
    if isinstance(kind, tuple):
        return b.combine([to_local(b, member, rank) for member in members_of(value)])
    if isinstance(maker, DtensorFromLocalOp):
        return maker.x
    if kind is None or kind.dist is None:
        return value
    return b.raw("dist.dtensor_to_local", [value], [kind.local(rank)]).results[0]


def from_local(b: Emitter, tile: SSAValue | Sequence[SSAValue], kind: Kind) -> SSAValue:
    """The value of the given kind. A list is given as one value, or as its members."""
    if isinstance(kind, tuple):
        members = b.raw("pir.split", [tile], specs_in([tile])).results if isinstance(tile, SSAValue) else tile
        return b.combine([from_local(b, *pair) for pair in zip(members, kind)])
    assert isinstance(tile, SSAValue)
    return b.raw("dist.dtensor_from_local", [tile], [kind]).results[0] if kind and kind.dist else tile
