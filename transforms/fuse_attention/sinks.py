"""Finds a sink: one more score in the softmax, whose weight is then dropped."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pd_op import ConcatOp, SliceOp, SubtractOp
from ..editing.matching import past_casts, plain_maker, sole_maker


def _before_shift(logits: SSAValue) -> Op | None:
    """Their maker. A softmax stays the same if one number, such as the largest, is subtracted from all."""
    op = sole_maker(past_casts(logits))
    if not isinstance(op, SubtractOp):
        return op
    shape = spec_of(op.x).shape
    if spec_of(op.y).shape == (*shape[:-1], 1):
        return plain_maker(op.x)
    return None


def scores_and_sink(sliced: SliceOp, logits: SSAValue) -> tuple[SSAValue, SSAValue] | None:
    """`sliced` takes a part of the softmax of the logits."""
    joining = _before_shift(logits)
    if not isinstance(joining, ConcatOp):
        return None
    parts = producer(joining.x).operand_values
    shape = spec_of(sliced.out).shape
    if [spec_of(part).shape for part in parts] != [shape, (*shape[:-1], 1)] or any(call_of(sliced).starts):
        return None
    return parts[0], parts[1]
