"""The relations that layouts give to inputs, and that they claim of outputs and variables."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, cast

from ...core.caching import bounded_cache
from ...core.diagnostics import PirError
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import TensorDistAttr
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Shape, box_shape, tile, volume
from ...dialects.opdef.operation import Op
from ...dialects.pir.module import ranks_of
from .components import Mismatch
from .forms import kind_of_number
from .matching import identity_of
from .relations import Held, HeldTile, PerRank, SourceTensor, describe_held, describe_tile, per_rank, same_for
from .shares import KINDS, Share, addend, nothing, reduced, scaled


def _seed(layout: Spec, rank: int) -> HeldTile:
    if layout.dist is None:
        return HeldTile((0,) * layout.ndim)
    mesh, share = layout.dist.mesh, None
    pending = [(axis, kind) for axis, kind in layout.dist.partial_status.items() if mesh.shape[axis] > 1]
    for kind, run in itertools.groupby(pending, lambda entry: KINDS.get(entry[1], entry[1])):
        axes = [(mesh.coordinates[rank][axis], mesh.shape[axis], own) for axis, own in run]
        share = addend(
            kind, tuple((Fraction(index, ways), Fraction(index + 1, ways)) for index, ways, _ in axes), share
        )
        share = scaled(share, Fraction(math.prod(ways for _, ways, own in axes if own == "avg")))
    return HeldTile(tuple(start for start, _ in tile(layout.shape, layout.dist, rank)), share)


@bounded_cache
def seeded(layout: Spec, shape: Shape, program: Op) -> PerRank | None:
    """None if the program's type for the tensor is not each rank's tile."""
    ranks = ranks_of(program)
    if any((layout.dist and rank not in layout.dist.mesh) or layout.local(rank).shape != shape for rank in ranks):
        return None
    return per_rank(tuple(_seed(layout, rank) for rank in ranks))


class Claim(NamedTuple):
    """One program says that it holds its tiles of a tensor."""

    op: Op
    program: Op
    held: Held


@bounded_cache
def _first_fault(
    layout: Spec, is_zero: bool, *parts: tuple[Op, Shape, PerRank | None]
) -> tuple[int, HeldTile | None] | None:
    """A rank that does not hold what the layout says, and what it holds once the layout's partials are reduced."""
    held = {
        rank: (shape, tiles and tiles.items[at])
        for program, shape, tiles in parts
        for at, rank in enumerate(ranks_of(program))
    }
    dist = layout.dist or TensorDistAttr.replicated(Mesh.unnamed([len(held)], sorted(held)))
    shares: dict[tuple[int, ...], tuple[int, Share | None]] = {}
    for rank, place in dist.mesh.coordinates.items():
        box, (shape, own) = tile(layout.shape, dist, rank), held.get(rank, (None, None))
        if volume(box) == 0:
            continue
        if (
            own is None
            or shape != box_shape(box)
            or any(start not in (None, low) for start, (low, _) in zip(own.start, box))
        ):
            return rank, own
        shares[place] = rank, None if is_zero and own.share and own.share.kind == "sum" else own.share
    for axis, kind in reversed(dist.partial_status.items()):
        groups: dict[tuple[int, ...], list[tuple[int, Share | None]]] = {}
        for place, entry in shares.items():
            groups.setdefault((*place[:axis], *place[axis + 1 :]), []).append(entry)
        shares = {}
        for place, entries in groups.items():
            try:
                shares[place] = (
                    entries[0][0],
                    None if is_zero and not any(s for _, s in entries) else reduced(kind, [s for _, s in entries]),
                )
            except Mismatch:
                return entries[0][0], held[entries[0][0]][1]
    return next(
        ((rank, HeldTile(cast(HeldTile, held[rank][1]).start, share)) for rank, share in shares.values() if share), None
    )


def _tiles(claim: Claim, symbol: SourceTensor, layout: Spec) -> PerRank | None:
    """The identity of the layout's innermost reduction is a part of anything."""
    pending = [*layout.dist.partial_status.values()][-1:] if layout.dist else []
    kind = KINDS.get(pending[0], pending[0]) if pending else "sum"
    if symbol not in claim.held.tiles and claim.held.is_filled_with(identity_of(kind, claim.held.dtype)):
        return same_for(len(ranks_of(claim.program)), HeldTile((), nothing(kind)))
    return claim.held.tiles.get(symbol)


def verify_claims(what: str, symbol: SourceTensor, layout: Spec, claims: Sequence[Claim]) -> None:
    """Raises an error that names the first op with no relation to the source, or else what a rank ends with."""
    fault = _first_fault(
        layout, symbol.number == 0, *((c.program, c.held.shape, _tiles(c, symbol, layout)) for c in claims)
    )
    if symbol.shape not in (None, layout.shape) or kind_of_number(symbol.dtype or layout.dtype) != kind_of_number(
        layout.dtype
    ):
        raise PirError(f"{what} is {layout.plain}, unlike the source's", claims[0].op)
    if fault is None:
        return
    rank, own = fault
    claim = next((claim for claim in claims if rank in ranks_of(claim.program)), None)
    if claim is None:
        raise PirError(f"rank {rank} does not hold its part of {what}", claims[0].op)
    if claim.held.loss:
        op, first, reason = claim.held.loss
        raise PirError(
            f"on rank {first}, {op.name} has no relation to the source, and {what} depends on it\n  {reason()}", op
        )
    holds = (
        describe_tile(own, claim.held.shape, symbol)
        if own
        else describe_held(claim.held, ranks_of(claim.program).index(rank))
    )
    needed = describe_tile(HeldTile(_seed(layout, rank).start), layout.local(rank).shape, symbol)
    raise PirError(f"as {what}, rank {rank} holds {holds}\n  needed: {needed}", claim.op)
