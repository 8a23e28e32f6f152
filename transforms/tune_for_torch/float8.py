"""Keeps a weight that is quantized once in the order in which each of its products reads it."""

from __future__ import annotations

from xdsl.ir import Block

from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, spec_of, users_of
from ...dialects.pir import QuantizeOp, ScaledMatmulOp
from ...dialects.pir.module import body_ops, set_body


def transpose_once(block: Block) -> None:
    """The kernel needs the contracted dimension innermost. Otherwise each micro-batch would copy the weight for it."""
    ops: list[Op] = []
    for op in body_ops(block):
        ops.append(op)
        if not isinstance(op, QuantizeOp) or not op.flag("per_update") or spec_of(op.scale).size != 1:
            continue
        products = [user for user in users_of(op.out) if isinstance(user, ScaledMatmulOp) and user.y is op.out]
        products = [product for product in products if not product.transpose_x and not product.transpose_y]
        if not products:
            continue
        b = Emitter(ops).like(op)
        transposed = b.transpose(op.out, perm=[1, 0], per_update=True)
        for product in products:
            product.set_operand(1, transposed)
            product.set_attr("transpose_y", True)
    set_body(block, ops)
