from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ...analysis.sharding.reshard_plan import equivalent
from ...analysis.slots import written_values
from ...core.diagnostics import PirError
from ...dialects.dist import ReshardOp
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import REPLICATE, OpDistAttr, describe
from ...dialects.opdef.operation import Op, kinds_of, producer, replace_uses, retype, spec_of
from ...dialects.opdef.operation import plain_of as plain_of
from ...dialects.opdef.operation import walk as walk
from ...dialects.opdef.rule_text import RULE
from ...dialects.pir.module import dist_attr_of, is_variable
from ..editing.meshes import forget, settle_meshes
from ..framework.base import Pass, option
from .regions import in_flow_order, refuse_foreign_regions
from .startup import place_startup
from .sweep import Node, complete_placements


def _place_state_like_parameter(op: Op) -> None:
    """State that is split further than its parameter, as under ZeRO, stays so."""
    parameter = op.operand("param")
    like = parameter and spec_of(parameter)
    for state in written_values(op):
        spec = spec_of(state)
        if like and like.dist and spec and spec.dist and spec.shape == like.shape and is_variable(producer(state)):
            dist = spec.dist
            for axis, placement in enumerate(like.dist.placements if dist.mesh is like.dist.mesh else ()):
                dist = dist.with_axis(axis, placement) if dist.placements[axis] is REPLICATE else dist
            retype(state, spec.with_dist(dist))


def forget_placements(ops: Sequence[Op], meshes: dict[Op, Mesh]) -> None:
    """Leaves each op its mesh, and placements only on declarations and explicit reshards."""
    for op in ops:
        if op.definition.declares or op.definition.is_reshard:
            continue
        if (
            not op.definition.is_plumbing
            and op in meshes
            and not op.definition.is_known
            and RULE not in op.attributes
            and (dist_attr_of(op) or OpDistAttr(meshes[op])).is_complete
        ):
            # Nothing else tells how an unknown op can be split.
            continue
        forget(op, meshes.get(op))
        if op.definition.is_optimizer:
            _place_state_like_parameter(op)


def _refuse_implicit_reshards(nodes: Sequence[Node]) -> None:
    for node in nodes:
        annotation = dist_attr_of(node.op)
        if annotation is None or node.op.definition.is_reshard:
            continue
        sides = (
            ("needs", node.space.operands, node.operands, annotation.operands),
            ("yields", node.space.results, node.results, annotation.results),
        )
        for verb, slots, values, dists in sides:
            for slot, value, dist in zip(slots, values, dists):
                if dist and not slot.port.mark and not equivalent(dist, has := spec_of(value).placed):
                    ours, theirs = (describe(d.placements) if has.mesh is dist.mesh else d for d in (dist, has))
                    message = f"{node.op.name} {verb} '{slot.port.name}' as {ours}, but its type says {theirs}"
                    raise PirError(f"implicit reshard: {message}", node.op, "add a dist.reshard, or drop strict=true")


def _raise_open_steps(ops: list[Op], meshes: dict[Op, Mesh]) -> None:
    """A step is right for one type of operand. Where that is still to be chosen, only its target counts."""
    for index, op in enumerate(ops):
        if op.definition.is_step and ((source := spec_of(op.operand_values[0]).dist) is None or source.is_open):
            reshard = ReshardOp.make(op.operand_values, kinds_of(op.results), op.attributes, op.location)
            reshard.set_attr("bucket", None)
            op.put_before([reshard])
            replace_uses(op.results[0], reshard.out)
            op.remove()
            ops[index], meshes[reshard] = reshard, meshes[op]


def propagate(block: Block, reset: bool = False) -> tuple[list[Node], list[Node]]:
    """Returns the nodes of the main and startup programs. A single-device program has none."""
    ops, meshes = settle_meshes(block)
    if not meshes:
        return [], []
    refuse_foreign_regions(ops)
    ops = in_flow_order(ops)
    if reset:
        forget_placements(ops, meshes)
    _raise_open_steps(ops, meshes)
    nodes = complete_placements(ops, meshes)
    return nodes, place_startup(block, nodes[0].mesh)


@dataclass(frozen=True)
class Propagate(Pass):
    """Completes every op's placements from the sharding rules, with the fewest bytes moved.

    It keeps what is annotated already. An `op_dist_attr` that the op's rule does not allow is derived afresh,
    with a warning. The startup program is placed after the main program's declarations.
    """

    name = "propagate"

    reset: bool = option(False, "keep only the placements of inputs, variables and explicit reshards")
    strict: bool = option(False, "make any implicit reshard an error")

    def run(self, module: ModuleOp) -> None:
        nodes, _ = propagate(module.body.block, self.reset)
        if self.strict:
            _refuse_implicit_reshards(nodes)
