"""Follows one rank's elements through the pads, reshapes, transposes and joins around a collective."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ...core.caching import bounded_cache
from ...core.sizes import divides, is_at_most, larger, magnitude, smaller
from ...dialects.dist.tiles import Box, Shape
from .components import Mismatch
from .relations import HeldTile, Start, ensure, open_tile
from .shares import KINDS, Share, nothing, reduced

_MOST_PIECES = 1 << 12


class FlatPiece(NamedTuple):
    """Elements of the `slot`-th symbol. Positions are flat: `at` in the buffer, and `origin` in the tensor."""

    slot: int
    at: int
    origin: int
    # For each loop over the elements: its count, its step in the buffer and its step in the tensor.
    loops: tuple[tuple[int, int, int], ...]
    # The tensor's dimensions along which it does not change.
    free: tuple[bool, ...]
    share: Share | None


FlatPieces = tuple[FlatPiece, ...]


class _Placed(NamedTuple):
    """A piece in a buffer of some shape. Each loop stays within one axis: (axis, count, step, step in the tensor)."""

    piece: FlatPiece
    start: tuple[int, ...]
    origin: int
    loops: tuple[tuple[int, int, int, int], ...]


@bounded_cache
def strides_of(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _flat(position: Iterable[int], shape: Shape) -> int:
    return sum(map(operator.mul, position, strides_of(shape)))


def _or_zero(start: int | None) -> int:
    if start is None:
        return 0
    return start


def _unflat(at: int, shape: Shape) -> tuple[int, ...]:
    return tuple(at // stride % size for stride, size in zip(strides_of(shape), shape))


def merged(loops: Iterable[tuple[int, int, int]]) -> tuple[tuple[int, int, int], ...]:
    found: list[tuple[int, int, int]] = []
    for count, step, far in sorted(
        (loop for loop in loops if loop[0] not in (0, 1)), key=lambda loop: -magnitude(loop[1])
    ):
        if found and found[-1][1:] == (count * step, count * far):
            count *= found.pop()[0]
        found.append((count, step, far))
    return tuple(found)


def of_tile(slot: int, shape: Shape, whole: Shape | None, tile: HeldTile) -> FlatPiece:
    if whole is None:
        return FlatPiece(slot, 0, 0, merged([(math.prod(shape), 1, 0)]), (), tile.share)
    far = (0 if start is None else stride for start, stride in zip(tile.start, strides_of(whole)))
    origin, free = _flat(map(_or_zero, tile.start), whole), tuple(start is None for start in tile.start)
    return FlatPiece(slot, 0, origin, merged(zip(shape, strides_of(shape), far)), free, tile.share)


def _cut(piece: FlatPiece, unit: int) -> Iterator[FlatPiece]:
    """Into pieces whose loops either step by multiples of `unit`, or together cross none."""
    inner = [loop for loop in piece.loops if not divides(unit, loop[1])]
    if is_at_most(piece.at % unit + sum((count - 1) * step for count, step, _ in inner) + 1, unit):
        yield piece
        return
    ensure(inner)
    count, step, far = widest = max(inner, key=lambda loop: magnitude(loop[1]))
    per_unit, first = unit // step, piece.at % unit // step
    if divides(step, unit) and not is_at_most(first + count, per_unit):
        head = -first % per_unit
        rows = (count - head) // per_unit
        tail = (count - head) % per_unit
        runs = [(0, [(head, step, far)]), (head, [(rows, unit, far * per_unit), (per_unit, step, far)])]
        runs.append((count - tail, [(tail, step, far)]))
    else:
        ensure(count <= _MOST_PIECES)
        runs = [(index, []) for index in range(count)]
    for index, loops in runs:
        if all(loop[0] != 0 for loop in loops):
            kept = (*(loop for loop in piece.loops if loop is not widest), *(loop for loop in loops if loop[0] != 1))
            yield from _cut(
                piece._replace(at=piece.at + index * step, origin=piece.origin + index * far, loops=kept), unit
            )


def _placed(pieces: Iterable[FlatPiece], shape: Shape) -> Iterator[_Placed]:
    strides = strides_of(shape)
    for unit in sorted(set(strides) - {1}, key=magnitude):
        pieces = [part for piece in pieces for part in _cut(piece, unit)]
    for piece in pieces:
        axes = (next(axis for axis, unit in enumerate(strides) if divides(unit, step)) for _, step, _ in piece.loops)
        loops = tuple((axis, count, step // strides[axis], far) for axis, (count, step, far) in zip(axes, piece.loops))
        yield _Placed(piece, _unflat(piece.at, shape), piece.origin, loops)


def _within(placed: _Placed, axis: int, low: int, high: int) -> Iterator[_Placed]:
    own, first = [loop for loop in placed.loops if loop[0] == axis], placed.start[axis]
    last = first + sum((count - 1) * step for _, count, step, _ in own)
    if is_at_most(low, first) and is_at_most(last + 1, high):
        yield placed
    elif not (is_at_most(last + 1, low) or is_at_most(high, first)):
        ensure(own)
        _, count, step, far = widest = max(own, key=lambda loop: magnitude(loop[2]))
        rest, span = tuple(loop for loop in placed.loops if loop is not widest), last - first - (count - 1) * step

        def moved_on(index: int, loops: tuple[tuple[int, int, int, int], ...]) -> _Placed:
            start = (*placed.start[:axis], first + index * step, *placed.start[axis + 1 :])
            return _Placed(placed.piece, start, placed.origin + index * far, loops)

        # The loop's indices whose elements all lie within, and those of which any does.
        inside = larger(-((first - low) // step), 0), smaller((high - 1 - span - first) // step + 1, count)
        touched = larger(-((first + span - low) // step), 0), smaller((high - 1 - first) // step + 1, count)
        edges = [touched]
        if not is_at_most(inside[1], inside[0]):
            ensure(is_at_most(*inside))
            yield moved_on(inside[0], (*rest, (axis, inside[1] - inside[0], step, far)))
            edges = [(touched[0], inside[0]), (inside[1], touched[1])]
        for start, stop in edges:
            for index in range(stop - start):
                yield from _within(moved_on(start + index, rest), axis, low, high)


def moved(
    pieces: FlatPieces, shape: Shape, box: Box | None, perm: Shape | None, to: Shape, shift: Shape | None
) -> FlatPieces:
    """Takes a box of the buffer, transposes it, and puts it at `shift` in a buffer of the shape `to`."""
    if 0 in shape:
        return ()
    placed: Iterable[_Placed] = _placed(pieces, shape)
    for axis, (low, high) in enumerate(box or ()):
        placed = (
            [part for one in placed for part in _within(one, axis, low, high)] if high - low != shape[axis] else placed
        )
    strides = strides_of(to) if perm is None else tuple(strides_of(to)[perm.index(axis)] for axis in range(len(perm)))
    base = _flat(shift or (), to) - sum(low * stride for (low, _), stride in zip(box or (), strides))
    return tuple(
        one.piece._replace(
            at=base + sum(map(operator.mul, one.start, strides)),
            origin=one.origin,
            loops=merged((count, step * strides[axis], far) for axis, count, step, far in one.loops),
        )
        for one in placed
    )


def _count(piece: FlatPiece) -> int:
    return math.prod(count for count, _, _ in piece.loops)


def as_tile(slot: int, zeros: frozenset[int], shape: Shape, whole: Shape | None, pieces: FlatPieces) -> HeldTile:
    """The pieces of one symbol never overlap, so enough of them in the right places fill a box."""
    own, size = [piece for piece in pieces if piece.slot == slot], math.prod(shape)
    if not own and whole is not None:
        ensure(any(_is_blank(piece, zeros, "sum") and _count(piece) == size for piece in pieces))
        return open_tile(shape, whole, nothing("sum"))
    ensure(own and sum(map(_count, own)) == size)
    ensure(len({(piece.free, piece.share) for piece in own}) == 1)
    if whole is None:
        return HeldTile((), own[0].share)
    ensure(len(whole) == len(shape))
    free, starts = own[0].free, set[Start]()
    for one in _placed(own, shape):
        ensure(all(far == (0 if free[axis] else step * strides_of(whole)[axis]) for axis, _, step, far in one.loops))
        sides = zip(free, _unflat(one.origin, whole), one.start, shape, whole)
        starts.add(
            tuple(
                (None if size != total else 0) if is_free else there - here
                for is_free, there, here, size, total in sides
            )
        )
    start = starts.pop()
    ensure(not starts and all(0 <= _or_zero(first) <= total - size for first, size, total in zip(start, shape, whole)))
    return HeldTile(start, own[0].share)


def _covers(blank: FlatPiece, piece: FlatPiece) -> bool:
    """Whether `blank` lies wherever `piece` does."""
    outer, inner = (merged((count, step, step) for count, step, _ in one.loops) for one in (blank, piece))
    if len(outer) == 1 and outer[0][1] == 1:
        return blank.at <= piece.at and piece.at + sum((n - 1) * step for n, step, _ in inner) < blank.at + outer[0][0]
    return (blank.at, outer) == (piece.at, inner)


def _is_blank(piece: FlatPiece, identities: frozenset[int], kind: str) -> bool:
    return (piece.slot in identities and not piece.share) or (kind == "sum" and piece.share is nothing("sum"))


def reduced_pieces(reduction: str, identities: frozenset[int], members: Sequence[FlatPieces]) -> FlatPieces:
    """Keeps the pieces that each member has in the same place, or else has the reduction's identity for."""
    empty = nothing(KINDS.get(reduction, reduction))
    shares = [{piece[:5]: piece.share for piece in pieces} for pieces in members]
    blanks = [[piece for piece in pieces if _is_blank(piece, identities, empty.kind)] for pieces in members]
    # Each symbol's pieces come from one member, so that they still do not overlap.
    offers = sorted((piece.share is not empty, i, piece.slot) for i, pieces in enumerate(members) for piece in pieces)
    giver = {slot: index for _, index, slot in offers}
    found: list[FlatPiece] = []
    for piece in (piece for index, pieces in enumerate(members) for piece in pieces if giver[piece.slot] == index):
        lacking = (others for own, others in zip(shares, blanks) if piece[:5] not in own)
        if all(any(_covers(blank, piece) for blank in others) for others in lacking):
            parts = [own.get(piece[:5], empty) for own in shares]
            with suppress(Mismatch):
                is_blank = piece.slot in identities and set(parts) <= {None, empty}
                found.append(piece._replace(share=None if is_blank else reduced(reduction, parts)))
    return tuple(found)
