"""Records which mesh each op runs on, for passes that come before propagation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import cast

from xdsl.ir import Block

from ...analysis.execution.storage import Accesses
from ...analysis.sharding.meshes import assign_meshes
from ...analysis.sharding.stages import chunk_of
from ...analysis.sharding.strategies import choices_behind, space_of
from ...core.diagnostics import PirError, require
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import OpDistAttr, TensorDistAttr
from ...dialects.dist.tensors import Kind
from ...dialects.opdef.operation import Op, kind_of, plain_of, retype, spec_of, users_of
from ...dialects.pir import CombineOp
from ...dialects.pir.module import bodies_of, body_ops, clone_op, dist_attr_of, set_body, startup_of, walk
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


def split_axis(block: Block, name: str, inner: int, outer_name: str) -> None:
    """Makes two of a mesh axis, each with its placement. The inner one has that size, and keeps the name."""

    @cache
    def of_mesh(mesh: Mesh) -> Mesh:
        if name not in mesh.names:
            return mesh
        at = mesh.names.index(name)
        require(mesh.shape[at] % inner == 0, f"{inner} does not divide the axis '{name}' of {mesh}")
        shape = (*mesh.shape[:at], mesh.shape[at] // inner, inner, *mesh.shape[at + 1 :])
        return Mesh((*mesh.names[:at], outer_name, *mesh.names[at:]), shape, mesh.ranks)

    def of_dist(dist: TensorDistAttr | None) -> TensorDistAttr | None:
        if dist is None or name not in dist.mesh.names:
            return dist
        at = dist.mesh.names.index(name)
        return TensorDistAttr(of_mesh(dist.mesh), (*dist.placements[: at + 1], *dist.placements[at:]))

    for op in walk([*body_ops(startup_of(block)), *body_ops(block)]):
        if op.definition.cuts_mesh or op.definition.is_step:
            raise PirError(f"the axis '{name}' cannot be split under {op.name}, which is made for this mesh", op)
    replace_meshes(block, of_mesh, of_dist)


def replace_meshes(
    block: Block, of_mesh: Callable[[Mesh], Mesh], of_dist: Callable[[TensorDistAttr | None], TensorDistAttr | None]
) -> None:
    """In all types and annotations."""

    def of_kind(kind: Kind) -> Kind:
        if isinstance(kind, tuple):
            return tuple(spec.with_dist(of_dist(spec.dist)) for spec in kind)
        return kind and kind.with_dist(of_dist(kind.dist))

    for op in walk([*body_ops(startup_of(block)), *body_ops(block)]):
        for value in (*op.results, *(argument for body in bodies_of(op) for argument in body.args)):
            retype(value, of_kind(kind_of(value)))
        if given := dist_attr_of(op):
            sides = (tuple(map(of_dist, side)) for side in (given.operands, given.results))
            op.set_attr("op_dist_attr", OpDistAttr(of_mesh(given.mesh), next(sides), next(sides), given.chunk_id))


def stage_mesh(dp: int, ep: int, cp: int, tp: int) -> Mesh:
    """The axes that talk most are the innermost. Expert parallelism takes a part of the data-parallel ranks."""
    sizes = {"dp": dp // ep, "ep": ep, "cp": cp, "tp": tp}
    return Mesh.of({axis: size for axis, size in sizes.items() if size > 1 or axis == "dp"})
