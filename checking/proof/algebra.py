"""What follows from an op by itself, whether or not the source has it: slices, scales, zeros and the like."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, partial
from typing import Any, Protocol, cast

from ...core.diagnostics import PirError
from ...core.sizes import Size, as_integer, sliced_range
from ...dialects.dist.tensors import FLOATS
from ...dialects.dist.tiles import Box, Shape
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, producer
from ...dialects.opdef.schema import NotConstant
from ...dialects.pd_op import ArangeOp, FullIntArrayOp
from ...dialects.pd_op.indexing import slices_for
from .forms import form_of
from .matching import identity_of, some_addends
from .packing import BoxMove, content_after, rows_reduced, scaled_content, scaled_tiles, tiles_after, unpack
from .relations import Held, HeldTile, PerRank, each, ensure, same_for
from .rewriting import OVERFLOW_CHECK
from .shares import nothing, reduced
from .source import Source

# Stands for a loss scale that the source lacks. No constant of a program has it as a factor, so it cancels only itself.
LOSS_SCALE = Fraction(2**127 - 1)


_LARGEST_FACTOR = 1 << 40


def _factor(inverts: bool, number: Any) -> Fraction:
    """The simple fraction that a constant stands for. Huge ones are no scales, since they overflow."""
    ensure(not isinstance(number, Size))
    if number is not LOSS_SCALE:
        ensure(number == 0 or 1 / _LARGEST_FACTOR < abs(number) < _LARGEST_FACTOR)
        exact = Fraction(number)
        near = ((exact.limit_denominator(limit), error) for limit, error in ((1 << 10, 1e-7), (1 << 31, 1e-14)))
        number = next((simple for simple, error in near if abs(simple - exact) <= error * abs(exact)), exact)
    ensure(number or not inverts)
    return 1 / number if inverts else number


def _box(shape: Shape, to: Shape, axes: Shape, dropped: Shape, starts: Shape, ends: Shape) -> Box:
    spans = list(map(sliced_range, shape, slices_for(len(shape), axes, starts, ends, dropped=dropped)))
    ensure(tuple(count for _, count in spans) == to)
    return tuple((start, start + count) for start, count in spans)


def _shift(shape: Shape, to: Shape, paddings: Shape) -> Shape:
    ensure(all(count >= 0 for count in paddings) and tuple(map(sum, zip(paddings[::2], shape, paddings[1::2]))) == to)
    return paddings[::2]


def _counted(size: int, whole: int, offset: float) -> HeldTile:
    ensure(offset % 1 == 0 and 0 <= offset <= whole - size)
    return HeldTile((as_integer(offset),))


def _kept_unless(kind: str, is_dropped: float, tile: HeldTile) -> HeldTile:
    return HeldTile(tile.start, nothing(kind)) if is_dropped else tile


class Holders(Protocol):
    source: Source
    count: int

    def by_rank(self, value: Any) -> PerRank: ...

    def fill(self, held: Held, number: float) -> None: ...


OwnRule = Callable[[Holders, Op, Sequence[Held], Sequence[Held]], None]
OWN_RULES: dict[str, OwnRule] = {}


def _rule_for(*names: str) -> Callable[[OwnRule], OwnRule]:
    """The function adds to the relations of the op's results."""

    def register(function: OwnRule) -> OwnRule:
        OWN_RULES.update({f"pd_op.{name}": function for name in names})
        return function

    return register


def note_moves(ranks: Holders, result: Held, moves: Sequence[BoxMove]) -> None:
    if any(move.source.is_packed for move in moves):
        unpack(result, content_after(moves, ranks.count))
    else:
        result.packing = cache(partial(content_after, moves, ranks.count))


def _take(ranks: Holders, result: Held, held: Held) -> None:
    """The result is the operand, broadcast at most if that is a constant."""
    if held.shape == result.shape:
        result.tiles, result.packing, result.is_packed = held.tiles | result.tiles, held.packing, held.is_packed
    result.numbers = held.numbers
    result.tiles |= {symbol: tiles for symbol, tiles in held.tiles.items() if symbol.shape is None}


