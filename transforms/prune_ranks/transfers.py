"""Places the sends and receives of a pipeline between its jobs.

The schedule is played once with unit costs, which puts all jobs in one order. Each transfer goes where its
receiving job starts, or under --overlap where its sending job ends. Every rank follows that one order, so no
blocking send can deadlock.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...analysis.execution.order import job_of, merged_jobs
from ...analysis.execution.timeline import UPDATE_JOBS, Job, Part, Span, check_coverage, play
from ...analysis.sharding.meshes import stated_mesh, tensor_inputs
from ...analysis.slots import result_slots
from ...core.diagnostics import PirError
from ...dialects.dist.mesh import Mesh
from ...dialects.opdef.operation import Op
from ...dialects.pir.module import is_variable


class Dependencies(NamedTuple):
    parts: dict[Op, Part]
    needs: dict[Part, set[Part]]
    # The ops that bring a value from another stage, with the part that sends it.
    crossings: dict[Op, Part]


class TransferPlace(NamedTuple):
    jobs: dict[Mesh, list[Job]]
    # For each op that crosses between stages, its job on the sending side.
    sending_job: dict[Op, str]


def _covers(outer: Mesh, inner: Mesh) -> bool:
    return outer is inner or all(rank in outer for rank in inner.ranks)


def dependencies(ops: Sequence[Op], stages: Sequence[Mesh], meshes: dict[Op, Mesh] | None = None) -> Dependencies:
    """What each part of a pipeline waits for, within one micro-batch. Ops without a job are given one."""
    index = {mesh: stage for stage, mesh in enumerate(stages)}
    found = Dependencies({}, {}, {})
    makers = {}
    first_jobs = {}
    for op in ops:
        mesh = None if op.definition.is_plumbing else meshes[op] if meshes else stated_mesh(op)
        if mesh is None:
            continue
        makers.update(dict.fromkeys(result_slots(op), (op, mesh)))
        if op.role == "optimize" or is_variable(op):
            continue
        if mesh not in index:
            raise PirError(f"{op.name} runs for each micro-batch on {mesh}, which is not a stage", op)
        stage, inputs = index[mesh], [makers[value] for value in tensor_inputs(op)]
        if "job" not in op.attributes:
            jobs = (found.parts[maker][1] for maker, _ in inputs if maker in found.parts)
            op.set_attr("job", next(jobs, first_jobs.get(stage, "forward")))
        part = found.parts[op] = stage, job_of(op)
        first_jobs.setdefault(stage, part[1])
        for maker, source in inputs:
            if maker in found.parts or (source in index and source is not mesh):
                sender = found.parts.get(maker) or (index[source], first_jobs.get(index[source], "forward"))
                if sender != part:
                    found.needs.setdefault(part, set()).add(sender)
                if sender[0] != stage:
                    found.crossings[op] = sender
            elif not _covers(source, mesh):
                raise PirError(f"{op.name} reads a variable of {source}, which is not a stage", op)
    return found


def _unique(name: str, taken: set[Part], stage: int) -> str:
    names = (name if count == 1 else f"{name}_{count}" for count in range(1, len(taken) + 2))
    chosen = next(candidate for candidate in names if (stage, candidate) not in taken)
    taken.add((stage, chosen))
    return chosen


def with_transfers(
    spans: Sequence[Sequence[Span]], channels: Mapping[tuple[Part, Part], tuple[str, str]], is_early: bool
) -> list[list[Job]]:
    """Each stage's jobs. For a sending and a receiving part, `channels` names the two jobs of their transfer."""
    events = [[(span.start, 1, 0, span.job) for span in stage] for stage in spans]
    for number, ((sender, receiver), names) in enumerate(channels.items()):
        # At one instant, gradients go first, so that a micro-batch leaves a stage before the next arrives.
        stage, job = sender if is_early else receiver
        for span in (span for span in spans[stage] if span.job.name == job):
            for (side, _), name in zip((sender, receiver), names):
                events[side].append((span.end if is_early else span.start, 0, -number, Job(name, span.job.micro_batch)))
    return [[event[-1] for event in sorted(stage)] for stage in events]


def place_transfers(ops: Sequence[Op], schedule: Op) -> TransferPlace:
    """Gives each crossing op its receiving job. The ops must be partitioned and in normal form."""
    stages, micro_batches = schedule.attr("stages", ()), schedule.attr("micro_batches")
    if not stages:
        return TransferPlace({}, {})
    orders = [[job for job in map(Job.parse, order) if job.name not in UPDATE_JOBS] for order in schedule.attr("order")]
    found = dependencies(ops, stages)
    try:
        check_coverage(orders, set(found.parts.values()), micro_batches)
        spans = play(orders, found.needs, lambda stage, name: 1)
    except PirError as error:
        raise error.located(schedule) from None
    channels: dict[tuple[Part, Part], tuple[str, str]] = {}
    taken: set[Part] = set()
    sending_job: dict[Op, str] = {}
    for op, sender in found.crossings.items():
        receiver = found.parts[op]
        if (sender, receiver) not in channels:
            channels[sender, receiver] = (
                _unique(f"send_{sender[1]}", taken, sender[0]),
                _unique(f"recv_{receiver[1]}", taken, receiver[0]),
            )
        sending_job[op], receiving = channels[sender, receiver]
        op.set_attr("job", receiving)
    update, jobs = merged_jobs(micro_batches)[-1], with_transfers(spans, channels, schedule.flag("sends_early"))
    return TransferPlace({mesh: [*own, update] for mesh, own in zip(stages, jobs)}, sending_job)
