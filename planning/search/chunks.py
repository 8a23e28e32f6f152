"""Deals a model's layers out to the chunks of a pipeline."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence

from ...analysis.sharding.stages import place_of
from ...core.caching import bounded_cache
from ...transforms.layout.keys import ParallelLayout

# Layers whose costs lie within this factor count as equal.
_ALIKE = 1.15
# Uneven chunks stall a pipeline and take more memory, so a layer moves only if that saves this share of one.
_WORTH_A_MOVE = 0.25


def chunks_by_cost(layers: Sequence[float], layout: ParallelLayout, embedding: float, head: float) -> tuple[int, ...]:
    """The number of layers in each chunk, from what each layer and the two ends cost."""
    if max(layers) < _ALIKE * min(layers):
        mean = sum(layers) / len(layers)
        embedding = max(round(embedding / mean - _WORTH_A_MOVE, 2), 0)
        head = max(round(head / mean - _WORTH_A_MOVE, 2), 0)
        return balanced_chunks(len(layers), layout.pp, layout.vpp, embedding, head, layout.v_shape)

    # Each cut gives its chunk an equal share of the work that is left.
    count = layout.pp * layout.vpp
    work_before = list(itertools.accumulate(layers, initial=embedding))
    cuts = [0]
    for place in range(1, count):
        # Only the first and the last chunk may be without a layer.
        done = 0.0
        earliest = 0
        if place > 1:
            done = work_before[cuts[-1]]
            earliest = cuts[-1] + 1
        latest = len(layers) - (count - place - 1)
        target = done + (work_before[-1] + head - done) / (count - place + 1)
        cuts.append(min(range(earliest, latest + 1), key=lambda cut: abs(work_before[cut] - target)))
    return tuple(stop - start for start, stop in itertools.pairwise([*cuts, len(layers)]))


@bounded_cache
def balanced_chunks(
    layers: int, stages: int, chunks: int, embedding: float, head: float, v_shape: bool = False
) -> tuple[int, ...]:
    """The number of equal layers in each chunk. `embedding` and `head` are what those parts cost, in layers.

    Each layer goes to the lightest stage. Among equals that is the latest, which holds the fewest micro-batches.
    """
    count = stages * chunks
    counts = [int(0 < place < count - 1) for place in range(count)]
    loads = list(map(float, counts))
    loads[0] += embedding
    loads[-1] += head
    places = [[place_of(chunk, stage, stages, v_shape) for chunk in range(chunks)] for stage in range(stages)]
    lightest = [(round(sum(loads[place] for place in own), 6), -stage) for stage, own in enumerate(places)]
    heapq.heapify(lightest)
    for _ in range(layers - sum(counts)):
        load, negated_stage = lightest[0]
        heapq.heapreplace(lightest, (round(load + 1, 6), negated_stage))
        place = min(places[-negated_stage], key=lambda place: (loads[place], -place))
        counts[place] += 1
        loads[place] += 1
    return tuple(counts)
