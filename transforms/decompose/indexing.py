"""Ops that pick, place or rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.diagnostics import require
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.terms import Term
from ...dialects.pd_op.shapes import broadcast_shapes
from .table import decomposition


def _flat_index(index: Term, shape: Sequence[int]) -> Term:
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


@decomposition("gather_nd")
def gather_nd(x: Term, index: Term) -> Term:
    indexed, rest = x.shape[: index.shape[-1]], x.shape[index.shape[-1] :]
    require(indexed, "its index is empty")
    return x.view(math.prod(indexed), *rest).gather(_flat_index(index, indexed), 0).view(*index.shape[:-1], *rest)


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
    rows = _flat_index(index, indexed)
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


@decomposition("roll")
def roll(x: Term, shifts: Term, *, axis: Sequence[int]) -> Term:
    rolled = x if axis else x.view(-1)
    for shift, dim in zip(shifts.known(), axis or [0]):
        size = rolled.shape[dim]
        rolled = rolled.pick(dim, [(place - shift) % size for place in range(size)])
    return rolled.view(*x.shape)


@decomposition("flip")
def flip(x: Term, *, axis: Sequence[int]) -> Term:
    for dim in axis:
        x = x.pick(dim, range(x.shape[dim])[::-1])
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


decomposition("index_sample")(lambda x, index: x.take_along_axis(index, axis=1))
decomposition("masked_fill")(lambda x, mask, value: mask.choose(value.to(x.dtype), x))
decomposition("numel")(lambda x: Term(x.b, x.b.constant(x.spec.size, "int64")))
