"""Completes the placements of a program: a sweep forwards that follows operands, then one back that follows users."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from ...analysis.recomputation import originals_of
from ...analysis.sharding.reshard_plan import reshard_bytes
from ...analysis.sharding.strategies import Space, choices_behind, space_of
from ...analysis.slots import operand_slots, result_slots
from ...core.caching import bounded_cache
from ...core.diagnostics import PirError, warn
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import REPLICATE, OpDistAttr, Partial, TensorDistAttr, splitting_axes
from ...dialects.opdef.operation import Op, retype, spec_of
from ...dialects.pir.cuts import cut_of
from ...dialects.pir.module import dist_attr_of, is_variable
from ..editing.normal_form import refresh_list_types
from .choosing import (
    Dists,
    OperandState,
    ResultNeeds,
    Strategy,
    choose_backward,
    choose_forward,
    serving_bytes,
    share_rows,
)
from .regions import carried_by, is_edge, most_split, targets_of

Edges = Mapping[SSAValue, TensorDistAttr]
_FREE = OperandState((), False)
# An op with one of these talks to certain ranks, which its placements do not say.
_COMMUNICATION = ("ring_id", "rank", "nranks", "peer", "root", "root_id")


def _dist(value: SSAValue) -> TensorDistAttr | None:
    spec = spec_of(value)
    return spec and spec.dist


def _closed(value: SSAValue, like: TensorDistAttr) -> TensorDistAttr:
    """The placements that the value's type fixes, and `like`'s where it fixes none."""
    own = _dist(value)
    if own is None:
        return like
    return own.closed_like(like)


@bounded_cache
def _completed(space: Space, annotation: OpDistAttr) -> OpDistAttr | None:
    """The annotation with its shape-only operands filled in, or None if the op's rule does not allow it."""
    if not space.has_rule:
        sides = zip((*space.operands, *space.results), (*annotation.operands, *annotation.results))
        return annotation if all(dist or not slot.spec for slot, dist in sides) else None
    choices = choices_behind(space, annotation)
    if choices is None:
        return None
    derived = space.annotation(choices, annotation.mesh)

    def merged(slots: Sequence, given: Sequence, ours: Sequence) -> tuple[TensorDistAttr | None, ...]:
        return tuple(
            b if s.port.shape_only or not s.spec else a.for_rank(s.spec.ndim) for s, a, b in zip(slots, given, ours)
        )

    operands = merged(space.operands, annotation.operands, derived.operands)
    results = merged(space.results, annotation.results, derived.results)
    return OpDistAttr(annotation.mesh, operands, results, annotation.chunk_id)


class Node:
    """An op, with its tensors flattened. `fixed` is the annotation that it keeps, if it has a valid one."""

    __slots__ = ("fixed", "mesh", "op", "operands", "original", "result_needs", "results", "space")

    def __init__(self, op: Op, mesh: Mesh) -> None:
        self.op, self.mesh, self.space = op, mesh, space_of(op)
        self.operands, self.results = operand_slots(op), result_slots(op)
        self.result_needs: tuple[ResultNeeds, ...] = ()
        self.fixed = self._given_annotation()
        # For a recomputed op, the one that it repeats. Only the same strategy gives the same rounding.
        self.original: Node | None = None

    def _given_annotation(self) -> OpDistAttr | None:
        op, definition, annotation = self.op, self.op.definition, dist_attr_of(self.op)
        complete = annotation if annotation is not None and annotation.is_complete else None
        if definition.declares or definition.is_reshard:
            dist = _dist(self.results[0]) or (complete.results[0] if complete and complete.results else None)
            if dist is None or dist.is_open:
                return None
            operands = (dist,) if definition.is_reshard else ()
            return OpDistAttr(dist.mesh, operands, (dist,), annotation.chunk_id if annotation else -1)
        if is_edge(op):
            return None
        if definition.cuts_mesh:
            cut_of(op)
            return complete
        if definition.dialect == "dist" and not definition.is_known:
            raise PirError(f"{op.name} is unknown, so what each rank holds after it is too", op)
        named = [name for name in _COMMUNICATION if name in op.attributes or name in op.properties]
        if named and not definition.is_known and op.attr("ring_id") != -1:
            message = f"{op.name} is unknown, and its '{named[0]}' would be right for one rank at most"
            raise PirError(message, op, "define the op, or write its communication as a dist.reshard")
        if complete is None or definition.spans_meshes:
            if not self.space.has_rule and op.operand_values:
                warn(f"{op.name} is unknown and has no op_dist_attr, so its operands are replicated", op)
            return None
        fixed = _completed(self.space, complete)
        if fixed is None:
            message = f"{op.name} would not give the right result with the placements in its op_dist_attr"
            warn(f"{message}, so they are derived afresh", op)
        return fixed