def _setting(ranks: Holders, op: Op, name: str) -> PerRank | None:
    operand = op.operand(name)
    maker = operand and producer(operand)
    if isinstance(maker, FullIntArrayOp) and not is_overwritten(maker.out):
        return ranks.by_rank(maker.attr("value"))
    known = call_of(op).arguments[name]
    return None if known is NotConstant else same_for(ranks.count, known)


def _take_box(ranks: Holders, result: Held, move: BoxMove) -> None:
    result.tiles, result.numbers = tiles_after(move, result.shape) | result.tiles, move.source.numbers
    note_moves(ranks, result, [move])


def _times(ranks: Holders, result: Held, held: Held, numbers: PerRank | None, inverts: bool = False) -> None:
    factors = numbers and held.shape == result.shape and held.dtype in FLOATS and each(_factor, (inverts,), numbers)
    if factors:
        result.tiles = result.tiles | {s: t for s, t in scaled_tiles(held, factors).items() if s not in result.tiles}
        if held.is_packed:
            unpack(result, scaled_content(held, factors))
        elif held.packing:
            result.packing = cache(partial(scaled_content, held, factors))


@_rule_for("slice")
def _slice(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    c, shape = call_of(op), list(results[0].shape)
    starts, ends = _setting(ranks, op, "starts"), _setting(ranks, op, "ends")
    for axis in sorted(axis % c.input.ndim for axis in c.decrease_axis):
        shape.insert(axis, 1)
    box = starts and ends and each(_box, (inputs[0].shape, tuple(shape), c.axes, c.decrease_axis), starts, ends)
    if not box and ((starts and ends) or not any(symbol.shape for symbol in results[0].tiles)):
        raise PirError("this slice may not have the size of its result on every rank", op)
    if box:
        _take_box(ranks, results[0], BoxMove(inputs[0], box, to=tuple(shape)))


@_rule_for("split", "split_with_num")
def _split(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    axis, start = call_of(op).arguments["axis"], 0
    if not isinstance(axis, int):
        return
    for result in results:
        box = [(0, size) for size in result.shape]
        box[axis], start = (start, start + result.shape[axis]), start + result.shape[axis]
        _take_box(ranks, result, BoxMove(inputs[0], same_for(ranks.count, tuple(box)), to=result.shape))


@_rule_for("concat")
def _concat(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    axis, shift, moves = call_of(op).arguments["axis"], [0] * len(results[0].shape), list[BoxMove]()
    if not isinstance(axis, int):
        return
    for held in inputs:
        moves.append(BoxMove(held, shift=same_for(ranks.count, tuple(shift)), to=results[0].shape))
        shift[axis] += held.shape[axis]
    note_moves(ranks, results[0], moves)
    if not results[0].tiles and len({symbol for held in inputs for symbol in list(held.tiles)[:1]}) == 1:
        unpack(results[0], content_after(moves, ranks.count))


@_rule_for("transpose")
def _transpose(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    perm = tuple(axis % len(inputs[0].shape) for axis in op.attr("perm"))
    note_moves(ranks, results[0], [BoxMove(inputs[0], perm=perm, to=results[0].shape)])


@_rule_for("pad")
def _pad(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    shift = each(_shift, (inputs[0].shape, results[0].shape), ranks.by_rank(op.attr("paddings")))
    if shift:
        move = BoxMove(inputs[0], shift=shift, to=results[0].shape)
        if call_of(op).arguments["pad_value"] == 0 and not inputs[0].is_empty:
            results[0].tiles = tiles_after(move, results[0].shape) | results[0].tiles
        note_moves(ranks, results[0], [move])


@_rule_for("scale")
def _scale(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    c = call_of(op)
    if not c.bias:
        _times(ranks, results[0], inputs[0], inputs[1].numbers if inputs[1:] else same_for(ranks.count, c.scale))


@_rule_for("multiply")
def _multiply(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    _times(ranks, results[0], inputs[0], inputs[1].numbers)


@_rule_for("divide")
def _divide(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    _times(ranks, results[0], inputs[0], inputs[1].numbers, inverts=True)


def _summed(*tiles: HeldTile) -> HeldTile:
    ensure(len({tile.start for tile in tiles}) == 1)
    return HeldTile(tiles[0].start, reduced("sum", [tile.share for tile in tiles]))


def _add_parts(result: Held, inputs: Sequence[Held]) -> None:
    """A rank may complete a sum by itself, as a product in chunks does."""
    if not result.tiles and all(held.shape == result.shape and held.dtype != "bool" for held in inputs):
        for symbol in (one for one in inputs[0].tiles if one.shape and all(one in held.tiles for held in inputs)):
            if tiles := each(_summed, (), *(held.tiles[symbol] for held in inputs)):
                result.tiles[symbol] = tiles


@_rule_for("add")
def _add(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    for held, other in (inputs, inputs[::-1]):
        if other.is_filled_with(0):
            _take(ranks, results[0], held)
    _add_parts(results[0], inputs)
    counting, offsets = producer(op.operand_values[0]), inputs[1].numbers
    if (
        isinstance(counting, ArangeOp)
        and offsets
        and not is_overwritten(counting.out)
        and inputs[0].shape == results[0].shape
    ):
        given = call_of(counting).arguments
        for symbol in ranks.source.counts if (given["start"], given["step"]) == (0, 1) else ():
            tiles = each(_counted, (inputs[0].shape[0], *cast(Shape, symbol.shape)), offsets)
            results[0].tiles |= {symbol: tiles} if tiles and symbol.dtype == results[0].dtype else {}


@_rule_for("add_n")
def _add_n(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    results[0].tiles = some_addends(ranks.source, form_of(op), inputs, ranks.count) | results[0].tiles
    _add_parts(results[0], inputs)
    if all(held.is_filled_with(0) for held in inputs):
        ranks.fill(results[0], 0)


@_rule_for("where")
def _where(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    condition, yes, no = inputs
    flags = {bool(number) for number in condition.numbers.items} if condition.numbers else set()
    if len(flags) == 1:
        _take(ranks, results[0], yes if flags.pop() else no)
    elif condition.numbers and no.shape == results[0].shape:
        for kind in (kind for kind in ("sum", "prod") if yes.is_filled_with(identity_of(kind, yes.dtype))):
            for symbol, tiles in no.tiles.items():
                results[0].tiles.setdefault(
                    symbol, cast(PerRank, each(_kept_unless, (kind,), condition.numbers, tiles))
                )


@_rule_for("max", "min", "prod", "any", "all")
def _reduction(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    c, held = call_of(op), inputs[0]
    if held.is_packed and c.arguments["axis"] == (0,) and op.definition.short_name != "sum":
        unpack(results[0], rows_reduced(held, op.definition.short_name, ranks.count))
    if held.numbers and op.definition.short_name == "any" and held.is_filled_with(0):
        ranks.fill(results[0], 0)


@_rule_for("expand")
def _expand(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    _take(ranks, results[0], inputs[0])


@_rule_for("cast")
def _cast(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    """Booleans may travel as integers."""
    (held,), (result,) = inputs, results
    if "bool" in (held.dtype, result.dtype) and not (held.dtype in FLOATS or result.dtype in FLOATS):
        result.tiles = {symbol: tiles for symbol, tiles in held.tiles.items() if symbol.dtype == "bool"} | result.tiles
    if held.is_filled_with(0):
        ranks.fill(result, 0)


@_rule_for("isfinite")
def _is_finite(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    """Nothing overflows in exact arithmetic. Where the source looks for overflows, the ranks must do so too."""
    if op.flag(OVERFLOW_CHECK) and not ranks.source.scales_loss and not results[0].tiles:
        ranks.fill(results[0], 1)


@_rule_for("logical_not")
def _not(ranks: Holders, op: Op, inputs: Sequence[Held], results: Sequence[Held]) -> None:
    if inputs[0].is_filled_with(1):
        ranks.fill(results[0], 0)
