"""The ops that take a tensor's live positions out of its padded rows, and put them back.

The rows are dealt to some ranks in order. A packed tensor has one row for each of those, whose positions are *slots*.
Each op gets the set of `live` positions, and the `places` that `pir.live_places` has made of that set.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

from ...core.diagnostics import require
from ...core.sizes import divides, is_at_most
from ..dist.tensors import Spec
from ..opdef.definition import Formula, OpDef
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.terms import Term
from .positions import counting, require_set

# A live token's segment is even. These stand for a key that no query sees, and for the slots that are not live.
_HIDDEN = 1
_SPARE = 3
_AXES = {"axes": Attr("i64[]", (0, 1))}


class Axes(NamedTuple):
    """The dimensions of a tensor's rows and positions. They are one if it is flattened, or if there is a single row."""

    rows: int
    positions: int

    @property
    def are_one(self) -> bool:
        return self.rows == self.positions

    def from_the_start(self, ndim: int) -> Axes:
        return Axes(self.rows % ndim, self.positions % ndim)

    def from_the_end(self, ndim: int) -> Axes:
        return Axes(self.rows % ndim - ndim, self.positions % ndim - ndim)

    def resized(self, shape: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
        """The shape for so many rows and positions."""
        found = list(shape)
        if self.are_one:
            found[self.rows] = math.prod(sizes)
        else:
            found[self.rows], found[self.positions] = sizes
        return tuple(found)


def _axes_of(c: Call) -> tuple[Axes, tuple[int, ...]]:
    """Also the shape of `x`, with the leading ones that broadcasting would give it for axes that count from the end."""
    require(len(c.axes) == 2 and max(c.axes) < c.x.ndim, f"axes should be two dimensions of {c.x}")
    ndim = max(c.x.ndim, -min(c.axes))
    return Axes(*c.axes).from_the_start(ndim), (1,) * (ndim - c.x.ndim) + c.x.shape


def _check_places(live: Spec, places: Spec) -> None:
    require_set("live", live)
    fits = places.ndim == 2 and places.dtype == "int64" and divides(places.shape[0], live.shape[0])
    require(fits, f"places should be int64 [ranks, slots], for ranks that divide {live.shape[0]} rows, but is {places}")


def _check_packed(c: Call) -> Axes:
    _check_places(c.live, c.places)
    axes, shape = _axes_of(c)
    require(axes.resized(shape, c.places.shape) == c.x.shape, f"x is {c.x}, but places is {c.places}")
    return axes


def _in_front(x: Term, axes: Axes, rows: int) -> tuple[Term, Callable[[Term], Term]]:
    """The tensor as [rows, positions, ...], and what takes a tensor of that form back."""
    if axes.are_one:
        dim = axes.rows
        opened = x.view(*x.shape[:dim], rows, x.shape[dim] // rows, *x.shape[dim + 1 :])
        y, back = _in_front(opened, Axes(dim, dim + 1), rows)
        return y, lambda z: back(z).view(*x.shape[:dim], math.prod(z.shape[:2]), *x.shape[dim + 1 :])
    order = [*axes, *(dim for dim in range(x.ndim) if dim not in axes)]
    return x.permuted(*order), lambda z: z.permuted(*map(order.index, range(x.ndim)))


def _taken(table: Term, indices: Term) -> Term:
    """For each rank, the entries of its part of the table."""
    ranks, count = indices.shape
    rest = table.shape[2:]
    spread = indices.view(ranks, count, *[1] * len(rest)).broadcast((ranks, count, *rest))
    return table.broadcast((ranks, *table.shape[1:])).take_along_axis(spread, axis=1)


def _by_slot(x: Term, live: Term, places: Term) -> Term:
    """The entry for each slot, of a tensor that broadcasts to [rows, length, ...]."""
    rows, length = live.shape
    ranks = places.shape[0]
    own_rows = rows // ranks
    rest = x.shape[2:]
    if x.shape[:2] == (rows, length):
        return _taken(x.view(ranks, own_rows * length, *rest), places)
    if x.shape[1] == length:
        return _taken(x, _by_slot(counting(x, length).broadcast(live.shape), live, places))
    return _taken(x.view(ranks, own_rows, *rest), _row_of_each_slot(live, places))


def _row_of_each_slot(live: Term, places: Term) -> Term:
    """Among its rank's rows."""
    rows, length = live.shape
    ranks = places.shape[0]
    numbers = counting(live, rows // ranks).view(1, -1, 1).broadcast((ranks, rows // ranks, length))
    return _by_slot(numbers.view(rows, length), live, places)


def _slot_of_each_position(live: Term, ranks: int) -> Term:
    """One that is not live has the slot of another."""
    counts = live.view(ranks, -1).to("int64").cumsum(1)
    return (counts > 0).choose(counts - 1, 0).view(*live.shape)


class LivePlaces(OpDef):
    """For each rank's slots, their places among all positions of its rows. No place comes twice.

    The live positions come first, in their order. The other slots hold any that are not live. By itself the op has a
    slot for every position. `fed` is the result as the host has worked it out, which may end after the live ones.
    """

    name = "pir.live_places"
    signature = "live, fed? -> places"
    attrs = {"ranks": Attr("i64", 1)}

    def infer(self, c: Call) -> Inferred:
        require_set("live", c.live)
        require(c.ranks > 0 and divides(c.ranks, c.live.shape[0]), f"{c.ranks} ranks do not divide {c.live}")
        if c.fed is None:
            return Spec((c.ranks, c.live.size // c.ranks), "int64")
        _check_places(c.live, c.fed)
        require(c.fed.shape[0] == c.ranks, f"fed should have a row for each of {c.ranks} ranks, but is {c.fed}")
        return c.fed

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        if t.fed is not None:
            return t.fed
        return t.live.view(c.ranks, -1).logical_not().to("int32").argsort(axis=1, stable=True)[1]


class Pack(OpDef):
    """For each slot, what `x` holds at its place. `axes` are the dimensions of the rows and the positions.

    `x` may broadcast along those. If they count from the end, it may also lack them.
    """

    name = "pir.pack"
    signature = "x, live, places -> out"
    attrs = _AXES

    def infer(self, c: Call) -> Inferred:
        _check_places(c.live, c.places)
        axes, shape = _axes_of(c)
        whole = axes.resized(shape, c.live.shape)
        require(all(size in (1, full) for size, full in zip(shape, whole)), f"x is {c.x}, but live is {c.live}")
        return c.x.with_shape(axes.resized(shape, c.places.shape))

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        axes, shape = _axes_of(c)
        x = t.x.view(*shape)
        if shape[axes.rows] == shape[axes.positions] == 1:
            return x.broadcast(c.out.shape)
        x, back = _in_front(x, axes, c.live.shape[0])
        return back(_by_slot(x, t.live, t.places))


class Unpack(OpDef):
    """The padded rows of a packed tensor. A position that is not live holds another's values, or with `zeros` zeros."""

    name = "pir.unpack"
    signature = "x, live, places -> out"
    attrs = {**_AXES, "zeros": Attr("bool", False)}

    def infer(self, c: Call) -> Inferred:
        return c.x.with_shape(_check_packed(c).resized(c.x.shape, c.live.shape))

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        ranks = c.places.shape[0]
        x, back = _in_front(t.x, _axes_of(c)[0], ranks)
        slots = _slot_of_each_position(t.live, ranks).view(ranks, -1)
        padded = _taken(x, slots).view(*c.live.shape, *x.shape[2:])
        if c.zeros:
            padded = t.live.view(*c.live.shape, *[1] * (x.ndim - 2)).choose(padded, 0)
        return back(padded)


class Repack(OpDef):
    """Takes a packed tensor to the slots of another set, whose rows are a slice of its own that begins at `start`.

    It is an unpack, that slice and a pack, without the padded tensor in between.
    """

    name = "pir.repack"
    signature = "x, live, places, new_live, new_places -> out"
    attrs = {**_AXES, "start": Attr("i64", 0)}

    def infer(self, c: Call) -> Inferred:
        axes = _check_packed(c)
        _check_places(c.new_live, c.new_places)
        has_the_rows = (c.live.shape[0], c.places.shape[0]) == (c.new_live.shape[0], c.new_places.shape[0])
        is_within = is_at_most(0, c.start) and is_at_most(c.start + c.new_live.shape[1], c.live.shape[1])
        require(has_the_rows and is_within, f"{c.new_live} from {c.start} is no slice of {c.live} on the same ranks")
        return c.x.with_shape(axes.resized(c.x.shape, c.new_places.shape))

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        ranks = c.places.shape[0]
        slots = _slot_of_each_position(t.live, ranks).part(1, c.start, c.new_live.shape[1])
        x, back = _in_front(t.x, _axes_of(c)[0], ranks)
        return back(_taken(x, _by_slot(slots, t.new_live, t.new_places)))


class Segments(OpDef):
    """The mask for attention on slots, under which a live query sees the live keys of its own padded row.

    `mask` is that of the attention on the padded rows. The keys have the queries' slots, unless they are given others.
    """

    name = "pir.segments"
    signature = "live, places, mask?, live_keys?, places_of_keys? -> out"

    def infer(self, c: Call) -> Inferred:
        _check_places(c.live, c.places)
        ranks, slots = c.places.shape
        keys = c.live
        if c.live_keys is not None:
            require(c.places_of_keys is not None, "live_keys needs places_of_keys")
            _check_places(c.live_keys, c.places_of_keys)
            require(c.mask is None or c.mask.dtype == "bool", "keys with their own slots take only a boolean mask")
            keys = c.live_keys
            slots += c.places_of_keys.shape[1]
        if c.mask is not None:
            fits = not c.mask.is_float and c.mask.shape[1:] == (1, 1, keys.shape[1])
            require(fits, f"mask should have a boolean or an integer for each key, but is {c.mask}")
        return Spec((ranks, 1, 2, slots), "int64")

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        live = t.live_keys or t.live
        places = t.places_of_keys or t.places
        is_live = _by_slot(live, live, places)
        of_keys = self._numbers(live, places, t.mask)
        if c.mask is not None and c.mask.dtype == "bool":
            of_keys = _by_slot(t.mask.view(-1, live.shape[1]), live, places).choose(of_keys, _HIDDEN)
        of_queries = self._numbers(t.live, t.places, t.mask)

        # A spare slot must see some key. It would else get zeros, which a later division could turn into NaN.
        if c.live_keys is None:
            rows = [is_live.choose(of_keys, _SPARE), is_live.choose(of_queries, _SPARE)]
        else:
            rows = [is_live.choose(of_keys, _HIDDEN), of_queries]
            # Each row needs to be as long as the other, and only its start is read.
            rows = [of_keys.call("concat", pair, 1) for pair in (rows, rows[::-1])]
        return of_keys.call("stack", rows, axis=1).view(*c.out.shape)

    @staticmethod
    def _numbers(live: Term, places: Term, mask: Term | None) -> Term:
        """An even number for each slot, which tells the rows apart, and the sequences that are packed into one."""
        rows, length = live.shape
        numbers = _row_of_each_slot(live, places) * 2
        if mask is None or mask.dtype == "bool":
            return numbers
        return numbers + _by_slot(mask.view(-1, length), live, places).to("int64") * (2 * rows)
