"""Rewrites the ops that `Liveness` has picked, so that each rank's live tokens are one row without padding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from ...analysis.copying import copy_op
from ...analysis.sharding.strategies import space_of
from ...analysis.slots import operand_places, operand_slots, result_slots
from ...core.sizes import sliced_range
from ...dialects import pd_op
from ...dialects.dist.tensors import Spec, wide
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op.attention import has_segments
from ...dialects.pir import LinearCrossEntropyOp
from .liveness import Liveness, PackedOp, is_broadcasting
from .positions import Axes, Masks, Positions, length_of

# A live token's segment is even. These stand for a key that no query sees, and for a query that sees no key.
_HIDDEN = 1
_IDLE = 3


def _taken(table: Term, indices: Term) -> Term:
    """For each rank, the entries of its part of the table."""
    count = indices.shape[1]
    rest = table.shape[2:]
    spread = indices.view(*indices.shape, *[1] * len(rest)).broadcast((*indices.shape, *rest))
    return table.broadcast((indices.shape[0], *table.shape[1:])).take_along_axis(spread, axis=1).view(-1, count, *rest)


def _in_front(x: Term, axes: Axes, rows: int) -> tuple[Term, Callable[[Term], Term]]:
    """The tensor as [rows, positions, ...], and what takes a tensor of that form back."""
    if axes.are_one:
        dim = axes.rows
        opened = x.view(*x.shape[:dim], rows, x.shape[dim] // rows, *x.shape[dim + 1 :])
        y, back = _in_front(opened, Axes(dim, dim + 1), rows)
        return y, lambda z: back(z).view(*x.shape[:dim], math.prod(z.shape[:2]), *x.shape[dim + 1 :])
    order = [*axes, *(dim for dim in range(x.ndim) if dim not in axes)]
    return x.permuted(*order), lambda z: z.permuted(*map(order.index, range(x.ndim)))


class Packer:
    def __init__(self, liveness: Liveness, ranks: int, places_for: Callable[[Term, int], Term]) -> None:
        """`places_for` takes a set's mask and its number. It gives each rank's slots their places among its tokens.

        The live ones come first, in their order. The other slots hold any that are not live.
        """
        self.liveness = liveness
        self.ranks = ranks
        self.rows = liveness.rows
        self.places_for = places_for
        self.b = Emitter()
        self.masks = Masks(self.b, self.rows, liveness.order)
        # For each result of a packed op: the new value, and what it has.
        self.packed: dict[SSAValue, tuple[Term, Axes, Positions]] = {}
        self._made: dict[object, Term] = {}

    def _once(self, key: object, make: Callable[[], Term]) -> Term:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def places(self, positions: Positions) -> Term:
        number = self.liveness.sets.index(positions)
        return self._once(number, lambda: self.places_for(self.masks.of(positions).view(self.ranks, -1), number))

    def by_token(self, x: Term, positions: Positions) -> Term:
        """The live entries of a tensor of the shape [rows, length, ...], or one that broadcasts to it."""
        length = length_of(positions)
        own_rows = self.rows // self.ranks
        rest = x.shape[2:]
        if x.shape[:2] == (self.rows, length):
            return _taken(x.view(self.ranks, own_rows * length, *rest), self.places(positions))
        if x.shape[1] == length:
            return _taken(x, self.position_ids(positions))
        return _taken(x.view(self.ranks, own_rows, *rest), self.row_ids(positions))

    def position_ids(self, positions: Positions) -> Term:
        length = length_of(positions)
        return self._once(
            ("positions", positions),
            lambda: self.by_token(self.masks.counting(length).broadcast((self.rows, length)), positions),
        )

    def row_ids(self, positions: Positions) -> Term:
        def make() -> Term:
            own_rows = self.rows // self.ranks
            numbers = self.masks.counting(own_rows).view(1, own_rows, 1)
            numbers = numbers.broadcast((self.ranks, own_rows, length_of(positions)))
            return self.by_token(numbers.view(self.rows, -1), positions)

        return self._once(("rows", positions), make)

    def slots(self, positions: Positions) -> Term:
        """For each of [rows, length], its slot. One that is not live has that of another."""

        def make() -> Term:
            counts = self.masks.of(positions).view(self.ranks, -1).to("int64").cumsum(1)
            return (counts > 0).choose(counts - 1, 0).view(self.rows, -1)

        return self._once(("slots", positions), make)

    def at(self, value: SSAValue, axes: Axes, positions: Positions) -> Term:
        """The value at those positions."""

        def make() -> Term:
            if value not in self.packed:
                x, back = _in_front(Term(self.b, value), axes, self.rows)
                return back(self.by_token(x, positions))
            packed, _, own = self.packed[value]
            if own == positions:
                return packed
            x, back = _in_front(packed, axes, self.ranks)
            slots = self._once(("within", own, positions), lambda: self.by_token(self.slots(own), positions))
            return back(_taken(x, slots))

        return self._once((value, axes, positions), make)

    def padded(self, value: SSAValue) -> SSAValue:
        """Where it is not live it holds other tokens' values, which nothing reads. A loss is zero there."""
        if value not in self.packed:
            return value

        def make() -> Term:
            packed, axes, positions = self.packed[value]
            x, back = _in_front(packed, axes, self.ranks)
            whole = _taken(x, self.slots(positions).view(self.ranks, -1)).view(self.rows, -1, *x.shape[2:])
            if isinstance(producer(value), LinearCrossEntropyOp | pd_op.CrossEntropyWithSoftmaxOp):
                whole = self.masks.of(positions).view(*whole.shape[:2], *[1] * (whole.ndim - 2)).choose(whole, 0)
            return back(whole).view(*spec_of(value).shape)

        return self._once(value, make).value

    def _type(self, spec: Spec, axes: Axes, positions: Positions) -> Spec:
        shape = list(spec.shape)
        shape[axes.rows] = self.ranks
        shape[axes.positions] = self.places(positions).shape[1]
        if axes.are_one:
            shape[axes.rows] *= self.ranks
        return spec.with_shape(shape)

    def _broadcast_operand(self, value: SSAValue, result: Spec, axes: Axes, positions: Positions) -> SSAValue:
        """It has an entry for each row or for each position, or else stays as it is."""
        spec = spec_of(value)
        shape = (1,) * (result.ndim - spec.ndim) + spec.shape
        if shape[axes.rows] == shape[axes.positions] == 1:
            return self.padded(value)

        def make() -> Term:
            x, back = _in_front(Term(self.b, self.padded(value)).view(*shape), axes, self.rows)
            return back(self.by_token(x, positions))

        return self._once((value, shape, axes, positions), make).value

    def _operands(self, op: Op, packed: PackedOp) -> list[SSAValue]:
        result_axes = packed.results[0]
        operands: list[SSAValue] = []
        for value, axes, slot in zip(operand_slots(op), packed.operands, space_of(op).operands):
            if axes is not None:
                operands.append(self.at(value, axes, packed.positions).value)
            elif result_axes and slot.dims and is_broadcasting(op):
                operands.append(self._broadcast_operand(value, spec_of(op.results[0]), result_axes, packed.positions))
            else:
                operands.append(self.padded(value))
        if isinstance(op, pd_op.FusedRotaryPositionEmbeddingOp) and not op.operand("position_ids"):
            ports = op.definition.operand_index
            # A table that all rows share stays whole, and each token looks its position up.
            if packed.operands[ports["sin"]] is None:
                operands[ports["position_ids"]] = self.position_ids(packed.positions).value
        return operands

    def _segments(self, op: pd_op.FlashAttnOp, positions: Positions) -> Term:
        """A row for the keys, and one for the queries."""
        mask = op.operand("attn_mask")
        is_live = self.by_token(self.masks.of(positions), positions)
        is_seen = is_live
        segments = self.row_ids(positions) * 2
        if mask is not None:
            own = self.by_token(Term(self.b, mask).view(-1, length_of(positions)), positions)
            if has_segments(call_of(op)):
                segments = segments + own.to("int64") * (2 * self.rows)
            else:
                is_seen = is_live.logical_and(own)
        both = [is_seen.choose(segments, _HIDDEN), is_live.choose(segments, _IDLE)]
        return segments.call("stack", both, axis=1).view(self.ranks, 1, 2, -1)

    def _rewrite(self, op: Op, packed: PackedOp) -> Sequence[SSAValue]:
        positions = packed.positions
        specs: list[Spec | None] = list(map(spec_of, result_slots(op)))
        for index, (spec, axes) in enumerate(zip(specs, packed.results)):
            if spec is not None and axes is not None:
                specs[index] = self._type(spec, axes, positions)
        first = specs[0]
        if op.definition.strides == "regrouped" and first and packed.operands[0]:
            return [self.at(op.operand_values[0], packed.operands[0], positions).view(*first.shape).value]
        operands = self._operands(op, packed)
        if isinstance(op, pd_op.FlashAttnOp) and first:
            key = ("segments", op.operand("attn_mask"), positions)
            operands[op.definition.operand_index["attn_mask"]] = self._once(
                key, lambda: self._segments(op, positions)
            ).value
            specs[2] = Spec((first.shape[0], first.shape[2], first.shape[1]), wide(first.dtype))
        return copy_op(self.b, op, operands, specs)

    def _cut_from_packed(self, op: Op) -> bool:
        """A slice along the positions of a packed tensor only moves the live ones."""
        need = self.liveness.needs.get(op.results[0])
        if not isinstance(op, pd_op.SliceOp) or op.input not in self.packed or need is None:
            return False
        packed, axes, own = self.packed[op.input]
        if op.axes != (1,) or need.axes != axes or need.positions not in self.liveness.sets:
            return False
        start = sliced_range(length_of(own), slice(call_of(op).starts[0], None))[0]
        slots = self.by_token(self.slots(own).part(1, start, length_of(need.positions)), need.positions)
        x, back = _in_front(packed, axes, self.ranks)
        self.packed[op.out] = (back(_taken(x, slots)), axes, need.positions)
        return True

    def run(self, ops: Sequence[Op]) -> list[Op]:
        """Returns the new ops among the old, of which many are then unused. What the batch decides comes first."""
        for op in ops:
            self.b.like(op)
            if packed := self.liveness.packed.get(op):
                for old, new, axes in zip(result_slots(op), self._rewrite(op, packed), packed.results):
                    if axes is not None and spec_of(old) is not None:
                        self.packed[old] = (Term(self.b, new), axes, packed.positions)
                    else:
                        old.replace_all_uses_with(new)
            elif not op.definition.is_plumbing and not (op.results and self._cut_from_packed(op)):
                start = len(self.b.ops)
                for value, (reader, index) in zip(operand_slots(op), operand_places(op)):
                    if value in self.packed:
                        reader.set_operand(index, self.padded(value))
                self._before_its_lists(op, start)
            self.b.ops.append(op)
        return self.b.ops

    def _before_its_lists(self, op: Op, start: int) -> None:
        """The ops that pack an op's lists stand just before it, and now read what has been emitted since."""
        if start == len(self.b.ops):
            return
        for value in op.operand_values:
            if producer(value).definition.packs:
                self.b.ops.remove(producer(value))
                self.b.ops.append(producer(value))
