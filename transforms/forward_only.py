from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ..dialects.opdef.operation import Op, retype
from ..dialects.pir import LinearCrossEntropyOp
from ..dialects.pir.module import body_ops, is_variable, name_of, set_body, startup_of, without_dead_ops
from .framework.base import Pass


def _without_unused_variables(ops: list[Op]) -> list[Op]:
    return [op for op in without_dead_ops(ops) if not is_variable(op) or op.results[0].first_use]


def _keep_in_startup(startup: Block, variables: set[str]) -> None:
    kept: list[Op] = []
    for op in body_ops(startup):
        if op.definition.publishes and name_of(op) not in variables:
            op.discard()
        else:
            kept.append(op)
    set_body(startup, _without_unused_variables(kept))


@dataclass(frozen=True)
class ForwardOnly(Pass):
    """Cuts a training step down to its forward pass, whose weights stay as the step places and stores them.

    So an evaluation can share its weights with training, under ZeRO and mixed precision too.
    """

    name = "forward-only"
    accepts_scheduled = False

    def run(self, module: ModuleOp) -> None:
        block = module.body.block
        ops = body_ops(block)
        for op in reversed(ops):
            if op.role != "forward":
                op.discard()
        ops = _without_unused_variables([op for op in ops if op.role == "forward"])
        for op in ops:
            op.set_attr("fwd_recompute_id", None)
            if isinstance(op, LinearCrossEntropyOp):
                # The fused loss would otherwise still work out its gradients.
                for gradient in op.results[2:]:
                    retype(gradient, None)
        set_body(block, ops)
        if (startup := startup_of(block)) is not None:
            _keep_in_startup(startup, {name_of(op) for op in ops if is_variable(op)})
