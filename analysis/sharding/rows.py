"""Follows the rows of a batch through a forward program, by the ops' sharding rules.

What a rule lets a mesh split can also be cut into micro-batches. An op that needs all rows either mixes them, as a
softmax over the batch does, or picks them by their positions, as `x[: len(x) // 2]` does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...dialects import pd_op
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.opdef.rule import WHOLE
from ...dialects.pir.module import is_variable
from ..slots import operand_slots, result_slots
from ..training import content_inputs, maker_of
from .strategies import Slot, space_of

_LOOKUPS = (pd_op.GatherOp, pd_op.TakeAlongAxisOp, pd_op.EmbeddingOp)
_CUTS = (pd_op.SliceOp, pd_op.StridedSliceOp, pd_op.SplitOp, pd_op.SplitWithNumOp)


class Along(NamedTuple):
    """Where a tensor has its rows. The element at `index` of that dimension belongs to row `index // inner % rows`."""

    dim: int
    inner: int = 1


def _factor(slot: Slot, dim: int) -> str | None:
    if slot.dims is None or slot.dims[dim] == WHOLE:
        return None
    return slot.dims[dim]


def _read_operands(op: Op) -> list[tuple[SSAValue, Slot]]:
    pairs = zip(operand_slots(op), space_of(op).operands)
    return [(value, slot) for value, slot in pairs if slot.spec is not None and not slot.port.shape_only]


class RowFlow:
    def __init__(self, ops: Sequence[Op], rows: int) -> None:
        """The program is in normal form, and the first dimension of its inputs has so many `rows`, at least two."""
        self.rows = rows
        self.along: dict[SSAValue, Along] = {}
        # The values that depend on the batch but have no rows, such as a sum over them.
        self.pooled: set[SSAValue] = set()
        # The first op after which a row depends on the others, and the first after which it depends on its position.
        self.mixing: Op | None = None
        self.positional: Op | None = None
        self._is_alike: dict[tuple[SSAValue, Along], bool] = {}
        for op in ops:
            if not op.definition.is_plumbing and not op.definition.publishes:
                self._visit(op)

    def _regrouped(self, along: Along, old: Sequence[int], new: Sequence[int]) -> Along | None:
        """None if the rows now lie across several dimensions."""
        stride = along.inner * math.prod(old[along.dim + 1 :])
        for dim, size in enumerate(new):
            step = math.prod(new[dim + 1 :])
            if step and stride % step == 0 and size * step % (stride * self.rows) == 0:
                return Along(dim, stride // step)
        return None

    def _is_alike_for_all_rows(self, value: SSAValue, along: Along) -> bool:
        """For a value that does not depend on the batch. Random numbers are alike: any draw is as good as another."""
        if (value, along) not in self._is_alike:
            self._is_alike[value, along] = self._find_if_alike(value, along)
        return self._is_alike[value, along]

    def _find_if_alike(self, value: SSAValue, along: Along) -> bool:
        op = maker_of(value)
        shape = spec_of(value).shape
        if op.definition.declares or op.regions or isinstance(op, pd_op.ArangeOp | pd_op.AssignValueOp):
            return False
        if all(spec_of(operand).size == 1 for operand in content_inputs(op)):
            return True
        if op.definition.strides == "regrouped":
            x = op.operand_values[0]
            source = self._regrouped(along, shape, spec_of(x).shape)
            return source is not None and self._is_alike_for_all_rows(x, source)
        factor = _factor(space_of(op).results[result_slots(op).index(value)], along.dim)
        if factor is None:
            if not isinstance(op, pd_op.TileOp):
                return False
            copied = (1,) * len(shape) + spec_of(op.x).shape
            return along.inner % copied[along.dim - len(shape)] == 0
        operands = ((x, slot.dims.index(factor)) for x, slot in _read_operands(op) if slot.dims and factor in slot.dims)
        return all(self._is_alike_for_all_rows(x, Along(dim, along.inner)) for x, dim in operands)

    def _visit(self, op: Op) -> None:
        results = [value for value in result_slots(op) if spec_of(value) is not None]
        if op.definition.declares:
            if not is_variable(op) and spec_of(results[0]).ndim:
                self.along[results[0]] = Along(0)
            return
        inputs = content_inputs(op)
        has_rows = any(value in self.along for value in inputs)
        reads_pool = not self.pooled.isdisjoint(inputs)
        if has_rows and (op.regions or not op.definition.is_known):
            self._mix(op)
        elif has_rows and op.definition.strides == "regrouped":
            self._reshape(op)
        elif has_rows:
            self._follow_rule(op)
        if has_rows and reads_pool and any(value in self.along for value in results):
            self._mix(op)
        if has_rows or reads_pool:
            self.pooled.update(value for value in results if value not in self.along)

    def _mix(self, op: Op) -> None:
        self.mixing = self.mixing or op

    def _pick(self, op: Op) -> None:
        self.positional = self.positional or op

    def _reshape(self, op: Op) -> None:
        x = op.operand_values[0]
        out = op.results[0]
        along = self._regrouped(self.along[x], spec_of(x).shape, spec_of(out).shape)
        if along is None:
            # As in `rewards.view(-1, group_size)`.
            self._pick(op)
        else:
            self.along[out] = along

    def _follow_rule(self, op: Op) -> None:
        space = space_of(op)
        operands = _read_operands(op)
        with_rows = [(value, slot) for value, slot in operands if value in self.along]
        ways = {(_factor(slot, self.along[value].dim), self.along[value].inner) for value, slot in with_rows}
        factor, inner = next(iter(ways))
        if len(ways) > 1 or factor in space.rule.exchanged:
            self._mix(op)
            return
        is_lookup = isinstance(op, _LOOKUPS) and factor in (None, "v")
        if factor is None or is_lookup:
            self._across_rows(op, [value for value, _ in operands])
            return
        for value, slot in operands:
            if value in self.along or not slot.dims or factor not in slot.dims:
                continue
            if value in self.pooled:
                self._mix(op)
            elif not self._is_alike_for_all_rows(value, Along(slot.dims.index(factor), inner)):
                self._pick(op)
        for value, slot in zip(result_slots(op), space.results):
            if slot.dims and factor in slot.dims:
                self.along[value] = Along(slot.dims.index(factor), inner)

    def _across_rows(self, op: Op, operands: Sequence[SSAValue]) -> None:
        """The op works along the dimension of the rows."""
        first, *others = (value for value in operands if value in self.along)
        along = self.along[first]
        results = result_slots(op)
        if isinstance(op, pd_op.ConcatOp | pd_op.TileOp):
            ndim = spec_of(op.out).ndim
            self.along[op.out] = along._replace(dim=along.dim + ndim - spec_of(first).ndim)
            if isinstance(op, pd_op.ConcatOp) and len(others) + 1 < len(operand_slots(op)) - 1:
                self._mix(op)
        elif isinstance(op, _CUTS):
            self._cut(op, along, results)
        elif isinstance(op, _LOOKUPS) and not others and self.pooled.isdisjoint(operands):
            self._pick(op)
        else:
            self._mix(op)

    def _cut(self, op: Op, along: Along, results: Sequence[SSAValue]) -> None:
        ndim = spec_of(op.operand_values[0]).ndim
        if isinstance(op, pd_op.StridedSliceOp) or spec_of(results[0]).ndim != ndim:
            self._pick(op)
            return
        bounds = [spec_of(value).shape[along.dim] for value in results]
        if isinstance(op, pd_op.SliceOp):
            starts = {axis % ndim: start for axis, start in zip(op.axes, call_of(op).starts)}
            bounds.append(starts[along.dim])
        if all(bound % (self.rows * along.inner) == 0 for bound in bounds):
            # It takes apart what was joined along the rows.
            self.along.update(dict.fromkeys(results, along))
        elif all(bound % along.inner == 0 for bound in bounds):
            self._pick(op)
        else:
            # It cuts through the tokens of a row, so it does not mind which row is where.
            self._mix(op)
