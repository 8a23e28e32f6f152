"""Lets the experts' gradient read the rows that have travelled to them already."""

from __future__ import annotations

from xdsl.ir import Block

from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.operation import Op, replace_uses
from ...dialects.pir import AllToAllVOp
from ...dialects.pir.module import body_ops, set_body


def send_rows_once(block: Block) -> None:
    """What `--recompute` makes again is another value, and so travels again."""
    sent, repeated = dict[object, Op](), set[Op]()
    ops = body_ops(block)
    for op in (op for op in ops if isinstance(op, AllToAllVOp)):
        if not op.flag("async_op") and not any(map(is_overwritten, (op.x, op.ids, op.out))):
            key = op.x, op.ids, op.attr("group"), op.ring_id, op.experts_per_rank, op.returns
            if (first := sent.setdefault(key, op)) is not op:
                replace_uses(op.out, first.results[0])
                op.discard()
                repeated.add(op)
    if repeated:
        set_body(block, [op for op in ops if op not in repeated])
