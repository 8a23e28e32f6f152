"""Ops that index or order each row along one axis by itself."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace

from ...core.diagnostics import require
from ...core.sizes import example
from ..opdef.definition import Emitted, Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.local import Local
from ..opdef.rule import WHOLE, Rule, factors, whole_at
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.terms import Term
from ..opdef.work import picking, scattering
from .indexing import require_indices
from .shapes import axis_of


def _rows(c: Call) -> str:
    """A dimension can be split where the indices cover all of it."""
    axis_of(c.axis, c.arr.ndim)
    shared = (f if a == b else WHOLE for f, a, b in zip(factors(c.arr.ndim), c.arr.shape, c.indices.shape))
    return whole_at("".join(shared), [c.axis])


def _with_axis(c: Call, factor: str) -> str:
    dims, axis = _rows(c), axis_of(c.axis, c.arr.ndim)
    return dims[:axis] + factor + dims[axis + 1 :]


def _indexed_factor(c: Call) -> str:
    """`arr` can be split along the axis if a rank can tell where its tile starts. Booleans have no partial sums."""
    return WHOLE if not c.arr.is_known or c.arr.dtype == "bool" else "v"


def _places_in_tile(c: Call, local: Local, name: str) -> tuple[Term, Term]:
    """The indices from the start of the rank's tile of `name`, and whether each lies in it."""
    indices = Term(local, local.value("indices"))
    start = Term(local, local.constant(local.offset(name, c.axis % c.arr.ndim), indices.dtype))
    places = (indices < 0).choose(indices + c.arr.shape[c.axis], indices) - start
    return places, (places > -1).logical_and(places < local.local_shape(name)[c.axis])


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
    may_be_redefined = True
    is_proved_split = True
    kernels, grad_kernels = picking, scattering

    def infer(self, c: Call) -> Inferred:
        _check_indices(c)
        return c.arr.with_shape(c.indices.shape)

    def rule(self, c: Call) -> Rule:
        taken = _with_axis(c, "n")
        return Rule({"arr": _with_axis(c, _indexed_factor(c)), "indices": taken, "out": taken}, linear=["arr"])

    def localize(self, c: Call, local: Local) -> Emitted:
        if not local.is_split("arr", c.axis):
            return None
        if local.local_spec("arr").size == 0:
            return local.constant(0, c.out.dtype, local.local_shape("out"))
        places, is_own = _places_in_tile(c, local, "arr")
        taken = Term(local, local.value("arr")).take_along_axis(is_own.choose(places, 0), axis=c.axis)
        return is_own.choose(taken, 0).value

    def grad_rule(self, g: Call, derived: Rule) -> Rule:
        if example(g.arr.size) <= example(g.indices.size):
            return derived
        # A partial sum of all of `arr` costs more than making the few incoming elements whole.
        return Rule({**derived.dims, "indices": _rows(g), "out_grad": _rows(g)})

    def grad_localize(self, g: Call, local: Local) -> Emitted:
        if not local.is_split("arr_grad", g.axis):
            return None
        tile = local.local_spec("arr_grad")
        zeros = Term(local, local.constant(0, tile.dtype, tile.shape))
        if tile.size == 0:
            return zeros.value
        places, is_own = _places_in_tile(g, local, "arr_grad")
        own = is_own.choose(Term(local, local.value("out_grad")), 0)
        return zeros.put_along_axis(is_own.choose(places, 0), own, axis=g.axis, reduce="add").value

    def index_limits(self, c: Call) -> dict[str, int]:
        return {"indices": c.arr.shape[c.axis]}

    def counts_along(self, c: Call) -> tuple[str, int]:
        return "arr", c.axis


