"""A formula that estimates any layout in microseconds. It only decides which layouts are worth lowering.

Each real estimate corrects it, so its constants need not be exact. `benchmarks/plan_search.py` checks the outcome.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...analysis.cost.cluster import Cluster
from ...transforms.layout.keys import ParallelLayout
from .chunks import chunks_by_cost
from .estimate import Estimate
from .tallies import Tallies, Tally, scaled, seconds_in

# Without `sp`, tensor parallelism leaves the norms and residuals whole: about a third of a layer's elementwise work.
_UNSPLIT = 0.35
# Recompute skips a layer's last matmul, whose result backward does not read.
_RECOMPUTED = 0.85
# The share of forward that lies inside the MLPs, which tiles compute again.
_INSIDE_MLPS = 0.5
# A layer in tiles holds so many tensors like its input whole, and so many copies of an MLP's inside for one tile.
_WHOLE_IN_TILES = 7
_COPIES_IN_A_TILE = 2
# The share of a hidden collective's time that computing loses, at least.
_LEAST_CONTENTION = 0.25
# The weights' gradients are a third of the work, and fill all but a third of a pipeline's bubble.
_BUBBLE_LEFT = 1 / 3
# The share of a tensor-parallel collective's time that chunks leave exposed, with their copies and contention.
_LEFT_BY_CHUNKS = 0.75
# The bytes of a weight in bf16, in float32, and as a float32 master with Adam's two moments.
_LOW = 2
_WIDE = 4
_STATE = 12
# Bytes of traffic for each weight. To accumulate is to read two float32 tensors and write one.
_ACCUMULATING = 3 * _WIDE
_WIDENING = _LOW + _WIDE
# The update reads and writes the gradient and the state, takes the norm, casts, and clears.
_UPDATING = 2 * (_WIDE + _STATE) + _WIDE + (_WIDE + _LOW) + _WIDE
# Under `sp`, by the kind of recompute: how many of a layer's collectives in backward are exposed, and how many hidden.
# An input's gradient is reduced beside the weight's, and without recompute a gather starts early too.
_BACKWARD_COLLECTIVES = {"none": (1, 2), "selective": (2, 1), "full": (1, 1), "auto": (1, 2)}
# By ZeRO's stage: the traffic in forward, in backward, before the update and after it. It counts in gathers of the
# 16-bit weights. To scatter float32 gradients takes two of those, and to all-reduce them four.
_ZERO_TRAFFIC = {0: (0, 0, 4, 0), 1: (0, 0, 2, 1), 2: (0, 2, 0, 1), 3: (1, 3, 0, 0)}


class _Part(NamedTuple):
    """What a layer, the embedding or the head costs one rank."""

    # The seconds of one micro-batch, and of the update.
    seconds: float
    update: float
    # The bytes of its variables, and those that one micro-batch keeps for backward.
    state: float
    kept: float
    # What it holds while it runs, on top of what it keeps.
    working: float
    # The seconds of its communication that nothing hides at the ends of a chunk.
    edges: float


class _Held(NamedTuple):
    """The bytes of a part's variables."""

    weights: float
    state: float
    gradients: float


class _Shares(NamedTuple):
    """In rows of the batch: what a rank has of a micro-batch, and how much of that it does in each kind of op."""

    rows: float
    in_matmuls: float
    in_others: float


