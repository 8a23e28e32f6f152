"""Places the startup program after the main program's declarations, whatever it said itself."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from ...analysis.execution.storage import Buffer, Storage
from ...analysis.sharding.meshes import assign_meshes
from ...core.diagnostics import PirError
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import OpDistAttr
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import Op, plain_of, retype, spec_of, users_of
from ...dialects.pir.module import body_ops, clone_op, inputs_of, is_variable, name_of, set_body, startup_of
from ..editing.normal_form import normalize
from .sweep import Node, complete_placements


def ops_that_set(ops: Sequence[Op], setters: set[Op]) -> list[Op]:
    """The setters, and the ops whose results or writes they depend on."""
    storage, kept = Storage(ops), []
    values: set[SSAValue] = set()
    buffers: set[Buffer] = set()
    for op in reversed(ops):
        is_opaque = op.definition.has_effect and not op.results and not op.definition.publishes
        if (
            op in setters
            or is_opaque
            or not values.isdisjoint(op.results)
            or not buffers.isdisjoint(storage.written_by(op))
        ):
            kept.append(op)
            values.update(inputs_of(op))
            buffers.update(storage.flat(inputs_of(op)))
    return kept[::-1]


def _declarations(main: Block) -> dict[Mesh, dict[str, Spec]]:
    declared: dict[Mesh, dict[str, Spec]] = {}
    updated: set[tuple[Mesh, str]] = set()
    for op in filter(is_variable, body_ops(main)):
        spec = spec_of(op.results[0])
        if any(
            user.definition.is_optimizer and user.operand("param") is op.results[0] for user in users_of(op.results[0])
        ):
            if (spec.placed.mesh, name_of(op)) in updated:
                raise PirError(f"'{name_of(op)}' is declared twice on one mesh, so it would be updated twice", op)
            updated.add((spec.placed.mesh, name_of(op)))
        earlier = declared.setdefault(spec.placed.mesh, {}).setdefault(name_of(op), spec)
        if earlier is not spec:
            raise PirError(f"'{name_of(op)}' is declared twice on one mesh, as {earlier} and as {spec}", op)
    return declared


def _copy_for(mesh: Mesh, ops: Sequence[Op], specs: dict[str, Spec]) -> list[Op]:
    copies: list[Op] = []
    values: dict[SSAValue, SSAValue] = {}
    for op in ops:
        if op.definition.is_reshard:
            values[op.results[0]] = values[op.operand_values[0]]
            continue
        copy = clone_op(op, values)
        copies.append(copy)
        for result in copy.results:
            retype(result, plain_of(result))
        copy.set_attr("op_dist_attr", None if op.definition.is_plumbing else OpDistAttr(mesh))
        spec = specs.get(name_of(op)) if op.definition.declares or op.definition.publishes else None
        if spec is None:
            continue
        value = copy.results[0] if op.definition.declares else copy.operand_values[0]
        if spec_of(value).plain is not spec.plain:
            message = (
                f"startup has '{name_of(op)}' as {spec_of(value).plain}, but the main program declares {spec.plain}"
            )
            raise PirError(message, op, "give the startup program that belongs to this main program")
        if spec_of(value).dist is None:
            retype(value, spec)
        if op.definition.publishes and not copy.results:
            copy.set_attr("op_dist_attr", OpDistAttr(mesh, (spec.dist,)))
    return copies


def place_startup(main: Block, default: Mesh) -> list[Node]:
    """Gives each mesh its own copy of the ops that set its variables."""
    startup, declared = startup_of(main), _declarations(main)
    if startup is None:
        return []
    ops = normalize(startup)
    setters = {name_of(op): op for op in ops if op.definition.publishes}
    wanted = {mesh: set(specs) for mesh, specs in declared.items()}
    wanted.setdefault(default, set()).update(setters.keys() - {name for specs in declared.values() for name in specs})
    copies: list[Op] = []
    for mesh, names in wanted.items():
        needed = ops_that_set(ops, {setters[name] for name in names if name in setters})
        copies += _copy_for(mesh, needed, declared.get(mesh, {}))
    set_body(startup, copies)
    ops = normalize(startup)
    return complete_placements(ops, assign_meshes(ops))
