"""Tells the stages of a pipeline, and each op's place in it.

With P stages, chunk c has the places from c * P on. A micro-batch goes up the places and back down. Each chunk passes
the stages in their order, but in the shape of a V every second one goes back.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...dialects.dist.mesh import Mesh
from ...dialects.opdef.operation import Op
from ...dialects.pir.module import dist_attr_of, is_variable, is_weight
from ..training import maker_of, users_of_op
from .cuts import spine_of
from .meshes import tensor_inputs


def stage_at(place: int, stages: int, v_shape: bool) -> int:
    chunk, step = divmod(place, stages)
    return stages - 1 - step if v_shape and chunk % 2 else step


def place_of(chunk: int, stage: int, stages: int, v_shape: bool) -> int:
    return chunk * stages + stage_at(chunk * stages + stage, stages, v_shape)


def chunk_of(op: Op) -> int:
    annotation = dist_attr_of(op)
    return max(op.attr("chunk_id", -1), annotation.chunk_id if annotation else -1)


def micro_batch_ops(ops: Sequence[Op]) -> list[Op]:
    return [op for op in ops if not op.definition.is_plumbing and op.role != "optimize" and not is_variable(op)]


def stage_meshes(ops: Sequence[Op], meshes: Mapping[Op, Mesh]) -> list[Mesh]:
    """In the order in which a micro-batch's activations reach them."""
    spine, reached = dict.fromkeys(spine_of(ops)), {}
    for op in spine:
        for maker in map(maker_of, tensor_inputs(op)):
            if maker in spine and meshes[maker] is not meshes[op]:
                reached |= {meshes[maker]: None, meshes[op]: None}
    return list(dict.fromkeys([*(meshes[op] for op in micro_batch_ops(ops) if meshes[op] not in reached), *reached]))


def places_of(
    ops: Sequence[Op], meshes: Mapping[Op, Mesh], stages: Sequence[Mesh], v_shape: bool = False
) -> dict[Op, int]:
    """`chunk_id` decides. Without it, a new chunk begins where a value returns to an earlier stage."""
    index, count = {mesh: stage for stage, mesh in enumerate(stages)}, len(stages)
    running, spine, places = micro_batch_ops(ops), set(spine_of(ops)), {}

    def in_chunk(chunk: int, op: Op) -> int:
        return place_of(chunk, index[meshes[op]], count, v_shape)

    def at_least(place: int, op: Op) -> int:
        return in_chunk(place // count + (in_chunk(place // count, op) < place), op)

    def at_most(place: int, op: Op) -> int:
        return in_chunk(max(place // count - (in_chunk(place // count, op) > place), 0), op)

    # Ops that only weights, feeds and constants lead to could run in any chunk, so they follow their users.
    floating: list[Op] = []
    earliest: dict[Op, int] = {}
    for op in running:
        inputs = list(map(maker_of, tensor_inputs(op)))
        makers = [maker for maker in inputs if maker in places]
        gradients = [places[m] for m in makers if m.role == "backward" and "bwd_recompute_id" not in m.attributes]
        earliest[op] = at_least(max((places.get(maker, earliest.get(maker, 0)) for maker in inputs), default=0), op)
        if chunk_of(op) >= 0 and op.operand_values and not op.definition.is_reshard:
            places[op] = in_chunk(chunk_of(op), op)
        elif gradients:
            places[op] = at_most(min(gradients), op)
        elif makers or (op in spine and (op.definition.is_product or any(map(is_weight, inputs)))):
            places[op] = earliest[op]
        else:
            floating.append(op)
    for op in reversed(floating):
        users = [user for user in users_of_op(op) if user in places]
        own = [places[user] for user in users if user.role == op.role]
        places[op] = at_most((min if op.role == "forward" else max)(own or [places[user] for user in users] or [0]), op)
    return places
