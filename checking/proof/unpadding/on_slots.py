"""Lemmas for the ops that run on slots. Each finds the op that it stands for in the padded program."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ....analysis.sharding.strategies import Slot, space_of, treats_alike
from ....analysis.slots import operand_slots
from ....dialects import pd_op
from ....dialects.dist.tiles import Shape
from ....dialects.opdef.calls import call_of
from ....dialects.opdef.operation import Op, spec_of
from ....dialects.opdef.rule import WHOLE
from ....dialects.pd_op.elementwise import Elementwise
from ....dialects.pir import LinearCrossEntropyOp
from ....dialects.pir.packing import Axes
from .facts import (
    Attended,
    Every,
    Fact,
    Packed,
    Positions,
    Segmented,
    Unequal,
    Whole,
    has_leading_axes,
    includes,
    shape_of,
)
from .in_part import hides_by_key, is_self_attention
from .numbering import NULL, PaddedProgram, attributes_key, op_key

# For each result, what holds of it, if anything does.
Outcome = Sequence[Fact | None]


def _factors(slot: Slot, axes: Axes) -> tuple[str, str]:
    if slot.dims is None or max(axes) >= len(slot.dims):
        return WHOLE, WHOLE
    return slot.dims[axes.rows], slot.dims[axes.positions]


def _is_full(shape: Shape, axes: Axes, x: Packed) -> bool:
    """Whether a padded tensor has all rows and positions along those axes, and does not broadcast there."""
    return max(axes) < len(shape) and axes.resized(shape, shape_of(x.slots.live)) == shape


def _strides(shape: Shape, axes: Axes, length: int) -> tuple[int, int]:
    """How far apart the elements of neighbouring rows lie, and those of neighbouring positions."""
    stride = math.prod(shape[axes.positions + 1 :])
    if axes.are_one:
        return stride * length, stride
    return math.prod(shape[axes.rows + 1 :]), stride


def _reshaped(padded: PaddedProgram, op: Op, x: Packed) -> Iterator[Outcome]:
    """Both reshapes must leave each element in its row and at its position."""
    before = spec_of(op.operand_values[0]).shape
    after = spec_of(op.results[0]).shape
    rows, length = shape_of(x.slots.live)
    # With a single row, its stride says nothing.
    first = int(rows == 1)
    for original in padded.readers.get(x.number, ()):
        if original.definition.strides != "regrouped" or original.stops_gradient(0) != op.stops_gradient(0):
            continue
        old = spec_of(original.operand_values[0]).shape
        new = spec_of(original.results[0]).shape
        if len(old) != len(before) or len(new) != len(after) or not _is_full(old, x.axes, x):
            continue
        for axes in (Axes(r, p) for r in range(len(new)) for p in range(len(new))):
            if not _is_full(new, axes, x) or axes.resized(new, x.slots.shape) != after:
                continue
            if _strides(old, x.axes, length)[first:] == _strides(new, axes, length)[first:]:
                yield [Packed(padded.results[original][0], axes, x.slots)]


def _expanded(padded: PaddedProgram, op: Op, x: Packed) -> Iterator[Outcome]:
    after = spec_of(op.results[0]).shape
    axes = x.axes.from_the_end(spec_of(op.operand_values[0]).ndim).from_the_start(len(after))
    for original in padded.readers.get(x.number, ()):
        if isinstance(original, pd_op.ExpandOp) and original.stops_gradient(0) == op.stops_gradient(0):
            new = spec_of(original.out).shape
            if _is_full(new, axes, x) and axes.resized(new, x.slots.shape) == after:
                yield [Packed(padded.results[original][0], axes, x.slots)]


def _attention(padded: PaddedProgram, op: Op, facts: Sequence[Fact]) -> Iterator[Outcome]:
    q, k, v, seed, segments = [*facts, None, None][:5]
    if not (isinstance(q, Packed) and isinstance(k, Packed) and isinstance(v, Packed)):
        return
    if not isinstance(seed, Whole) or not isinstance(segments, Segmented):
        return
    if (q.slots, k.slots, v.slots) != (segments.queries, segments.keys, segments.keys):
        return
    inputs = [q.number, k.number, v.number, seed.number, segments.number]
    attributes = attributes_key(op, without=["query_offset"])
    for original in padded.readers.get(q.number, ()):
        if not isinstance(original, pd_op.FlashAttnOp) or [*padded.inputs[original], NULL, NULL][:5] != inputs:
            continue
        c = call_of(original)
        if attributes_key(original, without=["query_offset"]) != attributes or not hides_by_key(c):
            continue
        if not all(has_leading_axes(x.axes, spec.shape, x.slots.live) for x, spec in zip((q, k, v), (c.q, c.k, c.v))):
            continue
        if segments.has_own_keys:
            has_band = c.causal or max(c.window_size_left, c.window_size_right) >= 0
            seen = Every(c.k.shape[:2])
            if c.attn_mask is not None:
                seen = Unequal(c.k.shape[:2], segments.number, 0)
            holds = op.attr("query_offset") == 0 and not has_band and includes(k.slots.live, Positions([seen]))
        else:
            # Such a set has no gap within a row, so the slots keep the distances that a band counts.
            atom, *others = q.slots.live
            is_closed = isinstance(atom, Attended) and atom.has_all_keys(segments.number, c.causal)
            holds = is_closed and not others and is_self_attention(c) and not op.attr("query_offset")
        if holds:
            yield [Packed(padded.results[original][0], q.axes, q.slots)]


def _common_factors(op: Op, original: Op, facts: Sequence[Fact], tables: Sequence[int]) -> tuple[str, str] | None:
    """Those of the original's rule that stand for the rows and the positions, if the operands agree on them."""
    space = space_of(original)
    packed = {index: fact for index, fact in enumerate(facts) if isinstance(fact, Packed)}
    found: set[tuple[str, str]] = set()
    for index, x in packed.items():
        slot = space.operands[index]
        axes = x.axes
        if isinstance(original.definition, Elementwise) and slot.dims is not None:
            # The operand may broadcast, so the result tells.
            slot = space.results[0]
            axes = axes.from_the_end(spec_of(operand_slots(op)[index]).ndim).from_the_start(len(slot.dims or "."))
        elif slot.spec is None or slot.spec.ndim != spec_of(operand_slots(op)[index]).ndim:
            return None
        if slot.spec is None or not _is_full(slot.spec.shape, axes, x):
            return None
        found.add(_factors(slot, axes))
    if len(found) > 1 or len({x.slots for x in packed.values()}) > 1:
        return None
    factors = found.pop()
    for index, slot in enumerate(space.operands):
        if index not in packed and index not in tables and set(factors) & set(slot.dims or ""):
            return None
    if not all(treats_alike(original, factor) for factor in factors):
        return None
    return factors