def _look_ahead(nodes: Sequence[Node]) -> set[SSAValue]:
    """Tells each node what its results are needed as, and returns the values that some user needs reduced."""
    passed_on: dict[SSAValue, float] = {}
    needed_whole: set[SSAValue] = set()
    for node in reversed(nodes):
        sizes = [spec.nbytes if (spec := spec_of(result)) else 0 for result in node.results]
        settled = [n if r in needed_whole else min(n, passed_on.get(r, 0)) for r, n in zip(node.results, sizes)]
        pins = [None if i in node.space.aliases else _dist(result) for i, result in enumerate(node.results)]
        node.result_needs = tuple(ResultNeeds(pin, s / n if n else 0) for pin, s, n in zip(pins, settled, sizes))
        linear = _linear_slots(node.space)
        for index, value in enumerate(node.operands):
            fixed = node.fixed.operands[index] if node.fixed else None
            if fixed:
                stays = bool(fixed.partial_status)
            elif node.op.definition.publishes:
                stays = spec_of(value).size == 1
            else:
                stays = index in linear and all(not pin or pin.partial_status for pin in pins)
            if stays:
                # An accumulator is reduced too, if only once for several micro-batches.
                stored = sum(sizes) / 2 if node.op.role == "backward" and node.space.aliases else 0
                passed_on[value] = passed_on.get(value, 0) + sum(settled) + stored
            elif not node.space.operands[index].port.shape_only:
                needed_whole.add(value)
    return needed_whole


@bounded_cache
def _linear_slots(space: Space) -> set[int]:
    kinds = map(Partial, space.rule.carries)
    return {i for kind in kinds for choice in space.passing(kind) for i, p in enumerate(choice.operands) if p is kind}


def _batch_axes(nodes: Sequence[Node]) -> dict[Mesh, tuple[int, ...]]:
    """The axes along which the user has split the first dimension of a feed."""
    feeds = (node for node in nodes if node.op.definition.declares and node.fixed and not is_variable(node.op))
    dists = filter(None, (_dist(node.results[0]) for node in feeds))
    return {dist.mesh: axes for dist in dists if (axes := splitting_axes(dist.placements, 0))}


