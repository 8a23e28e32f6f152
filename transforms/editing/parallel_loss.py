"""Writes a rank's `c_softmax_with_cross_entropy` in plain ops and all-reduces, for all but Paddle's own kernel."""

from __future__ import annotations

from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...dialects.dist.placement import REDUCE_TYPES
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Offset
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.local import Local
from ...dialects.opdef.operation import Op, replace_uses
from ...dialects.pd_op.parallel_loss import ParallelCrossEntropy, plain_call
from ...dialects.pir.adoption import adopted
from ...dialects.pir.module import all_ops, clone_module


class _OnItsRing(Local):
    """Answers from the dense op's own attributes what `Local` does from distributed types."""

    def __init__(self, op: Op) -> None:
        super().__init__([], op, 0, op)
        self.own_classes = self.local_shape("input")[-1]

    def layout(self, name: str) -> Spec:
        spec = self.local_spec(name)
        return spec.with_shape((*spec.shape[:-1], self.own_classes * self.op.attr("nranks")))

    def group(self, name: str, *dims: int) -> Any:
        return self.op.attr("group")

    def is_split(self, name: str, *dims: int) -> bool:
        return True

    def offset(self, name: str, dim: int, plus: int = 0) -> Offset | int:
        if group := self.group(name):
            return Offset(group, self.layout(name).shape[-1], plus)
        return self.op.attr("rank", 0) * self.own_classes + plus

    def reduce_over(self, value: SSAValue, group: Any, reduce_type: str) -> SSAValue:
        if group is not None:
            return super().reduce_over(value, group, reduce_type)
        return self.all_reduce(value, reduce_type=REDUCE_TYPES.index(reduce_type), ring_id=self.op.attr("ring_id", 0))


def _parallel_losses(module: ModuleOp) -> list[Op]:
    return [op for op in all_ops(module) if op.name == ParallelCrossEntropy.name and op.attr("nranks", 0) > 1]


def take_collectives_out(dense: ModuleOp) -> None:
    for op in _parallel_losses(dense):
        local = _OnItsRing(op)
        plain, call = plain_call(call_of(op))
        results: Any = plain.localize(call, local)
        op.put_before(local.ops)
        for old, new in zip(op.results, results):
            replace_uses(old, new)
        op.remove()


def with_collectives_apart(dense: ModuleOp) -> ModuleOp:
    """A copy, if it must change."""
    if _parallel_losses(dense):
        dense = clone_module(adopted(dense))
        take_collectives_out(dense)
    return dense
