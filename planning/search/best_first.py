"""Lowers the most promising layouts, and lets each real price correct the rough ones of its neighbours."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.diagnostics import PirError
from .candidates import refinements
from .layout import Layout
from .model import Model
from .stages import Price

# How far a rough price may be off, once corrected, in time and in memory.
_TIME_MARGIN, _MEMORY_MARGIN = 1.04, 1.03
_SHORTLIST, _MOST_RANKED = 3000, 15_000
# 16-bit accumulators cost precision, so they must save at least this share of the time.
_NARROW_SAVING = 0.01


def _distance(first: Layout, second: Layout) -> float:
    """Layouts that differ only in their chunks share a sample."""
    return sum(map(operator.ne, first, second)) - 0.7 * (first.vpp != second.vpp)


def _corrected(rough: Price, anchor: Price, real: Price, distance: float) -> Price:
    """Bad news about the time counts less from afar, so that other kinds of layout still get their turn."""
    slower = real.step_seconds / anchor.step_seconds
    factor = min(slower, slower ** (0.6 ** max(distance - 0.5, 0)))
    return Price(rough.step_seconds * factor, rough.needed * real.needed // max(anchor.needed, 1))


class _Search:
    def __init__(self, model: Model) -> None:
        self.model, self.limit = model, model.cluster.usable_memory
        self.rough: dict[Layout, Price] = {}
        self.priced: dict[Layout, Price] = {}
        # The shortlisted layouts that are not priced yet, and how far each is from the one that corrected it.
        self.guesses: dict[Layout, Price] = {}
        self.distances: dict[Layout, float] = {}
        self.failures: list[PirError] = []
        self.spent = 0.0

    def fitting_times(self) -> list[float]:
        return sorted(price.step_seconds for price in self.priced.values() if price.needed <= self.limit)

    def shortlist(self, rough: Mapping[Layout, Price]) -> None:
        """Those that may fit, by time, and some of the smallest in case none of them does."""
        possible = sorted((one for one in rough if rough[one].needed < 1.3 * self.limit), key=rough.__getitem__)
        safe = [one for one in possible if rough[one].needed < 0.8 * self.limit]
        smallest = sorted(rough, key=lambda one: (rough[one].needed, rough[one].step_seconds))
        self.rough |= rough
        self.guesses = {one: rough[one] for one in (*possible[:_SHORTLIST], *safe[: _SHORTLIST // 10], *smallest[:20])}
        self.distances = dict.fromkeys(self.guesses, math.inf)

    def most_promising(self, bound: float) -> Layout:
        """The fastest within a bound on the memory, or else the smallest."""
        guesses = self.guesses

        def seconds(layout: Layout) -> float:
            return guesses[layout].step_seconds * (1 + _NARROW_SAVING * (layout.accumulate != "f32"))

        return min(guesses, key=lambda one: (max(guesses[one].needed, bound), seconds(one)))

    def price(self, layout: Layout) -> None:
        del self.guesses[layout]
        self.spent += self.model.cost_of_pricing(layout)
        try:
            self.priced[layout] = self.model.price(layout)
        except PirError as error:
            self.failures.append(error)
        else:
            self._correct_by(layout)

    def _correct_by(self, anchor: Layout) -> None:
        for other in self.guesses:
            distance = _distance(other, anchor)
            if distance <= self.distances[other]:
                self.distances[other] = distance
                self.guesses[other] = _corrected(self.rough[other], self.rough[anchor], self.priced[anchor], distance)


def _explore(search: _Search, top: int) -> None:
    budget, limit = search.model.budget, search.limit
    while search.guesses and search.spent < 2 * max(budget, top):
        times = search.fitting_times()
        # Late in the search, a plan that fits matters more than one that just might.
        is_late = len(times) < top and search.spent >= budget / 2
        layout = search.most_promising(limit * (0.97 if is_late else _MEMORY_MARGIN))
        guess = search.guesses[layout]
        is_hopeless = guess.needed > limit * _MEMORY_MARGIN and (times or len(search.priced) > 1)
        is_enough = len(times) >= top and (search.spent >= budget or guess.step_seconds > times[0] * _TIME_MARGIN)
        if is_hopeless or is_enough or (times and search.spent >= 1.25 * max(budget, top)):
            return
        search.price(layout)


def _promising(model: Model, layouts: Sequence[Layout], limit: int) -> Sequence[Layout]:
    """Of very many, those whose degrees do best with a few choices of the other keys."""
    if len(layouts) <= _MOST_RANKED:
        return layouts
    by_degrees = defaultdict[object, list[Layout]](list)
    for one in layouts:
        by_degrees[one.dp, one.tp, one.pp, one.cp, one.ep].append(one)

    def merit(alike: Sequence[Layout]) -> tuple[float, float]:
        sizes, sp = sorted({one.micro_batch for one in alike}), max(one.sp for one in alike)
        chunks = sorted({one.vpp for one in alike})
        tried = [
            one
            for one in alike
            if (one.sp, one.vpp) == (sp, chunks[len(chunks) // 2])
            and one.micro_batch in sizes[:: max(len(sizes) // 2, 2)]
            and (one.zero, one.recompute) in ((1, "none"), (1, "full"), (3, "none"), (3, "full"))
        ]
        prices = (model.rough_price(model.narrowed(one) or one) for one in tried or alike[:8])
        return min((max(price.needed, 1.1 * limit), price.step_seconds) for price in prices)

    ranked = sorted(by_degrees.values(), key=merit)
    return list(itertools.islice(itertools.chain(*ranked), _MOST_RANKED))


def best_first(model: Model, layouts: Sequence[Layout], top: int, fixed: Mapping[str, Any]) -> dict[Layout, Price]:
    """The layouts that were priced. If none fits, they include the one that comes nearest."""
    search = _Search(model)
    layouts = _promising(model, layouts, search.limit)
    rough, may_narrow = {layout: model.rough_price(layout) for layout in layouts}, "accumulate" not in fixed
    near = sorted((one for one in rough if rough[one].needed < 1.3 * search.limit), key=rough.__getitem__)
    near = near[: _SHORTLIST // 3]
    rough |= {own: model.rough_price(own) for one in near for own in refinements(model, one, fixed) if own != one}
    # Those that may be too large get a second chance, with 16-bit accumulators.
    large = (one for one, price in rough.items() if may_narrow and 0.85 < price.needed / search.limit < 1.6)
    narrowed = {one: model.rough_price(one) for one in filter(None, map(model.narrowed, large))}
    search.shortlist(rough | narrowed)
    _explore(search, top)
    if not search.priced:
        raise search.failures[0]
    wide = {one: price for one, price in search.priced.items() if one not in narrowed}
    bar = min((price.step_seconds for price in wide.values() if price.needed <= search.limit), default=math.inf)
    return wide | {
        one: price for one, price in search.priced.items() if price.step_seconds < bar * (1 - _NARROW_SAVING)
    }
