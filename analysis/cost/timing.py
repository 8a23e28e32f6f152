"""Estimates how long a dense program's step takes. Computing and communicating never overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op
from ...dialects.pir.module import inside, ranks_of
from ..execution.communication import Event, events_of, payload, received_bytes, rings_of
from ..execution.matching import Meetings
from ..execution.order import Execution
from ..execution.rendezvous import Process, run_together
from ..execution.timeline import Span
from .cluster import Cluster


class Timing(NamedTuple):
    spans: list[Span]
    compute: float
    communication: float

    @property
    def end(self) -> float:
        return self.spans[-1].end if self.spans else 0.0


def communication_seconds(op: Op, program: Op, cluster: Cluster) -> float:
    kind, rank, rings = op.definition.communicates or "", ranks_of(program)[0], rings_of(program)
    if op.attr("group") is not None:
        return cluster.seconds(kind, received_bytes(op, rank, rings), op.attr("group"))
    events = events_of(op, rank, rings)
    if kind not in ("send", "recv", "exchange"):
        return cluster.seconds(kind, received_bytes(op, rank, rings), events[0].members)
    directions = ([e for e in events if e.kind == direction] for direction in ("send", "recv"))
    return max(sum(cluster.seconds(kind, e.spec.nbytes, e.members) for e in one_way) for one_way in directions)


def time_step(programs: Sequence[Op], cluster: Cluster) -> list[Timing]:
    """Each class of ranks is played as one, so the cost does not grow with the ranks."""
    meetings = Meetings(programs)

    def stretches(ops: Sequence[Op], program: Op) -> list[tuple[float, float, Event | None, float]]:
        """Seconds of computing and of communicating within the class, each up to a meeting with other classes."""
        found, computing, communicating = [], 0.0, 0.0
        for op in ops:
            if not op.definition.communicates:
                computing += op.definition.flops(call_of(op)) / cluster.flops
                continue
            seconds = communication_seconds(op, program, cluster)
            members = tuple(index for index in meetings.among(op, program) if index >= 0)
            if len(members) < 2:
                communicating += seconds
            else:
                spec: Any = op.attr("src") or payload(op).with_shape(())
                found.append((computing, communicating, Event(op, "all_reduce", members, spec), seconds))
                computing = communicating = 0.0
        return [*found, (computing, communicating, None, 0.0)]

    def play(program: Op) -> Process:
        execution = Execution(inside(program))
        parts = {name: stretches(ops, program) for name, ops in execution.parts.items()}
        clock, spans, totals = 0.0, [], [0.0, 0.0]
        for job in execution.jobs:
            start = None
            for computing, communicating, meeting, seconds in parts[job.name]:
                start = clock if start is None and (computing or communicating) else start
                clock += computing + communicating
                if meeting is not None:
                    met, seconds = yield meeting, (clock, seconds)
                    start, clock = met if start is None else start, met + seconds
                totals = [totals[0] + computing, totals[1] + communicating + seconds]
            spans.append(Span(job, clock if start is None else start, clock))
        return Timing(spans, *totals)

    def meet(_: Event, data: Sequence[tuple[float, float]]) -> list[tuple[float, ...]]:
        return [tuple(map(max, zip(*data)))] * len(data)

    timings = run_together({index: play(program) for index, program in enumerate(programs)}, meet)
    return [timings[index] for index in range(len(programs))]
