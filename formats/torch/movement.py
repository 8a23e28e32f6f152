"""`aten` ops that make, reshape or index tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...core.diagnostics import require
from ...dialects.opdef.terms import Term
from ...dialects.pd_op.shapes import broadcast_shapes
from .table import Out, converts

converts("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")(lambda o, x: x.view(*o.spec.shape))
converts("clone", "alias", "_to_copy", "contiguous", "lift_fresh_copy")(lambda o, x: o.term(x))
converts("detach")(lambda o, x: x.detached())
converts("copy")(lambda o, _, x: o.term(x).broadcast(o.spec.shape))
converts("expand")(lambda o, x: x.broadcast(o.spec.shape))
converts("permute")(lambda o, x, dims: x.permuted(*(dim % x.ndim for dim in dims)))
converts("repeat")(lambda o, x, times: x.tile(list(times)))
converts("flip")(lambda o, x, dims: x.raw("flip", [x], [o.spec], axis=tuple(dims)))
converts("tril")(lambda o, x, diagonal: x.tril(diagonal=diagonal))
converts("triu")(lambda o, x, diagonal: x.triu(diagonal=diagonal))
converts("full", "full_like")(lambda o, _, value: o.filled(value))
converts("scalar_tensor")(lambda o, value: o.filled(value))
converts("empty", "empty_strided", "empty_permuted")(lambda o: o.filled(0))
converts("index_select")(lambda o, x, dim, index: x.gather(index.view(-1), dim % x.ndim))
converts("gather")(lambda o, x, dim, index: x.take_along_axis(index, axis=dim))


@converts("arange.start_step")
def arange(o: Out, start: float, _: float, step: float) -> Term:
    counted = o.term(Term(o.b, o.b.arange(0, o.spec.size, 1, dtype="int64")))
    return counted if (start, step) == (0, 1) else counted * step + start


@converts("slice.Tensor")
def slice_(o: Out, x: Term, dim: int, start: int | None, end: int | None, step: int) -> Term:
    places = range(x.shape[dim])[start:end:step]
    return x.part(dim, places.start, len(places), step) if places else o.filled(0)


@converts("select.int")
def select(o: Out, x: Term, dim: int, index: int) -> Term:
    return x.part(dim, index % x.shape[dim], 1).view(*o.spec.shape)


@converts("slice_scatter")
def slice_scatter(o: Out, x: Term, values: Term, dim: int, start: int | None, end: int | None, step: int) -> Term:
    size = x.shape[dim]
    sources = {place: size + index for index, place in enumerate(range(size)[start:end:step])}
    return x.call("concat", [x, o.term(values)], dim % x.ndim).pick(dim, [sources.get(i, i) for i in range(size)])


@converts("select_scatter")
def select_scatter(o: Out, x: Term, values: Term, dim: int, index: int) -> Term:
    row = values.view(*(1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape)))
    return slice_scatter(o, x, row, dim, index % x.shape[dim], index % x.shape[dim] + 1, 1)


@converts("cat")
def concatenate(o: Out, xs: Sequence[Term], dim: int) -> Term:
    parts = [o.term(x) for x in xs if x.spec.size]
    return parts[0].call("concat", parts, dim % o.spec.ndim) if parts else o.filled(0)


@converts("split_with_sizes")
def split(o: Out, x: Term, sizes: Sequence[int], dim: int) -> list[Term]:
    return x.split(list(sizes), dim % x.ndim)


@converts("constant_pad_nd")
def pad(o: Out, x: Term, counts: Sequence[int], value: float) -> Term:
    """The counts start at the last dimension, and a negative one crops."""
    pairs = [(0, 0)] * (x.ndim - len(counts) // 2) + list(zip(counts[::2], counts[1::2]))[::-1]
    for dim, (before, after) in enumerate(pairs):
        x = x.part(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
    paddings = [max(count, 0) for pair in pairs for count in pair]
    return x.pad(value + 0, paddings=paddings) if any(paddings) else x


def _coordinates(x: Term, indices: Sequence[Term | None]) -> tuple[list[int], Term, int]:
    """The order that puts the indexed dimensions first, their coordinates, and where NumPy's rule puts the result's."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    require(all(index.dtype != "bool" for index in given.values()), "a mask gives it a size that depends on the data")
    shape = broadcast_shapes(*(index.shape for index in given.values()))
    stacked = x.call("stack", [index.to("int64").broadcast(shape) for index in given.values()], axis=len(shape))
    order = [*given, *(dim for dim in range(x.ndim) if dim not in given)]
    return order, stacked, min(given) if max(given) - min(given) < len(given) else 0


