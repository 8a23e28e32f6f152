"""Finds the masks that are constant and let each query see just a band of keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ...analysis.execution.order import read_values
from ...core.sizes import Size, Undecided
from ...dialects import pd_op
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, is_list, producer, spec_of
from ...dialects.pd_op import ExpandOp, FullLikeOp, FullOp, ReshapeOp, SubtractOp, TrilOp, TriuOp
from ...dialects.pd_op.attention import HIDING
from ...dialects.pd_op.elementwise import Elementwise
from ...dialects.pir.module import has_effect, specs_in
from ...dialects.pir.sizes import attribute_sizes
from ...kernels.dispatch import BoundKernel, kernel_for
from ...kernels.dtypes import Array, numpy_dtype, widened
from .stripes import IndexFormulas, Ramp, seen_distances

_LARGEST = 1 << 27
_BLOCK = 1 << 22
# These give the same when both their operands grow by one.
_OF_A_DIFFERENCE = (SubtractOp, pd_op.LessThanOp, pd_op.LessEqualOp, pd_op.GreaterThanOp, pd_op.GreaterEqualOp)


class _TooLarge(Exception):
    """The elements of a constant cannot be listed."""


def _squeezed(array: Array) -> Array:
    """With a size of 1 on each dimension along which it does not change."""
    for dim in range(array.ndim):
        first = array[(*[slice(None)] * dim, slice(0, 1))]
        array = first if array.strides[dim] == 0 or (array == first).all() else array
    return array


def _blank(value: SSAValue) -> Array:
    """For an operand of which only the shape is read."""
    return np.broadcast_to(np.empty(()), spec_of(value).shape)


def _rows(array: Array, rows: slice) -> Array:
    return array[..., rows, :] if array.ndim > 1 and array.shape[-2] > 1 else array


class Constants:
    """The values that depend on no input. A mask is evaluated some rows at a time, and for one item of the batch."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.values: set[SSAValue] = set()
        self.formulas = IndexFormulas()
        self._arrays: dict[SSAValue, Any] = {}
        self._squeezed: dict[SSAValue, Array] = {}
        self._bands: dict[tuple[SSAValue, int, int], dict[str, object] | None] = {}
        self.add(ops)

    def add(self, ops: Sequence[Op]) -> None:
        for op in ops:
            d = op.definition
            is_pure = d.packs or (
                kernel_for(d) and not (has_effect(op) or d.may_be_random or any(map(is_list, op.results)))
            )
            is_pure = is_pure and all(spec and spec.is_known for spec in specs_in(op.results))
            if is_pure and self.values.issuperset(read_values(op)) and not any(map(is_overwritten, op.results)):
                self.values.update(op.results)

    def whole(self, value: SSAValue) -> Any:
        if value not in self._arrays:
            op = producer(value)
            if op.definition.packs:
                return list(map(self.whole, op.operand_values))
            if not spec_of(value).is_static or attribute_sizes(op) or spec_of(value).size > _LARGEST:
                raise _TooLarge
            operands = [self.whole(v) if v in self.values else _blank(v) for v in op.operand_values]
            self._arrays.update(zip(op.results, BoundKernel(op)(operands)))
        return self._arrays[value]

    def counts(self, value: SSAValue) -> bool:
        """Whether it holds 0, 1, 2 and so on along its last dimension."""
        if value not in self.values:
            return False
        try:
            return bool((self.whole(value) == np.arange(spec_of(value).shape[-1])).all())
        except (_TooLarge, Undecided):
            form = self.formulas.of(value)
            return isinstance(form, Ramp) and form.plus(Ramp(0, (1,)), -1).is_level and form.first == 0

    def rows(self, value: SSAValue, rows: slice) -> Array:
        """It broadcasts to those rows of the value."""
        op, spec = producer(value), spec_of(value)
        if isinstance(op, FullOp | FullLikeOp):
            return np.array(call_of(op).value).astype(numpy_dtype(spec.dtype))
        if isinstance(op, ExpandOp):
            return self.rows(op.x, rows)
        if isinstance(op, ReshapeOp) and spec.shape[-2:] == spec_of(op.x).shape[-2:] and set(spec.shape[:-2]) == {1}:
            return self.rows(op.x, rows)
        if spec.ndim > 1 and 1 not in spec.shape[-2:]:
            if isinstance(op, TrilOp | TriuOp):
                x = self.rows(op.x, rows)
                ahead = np.arange(spec.shape[-1]) - np.arange(spec.shape[-2])[rows, None]
                return np.where(
                    ahead <= op.diagonal if isinstance(op, TrilOp) else ahead >= op.diagonal, x, x.dtype.type()
                )
            if isinstance(op.definition, Elementwise):
                ports = zip(op.definition.operands, op.operand_values)
                operands = [self.whole(v) if port.is_setting else self.rows(v, rows) for port, v in ports]
                return np.asarray(BoundKernel(op).unchecked(operands)).astype(numpy_dtype(spec.dtype), copy=False)
        if value not in self._squeezed:
            self._squeezed[value] = _squeezed(self.whole(value))
        return _rows(self._squeezed[value], rows)

    def _steps(self, value: SSAValue) -> tuple[int, int] | None:
        """By how much a row or a column of integers grows from query to query, and from key to key."""
        spec = spec_of(value)
        if spec.is_float or min((1, 1, *spec.shape)[-2:]) > 1:
            return None
        array = np.atleast_2d(self.rows(value, slice(None))).astype(np.int64)
        steps = [np.unique(np.diff(array, axis=axis)) for axis in (-2, -1)]
        if any(len(found) > 1 for found in steps):
            return None
        return int(steps[0].sum()), int(steps[1].sum())

    def _is_alike_along_diagonals(self, value: SSAValue) -> bool:
        """Then its first row and its last say all, and a long sequence takes no time."""
        op = producer(value)
        if isinstance(op, FullOp | FullLikeOp) or spec_of(value).size == 1 or self._steps(value) == (0, 0):
            return True
        if isinstance(op, ExpandOp | TrilOp | TriuOp):
            return self._is_alike_along_diagonals(op.x)
        if isinstance(op, ReshapeOp):
            return spec_of(value).shape[-2:] == spec_of(op.x).shape[-2:] and self._is_alike_along_diagonals(op.x)
        if isinstance(op, _OF_A_DIFFERENCE) and {self._steps(op.x), self._steps(op.y)} == {(1, 0), (0, 1)}:
            return True
        return isinstance(op.definition, Elementwise) and all(map(self._is_alike_along_diagonals, op.operand_values))

    def band(self, mask: SSAValue, queries: int, keys: int) -> dict[str, object] | None:
        """The attributes of `flash_attn` that do what the mask does, if there are such."""
        key = (mask, queries, keys)
        if key not in self._bands:
            self._bands[key] = None
            if mask in self.values and 0 not in (queries, keys):
                with suppress(_TooLarge, Undecided), np.errstate(all="ignore"):
                    self._bands[key] = self._band(*key)
        return self._bands[key]

    def _band_of_any_size(self, mask: SSAValue, queries: int, keys: int) -> dict[str, object] | None:
        stripes = self.formulas.stripes(mask)
        seen = stripes and seen_distances(stripes, spec_of(mask).dtype == "bool", HIDING)
        if seen is None:
            return None
        least, most = seen
        band: dict[str, object] = {"causal": most == 0}
        if least > -math.inf:
            band["window_size_left"] = -least
        if 0 < most < math.inf:
            band["window_size_right"] = most
        sees_all = (least, most) == (-math.inf, math.inf)
        if sees_all or (queries == keys and least <= 0 <= most):
            return band
        return None

    def _seen(self, mask: SSAValue, start: int, stop: int, keys: int) -> Array | None:
        block = widened(self.rows(mask, slice(start, stop)))
        if block.dtype != bool and not ((block == 0) | (block <= HIDING)).all():
            return None
        block = np.atleast_2d(block if block.dtype == bool else block == 0)
        first = block[(0,) * (block.ndim - 2)]
        return (
            np.broadcast_to(first, (stop - start, keys)) if block.size == first.size or (block == first).all() else None
        )

    def _band(self, mask: SSAValue, queries: int, keys: int) -> dict[str, object] | None:
        if isinstance(queries, Size) or isinstance(keys, Size):
            return self._band_of_any_size(mask, queries, keys)
        top, bottom = (self._seen(mask, row, row + 1, keys) for row in (0, queries - 1))
        if top is None or bottom is None or not (top.any() and bottom.any()):
            return None
        last, first, step = int(top.nonzero()[1][-1]), int(bottom.argmax()), max(_BLOCK // keys, 1)
        starts: Sequence[int] = range(0, queries, step)
        if len(starts) > 2 and self._is_alike_along_diagonals(mask):
            # Every diagonal crosses one of these rows.
            step = 1
            starts = sorted({*range(0, queries, keys), queries - 1})
        for start in starts:
            rows, columns = np.arange(start, min(start + step, queries))[:, None], np.arange(keys)
            expected = (columns <= rows + last) & (columns >= rows + first - queries + 1)
            seen = self._seen(mask, start, start + len(rows), keys)
            if seen is None or not np.array_equal(seen, expected) or not expected.any(1).all():
                return None
        offset = min(keys - queries, last)
        left, is_causal = offset - (first - queries + 1), last == offset < keys - 1
        if left < 0:
            return None
        return {
            "causal": is_causal,
            "window_size_left": left if first else None,
            "window_size_right": last - offset if offset < last < keys - 1 else None,
            "query_offset": None if offset == keys - queries else offset,
        }
