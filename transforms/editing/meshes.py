"""Records which mesh each op runs on, for passes that come before propagation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from xdsl.ir import Block

from ...analysis.execution.storage import Accesses
from ...analysis.sharding.meshes import assign_meshes
from ...analysis.sharding.stages import chunk_of
from ...analysis.sharding.strategies import choices_behind, space_of
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import OpDistAttr
from ...dialects.opdef.operation import Op, plain_of, retype, spec_of, users_of
from ...dialects.pir import CombineOp
from ...dialects.pir.module import clone_op, dist_attr_of, set_body
from ..mix_to_dist import mix_to_dist
from .normal_form import normalize


def put_on(ops: Sequence[Op], mesh: Mesh | None) -> None:
    """Says that the ops run on `mesh`, unless they say more already."""
    if mesh is not None:
        for op in ops:
            if "op_dist_attr" not in op.attributes and not op.definition.is_reshard and op.definition.dialect != "pir":
                op.set_attr("op_dist_attr", OpDistAttr(mesh))


def forget(op: Op, mesh: Mesh | None) -> None:
    """Leaves the op's placements, and those of its results, to propagation."""
    if op.definition.cuts_mesh:
        return
    op.set_attr("op_dist_attr", mesh and OpDistAttr(mesh, (), (), chunk_of(op)))
    for result in op.results:
        retype(result, plain_of(result))


def split_like_forward(gradient: Op, op: Op) -> None:
    """The gradient of a matrix product is split as the product is, where that has been decided."""
    given, space = dist_attr_of(op), space_of(gradient)
    if (
        given is not None
        and given.is_complete
        and op.definition.is_product
        and gradient.definition.forward is op.definition
    ):
        choices = choices_behind(space_of(op), given)
        alike = [space.splits.get(choice.factor, space.replicate) for choice in choices or ()]
        if alike and space.allows(alike, given.mesh):
            gradient.set_attr("op_dist_attr", space.annotation(alike, given.mesh, given.chunk_id))


def _redeclare(ops: list[Op], meshes: dict[Op, Mesh]) -> list[Op]:
    """An unplaced input or weight that several stages read is declared on each, and so is never sent."""
    accesses, result = None, []
    for op in ops:
        result.append(op)
        if not op.definition.declares or spec_of(op.results[0]).dist or op not in meshes:
            continue
        copies: dict[Mesh, Op] = {meshes[op]: op}
        for use in list(op.results[0].uses):
            user = cast(Op, use.operation)
            mesh = meshes.get(users_of(user.results[0])[0] if isinstance(user, CombineOp) else user)
            if mesh is None or mesh is meshes[op] or user.definition.is_reshard:
                continue
            if mesh not in copies and any(rank in other for other in copies for rank in mesh.ranks):
                continue
            accesses = accesses or Accesses(ops)
            if not accesses.is_written(op.results[0]):
                if mesh not in copies:
                    copies[mesh] = clone_op(op, {})
                    meshes[copies[mesh]] = mesh
                    result.append(copies[mesh])
                user.set_operand(use.index, copies[mesh].results[0])
    return result


def settle_meshes(block: Block) -> tuple[list[Op], dict[Op, Mesh]]:
    """Returns the program in normal form, and each op's mesh. With several meshes, the ops record theirs."""
    mix_to_dist(block)
    ops = normalize(block)
    meshes = assign_meshes(ops)
    if len(set(meshes.values())) > 1:
        ops = _redeclare(ops, meshes)
        set_body(block, ops)
        for op, mesh in meshes.items():
            given = dist_attr_of(op)
            is_open = given is None or (not given.is_complete and given.mesh is not mesh)
            if is_open and not op.definition.is_reshard and not op.definition.publishes:
                op.set_attr("op_dist_attr", OpDistAttr(mesh, (), (), given.chunk_id if given else -1))
    return ops, meshes
