"""Picks one op's strategy, given how its operands are placed and what its users want.

The functions are pure and cached, so a repeated layer is decided once.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...analysis.sharding.reshard_plan import reshard_bytes
from ...analysis.sharding.strategies import Choice, Slot, Space
from ...core.caching import bounded_cache
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import REPLICATE, OpDistAttr, Partial, Placement, Shard, TensorDistAttr
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.rule import WHOLE

Dists = tuple[TensorDistAttr, ...]
_MOST_CANDIDATES = 256


class OperandState(NamedTuple):
    """`copies` are the placements in which an operand exists, its own first. With none, it is free to take any."""

    copies: Dists
    is_variable: bool


class ResultNeeds(NamedTuple):
    """A result: the placements that its type fixes, and the size at which a partial of it would be reduced."""

    pinned: TensorDistAttr | None
    reduced_share: float


class Strategy(NamedTuple):
    choices: tuple[Choice, ...]
    annotation: OpDistAttr


def _placement_on(dist: TensorDistAttr | None, mesh: Mesh, axis: int) -> Placement:
    return dist.placements[axis] if dist and dist.mesh.shape == mesh.shape else REPLICATE


def _axis_options(
    space: Space,
    mesh: Mesh,
    axis: int,
    operand_states: Sequence[OperandState],
    result_needs: Sequence[ResultNeeds],
    cautious: bool,
) -> list[Choice]:
    """The choices worth pricing, the preferred first. An op follows its operands; it never shards unprompted."""
    held = [
        (index, slot, state, _placement_on(state.copies[0], mesh, axis))
        for index, (slot, state) in enumerate(zip(space.operands, operand_states))
        if state.copies
    ]
    # An update of variables follows them, not the gradient.
    leaders = [entry for entry in held if entry[1].written and entry[2].is_variable] or held
    sharded = [(slot, state, space.following(slot, p)) for _, slot, state, p in leaders if isinstance(p, Shard)]
    data = [choice for slot, state, choice in sharded if not slot.port.shape_only and not state.is_variable]
    routed = [choice for _, _, choice in sharded if choice and choice.factor in space.rule.along]
    if routed:
        # Tokens go to their experts, whose weights stay where they are.
        return routed[:1]
    options = [choice for choice in data if choice]
    options += [
        choice for slot, _, choice in sharded if choice and (slot.port.shape_only or not (cautious and options))
    ]
    passing = [
        choice
        for index, slot, _, p in held
        if isinstance(p, Partial) and not slot.port.shape_only
        for choice in space.passing(p)
        if choice.operands[index] is p
    ]
    if passing and space.rule.keeps_partial:
        return passing
    for slot, need in zip(space.results, result_needs):
        wanted = _placement_on(need.pinned, mesh, axis)
        if isinstance(wanted, Partial):
            options += [c for c in space.splits.values() if wanted in c.results]
        elif choice := space.following(slot, wanted):
            options.append(choice)
    options += [choice for _, slot, _, p in leaders for choice in space.regrouping(slot, p)]
    for slot, need in zip(space.results, result_needs):
        options += space.regrouping(slot, _placement_on(need.pinned, mesh, axis))
    options = list(dict.fromkeys(options + passing))
    agreed = data and None not in data and len({choice for _, _, choice in sharded}) == 1
    # A layer that is split by its weight alone is tensor parallel.
    weights = [choice for slot, state, choice in sharded if state.is_variable and not slot.port.shape_only]
    if space.call.definition.is_product and weights and not data and not passing:
        agreed = None not in weights and len({choice for _, _, choice in sharded}) == 1
    if agreed and options[0].factor not in space.rule.exchanged and not any(o.pinned for o in result_needs):
        # Gathering a small batch may cost less than reducing a gradient, but the user asked to split the work.
        return options
    options.append(space.replicate)
    if not cautious:
        blocked = (slot for slot, _, choice in sharded if choice is None and not slot.port.shape_only)
        unprompted = space.splits.keys() - space.rule.along.keys()
        options += [space.splits[factor] for slot in blocked for factor in slot.dims or "" if factor in unprompted]
    return list(dict.fromkeys(options))


def _candidates(space: Space, mesh: Mesh, options: Sequence[Sequence[Choice]]) -> Iterator[Strategy]:
    for choices in itertools.islice(itertools.product(*options), _MOST_CANDIDATES):
        if space.allows(choices, mesh):
            yield Strategy(choices, space.annotation(choices, mesh))


def _operand_bytes(slot: Slot, state: OperandState, needed: TensorDistAttr) -> float:
    if slot.spec is None or slot.port.shape_only or slot.port.is_setting or not state.copies:
        return 0
    cost = min(reshard_bytes(slot.spec, copy, needed) for copy in state.copies)
    return cost + (reshard_bytes(slot.spec, needed, state.copies[0]) if slot.written and state.is_variable else 0)


def _result_bytes(slot: Slot, need: ResultNeeds, yielded: TensorDistAttr) -> float:
    if slot.spec is None:
        return 0
    if need.pinned is not None:
        return reshard_bytes(slot.spec, yielded, need.pinned)
    return need.reduced_share * reshard_bytes(slot.spec, yielded, yielded.reduced)


@bounded_cache
def choose_forward(
    space: Space,
    mesh: Mesh,
    operand_states: tuple[OperandState, ...],
    result_needs: tuple[ResultNeeds, ...],
    cautious: bool,
) -> Strategy:
    """The cheapest strategy. A `cautious` choice keeps activations where they are and brings the weights to them."""

    def price(strategy: Strategy) -> tuple[float, int]:
        needs, yields = strategy.annotation.operands, strategy.annotation.results
        operands = [(slot, state, d) for slot, state, d in zip(space.operands, operand_states, needs) if d]
        cost = sum(_operand_bytes(*operand) for operand in operands)
        cost += sum(_result_bytes(slot, need, d) for slot, need, d in zip(space.results, result_needs, yields) if d)
        # Making a whole value partial is free, but worth it only where it saves bytes.
        made_partial = sum(
            len(needed.partial_status.keys() - state.copies[0].partial_status.keys())
            for _, state, needed in operands
            if state.copies
        )
        # Nor should a residual stream stay partial beside its reduced copy.
        kept_partial = sum(d.reduced in s.copies for _, s, d in operands if d.partial_status and not s.is_variable)
        return round(cost + space.exchange_bytes(*strategy), 6), made_partial + kept_partial

    options = [_axis_options(space, mesh, axis, operand_states, result_needs, cautious) for axis in range(mesh.ndim)]
    candidates = list(_candidates(space, mesh, options))
    if not candidates:
        candidates = list(_candidates(space, mesh, [[axis[0], space.replicate] for axis in options]))
    return min(candidates, key=price)


@bounded_cache
def share_rows(
    space: Space, strategy: Strategy, states: tuple[OperandState, ...], batch_axes: tuple[int, ...]
) -> Strategy:
    """Splits a layer whose input is a sum over the batch, as are the tokens that a capacity gives an expert.

    Every rank would else do all of its work. A reduce-scatter and a later all-gather cost what the all-reduce does.
    """
    mesh, choices, rows = strategy.annotation.mesh, list(strategy.choices), (space.operands[0].dims or WHOLE)[0]
    is_layer = len(states) == 2 and states[0].copies and states[1].is_variable
    if not is_layer or rows not in space.splits or rows not in (space.results[0].dims or ""):
        return strategy
    for axis in batch_axes:
        is_summed = isinstance(_placement_on(states[0].copies[0], mesh, axis), Partial)
        if is_summed and choices[axis].factor is None and min(space.sizes[rows]) >= mesh.shape[axis]:
            choices[axis] = space.splits[rows]
    is_new = tuple(choices) != strategy.choices and space.allows(choices, mesh)
    return Strategy(tuple(choices), space.annotation(choices, mesh)) if is_new else strategy


@bounded_cache
def serving_bytes(spec: Spec, source: TensorDistAttr, demands: Dists) -> float:
    """What it costs to meet the demands in turn, each from the nearest copy so far."""
    copies, total = [source], 0.0
    for demand in demands:
        total += min(reshard_bytes(spec, copy, demand) for copy in copies)
        copies.append(demand)
    return total


@bounded_cache
def choose_backward(
    space: Space, current: Strategy, sources: tuple[Dists, ...], demands: tuple[Dists, ...]
) -> Strategy:
    """Splits the op as its users want, where that costs no more.

    `sources` has, for each operand, its own placements and then those that its other users need.
    """
    mesh = current.annotation.mesh

    def price(strategy: Strategy) -> tuple[float, int]:
        cost = space.exchange_bytes(*strategy)
        for slot, source, needed in zip(space.operands, sources, strategy.annotation.operands):
            if slot.spec and source and needed and not slot.port.shape_only and not slot.port.is_setting:
                cost += serving_bytes(slot.spec, source[0], (*source[1:], needed))
        for slot, wanted, yielded in zip(space.results, demands, strategy.annotation.results):
            if slot.spec and yielded:
                cost += serving_bytes(slot.spec, yielded, wanted)
        return round(cost, 6), strategy.choices.count(space.replicate)

    options: list[list[Choice]] = []
    for axis, choice in enumerate(current.choices):
        wanted = [(slot, _placement_on(d, mesh, axis)) for slot, ds in zip(space.results, demands) for d in ds]
        wishes = [space.following(*one) for one in wanted]
        wishes += [regrouping for one in wanted for regrouping in space.regrouping(*one)]
        options.append(list(dict.fromkeys([choice, *filter(None, wishes)])))
    return min(_candidates(space, mesh, options), key=price)
