"""Finds the source's ops of which a rank's op computes a part."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

from ...core.caching import bounded_cache
from ...core.sizes import as_integer, is_at_most, symbols_in
from ...dialects.dist.tensors import DTYPES, FLOATS
from ...dialects.dist.tiles import Shape, regrouped_start
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer
from ...dialects.pd_op import FlashAttnGradOp, FlashAttnOp
from ...dialects.pd_op.attention import first_position
from .forms import Form, form_of, is_alike, rounded, stream_of
from .relations import Held, HeldTile, PerRank, SourceTensor, column, each, ensure, same_for
from .rules import Sizes, applied, sizes_of
from .shares import KINDS, nothing, side_by_side
from .source import Source, SourceOp

_NOWHERE = (None, None)
_IDENTITIES = {"sum": 0.0, "prod": 1.0, "max": -math.inf, "min": math.inf}


def identity_of(reduction: str, dtype: str) -> float:
    kind = KINDS.get(reduction, reduction)
    if kind in ("sum", "prod") or dtype in FLOATS:
        return _IDENTITIES[kind]
    if dtype == "bool":
        return float(kind == "min")
    high = (1 << 8 * DTYPES[dtype][2] - dtype.startswith("int")) - 1
    return float(high if kind == "min" else -high - 1 if dtype.startswith("int") else 0)


def _tiles_as(held: Held, symbol: SourceTensor, count: int, kind: str = "sum") -> PerRank | None:
    """An empty tile is one of any tensor, and a reduction's identity is a part of any."""
    if symbol in held.tiles:
        return held.tiles[symbol]
    if held.is_empty or held.is_filled_with(identity_of(kind, held.dtype)):
        return same_for(count, HeldTile((), None if held.is_empty else nothing(kind)))
    return None


def candidates(source: Source, form: Form, inputs: Sequence[Held], stream: Hashable = None) -> list[SourceOp]:
    """The nodes that read the operand with the fewest readers."""
    if not inputs:
        return source.readers.get((form.name, (stream, rounded(tuple(form.settings.values())))), [])
    firm = [held for held in inputs if held.tiles and not held.is_empty and held.numbers is None]
    lists = [[source.readers.get((form.name, symbol), ()) for symbol in held.tiles] for held in firm or inputs]
    chosen = min(lists, key=lambda nodes: sum(map(len, nodes))) if firm else [nodes for own in lists for nodes in own]
    return list({id(node): node for nodes in chosen for node in nodes}.values())


def _or_zero(position: Any) -> Any:
    if position is None:
        return 0
    return position


def _pair(first: Any, second: Any) -> tuple[Any, Any]:
    return first, second


def _less(base: int, number: float) -> int:
    ensure(number % 1 == 0)
    return as_integer(number - base)


class Told(NamedTuple):
    """What an op is told of where its tiles lie, for each rank."""

    counted_from: PerRank | None = None
    # The size of the whole dimension, where the op knows it.
    size: int | None = None
    drawn_from: PerRank | None = None
    stream: Hashable = None


def counts_from(op: Op) -> Any:
    """The position that an op's attributes give to the first row of its table, or to its first query."""
    c, name = call_of(op), op.definition.position
    if isinstance(op, FlashAttnOp | FlashAttnGradOp):
        return first_position(c.query_offset, c.q.shape[1], c.k.shape[1])
    return c.arguments.get(name) if name else None


def _position(node: SourceOp, op: Op, told: Told, count: int) -> PerRank | None:
    if stream_of(node.op) != told.stream:
        return None
    if told.stream is not None:
        first = form_of(op).results[0]
        if op.attr("rng_shape", first.shape) != next(s.shape for s in node.form.results if s.at == first.at):
            return None
    if told.size is not None:
        sides = (side for side in (*node.form.inputs, *node.form.results) if side.port in ("arr", "arr_grad"))
        if next(sides).shape[node.form.settings["axis"]] != told.size:
            return None
    if told.counted_from is None and told.drawn_from is None:
        return same_for(count, _NOWHERE)
    counted_from = told.counted_from and each(_less, (_or_zero(counts_from(node.op)),), told.counted_from)
    if told.counted_from and not counted_from:
        return None
    return each(_pair, (), counted_from or same_for(count, None), told.drawn_from or same_for(count, None))


