"""Ops that index or order each row along one axis by itself."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace

from ...core.diagnostics import require
from ..opdef.definition import Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.rule import WHOLE, Rule, factors, whole_at
from ..opdef.schema import Attr, Call, Inferred
from .indexing import require_indices
from .shapes import axis_of


def _rows(c: Call) -> str:
    """A dimension can be split where the indices cover all of it."""
    axis_of(c.axis, c.arr.ndim)
    shared = (f if a == b else WHOLE for f, a, b in zip(factors(c.arr.ndim), c.arr.shape, c.indices.shape))
    return whole_at("".join(shared), [c.axis])


def _check_indices(c: Call) -> None:
    require_indices("indices", c.indices)
    require(c.indices.ndim == c.arr.ndim, f"arr is {c.arr}, but indices is {c.indices}")
    axis_of(c.axis, c.arr.ndim)


class TakeAlongAxis(OpDef):
    """For each element of `indices`, the element of `arr` that has that position along `axis`."""

    name = "pd_op.take_along_axis"
    signature = "arr, indices -> out"
    attrs = {"axis": Attr("i32")}
    grad = "arr:shape, indices, out_grad -> arr_grad"
    is_replaceable = True

    def infer(self, c: Call) -> Inferred:
        _check_indices(c)
        return c.arr.with_shape(c.indices.shape)

    def rule(self, c: Call) -> Rule:
        return Rule(dict.fromkeys(("arr", "indices", "out"), _rows(c)), linear=["arr"])

    def index_limits(self, c: Call) -> dict[str, int]:
        return {"indices": c.arr.shape[c.axis]}


class PutAlongAxis(OpDef):
    """`arr`, with `values` assigned or added at `indices` along `axis`. Of two that are assigned, the later stays."""

    name = "pd_op.put_along_axis"
    signature = "arr, indices, values -> out"
    attrs = {"axis": Attr("i32"), "reduce": Attr("str", "assign"), "include_self": Attr("bool", True)}
    is_replaceable = True

    def infer(self, c: Call) -> Inferred:
        _check_indices(c)
        return c.arr

    def rule(self, c: Call) -> Rule:
        is_alike = c.values.shape == c.indices.shape
        return Rule(dict.fromkeys(("arr", "indices", "values", "out"), _rows(c))) if is_alike else Rule()

    def index_limits(self, c: Call) -> dict[str, int]:
        return {"indices": c.arr.shape[c.axis]}

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        is_plain = c.reduce == "assign" or (c.reduce == "add" and c.include_self)
        require(is_plain and c.values.shape == c.indices.shape, f"put_along_axis by {c.reduce} has no gradient here")
        taken = b.take_along_axis(v.out_grad, v.indices, axis=c.axis)
        if c.reduce == "add":
            return {"arr": b.assign(v.out_grad), "values": taken}
        # Only the value that stayed gets the gradient.
        axis, size = axis_of(c.axis, c.arr.ndim), c.indices.shape[c.axis]
        order = b.reshape(b.arange(0, size, 1, dtype="int64"), [size, *[1] * (c.arr.ndim - axis - 1)])
        order = b.expand(order, list(c.indices.shape))
        last = b.put_along_axis(b.constant(0, "int64", c.arr.shape), v.indices, order, axis=axis)
        stayed = b.equal(b.take_along_axis(last, v.indices, axis=axis), order)
        zeros = b.zeros_like(taken)
        return {
            "arr": b.put_along_axis(v.out_grad, v.indices, zeros, axis=axis),
            "values": b.where(stayed, taken, zeros),
        }


class Argsort(OpDef):
    """Sorts along `axis`, and says where each element came from. Equal ones keep their order, and NaN is largest."""

    name = "pd_op.argsort"
    signature = "x -> out, indices"
    attrs = {"axis": Attr("i32", -1), "descending": Attr("bool", False), "stable": Attr("bool", False)}
    grad = "indices, x:shape, out_grad -> x_grad"
    is_replaceable = True

    def infer(self, c: Call) -> Inferred:
        axis_of(c.axis, max(c.x.ndim, 1))
        return [c.x, c.x.with_dtype("int64")]

    def rule(self, c: Call) -> Rule:
        return Rule(dict.fromkeys(("x", "out", "indices"), whole_at(factors(c.x.ndim), [c.axis])))
