"""Lets the experts' gradient take their first product from the forward op, instead of computing it again."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, kind_of, replace_uses, users_of
from ...dialects.pir import ExpertFfnGradOp, ExpertFfnKeepingOp, ExpertFfnOp
from ...dialects.pir.module import body_ops


def replace_op(op: Op, name: str, operands: Sequence[SSAValue], results: Sequence[SSAValue]) -> None:
    b = Emitter().like(op)
    b.raw(name, operands, map(kind_of, results), op.attributes)
    op.put_before(b.ops)
    for old, new in zip(op.results, b.ops[0].results):
        replace_uses(old, new)
    op.remove()


def is_the_only_layer(op: Op) -> bool:
    """Whether no other experts take the op's rows and ids, so that a gradient op for those is its own."""
    x, ids = op.operand_values[:2]
    layers = [user for user in users_of(x) if isinstance(user, ExpertFfnOp | ExpertFfnKeepingOp) and user.ids is ids]
    return layers == [op] and not is_overwritten(x) and not is_overwritten(ids)


def keep_first_products(block: Block, across_passes: bool) -> None:
    for op in body_ops(block):
        if not isinstance(op, ExpertFfnOp) or op.down is None or not is_the_only_layer(op):
            continue
        gradients = [user for user in users_of(op.x) if isinstance(user, ExpertFfnGradOp) and user.ids is op.ids]
        is_wanted = across_passes or all(gradient.role == op.role for gradient in gradients)
        if not gradients or not is_wanted or any(gradient.parent is not block for gradient in gradients):
            continue
        b = Emitter().like(op)
        attributes = {name: op.attr(name) for name in op.attributes}
        out, kept = b.emit("pir.expert_ffn_keeping", *op.operand_values, **attributes)
        op.put_before(b.ops)
        replace_uses(op.out, out)
        op.remove()
        for gradient in gradients:
            replace_op(gradient, "pir.expert_ffn_grad_from_kept", [*gradient.operand_values, kept], gradient.results)
