"""Which part of a pending reduction a rank holds.

A tensor is the reduction of some components, such as the two addends of a sum. Each component in turn reduces over a
unit cube, with an axis for each dimension that has been contracted. A rank holds regions of those cubes, each with a
weight. The reduction is complete when the regions fill every cube exactly once.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, cast

from ...core.caching import bounded_cache
from ...core.interning import Interned
from .components import ALL, ENTIRE, ONE, ZERO, Component, Mismatch, Region, common_basis, refinements, widened

IDEMPOTENT = ("max", "min")
# An average is a sum with weights, and on booleans the quantifiers are the extremes.
KINDS = {"avg": "sum", "any": "max", "all": "min"}


@dataclass(frozen=True, eq=False)
class Measure(Interned):
    """Regions of one cube, each with a weight."""

    entries: tuple[tuple[Region, Fraction], ...]

    @functools.cached_property
    def weight(self) -> Fraction | None:
        """If it covers the whole cube evenly."""
        return self.entries[0][1] if len(self.entries) == 1 and set(self.entries[0][0]) <= {ALL} else None


_ONCE = Measure((((), ONE),))


@dataclass(frozen=True, eq=False)
class Share(Interned):
    """`basis` lists components that together make the tensor. None stands for all of the tensor, once."""

    kind: str
    parts: tuple[tuple[Component, Measure], ...]
    basis: frozenset[Component]
    # What multiplies a part of a reduction that is no sum.
    scale: Fraction = ONE
    # Where reductions are nested, the part that this one completes.
    outer: Share | None = None


def nothing(kind: str) -> Share:
    """The reduction's identity."""
    return Share(kind, (), frozenset([ENTIRE]))


def _explicit(share: Share | None, kind: str) -> Share:
    return share or Share(kind, ((ENTIRE, _ONCE),), frozenset([ENTIRE]))


def _coalesced(entries: Iterable[tuple[Region, Fraction]], kind: str) -> Measure:
    weights: dict[Region, Fraction] = {}
    for region, weight in entries:
        if all(low < high for low, high in region):
            weights[region] = ONE if kind in IDEMPOTENT else weights.get(region, ZERO) + weight
    found = [(region, weight) for region, weight in weights.items() if weight]
    count = len(found) + 1
    while 1 < len(found) < count:
        count = len(found)
        for axis in range(len(found[0][0])):
            found = _joined_along(found, axis, kind)
        if len({region for region, _ in found}) < len(found):
            return _coalesced(found, kind)
    return Measure(tuple(sorted(found)))


@bounded_cache
def _union(kind: str, *measures: Measure) -> Measure:
    return _coalesced((entry for measure in measures for entry in measure.entries), kind)


def _joined_along(entries: Sequence[tuple[Region, Fraction]], axis: int, kind: str) -> list[tuple[Region, Fraction]]:
    rows: dict[object, list[Region]] = {}
    for region, weight in entries:
        rows.setdefault((region[:axis], region[axis + 1 :], weight), []).append(region)
    found: list[tuple[Region, Fraction]] = []
    for (before, after, weight), regions in cast("dict[Any, list[Region]]", rows).items():
        runs: list[tuple[Fraction, Fraction]] = []
        for low, high in sorted(region[axis] for region in regions):
            joins = (i for i, run in enumerate(runs) if run[1] == low or (kind in IDEMPOTENT and run[1] > low))
            index = next(joins, len(runs))
            runs[index : index + 1] = [
                (runs[index][0], max(high, runs[index][1])) if index < len(runs) else (low, high)
            ]
        found += [((*before, run, *after), weight) for run in runs]
    return found


def _settled(
    kind: str, parts: Mapping[Component, Measure], basis: frozenset[Component], outer: Share | None
) -> Share | None:
    parts = {component: measure for component, measure in parts.items() if measure.entries}
    if not parts:
        return nothing(kind)
    weights = {measure.weight for measure in set(parts.values())}
    weight = weights.pop() if len(weights) == 1 and parts.keys() == basis else None
    if weight == 1:
        return outer
    if weight is not None and kind == "sum":
        return scaled(outer, weight)
    return Share(kind, tuple(parts.items()), basis, ONE, outer)