def matched(
    source: Source, op: Op, form: Form, inputs: Sequence[Held], told: Told, count: int
) -> list[dict[SourceTensor, PerRank]]:
    """For each result of the form, its relations."""
    found: list[dict[SourceTensor, PerRank]] = [{} for _ in form.results]
    kind = next(iter(form.rule.carries), "sum")
    kind = KINDS.get(kind, kind)
    for node in candidates(source, form, inputs, told.stream):
        position = is_alike(node.form, form) and _position(node, op, told, count)
        tiles = [_tiles_as(*pair, count, kind) for pair in zip(inputs, node.inputs)] if position else [None]
        if position and None not in tiles:
            zeros = frozenset(
                index
                for index, symbol in enumerate(node.inputs)
                if symbol.number == 0 and symbol in inputs[index].tiles and inputs[index].is_filled_with(0)
            )
            results = each(applied, (node.form, sizes_of(form), zeros, node.way), position, *tiles)
            for index, side in enumerate(form.results if results else ()):
                found[index].setdefault(node.results[side.at], cast(PerRank, column(results, index)))
    return found


def _addends(kind: str, shape: Shape, whole: Shape, way: object, *tiles: HeldTile) -> HeldTile:
    starts = [{at for tile in tiles for at in tile.start[dim : dim + 1] if at is not None} for dim in range(len(shape))]
    ensure(all(len(own) < 2 for own in starts) and len(shape) == len(whole) and all(map(is_at_most, shape, whole)))
    start = tuple(0 if size == total else min(own, default=None) for own, size, total in zip(starts, shape, whole))
    return HeldTile(start, side_by_side(kind, [tile.share for tile in tiles], way))


def some_addends(source: Source, form: Form, inputs: Sequence[Held], count: int) -> dict[SourceTensor, PerRank]:
    """For an `add_n` that has only some of the source's addends, as a stage has of the overflow flags."""
    kind, found = "max" if inputs[0].dtype == "bool" else "sum", dict[SourceTensor, PerRank]()
    present = [held for held in inputs if not held.is_filled_with(0)]
    for node in candidates(source, form, present) if present else ():
        left, tiles = list(present), list[PerRank]()
        for symbol in node.inputs:
            own = next((held for held in left if symbol in held.tiles), None)
            tiles.append(own.tiles[symbol] if own else same_for(count, HeldTile((), nothing(kind))))
            left = [held for index, held in enumerate(left) if own is None or index != left.index(own)]
        settings = (kind, inputs[0].shape, node.form.results[0].shape, node.way)
        if (
            not left
            and node.form.results[0].dtype == form.results[0].dtype
            and (result := each(_addends, settings, *tiles))
        ):
            found[node.results[0]] = result
    return found


@bounded_cache
def _reshape(before: Shape, after: Shape) -> Form:
    b = Emitter()
    return form_of(producer(b.reshape(b.data(name="x", shape=before), list(after))))


def _same_elements(form: Form, before: Shape, after: Shape, tile: HeldTile) -> HeldTile:
    """For a tile that the reshape's factors do not describe, as when two split dimensions become one."""
    whole_before = form.inputs[0].shape
    whole_after = form.results[0].shape
    start = [0 if size == total else first for size, total, first in zip(before, whole_before, tile.start)]
    ensure(len(start) == len(before) and None not in start)
    ensure(not symbols_in([start, before, after, whole_before, whole_after]))
    box = tuple((first, first + size) for first, size in zip(cast(Shape, start), before))
    ensure(all(first >= 0 and stop <= total for (first, stop), total in zip(box, whole_before)))
    new_start = regrouped_start(whole_before, box, whole_after, after)
    ensure(new_start is not None)
    # A share passes as it does where nothing is split.
    (whole,) = applied(form, sizes_of(form), frozenset(), None, _NOWHERE, HeldTile((), tile.share))
    return HeldTile(cast(Shape, new_start), whole.share)


def regrouped(held: Held, shape: Shape, count: int) -> dict[SourceTensor, PerRank]:
    found: dict[SourceTensor, PerRank] = {}
    for symbol, tiles in held.tiles.items():
        if symbol.shape is None or shape == held.shape:
            found[symbol] = tiles
        for other in (other for size, other in symbol.family.items() if len(size) == len(shape) and other not in found):
            form, sizes = (
                _reshape(cast(Shape, symbol.shape), cast(Shape, other.shape)),
                Sizes((held.shape,), ((0, shape),)),
            )
            if results := each(applied, (form, sizes, frozenset(), None), same_for(count, _NOWHERE), tiles):
                found[other] = cast(PerRank, column(results, 0))
            elif results := each(_same_elements, (form, held.shape, shape), tiles):
                found[other] = results
    return found
