"""The traits of ops. They follow from the definition, and make xDSL's own `cse` and `dce` safe on our programs."""

from __future__ import annotations

from xdsl import traits
from xdsl.ir import Operation
from xdsl.traits import EffectInstance, MemoryEffect, MemoryEffectKind, OpTrait

from ..dist.tensors import specs_of
from .buffers import is_overwritten
from .calls import call_of
from .operation import Op, kind_of
from .schema import OpSchema

_READ, _WRITE = EffectInstance(MemoryEffectKind.READ), EffectInstance(MemoryEffectKind.WRITE)


def _allocations(op: Operation) -> set[EffectInstance]:
    """An op that allocates may go if it is unused, but two of them are never one."""
    return {EffectInstance(MemoryEffectKind.ALLOC, result) for result in op.results}


class WritesInPlace(MemoryEffect):
    """The op overwrites an operand, and later ops see that through the operand's old name."""

    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        return {_READ, _WRITE}


class Communicates(MemoryEffect):
    """Other ranks wait for the op, whether or not this one uses its result."""

    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        return {_READ, _WRITE}


class DrawsRandomNumbers(MemoryEffect):
    """Two such ops differ, even on equal operands."""

    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        return _allocations(op)


class IsProduct(OpTrait):
    """The op contracts its operands, as a matrix product, a convolution and attention do."""


class IsView(OpTrait):
    """Where tensors have strides, the op's results may share an operand's memory."""


class UsesBuffers(MemoryEffect):
    """Qualifies `Pure`: a tensor is a buffer, which another op may overwrite or keep as a variable."""

    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        if isinstance(op, Op) and is_awaited(op):
            return {_READ, _WRITE}
        if is_in_startup(op) or "anchored" in op.attributes or any(map(is_overwritten, op.results)):
            return _allocations(op)
        return {_READ} if any(map(is_overwritten, op.operands)) else set()


def is_in_startup(op: Operation) -> bool:
    holder = op.parent_op()
    return isinstance(holder, Op) and holder.definition.is_isolated and "ranks" not in holder.attributes


def is_awaited(op: Op) -> bool:
    """Whether ranks with another program may wait for the op: it communicates, or will once it is dense."""
    definition, holder = op.definition, op.parent_op()
    if definition.communicates:
        return True
    if not isinstance(holder, Op) or "ranks" not in holder.attributes:
        return False
    is_split = any(spec.dist and spec.dist.is_split for v in op.operand_values for spec in specs_of(kind_of(v)))
    return definition.is_reshard or (is_split and bool(call_of(op).sharding_rule.exchanged))


def traits_of(definition: OpSchema) -> list[OpTrait]:
    table: list[tuple[object, OpTrait]] = [
        (definition.may_write, WritesInPlace()),
        (definition.communicates or definition.moves_data, Communicates()),
        (definition.may_be_random, DrawsRandomNumbers()),
    ]
    found = [trait for applies, trait in table if applies]
    if not found and not definition.has_effect and not definition.declares:
        found = [traits.Pure(), UsesBuffers()]
    table = [
        (definition.is_product, IsProduct()),
        (definition.strides and not definition.inplace, IsView()),
        (definition.has_regions, traits.NoTerminator()),
        (definition.is_isolated, traits.IsolatedFromAbove()),
        (definition.is_terminator, traits.IsTerminator()),
    ]
    return found + [trait for applies, trait in table if applies]
