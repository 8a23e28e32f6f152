"""Inputs, outputs and constants."""

from __future__ import annotations

from ...core.diagnostics import require
from ..dist.tensors import Spec
from ..opdef.definition import Emitted, OpDef
from ..opdef.local import Local
from ..opdef.rule import Rule, factors
from ..opdef.schema import Attr, Call, Inferred
from ..pir.ops import Declaration, Publication

_LARGEST_SETTING = 64

# Paddle's `shape` is sometimes global and sometimes local, so the result type is the truth. An attribute
# named `shape` or `dtype` whose default is None may be left out, and export fills it in from that type.
TYPE_ATTRS = {"shape": Attr("int_array", None), "dtype": Attr("dtype", None), "place": Attr("place", "undefined:0")}


def declared_type(c: Call) -> Spec:
    """The result type of an op that has `TYPE_ATTRS`."""
    if c.results:
        out = c.results[0]
        require(c.dtype in (None, "Undefined", out.dtype), f"dtype is {c.dtype}, but the result is {out}")
        return out
    require(c.shape is not None, "the attribute 'shape' is missing")
    return Spec(c.shape, c.dtype or "float32")


class _Typed(OpDef):
    signature = "-> out"
    restated = tuple(TYPE_ATTRS)

    def infer(self, c: Call) -> Inferred:
        return declared_type(c)

    def rule(self, c: Call) -> Rule:
        return Rule({"out": factors(c.out.ndim)})

    def localize(self, c: Call, local: Local) -> Emitted:
        if c.shape is not None:
            local.update(shape=local.local_shape("out"))


class Data(_Typed, Declaration):
    """An input that is fed for each micro-batch or, if it is `persistable`, a variable."""

    name = "pd_op.data"
    attrs = TYPE_ATTRS
    declares = "name"


class Fetch(Publication):
    """Names an output, in a saved model."""

    name = "pd_op.fetch"
    signature = "x -> out"
    attrs = {"col": Attr("i32", 0)}
    publishes = "name"
    views = {"out": "x"}

    def rule(self, c: Call) -> Rule:
        return Rule(dict.fromkeys(("x", "out"), factors(c.x.ndim)))


class Full(_Typed):
    """A tensor filled with `value`."""

    name = "pd_op.full"
    attrs = {**TYPE_ATTRS, "value": Attr("scalar")}
    strides = "repeated"

    def constant(self, c: Call) -> tuple[float, ...] | None:
        if not c.out.is_static or c.out.size > _LARGEST_SETTING:
            return None
        is_whole = not c.out.is_float and isinstance(c.value, int | float) and c.value % 1 == 0
        return (int(c.value) if is_whole else c.value,) * c.out.size


class FullIntArray(OpDef):
    """A vector of integers, such as a shape or a list of axes."""

    name = "pd_op.full_int_array"
    signature = "-> out"
    attrs = {"value": Attr("i64[]"), "dtype": Attr("dtype", None), "place": Attr("place", "cpu")}
    restated = ("dtype", "place")

    def infer(self, c: Call) -> Inferred:
        return Spec((len(c.value),), (c.dtype != "Undefined" and c.dtype) or (c.out.dtype if c.results else "int64"))

    def rule(self, c: Call) -> Rule:
        return Rule({"out": "."})

    def constant(self, c: Call) -> tuple[float, ...] | None:
        return c.value
