"""Ops that make a tensor from settings, attributes or another tensor's shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import SSAValue

from ...core.diagnostics import require
from ...core.sizes import Size, larger
from ..dist.tensors import DYNAMIC, Spec
from ..opdef.definition import Emitted, OpDef, define
from ..opdef.local import Local
from ..opdef.rule import WHOLE, Rule, factors
from ..opdef.schema import Attr, Call, Inferred
from .constants import TYPE_ATTRS, declared_type
from .indexing import require_indices
from .reshaping import Movement

PLACE = TYPE_ATTRS["place"]
_LARGEST_SETTING = 64


def dtype_or(dtype: str | None, default: str) -> str:
    return default if dtype is None or dtype == "Undefined" else dtype


class Shaped(OpDef):
    """An op that fills a tensor of the given `shape`, so that each rank can make its own tile."""

    restated = tuple(TYPE_ATTRS)
    is_proved_split = True

    def infer(self, c: Call) -> Inferred:
        require(all(size >= 0 for size in c.shape), f"the shape {list(c.shape)} holds a negative size")
        return Spec(c.shape, dtype_or(c.dtype, c.out.dtype if c.results else "float32"))

    def rule(self, c: Call) -> Rule:
        return Rule({"out": factors(len(c.shape))})

    def localize(self, c: Call, local: Local) -> Emitted:
        if local.is_split("out"):
            local.update(shape=local.local_shape("out"))


class _ShapeOf(OpDef):
    signature = "input:shape -> out"
    dtype: ClassVar[str]

    def infer(self, c: Call) -> Inferred:
        return Spec((c.input.ndim,), self.dtype)

    def rule(self, c: Call) -> Rule:
        return Rule({"out": WHOLE})

    def constant(self, c: Call) -> tuple[float, ...] | None:
        return c.input.shape if c.input.is_known else None

    def localize(self, c: Call, local: Local) -> Emitted:
        def vector(values: Sequence[int]) -> SSAValue:
            return local.assign_value(shape=(len(values),), dtype=self.dtype, values=values)

        whole = c.input.shape
        if c.input.is_known:
            return vector(whole)
        if not local.is_split("input"):
            return None
        sizes = local.emit(self.name, local.value("input"))
        for dim, size in enumerate(whole):
            if size == DYNAMIC and local.is_split("input", dim):
                total = local.reduce_over(sizes, local.group("input", dim), "sum")
                only_dim = vector([int(i == dim) for i in range(len(whole))])
                sizes = local.add(sizes, local.multiply(local.subtract(total, sizes), only_dim))
        return local.add(sizes, vector([size - held for size, held in zip(whole, local.local_shape("input"))]))


define("pd_op.shape", _ShapeOf, "The tensor's global shape, as int32.", dtype="int32")
define("pd_op.shape64", _ShapeOf, "The tensor's global shape, as int64.", dtype="int64")


class FullLike(Movement):
    """A tensor of the operand's shape, filled with `value`."""

    name = "pd_op.full_like"
    signature = "x:shape, value:float -> out"
    attrs = {"dtype": Attr("dtype", None), "place": PLACE}
    strides = "repeated"
    restated = ("dtype", "place")

    def infer(self, c: Call) -> Inferred:
        return c.x.with_dtype(dtype_or(c.dtype, c.x.dtype))

    def rule(self, c: Call) -> Rule:
        return Rule(dict.fromkeys(("x", "out"), factors(c.x.ndim)))


class FullWithTensor(Shaped, Movement):
    """A tensor filled with the one element of `value`."""

    name = "pd_op.full_with_tensor"
    signature = "value, shape:ints -> out"
    attrs = {"dtype": Attr("dtype", None)}
    strides = "repeated"

    def infer(self, c: Call) -> Inferred:
        require(c.value.size == 1, f"value should hold one element, but is {c.value}")
        return super().infer(c)


def range_length(start: float, end: float, step: float) -> int:
    if isinstance(end - start, Size):
        return larger(-((start - end) // step), 0)
    require(
        step != 0 and math.isfinite(step + (end - start) / step), f"there is no range from {start} to {end} by {step}"
    )
    return max(
        0,
        int(-((start - end) // step)) if start % 1 == end % 1 == step % 1 == 0 else math.ceil((end - start) / step),
    )


class Arange(Movement):
    """The numbers from `start` up to `end`, in steps of `step`."""

    name = "pd_op.arange"
    signature = "start:float, end:float, step:float -> out"
    attrs = {"dtype": Attr("dtype", None), "place": PLACE}
    restated = ("dtype", "place")

    def infer(self, c: Call) -> Inferred:
        dtype = dtype_or(c.dtype, c.out.dtype if c.results else "float64")
        return Spec((range_length(c.start, c.end, c.step),), dtype)


def _filled(c: Call, out: Spec) -> Spec:
    require(out.is_static and len(c.values) == out.size, f"{len(c.values)} values do not fill {out}")
    return out


class AssignValue(OpDef):
    """A tensor whose elements are listed in `values`."""

    name = "pd_op.assign_value"
    signature = "-> out"
    attrs = {**TYPE_ATTRS, "shape": Attr("i32[]", None), "values": Attr("scalar[]")}
    restated = tuple(TYPE_ATTRS)

    def infer(self, c: Call) -> Inferred:
        return _filled(c, declared_type(c))

    def constant(self, c: Call) -> tuple[float, ...] | None:
        if len(c.values) > _LARGEST_SETTING:
            return None
        return c.values if c.out.is_float else tuple(int(v) if isinstance(v, float) else v for v in c.values)


class AssignValueInPlace(Movement):
    """Overwrites `output` with the elements listed in `values`."""

    name = "pd_op.assign_value_"
    signature = "output -> out"
    attrs = AssignValue.attrs
    inplace = {"out": "output"}
    restated = tuple(TYPE_ATTRS)

    def infer(self, c: Call) -> Inferred:
        return _filled(c, Spec(c.output.shape if c.shape is None else c.shape, dtype_or(c.dtype, c.output.dtype)))


class OneHot(Movement):
    """Adds a last dimension of `num_classes` float32 entries, which is 1 at each index and 0 elsewhere."""

    name = "pd_op.one_hot"
    signature = "x, num_classes:int -> out"

    def infer(self, c: Call) -> Inferred:
        require_indices("x", c.x)
        require(c.num_classes >= 0, f"num_classes is {c.num_classes}")
        return Spec((*c.x.shape, c.num_classes), "float32")

    def rule(self, c: Call) -> Rule:
        return Rule({"x": factors(c.x.ndim), "out": factors(c.x.ndim) + WHOLE})

    def index_limits(self, c: Call) -> dict[str, int]:
        return {"x": c.num_classes}
