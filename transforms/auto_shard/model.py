"""What the search needs to know of a program, whatever the mesh."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from xdsl.ir import SSAValue

from ...analysis.sharding.strategies import space_of
from ...analysis.slots import operand_slots, result_slots, written_values
from ...analysis.training import content_inputs, readers_of
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.opdef.schema import DEFINITIONS
from ...dialects.opdef.values import value_key
from ...dialects.pir.module import dist_attr_of


def repeat_classes(signatures: Sequence[Hashable]) -> list[int]:
    """For each position, the first one of which it is a repeat, in the longest periodic stretch."""
    numbers = {signature: index for index, signature in enumerate(signatures)}
    sequence, best = [numbers[signature] for signature in signatures], (0, 0, 0)
    middle = len(sequence) // 3
    periods = {
        j - i
        for i in range(middle, min(middle + 8, len(sequence)))
        for j in itertools.islice((j for j in range(i + 1, len(sequence)) if sequence[j] == sequence[i]), 48)
    }
    for period in sorted(periods):
        start = 0
        for same, run in itertools.groupby(a == b for a, b in zip(sequence, sequence[period:])):
            length = sum(1 for _ in run)
            # A short period is an op that is repeated within a layer, whose uses may well differ.
            if same and length >= period >= 8 and length > best[0]:
                best = length, start, period
            start += length
    length, start, period = best
    return [start + (i - start) % period if start <= i < start + length + period else i for i in range(len(sequence))]


def _signature(op: Op) -> Hashable:
    """By value, since a cache that fills up gives equal ops different calls."""
    arguments = map(value_key, call_of(op).arguments.values())
    return op.name, dist_attr_of(op), *arguments, *map(spec_of, (*operand_slots(op), *result_slots(op)))


class CostModel:
    """`state_copies` is the optimizer's state in float32 tensors for each weight."""

    def __init__(self, ops: Sequence[Op], active: set[SSAValue], state_copies: int) -> None:
        self.active, self.state_copies = active, state_copies
        self.has_backward = any(op.role == "backward" for op in ops)
        # Constants, and what only they lead to, can be had in any layout for next to nothing.
        self.varying: set[SSAValue] = {op.results[0] for op in ops if op.definition.declares}
        self.ops: list[Op] = []
        for op in ops:
            if (
                op.role == "forward"
                and not op.definition.is_plumbing
                and not self.varying.isdisjoint(content_inputs(op))
            ):
                self.ops.append(op)
                self.varying.update(result_slots(op))
        self.junctions = set(filter(self._is_junction, self.ops))
        self.classes = dict(zip(self.ops, repeat_classes(list(map(_signature, self.ops)))))
        self.saved = {op: self._saved_by(op) for op in self.ops}

    @staticmethod
    def _is_junction(op: Op) -> bool:
        definition, annotation = op.definition, dist_attr_of(op)
        is_pinned = (annotation and annotation.is_complete) or any(
            spec_of(r) and spec_of(r).dist for r in result_slots(op)
        )
        return bool(definition.is_product or definition.has_effect or definition.inplace or is_pinned)

    def _saved_by(self, op: Op) -> set[SSAValue]:
        """The op's tensors that its gradient reads."""
        gradient = DEFINITIONS.get(f"{op.name}_grad")
        if gradient is None or self.active.isdisjoint(result_slots(op)):
            return set()
        read = {port.name for port in gradient.operands if not port.shape_only}
        space = space_of(op)
        tensors = zip((*space.operands, *space.results), (*operand_slots(op), *result_slots(op)))
        saved = {value for slot, value in tensors if slot.spec and slot.port.name in read}
        if self.has_backward:
            # Under recompute, backward reads a clone.
            return {value for value in saved if any(user.role == "backward" for user in readers_of(value))}
        return saved

    def state_bytes(self, weight: SSAValue) -> float:
        """For each element, with the weight itself."""
        spec = spec_of(weight)
        updates = [user for user in readers_of(weight) if user.definition.is_optimizer]
        if updates:
            return sum(
                spec_of(v).itemsize for v in written_values(updates[0]) if spec_of(v) and spec_of(v).shape == spec.shape
            )
        if weight not in self.active:
            return spec.itemsize
        master = 4 if spec.itemsize < 4 else 0
        return spec.itemsize + master + max(spec.itemsize, 4) * self.state_copies
