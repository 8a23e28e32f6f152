from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...analysis.sharding.strategies import Choice, space_of
from ...analysis.training import batch_feeds, readers_of
from ...core.diagnostics import PirError, nearest
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import (
    REPLICATE,
    OpDistAttr,
    Partial,
    Placement,
    Placements,
    Shard,
    TensorDistAttr,
    splitting_axes,
)
from ...dialects.opdef.operation import Op, plain_of, producer, replace_uses, retype, spec_of
from ...dialects.pir.module import (
    body_ops,
    dist_attr_of,
    is_variable,
    is_weight,
    meshes_in,
    name_of,
    set_body,
    without_dead_ops,
)
from ..editing.editor import Editor
from ..editing.meshes import split_like_forward
from ..editing.normal_form import normalize
from ..editing.tied import merge_tied_copies
from ..framework.base import Pass, option
from ..mix_to_dist import mix_to_dist
from ..unpad import PLACES
from ..zero import scatter_gradient
from .plans import Names, Plan, read_plan, tensor_names
from .styles import styled, unpack_projection


def strip_placements(block: Block) -> None:
    """Makes a placed program one for a single device."""
    mix_to_dist(block)
    merge_tied_copies(block)
    for op in normalize(block):
        if op.definition.cuts_mesh:
            raise PirError("this computes on the tiles of its own mesh, so the program cannot be placed afresh", op)
        for name in ("op_dist_attr", "regather", "chunk_id"):
            op.set_attr(name, None)
        for result in op.results:
            retype(result, plain_of(result))
        if op.definition.is_reshard:
            replace_uses(op.results[0], op.operand_values[0])
    set_body(block, without_dead_ops(body_ops(block), lambda op: op.definition.is_reshard))


def _annotation(op: Op, mesh: Mesh, given: Mapping[str, Placements]) -> OpDistAttr:
    """The way of running the op in which it takes its operands as the plan says."""
    space = space_of(op)
    slots = {slot.port.name: (index, slot.spec) for index, slot in enumerate(space.operands) if slot.spec}
    for name in given.keys() - slots.keys():
        raise PirError(f"{op.name} has no operand '{name}'", hint=nearest(name, slots))
    wanted = {
        slots[name][0]: TensorDistAttr(mesh, ps).for_rank(slots[name][1].ndim).placements for name, ps in given.items()
    }
    choices: list[Choice] = []
    for axis in range(mesh.ndim):
        passing = (
            choice for ps in wanted.values() if isinstance(p := ps[axis], Partial) for choice in space.passing(p)
        )
        options = (space.replicate, *space.splits.values(), *passing)
        choices += [choice for choice in options if all(choice.operands[i] is ps[axis] for i, ps in wanted.items())][:1]
    if len(choices) < mesh.ndim or not space.allows(choices, mesh):
        raise PirError(
            f"{op.name} cannot run on operands that are placed so", hint="--print-rules shows what it allows"
        )
    return space.annotation(choices, mesh)


def _public_names(ops: Sequence[Op], names: Names) -> list[str]:
    """What a plain glob can match. Optimizer state follows its weight, unless the plan names it in full."""
    states = {
        op.results[0]
        for op in ops
        if is_variable(op) and not is_weight(op) and all(u.role != "forward" for u in readers_of(op.results[0]))
    }
    declared = [name for name, ((op, value), *_) in names.items() if op.definition.declares and value not in states]
    outputs = [
        name
        for name, ((op, value), *_) in names.items()
        if op.definition.publishes and op.role == "forward" and spec_of(value).ndim
    ]
    return declared + outputs


def _scatter_regathered(block: Block) -> None:
    editor = Editor(block)
    for op in editor.ops:
        weight = op.operand_values[0] if op.definition.is_optimizer else None
        if weight is not None and producer(weight).flag("regather") and spec_of(weight).dist:
            scatter_gradient(editor, op, spec_of(weight).placed, at_once=True)
    editor.finish()


