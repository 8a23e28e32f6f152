"""Prices a pipeline of any depth from what one layer, the embedding and the head cost."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.timing import Action, Trace, play_traces
from ...analysis.execution.timeline import Job, Part, play
from ...core.caching import bounded_cache, without_collection
from ...transforms.pipeline.schedules import SCHEDULES
from ...transforms.prune_ranks.transfers import with_transfers
from .layout import Layout


class Price(NamedTuple):
    step_seconds: float
    peak_bytes: int
    model_flops: float = 0.0


class Cost(NamedTuple):
    """What a part of the model costs one rank. Each figure grows in step with the layers."""

    # Seconds for one micro-batch, and for the update before and after the stages share the gradients' norm.
    forward: float = 0.0
    backward: float = 0.0
    reducing: float = 0.0
    updating: float = 0.0
    # The FLOPs of one micro-batch, on all ranks of the stage.
    flops: float = 0.0
    # Bytes: the variables, what forward keeps for backward, and what backward leaves for the update.
    state: float = 0.0
    kept: float = 0.0
    left: float = 0.0
    # What the update holds on top when it reaches the first weight.
    reduced: float = 0.0
    # What each phase takes for a moment. It does not grow with the layers.
    forward_scratch: float = 0.0
    backward_scratch: float = 0.0
    update_scratch: float = 0.0

    def plus(self, other: Cost, times: float = 1) -> Cost:
        return Cost(*(own + times * added for own, added in zip(self, other)))


class Costs(NamedTuple):
    # A chunk without layers, and what each of the three parts adds to it.
    base: Cost
    layer: Cost
    embedding: Cost
    head: Cost
    # The bytes that a rank sends to the next stage.
    boundary: float = 0.0
    # The seconds for which backward recomputes before it needs the next stage's gradient.
    lead: float = 0.0

    def of(self, layers: int, is_first: bool, is_last: bool) -> Cost:
        # The embedding's gradient takes the room that the chunk's layers have freed by then.
        scratch = max(self.embedding.backward_scratch - layers * self.layer.kept, 0)
        embedding = self.embedding._replace(backward_scratch=scratch)
        return self.base.plus(self.layer, layers).plus(embedding, is_first).plus(self.head, is_last)


@bounded_cache
def balanced(layers: int, stages: int, chunks: int, embedding: float, head: float) -> tuple[int, ...]:
    """The layers of each chunk. The last two are what those parts cost, in layers.

    Each layer goes to the lightest stage. Among equals that is the latest, which holds the fewest micro-batches.
    """
    count = stages * chunks
    runs = [int(0 < place < count - 1) for place in range(count)]
    loads = [run + embedding * (place == 0) + head * (place == count - 1) for place, run in enumerate(runs)]
    lightest = [(round(sum(loads[stage::stages]), 6), -stage) for stage in range(stages)]
    heapq.heapify(lightest)
    for _ in range(layers - sum(runs)):
        load, stage = lightest[0]
        heapq.heapreplace(lightest, (round(load + 1, 6), stage))
        place = min(range(-stage, count, stages), key=lambda place: (loads[place], -place))
        runs[place], loads[place] = runs[place] + 1, loads[place] + 1
    return tuple(runs)


def _transfer(cluster: Cluster, layout: Layout, size: float, first: int, second: int) -> Action:
    ranks = first * layout.stage_size, second * layout.stage_size
    members = tuple(sorted((first, second)))
    return Action(0.0, "call", None, cluster.seconds("send", size, ranks), cluster.nodes_of(ranks) > 1, members)


def _jobs(layout: Layout, micro_batches: int) -> tuple[list[list[Job]], dict[tuple[Part, Part], tuple[str, str]]]:
    """In the order that the lowering gives them. A job's name ends in its chunk's place."""
    stages, count = layout.pp, layout.pp * layout.vpp
    works = (SCHEDULES[layout.schedule](stage, stages, micro_batches, layout.vpp) for stage in range(stages))
    orders = [[Job(f"{w.kind} {w.chunk * stages + s}", w.micro_batch) for w in own] for s, own in enumerate(works)]
    path = [(place % stages, f"forward {place}") for place in range(count)]
    path += [(place % stages, f"backward {place}") for place in reversed(range(count))]
    hops = list(itertools.pairwise(path))
    channels = {(a, b): (f"send {a[1]}", f"recv {b[1]}") for a, b in hops if a[0] != b[0]}
    return with_transfers(play(orders, {b: {a} for a, b in hops}, lambda *_: 1), channels, is_early=True), channels


def _peak(jobs: Sequence[Job], chunks: Sequence[Cost], whole: Cost, is_single: bool) -> float:
    held = peak = whole.state
    for kind, _, place in (job.name.partition(" ") for job in jobs):
        if kind in ("forward", "backward"):
            cost = chunks[int(place)]
            if kind == "forward":
                held += cost.kept
                peak = max(peak, held + cost.forward_scratch)
            else:
                peak = max(peak, held + max(cost.left - cost.kept, 0) + cost.backward_scratch)
                held += cost.left * is_single - cost.kept
    return max(peak, whole.state + whole.left + whole.reduced + whole.update_scratch)


@without_collection()
def pipeline_price(costs: Costs, runs: Sequence[int], layout: Layout, micro_batches: int, cluster: Cluster) -> Price:
    """It plays the schedule as `pir-report` does, with each job as one stretch of work."""
    chunks = [costs.of(run, place == 0, place == len(runs) - 1) for place, run in enumerate(runs)]
    wholes = [costs.of(sum(runs[s :: layout.pp]), s == 0, s == layout.pp - 1) for s in range(layout.pp)]
    orders, channels = _jobs(layout, micro_batches)
    parts = {f"forward {place}": [Action(cost.forward)] for place, cost in enumerate(chunks)}
    parts |= {f"backward {place}": [Action(cost.backward)] for place, cost in enumerate(chunks)}
    for (sender, receiver), (sending, receiving) in channels.items():
        action = _transfer(cluster, layout, costs.boundary, sender[0], receiver[0])
        parts |= {sending: [action._replace(kind="send")], receiving: [action._replace(kind="recv", op=receiving)]}
        kind, _, place = receiver[1].partition(" ")
        (work,), lead = parts[receiver[1]], costs.lead * (kind == "backward" and runs[int(place)] > 0)
        parts[receiver[1]] = [Action(lead, "wait", receiving), Action(work.computing - lead)]
    everyone = tuple(range(layout.pp))
    updates = ([Action(cost.reducing, "call", members=everyone), Action(cost.updating)] for cost in wholes)
    traces = [Trace([*jobs, Job("update", 0)], parts | {"update": own}) for jobs, own in zip(orders, updates)]
    seconds = max(timing.end for timing in play_traces(traces, cluster))
    peak = max(_peak(jobs, chunks, whole, micro_batches == 1) for jobs, whole in zip(orders, wholes))
    return Price(seconds, int(peak), micro_batches * sum(cost.flops for cost in chunks))
