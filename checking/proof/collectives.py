"""What communication does to the relations. The programs that meet at an op are handled together."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...analysis.execution.communication import Event, events_of, rings_of
from ...analysis.sharding.exchange import transfers_to
from ...core.caching import bounded_cache
from ...core.diagnostics import PirError
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Shape, box_shape, relative, tile
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op
from ...dialects.pir import ExchangeOp
from ...dialects.pir.module import ranks_of
from .components import Mismatch
from .packing import identities_in, on_common_symbols, packed
from .pieces import FlatPiece, FlatPieces, moved, reduced_pieces
from .relations import Held, Packed, PerRank, per_rank, same_for


class Arrival(NamedTuple):
    """One program at a communication op, with what it brings."""

    op: Op
    program: Op
    held: Held | None


def _gathered(shape: Shape, members: Sequence[FlatPieces]) -> FlatPieces:
    size = math.prod(shape)
    return tuple(piece._replace(at=piece.at + index * size) for index, pieces in enumerate(members) for piece in pieces)


def _block(shape: Shape, count: int, index: int, pieces: FlatPieces) -> FlatPieces:
    rows = shape[0] // count
    box = ((index * rows, (index + 1) * rows), *((0, size) for size in shape[1:]))
    return moved(pieces, shape, box, None, (rows, *shape[1:]), None)


def _outcomes(
    kind: str, setting: Any, identities: frozenset[int], shape: Shape, members: Sequence[FlatPieces]
) -> list[FlatPieces]:
    count = len(members)
    if kind in ("send", "broadcast"):
        return [members[setting]] * count
    if kind == "all_gather":
        return [_gathered(shape, members)] * count
    if kind == "all_to_all":
        block = (shape[0] // count, *shape[1:])
        return [_gathered(block, [_block(shape, count, index, pieces) for pieces in members]) for index in range(count)]
    total = reduced_pieces(setting, identities, members)
    return [total] * count if kind == "all_reduce" else [_block(shape, count, index, total) for index in range(count)]


@bounded_cache
def _completed(
    kind: str, setting: Any, identities: frozenset[int], shape: Shape, rings: PerRank, *vectors: PerRank
) -> list[PerRank] | None:
    """A ring lists each member's program, and its position there."""
    results: list[list[FlatPieces]] = [[()] * len(vector.items) for vector in vectors]
    try:
        for ring in rings.items:
            outcomes = _outcomes(kind, setting, identities, shape, [vectors[program].items[at] for program, at in ring])
            for (program, at), outcome in zip(ring, outcomes):
                results[program][at] = outcome
    except Mismatch:
        return None
    return [per_rank(tuple(items)) for items in results]


class Network:
    def __init__(self) -> None:
        self._rings: dict[object, tuple[PerRank, Event]] = {}

    def rings(self, arrivals: Sequence[Arrival]) -> tuple[PerRank, Event]:
        """Every rank must name the ring that its members name. The event is that of a rank which has data."""
        key = tuple((a.program, call_of(a.op), *map(a.op.attr, ("group", "src", "dst"))) for a in arrivals)
        if key not in self._rings:
            places = {
                rank: (index, at) for index, a in enumerate(arrivals) for at, rank in enumerate(ranks_of(a.program))
            }
            named = {rank: self._members(a, rank) for a in arrivals for rank in ranks_of(a.program)}
            events = [events_of(a.op, ranks_of(a.program)[0], rings_of(a.program))[0] for a in arrivals]
            calls = {
                (e.kind.replace("recv", "send"), e.spec, e.reduction, e.root and e.members.index(e.root))
                for e in events
            }
            is_sound = all(named.get(member) == ring for ring in set(named.values()) for member in ring)
            if len(calls) > 1 or not is_sound:
                raise PirError("the ranks do not make this call alike", arrivals[0].op)
            self._rings[key] = (
                per_rank(tuple(tuple(map(places.__getitem__, ring)) for ring in dict.fromkeys(named.values()))),
                events[0],
            )
        return self._rings[key]

    @staticmethod
    def _members(arrival: Arrival, rank: int) -> tuple[int, ...]:
        group = arrival.op.attr("group")
        return group.members(rank) if group else events_of(arrival.op, rank, rings_of(arrival.program))[0].members

    def complete(self, arrivals: Sequence[Arrival]) -> list[Packed | None]:
        """What each program receives."""
        counts = [len(ranks_of(arrival.program)) for arrival in arrivals]
        parts = [packed(a.held, n) if a.held else Packed((), same_for(n, ())) for a, n in zip(arrivals, counts)]
        symbols, vectors = on_common_symbols(parts)
        if any(isinstance(arrival.op, ExchangeOp) for arrival in arrivals):
            results = _exchanged(arrivals, vectors)
        else:
            rings, event = self.rings(arrivals)
            kind, reduction = event.kind.replace("recv", "send"), event.reduction
            is_rounded = reduction == "avg" and not event.spec.is_float
            if is_rounded or (reduction in ("sum", "avg", "prod") and any(one.dtype == "bool" for one in symbols)):
                return [None] * len(arrivals)
            setting = reduction or (event.members.index(event.root) if event.root is not None else 0)
            identities = identities_in(symbols, reduction, event.spec.dtype) if reduction else frozenset[int]()
            results = _completed(kind, setting, identities, event.spec.shape, rings, *vectors)
        return [Packed(symbols, result) for result in results] if results else [None] * len(arrivals)


def _exchanged(arrivals: Sequence[Arrival], vectors: Sequence[PerRank]) -> list[PerRank] | None:
    src, dst = arrivals[0].op.attr("src"), arrivals[0].op.attr("dst")
    if not all(isinstance(a.op, ExchangeOp) and (a.op.attr("src"), a.op.attr("dst")) == (src, dst) for a in arrivals):
        raise PirError("the ranks do not make this call alike", arrivals[0].op)
    return _exchanged_among(src, dst, tuple(tuple(ranks_of(a.program)) for a in arrivals), *vectors)


@bounded_cache
def _exchanged_among(
    src: Spec, dst: Spec, ranks: tuple[tuple[int, ...], ...], *vectors: PerRank
) -> list[PerRank] | None:
    sent = {rank: pieces for own, vector in zip(ranks, vectors) for rank, pieces in zip(own, vector.items)}

    def received(rank: int) -> Iterator[FlatPiece]:
        new = tile(dst.shape, dst.placed, rank)
        for sender, _, box in transfers_to(src, dst, rank):
            old, shift = tile(src.shape, src.placed, sender), tuple(start for start, _ in relative(box, new))
            yield from moved(sent[sender], box_shape(old), relative(box, old), None, box_shape(new), shift)

    try:
        return [
            per_rank(tuple(tuple(received(rank)) if rank in dst.placed.mesh else () for rank in own)) for own in ranks
        ]
    except Mismatch:
        return None
