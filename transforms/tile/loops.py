"""Moves the ops of a region into a `pir.tiled`."""

from __future__ import annotations

from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir import Region as IrRegion

from ...analysis.sharding.strategies import space_of
from ...analysis.slots import operand_places, operand_slots, result_slots
from ...analysis.training import maker_of, readers_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, set_ops, spec_of, users_of
from ..editing.normal_form import with_lists
from .regions import Region


def _blank_like(b: Emitter, value: SSAValue) -> SSAValue:
    spec = spec_of(value)
    return b.constant(0, spec.dtype, spec.shape)


def _free_the_shapes(region: Region) -> None:
    """An op outside that needs only the shape of a member's result gets a constant instead, which takes no memory."""
    for value in (value for op in region.members for value in result_slots(op) if spec_of(value)):
        for reader in dict.fromkeys(readers_of(value)):
            if reader in region.members or reader.regions:
                continue
            for own, slot, (user, index) in zip(
                operand_slots(reader), space_of(reader).operands, operand_places(reader)
            ):
                if own is value and slot.port.shape_only:
                    user.set_operand(index, _blank_like(Emitter().like(reader), value))


def as_loop(region: Region) -> Op:
    """The constants for operands that give only a shape are in no block yet."""
    _free_the_shapes(region)
    made = [value for op in region.members for value in result_slots(op) if spec_of(value)]
    leaving = {value: [use for use in value.uses if _owner(use.operation) not in region.members] for value in made}
    yielded = [value for value in made if leaving[value]]

    body = Block()
    operands: dict[SSAValue, int] = {}
    b = Emitter()
    for op, cut in region.members.items():
        b.like(op)
        slots = zip(operand_slots(op), space_of(op).operands, operand_places(op), cut.operands)
        for value, slot, (user, index), dim in list(slots):
            if slot.spec and slot.port.shape_only:
                user.set_operand(index, _blank_like(b, value))
            elif dim is not None and maker_of(value) not in region.members:
                operands[value] = dim
        b.ops += with_lists(op)
    b.raw("pir.yield", yielded, [])

    attrs = {"count": region.count, "dims": list(operands.values())}
    outer = Emitter().like(region.seed, fwd_recompute_id=None, bwd_recompute_id=None)
    loop = outer.raw("pir.tiled", list(operands), map(spec_of, yielded), attrs)
    region.seed.put_before([loop])
    for op in b.ops:
        if op.parent is not None:
            op.detach()
    set_ops(body, b.ops)
    loop.add_region(IrRegion(body))
    for value, result in zip(yielded, loop.results):
        for use in leaving[value]:
            use.operation.set_operand(use.index, result)  # pyright: ignore[reportAttributeAccessIssue]
    return loop


def _owner(op: Operation) -> Operation:
    """A list goes with the op that it is made for."""
    if isinstance(op, Op) and op.definition.packs:
        return users_of(op.results[0])[0]
    return op
