"""Splits each collective of a dense program into a start and a wait, and puts the wait off."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.ir import Block, SSAValue

from ...analysis.execution.order import job_of
from ...analysis.execution.storage import Buffer, Storage
from ...dialects.opdef.calls import flops_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, replace_uses, spec_of, users_of
from ...dialects.pd_op import AssignOutInplaceOp, CastOp, DivideOp, EmbeddingOp, FullOp
from ...dialects.pd_op.reshaping import Movement
from ...dialects.pir.module import body_ops, inputs_of, set_body
from .buckets import accumulates


@dataclass(eq=False)
class _Started:
    """A collective, and the ops that only unpack its result, which are put off with the wait."""

    op: Op
    size: int
    followers: list[Op] = field(default_factory=list)
    read: set[Buffer] = field(default_factory=set)
    written: set[Buffer] = field(default_factory=set)
    is_overlapped: bool = False
    # Whether its bytes count against the limit.
    is_counted: bool = True


def _only_unpacks(op: Op) -> bool:
    definition = op.definition
    is_average = isinstance(op, DivideOp) and isinstance(producer(op.y), FullOp)
    is_copy = isinstance(definition, Movement) or isinstance(op, CastOp | AssignOutInplaceOp) or accumulates(op)
    return bool(definition.is_plumbing or definition.publishes or is_copy or is_average) and not isinstance(
        op, EmbeddingOp
    )


class _Sinker:
    def __init__(self, ops: Sequence[Op], limit: int) -> None:
        self.storage, self.limit, self.b = Storage(ops), limit, Emitter()
        self.started: list[_Started] = []
        # For each value that is not there yet, what it waits for.
        self.pending: dict[SSAValue, _Started] = {}
        for op in ops:
            self.take(op)
        self.finish(list(self.started))

    def take(self, op: Op) -> None:
        inputs, written = inputs_of(op), set(self.storage.written_by(op))
        read = set(self.storage.flat(inputs))
        needed = list(dict.fromkeys(self.pending[value] for value in inputs if value in self.pending))
        clashing = [s for s in self.started if s not in needed and (s.written & read or s.read & written)]
        if len(needed) == 1 and not clashing and _only_unpacks(op) and job_of(op) == job_of(needed[0].op):
            needed[0].followers.append(op)
            needed[0].read |= read
            needed[0].written |= written
            self.pending.update(dict.fromkeys(op.results, needed[0]))
            return
        self.finish([s for s in self.started if s in needed or s in clashing])
        kind = op.definition.communicates
        is_settled = op.definition.inplace or op.flag("async_op") or op.flag("with_matmul")
        if kind not in (None, "send", "recv", "exchange") and not is_settled:
            self.start(op, read)
        elif op.definition.is_known and flops_of(op):
            for started in self.started:
                started.is_overlapped |= job_of(started.op) == job_of(op)
        self.b.ops.append(op)

    def start(self, op: Op, read: set[Buffer]) -> None:
        size = max(spec_of(value).nbytes for value in (op.operand_values[0], op.results[0]))
        own = [started for started in self.started if job_of(started.op) == job_of(op) and started.is_counted]
        while own and sum(started.size for started in own[1:]) + size > self.limit:
            oldest = own.pop(0)
            if oldest.op.definition.communicates == "all_gather":
                # Its result stays anyway, so to wait for it early would free nothing.
                oldest.is_counted = False
            else:
                self.finish([oldest])
        is_overlapped = op.flag("starts_early") or op.flag("starts_with_next")
        self.started.append(_Started(op, size, read=set(read), is_overlapped=is_overlapped))
        self.pending[op.results[0]] = self.started[-1]

    def finish(self, due: Sequence[_Started]) -> None:
        for started in due:
            op, result = started.op, started.op.results[0]
            self.started.remove(started)
            for value in (value for made in (op, *started.followers) for value in made.results):
                del self.pending[value]
            if started.is_overlapped:
                op.set_attr("async_op", True)
                source = [] if op.definition.communicates == "all_reduce" else op.operand_values[:1]
                wait = self.b.like(op).raw("pir.wait", [result, *source], [spec_of(result)])
                replace_uses(result, wait.results[0])
                wait.set_operand(0, result)
            self.b.ops += started.followers


def _with_started_receives(ops: Sequence[Op]) -> list[Op]:
    """A pipeline's receive is a job of its own. It is waited for in the job that needs its tensor."""
    b, started = Emitter(), set[SSAValue]()
    for op in ops:
        for value in (value for value in inputs_of(op) if value in started):
            started.discard(value)
            reader = next(iter(users_of(op.results[0])), op) if op.definition.is_plumbing else op
            wait = b.like(reader).raw("pir.wait", [value], [spec_of(value)])
            replace_uses(value, wait.results[0])
            wait.set_operand(0, value)
            producer(value).set_attr("async_op", True)
        if op.definition.communicates == "recv" and job_of(op).startswith("recv_") and not op.flag("async_op"):
            started.add(op.results[0])
        b.ops.append(op)
    return b.ops


def put_off_waits(block: Block, limit: int) -> None:
    set_body(block, _Sinker(_with_started_receives(body_ops(block)), limit).b.ops)