class RoughEstimator:
    def __init__(self, tallies: Tallies, cluster: Cluster) -> None:
        self.tallies = tallies
        self.cluster = cluster
        self.mean_layer = scaled(sum(tallies.layers, Counter()), 1 / len(tallies.layers))
        self._chunk_layers: dict[object, tuple[int, ...]] = {}
        self._parts: dict[object, list[_Part]] = {}

    def _gather(self, size: float, ranks: int, stride: int) -> float:
        """The seconds for a result of `size` bytes. A reduce-scatter takes as long, and an all-reduce twice that."""
        return self.cluster.seconds("all_gather", size * (ranks - 1) / ranks, range(0, ranks * stride, stride))

    def _passes(self, tally: Tally, layout: ParallelLayout, shares: _Shares, recompute: str) -> tuple[float, float]:
        """The seconds of forward and of backward, with the collectives on activations."""

        def computing(role: str) -> float:
            matmuls = tally[f"{role} matmuls"] * shares.in_matmuls
            return tally[f"{role} launches"] + matmuls + tally[f"{role} others"] * shares.in_others

        # A layer has two pairs of matmuls. The embedding and the head have a quarter of those collectives each.
        activations = 2 * self._gather(self.tallies.boundary * shares.rows, layout.tp, 1)
        if tally is not self.mean_layer:
            activations /= 4
        left = 1.0
        if layout.tp_overlap:
            left = _LEFT_BY_CHUNKS
        keys = self._gather(tally["keys"] * layout.micro_batch / layout.tp, layout.cp, layout.tp)
        stride = layout.cp * layout.tp
        leaving = tally["routed"] * shares.rows * (1 - 1 / layout.ep)
        routing = 2 * self.cluster.seconds("all_to_all", leaving, range(0, layout.ep * stride, stride))
        forward = computing("forward") + 2 * left * activations + keys + routing

        exposed, hidden = 0, 2
        if layout.sp:
            exposed, hidden = _BACKWARD_COLLECTIVES[recompute]
        contention = max(self.cluster.rates.contention, _LEAST_CONTENTION)
        backward = computing("backward") + (exposed * left + contention * hidden) * activations + keys + routing
        if recompute == "selective":
            backward += tally["cheap"] * shares.in_matmuls + keys
        elif recompute == "full":
            backward += _RECOMPUTED * forward
        elif recompute == "auto":
            # The quickest ops go first, so the time grows faster than the saving does.
            backward += _RECOMPUTED * forward * (1 - layout.keep / 100) ** 2
        if layout.tiles > 1 and tally is self.mean_layer:
            if recompute != "full":
                backward += _INSIDE_MLPS * forward
            # Each tile launches the layer's kernels, and adds to its weights' gradients.
            adding = tally["weights"] / layout.tp * 2 * _WIDE / self.cluster.rates.memory_bandwidth
            forward += (layout.tiles - 1) * tally["forward launches"]
            backward += (layout.tiles - 1) * tally["backward launches"] + layout.tiles * adding
        return forward, backward

    def _kept(self, tally: Tally, layout: ParallelLayout, shares: _Shares, recompute: str) -> float:
        everything = tally["none"] * shares.in_others + tally["keys"] * shares.in_matmuls * (layout.cp - 1)
        if layout.tiles > 1:
            everything -= tally["inner"] * shares.in_others
        if recompute == "none":
            return everything
        layer_input = self.tallies.boundary * shares.rows
        if layout.sp:
            layer_input /= layout.tp
        if recompute == "selective":
            return min(layer_input + tally["selective"] * shares.in_others, everything)
        if recompute == "auto":
            return layer_input + (everything - layer_input) * layout.keep / 100
        return layer_input

    def _offloaded(self, part: _Part, layout: ParallelLayout, passes: tuple[float, float], held: _Held) -> _Part:
        """A transfer counts where it takes longer than the pass that hides it. Nothing hides the update's."""
        activations = part.kept * layout.offloaded_share("activations") / 100
        optimizer = (held.state + held.gradients) * layout.offloaded_share("optimizer") / 100
        weights = held.weights * layout.offloaded_share("weights") / 100
        moving = (activations + weights) / self.cluster.host.bandwidth
        return part._replace(
            seconds=part.seconds + sum(max(moving - seconds, 0) for seconds in passes),
            update=part.update + (optimizer + weights) / self.cluster.host.bandwidth,
            state=part.state - optimizer - weights,
            kept=part.kept - activations,
            # One section's tensors leave, and the next one's come, while a third is at work.
            working=max(part.working + activations + 2 * weights, 2 * (optimizer + weights)),
        )

    def _part(self, tally: Tally, layout: ParallelLayout, accumulates: bool) -> _Part:
        rates = self.cluster.rates
        rows = layout.micro_batch / layout.cp
        shares = _Shares(rows, rows / layout.tp, rows / layout.tp)
        recompute = "none"
        # The logits are held twice while their gradient is made.
        activation_copies = 2
        if tally is self.mean_layer:
            recompute = layout.recompute
            activation_copies = 1
            if not layout.sp:
                shares = shares._replace(in_others=shares.in_matmuls + _UNSPLIT * (rows - shares.in_matmuls))
        forward, backward = self._passes(tally, layout, shares, recompute)

        # The weights that a rank works with, and those whose state, gradients and values it holds.
        replicas = layout.zero_group or layout.dp * layout.cp
        weights = (tally["weights"] - tally["experts"] * (1 - 1 / layout.ep)) / layout.tp
        shard = tally["weights"] / layout.tp / replicas
        with_state, with_gradient, with_value = [shard] * layout.zero + [weights] * (3 - layout.zero)

        gather = tally["tensors"] * self._gather(_LOW * weights / (tally["tensors"] or 1), replicas, layout.tp)
        in_forward, in_backward, reducing, after_update = (count * gather for count in _ZERO_TRAFFIC[layout.zero])
        if layout.zero_group:
            reducing += 2 * self._gather(_WIDE * shard, layout.dp * layout.cp // replicas, layout.tp * replicas)
        seconds = max(forward + rates.contention * in_forward, in_forward)
        seconds += max(backward + rates.contention * in_backward, in_backward)

        gradient_size = _LOW
        if not accumulates:
            # The gradients are then reduced in 16 bits.
            reducing /= 2
        elif layout.accumulate == "f32":
            gradient_size = _WIDE
            seconds += with_gradient * _ACCUMULATING / rates.memory_bandwidth
        else:
            seconds += with_gradient * _ACCUMULATING / 2 / rates.memory_bandwidth
        if layout.zero > 1:
            gradient_size = _WIDE
            seconds += weights * _WIDENING / rates.memory_bandwidth
        reducing = max(reducing - backward, rates.contention * reducing)
        # While it runs, it holds its activations again, and each weight with its gradient in both widths.
        activations = tally["none"] * shares.in_others * activation_copies
        if layout.tiles > 1 and tally is self.mean_layer:
            in_a_tile = _COPIES_IN_A_TILE * tally["inner"] * shares.in_others / layout.tiles
            activations = min(activations, _WHOLE_IN_TILES * self.tallies.boundary * shares.in_others + in_a_tile)
        held = _Held(with_value * _LOW, with_state * _STATE, with_gradient * gradient_size)
        part = _Part(
            seconds=seconds,
            update=reducing + after_update + with_state * _UPDATING / rates.memory_bandwidth,
            state=sum(held),
            kept=self._kept(tally, layout, shares, recompute),
            working=activations + weights * (2 * _LOW + _WIDE),
            edges=(in_forward + in_backward) / 2,
        )
        if layout.offload == "none":
            return part
        return self._offloaded(part, layout, (forward, backward), held)

    def _layer_embedding_head(self, layout: ParallelLayout, accumulates: bool) -> list[_Part]:
        key = (layout._replace(vpp=1, schedule=""), accumulates)
        if key not in self._parts:
            tallies = (self.mean_layer, self.tallies.embedding, self.tallies.head)
            self._parts[key] = [self._part(tally, layout, accumulates) for tally in tallies]
        return self._parts[key]

    def chunk_layers(self, layout: ParallelLayout) -> tuple[int, ...]:
        """How many layers each chunk of the pipeline gets."""
        if layout.pp == 1:
            return (len(self.tallies.layers),)
        alone = ParallelLayout(recompute=layout.recompute, keep=layout.keep)
        key = (layout.pp, layout.vpp, alone, layout.v_shape)
        if key not in self._chunk_layers:
            layer, embedding, head = self._layer_embedding_head(alone, False)
            mean_seconds = seconds_in(self.mean_layer) or 1
            layers = [seconds_in(tally) / mean_seconds for tally in self.tallies.layers]
            ends = (embedding.seconds / layer.seconds, head.seconds / layer.seconds)
            self._chunk_layers[key] = chunks_by_cost(layers, layout, *ends)
        return self._chunk_layers[key]

    def estimate(self, layout: ParallelLayout, micro_batches: int) -> Estimate:
        parts = self._layer_embedding_head(layout, micro_batches > 1)
        chunk_layers = self.chunk_layers(layout)
        stages = range(layout.pp)
        if layout.v_shape:
            stage_layers = [chunk_layers[stage] + chunk_layers[-1 - stage] for stage in stages]
            head_stage = 0
        else:
            stage_layers = [sum(chunk_layers[stage :: layout.pp]) for stage in stages]
            head_stage = layout.pp - 1
        seconds = self._step_seconds(layout, micro_batches, parts, stage_layers, head_stage)
        return Estimate(seconds, int(_peak_bytes(layout, micro_batches, parts, stage_layers, head_stage)))

    def _step_seconds(
        self, layout: ParallelLayout, micro_batches: int, parts: list[_Part], stage_layers: list[int], head_stage: int
    ) -> float:
        layer, embedding, head = parts
        hop = 0.0
        if layout.pp > 1:
            size = self.tallies.boundary * layout.micro_batch / layout.cp / layout.tp
            hop = self.cluster.seconds("send", size, (0, layout.devices // 2))
        overhead = layout.vpp * layer.edges
        if layout.vpp == 1:
            # With one chunk, a stage has nothing else to do while a tensor travels.
            overhead += 2 * hop
        busy = [count * layer.seconds + overhead for count in stage_layers]
        busy[0] += embedding.seconds
        busy[head_stage] += head.seconds
        bubble = (sum(busy) - max(busy)) / layout.vpp
        if layout.splits_backward:
            bubble *= _BUBBLE_LEFT
        # However the chunks interleave, a micro-batch goes through them one after the other.
        pipelined = max(micro_batches * max(busy) + bubble, sum(busy)) + 2 * layout.pp * hop
        update = max(stage_layers) * layer.update + (embedding.update + head.update) / min(layout.pp, 2)
        return max(pipelined, sum(busy)) + update


def _micro_batches_held(layout: ParallelLayout, stage: int) -> float:
    """How many a stage has in flight once the pipeline is full."""
    if layout.splits_backward:
        return layout.pp
    if layout.vpp == 1:
        return layout.pp - stage
    return (2 * (layout.pp - stage - 1) + (layout.vpp - 1) * layout.pp + 1) / layout.vpp


def _peak_bytes(
    layout: ParallelLayout, micro_batches: int, parts: Sequence[_Part], stage_layers: list[int], head_stage: int
) -> float:
    layer, embedding, head = parts
    peak = 0.0
    # The fullest stage is one of these three.
    for stage in {0, stage_layers.index(max(stage_layers)), layout.pp - 1}:
        held = stage_layers[stage] * (layer.state + min(_micro_batches_held(layout, stage), micro_batches) * layer.kept)
        working = layer.working
        for end, home in ((embedding, 0), (head, head_stage)):
            if home == stage:
                held += end.state
                working = max(working, end.working)
        peak = max(peak, held + working)
    return peak