@converts("index.Tensor")
def index(o: Out, x: Term, indices: Sequence[Term | None]) -> Term:
    order, coordinates, place = _coordinates(x, indices)
    x, (*lead, count) = x.permuted(*order), coordinates.shape
    picked = x.raw("gather_nd", [x, coordinates], [x.spec.with_shape([*lead, *x.shape[count:]])])
    rest = range(len(lead), picked.ndim)
    return picked.permuted(*rest[:place], *range(len(lead)), *rest[place:])


@converts("index_put")
def index_put(o: Out, x: Term, indices: Sequence[Term | None], values: Term, accumulate: bool) -> Term:
    first = indices[0]
    if len(indices) == 1 and first and first.dtype == "bool" and values.spec.size == 1 and not accumulate:
        return first.view(*first.shape, *[1] * (x.ndim - first.ndim)).choose(o.term(values).view(), x)
    order, coordinates, place = _coordinates(x, indices)
    x, (*lead, count) = x.permuted(*order), coordinates.shape
    rest, rows = x.shape[count:], math.prod(x.shape[:count])
    values = o.term(values).broadcast([*rest[:place], *lead, *rest[place:]])
    values = values.permuted(*range(place, place + len(lead)), *range(place), *range(place + len(lead), values.ndim))
    numbers = Term(o.b, o.b.arange(0, rows, 1, dtype="int64")).view(*x.shape[:count])
    positions = x.raw("gather_nd", [numbers, coordinates], [numbers.spec.with_shape(lead)])
    values = values.view(math.prod(lead), math.prod(rest))
    reduce = "add" if accumulate else "assign"
    written = x.view(rows, -1).put_along_axis(
        positions.view(-1, 1).broadcast(values.shape), values, axis=0, reduce=reduce
    )
    return written.view(*x.shape).permuted(*map(order.index, range(x.ndim)))


def _scatter(reduce: str) -> Any:
    def convert(o: Out, x: Term, dim: int, index: Term, source: Any) -> Term:
        values = o.term(source)
        for axis in range(values.ndim):
            values = values.part(axis, 0, index.shape[axis])
        return x.put_along_axis(index, values.broadcast(index.shape), axis=dim, reduce=reduce)

    return convert


converts("scatter.src", "scatter.value")(_scatter("assign"))
converts("scatter_add")(_scatter("add"))
converts("sort.default")(lambda o, x, dim, descending: x.argsort(axis=dim, descending=descending, stable=True))
converts("sort.stable")(lambda o, x, _, dim, descending: x.argsort(axis=dim, descending=descending, stable=True))


@converts("topk")
def topk(o: Out, x: Term, k: int, dim: int, largest: bool) -> list[Term]:
    return [part.part(dim, 0, k) for part in x.argsort(axis=dim, descending=largest, stable=True)]


@converts("histc")
def histogram(o: Out, x: Term, bins: int, low: float, high: float) -> Term:
    require(low < high, "its range depends on the data")
    x = x.to("float64").view(-1, 1)
    place = ((x - low) * bins / (high - low)).floor() - x.equal(x.like(high)).to("float64")
    hits = place.equal(x.table(range(bins), [bins], "float64")).logical_and((x > high).logical_not())
    return o.term(hits).sum([0])
