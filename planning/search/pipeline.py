"""Estimates a pipeline of any depth from what each distinct layer, the embedding and the head cost."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.timing import Action, TimedTrace, play_traces
from ...analysis.execution.timeline import Job, Part, play
from ...core.caching import without_collection
from ...transforms.layout.keys import ParallelLayout
from ...transforms.prune_ranks.transfers import with_transfers
from .estimate import HOST_BOUND_SHARE, Estimate

# For each pair of jobs between which a tensor travels, the names of the jobs that send and receive it.
_Channels = dict[tuple[Part, Part], tuple[str, str]]


class JobCost(NamedTuple):
    """What some layers cost one rank."""

    # The seconds of one micro-batch's three jobs.
    forward: float = 0.0
    backward: float = 0.0
    backward_w: float = 0.0
    # The seconds of the update, before and after the stages share the gradients' norm.
    reducing: float = 0.0
    updating: float = 0.0
    # The part of `reducing` that starts in the last backward pass, and what is left of it when that pass ends.
    early: float = 0.0
    late: float = 0.0
    # The seconds for which a micro-batch waits for collectives, and for which the device waits for the host.
    exposed: float = 0.0
    starved: float = 0.0
    # The FLOPs of one micro-batch, on all ranks of the stage.
    flops: float = 0.0
    # The bytes of the variables.
    state: float = 0.0
    # The bytes that are held more after forward, after backward, after backward_w, and once the gradients are reduced.
    kept: float = 0.0
    gained: float = 0.0
    released: float = 0.0
    reduced: float = 0.0
    # The most that each phase holds above what it starts with. For the update, that is above `reduced`.
    forward_peak: float = 0.0
    backward_peak: float = 0.0
    update_peak: float = 0.0
    # The pinned bytes that last through a step, and those of one micro-batch.
    on_host: float = 0.0
    offloaded: float = 0.0
    # The parts of `exposed` and of `reducing` that are spent waiting for the link to the host.
    offloading: float = 0.0
    offloading_in_update: float = 0.0

    @property
    def seconds(self) -> float:
        return self.forward + self.backward + self.backward_w

    def reductions_left(self, under_way: float) -> float:
        """The seconds of early reductions that outlast its last job, if others were under way when that began."""
        return max(self.late, under_way + self.early - (self.backward_w or self.backward))

    def then(self, later: JobCost) -> JobCost:
        """The cost of these layers followed by the later ones, which backward reaches first."""
        return JobCost(*map(operator.add, self, later))._replace(
            late=self.reductions_left(later.late),
            forward_peak=max(self.forward_peak, self.kept + later.forward_peak),
            backward_peak=max(later.backward_peak, later.gained + self.backward_peak),
            update_peak=max(self.update_peak, later.update_peak),
        )


class ModelCosts(NamedTuple):
    # What comes before the first layer, each layer, and what follows the last.
    embedding: JobCost
    layers: Sequence[JobCost]
    head: JobCost
    # What the head adds on a stage of its own for a weight that it shares with the embedding, and that one's gradient.
    tied: JobCost
    tied_bytes: float
    # The bytes that a rank sends to the next stage, and the seconds that the receiver takes to gather them.
    boundary: float
    gathering: float
    groups: int

    def chunks(self, chunk_layers: Sequence[int], copies_tied_weight: bool) -> list[JobCost]:
        bounds = itertools.pairwise(itertools.accumulate(chunk_layers, initial=0))
        chunks = [reduce(JobCost.then, self.layers[start:stop], JobCost()) for start, stop in bounds]
        chunks[0] = self.embedding.then(chunks[0])
        chunks[-1] = chunks[-1].then(self.head)
        if copies_tied_weight:
            chunks[-1] = chunks[-1].then(self.tied)
        return chunks


def _transfer(cluster: Cluster, layout: ParallelLayout, size: float, sender: int, receiver: int) -> Action:
    ranks = (sender * layout.stage_size, receiver * layout.stage_size)
    leaves_node = cluster.nodes_of(ranks) > 1
    return Action(
        0.0, "call", None, cluster.seconds("send", size, ranks), leaves_node, tuple(sorted((sender, receiver)))
    )


def _jobs(layout: ParallelLayout, micro_batches: int) -> tuple[list[list[Job]], _Channels]:
    """Each stage's jobs, in the order that the lowering gives them. A job's name ends in its chunk's place."""
    places = [layout.places(stage) for stage in range(layout.pp)]
    orders = [
        [Job(f"{work.kind} {own[work.chunk]}", work.micro_batch) for work in layout.works(stage, micro_batches)]
        for stage, own in enumerate(places)
    ]
    route = sorted((place, stage) for stage, own in enumerate(places) for place in own)
    path = [(stage, f"forward {place}") for place, stage in route]
    path += [(stage, f"backward {place}") for place, stage in reversed(route)]
    waits_for: dict[Part, set[Part]] = {}
    channels: _Channels = {}
    for earlier, later in itertools.pairwise(path):
        waits_for[later] = {earlier}
        if earlier[0] != later[0]:
            channels[earlier, later] = (f"send {earlier[1]}", f"recv {later[1]}")
    return with_transfers(play(orders, waits_for, lambda *_: 1), channels, is_early=True), channels


