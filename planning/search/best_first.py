"""Lowers the most promising layouts, and lets each real price correct the rough ones of its neighbours."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from ...core.diagnostics import PirError
from .layout import Layout
from .model import Model
from .stages import Price

# How far a rough price may be off, once corrected, in time and in memory.
_TIME_MARGIN, _MEMORY_MARGIN = 1.04, 1.03
_SHORTLIST = 3000


def _distance(first: Layout, second: Layout) -> float:
    """Layouts that differ only in their chunks share a sample."""
    return sum(map(operator.ne, first, second)) - 0.7 * (first.vpp != second.vpp)


def _corrected(rough: Price, anchor: Price, real: Price, distance: float) -> Price:
    """Bad news about the time counts less from afar, so that other kinds of layout still get their turn."""
    slower = real.step_seconds / anchor.step_seconds
    factor = min(slower, slower ** (0.6 ** max(distance - 0.5, 0)))
    return Price(rough.step_seconds * factor, rough.peak_bytes * real.peak_bytes // max(anchor.peak_bytes, 1))


def best_first(model: Model, layouts: Sequence[Layout], top: int, may_narrow: bool) -> dict[Layout, Price]:
    """The layouts that were priced. If none fits, they include the one that comes nearest.

    With `may_narrow`, a layout that does not fit is also tried with 16-bit accumulators.
    """
    limit, rough = model.cluster.usable_memory, {layout: model.rough_price(layout) for layout in layouts}
    too_large = (one for one in layouts if may_narrow and limit < rough[one].peak_bytes < 1.6 * limit)
    rough |= {one: model.rough_price(one) for one in filter(None, map(model.narrowed, too_large))}
    # Those that may fit, by time, and some of the smallest in case none of them does.
    possible = sorted((one for one in rough if rough[one].peak_bytes < 1.3 * limit), key=rough.__getitem__)
    safe = [one for one in possible if rough[one].peak_bytes < 0.8 * limit]
    smallest = sorted(rough, key=lambda one: (rough[one].peak_bytes, rough[one].step_seconds))
    guesses = {one: rough[one] for one in (*possible[:_SHORTLIST], *safe[: _SHORTLIST // 10], *smallest[:20])}
    distances, priced = dict.fromkeys(guesses, math.inf), dict[Layout, Price]()
    spent, failures = 0.0, list[PirError]()
    while guesses:
        fitting = sorted(price.step_seconds for price in priced.values() if price.peak_bytes <= limit)
        # Late in the search, a plan that fits matters more than one that just might.
        bound = limit * (_MEMORY_MARGIN if len(fitting) >= top or spent < model.budget / 2 else 0.97)
        layout = min(guesses, key=lambda one: (max(guesses[one].peak_bytes, bound), guesses[one].step_seconds))
        guess = guesses.pop(layout)
        is_hopeless = guess.peak_bytes > limit * _MEMORY_MARGIN and (fitting or len(priced) > 1)
        is_enough = len(fitting) >= top and (spent >= model.budget or guess.step_seconds > fitting[0] * _TIME_MARGIN)
        if is_hopeless or is_enough or spent >= 2 * max(model.budget, top):
            break
        spent += model.cost_of_pricing(layout)
        try:
            priced[layout] = model.price(layout)
        except PirError as error:
            failures.append(error)
            continue
        narrow = may_narrow and priced[layout].peak_bytes > limit and model.narrowed(layout)
        if narrow and narrow not in rough:
            guesses[narrow] = rough[narrow] = model.rough_price(narrow)
            distances[narrow] = math.inf
        for other in guesses:
            distance = _distance(other, layout)
            if distance <= distances[other]:
                distances[other], guesses[other] = (
                    distance,
                    _corrected(rough[other], rough[layout], priced[layout], distance),
                )
    if not priced:
        raise failures[0]
    return priced
