"""Prices a pipeline of any depth from what each distinct layer, the embedding and the head cost."""

from __future__ import annotations

import heapq
import itertools
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.timing import Action, Trace, play_traces
from ...analysis.execution.timeline import Job, Part, play
from ...analysis.sharding.stages import place_of
from ...core.caching import bounded_cache, without_collection
from ...transforms.prune_ranks.transfers import with_transfers
from .layout import Layout

# Layers whose costs lie within this factor count as equal.
_ALIKE = 1.15
# Uneven chunks stall a pipeline and take more memory, so a layer moves only if that saves this share of one.
_WORTH_A_MOVE = 0.25
# The host bounds a step if the device waits for it for this share of the computing.
STARVED = 0.1


class Price(NamedTuple):
    step_seconds: float
    peak_bytes: int
    model_flops: float = 0.0
    # What the rank's groups take on top.
    reserved: int = 0
    # Of the busiest rank's seconds: those that it computes, and those that it waits for its collectives.
    computing: float = 0.0
    communicating: float = 0.0
    is_host_bound: bool = False

    @property
    def needed(self) -> int:
        return self.peak_bytes + self.reserved

    @property
    def bound(self) -> str:
        """What the time goes to."""
        shares = {
            "the host" if self.is_host_bound else "computing": self.computing,
            "communication": self.communicating,
            "the bubble": self.step_seconds - self.computing - self.communicating,
        }
        largest = sorted(shares.items(), key=lambda pair: -pair[1])
        return ", ".join(
            f"{name} {own / self.step_seconds:.0%}" for name, own in largest if own >= 0.05 * self.step_seconds
        )


class Cost(NamedTuple):
    """What some layers cost one rank."""

    # Seconds for one micro-batch, and for the update before and after the stages share the gradients' norm.
    forward: float = 0.0
    backward: float = 0.0
    backward_w: float = 0.0
    reducing: float = 0.0
    updating: float = 0.0
    # Of `reducing`, what starts in the last backward, and what is left of that when that ends.
    early: float = 0.0
    late: float = 0.0
    # Of a micro-batch's, what it waits for collectives, and what the device waits for the host.
    exposed: float = 0.0
    starved: float = 0.0
    # The FLOPs of one micro-batch, on all ranks of the stage.
    flops: float = 0.0
    # Bytes: the variables, and what is held more after each of the three jobs, and at the first weight's update.
    state: float = 0.0
    kept: float = 0.0
    gained: float = 0.0
    released: float = 0.0
    reduced: float = 0.0
    # The most that each phase holds above what it starts with. For the update, that is above `reduced`.
    forward_peak: float = 0.0
    backward_peak: float = 0.0
    update_peak: float = 0.0

    @property
    def seconds(self) -> float:
        return self.forward + self.backward + self.backward_w

    def left_after(self, under_way: float) -> float:
        """Of its own early reductions and those that were under way before its last job."""
        return max(self.late, under_way + self.early - (self.backward_w or self.backward))

    def then(self, later: Cost) -> Cost:
        return Cost(*map(operator.add, self, later))._replace(
            late=self.left_after(later.late),
            forward_peak=max(self.forward_peak, self.kept + later.forward_peak),
            backward_peak=max(later.backward_peak, later.gained + self.backward_peak),
            update_peak=max(self.update_peak, later.update_peak),
        )


class Costs(NamedTuple):
    # What comes before the first layer, each layer, and what follows the last.
    embedding: Cost
    layers: Sequence[Cost]
    head: Cost
    # What the head adds on a stage of its own, for a weight that it shares with the embedding, and that one's gradient.
    tied: Cost
    tied_bytes: float
    # The bytes that a rank sends to the next stage, and the seconds that the receiver takes to gather them.
    boundary: float
    gathering: float
    groups: int

    def chunks(self, runs: Sequence[int], has_copy: bool) -> list[Cost]:
        bounds = itertools.pairwise(itertools.accumulate(runs, initial=0))
        found = [reduce(Cost.then, self.layers[start:stop], Cost()) for start, stop in bounds]
        found[0] = self.embedding.then(found[0])
        found[-1] = found[-1].then(self.head).then(self.tied if has_copy else Cost())
        # Each layer's backward leaves collectives under way, as the head's does. The embedding's sees the last end.
        under_way = max(-self.embedding.gained - self.embedding.kept, 0)
        return [*(cost._replace(backward_peak=cost.backward_peak + under_way) for cost in found[:-1]), found[-1]]


