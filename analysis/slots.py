"""An op's tensors, one by one: a list stands for its members."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ..dialects import pir
from ..dialects.opdef.operation import Op, is_list, kinds_of, producer, users_of, written_operands
from ..dialects.opdef.schema import OpSchema, Port
from ..dialects.pir import CombineOp

_ANY_PORT = Port("input", False, True, None)


def members_of(value: SSAValue) -> Sequence[SSAValue]:
    """A tensor itself, or a list's members. The program's lists must be in normal form."""
    if not is_list(value):
        return (value,)
    op = producer(value)
    return (
        op.operand_values
        if isinstance(op, CombineOp)
        else next(u for u in users_of(value) if isinstance(u, pir.SplitOp)).results
    )


def operand_slots(op: Op) -> Sequence[SSAValue]:
    operands = op.operand_values
    if tuple in map(type, kinds_of(operands)):
        return [member for operand in operands for member in members_of(operand)]
    return operands


def operand_places(op: Op) -> list[tuple[Op, int]]:
    """For each of `operand_slots`, the op that reads it and the index: `op` itself, or a list's `pir.combine`."""
    places: list[tuple[Op, int]] = []
    for index, value in enumerate(op.operand_values):
        places += [(producer(value), i) for i in range(len(members_of(value)))] if is_list(value) else [(op, index)]
    return places


def result_slots(op: Op) -> Sequence[SSAValue]:
    return [member for result in op.results for member in members_of(result)] if op.definition.has_lists else op.results


def port_at(definition: OpSchema, index: int) -> Port:
    return _ANY_PORT if definition.variadic else definition.operands[index]


def written_values(op: Op) -> list[SSAValue]:
    return [member for index in written_operands(op) for member in members_of(op.operand_values[index])]