def _peak_bytes(
    jobs: Sequence[Job], chunks: Sequence[JobCost], stage: JobCost, accumulates: bool, is_split: bool
) -> float:
    """With accumulators, a micro-batch's last job leaves nothing behind. Without, it leaves the gradients."""
    held = peak = stage.state
    for job in jobs:
        kind, _, place = job.name.partition(" ")
        if kind == "forward":
            cost = chunks[int(place)]
            peak = max(peak, held + cost.forward_peak)
            held += cost.kept
        elif kind == "backward":
            cost = chunks[int(place)]
            peak = max(peak, held + cost.backward_peak)
            if accumulates and not is_split:
                held -= cost.kept
            else:
                held += cost.gained
        elif kind == "backward_w":
            cost = chunks[int(place)]
            if accumulates:
                held -= cost.kept + cost.gained
            else:
                held += cost.released
    in_update = stage.state + stage.kept + stage.gained + stage.released + stage.reduced + stage.update_peak
    return max(peak, in_update)


def _host_bytes(jobs: Sequence[Job], chunks: Sequence[JobCost], stage: JobCost) -> float:
    held = peak = stage.on_host
    for job in jobs:
        kind, _, place = job.name.partition(" ")
        if kind == "forward":
            held += chunks[int(place)].offloaded
            peak = max(peak, held)
        elif kind == "backward":
            held -= chunks[int(place)].offloaded
    return peak


def _with_early_reductions(stage: JobCost, last: Job, chunks: Sequence[JobCost], contention: float) -> JobCost:
    """The last job hides some reductions, unless it is a send."""
    kind, _, place = last.name.partition(" ")
    if kind == "send":
        return stage
    chunk = chunks[int(place)]
    exposed = max(chunk.reductions_left(stage.early - chunk.early), contention * stage.early)
    return stage._replace(reducing=stage.reducing - stage.early + exposed)


def _actions(
    costs: ModelCosts, chunks: Sequence[JobCost], channels: _Channels, layout: ParallelLayout, cluster: Cluster
) -> dict[str, list[Action]]:
    """What each job does, by its name."""
    actions: dict[str, list[Action]] = {}
    for place, cost in enumerate(chunks):
        actions[f"forward {place}"] = [Action(cost.forward)]
        actions[f"backward {place}"] = [Action(cost.backward)]
        actions[f"backward_w {place}"] = [Action(cost.backward_w)]
    for ((sender, _), (receiver, waiting)), (sending, receiving) in channels.items():
        transfer = _transfer(cluster, layout, costs.boundary, sender, receiver)
        actions[sending] = [transfer._replace(kind="send")]
        actions[receiving] = [transfer._replace(kind="recv", op=receiving)]
        actions[waiting] = [Action(0.0, "wait", receiving), Action(costs.gathering), *actions[waiting]]
    return actions


@without_collection()
def pipeline_estimate(
    costs: ModelCosts, chunk_layers: Sequence[int], layout: ParallelLayout, micro_batches: int, cluster: Cluster
) -> Estimate:
    """Plays the schedule as `pir-report` does, with each job as one piece of work."""
    copies_tied_weight = layout.pp > 1 and not layout.v_shape
    chunks = costs.chunks(chunk_layers, copies_tied_weight)
    orders, channels = _jobs(layout, micro_batches)
    actions = _actions(costs, chunks, channels, layout, cluster)
    swapping = 0.0
    if copies_tied_weight and costs.tied_bytes:
        # The two stages of a tied weight swap its gradient.
        swapping = 2 * _transfer(cluster, layout, costs.tied_bytes, 0, layout.pp - 1).seconds

    stages: list[JobCost] = []
    traces: list[TimedTrace] = []
    peak = host_peak = 0.0
    for number, jobs in enumerate(orders):
        stage = reduce(JobCost.then, (chunks[place] for place in layout.places(number)))
        stage = _with_early_reductions(stage, jobs[-1], chunks, cluster.rates.contention)
        sharing_norm = Action(stage.reducing, "call", None, swapping, members=tuple(range(layout.pp)))
        traces.append(
            TimedTrace([*jobs, Job("update", 0)], actions | {"update": [sharing_norm, Action(stage.updating)]})
        )
        stages.append(stage)
        peak = max(peak, _peak_bytes(jobs, chunks, stage, micro_batches > 1, layout.splits_backward))
        host_peak = max(host_peak, _host_bytes(jobs, chunks, stage))

    busiest = max(stages, key=lambda stage: stage.seconds)
    computing = micro_batches * (busiest.seconds - busiest.exposed) + busiest.updating
    return Estimate(
        step_seconds=max(timing.end for timing in play_traces(traces, cluster)),
        peak_bytes=int(peak),
        model_flops=micro_batches * sum(cost.flops for cost in chunks),
        reserved_bytes=(costs.groups + (layout.pp > 1)) * cluster.group_reserve,
        computing=computing,
        communicating=micro_batches * busiest.exposed + busiest.reducing,
        is_host_bound=micro_batches * busiest.starved > HOST_BOUND_SHARE * computing,
        host_bytes=int(host_peak),
        offloading=micro_batches * busiest.offloading + busiest.offloading_in_update,
    )
