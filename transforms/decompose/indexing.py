"""Ops that pick, place or rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.diagnostics import require
from ...core.sizes import Size
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import producer, spec_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import ArangeOp, CastOp, ExpandOp, ReshapeOp, StackOp
from ...dialects.pd_op.shapes import broadcast_shapes
from ..editing.matching import number_of
from .table import decomposition


def flat_index(index: Term, shape: Sequence[int]) -> Term:
    """The row-major position of each coordinate in `index`. One that is out of range gives a position out of range."""
    index, lead = index.to("int64"), index.shape[:-1]
    total, is_valid = None, None
    for dim, size in enumerate(shape):
        place = index.part(-1, dim, 1).view(*lead)
        place = (place < 0).choose(place + size, place)
        fits = (place > -1).logical_and(place < size)
        total, is_valid = (total * size + place, is_valid.logical_and(fits)) if total and is_valid else (place, fits)
    assert total and is_valid
    return is_valid.choose(total, math.prod(shape)).view(-1)


def _counting(like: Term, count: int | Size) -> Term:
    return like.call("arange", 0, count, 1, dtype="int64")


def _numbers_the_rows(index: Term, count: int) -> bool:
    """Whether it is `arange(count)` along its first dimension, and the same along the others."""
    op = producer(index.value)
    if index.shape[:1] != (count,):
        return False
    if isinstance(op, ArangeOp):
        return (number_of(op.start), number_of(op.step)) == (0, 1)
    if isinstance(op, ExpandOp) and spec_of(op.x).ndim != index.ndim:
        return False
    return isinstance(op, CastOp | ExpandOp | ReshapeOp) and _numbers_the_rows(Term(index.b, op.x), count)


def places_in_rows(x: Term, indices: Sequence[Term]) -> tuple[Term, Term] | None:
    """For indices of one shape, as in `x[arange(n), ids]`: `x` with the other dimensions as one, and the places.

    Each row then reads only itself, so the rows can stay split.
    """
    if len(indices) < 2 or not _numbers_the_rows(indices[0], x.shape[0]):
        return None
    count = x.shape[0]
    indexed = x.shape[1 : len(indices)]
    rest = x.shape[len(indices) :]
    places = flat_index(x.call("stack", indices[1:], axis=-1), indexed).view(count, -1, *[1] * len(rest))
    return x.view(count, math.prod(indexed), *rest), places.broadcast((*places.shape[:2], *rest))


def _stacked(index: Term) -> list[Term]:
    """The coordinates, if the program has just stacked them."""
    op = producer(index.value)
    if not isinstance(op, StackOp) or op.axis not in (-1, index.ndim - 1) or not producer(op.x).definition.packs:
        return []
    return [Term(index.b, member) for member in producer(op.x).operand_values]


@decomposition("gather_nd")
def gather_nd(x: Term, index: Term) -> Term:
    indexed, rest = x.shape[: index.shape[-1]], x.shape[index.shape[-1] :]
    require(indexed, "its index is empty")
    shape = (*index.shape[:-1], *rest)
    coordinates = _stacked(index)
    if len(coordinates) == 1 and _numbers_the_rows(coordinates[0], x.shape[0]):
        return x.view(shape[0], *[1] * (index.ndim - 2), *rest).broadcast(shape)
    if found := places_in_rows(x, coordinates):
        table, places = found
        return table.take_along_axis(places, axis=1).view(*shape)
    table, rows = x.view(math.prod(indexed), *rest), flat_index(index, indexed)
    if len(indexed) == 1:
        return table.gather(rows, 0).view(*shape)
    # The first dimension is often a split batch, and `gather` would need all of it.
    places = rows.along(0, table.ndim).broadcast((*rows.shape, *rest))
    return table.take_along_axis(places, axis=0).view(*shape)


@decomposition("index_select")
def index_select(x: Term, index: Term, *, axis: int) -> Term:
    return x.gather((index < 0).choose(index + x.shape[axis], index), axis % x.ndim)


@decomposition("index_add")
def index_add(x: Term, index: Term, values: Term, *, axis: int) -> Term:
    return x.put_along_axis(index.along(axis, x.ndim).broadcast(values.shape), values, axis=axis, reduce="add")


@decomposition("scatter_nd_add")
def scatter_nd_add(x: Term, index: Term, updates: Term) -> Term:
    indexed, rest = x.shape[: index.shape[-1]], x.shape[index.shape[-1] :]
    require(indexed, "its index is empty")
    rows = flat_index(index, indexed)
    return index_add(x.view(math.prod(indexed), *rest), rows, updates.view(*rows.shape, *rest), axis=0).view(*x.shape)


@decomposition("topk")
def topk(x: Term, k: Term, *, axis: int, largest: bool) -> list[Term]:
    return [part.part(axis, 0, int(k.known()[0])) for part in x.argsort(axis=axis, descending=largest, stable=True)]


@decomposition("repeat_interleave")
def repeat_interleave(x: Term, *, repeats: int, axis: int) -> Term:
    """By a broadcast, so that a split along `axis` stays."""
    before, after = x.shape[: axis % x.ndim + 1], x.shape[axis % x.ndim + 1 :]
    copies = x.view(*before, 1, *after).broadcast((*before, repeats, *after))
    return copies.view(*before[:-1], before[-1] * repeats, *after)


@decomposition("repeat_interleave_with_tensor_index")
def repeat_each(x: Term, repeats: Term, *, axis: int, results: Sequence[Spec]) -> Term:
    """The result's size is static where the model gives `output_size`."""
    ends = repeats.to("int64").broadcast([x.shape[axis]]).cumsum(0)
    places = x.call("arange", 0, results[0].shape[axis], 1, dtype="int64").view(-1, 1)
    return x.gather(places.greater_equal(ends).to("int64").sum([1]), axis % x.ndim)