class PutAlongAxis(OpDef):
    """`arr`, with `values` at `indices` along `axis`. Of two that are assigned, the later stays.

    `reduce` is assign, add, mul, mean, amax or amin. With `include_self`, the element of `arr` takes part in it.
    """

    name = "pd_op.put_along_axis"
    signature = "arr, indices, values -> out"
    attrs = {"axis": Attr("i32"), "reduce": Attr("str", "assign"), "include_self": Attr("bool", True)}
    may_be_redefined = True
    is_proved_split = True

    def infer(self, c: Call) -> Inferred:
        _check_indices(c)
        return c.arr

    def rule(self, c: Call) -> Rule:
        if c.values.shape != c.indices.shape:
            return Rule()
        written = _with_axis(c, _indexed_factor(c))
        return Rule({"arr": written, "indices": _rows(c), "values": _rows(c), "out": written})

    def localize(self, c: Call, local: Local) -> Emitted:
        if not local.is_split("arr", c.axis):
            return None
        arr, values, axis = Term(local, local.value("arr")), Term(local, local.value("values")), c.axis % c.arr.ndim
        places, is_own = _places_in_tile(c, local, "arr")
        # What belongs to other ranks goes to one more element, which is then dropped.
        longer = arr.pad(0.0, paddings=[int(index == 2 * axis + 1) for index in range(2 * arr.ndim)])
        attrs = {"axis": axis, "reduce": c.reduce, "include_self": c.include_self}
        written = longer.put_along_axis(is_own.choose(places, arr.shape[axis]), values, **attrs)
        return written.part(axis, 0, arr.shape[axis]).value

    def index_limits(self, c: Call) -> dict[str, int]:
        return {"indices": c.arr.shape[c.axis]}

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        require(c.values.shape == c.indices.shape, "put_along_axis has no gradient for more values than indices")
        terms = (Term(b, value) for value in (v.arr, v.indices, v.values, v.out, v.out_grad))
        arr_grad, values_grad = _put_gradients(c, *terms)
        return {"arr": arr_grad.value, "values": values_grad.value}

    def counts_along(self, c: Call) -> tuple[str, int]:
        return "arr", c.axis


def _put_gradients(c: Call, arr: Term, indices: Term, values: Term, out: Term, grad: Term) -> tuple[Term, Term]:
    axis = axis_of(c.axis, arr.ndim)

    def take(x: Term) -> Term:
        return x.take_along_axis(indices, axis=axis)

    def filled(value: float, like: Term, dtype: str | None = None) -> Term:
        return like.full_like(value, dtype=dtype or like.dtype)

    def put(x: Term, new: Term, reduce: str = "assign") -> Term:
        return x.put_along_axis(indices, new, axis=axis, reduce=reduce)

    def of_self(x: Term, neutral: float = 0) -> Term:
        """`x` where the element of `arr` bears on the result."""
        return x if c.include_self and c.reduce != "assign" else put(x, filled(neutral, values, x.dtype))

    def count(in_arr: Term, in_values: Term) -> Term:
        return put(of_self(in_arr.to("int32")), in_values.to("int32"), "add")

    if c.reduce == "assign":
        # Only the value that stayed gets the gradient.
        order = arr.call("arange", 0, indices.shape[axis], 1, dtype="int64").along(axis, arr.ndim)
        order = order.broadcast(indices.shape)
        return of_self(grad), take(put(filled(0, arr, "int64"), order)).equal(order).choose(take(grad), 0)
    if c.reduce == "add":
        return of_self(grad).assign(), take(grad)
    if c.reduce == "mean":
        share = grad / count(filled(1, arr), filled(1, values)).to(grad.dtype)
        return of_self(share), take(share)
    if c.reduce in ("amax", "amin"):
        # Ties share the gradient.
        arr_wins, value_wins = arr.equal(out), values.equal(take(out))
        share = grad / count(arr_wins, value_wins).to(grad.dtype)
        return of_self(arr_wins.choose(share, 0)), value_wins.choose(take(share), 0)
    require(c.reduce in ("mul", "multiply"), f"the reduction '{c.reduce}' is unknown")
    # The product of the other factors, without a division by zero.
    is_zero = values.equal(values.like(0))
    nonzero = is_zero.choose(1, values)
    has_other_zero = take(count(filled(0, arr), is_zero)) > is_zero.to("int32")
    others = take(grad * put(of_self(arr, 1), nonzero, "mul")) / nonzero
    return of_self(put(grad, values, "mul")), has_other_zero.choose(0, others)


class Argsort(OpDef):
    """Sorts along `axis`, and says where each element came from. Equal ones keep their order, and NaN is largest."""

    name = "pd_op.argsort"
    signature = "x -> out, indices"
    attrs = {"axis": Attr("i32", -1), "descending": Attr("bool", False), "stable": Attr("bool", False)}
    grad = "indices, x:shape, out_grad -> x_grad"
    may_be_redefined = True

    def infer(self, c: Call) -> Inferred:
        axis_of(c.axis, max(c.x.ndim, 1))
        return [c.x, c.x.with_dtype("int64")]

    def rule(self, c: Call) -> Rule:
        return Rule(dict.fromkeys(("x", "out", "indices"), whole_at(factors(c.x.ndim), [c.axis])))
