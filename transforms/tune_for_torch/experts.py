"""Lets the experts' gradient take their first product from the forward op, instead of computing it again."""

from __future__ import annotations

from xdsl.ir import Block

from ...analysis.copying import replace_op
from ...analysis.execution.equal_values import hold_the_same
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, replace_uses, users_of
from ...dialects.pir import ExpertFfnGradOp, ExpertFfnOp
from ...dialects.pir.module import body_ops


def _gradients_of(op: ExpertFfnOp, position: dict[Op, int]) -> list[Op]:
    """The later gradient ops that would compute the same first product."""
    later = [user for user in users_of(op.x) if position.get(user, -1) > position[op]]
    return [
        user
        for user in later
        if isinstance(user, ExpertFfnGradOp) and all(map(hold_the_same, op.operand_values[:3], user.operand_values))
    ]


def keep_first_products(block: Block, across_passes: bool) -> None:
    ops = body_ops(block)
    position = {op: index for index, op in enumerate(ops)}
    for op in ops:
        if not isinstance(op, ExpertFfnOp) or op.down is None:
            continue
        gradients = [gradient for gradient in _gradients_of(op, position) if across_passes or gradient.role == op.role]
        if not gradients:
            continue
        b = Emitter().like(op)
        attributes = {name: op.attr(name) for name in op.attributes}
        out, kept = b.emit("pir.expert_ffn_keeping", *op.operand_values, **attributes)
        op.put_before(b.ops)
        replace_uses(op.out, out)
        op.remove()
        for gradient in gradients:
            replace_op(gradient, "pir.expert_ffn_grad_from_kept", [*gradient.operand_values, kept], gradient.results)
