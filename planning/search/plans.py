"""The best layouts for a model and a cluster."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...core.diagnostics import PirError, Position, UsageError, counted, warn
from ...core.extras import has_extra, require_extra
from ...core.units import with_prefix
from ...dialects.dist.mesh import MAX_RANKS
from ...formats.decoder_config import MOST_POSITIONS, DecoderConfig, decoder_config, is_built_in, read_config
from ...formats.detect import read_program
from ...transforms.framework.base import Pass
from ...transforms.optimizer import Optimizer
from ..table import aligned
from .best_first import best_first
from .candidates import candidates, not_to_be_cut, refinements
from .from_config import Decoder
from .from_program import Program
from .layout import ARITHMETIC, REFINEMENTS, Layout, fixed_keys
from .model import Model
from .stages import Price
from .training import OPTIMIZER, lowered

_FIGURES = ("step_seconds", "peak_bytes", "fits", "tokens_per_second", "mfu", "bound")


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
    # What the time goes to, as in `computing 80%, the bubble 15%`.
    bound: str = ""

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


def priced_plan(model: Model, layout: Layout, price: Price) -> TrainingPlan:
    cluster, (seconds, peak, flops, *_) = model.cluster, price
    tokens, mfu = (
        model.global_batch * (model.tokens or 1),
        flops / seconds / cluster.flops / layout.stage_size / layout.pp,
    )
    return TrainingPlan(
        layout.to_dict(),
        seconds,
        peak,
        price.needed <= cluster.usable_memory,
        tokens / seconds,
        mfu,
        model,
        None,
        price.bound,
    )


def _exact(model: Model, layout: Layout) -> tuple[TrainingPlan, Price]:
    step = model.step(layout)
    module = lowered(step, layout, layout.micro_batches(model.global_batch))
    price = model.price_of(module)
    return replace(priced_plan(model, layout, price), _programs=(step, module)), price


def _given(model: Model, layout: Layout, is_final: bool, exact: bool) -> TrainingPlan:
    def priced(one: Layout) -> TrainingPlan:
        return _exact(model, one)[0] if exact else priced_plan(model, one, model.price(one))

    wide, narrow = priced(layout), not is_final and model.narrowed(layout)
    return found if narrow and not wide.fits and (found := priced(narrow)).fits else wide


def _enough_devices(model: Model, devices: int, fixed: Mapping[str, Any]) -> int | None:
    """The first doubling at which the smallest layout fits."""
    fixed, limit = {key: value for key, value in fixed.items() if key != "dp"}, model.cluster.usable_memory
    while (devices := 2 * devices) <= MAX_RANKS:
        try:
            layout = min(candidates(model, devices, fixed), key=lambda one: model.rough_price(one).needed)
        except PirError:
            return None
        if model.rough_price(layout).needed < 1.15 * limit and model.price(layout).needed <= limit:
            return devices
    return None


def _nothing_fits(model: Model, priced: Mapping[Layout, Price], devices: int, fixed: Mapping[str, Any]) -> PirError:
    layout, limit = min(priced, key=lambda one: priced[one].needed), model.cluster.usable_memory
    needed, more, usable = (with_prefix(n, "B") for n in (priced[layout].needed, priced[layout].needed - limit, limit))
    enough = _enough_devices(model, devices, fixed)
    hint = f"{enough} devices would do" if enough else "more devices would not help with this batch and these keys"
    return PirError(
        f"nothing fits on {counted(devices, 'device')}: the smallest layout needs {needed} on each, "
        f"which is {more} more than the {usable} that a program can use\n  that layout is {layout}",
        hint="; ".join(filter(None, (hint, not_to_be_cut(model, fixed)))),
    )


def _best(model: Model, layouts: list[Layout], fixed: Mapping[str, Any], top: int, exact: bool) -> list[TrainingPlan]:
    priced, made = best_first(model, layouts, top, fixed), dict[Layout, TrainingPlan]()
    limit = model.cluster.usable_memory
    while True:
        fitting = sorted((one for one in priced if priced[one].needed <= limit), key=priced.__getitem__)
        if not fitting:
            raise _nothing_fits(model, priced, layouts[0].stage_size * layouts[0].pp, fixed)
        one_more = next((one for one in fitting[:top] if one not in made), None)
        is_quick = model.stand_ins and (len(made) + 1) * model.layers <= model.quick_layers
        if one_more is None or not (is_quick or (exact and one_more is fitting[0])):
            return [made.get(one) or priced_plan(model, one, priced[one]) for one in fitting[:top]]
        made[one_more], priced[one_more] = _exact(model, one_more)


def _optimizer(given: Pass | str | None) -> Pass:
    """The options that are not given stay as in the default."""
    if given is None or isinstance(given, Pass):
        return given or OPTIMIZER
    return Optimizer.from_text(given if re.search(r"\bclip=", given) else f"{given} clip={OPTIMIZER.clip}")


def _traced(model: Any, example: Mapping[str, Any], cluster: Cluster, global_batch: int, optimizer: Pass) -> Model:
    from .from_module import Traced

    # Muon orthogonalizes a packed weight as one matrix.
    return Traced(model, example, cluster, global_batch, optimizer, lambda _: getattr(optimizer, "kind", "") == "muon")


def _configured(fields: Mapping[str, Any] | str, name: str, seq: int | None, *job: Any) -> Model:
    """The built-in decoder, unless it lacks something that `transformers` is there to build."""
    if isinstance(fields, Mapping) and (is_built_in(fields) or not has_extra("transformers")):
        config = decoder_config(fields, name)
        if not (config.left_out and has_extra("transformers")):
            if (seq or config.positions) > MOST_POSITIONS:
                raise PirError(f"a sequence has at most {MOST_POSITIONS} positions", Position(name), "give --seq")
            return Decoder(config, seq, *job)
    require_extra("transformers")
    from ...formats.torch.pretrained import empty_model, example_batch

    model = empty_model(fields, name)
    return _traced(model, example_batch(model, seq), *job)


def config_at(path: str | PathLike[str]) -> tuple[str, Mapping[str, Any] | str] | None:
    """Of a file, a checkpoint's folder, or a name on the hub. None for a program."""
    if Path(path, "config.json").is_file():
        return read_config(Path(path, "config.json"))
    is_name = re.fullmatch(r"[\w-][\w.-]*(/[\w-][\w.-]*)?", str(path)) and not str(path).endswith(
        (".mlir", ".pir", ".json")
    )
    if is_name and not Path(path).exists() and path != "-" and has_extra("transformers"):
        return str(path), str(path)
    return None if path == "-" or Path(path).is_dir() else read_config(path)


