"""Lets the experts' gradient take their first product from the forward op, instead of computing it again."""

from __future__ import annotations

from xdsl.ir import Block, SSAValue

from ...analysis.copying import replace_op
from ...analysis.execution.equal_values import hold_the_same
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, users_of
from ...dialects.pir.experts import kept_type
from ...dialects.pir.module import body_ops
from ...dialects.pir.routed import RoutedGradOp, RoutedOp


def _gradients_of(op: Op, position: dict[Op, int]) -> list[Op]:
    """The later gradient ops that would compute the same first product."""
    later = [user for user in users_of(op.operand_values[0]) if position.get(user, -1) > position[op]]
    gradients = [user for user in later if isinstance(user, RoutedGradOp)]
    return [user for user in gradients if all(map(hold_the_same, op.operand_values[:3], user.operand_values))]


def _take_kept(gradient: Op, kept: SSAValue) -> None:
    *layer, out_grad = gradient.operand_values
    operands = [*layer[:4], out_grad, kept, *layer[4:]]
    # Without a bias, its gradient is null.
    lacking = [None] * (4 - len(gradient.results))
    replace_op(gradient, "pir.expert_ffn_grad_from_kept", operands, gradient.results, lacking)


def keep_first_products(block: Block, across_passes: bool) -> None:
    ops = body_ops(block)
    position = {op: index for index, op in enumerate(ops)}
    for op in ops:
        if not isinstance(op, RoutedOp) or op.down is None:
            continue
        gradients = [gradient for gradient in _gradients_of(op, position) if across_passes or gradient.role == op.role]
        if not gradients:
            continue
        keeping = replace_op(op, "pir.expert_ffn_keeping", op.operand_values, op.results, [kept_type(call_of(op))])
        for gradient in gradients:
            _take_kept(gradient, keeping.results[1])
