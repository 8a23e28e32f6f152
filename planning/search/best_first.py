"""Lowers the most promising layouts, and lets each real estimate correct the rough ones of its neighbours."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ...core.diagnostics import PirError
from ...core.units import with_prefix
from ...transforms.layout.keys import ParallelLayout
from .candidates import Fixed, refinements, with_narrow_accumulators
from .estimate import Estimate
from .estimator import Estimator

Estimates = dict[ParallelLayout, Estimate]
# How far a rough estimate may be off once it is corrected, in time and in memory.
_TIME_MARGIN = 1.04
_MEMORY_MARGIN = 1.03
# Before it is corrected, a layout may fit if it seems to need up to this multiple of the memory.
_MAY_FIT = 1.3
_SHORTLIST = 3000
_MOST_RANKED = 15_000
# 16-bit accumulators cost precision, so they must save at least this share of the time.
_NARROW_SAVING = 0.01


def _distance(first: ParallelLayout, second: ParallelLayout) -> float:
    """The number of keys that differ. The chunks count less, since such layouts share a proxy."""
    return sum(map(operator.ne, first, second)) - 0.7 * (first.vpp != second.vpp)


def _corrected(rough: Estimate, anchor: Estimate, real: Estimate, distance: float) -> Estimate:
    """Bad news about the time counts less from afar, so that other kinds of layout still get their turn."""
    slower = real.step_seconds / anchor.step_seconds
    factor = min(slower, slower ** (0.6 ** max(distance - 0.5, 0)))
    needed = rough.needed_bytes * real.needed_bytes // max(anchor.needed_bytes, 1)
    return Estimate(rough.step_seconds * factor, needed)


def _fastest_first(rough: Estimates, most_bytes: float) -> list[ParallelLayout]:
    return sorted((layout for layout in rough if rough[layout].needed_bytes < most_bytes), key=rough.__getitem__)


def _too_much_for_the_host(estimator: Estimator, layout: ParallelLayout, estimate: Estimate) -> PirError:
    needed = with_prefix(estimate.host_bytes, "B")
    limit = with_prefix(estimator.cluster.host_memory(layout.devices), "B")
    message = f"nothing fits: each rank would pin {needed} of its host's memory, and may pin {limit}"
    return PirError(f"{message}\n  that layout is {layout}")


class _BestFirst:
    def __init__(self, estimator: Estimator, rough: Estimates, limit: float) -> None:
        self.estimator = estimator
        self.limit = limit
        self.rough = rough
        self.estimated: Estimates = {}
        self.failures: list[PirError] = []
        # The lowerings so far.
        self.spent = 0.0
        # The shortlist has the layouts that may fit, and some of the smallest in case none of them does.
        smallest = sorted(rough, key=lambda layout: (rough[layout].needed_bytes, rough[layout].step_seconds))
        shortlist = _fastest_first(rough, _MAY_FIT * self.limit)[:_SHORTLIST]
        shortlist += _fastest_first(rough, 0.8 * self.limit)[: _SHORTLIST // 10]
        shortlist += smallest[:20]
        # For those that are not lowered yet: the corrected estimate, and the distance to the layout that corrected it.
        self.guesses = {layout: rough[layout] for layout in shortlist}
        self.distances = dict.fromkeys(self.guesses, math.inf)

    def _most_promising(self, most_bytes: float) -> ParallelLayout:
        """The fastest within the memory, or else the smallest."""

        def rank(layout: ParallelLayout) -> tuple[float, float]:
            guess = self.guesses[layout]
            seconds = guess.step_seconds
            if layout.accumulate != "f32":
                seconds *= 1 + _NARROW_SAVING
            return max(guess.needed_bytes, most_bytes), seconds

        return min(self.guesses, key=rank)

    def _lower(self, layout: ParallelLayout) -> None:
        del self.guesses[layout]
        self.spent += self.estimator.effort(layout)
        try:
            real = self.estimator.estimate(layout)
        except PirError as error:
            self.failures.append(error)
            return
        if self.estimator.fits_host(layout, real):
            self.estimated[layout] = real
        else:
            self.failures.append(_too_much_for_the_host(self.estimator, layout, real))
        for other in self.guesses:
            distance = _distance(other, layout)
            if distance <= self.distances[other]:
                self.distances[other] = distance
                self.guesses[other] = _corrected(self.rough[other], self.rough[layout], real, distance)

    def explore(self, top: int) -> None:
        budget = self.estimator.budget
        while self.guesses and self.spent < 2 * max(budget, top):
            times = sorted(one.step_seconds for one in self.estimated.values() if one.needed_bytes <= self.limit)
            if times and self.spent >= 1.25 * max(budget, top):
                return
            most_bytes = self.limit * _MEMORY_MARGIN
            if len(times) < top and self.spent >= budget / 2:
                # Late in the search, a plan that fits matters more than one that just might.
                most_bytes = self.limit * 0.97
            layout = self._most_promising(most_bytes)
            guess = self.guesses[layout]
            if guess.needed_bytes > self.limit * _MEMORY_MARGIN and (times or len(self.estimated) > 1):
                return
            if len(times) >= top and (self.spent >= budget or guess.step_seconds > times[0] * _TIME_MARGIN):
                return
            self._lower(layout)


def _merit_of_degrees(estimator: Estimator, alike: Sequence[ParallelLayout]) -> tuple[float, float]:
    """The best rough memory and time among a few typical layouts with the same degrees."""
    sizes = sorted({layout.micro_batch for layout in alike})
    sizes = sizes[:: max(len(sizes) // 2, 2)]
    chunk_counts = sorted({layout.vpp for layout in alike})
    vpp = chunk_counts[len(chunk_counts) // 2]
    sp = max(layout.sp for layout in alike)
    typical = [
        layout
        for layout in alike
        if layout.sp == sp
        and layout.vpp == vpp
        and layout.micro_batch in sizes
        and layout.zero in (1, 3)
        and layout.recompute != "selective"
    ]
    merits = []
    for layout in typical or alike[:8]:
        estimate = estimator.rough_estimate(with_narrow_accumulators(estimator, layout) or layout)
        merits.append((max(estimate.needed_bytes, 1.1 * estimator.cluster.usable_memory), estimate.step_seconds))
    return min(merits)


def _promising(estimator: Estimator, layouts: Sequence[ParallelLayout]) -> Sequence[ParallelLayout]:
    """Of very many layouts, those whose degrees do best."""
    if len(layouts) <= _MOST_RANKED:
        return layouts
    by_degrees: Mapping[object, list[ParallelLayout]] = defaultdict(list)
    for layout in layouts:
        by_degrees[layout.dp, layout.tp, layout.pp, layout.cp, layout.ep].append(layout)
    ranked = sorted(by_degrees.values(), key=lambda alike: _merit_of_degrees(estimator, alike))
    return list(itertools.islice(itertools.chain(*ranked), _MOST_RANKED))


def best_first(
    estimator: Estimator, layouts: Sequence[ParallelLayout], top: int, fixed: Fixed, limit: float
) -> Estimates:
    """The layouts that were lowered and estimated. If none fits, they include the one that comes nearest."""
    rough = {layout: estimator.rough_estimate(layout) for layout in _promising(estimator, layouts)}
    for layout in _fastest_first(rough, _MAY_FIT * limit)[: _SHORTLIST // 3]:
        for refined in refinements(estimator, layout, fixed)[1:]:
            rough[refined] = estimator.rough_estimate(refined)

    # The layouts that may be too large get a second chance, with 16-bit accumulators.
    narrow: Estimates = {}
    if "accumulate" not in fixed:
        for layout, estimate in rough.items():
            if 0.85 < estimate.needed_bytes / limit < 1.6 and (other := with_narrow_accumulators(estimator, layout)):
                narrow[other] = estimator.rough_estimate(other)

    search = _BestFirst(estimator, rough | narrow, limit)
    search.explore(top)
    if not search.estimated:
        raise search.failures[0]
    wide = {layout: estimate for layout, estimate in search.estimated.items() if layout not in narrow}
    best_wide = min((one.step_seconds for one in wide.values() if one.needed_bytes <= limit), default=math.inf)
    bar = best_wide * (1 - _NARROW_SAVING)
    return wide | {layout: estimate for layout, estimate in search.estimated.items() if estimate.step_seconds < bar}
