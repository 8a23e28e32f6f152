"""What ops that only move or scale elements do to a buffer, whether or not the source has them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, cast

from ...core.caching import bounded_cache
from ...core.sizes import ratio
from ...dialects.dist.tiles import Box, Shape
from .components import ONE, ZERO
from .matching import identity_of
from .pieces import FlatPieces, as_tile, moved, of_tile, reduced_pieces
from .relations import Held, HeldTile, Packed, PerRank, SourceTensor, each, ensure, same_for
from .shares import product, scaled


def _with_tile(slot: int, shape: Shape, whole: Shape | None, pieces: FlatPieces, tile: HeldTile) -> FlatPieces:
    return (*(piece for piece in pieces if piece.slot != slot), of_tile(slot, shape, whole, tile))


def _renumbered(slots: tuple[int, ...], pieces: FlatPieces) -> FlatPieces:
    return tuple(piece._replace(slot=slots[piece.slot]) for piece in pieces)


@bounded_cache
def _has_shares(tiles: PerRank) -> bool:
    return any(tile.share for tile in tiles.items)


def packed(held: Held, count: int) -> Packed:
    found = (held.packing() if held.packing and not held.is_empty else None) or Packed((), same_for(count, ()))
    symbols, pieces = list(found.symbols), found.pieces
    for symbol, tiles in () if held.is_empty else held.tiles.items():
        if symbol in symbols and _has_shares(tiles):
            own = each(as_tile, (symbols.index(symbol), frozenset(), held.shape, symbol.shape), pieces)
            symbol = symbol if own is tiles else symbol.twin
        if symbol not in symbols:
            symbols.append(symbol)
        pieces = cast(PerRank, each(_with_tile, (symbols.index(symbol), held.shape, symbol.shape), pieces, tiles))
    return Packed(tuple(symbols), pieces)


def on_common_symbols(parts: Sequence[Packed]) -> tuple[tuple[SourceTensor, ...], list[PerRank]]:
    slots = {symbol: None for part in parts for symbol in part.symbols}
    numbers = {symbol: index for index, symbol in enumerate(slots)}
    orders = (tuple(map(numbers.__getitem__, part.symbols)) for part in parts)
    return tuple(slots), [
        part.pieces if order == tuple(range(len(order))) else cast(PerRank, each(_renumbered, (order,), part.pieces))
        for order, part in zip(orders, parts)
    ]


@bounded_cache
def _slots_in(pieces: PerRank) -> tuple[int, ...]:
    return tuple(sorted({piece.slot for own in set(pieces.items) for piece in own}))


def unpack(held: Held, content: Packed | None) -> None:
    """Gives the buffer a tile of each symbol whose pieces make one."""
    held.packing = lambda: content
    if content is None or held.is_empty:
        return
    zeros = identities_in(content.symbols, "sum", held.dtype)
    for slot in _slots_in(content.pieces):
        symbol = content.symbols[slot]
        tiles = each(as_tile, (slot, zeros, held.shape, symbol.shape), content.pieces)
        symbol = symbol.original or symbol
        if tiles and (symbol not in held.tiles or not _has_shares(tiles)):
            held.tiles[symbol] = tiles
        held.is_packed |= not tiles


class BoxMove(NamedTuple):
    """Where a box of an operand goes in a result. The box and the shift are those of each rank."""

    source: Held
    box: PerRank | None = None
    perm: Shape | None = None
    shift: PerRank | None = None
    # The result's shape before any dimension is dropped. None says that the elements stay in their order.
    to: Shape | None = None


def _moved(
    shape: Shape, perm: Shape | None, to: Shape, pieces: FlatPieces, box: Box | None, shift: Shape | None
) -> FlatPieces:
    return moved(pieces, shape, box, perm, to, shift)


def _joined(*parts: FlatPieces) -> FlatPieces:
    return tuple(itertools.chain(*parts))


def content_after(moves: Sequence[BoxMove], count: int) -> Packed | None:
    symbols, vectors = on_common_symbols([packed(move.source, count) for move in moves])
    absent, parts = same_for(count, None), list[PerRank]()
    for move, pieces in zip(moves, vectors):
        settings = (move.source.shape, move.perm, move.to)
        part = pieces if move.to is None else each(_moved, settings, pieces, move.box or absent, move.shift or absent)
        parts += [part] if part else []
    return Packed(symbols, parts[0] if len(parts) == 1 else cast(PerRank, each(_joined, (), *parts))) if parts else None


def _sliced(box: Box, tile: HeldTile) -> HeldTile:
    return HeldTile(
        tuple(None if start is None else start + low for start, (low, _) in zip(tile.start, box)), tile.share
    )


def _padded(symbol: SourceTensor, shape: Shape, to: Shape, shift: Shape, tile: HeldTile) -> HeldTile:
    """A tile among zeros is a part of a sum over the positions."""
    starts, region = list[int | None](), list[tuple[Fraction, Fraction]]()
    for start, size, total, before, whole in zip(tile.start, shape, to, shift, symbol.shape or ()):
        first = start if size == total else before if start is None else start
        ensure(first is None or 0 <= first - before <= whole - total)
        ensure(start is not None or total in (size, whole))
        starts.append(None if first is None else first - before)
        # Past the edge of the padded tile, the region may as well go on.
        low = ZERO
        if before != 0:
            low = ratio(first or 0, whole)
        high = ONE
        if before + size != total:
            high = ratio((first or 0) + size, whole)
        region.append((low, high))
    return HeldTile(tuple(starts), product("sum", [tile.share], tuple(region), symbol))


def tiles_after(move: BoxMove, shape: Shape) -> dict[SourceTensor, PerRank]:
    """For a slice or a pad with zeros, without going through pieces."""
    found: dict[SourceTensor, PerRank | None] = {}
    for symbol, tiles in move.source.tiles.items() if move.to == shape and move.perm is None else ():
        if move.box:
            found[symbol] = each(_sliced, (), move.box, tiles)
        elif move.shift and symbol.shape is not None and symbol.dtype != "bool":
            found[symbol] = each(_padded, (symbol, move.source.shape, shape), move.shift, tiles)
    return {symbol: tiles for symbol, tiles in found.items() if tiles}


def _scaled_tile(tile: HeldTile, factor: Fraction) -> HeldTile:
    return HeldTile(tile.start, scaled(tile.share, factor))


def _scaled_pieces(pieces: FlatPieces, factor: Fraction) -> FlatPieces:
    return tuple(piece._replace(share=scaled(piece.share, factor)) for piece in pieces)


def scaled_tiles(held: Held, factors: PerRank) -> dict[SourceTensor, PerRank]:
    return {symbol: cast(PerRank, each(_scaled_tile, (), tiles, factors)) for symbol, tiles in held.tiles.items()}


def scaled_content(held: Held, factors: PerRank) -> Packed:
    symbols, pieces = packed(held, len(factors.items))
    return Packed(symbols, cast(PerRank, each(_scaled_pieces, (), pieces, factors)))


def identities_in(symbols: Sequence[SourceTensor], reduction: str, dtype: str) -> frozenset[int]:
    return frozenset(slot for slot, symbol in enumerate(symbols) if symbol.number == identity_of(reduction, dtype))


def _rows_reduced(reduction: str, identities: frozenset[int], shape: Shape, pieces: FlatPieces) -> FlatPieces:
    rest = [(0, size) for size in shape[1:]]
    rows = [moved(pieces, shape, ((row, row + 1), *rest), None, (1, *shape[1:]), None) for row in range(shape[0])]
    return reduced_pieces(reduction, identities, rows)


def rows_reduced(held: Held, reduction: str, count: int) -> Packed | None:
    """After an all-to-all, a reduction over the first dimension does what a reduce-scatter would."""
    symbols, pieces = packed(held, count)
    result = each(_rows_reduced, (reduction, identities_in(symbols, reduction, held.dtype), held.shape), pieces)
    return result and Packed(symbols, result)