class _Sweep:
    def __init__(self, nodes: Sequence[Node], needed_whole: set[SSAValue], cautious: bool, edges: Edges) -> None:
        # For the results of `if` and `while`: their placements, and those of their sources.
        self.edges, self.sources = dict(edges), dict[SSAValue, list[TensorDistAttr]]()
        self.nodes, self.needed_whole, self.cautious = nodes, needed_whole, cautious
        self.annotations: dict[Node, OpDistAttr] = {}
        self.strategies: dict[Node, Strategy] = {}
        self.held: dict[SSAValue, TensorDistAttr] = {}
        self.operand_states: dict[SSAValue, OperandState] = {}
        # For each value, what each of its users needs.
        self.demands: dict[SSAValue, dict[tuple[Node, int], TensorDistAttr]] = {}
        self.free: dict[SSAValue, Node] = {}
        self.caution_matters = False
        self.batch_axes = _batch_axes(nodes)
        for node in nodes:
            self._forward(node)
        for node in reversed(nodes):
            self._backward(node)
        self.annotations |= {
            node: self.annotations[node.original] for node in nodes if node.original and not node.fixed
        }

    def _forward(self, node: Node) -> None:
        definition = node.op.definition
        if definition.declares and node.fixed is None:
            self.free[node.results[0]] = node
            partly_given = tuple(filter(None, [_dist(node.results[0])]))
            self.operand_states[node.results[0]] = OperandState(partly_given, is_variable(node.op))
            return
        annotation = self.annotations[node] = node.fixed or self._choose(node)
        needs = (self._short_of_partial(node, annotation),) if definition.is_reshard else annotation.operands
        for index, (slot, value, needed) in enumerate(zip(node.space.operands, node.operands, needs)):
            if needed is not None and not slot.port.shape_only:
                self._demand(node, index, value, needed)
        for result, need, yielded in zip(node.results, node.result_needs, annotation.results):
            if yielded is not None:
                self.held[result] = yielded
                copies = (need.pinned.closed_like(yielded), yielded) if need.pinned else (yielded,)
                self.operand_states[result] = OperandState(self._with_reduced(result, copies), is_variable(node.op))
        for argument, result in carried_by(node.op) if node.op.regions else ():
            self.held[argument], self.operand_states[argument] = self.held[result], self.operand_states[result]
        if definition.is_reshard:
            # A user may read what a reshard reads instead.
            earlier = () if node.op.flag("anchored") else self.operand_states[node.operands[0]].copies
            copies = (*needs, *self.operand_states[node.results[0]].copies, *earlier)
            self.operand_states[node.results[0]] = OperandState(tuple(dict.fromkeys(filter(None, copies))), False)

    def _with_reduced(self, value: SSAValue, copies: Dists) -> Dists:
        """A partial that some user needs reduced will be, so the others get that copy for nothing."""
        return (*copies, copies[0].reduced) if copies[0].partial_status and value in self.needed_whole else copies

    def _short_of_partial(self, node: Node, annotation: OpDistAttr) -> TensorDistAttr:
        """A reshard's target, without making anything partial: its users would only have to reduce that again."""
        target = annotation.results[0]
        assert target is not None
        copies = self.operand_states[node.operands[0]].copies
        for axis in target.partial_status:
            if (
                not copies
                or copies[0].mesh.shape != target.mesh.shape
                or copies[0].placements[axis] is not target.placements[axis]
            ):
                target = target.with_axis(axis, REPLICATE)
        return target

    def _demand(self, node: Node, index: int, value: SSAValue, needed: TensorDistAttr) -> None:
        self.demands.setdefault(value, {})[node, index] = needed
        state, written = self.operand_states[value], node.space.operands[index].written
        if state.copies and state.copies[0].is_open:
            self.held[value] = state.copies[0].closed_like(needed)
            state = OperandState((self.held[value],), state.is_variable)
        if not state.copies:
            # Only an accumulator is worth storing as a partial.
            first = needed if written and state.is_variable else needed.reduced
            mesh = self.free[value].mesh
            self.held[value] = first if first.mesh is mesh else TensorDistAttr.replicated(mesh)
            state = OperandState((self.held[value],), state.is_variable)
        if written and not state.is_variable:
            state = OperandState((needed,), False)
        elif needed not in state.copies:
            state = OperandState((*state.copies, needed), state.is_variable)
        self.operand_states[value] = state

    def _choose(self, node: Node) -> OpDistAttr:
        if node.original:
            return self.annotations[node.original]
        definition = node.op.definition
        operand_states = tuple(self.operand_states.get(value, _FREE) for value in node.operands)
        if is_edge(node.op):
            return self._across_edge(node, operand_states)
        if definition.spans_meshes:
            return _spanning(node, operand_states)
        if definition.is_reshard:
            target = spec_of(node.results[0]).placed.closed_like(next(iter(operand_states[0].copies), None))
            return OpDistAttr(target.mesh, (target,), (target,))
        if definition.publishes and not node.results and operand_states[0].copies:
            # A scalar such as the loss may stay partial: whoever reads it can add up a few numbers.
            own = operand_states[0].copies[0].closed_like(None)
            needed = _closed(node.operands[0], own if spec_of(node.operands[0]).size == 1 else own.reduced)
            return OpDistAttr(needed.mesh, (needed,))
        strategy = choose_forward(node.space, node.mesh, operand_states, node.result_needs, self.cautious)
        if not self.caution_matters:
            self.caution_matters = strategy != choose_forward(
                node.space, node.mesh, operand_states, node.result_needs, True
            )
        if node.op.role == "forward" and node.op.definition.is_product:
            strategy = share_rows(node.space, strategy, operand_states, self.batch_axes.get(node.mesh, ()))
        self.strategies[node] = strategy
        return strategy.annotation

    def _across_edge(self, node: Node, operand_states: Sequence[OperandState]) -> OpDistAttr:
        whole, needs = TensorDistAttr.replicated(node.mesh), list[TensorDistAttr]()
        for state, target in zip(operand_states, targets_of(node.op)):
            if target is None:
                needs.append(whole)
                continue
            own = state.copies[0].reduced.closed_like(None) if state.copies else whole
            own = own if set(own.mesh.ranks) <= set(node.mesh.ranks) else whole
            self.sources.setdefault(target, []).append(own)
            needs.append(self.edges.setdefault(target, _closed(target, own)))
        return OpDistAttr(node.mesh, tuple(needs), tuple(self.edges[result] for result in node.results))

    def better_edges(self) -> Edges:
        return {value: _closed(value, most_split([self.edges[value], *own])) for value, own in self.sources.items()}

    def _wanted(self, value: SSAValue, skip: Node | None = None) -> Dists:
        return tuple(dict.fromkeys(d for (user, _), d in self.demands.get(value, {}).items() if user is not skip))

    def _backward(self, node: Node) -> None:
        if node.op.definition.declares and node.fixed is None:
            self._place_declaration(node)
            return
        if node.op.definition.is_reshard and node.fixed is None:
            self._close_reshard(node)
            return
        current = self.strategies.get(node)
        if (
            current is None
            or node.space.aliases
            or (node.space.rule.keeps_partial and any(c.partial for c in current.choices))
        ):
            return
        if node.op.role == "backward" and any(
            user.op.flag("anchored") for r in node.results for user, _ in self.demands.get(r, ())
        ):
            # ZeRO shards a gradient once it is made. It does not ask for the batch to be gathered instead.
            return
        demands = tuple(map(self._demands_on, node.results, node.result_needs))
        if all(not wanted or wanted == (yielded,) for wanted, yielded in zip(demands, current.annotation.results)):
            return
        sources = tuple(self._sources(value, node) for value in node.operands)
        better = choose_backward(node.space, current, sources, demands)
        self.strategies[node], self.annotations[node] = better, better.annotation
        self.held.update((r, yielded) for r, yielded in zip(node.results, better.annotation.results) if yielded)
        for index, (value, needed) in enumerate(zip(node.operands, better.annotation.operands)):
            if needed is not None and (node, index) in self.demands.get(value, ()):
                self.demands[value][node, index] = needed

    def _demands_on(self, result: SSAValue, need: ResultNeeds) -> Dists:
        if need.pinned is None:
            return self._wanted(result)
        return (need.pinned.closed_like(next(iter(self._wanted(result)), self.held.get(result))),)

    def _sources(self, value: SSAValue, user: Node) -> Dists:
        if value in self.free:
            return tuple(filter(None, [_dist(value)]))
        if value in self.held:
            return self.held[value], *self._wanted(value, user)
        return ()

    def _close_reshard(self, node: Node) -> None:
        """An open axis passes on what the users want."""
        result = node.results[0]
        (target,) = self._demands_on(result, node.result_needs[0])
        self.held[result] = target
        self.annotations[node] = OpDistAttr(target.mesh, (target,), (target,))
        self.demands[node.operands[0]][node, 0] = self._short_of_partial(node, self.annotations[node])

    def _place_declaration(self, node: Node) -> None:
        """An input or variable that the user did not place takes what suits its users."""
        value = node.results[0]
        uses, wanted, spec = self.demands.get(value, {}), self._wanted(value), spec_of(value)
        written = [d for (user, index), d in uses.items() if user.space.operands[index].written]
        written = written if is_variable(node.op) else []
        here = [dist for dist in wanted if dist.mesh is node.mesh]
        options = [dist for dist in written if dist.mesh is node.mesh] + [dist.reduced for dist in here]
        shared = zip(*(dist.reduced.placements for dist in here)) if here else [(REPLICATE,)] * node.mesh.ndim
        options.append(TensorDistAttr(node.mesh, tuple(ps[0] if len(set(ps)) == 1 else REPLICATE for ps in shared)))
        options = [_closed(value, option) for option in options]
        self.held[value] = best = min(
            options, key=lambda d: serving_bytes(spec, d, wanted) + sum(reshard_bytes(spec, w, d) for w in written)
        )
        self.annotations[node] = OpDistAttr(node.mesh, (), (best,))

    def total_bytes(self) -> float:
        total = sum(serving_bytes(spec_of(v).plain, held, self._wanted(v)) for v, held in self.held.items())
        return total + sum(node.space.exchange_bytes(*strategy) for node, strategy in self.strategies.items())