def _model(given: Any, seq: int | None, example: Mapping[str, Any] | None, *job: Any) -> Model:
    if hasattr(given, "named_parameters"):
        if example is None or seq:
            raise UsageError("a module needs example=, whose shapes take the place of seq")
        return _traced(given, example, *job)
    if isinstance(given, str | PathLike):
        if found := config_at(given):
            return _configured(found[1], found[0], seq, *job)
        given = read_program(given, None)
    if isinstance(given, ModuleOp):
        return Program(given, seq, *job)
    return (
        Decoder(given, seq, *job) if isinstance(given, DecoderConfig) else _configured(given, "the config", seq, *job)
    )


def warn_if_cut(model: Model, micro_batches: int) -> None:
    if model.why_uncut and micro_batches > 1:
        message = f"{model.why_uncut}, so the mean over {micro_batches} micro-batches is not the whole batch's loss"
        warn(message, hint="to rule that out, leave micro-batch out of the layout")


def plans_for(subject: Model, devices: int, fixed: Mapping[str, Any], top: int, exact: bool) -> list[TrainingPlan]:
    layouts = candidates(subject, devices, fixed)
    if len(layouts) == 1 and fixed and not refinements(subject, layouts[0], fixed)[1:]:
        plans = [
            _given(subject, layouts[0], "accumulate" in fixed, exact or 2 * subject.layers <= subject.quick_layers)
        ]
    else:
        plans = _best(subject, layouts, fixed, top, exact)
    if "accumulate" not in fixed and any("accumulate" in one.layout for one in plans):
        message = "with accumulate=bf16, gradients accumulate in bf16 to save memory, which rounds at each addition"
        warn(message, hint="to rule that out, add accumulate=f32 to the layout")
    return plans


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
    `nn.Module` with an `example` of its batch. `layout` fixes some keys. If that leaves just one layout, it is priced
    even if it does not fit. A deep model is priced from a few of its layers; with `exact`, the best plan is lowered and
    priced whole. `optimizer` is an `Optimizer` or its options.
    """
    for name, count in {"devices": devices, "global-batch": global_batch, "seq": seq, "top": top}.items():
        most = {"devices": MAX_RANKS, "seq": MOST_POSITIONS}.get(name, 1 << 30)
        if count is not None and not 0 < count <= most:
            raise UsageError(f"{name} should lie from 1 to {most}")
    fixed = fixed_keys(layout)
    subject = _model(model, seq, example, Cluster.load(cluster), global_batch, _optimizer(optimizer))
    if exact:
        subject.verify_writable()
    plans = plans_for(subject, devices, fixed, top, exact)
    warn_if_cut(subject, Layout(**fixed_keys(plans[0].layout)).micro_batches(global_batch))
    return plans


def _fate(best: TrainingPlan, fixed: Mapping[str, Any]) -> str:
    model, own = best._model, Layout(**fixed_keys(best.layout))
    limit = model.cluster.usable_memory
    try:
        layouts = candidates(
            model, own.stage_size * own.pp, {key: getattr(own, key) for key in ARITHMETIC} | dict(fixed)
        )
        if own._replace(**{key: Layout._field_defaults[key] for key in REFINEMENTS}) in layouts:
            return "that is the first plan"
        guesses = {one: model.rough_price(one) for one in layouts}
        layout = min(guesses, key=lambda one: (max(guesses[one].needed, 0.9 * limit), guesses[one].step_seconds))
        price = model.price(layout)
    except PirError as error:
        return error.message
    if price.needed > limit:
        return f"it needs {with_prefix(price.needed - limit, 'B')} more memory than there is"
    return f"{price.step_seconds / best.step_seconds:.2f} of the first plan's time, with {price.bound}"


def obvious_layouts(best: TrainingPlan) -> list[str]:
    """Why each of the layouts that people try first is not the best."""
    own = Layout(**fixed_keys(best.layout))
    devices, node = own.stage_size * own.pp, best._model.cluster.devices_per_node
    plain = {"dp": devices, "tp": 1, "pp": 1, "cp": 1, "ep": 1}
    tried = {"data parallel alone": plain | {"zero": 0}, "ZeRO 3 alone": plain | {"zero": 3}}
    if devices % (tp := min(node, devices)) == 0:
        tried[f"tp={tp} without a pipeline"] = plain | {"dp": devices // tp, "tp": tp}
    notes = [f"{name}: {_fate(best, fixed)}" for name, fixed in tried.items()] if devices > 1 else []
    reason = own.micro_batches(best._model.global_batch) == 1 and not_to_be_cut(best._model, {})
    return [*notes, reason] if reason else notes


def plan_table(plans: list[TrainingPlan], notes: Sequence[str] = ()) -> str:
    rows = [["", "step", "memory", "tokens/s", "MFU", "bound by"]]
    for number, one in enumerate(plans, 1):
        memory = with_prefix(one.peak_bytes, "B") + ("" if one.fits else " (does not fit)")
        rate = with_prefix(one.tokens_per_second, "").strip()
        rows.append([str(number), with_prefix(one.step_seconds, "s"), memory, rate, f"{one.mfu:.1%}", one.bound])
    flags = ["flags", *(f'--layout "{one.flags}"' for one in plans)]
    return "\n".join(
        [*(f"{line}  {text}" for line, text in zip(aligned(rows, ""), flags)), *notes, "All figures are estimates."]
    )
