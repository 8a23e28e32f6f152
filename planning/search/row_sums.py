"""Whether a batch may be cut into micro-batches, and how its outputs then follow from theirs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...analysis.sharding.rows import Along, RowFlow
from ...analysis.sharding.strategies import space_of
from ...analysis.slots import operand_slots, result_slots
from ...analysis.training import content_inputs
from ...dialects.dist.placement import Partial
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.pd_op import CastOp, DivideOp, FullOp, MeanOp, SumOp
from ...dialects.pir.module import body_ops, clone_module, name_of, without_dead_ops
from ...transforms.cse import merge_equal_ops
from ...transforms.editing.label_count import label_count, unguarded
from ...transforms.editing.matching import number_of
from ...transforms.editing.normal_form import normalize

# `weighted` is the mean by the count that the loss divides by, and `same` is for what does not depend on the batch.
# For `none`, no way gives the whole batch's value. An output with rows says where they are.
Merging = Literal["mean", "weighted", "sum", "same", "none"] | Along
# The addends of a value without rows. Each is the same for any batch, a sum over the rows, or a mean over them. A count
# stands for a sum that is divided by it.
_Terms = frozenset[str | SSAValue]
_FIXED = _Terms(["fixed"])
_SUM = _Terms(["sum"])
_MEAN = _Terms(["mean"])
_OTHER = _Terms(["other"])


class RowUse(NamedTuple):
    # Whether a row's result depends on the others', as under batch norm or a contrastive loss.
    mixes: bool
    # Whether it depends on where the row is in the batch, as when the first half is paired with the second.
    is_positional: bool
    merging: dict[str, Merging]
    # The floats in the program, but for the counts of rows. One that changes with the rows depends on them.
    floats: frozenset[float]

    @property
    def why_uncut(self) -> str:
        """Why micro-batches would change the model's numbers, if they would."""
        if self.is_positional:
            return "the model picks the rows of a batch by their positions"
        if self.mixes:
            return "the model mixes the rows of a batch"
        for name, way in self.merging.items():
            if way == "none":
                return f"'{name}' is not a sum over the rows, nor a mean by one count"
        return ""


class _Sums:
    def __init__(self, flow: RowFlow, is_prime: bool) -> None:
        self.flow = flow
        self.is_prime = is_prime
        self.terms: dict[SSAValue, _Terms] = {}
        self.scales_rows = False

    def counts_rows(self, value: SSAValue) -> bool:
        number = number_of(value) or 0
        return self.is_prime and 0 < abs(number) < 1 << 53 and number % self.flow.rows == 0

    def of(self, value: SSAValue) -> _Terms:
        return self.terms.get(value, _FIXED)

    def visit(self, op: Op) -> None:
        inputs = content_inputs(op)
        for result in filter(spec_of, result_slots(op)):
            if result in self.flow.along:
                self.scales_rows |= any(self.of(value) != _FIXED and spec_of(value).is_float for value in inputs)
            elif any(value in self.flow.along for value in inputs):
                self.terms[result] = self.reduced(op)
            elif isinstance(op, FullOp) and self.counts_rows(result):
                self.terms[result] = _SUM
            elif any(self.of(value) != _FIXED for value in inputs):
                self.terms[result] = self.combined(op, inputs)

    @staticmethod
    def reduced(op: Op) -> _Terms:
        if isinstance(op, SumOp) or op.definition.is_product:
            return _SUM
        if isinstance(op, MeanOp):
            return _MEAN
        return _OTHER

    def combined(self, op: Op, inputs: Sequence[SSAValue]) -> _Terms:
        if isinstance(op, CastOp) and (spec_of(op.out).is_float or not spec_of(op.x).is_float):
            return self.of(op.x)
        if isinstance(op, DivideOp) and self.of(op.x) == self.of(count := unguarded(op.y)) == _SUM:
            if self.counts_rows(count):
                return _MEAN
            return _Terms([count])
        if not op.definition.is_known:
            return _OTHER
        for choice in space_of(op).passing(Partial()):
            addends = [value for value, placed in zip(operand_slots(op), choice.operands) if placed is Partial()]
            if all(value in addends or self.of(value) == _FIXED for value in inputs):
                return _Terms().union(*map(self.of, addends))
        return _OTHER

    def merging(self, name: str, value: SSAValue, count: SSAValue | None) -> Merging:
        if value in self.flow.along:
            return self.flow.along[value]
        terms = self.of(value)
        if count and terms - _FIXED == {count}:
            return "weighted"
        if count and name == "loss":
            return "none"
        if terms == _FIXED:
            return "same"
        if terms == _SUM:
            return "sum"
        if terms <= _MEAN | _FIXED:
            return "mean"
        return "none"


def row_use(module: ModuleOp, rows: int, is_prime: bool) -> RowUse:
    """Only if `rows` is a large prime does a number in the program tell whether it counts them."""
    block = clone_module(module).body.block
    normalize(block)
    merge_equal_ops(block)
    ops = without_dead_ops(body_ops(block))
    flow = RowFlow(ops, rows)
    sums = _Sums(flow, is_prime)
    for op in ops:
        if not op.definition.is_plumbing:
            sums.visit(op)

    outputs = {name_of(op): op.operand_values[0] for op in ops if op.definition.publishes}
    count = None
    if "loss" in outputs:
        count = label_count(ops, outputs["loss"])
    if count and sums.of(count) == _FIXED:
        count = None
    merging: dict[str, Merging] = {name: sums.merging(name, value, count) for name, value in outputs.items()}
    constants = [op.out for op in ops if isinstance(op, FullOp) and spec_of(op.out).is_float]
    floats = [number_of(value) or 0.0 for value in constants if not sums.counts_rows(value)]
    return RowUse(
        mixes=flow.mixing is not None or sums.scales_rows,
        is_positional=flow.positional is not None,
        merging=merging,
        floats=frozenset(number for number in floats if number == number),
    )
