"""Places the ops that a user's pass has added to a pruned program, which propagation no longer visits."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from ...analysis.sharding.strategies import choices_behind, space_of
from ...analysis.slots import operand_slots, result_slots
from ...core.diagnostics import PirError
from ...dialects.dist.placement import OpDistAttr, TensorDistAttr
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, kind_of, spec_of
from ...dialects.opdef.schema import OpSchema
from ..editing.normal_form import refresh_list_types
from ..editing.strategy import first_reader, run_as
from ..framework.patterns import DefinitionPattern
from ..propagate.choosing import OperandState, ResultNeeds, choose_forward
from .tiles import from_local


def _dist(value: SSAValue) -> TensorDistAttr | None:
    return spec_of(value).dist if kind_of(value) else None


class PlaceNewOp(DefinitionPattern):
    """Gives an op whose types fit no strategy of its rule the cheapest one. A plain tensor counts as replicated."""

    def matches(self, definition: OpSchema) -> object:
        return not (
            definition.is_plumbing
            or definition.is_reshard
            or definition.is_tile_cast
            or definition.spans_meshes
            or definition.communicates
            or definition.declares
            or definition.publishes
            or definition.is_terminator
        )

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        refresh_list_types(op)
        operands, results, space = list(operand_slots(op)), result_slots(op), space_of(op)
        tensors = [value for slot, value in zip(space.operands, operands) if not slot.port.is_setting]
        meshes = list({dist.mesh: None for value in (*tensors, *results) if (dist := _dist(value))})
        if not meshes or op.regions or (not op.definition.is_known and all(map(_dist, filter(kind_of, results)))):
            return
        if len(meshes) > 1:
            raise PirError(f"{op.name} has tensors on several meshes", op, "add it before --prune-ranks")
        whole = TensorDistAttr.replicated(meshes[0])
        held = tuple((_dist(value) or whole) if kind_of(value) else None for value in operands)
        if choices_behind(space, OpDistAttr(whole.mesh, held, tuple(map(_dist, results)))) is not None:
            return
        b = Emitter().like(op)
        for index, value in enumerate(operands):
            if value in tensors and kind_of(value) and not _dist(value):
                operands[index] = from_local(b, value, spec_of(value).with_dist(whole))
        rewriter.insert(b.ops, InsertPoint.before(first_reader(op)))
        states = tuple(OperandState((dist,) if dist else (), False) for dist in held)
        needs = tuple(ResultNeeds(_dist(result), 1.0) for result in results)
        run_as(op, choose_forward(space, whole.mesh, states, needs, False).annotation, operands, rewriter)
