"""Patterns that put an op which `Liveness` has picked between a `pir.pack` and a `pir.unpack`."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ...analysis.copying import copy_op
from ...analysis.sharding.strategies import space_of
from ...analysis.slots import members_of, operand_slots, result_slots
from ...core.sizes import example
from ...dialects import pd_op
from ...dialects.dist.tensors import Spec, wide
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, is_list, producer, spec_of
from ...dialects.pir.packing import Axes
from .liveness import LOSSES, PackedOp, is_broadcasting
from .slots import Packing, Slots


def _pack(b: Emitter, value: SSAValue, axes: Axes, slots: Slots) -> SSAValue:
    return b.emit("pir.pack", value, *slots, axes=axes)


def _packed_types(op: Op, packed: PackedOp, slots: Slots) -> list[Spec | None]:
    specs: list[Spec | None] = []
    for spec, axes in zip(map(spec_of, result_slots(op)), packed.results):
        if spec is not None and axes is not None:
            spec = spec.with_shape(axes.resized(spec.shape, slots.shape))
        specs.append(spec)
    return specs


class PackByRule(RewritePattern):
    """Runs an op whose sharding rule lets the rows and the positions pass on the live positions alone.

    Each subclass is for ops that this would get wrong, and so comes before it.
    """

    def __init__(self, packing: Packing) -> None:
        self.packing = packing

    def matches(self, op: Op) -> bool:
        return True

    def operands(self, b: Emitter, op: Op, packed: PackedOp, slots: Slots) -> list[SSAValue]:
        operands = list(operand_slots(op))
        for index, axes in enumerate(packed.operands):
            if axes is not None:
                operands[index] = _pack(b, operands[index], axes, slots)
        return operands

    def on_slots(self, b: Emitter, op: Op, packed: PackedOp, slots: Slots) -> Sequence[SSAValue]:
        """Emits the op for the packed operands, and returns its results."""
        return copy_op(b, op, self.operands(b, op, packed, slots), _packed_types(op, packed, slots))

    def unpack(self, b: Emitter, value: SSAValue, axes: Axes, slots: Slots) -> SSAValue:
        return b.emit("pir.unpack", value, *slots, axes=axes)

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, Op) or op not in self.packing.liveness.packed or not self.matches(op):
            return
        packed = self.packing.liveness.packed[op]
        b = Emitter().like(op)
        slots = self.packing.slots(b, packed.positions)
        padded: dict[SSAValue, SSAValue] = {}
        for old, new, axes in zip(result_slots(op), self.on_slots(b, op, packed, slots), packed.results):
            if axes is not None and spec_of(old) is not None:
                new = self.unpack(b, new, axes, slots)
            padded[old] = new
        results: list[SSAValue] = []
        for result in op.results:
            if is_list(result):
                results.append(b.combine([padded[member] for member in members_of(result)]))
            else:
                results.append(padded[result])
        rewriter.replace(op, b.ops, results)


class PackBroadcastingOp(PackByRule):
    """Gives an elementwise op an entry for each slot of an operand that has one for each row, or for each position."""

    def matches(self, op: Op) -> bool:
        return is_broadcasting(op)

    def operands(self, b: Emitter, op: Op, packed: PackedOp, slots: Slots) -> list[SSAValue]:
        operands = super().operands(b, op, packed, slots)
        assert packed.results[0] is not None
        axes = packed.results[0].from_the_end(spec_of(op.results[0]).ndim)
        for index, slot in enumerate(space_of(op).operands):
            if slot.dims and slot.spec and packed.operands[index] is None:
                sizes = [slot.spec.shape[axis] for axis in axes if -axis <= slot.spec.ndim]
                if any(size != 1 for size in sizes):
                    operands[index] = _pack(b, operands[index], axes, slots)
        return operands


class PackExpand(PackByRule):
    """Expands to the slots what was expanded to the rows and the positions."""

    def matches(self, op: Op) -> bool:
        return isinstance(op, pd_op.ExpandOp)

    def on_slots(self, b: Emitter, op: Op, packed: PackedOp, slots: Slots) -> Sequence[SSAValue]:
        (spec,) = _packed_types(op, packed, slots)
        (axes,) = packed.results
        assert spec is not None and axes is not None
        own_axes = packed.operands[0] or axes.from_the_end(spec.ndim)
        x = _pack(b, op.operand_values[0], own_axes, slots)
        return [b.expand(x, list(spec.shape), stop_gradient=op.attr("stop_gradient"))]


class PackReshape(PackByRule):
    """Reshapes the slots, if a reshape keeps the rows and the positions apart from the other dimensions."""

    def matches(self, op: Op) -> bool:
        return op.definition.strides == "regrouped"

    def on_slots(self, b: Emitter, op: Op, packed: PackedOp, slots: Slots) -> Sequence[SSAValue]:
        spec = _packed_types(op, packed, slots)[0]
        assert spec is not None
        return [b.reshape(self.operands(b, op, packed, slots)[0], list(spec.shape))]


class PackLoss(PackByRule):
    """Takes a cross-entropy only where a label counts. It is zero at the other positions, which may be read."""

    def matches(self, op: Op) -> bool:
        return isinstance(op, LOSSES)

    def unpack(self, b: Emitter, value: SSAValue, axes: Axes, slots: Slots) -> SSAValue:
        return b.emit("pir.unpack", value, *slots, axes=axes, zeros=True)


class PackRotary(PackByRule):
    """Keeps a table of angles whole that all rows share. Each slot then looks its position up."""

    def matches(self, op: Op) -> bool:
        if not isinstance(op, pd_op.FusedRotaryPositionEmbeddingOp) or op.operand("position_ids") is not None:
            return False
        return self.packing.liveness.packed[op].operands[op.definition.operand_index["sin"]] is None

    def operands(self, b: Emitter, op: Op, packed: PackedOp, slots: Slots) -> list[SSAValue]:
        positions = b.arange(0, spec_of(slots.live).shape[1], 1, dtype="int64")
        up_to_the_tables = super().operands(b, op, packed, slots)[: op.definition.operand_index["position_ids"]]
        return [*up_to_the_tables, _pack(b, positions, Axes(-2, -1), slots)]

    def on_slots(self, b: Emitter, op: Op, packed: PackedOp, slots: Slots) -> Sequence[SSAValue]:
        operands = self.operands(b, op, packed, slots)
        return b.raw(op.name, operands, _packed_types(op, packed, slots), op.attributes).results


class PackAttention(PackByRule):
    """Gives attention the rows as segments of one. Those of cross-attention have slots for their keys too."""

    def matches(self, op: Op) -> bool:
        return isinstance(op, pd_op.FlashAttnOp)

    def on_slots(self, b: Emitter, op: Op, packed: PackedOp, slots: Slots) -> Sequence[SSAValue]:
        assert isinstance(op, pd_op.FlashAttnOp)
        axes = packed.results[0]
        assert axes is not None
        of_keys = slots
        own_keys: Sequence[SSAValue | None] = (None, None)
        if packed.keys is not None:
            of_keys = own_keys = self.packing.slots(b, packed.keys)
        q = _pack(b, op.q, axes, slots)
        k = _pack(b, op.k, axes, of_keys)
        v = _pack(b, op.v, axes, of_keys)
        segments = b.emit("pir.segments", *slots, op.operand("attn_mask"), *own_keys)

        specs = _packed_types(op, packed, slots)
        ranks, count, heads, _ = spec_of(q).shape
        specs[2] = Spec((ranks, heads, count), wide(spec_of(q).dtype))
        seed = op.operand("fixed_seed_offset") or b.raw("pir.null", [], [None]).results[0]
        results = b.raw(op.name, [q, k, v, seed, segments], specs, op.attributes).results
        producer(results[0]).set_attr("sequences", example(self.packing.liveness.rows) // ranks)
        if packed.keys is not None:
            producer(results[0]).set_attr("query_offset", 0)
        return results


def packing_patterns(packing: Packing) -> list[RewritePattern]:
    kinds = (PackAttention, PackRotary, PackLoss, PackReshape, PackExpand, PackBroadcastingOp, PackByRule)
    return [kind(packing) for kind in kinds]
