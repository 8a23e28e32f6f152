"""Leaves one pass over each weight's memory in the update, beside the read for the gradient's norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...analysis.execution.matching import Meetings
from ...analysis.execution.order import job_of, read_values
from ...dialects import pd_op, pir
from ...dialects.dist.placement import REDUCE_TYPES
from ...dialects.opdef.buffers import buffer_uses, is_overwritten
from ...dialects.opdef.calls import call_of, constant_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of, users_of
from ...dialects.pd_op import (
    ConcatOp,
    FillInplaceOp,
    MultiplyOp,
    PadOp,
    ReshapeOp,
    ScaleInplaceOp,
    SquaredL2NormOp,
    TransposeOp,
)
from ...dialects.pir import CombineOp, WaitOp
from ...dialects.pir.module import body_ops, inside, is_variable, set_body, without_dead_ops

_MOVES = ReshapeOp | TransposeOp | ConcatOp | pd_op.SliceOp | pd_op.SplitOp | pir.SplitOp | CombineOp | WaitOp


class _Average(NamedTuple):
    """An accumulator that the update scales in place, and later fills."""

    scaling: ScaleInplaceOp
    factor: float
    filling: FillInplaceOp


def _renames(op: Op) -> bool:
    return op.definition.is_plumbing or any(op.results[index].first_use for index in op.definition.aliased_operands)


def _positions(ops: Sequence[Op]) -> dict[Operation, int]:
    return {op: index for index, op in enumerate(ops)}


def _averages(ops: Sequence[Op]) -> dict[SSAValue, _Average]:
    found, position = dict[SSAValue, _Average](), _positions(ops)
    for op in (op for op in ops if isinstance(op, ScaleInplaceOp) and op.role == "optimize" and not op.bias):
        factor, writers = constant_of(op.scale), buffer_uses(op.x).writers
        later = [writer for writer in writers if position.get(writer, len(ops)) > position[op]]
        # Under another name, a reader would not be found.
        earlier = (user for user in users_of(op.x) if position.get(user, -1) <= position[op])
        has_one_name = not any(_renames(user) for user in earlier)
        is_sum = is_variable(producer(op.x)) and spec_of(op.x).dtype == "float32" and has_one_name
        fill = later[0] if len(later) == 1 and later[0] in position else None
        if (
            factor
            and is_sum
            and isinstance(fill, FillInplaceOp)
            and job_of(fill) == job_of(op)
            and not fill.out.first_use
        ):
            found[op.x] = _Average(op, factor[0], fill)
    return found


class _Flow:
    """Follows the sums through the ops that commute with a factor, up to the readers that can take one."""

    def __init__(self, program: Op, meetings: Meetings, averages: dict[SSAValue, _Average]) -> None:
        self.program, self.meetings, self.averages = program, meetings, averages
        # For each value that lacks its factor, the accumulators that it holds.
        self.sources: dict[SSAValue, list[SSAValue]] = {}
        self.readers: list[tuple[Op, SSAValue, float]] = []
        self.last_readers: dict[SSAValue, Op] = {}
        self.stuck: set[SSAValue] = set()
        for op in body_ops(inside(program)):
            average = averages.get(op.operand_values[0]) if op.operand_values else None
            if average and op is average.scaling:
                self.sources[average.scaling.x] = [average.scaling.x]
                self.last_readers[average.scaling.x] = op
            elif average and op is average.filling:
                del self.sources[average.filling.x]
            elif read := [value for value in read_values(op) if value in self.sources]:
                self._read(op, read)

    def _commutes(self, op: Op) -> bool:
        """The ranks of another program might not leave their factors for later."""
        if op.definition.communicates in ("all_reduce", "reduce_scatter") and not op.definition.inplace:
            return REDUCE_TYPES[op.attr("reduce_type", 0)] == "sum" and len(self.meetings.among(op, self.program)) == 1
        return isinstance(op, _MOVES) or (isinstance(op, PadOp) and call_of(op).arguments["pad_value"] == 0)

    def _read(self, op: Op, read: list[SSAValue]) -> None:
        sources = list(dict.fromkeys(source for value in read for source in self.sources[value]))
        is_whole = not isinstance(op, CombineOp) or len(read) == len(op.operand_values)
        is_alike = len({self.averages[source].factor for source in sources}) == 1
        is_written = not isinstance(op, CombineOp) and any(map(is_overwritten, op.results))
        if self._commutes(op) and is_whole and is_alike and not is_written:
            each = [[source] for source in sources] if len(op.results) == len(sources) else [sources] * len(op.results)
            self.sources.update(zip(op.results, each))
        elif isinstance(op, SquaredL2NormOp | MultiplyOp) or (
            op.definition.is_optimizer and read == [op.operand("grad")]
        ):
            self.readers += [(op, value, self.averages[self.sources[value][0]].factor) for value in dict.fromkeys(read)]
            # Clipping's product is not held either, so the update itself still reads the accumulator.
            users = users_of(op.results[0]) if isinstance(op, MultiplyOp) else []
            op = users[0] if len(users) == 1 and users[0].definition.is_optimizer else op
        else:
            self.stuck.update(sources)
        self.last_readers.update(dict.fromkeys(sources, op))


def average_at_readers(program: Op, meetings: Meetings) -> None:
    block = inside(program)
    ops = body_ops(block)
    averages = _averages(ops)
    if not averages:
        return
    while (flow := _Flow(program, meetings, averages)).stuck:
        averages = {total: average for total, average in averages.items() if total not in flow.stuck}
    before, after, position = dict[Op, list[Op]](), dict[Op, list[Op]](), _positions(ops)
    for reader, value, factor in flow.readers:
        b = Emitter(before.setdefault(reader, [])).like(reader)
        scaled = b.scale(value, factor)
        reader.operands = [scaled if operand is value else operand for operand in reader.operand_values]
    gone: set[Op] = {average.scaling for average in averages.values()}
    for total, (_, _, filling) in averages.items():
        reads = (op for op in buffer_uses(total).readers if position.get(op, len(ops)) < position[filling])
        last = max([flow.last_readers[total], *reads], key=position.__getitem__)
        number = constant_of(filling.value)
        if number and position[last] < position[filling] and isinstance(last, Op):
            Emitter(after.setdefault(last, [])).like(filling).fill_(total, number[0])
            gone.add(filling)
    for op in gone:
        op.discard()
    ordered = [one for op in ops for one in (*before.get(op, ()), op, *after.get(op, ())) if one not in gone]
    set_body(block, without_dead_ops(ordered, lambda op: not op.operand_values))
