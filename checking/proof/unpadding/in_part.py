"""Lemmas for the ops that keep their padded shapes, and read only some positions of an operand."""

from __future__ import annotations

from collections.abc import Sequence

from ....core.sizes import sliced_range
from ....dialects import pd_op
from ....dialects.opdef.calls import call_of
from ....dialects.opdef.operation import Op, spec_of
from ....dialects.opdef.schema import Call
from .facts import (
    Attended,
    Every,
    Fact,
    InPart,
    Picked,
    Positions,
    Shifted,
    Unequal,
    Whole,
    atoms_within,
    has_leading_axes,
    includes,
)
from .numbering import NULL, PaddedProgram


def start_along_positions(op: Op) -> int | None:
    """Where the op begins, if it is a slice of the second dimension alone."""
    if not isinstance(op, pd_op.SliceOp) or op.axes != (1,) or op.decrease_axis:
        return None
    c = call_of(op)
    return sliced_range(c.input.shape[1], slice(c.starts[0], None))[0]


def hides_by_key(c: Call) -> bool:
    """Whether an attention's mask has one entry for each key, and what it hides gets no weight at all."""
    if c.mask_value is not None or c.in_blocks:
        return False
    return c.attn_mask is None or (not c.attn_mask.is_float and c.attn_mask.shape[1:] == (1, 1, c.k.shape[1]))


def is_self_attention(c: Call) -> bool:
    return c.q.shape[1] == c.k.shape[1] and not c.query_offset


def _slice(op: Op, x: InPart, start: int, result: int) -> Fact | None:
    shape = spec_of(op.results[0]).shape[:2]
    shifted = [atom for atom in atoms_within(x.positions) if isinstance(atom, Shifted) and atom.start == start]
    positions = Positions(inner for atom in shifted for inner in atom.inner if inner.shape == shape)
    if Every(shape) in positions:
        return Whole(result)
    if positions:
        return InPart(result, x.axes, positions)
    return None


def _is_masked_out(padded: PaddedProgram, op: Op, index: int, x: InPart) -> bool:
    """Whether a multiplication or a `where` takes no notice of that operand where it is not right."""
    shape = spec_of(op.results[0]).shape
    masking = 1 - index
    hiding = 0
    if isinstance(op, pd_op.WhereOp):
        masking = 0
        hiding = index - 1
    if hiding < 0 or spec_of(op.operand_values[index]).shape != shape:
        return False
    if op.operand_values[masking] in padded.taking_gradients:
        # The mask's gradient reads the operand everywhere.
        return False
    mask = padded.inputs[op][masking]
    spec = spec_of(op.operand_values[masking])
    while isinstance(maker := padded.makers.get(mask), pd_op.ExpandOp):
        mask = padded.inputs[maker][0]
        spec = spec_of(maker.x)
    return spec.shape == (*shape[:2], *[1] * (len(shape) - 2)) and x.has(Unequal(shape[:2], mask, hiding))


def _attention(op: pd_op.FlashAttnOp, facts: Sequence[Fact], mask: int, result: int) -> Fact | None:
    c = call_of(op)
    q, *keys_and_values = facts[:3]
    parts = [fact for fact in keys_and_values if isinstance(fact, InPart)]
    if parts and not hides_by_key(c):
        return None
    is_boolean = c.attn_mask is not None and c.attn_mask.dtype == "bool"
    if all(is_boolean and part.has(Unequal(c.k.shape[:2], mask, 0)) for part in parts):
        # Every key that any query sees is right.
        if isinstance(q, InPart):
            return InPart(result, q.axes, q.positions)
        return Whole(result)
    if not is_self_attention(c):
        return None
    if isinstance(q, InPart):
        parts.append(q)
    closed = Positions(
        atom
        for atom in atoms_within(parts[0].positions)
        if isinstance(atom, Attended) and atom.has_all_keys(mask, c.causal) and all(part.has(atom) for part in parts)
    )
    if closed:
        return InPart(result, parts[0].axes, closed)
    return None


def in_part(padded: PaddedProgram, op: Op, facts: Sequence[Fact]) -> Fact | None:
    """What holds of the first result of an op of the padded program, if so much is right of its operands."""
    parts = {index: fact for index, fact in enumerate(facts) if isinstance(fact, InPart)}
    if op.definition.has_lists:
        return None
    for index, part in parts.items():
        if not has_leading_axes(part.axes, spec_of(op.operand_values[index]).shape, part.positions):
            return None
    result = padded.results[op][0]
    if isinstance(op, pd_op.FlashAttnOp) and max(parts) < 3:
        return _attention(op, facts, [*padded.inputs[op], NULL, NULL][4], result)
    if len(parts) > 1:
        return None
    ((index, x),) = parts.items()
    if isinstance(op, pd_op.MultiplyOp | pd_op.WhereOp) and _is_masked_out(padded, op, index, x):
        return Whole(result)
    if index == 0 and (start := start_along_positions(op)) is not None:
        return _slice(op, x, start, result)
    if index == 0 and isinstance(op, pd_op.TakeAlongAxisOp) and op.axis == 1:
        picked = Picked(spec_of(op.arr).shape[:2], facts[1].number)
        if includes(x.positions, Positions([picked])):
            return Whole(result)
    return None