def scaled(share: Share | None, factor: Fraction) -> Share | None:
    if not factor:
        return nothing("sum")
    if factor == 1:
        return share
    if share and share.kind != "sum":
        return Share(share.kind, share.parts, share.basis, share.scale * factor, share.outer)
    share = _explicit(share, "sum")
    parts = {c: Measure(tuple((region, weight * factor) for region, weight in m.entries)) for c, m in share.parts}
    if share.basis == {ENTIRE} and not share.outer and parts.get(ENTIRE) not in (None, _ONCE):
        return Share("sum", tuple(parts.items()), share.basis)
    return _settled("sum", parts, share.basis, share.outer)


def _require_plain(shares: Sequence[Share], kind: str, outer: Share | None = None) -> None:
    if any(share.kind != kind or share.scale != 1 or share.outer is not outer for share in shares):
        raise Mismatch


def _widened(measure: Measure, component: Component, target: Component) -> Measure:
    if component is target:
        return measure
    return Measure(tuple((widened(region, component, target), weight) for region, weight in measure.entries))


def reduced(reduction: str, shares: Sequence[Share | None]) -> Share | None:
    """Of parts of one box of one tensor."""
    kind, count = KINDS.get(reduction, reduction), len(shares)
    factor = Fraction(1, count) if reduction == "avg" else ONE
    held = [share for share in shares if share is not nothing(kind)] or [nothing(kind)]
    if len(held) == 1 or (len(set(held)) == 1 and kind != "prod"):
        return scaled(held[0], factor * len(held)) if kind == "sum" else held[0]
    explicit = [_explicit(share, kind) for share in held]
    _require_plain(explicit, kind, explicit[0].outer)
    basis = functools.reduce(common_basis, dict.fromkeys(share.basis for share in explicit))
    measures: dict[Component, list[Measure]] = {}
    for component, measure in (part for share in explicit for part in share.parts):
        for target in refinements(component, basis):
            measures.setdefault(target, []).append(_widened(measure, component, target))
    parts = {component: _union(kind, *own) for component, own in measures.items()}
    return scaled(_settled(kind, parts, basis, explicit[0].outer), factor)


def side_by_side(kind: str, shares: Sequence[Share | None], way: object = None) -> Share | None:
    """Of the result of an op that is linear in these operands together. `way` tells ops for one tensor apart."""
    if (len(shares) == 1 and way is None) or not any(shares):
        return shares[0]
    explicit = [_explicit(share, kind) for share in shares]
    _require_plain(explicit, kind)
    parts = {Component((way, i, c), c.width): m for i, share in enumerate(explicit) for c, m in share.parts}
    basis = frozenset(Component((way, i, c), c.width) for i, share in enumerate(explicit) for c in share.basis)
    return _settled(kind, parts, basis, None)


def product(kind: str, shares: Sequence[Share | None], region: Region, way: object = None) -> Share | None:
    """Of the result of an op that is linear in each of these, and that has contracted `region`."""
    if (len(shares) == 1 and not region and way is None) or (not any(shares) and all(span == ALL for span in region)):
        return shares[0] if shares else None
    explicit = [_explicit(share, kind) for share in shares]
    _require_plain(explicit, kind)

    def component(factors: Sequence[Component]) -> Component:
        return Component((way, *factors), len(region) + sum(factor.width for factor in factors))

    parts: dict[Component, Measure] = {}
    for factors in itertools.product(*(share.parts for share in explicit)):
        picks = itertools.product(*(measure.entries for _, measure in factors))
        entries = ((sum((r for r, _ in pick), region), math.prod((w for _, w in pick), start=ONE)) for pick in picks)
        parts[component([c for c, _ in factors])] = _coalesced(entries, kind)
    return _settled(
        kind, parts, frozenset(map(component, itertools.product(*(share.basis for share in explicit)))), None
    )


def addend(kind: str, region: Region, outer: Share | None) -> Share | None:
    """Of an input that is given as a partial."""
    component = Component(("input", kind, outer), len(region))
    return _settled(kind, {component: Measure(((region, ONE),))}, frozenset([component]), outer)


def describe(share: Share) -> str:
    parts = {component: measure.entries for component, measure in share.parts}
    sizes = {
        sum(weight * math.prod(high - low for low, high in region) for region, weight in parts.get(c, ()))
        for c in share.basis
    }
    if share.basis == {ENTIRE} and share.kind == "sum":
        return f"times {float(sizes.pop()):g}"
    size = str(sizes.pop()) if len(sizes) == 1 else "a part"
    return f"{'half' if size == '1/2' else size} of a pending {share.kind}"