def cut_by_cost(layers: Sequence[float], layout: Layout, embedding: float, head: float) -> tuple[int, ...]:
    """The layers of each chunk, from what each layer and the two ends cost."""
    mean, stages, chunks = sum(layers) / len(layers), layout.pp, layout.vpp
    if max(layers) < _ALIKE * min(layers):
        embedding, head = (max(round(end / mean - _WORTH_A_MOVE, 2), 0) for end in (embedding, head))
        return balanced(len(layers), stages, chunks, embedding, head, layout.v_shape)
    count, work = stages * chunks, list(itertools.accumulate(layers, initial=embedding))
    cuts = [0]
    for place in range(1, count):
        done = work[cuts[-1]] if place > 1 else 0
        target = done + (work[-1] + head - done) / (count - place + 1)
        options = range(cuts[-1] + (place > 1), len(layers) - (count - place - 1) + 1)
        cuts.append(min(options, key=lambda cut: abs(work[cut] - target)))
    return tuple(stop - start for start, stop in itertools.pairwise([*cuts, len(layers)]))


@bounded_cache
def balanced(
    layers: int, stages: int, chunks: int, embedding: float, head: float, v_shape: bool = False
) -> tuple[int, ...]:
    """The layers of each chunk. `embedding` and `head` are what those parts cost, in layers.

    Each layer goes to the lightest stage. Among equals that is the latest, which holds the fewest micro-batches.
    """
    count = stages * chunks
    runs = [int(0 < place < count - 1) for place in range(count)]
    loads = [run + embedding * (place == 0) + head * (place == count - 1) for place, run in enumerate(runs)]
    places = [[place_of(chunk, stage, stages, v_shape) for chunk in range(chunks)] for stage in range(stages)]
    lightest = [(round(sum(loads[place] for place in own), 6), -stage) for stage, own in enumerate(places)]
    heapq.heapify(lightest)
    for _ in range(layers - sum(runs)):
        load, stage = lightest[0]
        heapq.heapreplace(lightest, (round(load + 1, 6), stage))
        place = min(places[-stage], key=lambda place: (loads[place], -place))
        runs[place], loads[place] = runs[place] + 1, loads[place] + 1
    return tuple(runs)


def _transfer(cluster: Cluster, layout: Layout, size: float, first: int, second: int) -> Action:
    ranks = first * layout.stage_size, second * layout.stage_size
    members = tuple(sorted((first, second)))
    return Action(0.0, "call", None, cluster.seconds("send", size, ranks), cluster.nodes_of(ranks) > 1, members)


def _jobs(layout: Layout, micro_batches: int) -> tuple[list[list[Job]], dict[tuple[Part, Part], tuple[str, str]]]:
    """In the order that the lowering gives them. A job's name ends in its chunk's place."""
    places = [layout.places(stage) for stage in range(layout.pp)]
    orders = [
        [Job(f"{work.kind} {own[work.chunk]}", work.micro_batch) for work in layout.works(stage, micro_batches)]
        for stage, own in enumerate(places)
    ]
    route = sorted((place, stage) for stage, own in enumerate(places) for place in own)
    path = [(stage, f"forward {place}") for place, stage in route]
    path += [(stage, f"backward {place}") for place, stage in reversed(route)]
    hops = list(itertools.pairwise(path))
    channels = {(a, b): (f"send {a[1]}", f"recv {b[1]}") for a, b in hops if a[0] != b[0]}
    return with_transfers(play(orders, {b: {a} for a, b in hops}, lambda *_: 1), channels, is_early=True), channels


