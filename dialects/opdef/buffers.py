"""Who else reads or writes a value's buffer, found from the value itself, as a pattern or a trait must."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from .operation import Op, kind_of, written_operands

# A tensor, or with an index one member of a list.
_Name = tuple[SSAValue, int | None]


class BufferUses(NamedTuple):
    readers: list[Operation]
    writers: list[Operation]


def _earlier_name(value: SSAValue, member: int | None) -> _Name | None:
    op = value.owner
    if not isinstance(op, Op) or not isinstance(value, OpResult):
        return None
    definition, operands = op.definition, op.operand_values
    if definition.packs and member is not None:
        return operands[member], None
    if definition.unpacks:
        return operands[0], op.attr("index", value.index)
    index = definition.aliased_operands.get(value.index, len(operands))
    return (operands[index], member) if index < len(operands) and kind_of(operands[index]) else None


def _later_names(op: Op, operand: int, member: int | None) -> list[_Name]:
    definition = op.definition
    if definition.packs:
        return [(op.results[0], operand)]
    if definition.unpacks:
        return [(result, None) for result in op.results if op.attr("index", result.index) == member]
    return [(op.results[result], member) for result, index in definition.aliased_operands.items() if index == operand]


def _first_name(name: _Name) -> _Name:
    while (earlier := _earlier_name(*name)) is not None:
        name = earlier
    return name


def share_buffer(a: SSAValue, b: SSAValue) -> bool:
    return _first_name((a, None)) == _first_name((b, None))


def buffer_uses(value: SSAValue) -> BufferUses:
    """Follows views, in-place results and lists. For a list, it covers all members."""
    kind, found = kind_of(value), BufferUses([], [])
    members = range(len(kind)) if isinstance(kind, tuple) else [None]
    pending = [_first_name((value, member)) for member in members] if kind else []
    while pending:
        name, member = pending.pop()
        for use in name.uses:
            user = use.operation
            found.readers.append(user)
            if isinstance(user, Op):
                if use.index in written_operands(user):
                    found.writers.append(user)
                pending += _later_names(user, use.index, member)
    return found


def is_overwritten(value: SSAValue) -> bool:
    return bool(buffer_uses(value).writers)
