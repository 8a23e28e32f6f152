"""The best layouts for a model and a cluster."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...core.diagnostics import PirError, UsageError, counted, warn
from ...core.units import with_prefix
from ...dialects.dist.mesh import MAX_RANKS
from ...formats.decoder_config import DecoderConfig, decoder_config, read_decoder_config
from ...formats.detect import read_program
from ..table import aligned
from .best_first import best_first
from .candidates import candidates
from .from_config import Decoder
from .from_program import Program
from .layout import Layout, fixed_keys
from .model import Model
from .stages import Price
from .training import lowered

_FIGURES = ("step_seconds", "peak_bytes", "fits", "tokens_per_second", "mfu")
# So many layers can be lowered in a few seconds. As far as that goes, the best plans are priced whole.
_QUICK_TO_LOWER = 72


@dataclass
class TrainingPlan:
    """A layout with its estimates, for the fullest and slowest rank."""

    layout: dict[str, int | str]
    step_seconds: float
    peak_bytes: int
    fits: bool
    tokens_per_second: float
    mfu: float
    _model: Model = field(repr=False)
    _programs: tuple[ModuleOp, ModuleOp] | None = field(default=None, repr=False)

    @property
    def flags(self) -> str:
        """The argument of `--layout` that gives this plan."""
        return " ".join(f"{key}={value}" for key, value in self.layout.items())

    def _made(self) -> tuple[ModuleOp, ModuleOp]:
        self._model.verify_writable()
        if self._programs is None:
            layout = Layout(**fixed_keys(self.layout))
            step = self._model.step(layout)
            self._programs = step, lowered(step, layout, layout.micro_batches(self._model.global_batch))
        return self._programs

    @property
    def source(self) -> ModuleOp:
        """The training step before it is lowered, for `check`."""
        return self._made()[0]

    @property
    def lowered(self) -> ModuleOp:
        return self._made()[1]

    def to_dict(self) -> dict[str, Any]:
        return {"layout": self.layout} | {name: getattr(self, name) for name in _FIGURES}


def _plan(model: Model, layout: Layout, price: Price) -> TrainingPlan:
    cluster, (seconds, peak, flops) = model.cluster, price
    tokens, mfu = (
        model.global_batch * (model.tokens or 1),
        flops / seconds / cluster.flops / layout.stage_size / layout.pp,
    )
    return TrainingPlan(layout.to_dict(), seconds, peak, peak <= cluster.usable_memory, tokens / seconds, mfu, model)


def _exact(model: Model, layout: Layout) -> tuple[TrainingPlan, Price]:
    step = model.step(layout)
    module = lowered(step, layout, layout.micro_batches(model.global_batch))
    price = model.price_of(module)
    return replace(_plan(model, layout, price), _programs=(step, module)), price


def _given(model: Model, layout: Layout, is_final: bool, exact: bool) -> TrainingPlan:
    def priced(one: Layout) -> TrainingPlan:
        return _exact(model, one)[0] if exact else _plan(model, one, model.price(one))

    wide, narrow = priced(layout), not is_final and model.narrowed(layout)
    return found if narrow and not wide.fits and (found := priced(narrow)).fits else wide


def _enough_devices(model: Model, devices: int, fixed: Mapping[str, Any]) -> int | None:
    """The first doubling at which the smallest layout fits."""
    fixed, limit = {key: value for key, value in fixed.items() if key != "dp"}, model.cluster.usable_memory
    while (devices := 2 * devices) <= MAX_RANKS:
        try:
            layout = min(candidates(model, devices, fixed), key=lambda one: model.rough_price(one).peak_bytes)
        except PirError:
            return None
        if model.rough_price(layout).peak_bytes < 1.15 * limit and model.price(layout).peak_bytes <= limit:
            return devices
    return None


def _nothing_fits(model: Model, priced: Mapping[Layout, Price], devices: int, fixed: Mapping[str, Any]) -> PirError:
    layout, limit = min(priced, key=lambda one: priced[one].peak_bytes), model.cluster.usable_memory
    needed, more, usable = (
        with_prefix(n, "B") for n in (priced[layout].peak_bytes, priced[layout].peak_bytes - limit, limit)
    )
    enough = _enough_devices(model, devices, fixed)
    return PirError(
        f"nothing fits on {counted(devices, 'device')}: the smallest layout needs {needed} on each, "
        f"which is {more} more than the {usable} that a program can use\n  that layout is {layout}",
        hint=f"{enough} devices would do" if enough else "more devices would not help with this batch and these keys",
    )


def _best(model: Model, layouts: list[Layout], fixed: Mapping[str, Any], top: int, exact: bool) -> list[TrainingPlan]:
    priced, made = best_first(model, layouts, top, "accumulate" not in fixed), dict[Layout, TrainingPlan]()
    limit = model.cluster.usable_memory
    while True:
        fitting = sorted((one for one in priced if priced[one].peak_bytes <= limit), key=priced.__getitem__)
        if not fitting:
            raise _nothing_fits(model, priced, layouts[0].stage_size * layouts[0].pp, fixed)
        one_more = next((one for one in fitting[:top] if one not in made), None)
        is_quick = model.is_sampled and (len(made) + 1) * model.layers <= _QUICK_TO_LOWER
        if one_more is None or not (is_quick or (exact and one_more is fitting[0])):
            return [made.get(one) or _plan(model, one, priced[one]) for one in fitting[:top]]
        made[one_more], priced[one_more] = _exact(model, one_more)


def _model(given: Any, seq: int | None, cluster: Cluster, global_batch: int) -> Model:
    if isinstance(given, str | PathLike):
        given = read_decoder_config(given) or read_program(given, None)
    if isinstance(given, ModuleOp):
        return Program(given, seq, cluster, global_batch)
    return Decoder(given if isinstance(given, DecoderConfig) else decoder_config(given), seq, cluster, global_batch)


def plan(
    model: ModuleOp | Mapping[str, Any] | str | PathLike[str],
    devices: int,
    global_batch: int,
    *,
    seq: int | None = None,
    cluster: Cluster | str | PathLike[str] | None = None,
    layout: str | Mapping[str, Any] | None = None,
    top: int = 5,
    exact: bool = False,
) -> list[TrainingPlan]:
    """The fastest layouts that fit, best first. `model` is a forward program or a decoder's config, or a file with one.

    `layout` fixes some keys. If that leaves just one layout, it is priced even if it does not fit. A deep
    decoder is priced from a few of its layers; with `exact`, the best plan is lowered and priced whole.
    """
    for name, count in {"devices": devices, "global-batch": global_batch, "seq": seq, "top": top}.items():
        if count is not None and not 0 < count <= (most := MAX_RANKS if name == "devices" else 1 << 30):
            raise UsageError(f"{name} should lie from 1 to {most}")
    fixed, subject = fixed_keys(layout), _model(model, seq, Cluster.load(cluster), global_batch)
    if exact:
        subject.verify_writable()
    layouts = candidates(subject, devices, fixed)
    if len(layouts) == 1 and fixed:
        plans = [_given(subject, layouts[0], "accumulate" in fixed, exact or 2 * subject.layers <= _QUICK_TO_LOWER)]
    else:
        plans = _best(subject, layouts, fixed, top, exact)
    if "accumulate" not in fixed and any("accumulate" in one.layout for one in plans):
        message = "with accumulate=bf16, gradients accumulate in bf16 to save memory, which rounds at each addition"
        warn(message, hint="to rule that out, add accumulate=f32 to the layout")
    return plans


def plan_table(plans: list[TrainingPlan]) -> str:
    rows = [["", "step", "memory", "tokens/s", "MFU"]]
    for number, one in enumerate(plans, 1):
        memory = with_prefix(one.peak_bytes, "B") + ("" if one.fits else " (does not fit)")
        rate = with_prefix(one.tokens_per_second, "").strip()
        rows.append([str(number), with_prefix(one.step_seconds, "s"), memory, rate, f"{one.mfu:.1%}"])
    flags = ["flags", *(f'--layout "{one.flags}"' for one in plans)]
    return "\n".join(
        [*(f"{line}  {text}" for line, text in zip(aligned(rows, ""), flags)), "All figures are estimates."]
    )