def _spanning(node: Node, operand_states: Sequence[OperandState]) -> OpDistAttr:
    """Each list member stays where it is. What the op concludes from them is partial over all their ranks."""
    whole, space = TensorDistAttr.replicated(node.mesh), node.space
    operands = [
        slot.spec and (state.copies[0].reduced.closed_like(None) if slot.port.is_list and state.copies else whole)
        for slot, state in zip(space.operands, operand_states)
    ]
    members = [dist for dist in operands if dist]
    if any(rank not in node.mesh for mesh in {dist.mesh for dist in members} for rank in mesh.ranks):
        raise PirError(f"{node.op.name} runs on {node.mesh}, which does not hold all of its list", node.op)
    differs = [
        any(d.mesh is not node.mesh or d.placements[a] is not REPLICATE for d in members) for a in range(node.mesh.ndim)
    ]
    verdict = TensorDistAttr(node.mesh, tuple(Partial(space.rule.reduce) if d else REPLICATE for d in differs))
    results = [
        slot.spec and (operands[space.aliases[i]] if i in space.aliases else verdict)
        for i, slot in enumerate(space.results)
    ]
    return OpDistAttr(node.mesh, tuple(operands), tuple(results))


def make_nodes(ops: Sequence[Op], meshes: Mapping[Op, Mesh]) -> list[Node]:
    """The ops must be in normal form. A single-device program has no nodes."""
    nodes = {op: Node(op, meshes[op]) for op in ops if not op.definition.is_plumbing} if meshes else {}
    for op, original in originals_of(ops).items() if nodes else ():
        if nodes[op].mesh is nodes[original].mesh and op is not original:
            nodes[op].original = nodes[original]
    return list(nodes.values())


