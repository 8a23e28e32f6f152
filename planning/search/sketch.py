"""A rough price for any layout, in microseconds of CPU. It only decides which layouts are worth lowering."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.computing import Computing
from ...analysis.execution.order import Execution
from ...analysis.execution.storage import buffer_spec
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.pd_op import FlashAttnOp
from ...dialects.pir import ExpertFfnOp
from ...dialects.pir.module import inside, is_weight, programs_of
from ...transforms.dist_to_dense import lower
from ...transforms.recompute.segments import selectively_kept
from .layout import Layout
from .stages import Price

# The share of the elementwise work and of the kept bytes that tensor parallelism leaves whole, without `sp`.
_UNSPLIT = 0.35
# Bytes of memory traffic for each weight: to accumulate its gradient, and to clip and update it.
_ACCUMULATING, _UPDATING = 12, 56


def tallies(step: ModuleOp, cluster: Cluster, compiled: bool, part_of: Callable[[Op], str]) -> dict[str, Counter[str]]:
    """For each part of a forward and backward pass on one device: its seconds, bytes and weights, by kind."""
    computing = Computing(Execution(inside(programs_of(lower(step))[0])), compiled)
    views, seconds, found = computing.views, computing.seconds(cluster, 0), dict[str, Counter[str]]()
    read = {views.owner(b) for op in computing.execution.ops if op.role == "backward" for b in views.read_by(op)}
    kept = selectively_kept([op for op in computing.execution.ops if op.role == "forward"])
    for op in (op for op in computing.execution.ops if not op.definition.is_plumbing):
        tally: Counter[str] = found.setdefault(part_of(op), Counter())
        if op in seconds:
            is_product = op.definition.is_product
            tally.update({f"{op.role} {'products' if is_product else 'others'}": seconds[op] - cluster.rates.launch})
            tally.update(
                {
                    f"{op.role} launches": cluster.rates.launch,
                    "cheap": seconds[op] * (op.role == "forward" and op not in kept),
                }
            )
        if is_weight(op):
            tally.update(weights=spec_of(op.results[0]).size, tensors=1)
        elif op.role == "forward" and op.operand_values:
            sizes = {b: spec.nbytes for b in views.made_by(op) if b not in views.owners and (spec := buffer_spec(b))}
            tally["none"] += sum(size for buffer, size in sizes.items() if buffer in read)
            tally["selective"] += sum(sizes.values()) * (op in kept)
        if isinstance(op, FlashAttnOp):
            tally["keys"] += spec_of(op.k).nbytes + spec_of(op.v).nbytes
        if isinstance(op, ExpertFfnOp):
            tally["routed"] += spec_of(op.x).nbytes
            tally["experts"] += sum(spec_of(weight).size for weight in (op.up, op.down) if weight)
    return found


class _Part(NamedTuple):
    seconds: float
    update: float
    state: float
    kept: float
    # What it holds while it runs, on top of what it keeps.
    working: float
    # The seconds of its communication that nothing hides at the ends of a chunk.
    edges: float


class Sketch:
    """The tallies are for one sequence. `boundary` is the bytes of what one layer hands to the next."""

    def __init__(self, cluster: Cluster, boundary: float, layer: Counter[str], *ends: Counter[str]) -> None:
        self.cluster, self.boundary, self.layer, self.ends = cluster, boundary, layer, ends
        self._parts: dict[object, list[_Part]] = {}

    def _gather(self, size: float, ranks: int, stride: int) -> float:
        """For a result of `size` bytes. A reduce-scatter takes as long, and an all-reduce twice that."""
        return self.cluster.seconds("all_gather", size * (ranks - 1) / ranks, range(0, ranks * stride, stride))

    def _part(self, tally: Counter[str], plan: Layout, is_merged: bool) -> _Part:
        rates, is_layer = self.cluster.rates, tally is self.layer
        recompute, rows = plan.recompute if is_layer else "none", plan.micro_batch / plan.cp
        share = rows / plan.tp
        loose = share if plan.sp or not is_layer else share + _UNSPLIT * (rows - share)
        forward, backward = (
            tally[f"{role} launches"] + tally[f"{role} products"] * share + tally[f"{role} others"] * loose
            for role in ("forward", "backward")
        )
        activations = self._gather(self.boundary * rows, plan.tp, 1) * (2 if is_layer else 0.5)
        keys = self._gather(tally["keys"] * plan.micro_batch / plan.tp, plan.cp, plan.tp)
        experts = range(0, plan.ep * plan.cp * plan.tp, plan.cp * plan.tp)
        routes = self.cluster.seconds("all_to_all", tally["routed"] * rows * (1 - 1 / plan.ep), experts)
        forward += 2 * activations + keys + 2 * routes
        # An input's gradient is reduced beside the weight's, and without recompute a gather starts early too.
        exposed = plan.sp * (1 + (recompute == "selective"))
        hidden = 2 - plan.sp + plan.sp * (recompute == "none")
        backward += (exposed + max(rates.contention, 0.25) * hidden) * activations + keys + 3 * routes
        backward += {"none": 0, "selective": tally["cheap"] * share + keys, "full": 0.85 * forward}[recompute]
        replicas = plan.dp * plan.cp
        weights = (tally["weights"] - tally["experts"] * (1 - 1 / plan.ep)) / plan.tp
        shard = tally["weights"] / plan.tp / replicas
        state, gradients, held = (shard if plan.zero >= stage else weights for stage in (1, 2, 3))
        gather = tally["tensors"] * self._gather(2 * weights / (tally["tensors"] or 1), replicas, plan.tp)
        beside = (gather * (plan.zero == 3), gather * (plan.zero == 3) + 2 * gather * (plan.zero > 1))
        seconds = sum(max(own + rates.contention * other, other) for own, other in zip((forward, backward), beside))
        accumulating = is_merged * _ACCUMULATING / (1 if plan.accumulate == "f32" else 2)
        seconds += (accumulating * gradients + 6 * weights * (plan.zero > 1)) / rates.memory_bandwidth
        reducing = gather * {0: 4, 1: 2}.get(plan.zero, 0)
        update = reducing if is_merged else max(reducing / 2 - backward, rates.contention * reducing / 2)
        update += gather * (plan.zero in (1, 2)) + _UPDATING * state / rates.memory_bandwidth
        entry = self.boundary * (share if plan.sp else rows)
        kept = {"none": tally["none"] * loose, "selective": tally["selective"] * loose + entry, "full": entry}[
            recompute
        ]
        kept += tally["keys"] * share * (plan.cp - 1) * (recompute == "none")
        working = tally["none"] * loose * (1 if is_layer else 2) + 8 * weights
        return _Part(
            seconds,
            update,
            2 * held + 12 * state + (4 if (is_merged and plan.accumulate == "f32") or plan.zero > 1 else 2) * gradients,
            kept,
            working,
            sum(beside) / 2,
        )

    def parts(self, layout: Layout, is_merged: bool) -> list[_Part]:
        """A layer, the embedding and the head."""
        key = layout._replace(vpp=1), is_merged
        if key not in self._parts:
            self._parts[key] = [self._part(tally, layout, is_merged) for tally in (self.layer, *self.ends)]
        return self._parts[key]

    def ends_in_layers(self, recompute: str) -> tuple[float, ...]:
        """What the embedding and the head cost."""
        layer, *ends = self.parts(Layout(recompute=recompute), False)
        return tuple(round(end.seconds / layer.seconds, 2) for end in ends)

    def price(self, layout: Layout, runs: Sequence[float], micro_batches: int) -> Price:
        layer, embedding, head = self.parts(layout, micro_batches > 1)
        stages, chunks = layout.pp, layout.vpp
        counts = [sum(runs[stage::stages]) for stage in range(stages)]
        busy = [count * layer.seconds + chunks * layer.edges for count in counts]
        busy[0] += embedding.seconds
        busy[-1] += head.seconds
        size = self.boundary * layout.micro_batch / layout.cp / layout.tp
        hop = self.cluster.seconds("send", size, (0, layout.stage_size * stages // 2)) if stages > 1 else 0
        busy = [seconds + 2 * hop * (chunks == 1) for seconds in busy]
        filled = micro_batches * max(busy) + (sum(busy) - max(busy)) / chunks + 2 * stages * hop
        seconds = (
            max(filled, sum(busy)) + max(counts) * layer.update + (embedding.update + head.update) / min(stages, 2)
        )
        peak = 0.0
        for stage in {0, counts.index(max(counts)), stages - 1}:
            ahead = stages - stage if chunks == 1 else (2 * (stages - stage - 1) + (chunks - 1) * stages + 1) / chunks
            ends = [embedding] * (stage == 0) + [head] * (stage == stages - 1)
            layers = counts[stage] * (layer.state + min(ahead, micro_batches) * layer.kept)
            peak = max(peak, layers + sum(end.state for end in ends) + max(part.working for part in (layer, *ends)))
        return Price(seconds, int(peak))
