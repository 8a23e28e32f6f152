"""The best layouts for a model and a cluster."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...core.caching import collecting_only_new_objects, without_collection
from ...core.diagnostics import PirError, UsageError, counted, warn
from ...core.units import with_prefix
from ...dialects.dist.mesh import MAX_RANKS
from ...formats.decoder_config import MOST_POSITIONS
from ...transforms.framework.base import Pass
from ...transforms.layout.keys import DEFINING, ParallelLayout, fixed_keys
from ...transforms.layout.passes import Compiled, Recipe, optimizer_from
from .best_first import Estimates, best_first
from .candidates import (
    Fixed,
    candidates,
    is_recompute_open,
    refinements,
    why_no_micro_batches,
    with_narrow_accumulators,
)
from .estimate import Estimate, estimate_of
from .estimator import Estimator
from .inputs import model_from
from .squeezing import squeezed, tuned, with_least_recompute

_FIGURES = ("step_seconds", "peak_bytes", "fits", "tokens_per_second", "mfu", "bound", "host_bytes")


@dataclass
class TrainingPlan:
    """A layout with its estimates, for the fullest and slowest rank."""

    layout: dict[str, int | str]
    step_seconds: float
    peak_bytes: int
    fits: bool
    tokens_per_second: float
    mfu: float
    # What the time goes to, as in `computing 80%, the bubble 15%`.
    bound: str
    # The pinned memory that a rank takes on its host.
    host_bytes: int = 0
    estimator: Estimator | None = field(default=None, repr=False)
    _compiled: Compiled | None = field(default=None, repr=False)

    @staticmethod
    def of(
        estimator: Estimator, layout: ParallelLayout, estimate: Estimate, compiled: Compiled | None = None
    ) -> TrainingPlan:
        cluster = estimator.cluster
        return TrainingPlan(
            layout=layout.to_dict(),
            step_seconds=estimate.step_seconds,
            peak_bytes=estimate.peak_bytes,
            fits=estimate.needed_bytes <= cluster.usable_memory and estimator.fits_host(layout, estimate),
            tokens_per_second=estimator.global_batch * estimator.tokens / estimate.step_seconds,
            mfu=estimate.model_flops / estimate.step_seconds / cluster.flops / layout.devices,
            bound=estimate.bound,
            host_bytes=estimate.host_bytes,
            estimator=estimator,
            _compiled=compiled,
        )

    @property
    def flags(self) -> str:
        """The argument of `--layout` that gives this plan."""
        return " ".join(f"{key}={value}" for key, value in self.layout.items())

    def _programs(self) -> Compiled:
        if self.estimator is None:
            raise PirError("a trainer's plan keeps only its figures", hint="give its layout to api.plan")
        self.estimator.model.require_exact()
        if self._compiled is None:
            self._compiled = self.estimator.compile(ParallelLayout.of(self.layout))
        return self._compiled

    @property
    def source(self) -> ModuleOp:
        """The training step before it is lowered, for `check`."""
        return self._programs().step

    @property
    def lowered(self) -> ModuleOp:
        return self._programs().ranks

    def to_dict(self) -> dict[str, Any]:
        return {"layout": self.layout} | {name: getattr(self, name) for name in _FIGURES}


def _named_plan(estimator: Estimator, layout: ParallelLayout, fixed: Fixed, exact: bool) -> TrainingPlan:
    """The one layout that the user has named, whether or not it fits."""

    def estimated(layout: ParallelLayout) -> TrainingPlan:
        if exact or 2 * estimator.structure.layers <= estimator.model.affordable_layers:
            compiled = estimator.compile(layout)
            return TrainingPlan.of(estimator, layout, estimate_of(compiled.ranks, estimator.cluster), compiled)
        return TrainingPlan.of(estimator, layout, estimator.estimate(layout))

    wide = estimated(layout)
    narrow_layout = with_narrow_accumulators(estimator, layout)
    if wide.fits or "accumulate" in fixed or narrow_layout is None:
        return wide
    narrow = estimated(narrow_layout)
    if narrow.fits:
        return narrow
    return wide


def _named_plan_with_auto(estimator: Estimator, layout: ParallelLayout, fixed: Fixed, exact: bool) -> TrainingPlan:
    """The fastest way to recompute that fits, or else the smallest."""
    everything = _named_plan(estimator, layout._replace(recompute="auto", keep=100), fixed, exact)
    if everything.fits:
        return everything
    least = layout._replace(recompute="auto", keep=0)
    layouts = [*with_least_recompute(estimator, least, estimator.estimate(least)), least]
    layouts += [layout._replace(recompute=kind) for kind in ("selective", "full")]
    plans = [_named_plan(estimator, one, fixed, exact) for one in layouts]
    if fitting := [one for one in plans if one.fits]:
        return min(fitting, key=lambda one: one.step_seconds)
    return min(plans, key=lambda one: one.peak_bytes)


def _enough_devices(estimator: Estimator, devices: int, fixed: Fixed) -> int | None:
    """The first doubling of the devices at which the smallest layout fits."""
    fixed = {key: value for key, value in fixed.items() if key != "dp"}
    limit = estimator.cluster.usable_memory
    while (devices := 2 * devices) <= MAX_RANKS:
        try:
            layouts = candidates(estimator, devices, fixed)
        except PirError:
            return None
        smallest = min(layouts, key=lambda layout: estimator.rough_estimate(layout).needed_bytes)
        is_near = estimator.rough_estimate(smallest).needed_bytes < 1.15 * limit
        if is_near and estimator.estimate(smallest).needed_bytes <= limit:
            return devices
    return None


def _nothing_fits(estimator: Estimator, estimates: Estimates, fixed: Fixed) -> PirError:
    smallest = min(estimates, key=lambda layout: estimates[layout].needed_bytes)
    needed = estimates[smallest].needed_bytes
    limit = estimator.cluster.usable_memory
    hint = "more devices would not help with this batch and these keys"
    if enough := _enough_devices(estimator, smallest.devices, fixed):
        hint = f"{enough} devices would do"
    if "offload" not in fixed and not fixed.keys() >= set(DEFINING):
        host = with_prefix(estimator.cluster.host_memory(smallest.devices), "B")
        hint += f"; each rank may offload {host} to its host"
    if reason := why_no_micro_batches(estimator, fixed):
        hint += f"; {reason}"
    return PirError(
        f"nothing fits on {counted(smallest.devices, 'device')}: the smallest layout needs {with_prefix(needed, 'B')} "
        f"on each, which is {with_prefix(needed - limit, 'B')} more than the {with_prefix(limit, 'B')} that a program "
        f"can use\n  that layout is {smallest}",
        hint=hint,
    )


def _searched_plans(
    estimator: Estimator, layouts: list[ParallelLayout], fixed: Fixed, top: int, exact: bool
) -> list[TrainingPlan]:
    """The leaders are compiled whole as far as that is quick or asked for, which may change their order."""
    limit = estimator.cluster.usable_memory
    estimates = best_first(estimator, layouts, top, fixed, limit)
    if all(estimate.needed_bytes > limit for estimate in estimates.values()):
        estimates |= squeezed(estimator, layouts, top, fixed)
    estimates |= tuned(estimator, estimates, fixed)
    model = estimator.model
    whole: dict[ParallelLayout, Compiled] = {}
    while True:
        fitting = [layout for layout in estimates if estimates[layout].needed_bytes <= limit]
        if not fitting:
            raise _nothing_fits(estimator, estimates, fixed)
        leaders = sorted(fitting, key=estimates.__getitem__)[:top]
        layout = next((layout for layout in leaders if layout not in whole), None)
        is_quick = model.stand_ins and (len(whole) + 1) * estimator.structure.layers <= model.affordable_layers
        if layout is None or not (is_quick or (exact and layout is leaders[0])):
            return [TrainingPlan.of(estimator, one, estimates[one], whole.get(one)) for one in leaders]
        try:
            whole[layout] = estimator.compile(layout)
        except PirError:
            # Its proxy compiled, but the whole model does not.
            if len(fitting) == 1:
                raise
            del estimates[layout]
        else:
            estimates[layout] = estimate_of(whole[layout].ranks, estimator.cluster)


@collecting_only_new_objects()
def best_plans(estimator: Estimator, devices: int, fixed: Fixed, top: int, exact: bool) -> list[TrainingPlan]:
    layouts = candidates(estimator, devices, fixed)
    if fixed.keys() >= set(DEFINING) and is_recompute_open(fixed) and len(layouts) > 1:
        plans = [_named_plan_with_auto(estimator, layouts[0], fixed, exact)]
    elif fixed and len(layouts) == 1 and len(refinements(estimator, layouts[0], fixed)) == 1:
        plans = [_named_plan(estimator, layouts[0], fixed, exact)]
        if not plans[0].fits and not fixed.keys() >= set(DEFINING):
            # The keys that are open leave only tiles and offloading to try.
            with suppress(PirError):
                plans = _searched_plans(estimator, layouts, fixed, top, exact)
    else:
        plans = _searched_plans(estimator, layouts, fixed, top, exact)
    if "accumulate" not in fixed and any("accumulate" in one.layout for one in plans):
        message = "with accumulate=bf16, gradients accumulate in bf16 to save memory, which rounds at each addition"
        warn(message, hint="to rule that out, add accumulate=f32 to the layout")
    return plans


def warn_if_cut(why_uncut: str, micro_batches: int) -> None:
    if why_uncut and micro_batches > 1:
        message = f"{why_uncut}, so the mean over {micro_batches} micro-batches is not the whole batch's loss"
        warn(message, hint="to rule that out, leave micro-batch out of the layout")


def _require_within(name: str, count: int | None, most: int = 1 << 30) -> None:
    if count is not None and not 0 < count <= most:
        raise UsageError(f"{name} should lie from 1 to {most}")


def plan(
    model: ModuleOp | Mapping[str, Any] | str | PathLike[str] | Any,
    devices: int,
    global_batch: int,
    *,
    seq: int | None = None,
    cluster: Cluster | str | PathLike[str] | None = None,
    layout: str | Mapping[str, Any] | None = None,
    top: int = 5,
    exact: bool = False,
    example: Mapping[str, Any] | None = None,
    optimizer: Pass | str | None = None,
) -> list[TrainingPlan]:
    """The fastest layouts that fit, best first.

    `model` is a forward program, a config of `transformers`, a file or folder with one, a name on the hub, or an
    `nn.Module` with an `example` of its batch. `layout` fixes some keys. If that leaves just one layout, it is
    estimated even if it does not fit. A deep model is estimated from a few of its layers; with `exact`, the best plan
    is lowered and estimated whole. `optimizer` is an `Optimizer` or its options.
    """
    _require_within("devices", devices, MAX_RANKS)
    _require_within("global-batch", global_batch)
    _require_within("seq", seq, MOST_POSITIONS)
    _require_within("top", top)
    fixed = fixed_keys(layout)
    arithmetic = ParallelLayout(**fixed)
    if not isinstance(optimizer, Pass):
        optimizer = optimizer_from(optimizer or "")
    machines = Cluster.load(cluster)
    with without_collection():
        subject = model_from(model, seq, example, arithmetic, optimizer)
    if exact:
        subject.require_exact()
    estimator = Estimator(subject, machines, global_batch, arithmetic, Recipe(optimizer=optimizer))
    plans = best_plans(estimator, devices, fixed, top, exact)
    warn_if_cut(subject.why_uncut, ParallelLayout.of(plans[0].layout).micro_batches(global_batch))
    return plans
