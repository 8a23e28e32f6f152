"""Lets the proof see through a weight in 8 bits that is kept transposed."""

from __future__ import annotations

from xdsl.ir import Block

from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.operation import producer, spec_of
from ...dialects.pd_op import TransposeOp
from ...dialects.pir import ScaledMatmulOp
from ...dialects.pir.module import body_ops


def without_transposed_weights(block: Block) -> None:
    """With one scale, a product with a transposed matrix is the other product with the matrix itself."""
    for op in body_ops(block):
        if not isinstance(op, ScaledMatmulOp) or op.transpose_x or spec_of(op.y_scale).size != 1:
            continue
        maker = producer(op.y)
        if not isinstance(maker, TransposeOp) or tuple(maker.perm) != (1, 0):
            continue
        if not is_overwritten(maker.x) and not is_overwritten(maker.out):
            op.set_operand(1, maker.x)
            op.set_attr("transpose_y", not op.transpose_y)
