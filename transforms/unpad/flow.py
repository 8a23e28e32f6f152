"""Whether padding one size of a batch leaves the numbers of a forward program as they are.

The size is a symbol, which shows where it is. This follows what the added elements hold, and requires that they reach
no result: a sum may add only zeros of theirs, and attention must hide them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...analysis.sharding.strategies import Slot, space_of
from ...analysis.slots import operand_slots, result_slots
from ...analysis.training import content_inputs, maker_of, readers_of
from ...core.sizes import Symbol, divides, size_of, substituted, symbols_in
from ...dialects import pd_op
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.opdef.rule import WHOLE
from ...dialects.pd_op.attention import HIDING, has_segments
from ...dialects.pd_op.elementwise import Elementwise
from ...dialects.pir.module import is_variable, name_of
from ...kernels.dispatch import BoundKernel
from ...kernels.dtypes import numpy_dtype
from ..editing.matching import number_of
from ..fuse_attention.masks import Constants
from .liveness import LOSSES

# The operand of these that says which size to make, or where to stop.
_SIZES = ("shape", "ends", "end", "repeat_times")


class Padded(NamedTuple):
    """A padded size within a dimension. The element at `index` has the place `index // inner % length` in it."""

    dim: int
    inner: int
    length: int
    # What the added elements hold, if that is one number.
    holds: float | None


class Inexact(Exception):
    """Padding may change what this op gives."""

    def __init__(self, op: Op) -> None:
        self.op = op


def fill_for(feed: SSAValue) -> float:
    """The value that the program itself takes for padding in an input: an ignored label, or a padding id. Else zero."""
    compared: list[float] = []
    is_looked_up = False
    pending = [feed]
    while pending:
        value = pending.pop()
        for op in readers_of(value):
            if isinstance(op, LOSSES) and op.label is value:
                return op.ignore_index
            is_looked_up |= isinstance(op, pd_op.EmbeddingOp)
            if isinstance(op, pd_op.EqualOp | pd_op.NotEqualOp) and (number := number_of(op.y)) is not None:
                compared.append(number)
            elif op.definition.strides or isinstance(op, pd_op.PadOp | pd_op.CastOp | pd_op.AssignOp | pd_op.ConcatOp):
                pending += result_slots(op)
    return next((number for number in compared if number < 0 or is_looked_up), 0)


def _factor(slot: Slot, dim: int) -> str:
    return (slot.dims or WHOLE * (dim + 1))[dim]


def _is_no_negative(value: SSAValue) -> bool:
    op = maker_of(value)
    if spec_of(value).dtype == "bool" or isinstance(op, pd_op.ArgmaxOp | pd_op.ArgminOp):
        return True
    if isinstance(op, pd_op.ArangeOp):
        return call_of(op).start >= 0 and call_of(op).step > 0
    if isinstance(op, pd_op.FullOp):
        return call_of(op).value >= 0
    if isinstance(op, pd_op.MultiplyOp | pd_op.AddOp):
        return all(map(_is_no_negative, op.operand_values))
    if isinstance(op, pd_op.StackOp):
        return all(map(_is_no_negative, operand_slots(op)))
    if op.definition.strides or isinstance(op, pd_op.CastOp | pd_op.SumOp):
        return _is_no_negative(op.operand_values[0])
    return False


def _is_compared(condition: SSAValue, kind: type[Any], index: SSAValue, number: float) -> bool:
    test: Any = maker_of(condition)
    if type(test) is not kind or test.x is not index:
        return False
    return isinstance(other := maker_of(test.y), pd_op.FullOp) and call_of(other).value == number


def _plain_index(index: SSAValue, length: int) -> SSAValue:
    """The index before it was counted from the end if negative, and checked against the length."""
    op = maker_of(index)
    if op.definition.strides:
        return _plain_index(op.operand_values[0], length)
    if not isinstance(op, pd_op.WhereOp):
        return index
    if _is_compared(op.condition, pd_op.LessThanOp, op.y, 0):
        return _plain_index(op.y, length)
    both = maker_of(op.condition)
    if not isinstance(both, pd_op.LogicalAndOp):
        return index
    if _is_compared(both.x, pd_op.GreaterThanOp, op.x, -1) and _is_compared(both.y, pd_op.LessThanOp, op.x, length):
        return _plain_index(op.x, length)
    return index


class PaddingFlow:
    def __init__(self, ops: Sequence[Op], symbol: Symbol, fills: Mapping[str, float | None]) -> None:
        """The program is in normal form. It raises `Inexact`.

        `fills` has what is added to each input that has the size, or None if that may be anything.
        """
        self.fills = fills
        self.padded: dict[SSAValue, list[Padded]] = {}
        self.symbol = symbol
        # The constants whose very values depend on the size.
        self.sized: set[SSAValue] = set()
        # The integers that are worked out from those. Only a look-up that does not need them may read them.
        self.of_sizes: set[SSAValue] = set()
        self.constants = Constants(ops)
        # What hides the added keys only by a finite number, and the least count of earlier keys that a query sees.
        self.finite_masks: list[SSAValue] = []
        self.reach = math.inf
        for op in ops:
            if not op.definition.is_plumbing:
                self._visit(op)

    def _has_size(self, value: Any) -> bool:
        return self.symbol in symbols_in(value)

    def _growing(self, value: SSAValue) -> list[int]:
        if spec_of(value) is None:
            return []
        return [dim for dim, size in enumerate(spec_of(value).shape) if self._has_size(size)]

    def _number(self, value: SSAValue) -> float | None:
        """That of which the whole tensor is full."""
        op = maker_of(value)
        if isinstance(op, pd_op.FullOp | pd_op.FullLikeOp):
            return number_of(value)
        if op.definition.strides or isinstance(op, pd_op.AssignOp):
            return self._number(op.operand_values[0])
        return None

    def _visit(self, op: Op) -> None:
        is_number = isinstance(op, pd_op.FullOp | pd_op.FullIntArrayOp)
        differing = [name for name in op.definition.attrs if self._has_size(op.attr(name))]
        if is_number and "value" in differing:
            self.sized.add(op.results[0])
        elif set(differing) - {"shape"} and not isinstance(op, pd_op.FlashAttnOp):
            raise Inexact(op)
        if op.regions or not op.definition.is_known:
            if any(value in self.padded or value in self.sized | self.of_sizes for value in content_inputs(op)):
                raise Inexact(op)
            return

        operands = [(value, slot) for value, slot in zip(operand_slots(op), space_of(op).operands) if slot.spec]
        reads_a_size = any(
            value in self.of_sizes or (value in self.sized and slot.port.name not in _SIZES) for value, slot in operands
        )
        if reads_a_size and not self._looks_up_a_real_place(op):
            is_arithmetic = isinstance(op.definition, Elementwise) or op.definition.strides
            if not is_arithmetic or op.definition.inplace or spec_of(op.results[0]).is_float:
                raise Inexact(op)
            self.of_sizes.update(result_slots(op))
            return
        operands = [(value, slot) for value, slot in operands if not slot.port.shape_only and not slot.port.is_setting]
        if op.definition.publishes:
            return
        if op.definition.inplace and any(value in self.padded for value, _ in operands):
            raise Inexact(op)
        if op.definition.strides == "regrouped":
            self._reshape(op)
        elif isinstance(op, pd_op.FlashAttnOp):
            self._attend(op)
        else:
            self._follow_rule(op, operands)
        for value in result_slots(op):
            self._note_new_sizes(op, value)

    def _looks_up_a_real_place(self, op: Op) -> bool:
        """An index that is not counted from the end names the same place, however long the tensor is."""
        if not isinstance(op, pd_op.TakeAlongAxisOp) or op.arr in self.of_sizes or self._growing(op.indices):
            return False
        index = _plain_index(op.indices, spec_of(op.arr).shape[op.axis])
        return index not in self.of_sizes and index not in self.sized and _is_no_negative(index)

    def _note_new_sizes(self, op: Op, value: SSAValue) -> None:
        """An input has them, and so has what is made to its size, such as an `arange` or the start of a table."""
        known = {padded.dim for padded in self.padded.get(value, ())}
        for dim in set(self._growing(value)) - known:
            size = spec_of(value).shape[dim]
            step = substituted(size, {self.symbol: size_of(self.symbol) + 1}) - size
            makes_sizes = not op.operand_values or any(x in self.sized for x in op.operand_values)
            if isinstance(op, pd_op.FlashAttnOp) or op.definition.strides == "regrouped":
                continue
            is_uniform = self._number(value) is not None or op.definition.may_be_random
            if (
                not (makes_sizes or isinstance(op, pd_op.FullLikeOp))
                or is_variable(op)
                or (step != 1 and not is_uniform)
            ):
                raise Inexact(op)
            holds = self._number(value)
            if op.definition.declares:
                holds = self.fills[name_of(op)]
            if step == 1:
                self.padded.setdefault(value, []).append(Padded(dim, 1, size, holds))

    def _reshape(self, op: Op) -> None:
        x = op.operand_values[0]
        new = spec_of(op.results[0]).shape
        growing = self._growing(op.results[0])
        for padded in self.padded.get(x, ()):
            stride = padded.inner * math.prod(spec_of(x).shape[padded.dim + 1 :])
            steps = {dim: math.prod(new[dim + 1 :]) for dim in growing}
            fits = (
                dim
                for dim, step in steps.items()
                if divides(step, stride) and divides(stride * padded.length, new[dim] * step)
            )
            dim = next(fits, None)
            if dim is None:
                raise Inexact(op)
            self.padded.setdefault(op.results[0], []).append(padded._replace(dim=dim, inner=stride // steps[dim]))
        if x in self.padded and set(growing) - {padded.dim for padded in self.padded[op.results[0]]}:
            raise Inexact(op)

    def _along(self, value: SSAValue | None, dim: int) -> Padded | None:
        return next((padded for padded in self.padded.get(value, ()) if padded.dim == dim), None)  # pyright: ignore

    def _hides_later_keys(self, mask: SSAValue | None, length: int) -> bool:
        """For a mask that also holds a bias, and so has not become an attribute."""
        if mask is None:
            return False
        op = maker_of(mask)
        if isinstance(op, pd_op.AddOp):
            return any(self._hides_later_keys(part, length) for part in op.operand_values)
        if isinstance(op, pd_op.WhereOp) and (self._number(op.y) or 0) <= HIDING:
            mask = op.condition
        band = self.constants.band(mask, length, length)
        return band is not None and bool(band["causal"])

    def _attend(self, op: pd_op.FlashAttnOp) -> None:
        c = call_of(op)
        if keys := self._along(op.k, 1):
            hiding = self._along(op.operand("attn_mask"), 3)
            is_masked = False
            if hiding is not None and hiding.holds is not None and not has_segments(c):
                is_masked = hiding.holds <= HIDING or (c.attn_mask.dtype == "bool" and not hiding.holds)
            is_in_order = keys.length == c.k.shape[1]
            is_aligned = self._along(op.q, 1) is not None and c.q.shape[1] == c.k.shape[1] and not c.query_offset
            is_causal = c.causal
            if not (is_causal or is_masked) and is_aligned:
                is_causal = self._hides_later_keys(op.operand("attn_mask"), keys.length)
            has_band = is_causal or max(c.window_size_left, c.window_size_right) >= 0
            if (has_band and not (is_in_order and is_aligned)) or not (is_masked or is_causal):
                raise Inexact(op)
            if hiding is not None and (c.mask_value is not None or c.attn_mask.is_float) and hiding.holds != -math.inf:
                self.finite_masks.append(op.operand_values[op.definition.operand_index["attn_mask"]])
                if c.window_size_left >= 0:
                    self.reach = min(self.reach, c.window_size_left)
        if any(padded.dim > 1 for value in (op.q, op.k, op.v) for padded in self.padded.get(value, ())):
            raise Inexact(op)
        if op.q in self.padded:
            self.padded[op.out] = [padded._replace(holds=None) for padded in self.padded[op.q]]

    def _follow_rule(self, op: Op, operands: Sequence[tuple[SSAValue, Slot]]) -> None:
        space = space_of(op)
        # For each padded size that the op meets, what the operands that have it hold.
        sizes: dict[tuple[str, int, int], dict[SSAValue, float | None]] = {}
        across: list[tuple[SSAValue, Padded]] = []
        for value, slot in operands:
            for padded in self.padded.get(value, ()):
                factor = _factor(slot, padded.dim)
                is_looked_up = factor == "v" and (op.definition.looks_up or isinstance(op, pd_op.TakeAlongAxisOp))
                if factor == WHOLE or factor in space.rule.exchanged or is_looked_up:
                    across.append((value, padded))
                else:
                    sizes.setdefault((factor, padded.inner, padded.length), {})[value] = padded.holds
        for (factor, inner, length), held in sizes.items():
            if sum(other == factor for other, *_ in sizes) > 1 and len(held) < len(operands):
                raise Inexact(op)
            for value, slot in zip(result_slots(op), space.results):
                if slot.spec is None:
                    continue
                holds = self._result(op, operands, held, value)
                if slot.dims and factor in slot.dims:
                    self.padded.setdefault(value, []).append(Padded(slot.dims.index(factor), inner, length, holds))
                elif value.first_use is not None and not self._is_neutral(op, holds):
                    raise Inexact(op)
        if across:
            self._across(op, across)

    def _result(
        self, op: Op, operands: Sequence[tuple[SSAValue, Slot]], held: Mapping[SSAValue, float | None], result: SSAValue
    ) -> float | None:
        """What the op makes of the added elements, before any reduction over them."""
        numbers = {value: held.get(value, self._number(value)) for value, _ in operands}
        values = [numbers[value] for value, _ in operands]
        if isinstance(op, LOSSES):
            if result is op.loss and numbers[op.label] == op.ignore_index:
                return 0
            return None
        if isinstance(op, pd_op.PadOp) and values[0] == call_of(op).pad_value:
            return values[0]
        if isinstance(op, pd_op.WhereOp):
            if values[0] is not None:
                return values[2 - bool(values[0])]
            values = values[1:]
        elif isinstance(op.definition, Elementwise) or isinstance(op, pd_op.CastOp | pd_op.ScaleOp):
            return self._elementwise(op, numbers)
        is_choice = isinstance(op, pd_op.WhereOp | pd_op.ConcatOp | pd_op.StackOp | pd_op.AssignOp | pd_op.TileOp)
        is_choice |= isinstance(op, pd_op.MaxOp | pd_op.MinOp | pd_op.AnyOp | pd_op.AllOp)
        if (op.definition.strides or is_choice) and len(set(values)) == 1:
            return values[0]
        ports = {slot.port.name for value, slot in operands if numbers[value] == 0}
        ports -= {slot.port.name for value, slot in operands if numbers[value] != 0}
        is_linear = any(ports.issuperset(group.split("+")) for group in space_of(op).rule.linear)
        if is_linear and "sum" in space_of(op).rule.carries:
            return 0
        return None

    def _elementwise(self, op: Op, numbers: Mapping[SSAValue, float | None]) -> float | None:
        values = list(numbers.values())
        if None not in values:
            arrays: list[Any] = []
            for value in op.operand_values:
                number = numbers.get(value, self._number(value))
                if number is None:
                    return None
                with np.errstate(all="ignore"):
                    arrays.append(np.array(number).astype(numpy_dtype(spec_of(value).dtype)))
            with np.errstate(all="ignore"):
                result = np.asarray(BoundKernel(op).unchecked(arrays)).astype(numpy_dtype(spec_of(op.results[0]).dtype))
            return float(result.flat[0])
        if isinstance(op, pd_op.MultiplyOp | pd_op.LogicalAndOp | pd_op.BitwiseAndOp) and 0 in values:
            return 0
        if isinstance(op, pd_op.DivideOp) and values[0] == 0:
            return 0
        is_or = isinstance(op, pd_op.LogicalOrOp | pd_op.BitwiseOrOp) and spec_of(op.out).dtype == "bool"
        if is_or and any(values):
            return 1
        if isinstance(op, pd_op.AddOp) and spec_of(op.out).is_float:
            # No score makes up for a mask's.
            return next((number for number in values if number is not None and number <= HIDING), None)
        return None

    @staticmethod
    def _is_neutral(op: Op, holds: float | None) -> bool:
        """Whether a reduction over the padded size takes no notice of that."""
        if holds is None or isinstance(op, pd_op.MeanOp):
            return False
        reduction = space_of(op).rule.reduce
        if reduction == "max":
            return holds <= HIDING or (holds == 0 and _is_no_negative(op.operand_values[0]))
        if reduction in ("all", "prod"):
            return holds == 1
        return reduction in ("sum", "any") and holds == 0

    def _keep(self, op: Op, padded: Padded, **changes: Any) -> None:
        self.padded.setdefault(op.results[0], []).append(padded._replace(**changes))

    def _across(self, op: Op, across: Sequence[tuple[SSAValue, Padded]]) -> None:
        """The op works along the padded size. The places that are real must get what they would get without padding."""
        value, padded = across[0]
        c = call_of(op)
        is_in_order = padded.length == spec_of(value).shape[padded.dim]
        if isinstance(op, pd_op.ConcatOp):
            self._concatenate(op, dict(across))
        elif isinstance(op, pd_op.SoftmaxOp) and padded.holds is not None and padded.holds <= HIDING:
            self._keep(op, padded, holds=0)
            if padded.holds > -math.inf:
                self.finite_masks.append(value)
        elif not is_in_order:
            raise Inexact(op)
        elif isinstance(op, pd_op.TrilOp | pd_op.TriuOp):
            for _, one in across:
                self._keep(op, one, holds=None)
        elif isinstance(op, pd_op.CumsumOp) and not (c.reverse or c.flatten):
            self._keep(op, padded, holds=None)
        elif isinstance(op, pd_op.SliceOp) and not op.decrease_axis:
            self._slice(op, across)
        elif isinstance(op, pd_op.PadOp) and (not c.paddings[2 * padded.dim + 1] or c.pad_value == padded.holds):
            self._keep(op, padded, length=c.out.shape[padded.dim])
        elif isinstance(op, pd_op.ArgmaxOp) and padded.holds == 0 and _is_no_negative(value):
            return
        elif (
            isinstance(op, pd_op.TakeAlongAxisOp)
            and value is op.arr
            and _is_no_negative(_plain_index(op.indices, padded.length))
        ):
            # A real index names a real place.
            return
        else:
            raise Inexact(op)

    def _slice(self, op: pd_op.SliceOp, across: Sequence[tuple[SSAValue, Padded]]) -> None:
        c = call_of(op)
        for _, padded in across:
            size = c.out.shape[padded.dim]
            start = next(start for axis, start in zip(op.axes, c.starts) if axis % c.out.ndim == padded.dim)
            if self._has_size(start) or start < 0:
                raise Inexact(op)
            if padded.dim in self._growing(op.out):
                # A slice that stops short of the end has real elements where it is padded.
                holds = None
                if start + size == padded.length:
                    holds = padded.holds
                self._keep(op, padded, length=size, holds=holds)

    def _concatenate(self, op: pd_op.ConcatOp, across: Mapping[SSAValue, Padded]) -> None:
        members = operand_slots(op)[:-1]
        first = next(iter(across.values()))
        size = spec_of(op.out).shape[first.dim]
        if all(member in across for member in members) and len({one[:3] for one in across.values()}) == 1:
            if any(one.holds != first.holds for one in across.values()):
                first = first._replace(holds=None)
            self._keep(op, first)
            return
        place = next(index for index, member in enumerate(members) if member in across)
        after = [self._number(member) for member in members[place + 1 :]]
        is_in_order = first.length == spec_of(members[place]).shape[first.dim]
        if len(across) > 1 or not is_in_order or any(number is None or number != first.holds for number in after):
            raise Inexact(op)
        self._keep(op, first, length=size)
