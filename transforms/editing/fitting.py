"""Takes loops over tiles and transfers out of a dense program again, for the proof and for Paddle."""

from __future__ import annotations

from xdsl.ir import Block, SSAValue

from ...analysis.execution.order import Execution
from ...analysis.execution.residency import check_residency
from ...analysis.execution.tiles import TileLoop
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, ops_of, producer, replace_uses
from ...dialects.pir import TiledOp, WaitOp, WriteBackInplaceOp
from ...dialects.pir.module import body_ops, inside, is_variable, set_body


def _in_one_piece(loop: TileLoop, b: Emitter) -> None:
    *ops, last = ops_of(inside(loop.op))
    for op in ops:
        # They run when the loop does, whatever they say themselves.
        op.set_attr("job", loop.op.attr("job"))
        op.set_attr("op_role", loop.op.role)
    b.ops += ops
    values = list(last.operand_values)
    last.discard()
    for result, value in zip(loop.op.results, values):
        if is_overwritten(result):
            value = b.like(loop.op).assign(value)
        replace_uses(result, value)
    loop.op.operands = []


def _stand_in(transfer: Op, b: Emitter) -> SSAValue:
    source = transfer.operand_values[0]
    is_copy_of_variable = is_variable(producer(source)) and producer(source).flag("on_host")
    if is_copy_of_variable or not (is_overwritten(source) or is_overwritten(transfer.results[0])):
        return source
    return b.like(transfer).assign(source)


def without_loops_and_transfers(block: Block) -> None:
    """It raises an error unless the program then computes the same."""
    ops = body_ops(block)
    if not any(op.definition.moves_to or isinstance(op, TiledOp) or "on_host" in op.attributes for op in ops):
        return
    check_residency(Execution(block))
    waits = {op for op in ops if isinstance(op, WaitOp) and producer(op.x).definition.moves_to}
    b = Emitter()
    for op in ops:
        if isinstance(op, TiledOp):
            _in_one_piece(TileLoop(op), b)
        elif isinstance(op, WriteBackInplaceOp):
            replace_uses(op.variable_out, op.variable)
            op.discard()
        elif op.definition.moves_to:
            replace_uses(op.results[0], _stand_in(op, b))
            op.discard()
        elif op in waits:
            replace_uses(op.results[0], op.operand_values[0])
            op.discard()
        else:
            b.ops.append(op)
    for op in b.ops:
        op.set_attr("on_host", None)
    set_body(block, b.ops)
