"""`aten` ops that make, reshape or index tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...core.diagnostics import require
from ...core.sizes import larger, sliced_range, smaller
from ...dialects.opdef.terms import Term
from ...dialects.pd_op.shapes import broadcast_shapes
from .table import Out, along_a_dimension, converts

converts("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")(lambda o, x: x.view(*o.spec.shape))
converts("clone", "alias", "_to_copy", "contiguous", "lift_fresh_copy", "convert_element_type")(lambda o, x: o.term(x))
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
converts("index_select")(along_a_dimension(lambda o, x, dim, index: x.gather(index, dim % x.ndim)))
converts("gather")(along_a_dimension(lambda o, x, dim, index: x.take_along_axis(index, axis=dim)))


@converts("arange.start_step")
def arange(o: Out, start: float, _: float, step: float) -> Term:
    counted = o.term(o.counted(o.spec.size))
    return counted if (start, step) == (0, 1) else counted * o.term(step) + o.term(start)


@converts("slice.Tensor")
def slice_(o: Out, x: Term, dim: int, start: int | None, end: int | None, step: int) -> Term:
    first, _ = sliced_range(x.shape[dim], slice(start, end, step))
    return x.part(dim, first, o.spec.shape[dim], step)


def _counted_from_the_front(index: int, size: int) -> int:
    if index < 0:
        return index + size
    return index


@converts("select.int")
def select(o: Out, x: Term, dim: int, index: int) -> Term:
    return x.part(dim, _counted_from_the_front(index, x.shape[dim]), 1).view(*o.spec.shape)


@converts("slice_scatter")
def slice_scatter(o: Out, x: Term, values: Term, dim: int, start: int | None, end: int | None, step: int) -> Term:
    size = x.shape[dim]
    if step == 1:
        first, count = sliced_range(size, slice(start, end))
        if count == 0:
            return x
        return concatenate(o, [x.part(dim, 0, first), values, x.part(dim, first + count, size - first - count)], dim)
    places = range(size)[start:end:step]
    sources = {place: size + index for index, place in enumerate(places)}
    return x.call("concat", [x, o.term(values)], dim % x.ndim).pick(dim, [sources.get(i, i) for i in range(size)])


@converts("select_scatter")
def select_scatter(o: Out, x: Term, values: Term, dim: int, index: int) -> Term:
    row = values.view(*(1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape)))
    index = _counted_from_the_front(index, x.shape[dim])
    return slice_scatter(o, x, row, dim, index, index + 1, 1)


@converts("cat")
def concatenate(o: Out, xs: Sequence[Term], dim: int) -> Term:
    parts = [o.term(x) for x in xs if x.spec.size != 0]
    return parts[0].call("concat", parts, dim % o.spec.ndim) if parts else o.filled(0)


@converts("split_with_sizes")
def split(o: Out, x: Term, sizes: Sequence[int], dim: int) -> list[Term]:
    return x.split(list(sizes), dim % x.ndim)


@converts("constant_pad_nd")
def pad(o: Out, x: Term, counts: Sequence[int], value: float) -> Term:
    """The counts start at the last dimension, and a negative one crops."""
    pairs = [(0, 0)] * (x.ndim - len(counts) // 2) + list(zip(counts[::2], counts[1::2]))[::-1]
    for dim, (before, after) in enumerate(pairs):
        x = x.part(dim, larger(-before, 0), x.shape[dim] + smaller(before, 0) + smaller(after, 0))
    paddings = [larger(count, 0) for pair in pairs for count in pair]
    return x.pad(value + 0, paddings=paddings) if set(paddings) != {0} else x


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


def _put(x: Term, indices: Sequence[Term], values: Term, accumulate: bool) -> Term:
    operands = [x.value, x.b.combine([index.value for index in indices]), values.value]
    return Term(x.b, x.b.raw("pd_op.index_put", operands, [x.spec], {"accumulate": accumulate}).results[0])


@converts("index_put")
def index_put(o: Out, x: Term, indices: Sequence[Term | None], values: Term, accumulate: bool) -> Term:
    given = [index for index in indices if index]
    if len(indices) == 1 and given[0].dtype == "bool":
        return _put(x, given, o.term(values), accumulate)
    order, coordinates, place = _coordinates(x, indices)
    x, (*lead, count) = x.permuted(*order), coordinates.shape
    rest = x.shape[count:]
    values = o.term(values).broadcast([*rest[:place], *lead, *rest[place:]])
    values = values.permuted(*range(place, place + len(lead)), *range(place), *range(place + len(lead), values.ndim))
    written = _put(x, given, values, accumulate) if values.spec.size else x
    return written.permuted(*map(order.index, range(x.ndim)))


@converts("masked_scatter")
def masked_scatter(o: Out, x: Term, mask: Term, source: Term) -> Term:
    """The source may hold more elements than the mask takes."""
    return _put(x.broadcast(o.spec.shape), [mask.broadcast(o.spec.shape)], source.view(-1), False)


def _scatter(reduce: str, include_self: bool = True) -> Any:
    @along_a_dimension
    def convert(o: Out, x: Term, dim: int, index: Term, source: Any) -> Term:
        if not index.spec.size:
            return x
        values = o.term(source)
        for axis in range(values.ndim):
            values = values.part(axis, 0, index.shape[axis])
        values = values.broadcast(index.shape)
        out = x.put_along_axis(index, values, axis=dim, reduce=reduce, include_self=include_self)
        if include_self or reduce not in ("amax", "amin") or not x.spec.is_float:
            return out
        # An element that takes no part still counts among the ties that share the gradient.
        old, new = (side.detached().take_along_axis(index, axis=dim) for side in (x, out))
        rivals = old.equal(new).choose(old, -math.inf if reduce == "amax" else math.inf)
        return x.put_along_axis(index, rivals, axis=dim).put_along_axis(index, values, axis=dim, reduce=reduce)

    return convert


@converts("scatter_reduce.two")
def scatter_reduce(o: Out, x: Term, dim: int, index: Term, source: Term, reduce: str, include_self: bool) -> Term:
    require(reduce != "mean" or x.spec.is_float, "it takes the mean of integers")
    return _scatter({"sum": "add", "prod": "mul"}.get(reduce, reduce), include_self)(o, x, dim, index, source)


converts("scatter.src", "scatter.value")(_scatter("assign"))
converts("scatter_add")(_scatter("add"))
converts("sort.default")(lambda o, x, dim, descending: x.argsort(axis=dim, descending=descending, stable=True))
converts("sort.stable")(lambda o, x, _, dim, descending: x.argsort(axis=dim, descending=descending, stable=True))


@converts("topk")
@along_a_dimension
def topk(o: Out, x: Term, k: int, dim: int, largest: bool) -> list[Term]:
    return [part.part(dim, 0, k) for part in x.argsort(axis=dim, descending=largest, stable=True)]


@converts("diagonal")
def diagonal(o: Out, x: Term, offset: int, first: int, second: int) -> Term:
    return x.raw("diagonal", [x], [o.spec], offset=offset, axis1=first, axis2=second)


@converts("diagonal_scatter")
def diagonal_scatter(o: Out, x: Term, values: Term, offset: int, first: int, second: int) -> Term:
    plane = [first % x.ndim, second % x.ndim]
    order = [*(dim for dim in range(x.ndim) if dim not in plane), *plane]
    x = x.permuted(*order)
    step, start = x.shape[-1] + 1, offset if offset > 0 else -offset * x.shape[-1]
    bounds = [start], [start + values.shape[-1] * step], [step]
    written = x.view(*x.shape[:-2], -1).set_value_with_tensor(o.term(values), *bounds, axes=[x.ndim - 2])
    return written.view(*x.shape).permuted(*map(order.index, range(x.ndim)))


@converts("unfold")
def windows(o: Out, x: Term, dim: int, size: int, step: int) -> Term:
    require(x.ndim, "it needs a dimension")
    dim, count = dim % x.ndim, o.spec.shape[dim % x.ndim]
    picked = x.pick(dim, [window * step + i for window in range(count) for i in range(size)])
    picked = picked.view(*x.shape[:dim], count, size, *x.shape[dim + 1 :])
    return picked.permuted(*range(dim + 1), *range(dim + 2, x.ndim + 1), dim + 1)


@converts("repeat_interleave.Tensor")
def repeated_positions(o: Out, repeats: Term) -> Term:
    positions = o.counted(repeats.spec.size, o.spec.dtype)
    return positions.raw("repeat_interleave_with_tensor_index", [positions, repeats], [o.spec], axis=0)


@converts("searchsorted.Tensor")
def searchsorted(o: Out, bounds: Term, x: Term, _: bool, right: bool, side: str | None) -> Term:
    """It counts the bounds below `x`, so it needs no `sorter`."""
    dtype = max((bounds, x), key=lambda t: (t.spec.is_float, t.spec.itemsize)).dtype
    rows = bounds.to(dtype) if bounds.ndim == 1 else bounds.to(dtype).view(*bounds.shape[:-1], 1, -1)
    column = x.to(dtype).view(*x.shape, 1)
    is_ahead = column < rows if right or side == "right" else column.less_equal(rows)
    return is_ahead.logical_not().to("int64").sum([-1])


converts("bucketize.Tensor")(lambda o, x, bounds, narrow, right: searchsorted(o, bounds, x, narrow, right, None))


@converts("histc")
def histogram(o: Out, x: Term, bins: int, low: float, high: float) -> Term:
    require(low < high, "its range depends on the data")
    x = x.to("float64").view(-1, 1)
    place = ((x - low) * bins / (high - low)).floor() - x.equal(x.like(high)).to("float64")
    hits = place.equal(x.table(range(bins), [bins], "float64")).logical_and((x > high).logical_not())
    return o.term(hits).sum([0])
