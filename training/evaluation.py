"""The forward pass of a training step, whose weights stay as that step places them."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from ..dialects.opdef.operation import Op, retype
from ..dialects.pir import LinearCrossEntropyOp
from ..dialects.pir.module import body_ops, clone_module, is_variable, name_of, set_body, startup_of, without_dead_ops


def _without_unused_variables(ops: list[Op]) -> list[Op]:
    return [op for op in without_dead_ops(ops) if not is_variable(op) or op.results[0].first_use]


def forward_of(step: ModuleOp) -> ModuleOp:
    module = clone_module(step)
    block, startup = module.body.block, startup_of(module.body.block)
    ops = body_ops(block)
    for op in reversed([op for op in ops if op.role != "forward"]):
        op.discard()
    ops = _without_unused_variables([op for op in ops if op.role == "forward"])
    for op in ops:
        op.set_attr("fwd_recompute_id", None)
        for slope in op.results[2:] if isinstance(op, LinearCrossEntropyOp) else ():
            retype(slope, None)
    set_body(block, ops)
    if startup is not None:
        used = {name_of(op) for op in ops if is_variable(op)}
        gone = {op for op in body_ops(startup) if op.definition.publishes and name_of(op) not in used}
        for op in gone:
            op.discard()
        set_body(startup, _without_unused_variables([op for op in body_ops(startup) if op not in gone]))
    return module
