from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ..analysis.execution.per_update import is_steady_weight
from ..analysis.sharding.meshes import stated_mesh
from ..dialects.opdef.calls import call_of
from ..dialects.opdef.operation import Op, producer, replace_uses
from ..dialects.pir import Float8ScaleOp, QuantizeOp
from ..dialects.pir.module import body_ops, is_variable, set_body
from .framework.base import Pass


@dataclass(frozen=True)
class QuantizeOnce(Pass):
    """Brings the weights into 8 bits before the layers, and marks that `per_update`.

    In a PyTorch program, only the first micro-batch of an update then does it, and the results stay for the others.
    What `--recompute` would quantize again takes those too, so run it after that pass.
    """

    name = "quantize-once"
    accepts_scheduled = False

    def run(self, module: ModuleOp) -> None:
        block = module.body.block
        first_of: dict[object, Op] = {}
        others: list[Op] = []
        for op in body_ops(block):
            if not isinstance(op, Float8ScaleOp | QuantizeOp) or not is_steady_weight(producer(op.x)):
                others.append(op)
                continue
            key = call_of(op), op.operand_values, stated_mesh(op), op.attr("chunk_id")
            if key in first_of:
                replace_uses(op.out, first_of[key].results[0])
                op.discard()
            elif op.role == "forward" and (isinstance(op, Float8ScaleOp) or producer(op.scale).flag("per_update")):
                op.set_attr("per_update", True)
                op.set_attr("fwd_recompute_id", None)
                first_of[key] = op
            else:
                others.append(op)
        # The scales come first, so that they are reduced in one bucket.
        early = sorted(first_of.values(), key=lambda op: isinstance(op, QuantizeOp))
        set_body(block, list(dict.fromkeys([*filter(is_variable, others), *early, *others])))
