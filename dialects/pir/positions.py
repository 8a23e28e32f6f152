"""Sets of positions, which say what `--unpad` keeps. A set is booleans of the shape [rows, length].

`pd_op.logical_or` gives the union of two sets, and a `pd_op.full` of true is the set of all positions.
"""

from __future__ import annotations

import math
from types import SimpleNamespace

from ...core.diagnostics import require
from ...core.sizes import is_at_most
from ..dist.tensors import Spec
from ..opdef.definition import Formula, OpDef
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.terms import Term
from ..pd_op.indexing import require_indices


def require_set(name: str, spec: Spec) -> None:
    require(spec.ndim == 2 and spec.dtype == "bool", f"{name} should be booleans [rows, length], but is {spec}")


def counting(like: Term, length: int) -> Term:
    """The numbers from 0, as one row."""
    return like.call("arange", 0, length, 1, dtype="int64").view(1, length)


def _declared_set(c: Call) -> Spec:
    require(len(c.shape) == 2, f"shape should be [rows, length], not {list(c.shape)}")
    return Spec(c.shape, "bool")


class UnequalPositions(OpDef):
    """The positions at which `x` is not `number`. It has an element for each position of all rows, or of one."""

    name = "pir.unequal_positions"
    attrs = {"number": Attr("f64", 0.0), "shape": Attr("i64[]")}

    def infer(self, c: Call) -> Inferred:
        found = _declared_set(c)
        fits = c.x.size in (math.prod(c.shape), c.shape[1])
        require(fits, f"x is {c.x}, which has no element for each of {list(c.shape)} positions")
        return found

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        x = t.x.view(-1, c.shape[1])
        if x.dtype != "bool":
            x = x.not_equal(x.like(c.number))
        elif c.number:
            x = x.logical_not()
        return x.broadcast(c.shape)


class PickedPositions(OpDef):
    """In each row, the positions that this row of `indices` names."""

    name = "pir.picked_positions"
    signature = "indices -> out"
    attrs = {"shape": Attr("i64[]")}

    def infer(self, c: Call) -> Inferred:
        found = _declared_set(c)
        require_indices("indices", c.indices)
        require(c.indices.shape[:1] == c.shape[:1], f"indices should have {c.shape[0]} rows, but is {c.indices}")
        return found

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        rows, length = c.shape
        indices = t.indices.to("int64").view(rows, -1, 1)
        indices = (indices < 0).choose(indices + length, indices)
        is_named = indices.equal(counting(indices, length).view(1, 1, length))
        return is_named.to("int32").sum([1]) > 0


class ShiftedPositions(OpDef):
    """The positions `x` of a slice that begins at `start`, in the rows of `length` that it is cut from."""

    name = "pir.shifted_positions"
    attrs = {"start": Attr("i64", 0), "length": Attr("i64")}

    def infer(self, c: Call) -> Inferred:
        require_set("x", c.x)
        fits = is_at_most(0, c.start) and is_at_most(c.start + c.x.shape[1], c.length)
        require(fits, f"{c.x.shape[1]} positions from {c.start} do not lie within {c.length}")
        return c.x.with_shape((c.x.shape[0], c.length))

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        after = c.length - c.start - c.x.shape[1]
        return t.x.to("int32").pad(0, paddings=[0, 0, c.start, after]) > 0


class AttendedPositions(OpDef):
    """The `queries`, the keys that they may see, and all positions in between.

    `mask` is that of the attention, and is the same for all queries of a row. If it is boolean, it hides keys.
    """

    name = "pir.attended_positions"
    signature = "queries, mask? -> out"
    attrs = {"causal": Attr("bool", False)}

    def infer(self, c: Call) -> Inferred:
        require_set("queries", c.queries)
        if c.mask is not None:
            fits = not c.mask.is_float and c.mask.shape[1:] == (1, 1, c.queries.shape[1])
            require(fits, f"mask should have a boolean or an integer for each key, but is {c.mask}")
        return c.queries

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        length = c.queries.shape[1]
        places = counting(t.queries, length)
        if c.mask is not None and c.mask.dtype == "bool":
            seen = t.queries.logical_or(t.mask.view(-1, length))
        else:
            seen = t.queries.logical_or(t.queries.logical_not())
        first = seen.choose(places, length).min([1], keepdim=True)
        last = t.queries.choose(places, -1).max([1], keepdim=True)
        if not c.causal:
            # A row without queries needs no keys.
            last = (last < 0).choose(last, seen.choose(places, -1).max([1], keepdim=True))
        return places.greater_equal(first).logical_and(places.less_equal(last))
