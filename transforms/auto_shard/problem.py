"""States the choice of placements for a forward program as a graph of options with costs.

A *junction*, such as a matrix product, may have its tensors resharded on the way in and out. The light ops
between junctions keep their operands' placements, which makes the problem small. Each op's cost includes its
gradient's, which is taken to be split as the op is. Repeated layers share their nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.kernels import op_seconds
from ...analysis.execution.views import is_view
from ...analysis.sharding.strategies import choices_behind, space_of
from ...analysis.slots import operand_slots, result_slots
from ...analysis.training import readers_of
from ...dialects.dist.mesh import Group, Mesh
from ...dialects.dist.placement import OpDistAttr, TensorDistAttr
from ...dialects.dist.tensors import Spec, wide
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pir.module import dist_attr_of, is_variable
from .model import CostModel
from .options import gradient_layout, is_regular, layouts, reshard_seconds, share_of_work, strategies, tile_bytes


class Cost(NamedTuple):
    seconds: float = 0
    # Bytes held all the time, at the end of the forward pass only, and at the end of backward only.
    state: float = 0
    activations: float = 0
    gradients: float = 0


@dataclass(eq=False)
class Decision:
    options: list[Any]
    costs: list[Cost]
    count: int = 0


class Side(NamedTuple):
    """One end of an edge: for each option of the node, what it means for the tensor."""

    node: Decision
    states: tuple[Any, ...]


@dataclass(eq=False)
class Edge:
    """Without a `cost` for each pair of states, the two must be equal. A pair whose cost is None is ruled out."""

    source: Side
    target: Side
    cost: Callable[[Any, Any], Cost | None] | None
    count: int = 0


@dataclass
class Problem:
    nodes: dict[Hashable, Decision] = field(default_factory=dict)
    edges: dict[Hashable, Edge] = field(default_factory=dict)
    node_of: dict[Op, Decision] = field(default_factory=dict)
    # For a junction's result, the node that places it for its users.
    landing_of: dict[SSAValue, Decision] = field(default_factory=dict)
    junctions: set[Op] = field(default_factory=set)


class _Statement:
    def __init__(self, model: CostModel, mesh: Mesh, cluster: Cluster) -> None:
        self.model, self.mesh, self.cluster = model, mesh, cluster
        self.problem = Problem(junctions=model.junctions)
        # For each value, the layouts in which its users find it.
        self.sources: dict[SSAValue, Side] = {}
        self.shared_uses: dict[SSAValue, Side] = {}
        self.kept = {
            v for op in model.ops for v in model.saved[op] if op not in model.junctions or v in result_slots(op)
        }
        for op in model.ops:
            self.add(op)

    def seconds(self, spec: Spec, src: TensorDistAttr, dst: TensorDistAttr) -> float:
        return reshard_seconds(self.cluster, spec, src, dst)

    def node(self, key: Hashable, make: Callable[[], Decision]) -> Decision:
        node = self.problem.nodes.get(key) or self.problem.nodes.setdefault(key, make())
        node.count += 1
        return node

    def connect(
        self, source: Side, target: Side, cost: Callable[[Any, Any], Cost | None] | None = None, *facts: Hashable
    ) -> None:
        self.problem.edges.setdefault((source, target, *facts), Edge(source, target, cost)).count += 1

    def op_node(self, op: Op) -> Decision:
        space, mesh, given = space_of(op), self.mesh, dist_attr_of(op)
        rows = strategies(space, mesh)
        if op.definition.is_reshard:
            target = spec_of(op.results[0]).placed.reduced
            return Decision([((), OpDistAttr(mesh, (target,), (target,)))], [Cost()])
        if given is not None and given.is_complete:
            rows = [choices_behind(space, given) or rows[0]]
        operands, results, active = operand_slots(op), result_slots(op), self.model.active
        passes = 1 + sum(value in active for value in operands)
        whole = 0.0 if is_view(op) else op_seconds(space.call, self.cluster)
        options, costs = [(row, space.annotation(row, mesh)) for row in rows], []
        for row, annotation in options:
            seconds = passes * whole * share_of_work(space, row, mesh)
            if exchanged := space.exchange_bytes(row, annotation):
                group = Group(
                    mesh, tuple(axis for axis, choice in enumerate(row) if choice.factor in space.rule.exchanged)
                )
                seconds += 2 * self.cluster.seconds("all_reduce", exchanged / 2, group)
            held = 0
            if op not in self.model.junctions:
                for value, dist in ((v, d) for v, d in zip(results, annotation.results) if d):
                    stays = all(user.definition.publishes for user in readers_of(value)) and spec_of(value).size == 1
                    seconds += 0 if stays else self.seconds(spec_of(value).plain, dist, dist.reduced)
                    held += tile_bytes(spec_of(value), dist) if value in self.kept else 0
                for slot, value in enumerate(operands):
                    if value in active and not producer(value).definition.declares:
                        gradient = gradient_layout(row, slot, mesh)
                        seconds += self.seconds(spec_of(value).plain, gradient, gradient.reduced)
            costs.append(Cost(seconds, activations=held))
        return Decision(options, costs)

    def layout_node(self, value: SSAValue) -> Decision:
        spec, maker = spec_of(value), producer(value)
        options = [spec.dist] if spec.dist else layouts(spec, self.mesh)
        tiles = [tile_bytes(spec, dist) for dist in options]
        if not is_variable(maker):
            return Decision(options, [Cost(activations=size if value in self.kept else 0) for size in tiles])
        factor, is_trained = self.model.state_bytes(value) / max(spec.itemsize, 1), value in self.model.active
        # The update reads and writes all of a weight's state.
        seconds = max(2 * factor / self.cluster.rates.memory_bandwidth, 12 / max(spec.itemsize, 1) / self.cluster.flops)
        update = seconds if is_trained else 0
        return Decision(
            options, [Cost(update * size, state=factor * size, gradients=size if is_trained else 0) for size in tiles]
        )

    def add(self, op: Op) -> None:
        model, key = self.model, self.model.classes[op]
        node = self.problem.node_of[op] = self.node(key, lambda: self.op_node(op))
        for slot, (value, about) in enumerate(zip(operand_slots(op), space_of(op).operands)):
            if value in model.varying and about.spec and not about.port.shape_only:
                if value not in self.sources:
                    declared = self.node(
                        (key, "declared", slot, value in model.active, is_variable(producer(value))),
                        lambda value=value: self.layout_node(value),
                    )
                    self.problem.node_of[producer(value)] = declared
                    self.sources[value] = Side(declared, tuple(declared.options))
                self.use(value, op, node, slot)
        for index, value in enumerate(result_slots(op)):
            if spec_of(value) is not None:
                self.sources[value] = self.result(
                    value, op, Side(node, tuple(a.results[index] for _, a in node.options)), index
                )

    def result(self, value: SSAValue, op: Op, yielded: Side, index: int) -> Side:
        if op not in self.model.junctions:
            return Side(yielded.node, tuple(dist.reduced for dist in yielded.states))
        spec, is_active = spec_of(value).plain, value in self.model.active
        landing = self.problem.landing_of[value] = self.node(
            (self.model.classes[op], "landing", index), lambda: self.layout_node(value)
        )

        is_free = len(yielded.states) > 1 and len(landing.options) > 1

        def cost(src: TensorDistAttr, dst: TensorDistAttr) -> Cost | None:
            if is_free and not is_regular(src.reduced, dst):
                return None
            backward = self.seconds(spec, dst.reduced, src.reduced) if is_active else 0
            return Cost(self.seconds(spec, src, dst) + backward)

        self.connect(yielded, Side(landing, tuple(landing.options)), cost, is_active)
        return Side(landing, tuple(dist.reduced for dist in landing.options))

    def use(self, value: SSAValue, op: Op, node: Decision, slot: int) -> None:
        model, source, maker = self.model, self.sources[value], producer(value)
        if op not in model.junctions and not maker.definition.declares:
            self.connect(source, Side(node, tuple(annotation.operands[slot] for _, annotation in node.options)))
            return
        needs = (
            (a.operands[slot].reduced, gradient_layout(row, slot, self.mesh) if row else a.operands[slot])
            for row, a in node.options
        )
        target, spec = Side(node, tuple(needs)), spec_of(value).plain
        is_weight, is_active, is_saved, is_kept = (
            is_variable(maker),
            value in model.active,
            value in model.saved[op],
            value in self.kept,
        )
        if op.definition.is_product and len(node.options) > 1 and not maker.definition.declares:
            # Products that read one tensor, as q, k and v do, share its gather and the reduction of its gradient.
            first = self.shared_uses.setdefault(value, target)
            if first is not target:
                self.connect(first, target)
                return

        is_free = len(source.states) > 1 and len(target.states) > 1
        gradient = spec.with_dtype(wide(spec.dtype)) if is_weight else spec

        def cost(src: TensorDistAttr, need: tuple[TensorDistAttr, TensorDistAttr]) -> Cost | None:
            if is_free and not is_regular(src, need[0]):
                return None
            seconds = self.seconds(spec, src, need[0]) * (2 if is_weight and is_saved else 1)
            held = is_saved and not is_weight and (need[0] is not src or not is_kept)
            seconds += self.seconds(gradient, need[1], src.reduced) if is_active else 0
            return Cost(seconds, activations=tile_bytes(spec, need[0]) if held else 0)

        self.connect(source, target, cost, spec, is_weight, is_active, is_saved, is_kept)


def state_problem(model: CostModel, mesh: Mesh, cluster: Cluster) -> Problem:
    return _Statement(model, mesh, cluster).problem
