"""Plays a pipeline schedule through time, or finds the cycle that would hang it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ...core.diagnostics import PirError

UPDATE_JOBS = ("optimizer", "optimize")


class Job(NamedTuple):
    """One run of a named part of a stage's program."""

    name: str
    micro_batch: int

    @staticmethod
    def parse(text: str) -> Job:
        name, _, micro_batch = text.partition(":")
        return Job(name, int(micro_batch))

    def __str__(self) -> str:
        return f"{self.name}:{self.micro_batch}"


class Span(NamedTuple):
    job: Job
    start: float
    end: float


# A part of the program: a stage, and a job's name.
Part = tuple[int, str]


def check_coverage(orders: Sequence[Sequence[Job]], parts: Collection[Part], micro_batches: int) -> None:
    """Every part must run once for each micro-batch."""
    for stage, order in enumerate(orders):
        counts = Counter(job for job in order if job.name not in UPDATE_JOBS)
        names = sorted({name for s, name in parts if s == stage and name not in UPDATE_JOBS} | {j.name for j in counts})
        for job in (Job(name, micro_batch) for name in names for micro_batch in range(micro_batches)):
            count = counts.pop(job, 0)
            if count != 1:
                raise PirError(f"the schedule runs {job} {count} times on stage {stage}", hint="list each job once")
        if counts:
            raise PirError(
                f"the schedule runs {min(counts)} on stage {stage}, but there are {micro_batches} micro-batches"
            )


def play(
    orders: Sequence[Sequence[Job]], needs: Mapping[Part, Collection[Part]], duration: Callable[[int, str], float]
) -> list[list[Span]]:
    """Starts each job once its stage is free and the parts that it `needs` have run for its micro-batch."""
    spans: list[list[Span]] = [[] for _ in orders]
    ends: dict[tuple[int, Job], float] = {}
    blocked: dict[int, tuple[int, Job]] = {}
    progress = True
    while progress:
        progress = False
        blocked.clear()
        for stage, (order, done) in enumerate(zip(orders, spans)):
            while len(done) < len(order):
                job = order[len(done)]
                inputs = [(s, Job(name, job.micro_batch)) for s, name in sorted(needs.get((stage, job.name), ()))]
                missing = next((needed for needed in inputs if needed not in ends), None)
                if missing is not None:
                    blocked[stage] = missing
                    break
                start = max([done[-1].end if done else 0, *(ends[needed] for needed in inputs)])
                done.append(Span(job, start, start + duration(stage, job.name)))
                ends[stage, job], progress = done[-1].end, True
    if blocked:
        raise _cycle({stage: orders[stage][len(spans[stage])] for stage in blocked}, blocked)
    return spans


def _cycle(current: Mapping[int, Job], blocked: Mapping[int, tuple[int, Job]]) -> PirError:
    path = [min(blocked)]
    while (following := blocked[path[-1]][0]) not in path and following in blocked:
        path.append(following)
    lines = "".join(
        f"\n  stage {stage} waits at {current[stage]} for {blocked[stage][1]} of stage {blocked[stage][0]}"
        for stage in path[path.index(following) if following in path else 0 :]
    )
    return PirError(
        f"the schedule would deadlock, in this cycle:{lines}", hint="run each job after those that it needs"
    )


def idle_time(spans: Sequence[Sequence[Span]]) -> float:
    """How long the least idle stage waits, between the start and the end of the whole step."""
    end = max(stage[-1].end for stage in spans)
    return end - max(sum(span.end - span.start for span in stage) for stage in spans)
