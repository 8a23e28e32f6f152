"""The table of plans, and why the layouts that people try first are not at its top."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.diagnostics import PirError
from ...core.units import with_prefix
from ...transforms.layout.keys import REFINEMENTS, ParallelLayout
from ..table import aligned
from .candidates import Fixed, candidates, why_no_micro_batches
from .estimator import Estimator
from .plans import TrainingPlan


def _why_not_first(estimator: Estimator, best: TrainingPlan, fixed: Fixed) -> str:
    winner = ParallelLayout.of(best.layout)
    refining = (*REFINEMENTS, "keep", "tiles", "offload", "offload_share")
    unrefined = winner._replace(**{key: ParallelLayout._field_defaults[key] for key in refining})
    if winner.recompute == "auto":
        unrefined = unrefined._replace(recompute="full")
    limit = estimator.cluster.usable_memory

    def promise(layout: ParallelLayout) -> tuple[float, float]:
        rough = estimator.rough_estimate(layout)
        return max(rough.needed_bytes, 0.9 * limit), rough.step_seconds

    try:
        layouts = candidates(estimator, winner.devices, {**estimator.arithmetic, **fixed})
        if unrefined in layouts:
            return "that is the first plan"
        estimate = estimator.estimate(min(layouts, key=promise))
    except PirError as error:
        return error.message
    if estimate.needed_bytes > limit:
        return f"it needs {with_prefix(estimate.needed_bytes - limit, 'B')} more memory than there is"
    return f"{estimate.step_seconds / best.step_seconds:.2f} of the first plan's time, with {estimate.bound}"


def _costs_of_fitting(estimator: Estimator, winner: ParallelLayout) -> list[str]:
    without = {"tiles": winner._replace(tiles=1), "offload": winner._replace(offload="none", offload_share=100)}
    notes: list[str] = []
    for key, layout in without.items():
        if layout != winner:
            own = estimator.estimate(winner)
            other = estimator.estimate(layout)
            saved = with_prefix(other.needed_bytes - own.needed_bytes, "B")
            notes.append(
                f"{key}: {own.step_seconds / other.step_seconds:.2f} times as long as without, in {saved} less"
            )
    return notes


def obvious_layouts(best: TrainingPlan) -> list[str]:
    estimator = best.estimator
    assert estimator is not None
    winner = ParallelLayout.of(best.layout)
    devices = winner.devices
    notes: list[str] = []
    if devices > 1:
        plain = {"dp": devices, "tp": 1, "pp": 1, "cp": 1, "ep": 1}
        obvious = {"data parallel alone": plain | {"zero": 0}, "ZeRO 3 alone": plain | {"zero": 3}}
        tp = min(estimator.cluster.devices_per_node, devices)
        if devices % tp == 0:
            obvious[f"tp={tp} without a pipeline"] = plain | {"dp": devices // tp, "tp": tp}
        notes = [f"{name}: {_why_not_first(estimator, best, fixed)}" for name, fixed in obvious.items()]
    notes += _costs_of_fitting(estimator, winner)
    if winner.micro_batches(estimator.global_batch) == 1 and (reason := why_no_micro_batches(estimator, {})):
        notes.append(reason)
    return notes


def plan_table(plans: Sequence[TrainingPlan], notes: Sequence[str] = ()) -> str:
    rows = [["", "step", "memory", "tokens/s", "MFU", "bound by"]]
    for number, one in enumerate(plans, 1):
        memory = with_prefix(one.peak_bytes, "B")
        if one.host_bytes:
            memory += f", and {with_prefix(one.host_bytes, 'B')} on the host"
        if not one.fits:
            memory += " (does not fit)"
        rate = with_prefix(one.tokens_per_second, "").strip()
        rows.append([str(number), with_prefix(one.step_seconds, "s"), memory, rate, f"{one.mfu:.1%}", one.bound])
    flags = ["flags", *(f'--layout "{one.flags}"' for one in plans)]
    lines = [f"{row}  {text}" for row, text in zip(aligned(rows, ""), flags)]
    return "\n".join([*lines, *notes, "All figures are estimates."])
