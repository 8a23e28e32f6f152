"""Emits an op again, for other operands and types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from ..dialects.dist.tensors import Kind, Spec
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, is_list, kind_of, replace_uses
from ..dialects.opdef.terms import Term
from ..dialects.pd_op import ExpandOp
from .slots import members_of


def copy_op(b: Emitter, op: Op, slots: Sequence[SSAValue], specs: Sequence[Spec | None]) -> list[SSAValue]:
    """In `slots`, in `specs` and in the results, a list stands as its members."""
    if isinstance(op, ExpandOp) and specs[0] is not None:
        # It has its result's shape as a setting.
        return [Term(b, slots[0]).broadcast(specs[0].shape).value]
    given = iter(slots)
    operands: list[SSAValue] = []
    for operand in op.operand_values:
        members = [next(given) for _ in members_of(operand)]
        if is_list(operand):
            members = [b.combine(members)]
        operands += members
    types = iter(specs)
    kinds: list[Any] = []
    for value in op.results:
        if is_list(value):
            kinds.append(tuple(next(types) for _ in members_of(value)))
        else:
            kinds.append(next(types))
    results: list[SSAValue] = []
    for value, kind in zip(b.raw(op.name, operands, kinds, op.attributes).results, kinds):
        if isinstance(kind, tuple):
            results += b.raw("pir.split", [value], kind).results
        else:
            results.append(value)
    return results


def replace_op(
    op: Op, name: str, operands: Sequence[SSAValue], results: Sequence[SSAValue], more: Sequence[Kind] = ()
) -> Op:
    """Puts another op with the same attributes in its place, which yields these of its results, and then `more`."""
    b = Emitter().like(op)
    new = b.raw(name, operands, [*map(kind_of, results), *more], op.attributes)
    op.put_before(b.ops)
    for old, value in zip(results, new.results):
        replace_uses(old, value)
    op.remove()
    return new