def annotate(node: Node, annotation: OpDistAttr) -> None:
    """Writes a decision into the IR. A result that has placements keeps them, and is then owed a reshard."""
    op, given = node.op, dist_attr_of(node.op)
    if op.definition.is_reshard:
        retype(op.results[0], spec_of(op.results[0]).with_dist(annotation.results[0]))
        return
    if given is not annotation:
        if given is not None and given.chunk_id != annotation.chunk_id:
            annotation = replace(annotation, chunk_id=given.chunk_id)
        op.set_attr("op_dist_attr", annotation)
    for index, (result, dist) in enumerate(zip(node.results, annotation.results)):
        spec = spec_of(result)
        if spec is not None and (spec.dist is None or index in node.space.aliases):
            retype(result, spec.with_dist(dist))
        elif spec is not None and spec.placed.is_open:
            retype(result, spec.with_dist(spec.placed.closed_like(dist)))
    for argument, result in carried_by(op) if op.regions else ():
        retype(argument, spec_of(result))
    if op.definition.has_lists or len(node.operands) != len(op.operand_values):
        refresh_list_types(op)


def complete_placements(ops: Sequence[Op], meshes: Mapping[Op, Mesh]) -> list[Node]:
    nodes = make_nodes(ops, meshes)
    if all(node.fixed for node in nodes):
        decided = {node: node.fixed for node in nodes if node.fixed}
    else:
        needed_whole = _look_ahead(nodes)
        best = _Sweep(nodes, needed_whole, False, {})
        while (edges := best.better_edges()) != best.edges:
            best = _Sweep(nodes, needed_whole, False, edges)
        if best.caution_matters:
            # A choice that is cheapest at one op can cost more downstream, so price the other habit as a whole.
            best = min(_Sweep(nodes, needed_whole, True, edges), best, key=_Sweep.total_bytes)
        decided = best.annotations
    for node in nodes:
        annotate(node, decided[node])
    return nodes