@decomposition("kthvalue")
def kthvalue(x: Term, *, k: int, axis: int, results: Sequence[Spec]) -> list[Term]:
    return [part.part(axis, k - 1, 1).view(*results[0].shape) for part in x.argsort(axis=axis, stable=True)]


@decomposition("searchsorted")
def searchsorted(bounds: Term, values: Term, *, right: bool, results: Sequence[Spec]) -> Term:
    """As in Paddle, NaN and both infinities come after all bounds."""
    rows = bounds if bounds.ndim == 1 else bounds.view(*bounds.shape[:-1], 1, -1)
    require(bounds.dtype == values.dtype, "its operands differ in dtype")
    column = values.view(*values.shape, 1)
    is_ahead = column < rows if right else column.less_equal(rows)
    is_ahead = is_ahead.logical_and(column.isfinite()) if values.spec.is_float else is_ahead
    return is_ahead.logical_not().to("int64").sum([-1]).to(results[0].dtype)


@decomposition("sequence_mask")
def sequence_mask(lengths: Term, _: Term, *, results: Sequence[Spec]) -> Term:
    places = lengths.call("arange", 0, results[0].shape[-1], 1, dtype="int64").to(lengths.dtype)
    return (places < lengths.view(*lengths.shape, 1)).to(results[0].dtype)


@decomposition("crop")
def crop(x: Term, _: Term, offsets: Term | Sequence[Term], *, results: Sequence[Spec]) -> Term:
    starts = offsets.known() if isinstance(offsets, Term) else [offset.known()[0] for offset in offsets]
    for axis, start in enumerate(starts):
        x = x.part(axis, int(start), results[0].shape[axis])
    return x


@decomposition("meshgrid")
def meshgrid(xs: Sequence[Term]) -> list[list[Term]]:
    return [[x.along(axis, len(xs)).broadcast([x.spec.size for x in xs]) for axis, x in enumerate(xs)]]


@decomposition("roll")
def roll(x: Term, shifts: Term, *, axis: Sequence[int]) -> Term:
    rolled = x if axis else x.view(-1)
    for shift, dim in zip(shifts.known(), axis or [0]):
        size = rolled.shape[dim]
        if isinstance(size, Size):
            places = _counting(x, size) + -shift % size
            rolled = rolled.gather((places < size).choose(places, places - size), dim % rolled.ndim)
        else:
            rolled = rolled.pick(dim, [(place - shift) % size for place in range(size)])
    return rolled.view(*x.shape)


@decomposition("flip")
def flip(x: Term, *, axis: Sequence[int]) -> Term:
    for dim in axis:
        size = x.shape[dim]
        if isinstance(size, Size):
            x = x.gather(-_counting(x, size) + (size - 1), dim % x.ndim)
        else:
            x = x.pick(dim, range(size)[::-1])
    return x


@decomposition("unbind", "unstack")
def unbind(x: Term, *, axis: int) -> list[list[Term]]:
    rest = [size for dim, size in enumerate(x.shape) if dim != axis % x.ndim]
    return [[part.view(*rest) for part in x.split_with_num(axis % x.ndim, num=x.shape[axis])]]


@decomposition("pad3d")
def pad3d(x: Term, paddings: Term, *, mode: str, pad_value: float, data_format: str) -> Term:
    counts, last = paddings.known(), 4 if data_format == "NCDHW" else 3
    pairs = {last - index: counts[2 * index : 2 * index + 2] for index in range(3)}
    if mode == "constant":
        return x.pad(pad_value, paddings=[count for dim in range(5) for count in pairs.get(dim, (0, 0))])
    require(mode in ("reflect", "replicate", "circular"), f"the mode '{mode}' is unknown")
    for dim, (before, after) in pairs.items():
        end, places = x.shape[dim] - 1, range(-before, x.shape[dim] + after)
        if mode == "reflect":
            x = x.pick(dim, [end - abs(end - abs(place)) for place in places])
        else:
            x = x.pick(dim, [place % (end + 1) if mode == "circular" else min(max(place, 0), end) for place in places])
    return x


@decomposition("broadcast_tensors")
def broadcast_tensors(xs: Sequence[Term]) -> list[list[Term]]:
    return [[x.broadcast(broadcast_shapes(*(x.shape for x in xs))) for x in xs]]


@decomposition("expand_as")
def expand_as(x: Term, _: Term | None, *, results: Sequence[Spec]) -> Term:
    return x.broadcast(results[0].shape)


@decomposition("empty", "empty_like")
def empty(source: Term | Sequence[Term], *, results: Sequence[Spec]) -> Term:
    b = source.b if isinstance(source, Term) else source[0].b
    return Term(b, b.constant(0, results[0].dtype, results[0].shape))


decomposition("index_sample")(lambda x, index: x.take_along_axis(index, axis=1))
decomposition("masked_fill")(lambda x, mask, value: mask.choose(value.to(x.dtype), x))
decomposition("numel")(lambda x: Term(x.b, x.b.constant(x.spec.size, "int64")))