def _mark_stages(plan: Plan, names: Names, public: Sequence[str]) -> None:
    """The stage of a tensor that no stage lists comes from the ops around it."""
    listed = {name: plan.stage_of[pattern] for name, pattern in plan.matches(plan.stage_of, names, public).items()}
    for name, stage in (listed or dict.fromkeys(public[:1], 0)).items():
        for op, _ in names[name]:
            op.set_attr("op_dist_attr", dist_attr_of(op) or OpDistAttr(plan.stages[stage]))


def _place_op(editor: Editor, op: Op, _: SSAValue, mesh: Mesh, operands: Mapping[str, Placements]) -> None:
    op.set_attr("op_dist_attr", _annotation(op, mesh, operands))
    own = list(op.operand_values)
    for user in readers_of(own[0]) if own else ():
        if user.role == "backward" and list(user.operand_values)[: len(own)] == own:
            split_like_forward(user, op)


def _place_tensor(editor: Editor, op: Op, value: SSAValue, mesh: Mesh, given: Sequence[Placement | str]) -> None:
    placements = tuple(styled(value, p) if isinstance(p, str) else p for p in given)
    spec = spec_of(value).with_dist(TensorDistAttr(mesh, placements))
    if op.definition.publishes:
        op.set_operand(0, editor.before(op).raw("dist.reshard", [value], [spec]).results[0])
    else:
        retype(value, spec)
        if "colwise" in given:
            unpack_projection(editor, value, spec.placed)


def _place_slots_like_rows(ops: Sequence[Op]) -> None:
    """A plan knows nothing of the inputs that `--unpad` adds. Each has a row for every rank that gets its own rows."""
    feeds = batch_feeds(ops)
    added = [feed for feed in feeds if name_of(feed).startswith(PLACES)]
    given = [spec_of(feed.results[0]).dist for feed in feeds if feed not in added]
    dist = next(filter(None, given), None)
    if dist is None:
        return
    placements: list[Placement] = [REPLICATE] * dist.mesh.ndim
    for axis in splitting_axes(dist.placements, 0):
        placements[axis] = Shard(0)
    for feed in added:
        retype(feed.results[0], spec_of(feed.results[0]).with_dist(TensorDistAttr(dist.mesh, tuple(placements))))


def apply_plan(block: Block, plan: Plan) -> None:
    mix_to_dist(block)
    ops = normalize(block)
    names = tensor_names(ops)
    public = _public_names(ops, names)
    _mark_stages(plan, names, public)
    editor = Editor(block)
    names = tensor_names(editor.ops)
    sections: list[tuple[Mapping[str, Any], Callable[..., None]]] = [
        (plan.ops, _place_op),
        (plan.tensors, _place_tensor),
    ]
    for entries, place in sections:
        for name, pattern in plan.matches(entries, names, public).items():
            try:
                for op, value in names[name]:
                    place(editor, op, value, editor.meshes.get(op, plan.stages[0]), entries[pattern])
            except PirError as error:
                raise PirError(f"'{name}': {error.message}", plan.positions.get(pattern), error.hint) from None
    _place_slots_like_rows(editor.ops)
    for name in plan.matches(plan.regather, names, public):
        for op, _ in names[name]:
            op.set_attr("regather", is_weight(op) or None)
    editor.finish()
    if plan.regather and any(op.definition.is_optimizer for op in ops):
        _scatter_regathered(block)


@dataclass(frozen=True)
class ShardByPlan(Pass):
    """Places a program's tensors by name, from a plan file. Propagation finds the rest.

    The plan takes the place of any placements that the program had.
    """

    name = "shard"

    plan: str | Path = option("", "the TOML file, with [mesh], [tensors] and optionally [[stages]]")

    def __post_init__(self) -> None:
        self.check(self.plan, "give plan=FILE")

    def run(self, module: ModuleOp) -> None:
        plan, block = read_plan(str(self.plan)), module.body.block
        if meshes_in(body_ops(block)) or any("op_dist_attr" in op.attributes for op in body_ops(block)):
            strip_placements(block)
        apply_plan(block, plan)
