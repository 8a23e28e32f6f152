"""Shows that all micro-batches do what the last one does, so that the proof need follow only that."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...analysis.execution.communication import Event
from ...analysis.execution.order import Execution
from ...analysis.execution.rendezvous import Process, run_together
from ...analysis.execution.storage import Buffer
from ...analysis.execution.timeline import UPDATE_JOBS, Job
from ...core.diagnostics import PirError
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import Op
from ...dialects.pir.module import inputs_of


def verify_schedule(execution: Execution, program: Op, accumulators: Collection[Buffer]) -> None:
    jobs, last = execution.jobs_for(), execution.micro_batches - 1
    repeated = [job for job in jobs if job.name not in UPDATE_JOBS]
    updates = jobs[len(repeated) :]
    wanted = {Job(name, index) for name in execution.parts if name not in UPDATE_JOBS for index in range(last + 1)}
    if (
        sorted(repeated) != sorted(wanted)
        or any(job.name not in UPDATE_JOBS for job in updates)
        or len(set(updates)) < len(updates)
    ):
        raise PirError("the schedule does not run each job once for each micro-batch, and then the update", program)
    storage, users = execution.storage, dict[Buffer, set[str]]()
    parts = {name: ops for name, ops in execution.parts.items() if name not in UPDATE_JOBS}
    written = {buffer for ops in parts.values() for op in ops for buffer in storage.written_by(op)} - set(accumulators)
    for name, ops in parts.items() if written and last else ():
        for buffer in written.intersection(b for op in ops for b in storage.flat([*inputs_of(op), *op.results])):
            users.setdefault(buffer, set()).add(name)
    for names, is_shared in {(frozenset(names), buffer in execution.variables) for buffer, names in users.items()}:
        runs = [job for job in repeated if job.name in names]
        orders = {tuple(job.name for job in runs if job.micro_batch == index) for index in range(last + 1)}
        if len(orders) > 1 or (is_shared and runs != sorted(runs, key=lambda job: job.micro_batch)):
            raise PirError(
                f"the jobs {', '.join(sorted(names))} write to one tensor, in an order that changes", program
            )


def verify_pairing(executions: Sequence[Execution], met: Mapping[Op, tuple[tuple[int, ...], int]]) -> None:
    """`met` has, for each op at which programs met in the last micro-batch, who they were and a number for that."""

    def play(execution: Execution) -> Process:
        calls = {name: [op for op in ops if op in met] for name, ops in execution.parts.items()}
        for job in execution.jobs_for():
            for op in calls[job.name]:
                yield Event(op, "all_reduce", met[op][0], Spec((), "bool")), (met[op][1], job.micro_batch)

    def meet(event: Event, data: Sequence[Any]) -> list[None]:
        if len(set(data)) > 1:
            raise PirError("ranks meet here at different ops, or for different micro-batches", event.op)
        return [None] * len(data)

    run_together(dict(enumerate(map(play, executions))), meet)