def _loss(original: Op, facts: Sequence[Fact], loss: Fact | None, number: int) -> Fact | None:
    """A position whose label is ignored has no loss, and so adds nothing to a sum."""
    c = call_of(original)
    label = facts[original.definition.operand_index["label"]]
    if not isinstance(label, Packed) or c.label.is_float or label.axes.rows > label.axes.positions:
        return loss
    shape = shape_of(label.slots.live)
    counted = Unequal(shape, label.number, c.ignore_index)
    if c.label.size != math.prod(shape) or not includes(label.slots.live, Positions([counted])):
        return loss
    if isinstance(loss, Packed):
        return replace(loss, is_zero_elsewhere=True)
    if c.arguments.get("summed") and label.fills_all_slots:
        return Whole(number)
    return None


def _by_rule(padded: PaddedProgram, op: Op, facts: Sequence[Fact], tables: Sequence[int] = ()) -> Iterator[Outcome]:
    """The operands at the indices `tables` stay whole, although they have an entry for each position."""
    original = padded.by_key.get(op_key(op, [fact.number for fact in facts]))
    if original is None or not all(isinstance(fact, Packed | Whole) for fact in facts):
        return
    factors = _common_factors(op, original, facts, tables)
    if factors is None:
        return
    slots = next(fact.slots for fact in facts if isinstance(fact, Packed))
    numbers = padded.results[original]
    outcome: list[Fact | None] = []
    for slot, number in zip(space_of(original).results, numbers):
        if slot.dims and all(factor in slot.dims for factor in factors):
            outcome.append(Packed(number, Axes(*map(slot.dims.index, factors)), slots))
        else:
            outcome.append(None)
    if isinstance(original, LinearCrossEntropyOp | pd_op.CrossEntropyWithSoftmaxOp):
        index = original.results.index(original.loss)
        outcome[index] = _loss(original, facts, outcome[index], numbers[index])
    yield outcome


def _rotary(padded: PaddedProgram, op: Op, facts: Sequence[Fact], counting: dict[int, int]) -> Iterator[Outcome]:
    """To look a table up at each slot's own position is to use it position by position."""
    ports = op.definition.operand_index
    q = facts[0]
    ids = facts[-1]
    if len(facts) < len(ports) or not isinstance(q, Packed) or not isinstance(ids, Packed) or call_of(op).time_major:
        return
    if not all(isinstance(facts[ports[name]], Whole) for name in ("sin", "cos")):
        return
    is_own_position = ids.axes == (0, 1) and counting.get(ids.number) == shape_of(ids.slots.live)[1]
    if is_own_position and ids.slots == q.slots and q.axes.positions == 1 and q.axes.rows <= 1:
        yield from _by_rule(padded, op, facts[:-1], tables=(ports["sin"], ports["cos"]))


def on_slots(padded: PaddedProgram, op: Op, facts: Sequence[Fact], counting: dict[int, int]) -> Iterator[Outcome]:
    """Each way in which the op is one of the padded program. `counting` has the lengths of the vectors 0, 1, 2..."""
    first = facts[0]
    if isinstance(op, pd_op.FlashAttnOp):
        yield from _attention(padded, op, facts)
    elif isinstance(op, pd_op.ReshapeOp) and isinstance(first, Packed):
        yield from _reshaped(padded, op, first)
    elif isinstance(op, pd_op.ExpandOp) and isinstance(first, Packed):
        yield from _expanded(padded, op, first)
    elif any(isinstance(fact, Packed) for fact in facts):
        yield from _by_rule(padded, op, facts)
        if isinstance(op, pd_op.FusedRotaryPositionEmbeddingOp):
            yield from _rotary(padded, op, facts, counting)
