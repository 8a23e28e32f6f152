"""Works out constants of any size as formulas of their indices, where their numbers cannot be listed."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...core.sizes import Size, Undecided, bounds, sliced_range
from ...dialects import pd_op
from ...dialects.dist.tiles import Shape
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.pd_op.elementwise import Elementwise
from ...kernels.dispatch import BoundKernel
from ...kernels.dtypes import numpy_dtype

_COMPARISONS = ("less_than", "less_equal", "greater_than", "greater_equal", "equal", "not_equal")


class Ramp(NamedTuple):
    """Integers that grow by a fixed step along each dimension. The steps line up with the last dimensions."""

    first: Any
    steps: tuple[int, ...] = ()

    def along(self, ndim: int) -> tuple[int, ...]:
        return ((0,) * ndim + self.steps)[len(self.steps) :]

    def plus(self, other: Ramp, factor: int = 1) -> Ramp:
        ndim = max(len(self.steps), len(other.steps))
        steps = (own + factor * theirs for own, theirs in zip(self.along(ndim), other.along(ndim)))
        return Ramp(self.first + factor * other.first, tuple(steps))

    @property
    def is_level(self) -> bool:
        return all(step == 0 for step in self.steps)

    def extremes(self, shape: Shape) -> tuple[int, int]:
        least = most = self.first
        for step, size in zip(self.along(len(shape)), shape):
            if step >= 0:
                most += step * (size - 1)
            else:
                least += step * (size - 1)
        return least, most


class Stripes(NamedTuple):
    """What depends only on how far the column is ahead of the row.

    Each edge is the first distance of a stripe. Within one, the value is `slope * distance + constant`.
    """

    edges: tuple[int, ...]
    lines: tuple[tuple[int, Any], ...]

    @staticmethod
    def of(number: Any) -> Stripes:
        return Stripes((), ((0, number),))

    def line_at(self, distance: int) -> tuple[int, Any]:
        return self.lines[bisect.bisect_right(self.edges, distance)]

    def at(self, distance: int) -> Any:
        slope, constant = self.line_at(distance)
        if slope:
            return slope * distance + constant
        return constant

    @property
    def crossings(self) -> list[int]:
        """Edges between which it keeps its sign."""
        zeros = [-constant // slope for slope, constant in self.lines if slope]
        return [*self.edges, *zeros, *(zero + 1 for zero in zeros)]


Form = Ramp | Stripes


def _samples(edges: Sequence[int]) -> list[int]:
    """A distance within each stripe."""
    return [min(edges, default=1) - 1, *edges]


def _as_stripes(form: Form | None) -> Stripes | None:
    if not isinstance(form, Ramp):
        return form
    *lead, by_row, by_column = form.along(len(form.steps) + 2)
    if any(step != 0 for step in lead) or by_row != -by_column:
        return None
    if isinstance(by_column, Size) or isinstance(form.first, Size):
        return None
    return Stripes((), ((by_column, form.first),))


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _is_regrouping(op: Op | None) -> bool:
    if isinstance(op, pd_op.StackOp):
        return len(producer(op.x).operand_values) == 1
    return op is not None and op.definition.strides == "regrouped"


class IndexFormulas:
    """For values that are known to depend on no input."""

    def __init__(self) -> None:
        self._forms: dict[SSAValue, Form | None] = {}

    def of(self, value: SSAValue) -> Form | None:
        if value not in self._forms:
            try:
                with np.errstate(all="ignore"):
                    self._forms[value] = self._form(producer(value))
            except (Undecided, NotConstant):
                self._forms[value] = None
        return self._forms[value]

    def stripes(self, value: SSAValue) -> Stripes | None:
        return _as_stripes(self.of(value))

    def _form(self, op: Op) -> Form | None:
        c = call_of(op)
        out = spec_of(op.results[0])
        if isinstance(op, pd_op.FullOp | pd_op.FullLikeOp):
            if out.dtype.startswith("int") and isinstance(c.value, Size):
                return Ramp(c.value)
            if not isinstance(c.value, int | float):
                return None
            number = np.array(c.value).astype(numpy_dtype(out.dtype)).item()
            if out.dtype.startswith("int"):
                return Ramp(number)
            return Stripes.of(number)
        if isinstance(op, pd_op.ArangeOp) and out.dtype == "int64" and c.start % 1 == c.step % 1 == 0:
            return Ramp(int(c.start), (int(c.step) * (out.size != 1),))
        if isinstance(op, pd_op.ExpandOp | pd_op.AssignOp):
            return self.of(op.x)
        if _is_regrouping(op):
            return self._regrouped(op.results[0])
        if isinstance(op, pd_op.SliceOp) and not op.decrease_axis:
            return self._sliced(op)
        if isinstance(op, pd_op.ConcatOp):
            return self._joined(op)
        if isinstance(op, pd_op.CumsumOp) and self.stripes(op.x) == Stripes.of(0):
            return self.of(op.x)
        if isinstance(op, pd_op.TrilOp | pd_op.TriuOp):
            return self._triangle(op)
        if isinstance(op, pd_op.WhereOp) and (condition := self.stripes(op.condition)) and not condition.edges:
            return self.of(op.operand_values[2 - bool(condition.at(0))])
        if isinstance(op.definition, Elementwise) or isinstance(op, pd_op.CastOp | pd_op.WhereOp):
            return self._of_integers(op) or self._by_stripe(op)
        return None

    def _regrouped(self, value: SSAValue) -> Form | None:
        """It looks past the shapes in between, in which a ramp may be none."""
        new = spec_of(value).shape
        while _is_regrouping(op := producer(value)):
            value = op.operand_values[0]
            if isinstance(op, pd_op.StackOp):
                value = producer(value).operand_values[0]
        old = spec_of(value).shape
        form = self.of(value)
        if isinstance(form, Stripes) and (old[-2:] == new[-2:] or form == Stripes.of(form.at(0))):
            return form
        if not isinstance(form, Ramp) or not (form.is_level or _without_ones(old) == _without_ones(new)):
            return None
        steps = (step for step, size in zip(form.along(len(old)), old) if size != 1)
        return Ramp(form.first, tuple(0 if size == 1 else next(steps, 0) for size in new))

    def _sliced(self, op: pd_op.SliceOp) -> Ramp | None:
        c = call_of(op)
        form = self.of(op.input)
        if not isinstance(form, Ramp):
            return None
        first = form.first
        steps = list(form.along(c.input.ndim))
        for axis, start, end in zip(c.axes, c.starts, c.ends):
            first += steps[axis] * sliced_range(c.input.shape[axis], slice(start, end))[0]
            steps[axis] *= c.out.shape[axis] != 1
        return Ramp(first, tuple(steps))

    def _joined(self, op: pd_op.ConcatOp) -> Ramp | None:
        """If each part goes on where the one before has ended, as where `transformers` looks for packed rows."""
        ndim = spec_of(op.out).ndim
        axis = call_of(op).axis % ndim
        parts = producer(op.x).operand_values
        ramps: Any = list(map(self.of, parts))
        if not all(isinstance(ramp, Ramp) for ramp in ramps):
            return None
        sizes = [spec_of(part).shape[axis] for part in parts]
        steps = ramps[next((index for index, size in enumerate(sizes) if size != 1), 0)].along(ndim)
        first = ramps[0].first
        for ramp, size in zip(ramps, sizes):
            expected = list(steps)
            expected[axis] *= size != 1
            if ramp.first != first or list(ramp.along(ndim)) != expected:
                return None
            first += steps[axis] * size
        return Ramp(ramps[0].first, tuple(steps))

    def _triangle(self, op: pd_op.TrilOp | pd_op.TriuOp) -> Stripes | None:
        x = self.stripes(op.x)
        if x is None or 1 in spec_of(op.x).shape[-2:]:
            return None
        is_lower = isinstance(op, pd_op.TrilOp)
        edge = int(op.diagonal) + is_lower
        edges = sorted({*x.edges, edge})
        lines = [x.line_at(at) if (at < edge) == is_lower else (0, 0) for at in _samples(edges)]
        return Stripes(tuple(edges), tuple(lines))

    def _of_integers(self, op: Op) -> Form | None:
        name = op.definition.short_name
        out = spec_of(op.results[0])
        ramps: Any = list(map(self.of, op.operand_values))
        if not all(isinstance(ramp, Ramp) for ramp in ramps):
            return None
        if name == "cast" and out.dtype == "int64":
            return ramps[0]
        if name in ("add", "subtract"):
            return ramps[0].plus(ramps[1], {"add": 1, "subtract": -1}[name])
        if name == "multiply":
            x, factor = sorted(ramps, key=lambda ramp: ramp.is_level)
            if factor.is_level:
                return Ramp(0).plus(x, factor.first)
        if name not in _COMPARISONS:
            return None
        difference = ramps[0].plus(ramps[1], -1)
        stripes = _as_stripes(difference)
        if stripes is not None:
            return self._signs(op, stripes)
        least, most = difference.extremes(out.shape)
        signs = {sign for sign in (-1, 0, 1) if np.sign(bounds(least)[0]) <= sign <= np.sign(bounds(most)[1])}
        answers = {self._applied(op, [sign, 0]) for sign in signs}
        if len(answers) > 1:
            return None
        return Stripes.of(answers.pop())

    def _signs(self, op: Op, difference: Stripes) -> Stripes:
        """A comparison asks only for the sign of its operands' difference."""
        edges = sorted(set(difference.crossings))
        return _merged(edges, [(0, self._applied(op, [np.sign(difference.at(at)), 0])) for at in _samples(edges)])

    @staticmethod
    def _applied(op: Op, numbers: Sequence[Any]) -> Any:
        arrays = [np.array(n).astype(numpy_dtype(spec_of(x).dtype)) for n, x in zip(numbers, op.operand_values)]
        result = np.asarray(BoundKernel(op).unchecked(arrays))
        return result.astype(numpy_dtype(spec_of(op.results[0]).dtype)).item()

    def _by_stripe(self, op: Op) -> Stripes | None:
        operands: Any = list(map(self.stripes, op.operand_values))
        if None in operands:
            return None
        name = op.definition.short_name
        edges = sorted({edge for x in operands for edge in x.edges})
        lines = [[x.line_at(at) for x in operands] for at in _samples(edges)]
        if not any(slope for own in lines for slope, _ in own):
            return _merged(edges, [(0, self._applied(op, [constant for _, constant in own])) for own in lines])
        if name in _COMPARISONS:
            differences = ((x[0] - y[0], x[1] - y[1]) for x, y in lines)
            return self._signs(op, Stripes(tuple(edges), tuple(differences)))
        if name != "abs":
            return None
        (x,) = operands
        edges = sorted(set(x.crossings))
        lines = [tuple(int(np.sign(x.at(at))) * part for part in x.line_at(at)) for at in _samples(edges)]
        return _merged(edges, lines)


def _merged(edges: Sequence[int], lines: Sequence[Any]) -> Stripes:
    kept = [index for index in range(len(edges)) if lines[index] != lines[index + 1]]
    return Stripes(tuple(edges[index] for index in kept), (lines[0], *(lines[index + 1] for index in kept)))


def seen_distances(stripes: Stripes, is_flags: bool, hiding: float) -> tuple[float, float] | None:
    """The least and the largest distance at which a mask lets a key be seen, if it lets all between be seen too."""
    seen: list[bool] = []
    for slope, number in stripes.lines:
        if slope or not (is_flags or number == 0 or number <= hiding):
            return None
        seen.append(bool(number) == is_flags)
    if True not in seen:
        return None
    first = seen.index(True)
    count = seen.count(True)
    if not all(seen[first : first + count]):
        return None
    edges = (-math.inf, *stripes.edges, math.inf)
    return edges[first], edges[first + count] - 1
