"""Makes one op of a partitioned program run under another strategy, from within a pattern."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from ...analysis.sharding.reshard_plan import same_shards
from ...analysis.sharding.strategies import space_of
from ...analysis.slots import operand_places, result_slots
from ...core.diagnostics import PirError
from ...dialects.dist.placement import OpDistAttr, TensorDistAttr
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, kind_of, producer, retype, spec_of, users_of
from ...dialects.pir import CombineOp
from .normal_form import refresh_list_types


def first_reader(op: Op) -> Op:
    """The op, or the first of the lists that are made for it."""
    while isinstance(op.prev_op, CombineOp):
        op = op.prev_op
    return op


def run_as(op: Op, annotation: OpDistAttr, sources: Sequence[SSAValue], rewriter: PatternRewriter) -> None:
    """The op reads `sources`, one for each of its tensors, resharded as need be. Its users see no change of type."""
    places, b = operand_places(op), Emitter().like(op)
    for slot, (reader, index), value, needed in zip(space_of(op).operands, places, sources, annotation.operands):
        held = kind_of(value) and spec_of(value).dist
        if held and needed and held is not needed:
            spec = spec_of(value).with_dist(needed)
            if slot.written:
                raise PirError(f"{op.name} would write to a resharded copy of '{slot.port.name}'", op)
            if not slot.port.shape_only:
                value = b.raw("dist.reshard", [value], [spec], {"cause": f"{op.name} needs {slot.port.name}"}).results[
                    0
                ]
            elif not same_shards(held, needed):
                value = b.raw(
                    "pd_op.full", [], [spec], {"value": 0.0, "op_dist_attr": OpDistAttr(needed.mesh, (), (needed,))}
                ).results[0]
        reader.set_operand(index, value)
    rewriter.insert(b.ops, InsertPoint.before(first_reader(op)))
    for result, yielded in zip(result_slots(op), annotation.results):
        if yielded is not None:
            _yield_as(result, yielded, rewriter)
    refresh_list_types(op)
    rewriter.notify_op_modified(op)


def _yield_as(result: SSAValue, yielded: TensorDistAttr, rewriter: PatternRewriter) -> None:
    maker, spec = producer(result), spec_of(result)
    retype(result, spec.with_dist(yielded))
    if spec.dist not in (None, yielded):
        back = Emitter().like(maker).raw("dist.reshard", [result], [spec], {"cause": f"the result of {maker.name}"})
        rewriter.insert(back, InsertPoint.after(maker))
        rewriter.replace_uses_with_if(result, back.results[0], lambda use: use.operation is not back)
        for user in users_of(back.results[0]):
            if isinstance(user, CombineOp):
                retype(user.results[0], tuple(map(spec_of, user.operand_values)))
