"""A rough price for any layout, in microseconds of CPU. It only decides which layouts are worth lowering."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.computing import Computing
from ...analysis.execution.order import Execution
from ...analysis.execution.storage import buffer_spec
from ...analysis.layers import Layer, layer_names
from ...dialects.opdef.operation import spec_of
from ...dialects.pd_op import FlashAttnOp
from ...dialects.pir import ExpertFfnOp
from ...dialects.pir.module import body_ops, inside, is_weight, name_of, programs_of
from ...transforms.dist_to_dense import lower
from ...transforms.recompute.segments import selectively_kept
from .layout import Layout
from .sampling import StandIns, crossing_bytes, layers_of, units_of, users_of_weights
from .stages import Price, cut_by_cost

# Estimates that only rank layouts, since every real price corrects them. `plan_search.py` checks the outcome.
# Without `sp`, tensor parallelism leaves the norms and residuals whole: about a third of a layer's elementwise work.
_UNSPLIT = 0.35
# Recompute skips a layer's last product, whose result backward does not read.
_RECOMPUTED = 0.85
# The share of a hidden collective's time that computing loses, at least.
_LEAST_CONTENTION = 0.25
# The weights' gradients, a third of the work, fill another third of a pipeline's bubble.
_BUBBLE_LEFT = 1 / 3
# The share of a tensor-parallel collective's time that chunks leave exposed, with their copies and contention.
_LEFT_BY_CHUNKS = 0.75
# Bytes for each weight: in bf16, in float32, and a float32 master with Adam's two moments.
_LOW, _WIDE, _STATE = 2, 4, 12
# Bytes of traffic for each weight. To accumulate is to read two float32 tensors and write one, and to widen is to read
# 16 bits and write 32. The update reads and writes the gradient and the state, takes the norm, and casts and clears.
_ACCUMULATING, _WIDENING = 3 * _WIDE, _LOW + _WIDE
_UPDATING = 2 * (_WIDE + _STATE) + _WIDE + (_WIDE + _LOW) + _WIDE


def _tallies(step: ModuleOp, layers: Sequence[Layer], cluster: Cluster, compiled: bool) -> dict[int, Counter[str]]:
    """For each unit of a forward and backward pass on one device: its seconds, bytes and weights, by kind."""
    computing = Computing(Execution(inside(programs_of(lower(step))[0])), compiled)
    units = units_of(computing.execution.ops, layers, layer_names(body_ops(step.body.block)))
    users = users_of_weights(computing.execution.ops, units)
    views, seconds, found = computing.views, computing.seconds(cluster, 0), defaultdict[int, Counter[str]](Counter)
    read = {views.owner(b) for op in computing.execution.ops if op.role == "backward" for b in views.read_by(op)}
    kept = selectively_kept([op for op in computing.execution.ops if op.role == "forward"])
    for op in (op for op in computing.execution.ops if not op.definition.is_plumbing and op.role != "optimize"):
        tally = found[min(users.get(name_of(op), [0])) if is_weight(op) else units[op][1]]
        if op in seconds:
            kind = "products" if op.definition.is_product else "others"
            tally.update({f"{op.role} {kind}": seconds[op] - cluster.rates.launch})
            tally.update({f"{op.role} launches": cluster.rates.launch})
            if op.role == "forward" and op not in kept:
                tally.update({"cheap": seconds[op]})
        if is_weight(op):
            tally.update(weights=spec_of(op.results[0]).size, tensors=1)
        elif op.role == "forward" and op.operand_values:
            sizes = {b: spec.nbytes for b in views.made_by(op) if b not in views.owners and (spec := buffer_spec(b))}
            tally["none"] += sum(size for buffer, size in sizes.items() if buffer in read)
            tally["selective"] += sum(sizes.values()) if op in kept else 0
        if isinstance(op, FlashAttnOp):
            tally["keys"] += spec_of(op.k).nbytes + spec_of(op.v).nbytes
        if isinstance(op, ExpertFfnOp):
            tally["routed"] += spec_of(op.x).nbytes
            tally["experts"] += sum(spec_of(weight).size for weight in (op.up, op.down) if weight)
    return found


def _seconds(tally: Counter[str]) -> float:
    return sum(value for key, value in tally.items() if key.startswith(("forward", "backward")))


def _times(tally: Counter[str], factor: float, but: Collection[str] = ()) -> Counter[str]:
    return Counter({key: value if key in but else value * factor for key, value in tally.items()})


def sketch_of(step: ModuleOp, stand_ins: StandIns, count: int, layout: Layout, cluster: Cluster) -> Sketch:
    """Of a step for one device. Without stand-ins, it counts as so many equal layers."""
    ops = body_ops(step.body.block)
    layers, is_shared = layers_of(ops), ("weights", "tensors", "experts", "forward launches", "backward launches")
    found = _tallies(step, layers, cluster, bool(layout.compiled))
    units = [_times(found[unit], 1 / layout.micro_batch, is_shared) for unit in range(2 * len(layers) + 1)]
    boundary = crossing_bytes(ops, units_of(ops, layers, layer_names(ops))) / layout.micro_batch
    if not stand_ins:
        return Sketch(cluster, boundary, [_times(sum(units, Counter()), 1 / count)] * count, Counter(), Counter())
    own = {layer: units[2 * index + 1] for index, layer in enumerate(layers)}
    return Sketch(cluster, boundary, [own[like] for _, like in stand_ins], sum(units[:-1:2], Counter()), units[-1])


class _Part(NamedTuple):
    seconds: float
    update: float
    state: float
    kept: float
    # What it holds while it runs, on top of what it keeps.
    working: float
    # The seconds of its communication that nothing hides at the ends of a chunk.
    edges: float


class _Shares(NamedTuple):
    """In sequences: those of a rank, and how much of them it does in products and in the other ops."""

    rows: float
    split: float
    loose: float


class Sketch:
    """The tallies are for one sequence. `boundary` is the bytes of what one layer hands to the next."""

    def __init__(self, cluster: Cluster, boundary: float, layers: Sequence[Counter[str]], *ends: Counter[str]) -> None:
        self.cluster, self.boundary, self.ends = cluster, boundary, ends
        self.layer = _times(sum(layers, Counter()), 1 / len(layers))
        self.relative = [_seconds(tally) / (_seconds(self.layer) or 1) for tally in layers]
        self._runs: dict[object, tuple[int, ...]] = {}
        self._parts: dict[object, list[_Part]] = {}

    def _gather(self, size: float, ranks: int, stride: int) -> float:
        """For a result of `size` bytes. A reduce-scatter takes as long, and an all-reduce twice that."""
        return self.cluster.seconds("all_gather", size * (ranks - 1) / ranks, range(0, ranks * stride, stride))

    def _passes(self, tally: Counter[str], plan: Layout, shares: _Shares, recompute: str) -> tuple[float, float]:
        """The seconds of forward and backward, with the collectives on activations."""
        forward, backward = (
            tally[f"{role} launches"]
            + tally[f"{role} products"] * shares.split
            + tally[f"{role} others"] * shares.loose
            for role in ("forward", "backward")
        )
        # A layer has two pairs of products. The embedding and the head have a quarter of those collectives each.
        activations = self._gather(self.boundary * shares.rows, plan.tp, 1) * (2 if tally is self.layer else 0.5)
        keys = self._gather(tally["keys"] * plan.micro_batch / plan.tp, plan.cp, plan.tp)
        experts = range(0, plan.ep * plan.cp * plan.tp, plan.cp * plan.tp)
        routes = self.cluster.seconds("all_to_all", tally["routed"] * shares.rows * (1 - 1 / plan.ep), experts)
        left = _LEFT_BY_CHUNKS if plan.tp_overlap else 1
        forward += 2 * left * activations + keys + 2 * routes
        # An input's gradient is reduced beside the weight's, and without recompute a gather starts early too.
        exposed, hidden = {"none": (1, 2), "selective": (2, 1), "full": (1, 1)}[recompute] if plan.sp else (0, 2)
        contention = max(self.cluster.rates.contention, _LEAST_CONTENTION)
        backward += (exposed * left + contention * hidden) * activations + keys + 2 * routes
        redone = {"none": 0, "selective": tally["cheap"] * shares.split + keys, "full": _RECOMPUTED * forward}
        return forward, backward + redone[recompute]

    def _kept(self, tally: Counter[str], plan: Layout, shares: _Shares, recompute: str) -> float:
        """The bytes that one micro-batch keeps for backward."""
        entry = self.boundary * (shares.split if plan.sp else shares.rows)
        if recompute == "none":
            return tally["none"] * shares.loose + tally["keys"] * shares.split * (plan.cp - 1)
        return tally["selective"] * shares.loose + entry if recompute == "selective" else entry

    def _part(self, tally: Counter[str], plan: Layout, is_merged: bool) -> _Part:
        rates, is_layer = self.cluster.rates, tally is self.layer
        recompute, rows = plan.recompute if is_layer else "none", plan.micro_batch / plan.cp
        split = rows / plan.tp
        shares = _Shares(rows, split, split if plan.sp or not is_layer else split + _UNSPLIT * (rows - split))
        forward, backward = self._passes(tally, plan, shares, recompute)

        # How many weights a rank works with, and for how many it holds the state, the gradient and the weight itself.
        replicas = plan.zero_group or plan.dp * plan.cp
        weights = (tally["weights"] - tally["experts"] * (1 - 1 / plan.ep)) / plan.tp
        shard = tally["weights"] / plan.tp / replicas
        state, gradients, held = (shard if plan.zero >= stage else weights for stage in (1, 2, 3))

        # These count in gathers of 16 bits. To scatter float32 gradients takes two, and to reduce them four.
        gather = tally["tensors"] * self._gather(_LOW * weights / (tally["tensors"] or 1), replicas, plan.tp)
        in_forward, in_backward, reducing, after_update = (
            count * gather for count in {0: (0, 0, 4, 0), 1: (0, 0, 2, 1), 2: (0, 2, 0, 1), 3: (1, 3, 0, 0)}[plan.zero]
        )
        if plan.zero_group:
            reducing += 2 * self._gather(_WIDE * shard, plan.dp * plan.cp // replicas, plan.tp * replicas)
        passes = (forward, in_forward), (backward, in_backward)
        seconds = sum(max(own + rates.contention * beside, beside) for own, beside in passes)
        is_wide = plan.accumulate == "f32"
        if is_merged:
            seconds += gradients * (_ACCUMULATING if is_wide else _ACCUMULATING / 2) / rates.memory_bandwidth
        else:
            # The gradients are then reduced in 16 bits.
            reducing /= 2
        reducing = max(reducing - backward, rates.contention * reducing)
        if plan.zero > 1:
            seconds += weights * _WIDENING / rates.memory_bandwidth
        gradient_size = _WIDE if (is_merged and is_wide) or plan.zero > 1 else _LOW
        return _Part(
            seconds=seconds,
            update=reducing + after_update + state * _UPDATING / rates.memory_bandwidth,
            state=held * _LOW + state * _STATE + gradients * gradient_size,
            kept=self._kept(tally, plan, shares, recompute),
            # Its activations again, and each weight gathered with its gradient in both widths.
            working=tally["none"] * shares.loose * (1 if is_layer else 2) + weights * (2 * _LOW + _WIDE),
            edges=(in_forward + in_backward) / 2,
        )

    def parts(self, layout: Layout, is_merged: bool) -> list[_Part]:
        """A layer, the embedding and the head."""
        key = layout._replace(vpp=1, schedule=""), is_merged
        if key not in self._parts:
            self._parts[key] = [self._part(tally, layout, is_merged) for tally in (self.layer, *self.ends)]
        return self._parts[key]

    def runs(self, layout: Layout) -> tuple[int, ...]:
        key = layout.pp, layout.vpp, layout.recompute, layout.v_shape
        if key not in self._runs:
            layer, *ends = self.parts(Layout(recompute=layout.recompute), False)
            self._runs[key] = cut_by_cost(self.relative, layout, *(end.seconds / layer.seconds for end in ends))
        return self._runs[key]

    def price(self, layout: Layout, runs: Sequence[float], micro_batches: int) -> Price:
        layer, embedding, head = self.parts(layout, micro_batches > 1)
        stages, chunks = layout.pp, layout.vpp
        v_shape, is_split = layout.v_shape, layout.splits_backward
        counts = [runs[s] + runs[-1 - s] if v_shape else sum(runs[s::stages]) for s in range(stages)]
        last = 0 if v_shape else stages - 1
        busy = [count * layer.seconds + chunks * layer.edges for count in counts]
        busy[0] += embedding.seconds
        busy[last] += head.seconds
        size = self.boundary * layout.micro_batch / layout.cp / layout.tp
        hop = self.cluster.seconds("send", size, (0, layout.stage_size * stages // 2)) if stages > 1 else 0
        if chunks == 1:
            # With one chunk, a stage has nothing else to do while a tensor travels.
            busy = [seconds + 2 * hop for seconds in busy]
        bubble = (sum(busy) - max(busy)) / chunks * (_BUBBLE_LEFT if is_split else 1)
        filled = micro_batches * max(busy) + bubble + 2 * stages * hop
        seconds = (
            max(filled, sum(busy)) + max(counts) * layer.update + (embedding.update + head.update) / min(stages, 2)
        )
        peak = 0.0
        for stage in {0, counts.index(max(counts)), stages - 1}:
            ahead = stages - stage if chunks == 1 else (2 * (stages - stage - 1) + (chunks - 1) * stages + 1) / chunks
            ahead = stages if is_split else ahead
            ends = [part for part, home in ((embedding, 0), (head, last)) if home == stage]
            layers = counts[stage] * (layer.state + min(ahead, micro_batches) * layer.kept)
            peak = max(peak, layers + sum(end.state for end in ends) + max(part.working for part in (layer, *ends)))
        return Price(seconds, int(peak))
