from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ..dialects import pir
from ..dialects.dist import ShardTensorOp
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import producer, replace_uses, retype, spec_of
from ..dialects.pir import CombineOp
from ..dialects.pir.module import body_ops, is_variable, name_of, set_body, startup_of
from .framework.base import Pass


def fold_shard_tensors(block: Block) -> None:
    ops = body_ops(block)
    if not any(isinstance(op, ShardTensorOp) for op in ops):
        return
    b = Emitter()
    for op in ops:
        if not isinstance(op, ShardTensorOp):
            b.ops.append(op)
            continue
        value, spec = op.operand_values[0], spec_of(op.results[0])
        if spec_of(value).dist is None:
            retype(value, spec)
            maker = producer(value)
            if isinstance(maker, pir.SplitOp):
                retype(maker.operand_values[0], tuple(map(spec_of, maker.results)))
        elif spec_of(value) is not spec:
            value = b.like(op).raw("dist.reshard", [value], [spec]).results[0]
        replace_uses(op.results[0], value)
        op.discard()
    for op in b.ops:
        if isinstance(op, CombineOp):
            retype(op.results[0], tuple(map(spec_of, op.operand_values)))
    set_body(block, b.ops)


def mix_to_dist(block: Block) -> None:
    fold_shard_tensors(block)
    startup = startup_of(block)
    if startup is None:
        return
    fold_shard_tensors(startup)
    declared = {name_of(op): spec_of(op.results[0]) for op in body_ops(block) if is_variable(op)}
    for op in body_ops(startup):
        spec = declared.get(name_of(op)) if op.definition.publishes else None
        if (
            spec
            and spec_of(op.operand_values[0]) is spec.plain
            and not producer(op.operand_values[0]).definition.variadic
        ):
            retype(op.operand_values[0], spec)


@dataclass(frozen=True)
class MixToDist(Pass):
    """Folds `dist.shard_tensor` into parameters, data and initialisers, so that they are born distributed."""

    name = "mix-to-dist"

    def run(self, module: ModuleOp) -> None:
        mix_to_dist(module.body.block)
