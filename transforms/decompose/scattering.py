"""Ops that write at indices or under a mask."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.diagnostics import require
from ...dialects.opdef.terms import Term
from ...dialects.pd_op.shapes import broadcast_shapes
from .indexing import flat_index, places_in_rows
from .table import decomposition


def _put_rows(x: Term, rows: Term, values: Term, reduce: str, include_self: bool = True) -> Term:
    places = rows.along(0, x.ndim).broadcast(values.shape)
    return x.put_along_axis(places, values, axis=0, reduce=reduce, include_self=include_self)


@decomposition("scatter")
def scatter(x: Term, index: Term, updates: Term, *, overwrite: bool) -> Term:
    """Without `overwrite`, the updates of one row are summed, and still replace it."""
    values = updates.view(-1, *x.shape[1:]).part(0, 0, index.spec.size)
    return _put_rows(x, index, values, "assign") if overwrite else _put_rows(x, index, values, "add", False)


def _put_under_mask(x: Term, mask: Term, values: Term, accumulate: bool) -> Term:
    rest = x.shape[mask.ndim :]
    require(mask.shape == x.shape[: mask.ndim], "its mask does not cover the first dimensions")
    if values.ndim > len(rest):
        count, row = math.prod(values.shape[: values.ndim - len(rest)]), values.shape[values.ndim - len(rest) :]
        if count == 1:
            values = values.view(*row)
        else:
            # A row for each true element, in order.
            flags = mask.view(-1)
            places = flags.choose(flags.to("int64").cumsum(0) - 1, 0)
            values = values.view(count, *row).gather(places, 0).view(*mask.shape, *row)
    return mask.view(*mask.shape, *[1] * len(rest)).choose(x + values if accumulate else values, x)


@decomposition("index_put")
def index_put(x: Term, indices: Sequence[Term], values: Term, *, accumulate: bool) -> Term:
    require(values.spec.size, "it has no values")
    if any(index.dtype == "bool" for index in indices):
        require(len(indices) == 1, "it has a mask among other indices")
        return _put_under_mask(x, indices[0], values, accumulate)
    lead = broadcast_shapes(*(index.shape for index in indices))
    indexed, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    indices = [index.to("int64").broadcast(lead) for index in indices]
    values = values.view(*values.shape[max(values.ndim - len(lead) - len(rest), 0) :]).broadcast((*lead, *rest))
    reduce = "add" if accumulate else "assign"
    if found := places_in_rows(x, indices):
        table, places = found
        return table.put_along_axis(places, values.view(*places.shape), axis=1, reduce=reduce).view(*x.shape)
    table = x.view(math.prod(indexed), *rest)
    rows = flat_index(x.call("stack", indices, axis=-1), indexed)
    return _put_rows(table, rows, values.view(*rows.shape, *rest), reduce).view(*x.shape)
