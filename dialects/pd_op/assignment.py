"""Assignment to a slice, as in `x[:, 1::2] = values`."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from types import SimpleNamespace

from xdsl.ir import SSAValue

from ...core.diagnostics import require
from ...core.sizes import sliced_range
from ..dist.tensors import DYNAMIC, Spec
from ..opdef.definition import Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.rule import ANY_REDUCTION, WHOLE, Rule, factors, whole_at
from ..opdef.schema import Attr, Call, Inferred, NotConstant
from .shapes import axis_of, common_dtype, same_size

_AXES = {name: Attr("i64[]", ()) for name in ("axes", "decrease_axes", "none_axes")}


def assigned_axes(ndim: int, decrease_axes: Sequence[int], none_axes: Sequence[int]) -> list[int | None]:
    """For each dimension of the region that an indexed assignment writes, its axis of `x`, or None if it is new."""
    dropped = {axis_of(axis, ndim) for axis in decrease_axes}
    axes: list[int | None] = []
    for axis in range(ndim):
        axes += [None] * none_axes.count(axis) + ([] if axis in dropped else [axis])
    return axes + [None for axis in none_axes if axis >= ndim]


def _targets(c: Call, values: Spec) -> list[int | None]:
    """The axis of `x` that each dimension of `values` lines up with."""
    axes = [None] * values.ndim + assigned_axes(c.x.ndim, c.decrease_axes, c.none_axes)
    return axes[len(axes) - values.ndim :]


def _check_fit(c: Call, values: Spec) -> None:
    region = list(c.x.shape)
    bounds = [c.arguments[name] for name in ("starts", "ends", "steps")]
    known = NotConstant not in bounds
    require(not known or {*map(len, bounds)} == {len(c.axes)}, "each axis needs a start, an end and a step")
    for i, axis in enumerate(axis_of(axis, c.x.ndim) for axis in c.axes):
        require(region, "a tensor of rank 0 cannot be sliced")
        if known and region[axis] != DYNAMIC:
            require(c.steps[i] != 0, "a step cannot be 0")
            region[axis] = sliced_range(region[axis], slice(c.starts[i], c.ends[i], c.steps[i]))[1]
        else:
            region[axis] = DYNAMIC
    for size, axis in zip(values.shape, _targets(c, values)):
        fits = size == 1 or same_size(size, 1 if axis is None else region[axis])
        require(fits, f"{values} does not broadcast to a slice of shape {region}")


def _spanned(c: Call, values: Spec) -> list[int]:
    """The axes of `x` along which `values` is not broadcast."""
    return [axis for size, axis in zip(values.shape, _targets(c, values)) if axis is not None and size != 1]


def _gradient_outside(c: Call, b: Emitter, v: SimpleNamespace) -> SSAValue:
    if not c.axes:
        return b.zeros_like(v.out_grad)
    return b.set_value_with_tensor(v.out_grad, b.constant(0, c.x.dtype, [1]), v.starts, v.ends, v.steps, axes=c.axes)


class _Assignment(OpDef):
    has_inplace_form = True
    may_be_redefined = True

    def flops(self, c: Call) -> int:
        return 0


class SetValueWithTensor(_Assignment):
    """`x`, with `values` broadcast over a strided slice. With no `axes`, that is all of `x`."""

    name = "pd_op.set_value_with_tensor"
    signature = "x, values, starts:ints, ends:ints, steps:ints -> out"
    attrs = _AXES

    def infer(self, c: Call) -> Inferred:
        common_dtype(c.x, c.values)
        _check_fit(c, c.values)
        return c.x

    def rule(self, c: Call) -> Rule:
        x = whole_at(factors(c.x.ndim), c.axes)
        pairs = zip(c.values.shape, _targets(c, c.values))
        values = "".join(WHOLE if axis is None or size == 1 != c.x.shape[axis] else x[axis] for size, axis in pairs)
        return Rule({"x": x, "values": values, "out": x}, linear=["x+values"], carries=ANY_REDUCTION)

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        gradients = {"x": _gradient_outside(c, b, v)} if "x" in needed else {}
        if "values" in needed:
            inside = b.strided_slice(v.out_grad, c.starts, c.ends, c.steps, axes=c.axes) if c.axes else v.out_grad
            summed = [axis for axis in range(c.x.ndim) if axis not in _spanned(c, c.values)]
            gradients["values"] = b.reshape(b.sum(inside, summed) if summed else inside, list(c.values.shape))
        return gradients


class SetValue(_Assignment):
    """`set_value_with_tensor` with the constant `values`, of `shape`."""

    name = "pd_op.set_value"
    signature = "x, starts:ints, ends:ints, steps:ints -> out"
    attrs = {**_AXES, "shape": Attr("i64[]"), "values": Attr("scalar[]")}

    def infer(self, c: Call) -> Inferred:
        require(len(c.values) == math.prod(c.shape), f"{len(c.values)} values do not fill the shape {list(c.shape)}")
        _check_fit(c, c.x.with_shape(c.shape))
        return c.x

    def rule(self, c: Call) -> Rule:
        x = whole_at(factors(c.x.ndim), [*c.axes, *_spanned(c, c.x.with_shape(c.shape))])
        return Rule({"x": x, "out": x})

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        return {"x": _gradient_outside(c, b, v)}
