"""Where memory is short, tries tiles, offloading and `recompute=auto`, and takes no more of them than it must."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ...core.diagnostics import PirError
from ...transforms.layout.keys import DEFINING, ParallelLayout
from .best_first import Estimates, best_first
from .candidates import Fixed, is_recompute_open, variants
from .estimate import Estimate
from .estimator import Estimator

# A layout that is tuned to the memory would fill all of it. This share is left for the gaps in the allocator's blocks.
_SLACK = 0.06
_OFFLOADS = ("activations", "optimizer", "activations+optimizer", "optimizer+weights", "activations+optimizer+weights")
_TILES = (4, 16, 64)
_FEWEST_TOKENS_IN_A_TILE = 16
# So many of the smallest layouts are squeezed further, and a share is estimated anew at most so often.
_MOST_BASES = 12
_MOST_TURNS = 2
_PERCENTAGES = range(0, 101, 5)
# Less than this share of the time is not worth another lowering.
_LEAST_GAIN = 0.01


def _limit(estimator: Estimator) -> float:
    return (1 - _SLACK) * estimator.cluster.usable_memory


def _turned(
    estimator: Estimator, anchor: ParallelLayout, real: Estimate, others: Sequence[ParallelLayout]
) -> Estimates:
    """The fastest of the others that fits, by the formula as the nearest real estimate corrects it."""
    limit = _limit(estimator)
    bar = real.step_seconds * (1 - _LEAST_GAIN)
    found: Estimates = {}
    for _ in range(_MOST_TURNS):
        rough = estimator.rough_estimate(anchor)
        guesses: Estimates = {}
        for layout in others:
            own = estimator.rough_estimate(layout)
            seconds = real.step_seconds + own.step_seconds - rough.step_seconds
            needed = real.needed_bytes + own.needed_bytes - rough.needed_bytes
            if needed <= limit and seconds < bar and layout is not anchor:
                guesses[layout] = Estimate(seconds, needed)
        if not guesses:
            break
        anchor = min(guesses, key=guesses.__getitem__)
        try:
            real = estimator.estimate(anchor)
        except PirError:
            break
        if real.needed_bytes <= limit and estimator.fits_host(anchor, real):
            found[anchor] = real
            bar = min(bar, real.step_seconds * (1 - _LEAST_GAIN))
    return found


def with_least_recompute(estimator: Estimator, layout: ParallelLayout, real: Estimate) -> Estimates:
    """`recompute=auto` in its place, with as much kept as there is room for."""
    others = [layout._replace(recompute="auto", keep=keep) for keep in _PERCENTAGES[:-1]]
    return _turned(estimator, layout, real, others)


def _with_least_offload(estimator: Estimator, layout: ParallelLayout, real: Estimate) -> Estimates:
    return _turned(estimator, layout, real, [layout._replace(offload_share=share) for share in _PERCENTAGES[1:]])


def tuned(estimator: Estimator, estimates: Estimates, fixed: Fixed) -> Estimates:
    """Faster forms of the best layout that fits, which use the memory that it leaves."""
    found: Estimates = {}
    for key, turn in (("offload_share", _with_least_offload), ("keep", with_least_recompute)):
        known = estimates | found
        fitting = [layout for layout in known if known[layout].needed_bytes <= estimator.cluster.usable_memory]
        if not fitting or key in fixed:
            continue
        best = min(fitting, key=known.__getitem__)
        if key == "keep":
            is_open = best.recompute != "none" and is_recompute_open(fixed)
        else:
            is_open = best.offload != "none" and "offload" not in fixed
        if is_open:
            found |= turn(estimator, best, known[best])
    return found


def _squeezed(estimator: Estimator, base: ParallelLayout, fixed: Fixed) -> Iterator[ParallelLayout]:
    tokens = base.micro_batch * estimator.tokens // base.cp
    choices: dict[str, list[Any]] = {
        "tiles": [1, *(count for count in _TILES if tokens >= count * _FEWEST_TOKENS_IN_A_TILE)],
        "offload": ["none", *(_OFFLOADS if estimator.cluster.host.memory else ())],
    }
    for layout in variants(base, choices, fixed):
        shares = {"offload_share": [100] if layout.offload == "none" else [25, 50, 75, 100]}
        yield from variants(layout, shares, fixed)


def _may_fit_host(estimator: Estimator, layout: ParallelLayout) -> bool:
    """The host holds at least what the device is rid of."""
    without = estimator.rough_estimate(layout._replace(offload="none", offload_share=100))
    moved = without.needed_bytes - estimator.rough_estimate(layout).needed_bytes
    return moved <= estimator.cluster.host_memory(layout.devices)


def squeezed(estimator: Estimator, layouts: Sequence[ParallelLayout], top: int, fixed: Fixed) -> Estimates:
    """For when none of the layouts fits as it is."""
    if fixed.keys() >= set(DEFINING) or fixed.keys() >= {"tiles", "offload"}:
        return {}
    by_size = sorted(layouts, key=lambda layout: estimator.rough_estimate(layout).needed_bytes)
    kinds = list(dict.fromkeys(layout._replace(recompute="none") for layout in by_size))[:_MOST_BASES]
    bases = [layout for layout in layouts if layout._replace(recompute="none") in kinds]
    if is_recompute_open(fixed):
        bases += [layout._replace(recompute="auto", keep=30) for layout in bases if layout.recompute == "full"]
    others = set(itertools.chain(*(_squeezed(estimator, base, fixed) for base in bases))) - set(layouts)
    others = {layout for layout in others if _may_fit_host(estimator, layout)}
    estimates: Estimates = {}
    if others:
        with suppress(PirError):
            estimates = best_first(estimator, sorted(others), top, fixed, _limit(estimator))
    roomy = {layout: one for layout, one in estimates.items() if one.needed_bytes <= _limit(estimator)}
    return roomy or estimates
