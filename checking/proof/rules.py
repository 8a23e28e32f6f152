"""Pushes one rank's tiles through an op, by the op's sharding rule."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from ...core.caching import bounded_cache
from ...core.sizes import divides, is_at_most, ratio
from ...dialects.dist.tiles import Shape
from ...dialects.opdef.rule import WHOLE
from .components import ALL, ONE, ZERO
from .forms import Form, FormTensor
from .relations import HeldTile, Start, ensure
from .shares import KINDS, Share, nothing, product, scaled, side_by_side


class Sizes(NamedTuple):
    """The op as a rank runs it: the shapes of its inputs, and those of its results by index."""

    inputs: tuple[Shape, ...]
    results: tuple[tuple[int, Shape], ...]


@bounded_cache
def sizes_of(form: Form) -> Sizes:
    return Sizes(tuple(side.shape for side in form.inputs), tuple((side.at, side.shape) for side in form.results))


class _Spans:
    """Which fraction of each factor the rank works on. Where that begins may be open."""

    def __init__(self) -> None:
        self.lengths: dict[str, Fraction] = {}
        self.starts: dict[str, Fraction] = {}

    def meet(self, side: FormTensor, shape: Shape, start: Start = ()) -> None:
        for factor, size, whole, first in itertools.zip_longest(side.dims, shape, side.shape, start):
            if size == whole:
                ensure(first in (None, 0))
                first = 0
            ensure(size == whole or (factor != WHOLE and is_at_most(size, whole)))
            if factor != WHOLE and whole != 0:
                length = ONE if size == whole else ratio(size, whole)
                ensure(self.lengths.setdefault(factor, length) == length)
                if first is not None and size != 0:
                    ensure(0 <= first <= whole - size)
                    begin = ratio(first, whole)
                    ensure(self.starts.setdefault(factor, begin) == begin)

    def start_of(self, side: FormTensor) -> Start:
        firsts: list[int | None] = []
        for factor, size in zip(side.dims, side.shape):
            if factor == WHOLE or size == 0:
                firsts.append(0)
            elif factor in self.starts:
                start = self.starts[factor]
                ensure(divides(start.denominator, size * start.numerator))
                firsts.append(size * start.numerator // start.denominator)
            else:
                firsts.append(None)
        return tuple(firsts)


def _passed(
    form: Form, tiles: Sequence[HeldTile], zeros: Collection[int], way: object
) -> tuple[str | None, list[Share | None]]:
    """The kind of the partials among the inputs, and a share for each group of them that the op is linear in."""
    kinds = {tile.share.kind for tile in tiles if tile.share}
    groups = [[i for i, side in enumerate(form.inputs) if side.port in entry.split("+")] for entry in form.rule.linear]
    if not kinds:
        return None, [None] * len(groups)
    kind, carried = kinds.pop(), {KINDS.get(name, name) for name in form.rule.carries}
    ensure(not kinds and kind in carried)
    ensure(all(not tile.share or sum(index in group for group in groups) == 1 for index, tile in enumerate(tiles)))
    # What lets only averages pass adds a constant, which is one more component.
    rest = [None] if kind == "sum" and "sum" not in form.rule.carries else []
    members = [[tiles[i].share for i in group if i not in zeros or kind != "sum"] + rest for group in groups]
    shares = [side_by_side(kind, group, way) if group else nothing(kind) for group in members]
    ensure(kind == "sum" or sum(map(bool, shares)) < 2)
    return kind, shares


def applied(
    form: Form, local: Sizes, zeros: frozenset[int], way: object, position: Any, *tiles: HeldTile
) -> tuple[HeldTile, ...]:
    """A tile for each of the rank's results. `zeros` are the inputs that are zero in the source.

    `position` is what the op is told of its place: the start of the dimension by which it counts, and that of its
    random numbers.
    """
    spans, results = _Spans(), {side.at: side for side in form.results}
    for side, shape, tile in zip(form.inputs, local.inputs, tiles):
        spans.meet(side, shape, tile.start)
    for index, shape in local.results:
        spans.meet(results[index], shape)
    counted_from, drawn_from = position
    if drawn_from is not None:
        spans.meet(results[local.results[0][0]], local.results[0][1], drawn_from)
    if form.positional not in (None, WHOLE) and counted_from is not None:
        sides = [*zip(form.inputs, local.inputs), *((results[index], shape) for index, shape in local.results)]
        side, shape = next((side, shape) for side, shape in sides if form.positional in side.dims)
        ensure(counted_from == 0 or spans.lengths.get(form.positional, ONE) < 1)
        spans.meet(side, shape, tuple(counted_from if factor == form.positional else None for factor in side.dims))
    else:
        ensure(counted_from in (None, 0) and spans.lengths.get(form.positional or WHOLE, ONE) == 1)
    ensure(all(spans.lengths.get(factor, ONE) == 1 for factor in form.whole))
    kind, shares = _passed(form, tiles, zeros, way)
    return tuple(
        HeldTile(
            spans.start_of(results[index]),
            None if index in form.whole_results else _share(form, results[index], spans, kind, shares, way),
        )
        for index, _ in local.results
    )


def _share(
    form: Form, result: FormTensor, spans: _Spans, kind: str | None, shares: Sequence[Share | None], way: object
) -> Share | None:
    factors = {factor for side in (*form.inputs, *form.results) for factor in side.dims} - {WHOLE, *form.rule.exchanged}
    own, region, weight = KINDS.get(form.rule.reduce, form.rule.reduce), list[tuple[Fraction, Fraction]](), ONE
    for factor in sorted(factors - set(result.dims)):
        length, start = spans.lengths.get(factor, ONE), spans.starts.get(factor)
        if length < 1:
            ensure(
                kind in (None, own) and (start is not None or own != "prod") and (length or form.rule.reduce != "avg")
            )
            kind = own
            # A mean divides by the rank's own count.
            weight *= (length if start is None and own == "sum" else 1) / (length if form.rule.reduce == "avg" else ONE)
        region.append((ZERO, ZERO) if not length else ALL if start is None else (start, start + length))
    share = product(kind or own, shares, tuple(region), way)
    if form.name == "pd_op.mean_grad":
        weight /= math.prod(spans.lengths.get(f, ONE) or ONE for f in set(result.dims) - set(form.inputs[0].dims))
    return scaled(share, weight)
