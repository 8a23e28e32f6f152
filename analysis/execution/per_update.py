"""The ops that only the first micro-batch of an update has to run: those with `per_update`, and what leads to them."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...dialects.opdef.buffers import buffer_uses, is_overwritten
from ...dialects.opdef.operation import Op, producer, spec_of, users_of
from ...dialects.pd_op import AllReduceOp, CastOp, ConcatOp, FullIntArrayOp, FullOp
from ...dialects.pir import WaitOp
from ...dialects.pir.module import is_weight


def is_steady_weight(op: Op) -> bool:
    """Whether it declares a weight that only the update writes."""
    if not is_weight(op):
        return False
    return all(isinstance(writer, Op) and writer.role == "optimize" for writer in buffer_uses(op.results[0]).writers)


def _may_lead_there(op: Op) -> bool:
    """Whether it may run once on the way to a marked op, as those do that pack and reduce the weights' scales.

    A gather may not: its result would stay for the whole update, and ZeRO 3 must not keep a whole weight.
    """
    is_small_step = isinstance(op, AllReduceOp | WaitOp | CastOp | ConcatOp | FullOp | FullIntArrayOp)
    return is_small_step or op.definition.is_plumbing or bool(op.definition.strides) or op.flag("per_update")


def per_update_ops(ops: Sequence[Op]) -> set[Op]:
    """The mark alone is not trusted: it counts only where the result is the same in every micro-batch."""
    marked = [op for op in ops if op.flag("per_update")]
    if not marked:
        return set()
    steady: set[Op] = set()
    for op in ops:
        if is_steady_weight(op):
            steady.add(op)
        elif op.role == "forward" and _may_lead_there(op):
            reads_steady = all(producer(value) in steady for value in op.operand_values)
            if reads_steady and not any(map(is_overwritten, op.results)):
                steady.add(op)
    found: set[Op] = set()
    pending = [op for op in marked if op in steady]
    while pending:
        op = pending.pop()
        if op not in found and op.operand_values:
            found.add(op)
            pending += map(producer, op.operand_values)
    return found


def kept_results(ops: Sequence[Op], per_update: set[Op]) -> list[SSAValue]:
    """Those that every micro-batch reads."""
    results = [result for op in ops if op in per_update for result in op.results if spec_of(result)]
    return [result for result in results if not per_update.issuperset(users_of(result))]
