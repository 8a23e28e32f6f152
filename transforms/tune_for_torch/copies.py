"""Brings the copies of a bucket side by side, so that a compiler can launch them as one kernel."""

from __future__ import annotations

from xdsl.ir import Block

from ...analysis.execution.bucket_copies import bucket_copies
from ...dialects.opdef.operation import Op, producer
from ...dialects.pir.module import body_ops, set_body


def gather_copies(block: Block) -> None:
    ops = body_ops(block)
    position = {op: index for index, op in enumerate(ops)}
    due: dict[Op, list[Op]] = {}
    for anchor, copies in bucket_copies(ops):
        makers = dict.fromkeys(producer(value) for op in copies for value in op.operand_values)
        late_settings = [op for op in makers if not op.operand_values and position[op] > position[anchor]]
        due[anchor] = [*late_settings, *copies]
    moved = {op for own in due.values() for op in own}
    ordered: list[Op] = []
    for op in ops:
        if op in due:
            ordered += due[op]
        elif op not in moved:
            ordered.append(op)
    set_body(block, dict.fromkeys(ordered))
