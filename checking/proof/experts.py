"""The lemma for tokens that travel to their experts: the ranks together run the layer on each member's rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from xdsl.ir import Block

from ...analysis.copying import replace_op
from ...analysis.execution.equal_values import hold_the_same
from ...core.caching import bounded_cache
from ...dialects.dist.tiles import Shape
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.operation import users_of
from ...dialects.pir import AllToAllVOp, ExpertFfnGradFromKeptOp, ExpertFfnKeepingOp
from ...dialects.pir.module import body_ops
from .forms import Form, FormTensor
from .matching import candidates
from .relations import Held, HeldTile, PerRank, SourceTensor, column, each, ensure, per_rank
from .rules import Sizes, applied
from .shares import reduced
from .source import Source


class Route(NamedTuple):
    ids: Held
    experts_per_rank: int
    # For each rank: the positions of its ring's members in the program, and its own place in the ring.
    members: PerRank
    places: PerRank


class Routed(NamedTuple):
    """Rows from all members. For each symbol and rank, the tile that each member has."""

    route: Route
    shape: Shape
    tiles: Mapping[SourceTensor, PerRank]
    is_ids: bool = False


@bounded_cache
def _spread(members: PerRank, tiles: PerRank) -> PerRank:
    return per_rank(tuple(tuple(tiles.items[at] for at in ring) for ring in members.items))


@bounded_cache
def _returned(members: PerRank, places: PerRank, tiles: PerRank) -> PerRank | None:
    own = [{tiles.items[at][place] for at in ring} for ring, place in zip(members.items, places.items)]
    return per_rank(tuple(found.pop() for found in own)) if all(len(found) == 1 for found in own) else None


def travelled(op: AllToAllVOp, rings: PerRank, x: Held, ids: Held, result: Held) -> None:
    """All members run this one program."""
    seats = {at: (tuple(at for _, at in ring), place) for ring in rings.items for place, (_, at) in enumerate(ring)}
    route = Route(ids, op.experts_per_rank, *(per_rank(tuple(seats[at][i] for at in sorted(seats))) for i in (0, 1)))
    if not op.returns:
        result.routed = Routed(
            route, x.shape, {s: _spread(route.members, tiles) for s, tiles in x.tiles.items()}, x is ids
        )
    elif x.routed and x.routed.route == route:
        found = {symbol: _returned(route.members, route.places, tiles) for symbol, tiles in x.routed.tiles.items()}
        result.tiles.update((symbol, tiles) for symbol, tiles in found.items() if tiles)


def _at_experts(form: Form, sizes: Sizes, per_rank: int, first: int, place: int, *held: Any) -> tuple[Any, ...]:
    """`held` has a tile for each weight, and one for each member of what has travelled."""
    count = len(held[0])
    ensure(
        first == place * per_rank
        and all(side.shape[0] == count * per_rank for side in form.inputs if side.dims[0] == "E")
    )
    weights = {index: tile for index, tile in enumerate(held) if isinstance(tile, HeldTile)}
    ensure(all(tile.start and tile.start[0] in (first, None) for tile in weights.values()))
    whole = {index: HeldTile((0, *tile.start[1:]), tile.share) for index, tile in weights.items()}
    rows = [
        applied(
            form,
            sizes,
            frozenset(),
            None,
            (None, None),
            *(whole.get(i) or tiles[member] for i, tiles in enumerate(held)),
        )
        for member in range(count)
    ]
    dims, results = {side.at: side.dims for side in form.results}, list[Any]()
    for (index, _), tiles in zip(sizes.results, zip(*rows)):
        if dims[index][0] == "E":
            ensure(len({tile.start for tile in tiles}) == 1)
            results.append(HeldTile((first, *tiles[0].start[1:]), reduced("sum", [tile.share for tile in tiles])))
        else:
            results.append(tiles)
    return tuple(results)


def run_at_experts(source: Source, form: Form, inputs: Sequence[Held], first: PerRank, results: Sequence[Held]) -> None:
    route, is_weight = inputs[1].routed.route, [side.port.startswith(("up", "down")) for side in form.inputs]
    arrived = all(held.routed and held.routed.route == route for held, own in zip(inputs, is_weight) if not own)
    if not arrived or not inputs[1].routed.is_ids or inputs[2].shape[0] != route.experts_per_rank:
        return
    experts, lead = route.experts_per_rank * len(route.members.items[0]), route.ids.shape

    def unrouted(side: FormTensor) -> Shape:
        return (experts, *side.shape[1:]) if side.port.startswith(("up", "down")) else (*lead, *side.shape[1:])

    sizes = Sizes(tuple(map(unrouted, form.inputs)), tuple((side.at, unrouted(side)) for side in form.results))
    for node in candidates(source, form, inputs[2:3]):
        tiles = [(held if own else held.routed).tiles.get(s) for held, own, s in zip(inputs, is_weight, node.inputs)]
        is_same = node.form.settings == form.settings and [s.port for s in node.form.inputs] == [
            s.port for s in form.inputs
        ]
        if (
            is_same
            and None not in tiles
            and not node.op.attr("first_expert")
            and all(s.at in node.results for s in form.results)
        ):
            found = each(_at_experts, (node.form, sizes, route.experts_per_rank), first, route.places, *tiles)
            for index, (side, result) in enumerate(zip(form.results, results) if found else ()):
                own = {node.results[side.at]: cast(PerRank, column(found, index))}
                if side.port.startswith(("up", "down")):
                    result.tiles |= own
                else:
                    result.routed = Routed(route, unrouted(side), own | (result.routed.tiles if result.routed else {}))


def without_kept_products(block: Block) -> None:
    """A gradient op that is given the very product that it would compute is the plain one. Any other stays unproved."""
    for op in body_ops(block):
        if not isinstance(op, ExpertFfnKeepingOp) or is_overwritten(op.kept):
            continue
        for user in users_of(op.kept):
            if not isinstance(user, ExpertFfnGradFromKeptOp) or user.first_expert != op.first_expert:
                continue
            if not all(map(hold_the_same, op.operand_values[:3], user.operand_values)):
                continue
            layer = user.operand_values[:4]
            if bias := user.operand("up_bias"):
                replace_op(user, "pir.biased_expert_ffn_grad", [*layer, bias, user.out_grad], user.results)
            elif user.results[3].first_use is None:
                replace_op(user, "pir.expert_ffn_grad", [*layer, user.out_grad], user.results[:3])
        if op.kept.first_use is not None:
            continue
        if op.operand("up_bias"):
            replace_op(op, "pir.biased_expert_ffn", op.operand_values, [op.out])
        else:
            replace_op(op, "pir.expert_ffn", op.operand_values[:4], [op.out])
