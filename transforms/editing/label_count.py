"""Finds the count of valid labels that a loss divides by."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from xdsl.ir import Block, SSAValue

from ...analysis.slots import result_slots
from ...analysis.training import LABEL_COUNT, content_inputs
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import (
    AddOp,
    AssignOp,
    CastOp,
    DivideOp,
    EqualOp,
    LessThanOp,
    MaximumOp,
    MeanOp,
    MultiplyOp,
    ReshapeOp,
    ScaleOp,
    SubtractOp,
    SumOp,
    WhereOp,
)
from ...dialects.pir.module import body_ops, is_variable, is_weight, set_body
from .matching import either_way, number_of

_LARGEST_EPSILON = 1e-4
_LINEAR = AddOp | SubtractOp | AssignOp | CastOp | MeanOp | MultiplyOp | ReshapeOp | ScaleOp | SumOp


def _of_feeds_alone(ops: Sequence[Op]) -> set[SSAValue]:
    fed, learnt = set[SSAValue](), set[SSAValue]()
    for op in (op for op in ops if not op.definition.is_plumbing):
        inputs = content_inputs(op)
        if is_weight(op) or not learnt.isdisjoint(inputs):
            learnt.update(result_slots(op))
        elif (op.definition.declares and not is_variable(op)) or not fed.isdisjoint(inputs):
            fed.update(result_slots(op))
    return fed


def _divisions(value: SSAValue, fed: Collection[SSAValue]) -> list[Op]:
    """Of the terms of a loss, in their order."""
    op = producer(value)
    if spec_of(value).size != 1 or value in fed:
        return []
    if isinstance(op, DivideOp):
        return [op] if op.y in fed else _divisions(op.x, fed)
    return [one for term in op.operand_values for one in _divisions(term, fed)] if isinstance(op, _LINEAR) else []


def _is_up_to(value: SSAValue, limit: float) -> bool:
    number = number_of(value)
    return number is not None and 0 <= number <= limit


def unguarded(count: SSAValue) -> SSAValue:
    """Without the floor or the epsilon that keeps it from being 0. An empty micro-batch must have no weight."""
    op = producer(count)
    if isinstance(op, CastOp) and spec_of(op.out).is_float:
        return unguarded(op.x)
    if isinstance(op, AddOp | MaximumOp):
        limit = _LARGEST_EPSILON if isinstance(op, AddOp) else 1
        return next((unguarded(x) for x, floor in either_way(op) if _is_up_to(floor, limit)), count)
    if isinstance(op, WhereOp) and isinstance(test := producer(op.condition), LessThanOp | EqualOp):
        is_floor = test.x is op.y and _is_up_to(test.y, 1) and _is_up_to(op.x, 1)
        return unguarded(op.y) if is_floor else count
    return count


def label_count(ops: Sequence[Op], loss: SSAValue) -> SSAValue | None:
    """That of the loss's first term which has one."""
    return next((unguarded(op.operand_values[1]) for op in _divisions(loss, _of_feeds_alone(ops))), None)


def yield_label_count(block: Block, loss: Op) -> SSAValue | None:
    """A mean over no labels becomes 0, so that it adds nothing."""
    ops = body_ops(block)
    if (count := label_count(ops, loss.operand_values[0])) is None:
        return None
    divisions = list(dict.fromkeys(_divisions(loss.operand_values[0], _of_feeds_alone(ops))))
    for op in divisions:
        divisor = Term(Emitter().like(op), op.operand_values[1])
        op.set_operand(1, divisor.to("bool").choose(divisor, 1).value)
        ops[ops.index(op) : ops.index(op)] = divisor.b.ops
    b = Emitter().like(divisions[0], fwd_recompute_id=None)
    count = Term(b, count).view().to(spec_of(divisions[0].results[0]).dtype).value
    b.raw("pir.shadow_output", [count], [], {"output_name": LABEL_COUNT})
    set_body(block, [*ops[: ops.index(loss)], *b.ops, *ops[ops.index(loss) :]])
    return count
