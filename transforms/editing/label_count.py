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
    MeanOp,
    MultiplyOp,
    ReshapeOp,
    ScaleOp,
    SubtractOp,
    SumOp,
)
from ...dialects.pir.module import body_ops, is_variable, is_weight, set_body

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


def yield_label_count(block: Block, loss: Op) -> SSAValue | None:
    """That of the loss's first term which has one. A mean over no labels becomes 0, so that it adds nothing."""
    ops = body_ops(block)
    divisions = list(dict.fromkeys(_divisions(loss.operand_values[0], _of_feeds_alone(ops))))
    if not divisions:
        return None
    count = divisions[0].operand_values[1]
    for op in divisions:
        divisor = Term(Emitter().like(op), op.operand_values[1])
        op.set_operand(1, divisor.to("bool").choose(divisor, 1).value)
        ops[ops.index(op) : ops.index(op)] = divisor.b.ops
    b = Emitter().like(divisions[0], fwd_recompute_id=None)
    count = Term(b, count).view().value
    b.raw("pir.shadow_output", [count], [], {"output_name": LABEL_COUNT})
    set_body(block, [*ops[: ops.index(loss)], *b.ops, *ops[ops.index(loss) :]])
    return count
