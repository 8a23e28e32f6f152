"""Brings each sum of gradients next to its last term, so that a compiler adds them in that term's kernel."""

from __future__ import annotations

from xdsl.ir import Block

from ...analysis.execution.order import job_of
from ...analysis.execution.runs import is_models_own
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.operation import Op, producer, sole_user
from ...dialects.pd_op import AddNOp
from ...dialects.pir import CombineOp
from ...dialects.pir.module import body_ops, set_body


def sum_early(block: Block) -> None:
    """The sum for a layer's input counts to the layer before, so a collective would stand between it and its terms."""
    ops = body_ops(block)
    position = {op: index for index, op in enumerate(ops)}
    following: dict[Op, list[Op]] = {}
    for op in ops:
        if not isinstance(op, AddNOp) or op.role != "backward":
            continue
        terms = producer(op.inputs)
        if not isinstance(terms, CombineOp) or not sole_user(op.inputs) or any(map(is_overwritten, terms.operands)):
            continue
        last = max(map(producer, terms.operand_values), key=position.__getitem__)
        is_alike = last.role == "backward" and job_of(last) == job_of(op) and is_models_own(last)
        if is_alike and not isinstance(last, AddNOp):
            following.setdefault(last, []).extend([terms, op])
            for own in terms, op:
                own.set_attr("struct_name", last.attr("struct_name"))
    ordered: list[Op] = []
    for op in ops:
        ordered += [op, *following.get(op, ())]
    # An op that has moved is listed twice, and its first place counts.
    set_body(block, dict.fromkeys(ordered))
