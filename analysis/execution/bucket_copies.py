"""The ops that only copy tensors out of a gathered bucket, or into one that is to be reduced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...dialects import pd_op, pir
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, producer, spec_of, users_of
from .order import job_of

_COPIES = pd_op.SplitOp | pd_op.ReshapeOp | pd_op.TransposeOp | pd_op.ConcatOp | pir.SplitOp | pir.CombineOp


class BucketCopies(NamedTuple):
    # The split of a bucket that has arrived, or the concat of one that leaves.
    anchor: Op
    # With the anchor, in the program's order.
    ops: list[Op]


def _is_plain_copy(op: Op, anchor: Op) -> bool:
    values = (*op.operand_values, *op.results)
    settings = [producer(value) for value in op.operand_values if value not in _tensors(op)]
    if any(maker.operand_values or maker.definition.declares for maker in settings):
        return False
    return job_of(op) == job_of(anchor) and op.parent is anchor.parent and not any(map(is_overwritten, values))


def _tensors(op: Op) -> Sequence[SSAValue]:
    """Its operands without the settings. A list stays one value."""
    settings = {index for index, _ in op.definition.settings}
    return [value for index, value in enumerate(op.operand_values) if index not in settings]


def _out_of(split: Op) -> set[Op]:
    found = {split}
    pending = [split]
    while pending:
        for user in (user for result in pending.pop().results for user in users_of(result)):
            reads_only_these = all(producer(value) in found for value in _tensors(user))
            if user not in found and isinstance(user, _COPIES) and reads_only_these and _is_plain_copy(user, split):
                found.add(user)
                pending.append(user)
    return found


def _into(concat: Op) -> set[Op]:
    found = {concat}
    pending = [concat]
    while pending:
        for maker in map(producer, _tensors(pending.pop())):
            serves_only_these = all(user in found for result in maker.results for user in users_of(result))
            is_copy = isinstance(maker, _COPIES | pd_op.CastOp) and _is_plain_copy(maker, concat)
            if maker not in found and is_copy and serves_only_these:
                found.add(maker)
                pending.append(maker)
    return found


def _is_along_rows(op: Op, bucket: SSAValue) -> bool:
    """A bucket has a row for each rank, in which the tensors' shards follow each other."""
    spec = spec_of(bucket)
    is_in_a_pass = op.role != "optimize" and _is_plain_copy(op, op)
    return is_in_a_pass and spec.is_static and spec.ndim == 2 and call_of(op).arguments["axis"] == 1


def _copies_of(op: Op) -> set[Op]:
    """There are none for an op that is no anchor."""
    if isinstance(op, pd_op.SplitOp) and _is_along_rows(op, op.x):
        source = producer(op.x)
        if isinstance(source, pir.WaitOp):
            source = producer(source.operand_values[0])
        if source.definition.communicates == "all_gather":
            return _out_of(op)
    if isinstance(op, pd_op.ConcatOp) and _is_along_rows(op, op.out):
        readers = {user.definition.communicates for user in users_of(op.out)}
        if "reduce_scatter" in readers:
            return _into(op)
    return set()


def bucket_copies(ops: Sequence[Op]) -> list[BucketCopies]:
    position = {op: index for index, op in enumerate(ops)}
    found: list[BucketCopies] = []
    for op in ops:
        if copies := _copies_of(op):
            found.append(BucketCopies(op, sorted(copies, key=position.__getitem__)))
    return found


def anchors_of_copies(ops: Sequence[Op]) -> dict[Op, Op]:
    return {op: anchor for anchor, copies in bucket_copies(ops) for op in copies}