def _peak(jobs: Sequence[Job], chunks: Sequence[Cost], whole: Cost, is_single: bool, is_split: bool) -> float:
    """A micro-batch's last job leaves nothing behind, unless it is the only one and has no accumulators."""
    held = peak = whole.state
    for kind, _, place in (job.name.partition(" ") for job in jobs):
        if kind == "forward":
            cost = chunks[int(place)]
            peak, held = max(peak, held + cost.forward_peak), held + cost.kept
        elif kind == "backward":
            cost = chunks[int(place)]
            peak, held = (
                max(peak, held + cost.backward_peak),
                held + (cost.gained if is_single or is_split else -cost.kept),
            )
        elif kind == "backward_w":
            cost = chunks[int(place)]
            held += cost.released if is_single else -cost.kept - cost.gained
    return max(peak, whole.state + whole.kept + whole.gained + whole.released + whole.reduced + whole.update_peak)


def _with_early_reductions(whole: Cost, last: Job, chunks: Sequence[Cost], contention: float) -> Cost:
    kind, _, place = last.name.partition(" ")
    if kind == "send":
        return whole
    host = chunks[int(place)]
    exposed = max(host.left_after(whole.early - host.early), contention * whole.early)
    return whole._replace(reducing=whole.reducing - whole.early + exposed)


@without_collection()
def pipeline_price(costs: Costs, runs: Sequence[int], layout: Layout, micro_batches: int, cluster: Cluster) -> Price:
    """It plays the schedule as `pir-report` does, with each job as one stretch of work."""
    has_copy = layout.pp > 1 and not layout.v_shape
    chunks = costs.chunks(runs, has_copy)
    wholes = [reduce(Cost.then, (chunks[place] for place in layout.places(stage))) for stage in range(layout.pp)]
    orders, channels = _jobs(layout, micro_batches)
    wholes = [_with_early_reductions(c, jobs[-1], chunks, cluster.rates.contention) for c, jobs in zip(wholes, orders)]
    parts = {f"forward {place}": [Action(cost.forward)] for place, cost in enumerate(chunks)}
    parts |= {f"backward {place}": [Action(cost.backward)] for place, cost in enumerate(chunks)}
    parts |= {f"backward_w {place}": [Action(cost.backward_w)] for place, cost in enumerate(chunks)}
    for (sender, receiver), (sending, receiving) in channels.items():
        action = _transfer(cluster, layout, costs.boundary, sender[0], receiver[0])
        parts |= {sending: [action._replace(kind="send")], receiving: [action._replace(kind="recv", op=receiving)]}
        parts[receiver[1]] = [Action(0.0, "wait", receiving), Action(costs.gathering), *parts[receiver[1]]]
    everyone = tuple(range(layout.pp))
    # The two stages of a tied weight swap its gradient.
    swap = (
        2 * _transfer(cluster, layout, costs.tied_bytes, 0, layout.pp - 1).seconds
        if costs.tied_bytes and has_copy
        else 0
    )
    updates = ([Action(cost.reducing, "call", None, swap, members=everyone), Action(cost.updating)] for cost in wholes)
    traces = [Trace([*jobs, Job("update", 0)], parts | {"update": own}) for jobs, own in zip(orders, updates)]
    seconds = max(timing.end for timing in play_traces(traces, cluster))
    peak = max(
        _peak(jobs, chunks, whole, micro_batches == 1, layout.splits_backward) for jobs, whole in zip(orders, wholes)
    )
    busiest = max(wholes, key=lambda cost: cost.seconds)
    computing = micro_batches * (busiest.seconds - busiest.exposed) + busiest.updating
    return Price(
        seconds,
        int(peak),
        micro_batches * sum(cost.flops for cost in chunks),
        (costs.groups + (layout.pp > 1)) * cluster.group_reserve,
        computing,
        micro_batches * busiest.exposed + busiest.reducing,
        micro_batches * busiest.starved > STARVED * computing,
    )
