"""Takes the norm of each gradient before that leaves the device, which saves fetching it twice."""

from __future__ import annotations

from xdsl.ir import Block

from ...analysis.execution.order import Execution
from ...analysis.execution.runs import is_models_own
from ...analysis.slots import operand_slots, result_slots
from ...analysis.training import maker_of
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.operation import Op, sole_user, spec_of
from ...dialects.pd_op import CastOp, SquaredL2NormOp
from ..editing.normal_form import set_normal_body


def _leading_to(op: Op) -> list[Op] | None:
    """The op, after the update's views, casts and constants that it needs. None if it needs more of the update."""
    ops: list[Op] = []
    for value in filter(spec_of, operand_slots(op)):
        maker = maker_of(value)
        if is_overwritten(value) or maker.definition.declares:
            return None
        if maker.role != "optimize":
            continue
        is_own_cast = isinstance(maker, CastOp) and sole_user(value) is op
        is_free = maker.definition.strides or maker.name == "pd_op.full_int_array"
        earlier = (is_own_cast or is_free) and _leading_to(maker)
        if not earlier:
            return None
        ops += earlier
    return [*ops, op]


def measure_gradients_early(block: Block) -> None:
    """The program is in normal form. With several micro-batches, the gradients are variables until the update."""
    execution = Execution(block)
    if execution.micro_batches > 1:
        return
    ops = [op for op in execution.ops if not op.definition.is_plumbing]
    position = {op: index for index, op in enumerate(ops)}
    # For each op that moves, the op of backward that it follows.
    anchors: dict[Op, Op] = {}
    for norm in (op for op in ops if isinstance(op, SquaredL2NormOp) and op.role == "optimize"):
        chain = _leading_to(norm) or []
        makers = [maker_of(value) for op in chain for value in operand_slots(op) if spec_of(value)]
        sources = [anchors.get(maker, maker) for maker in makers if maker in anchors or maker not in chain]
        last = max(sources, key=position.__getitem__, default=None)
        if last is not None and last.role == "backward" and not any(map(is_overwritten, result_slots(norm))):
            anchors |= {op: last for op in chain if op not in anchors}

    following: dict[Op, list[Op]] = {}
    for op, anchor in anchors.items():
        following.setdefault(anchor, []).append(op)
    ordered: list[Op] = []
    layer = None
    for op in (op for op in ops if op not in anchors):
        if is_models_own(op):
            layer = op.attr("struct_name")
        for moved in following.get(op, ()):
            moved.set_attr("op_role", "backward")
            moved.set_attr("job", op.attr("job"))
            moved.set_attr("struct_name", layer)
        ordered += [op, *following.get(op, ())]
    set_normal_body(block, ordered)
