"""Finds, backwards from the outputs, the positions at which each tensor is read.

A position is live if a counted label or an output reads it, or a live query sees it. An op whose sharding rule lets
both the rows and the positions pass treats all positions alike, and so can run on the live ones alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...analysis.sharding.strategies import Slot, space_of, treats_alike
from ...analysis.slots import operand_slots, result_slots
from ...analysis.training import active_values, batch_feeds, content_inputs
from ...core.sizes import divides, is_at_most, sliced_range
from ...dialects import pd_op
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.opdef.rule import WHOLE
from ...dialects.pd_op.attention import has_segments
from ...dialects.pd_op.elementwise import Elementwise
from ...dialects.pir import LinearCrossEntropyOp
from ...dialects.pir.module import has_effect, inputs_of, is_random, is_variable, is_weight, layout_of
from ...dialects.pir.packing import Axes
from .positions import Atom, Every, Picked, Positions, Shifted, Unequal, attended, length_of, union

LOSSES = (LinearCrossEntropyOp, pd_op.CrossEntropyWithSoftmaxOp)


class Need(NamedTuple):
    axes: Axes
    positions: Positions


class PackedOp(NamedTuple):
    """An op that runs on some positions alone, and where its operands and results have theirs, if they have any."""

    positions: Positions
    operands: list[Axes | None]
    results: list[Axes | None]
    # For cross-attention, the positions of its keys and values.
    keys: Positions | None = None


def _factors(slot: Slot, axes: Axes) -> tuple[str, str]:
    dims = slot.dims or WHOLE * (max(axes) + 1)
    return dims[axes.rows], dims[axes.positions]


def _axes_in(slot: Slot, factors: tuple[str, str]) -> Axes | None:
    if slot.dims and all(factor in slot.dims for factor in factors):
        return Axes(*map(slot.dims.index, factors))
    return None


def is_broadcasting(op: Op) -> bool:
    """Whether it can take a tensor with an entry for each token, in place of one for each row or each position."""
    return isinstance(op.definition, Elementwise) or isinstance(op, pd_op.ExpandOp)


def given_and_learnt(ops: Sequence[Op]) -> tuple[set[SSAValue], set[SSAValue]]:
    """The values that follow from the batch alone, and those that depend on a weight or take a gradient."""
    given: set[SSAValue] = set()
    # The gradient of a mask reads what the mask hides.
    learnt = active_values(ops)
    for op in ops:
        if op.definition.is_plumbing:
            continue
        inputs = content_inputs(op)
        if is_weight(op) or not learnt.isdisjoint((*inputs, *result_slots(op))):
            learnt.update(result_slots(op))
        elif given.issuperset(inputs) and op.definition.is_known:
            is_drawn = op.definition.may_be_random and is_random(op)
            if not (is_variable(op) or is_drawn or op.regions or has_effect(op)):
                given.update(value for value in result_slots(op) if not is_overwritten(value))
    return given, learnt


class Liveness:
    def __init__(self, ops: Sequence[Op], packed_attention: str) -> None:
        """The program is fused, and in normal form. `packed_attention` is as the option of `--unpad`."""
        self.rows = layout_of(batch_feeds(ops)[0]).shape[0]
        self.packed_attention = packed_attention
        self.given, self.learnt = given_and_learnt(ops)
        # None stands for all positions. A value that nothing reads has no entry.
        self.needs: dict[SSAValue, Need | None] = {}
        self.packed: dict[Op, PackedOp] = {}
        self.order: dict[Atom, int] = {}
        for op in reversed(ops):
            if not op.definition.is_plumbing:
                self._visit(op)

    def _noted(self, positions: Positions) -> Positions:
        for atom in positions:
            self.order.setdefault(atom, len(self.order))
        return positions

    def _only(self, atom: Atom) -> Positions:
        return self._noted(Positions([atom]))

    def _read(self, value: SSAValue, need: Need | None) -> None:
        if value in self.needs:
            old = self.needs[value]
            if old is None or need is None or old.axes != need.axes:
                need = None
            else:
                need = Need(need.axes, union(old.positions | need.positions))
        self.needs[value] = need

    def _visit(self, op: Op) -> None:
        results = [value for value in result_slots(op) if value in self.needs]
        if not (results or op.definition.publishes or has_effect(op)):
            return
        needs: dict[int, Need] = {}
        is_plain = op.definition.is_known and not (op.regions or has_effect(op) or op.definition.declares)
        if is_plain and results and results[0] in self.learnt:
            needs = self._operands_needs(op, results)
        for index, value in enumerate(operand_slots(op)):
            self._read(value, needs.get(index))
        for value in inputs_of(op)[len(op.operand_values) :]:
            self._read(value, None)

    def _operands_needs(self, op: Op, results: Sequence[SSAValue]) -> dict[int, Need]:
        """By the operands' slots. The others are read whole."""
        need = self.needs[results[0]]
        if isinstance(op, LOSSES):
            if results == [op.loss]:
                self._pack_loss(op)
        elif isinstance(op, pd_op.FlashAttnOp):
            if results == [op.out] and need is not None:
                return self._attention(op, need)
        elif need is not None and op.definition.strides == "regrouped":
            self._pack_reshape(op, need)
        elif need is not None:
            self._pack_by_rule(op, results)
        if op in self.packed:
            positions, operands, *_ = self.packed[op]
            return {index: Need(axes, positions) for index, axes in enumerate(operands) if axes is not None}
        return self._reads_a_part(op, need)

    def _leading(self, value: SSAValue) -> Axes | None:
        """The axes of a tensor of the shape [rows, length, ...], which are the ones that padding usually has."""
        shape = spec_of(value).shape
        if len(shape) < 2 or shape[0] != self.rows or shape[1] in (0, 1):
            return None
        if self.rows == 1:
            return Axes(1, 1)
        return Axes(0, 1)

    def _pack(self, op: Op, factors: tuple[str, str], positions: Positions) -> None:
        space = space_of(op)
        if not all(treats_alike(op, factor) for factor in factors):
            return
        operands = [_axes_in(slot, factors) for slot in space.operands]
        has_one = [
            slot for slot, axes in zip(space.operands, operands) if not axes and set(factors) & set(slot.dims or "")
        ]
        takes_position_ids = isinstance(op, pd_op.FusedRotaryPositionEmbeddingOp) and not op.time_major
        if has_one and not (is_broadcasting(op) or takes_position_ids):
            return
        self.packed[op] = PackedOp(positions, operands, [_axes_in(slot, factors) for slot in space.results])

    def _pack_by_rule(self, op: Op, results: Sequence[SSAValue]) -> None:
        slots = dict(zip(result_slots(op), space_of(op).results))
        ways: set[tuple[tuple[str, str], int]] = set()
        atoms: set[Atom] = set()
        for value in results:
            need = self.needs[value]
            if need is None:
                return
            ways.add((_factors(slots[value], need.axes), length_of(need.positions)))
            atoms |= need.positions
        if len(ways) == 1:
            factors, _ = ways.pop()
            self._pack(op, factors, union(atoms))

    def _pack_loss(self, op: Op) -> None:
        c = call_of(op)
        label = op.operand_values[op.definition.operand_index["label"]]
        sizes = c.label.shape
        if (
            label not in self.given
            or c.label.is_float
            or not divides(self.rows, c.label.size)
            or c.label.size == self.rows
        ):
            return
        length = c.label.size // self.rows
        axes = self._leading(label)
        if sizes[0] == c.label.size:
            axes = Axes(0, 0)
        elif axes is None or sizes[1] != length:
            return
        slot = space_of(op).operands[op.definition.operand_index["label"]]
        self._pack(op, _factors(slot, axes), self._only(Unequal(length, label, c.ignore_index)))

    def _pack_reshape(self, op: Op, need: Need) -> None:
        old = spec_of(op.operand_values[0]).shape
        new = spec_of(op.results[0]).shape
        length = length_of(need.positions)

        def dim_with(size: int, stride: int) -> int | None:
            return next(
                (dim for dim in range(len(old)) if (old[dim], math.prod(old[dim + 1 :])) == (size, stride)), None
            )

        stride = math.prod(new[need.axes.positions + 1 :])
        row_stride = math.prod(new[need.axes.rows + 1 :])
        if need.axes.are_one:
            row_stride = stride * length
        rows = dim_with(self.rows, row_stride)
        positions = dim_with(length, stride)
        if self.rows == 1:
            rows = positions
        if None in (rows, positions) and row_stride == stride * length:
            rows = positions = dim_with(self.rows * length, stride)
        if rows is not None and positions is not None and not op.stops_gradient(0):
            operands = [Axes(rows, positions), *[None] * (len(operand_slots(op)) - 1)]
            self.packed[op] = PackedOp(need.positions, operands, [need.axes])

    def _attention(self, op: pd_op.FlashAttnOp, need: Need) -> dict[int, Need]:
        c = call_of(op)
        if need.axes != self._leading(op.out):
            return {}
        needs = {0: need}
        mask = op.operand("attn_mask")
        is_by_key = mask is None or (
            mask in self.given and not c.attn_mask.is_float and c.attn_mask.shape[1:] == (1, 1, c.k.shape[1])
        )
        # Under a finite `mask_value`, a query that sees no key attends to all.
        if not is_by_key or c.mask_value is not None or c.in_blocks:
            return needs
        is_masked = mask is not None and not op.definition.is_random(c)
        is_packed = self.packed_attention == "all" or (self.packed_attention == "masked" and is_masked)
        results = [need.axes, None, None, None]
        if c.q.shape[1] == c.k.shape[1] and not c.query_offset:
            own = Need(need.axes, self._noted(attended(need.positions, mask, c.causal)))
            if is_packed:
                self.packed[op] = PackedOp(own.positions, [], results)
            return dict.fromkeys(range(3), own)

        keys = Positions([Every(c.k.shape[1])])
        if mask is not None:
            if has_segments(c):
                return needs
            keys = Positions([Unequal(c.k.shape[1], mask, 0)])
            needs[1] = needs[2] = Need(need.axes, self._noted(keys))
        # A band would count from places that the slots do not keep.
        if is_packed and not c.causal and max(c.window_size_left, c.window_size_right) < 0:
            self.packed[op] = PackedOp(need.positions, [], results, self._noted(keys))
        return needs

    def _reads_a_part(self, op: Op, need: Need | None) -> dict[int, Need]:
        """For an op that keeps its padded tensors."""
        slots = operand_slots(op)
        if not slots:
            return {}
        axes = self._leading(slots[0])
        if isinstance(op, pd_op.MultiplyOp | pd_op.WhereOp):
            return self._under_a_mask(op)
        if not axes or (spec_of(slots[0]).ndim < 3 and need is None):
            return {}
        c = call_of(op)
        length = spec_of(slots[0]).shape[1]
        if isinstance(op, pd_op.SliceOp) and op.axes == (1,) and not op.decrease_axis:
            start = sliced_range(length, slice(c.starts[0], None))[0]
            if need is None or need.axes != axes:
                need = Need(axes, self._only(Every(c.out.shape[1])))
            return {0: Need(axes, self._only(Shifted(length, need.positions, start)))}
        is_by_position = isinstance(op, pd_op.TakeAlongAxisOp) and op.axis == 1 and op.indices in self.given
        if is_by_position and is_at_most(c.indices.size, self.rows * length) and c.indices.shape[0] == self.rows:
            return {0: Need(axes, self._only(Picked(length, slots[1])))}
        return {}

    def _under_a_mask(self, op: Op) -> dict[int, Need]:
        shape = spec_of(op.results[0]).shape
        axes = self._leading(op.results[0])
        # The mask, the operand that it hides, and the number at which it does so.
        ways = [(0, 1, 0), (1, 0, 0)]
        if isinstance(op, pd_op.WhereOp):
            ways = [(0, 1, 0), (0, 2, 1)]
        for masking, masked, hiding in ways:
            if op.operand_values[masked] not in self.learnt:
                continue
            mask = op.operand_values[masking]
            if axes is None or mask not in self.given or spec_of(op.operand_values[masked]).shape != shape:
                continue
            while isinstance(maker := mask.owner, pd_op.ExpandOp):
                mask = maker.x
            if spec_of(mask).shape == (*shape[:2], *[1] * (len(shape) - 2)):
                return {masked: Need(axes, self._only(Unequal(shape[1], mask, hiding)))}
        return {}
