"""Computes a norm once more after attention, so that no loop has to hand its result to another."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...analysis.execution.order import job_of
from ...analysis.training import readers_of
from ...dialects.opdef.buffers import buffer_uses
from ...dialects.opdef.operation import Op
from ...dialects.pd_op import FlashAttnGradOp, LayerNormOp, RmsNormOp
from ...dialects.pir.module import clone_op
from ..editing.editor import redirect


def _stays_as_it_is(op: Op) -> bool:
    writers = (writer for value in (*op.operand_values, *op.results) for writer in buffer_uses(value).writers)
    return all(isinstance(writer, Op) and writer.role == "optimize" for writer in writers)


def with_norms_again(ops: Sequence[Op]) -> list[Op]:
    """`ops` are those of one layer. Backward has recomputed the norm, and needs its operand to the end anyway."""
    position = {op: index for index, op in enumerate(ops)}
    attention = max((position[op] for op in ops if isinstance(op, FlashAttnGradOp)), default=0)
    again: dict[Op, list[Op]] = {}
    for norm in ops[:attention]:
        if not isinstance(norm, LayerNormOp | RmsNormOp) or not _stays_as_it_is(norm):
            continue
        readers = (reader for value in norm.results for reader in readers_of(value))
        late = [op for op in readers if position.get(op, 0) > attention and job_of(op) == job_of(norm)]
        if late and not set(late).isdisjoint(readers_of(norm.results[0])):
            first = min(late, key=position.__getitem__)
            copies: dict[SSAValue, SSAValue] = {}
            again.setdefault(first, []).append(clone_op(norm, copies))
            first.put_before(again[first][-1:])
            for old, new in copies.items():
                redirect(old, new, late.__contains__)
    return [one for op in ops for one in (*again.get(op, ()), op)]
