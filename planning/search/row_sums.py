"""How a scalar output of a whole batch follows from those of its micro-batches.

The program has a prime number of rows, so a size tells whether it counts them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...analysis.sharding.strategies import space_of
from ...analysis.slots import operand_slots, result_slots
from ...analysis.training import content_inputs
from ...dialects.dist.placement import Partial
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.pd_op import ArangeOp, CastOp, DivideOp, FullOp, MeanOp, SumOp
from ...dialects.pir.module import body_ops, clone_module, name_of
from ...transforms.cse import merge_equal_ops
from ...transforms.editing.label_count import label_count, unguarded
from ...transforms.editing.matching import number_of
from ...transforms.editing.normal_form import normalize

# `weighted` is the mean by the count that the loss divides by. For `none`, no way gives the whole batch's value.
Merging = Literal["mean", "weighted", "sum", "none"]
# The addends of a value without rows. Each is the same for any batch, a sum over the rows, or a mean over them. A count
# stands for a sum that is divided by it.
Terms = frozenset[str | SSAValue]
_FIXED, _SUM, _MEAN, _OTHER = (Terms([name]) for name in ("fixed", "sum", "mean", "other"))


class RowSums(NamedTuple):
    # Whether a row's result depends on the others', as under batch norm or a contrastive loss.
    mixes_rows: bool
    merging: dict[str, Merging]


class _Analysis:
    def __init__(self, prime: int) -> None:
        self.prime, self.mixes_rows = prime, False
        self.terms: dict[SSAValue, Terms] = {}

    def has_rows(self, value: SSAValue) -> bool:
        return spec_of(value).size != 0 and spec_of(value).size % self.prime == 0

    def counts_rows(self, value: SSAValue) -> bool:
        number = number_of(value) or 0
        return 0 < abs(number) < 1 << 53 and number % self.prime == 0

    def of(self, value: SSAValue) -> Terms:
        return self.terms.get(value, _FIXED)

    def visit(self, op: Op) -> None:
        # To number the rows is not to mix them.
        inputs = [] if isinstance(op, ArangeOp) else content_inputs(op)
        for result in filter(spec_of, result_slots(op)):
            if self.has_rows(result):
                self.mixes_rows |= any(self.of(value) != _FIXED and spec_of(value).is_float for value in inputs)
                self.mixes_rows |= op.definition.is_product and spec_of(result).size % self.prime**2 == 0
            elif any(map(self.has_rows, inputs)):
                self.terms[result] = self.reduced(op, result)
            elif isinstance(op, FullOp) and self.counts_rows(result):
                self.terms[result] = _SUM
            elif any(self.of(value) != _FIXED for value in inputs):
                self.terms[result] = self.combined(op, inputs)

    def reduced(self, op: Op, result: SSAValue) -> Terms:
        """An integer such as the longest length only chooses between ways of computing the same."""
        if isinstance(op, SumOp) or op.definition.is_product:
            return _SUM
        return _MEAN if isinstance(op, MeanOp) else _OTHER if spec_of(result).is_float else _FIXED

    def combined(self, op: Op, inputs: Sequence[SSAValue]) -> Terms:
        if isinstance(op, CastOp) and (spec_of(op.out).is_float or not spec_of(op.x).is_float):
            return self.of(op.x)
        if isinstance(op, DivideOp) and self.of(op.x) == self.of(count := unguarded(op.y)) == _SUM:
            return _MEAN if self.counts_rows(count) else Terms([count])
        for choice in space_of(op).passing(Partial()) if op.definition.is_known else ():
            addends = [value for value, placed in zip(operand_slots(op), choice.operands) if placed is Partial()]
            if all(value in addends or self.of(value) == _FIXED for value in inputs):
                return Terms().union(*map(self.of, addends))
        return _OTHER


def row_sums(module: ModuleOp, prime: int) -> RowSums:
    block, analysis = clone_module(module).body.block, _Analysis(prime)
    normalize(block)
    merge_equal_ops(block)
    ops = body_ops(block)
    for op in (op for op in ops if not op.definition.is_plumbing):
        analysis.visit(op)
    outputs = {name_of(op): op.operand_values[0] for op in ops if op.definition.publishes}
    count = label_count(ops, outputs["loss"]) if "loss" in outputs else None
    count = count if count and analysis.of(count) != _FIXED else None

    def merging(name: str) -> Merging:
        terms = analysis.of(outputs[name])
        if count and terms - _FIXED == {count}:
            return "weighted"
        if count and name == "loss":
            return "none"
        return "sum" if terms == _SUM else "mean" if terms <= _MEAN | _FIXED else "none"

    return RowSums(analysis.mixes_rows, {name: merging(name) for name in outputs})


def float_constants(module: ModuleOp) -> list[object]:
    ops = body_ops(module.body.block)
    return [repr(number_of(op.out)) for op in ops if isinstance(op, FullOp) and spec_of(op.out).is_float]
