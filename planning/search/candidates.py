"""The layouts that a model, a batch and a count of devices allow."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ...core.diagnostics import PirError, counted
from ...dialects.pir.verify import MAX_MICRO_BATCHES
from .layout import DEFINING, RECOMPUTE, Layout
from .model import Model

# Beyond this, context parallelism is tried only while each rank keeps a long sequence.
_USUAL_CP, _LONG = 8, 2048
# A device is as busy as it gets with fewer tokens than this, and tensor parallelism is lost over more nodes.
_MOST_TOKENS, _NODES_FOR_TP = 1 << 15, 4


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _chunk_counts(layers: int, stages: int) -> list[int]:
    """Those that leave the chunks nearly even."""
    if stages == 1:
        return [1]
    return sorted(
        {1, *(n for run in range(1, layers + 1) if (n := round(layers / stages / run)) and n * stages <= layers + 2)}
    )


def _objection(model: Model, layout: Layout, devices: int) -> str | None:
    if layout.stage_size * layout.pp != devices:
        return f"dp * tp * pp * cp is not {devices}"
    if layout.dp % layout.ep:
        return "ep does not divide dp"
    if model.global_batch % (layout.dp * layout.micro_batch):
        return f"dp times micro-batch does not divide the global batch of {model.global_batch}"
    if layout.micro_batches(model.global_batch) > MAX_MICRO_BATCHES:
        return f"a step would have more than {MAX_MICRO_BATCHES} micro-batches"
    if layout.pp * layout.vpp > model.layers + 2 or layout.pp > model.layers:
        return f"there are too many stages and chunks for {counted(model.layers, 'layer')}"
    if layout.pp == 1 and (layout.vpp > 1 or layout.schedule):
        return f"{'vpp' if layout.vpp > 1 else 'schedule'} needs a pipeline"
    if layout.schedule and {work.chunk for work in layout.works(0, 1)} != set(range(layout.vpp)):
        return f"the schedule {layout.schedule} does not run {counted(layout.vpp, 'chunk')}"
    if layout.zero_group and (layout.zero_group == 1 or layout.dp * layout.cp % layout.zero_group):
        return "zero-group is not above 1, or does not divide dp times cp"
    return model.objection(layout)


def not_to_be_cut(model: Model, fixed: Mapping[str, Any]) -> str | None:
    """Why the search takes no micro-batches."""
    if model.why_uncut and "micro_batch" not in fixed:
        return f"{model.why_uncut}, so micro-batches would change its numbers; fix micro-batch to allow that"
    return None


def refinements(model: Model, layout: Layout, fixed: Mapping[str, Any]) -> list[Layout]:
    """The layout under each value of the searched keys that might pay."""
    in_node, replicas = model.cluster.devices_per_node // layout.tp, layout.dp * layout.cp
    may_group = layout.zero > 1 and layout.ep == 1
    # The weights' gradients would keep all that backward has recomputed or gathered.
    may_split = layout.pp > 1 and layout.recompute == "none" and layout.zero < 3
    schedules = {1: ["zero-bubble"], 2: ["zero-bubble-v"]}.get(layout.vpp, []) if may_split else []
    choices = {
        "tp_overlap": range(1 + (layout.tp > 1 or layout.ep > 1)),
        "zero_group": [0, *(n for n in (in_node, 8 * in_node) if may_group and 1 < n < replicas and replicas % n == 0)],
        "schedule": ["", *schedules],
    }
    free = {} if fixed.keys() >= set(DEFINING) else {key: own for key, own in choices.items() if key not in fixed}
    return [layout._replace(**dict(zip(free, row))) for row in itertools.product(*free.values())]


def _shapes(model: Model, devices: int, fixed: Mapping[str, Any]) -> Iterator[Layout]:
    def options(key: str, values: Any) -> list[int]:
        return [fixed[key]] if key in fixed else list(values)

    def micro_batches(dp: int, ways: int) -> list[int]:
        sizes = _divisors(max(model.global_batch // dp, 1))
        return (
            [n for n in sizes if n == 1 or model.why_uncut or n * (model.tokens or 1) <= _MOST_TOKENS * ways]
            if model.has_free_rows
            else sizes
        )

    degrees = [n for n in _divisors(devices) if n <= _NODES_FOR_TP * model.cluster.devices_per_node or "dp" in fixed]
    for tp, pp in itertools.product(options("tp", degrees), options("pp", _divisors(devices))):
        rest = max(devices // (tp * pp), 1)
        is_usual = ("dp" in fixed or n <= _USUAL_CP or n * _LONG <= (model.seq or 0) for n in _divisors(rest))
        for cp in options("cp", itertools.compress(_divisors(rest), is_usual)):
            dp = fixed.get("dp", max(rest // cp, 1))
            for ep, micro_batch, vpp in itertools.product(
                options("ep", _divisors(dp)),
                options("micro_batch", micro_batches(dp, tp * cp)),
                options("vpp", _chunk_counts(model.layers, pp)),
            ):
                yield Layout(
                    **{
                        "dp": dp,
                        "tp": tp,
                        "pp": pp,
                        "cp": cp,
                        "ep": ep,
                        "vpp": vpp,
                        "micro_batch": micro_batch,
                        **fixed,
                    }
                )


def candidates(model: Model, devices: int, fixed: Mapping[str, Any]) -> list[Layout]:
    """Raises an error with the reasons if there is none."""
    found, reasons = list[Layout](), Counter[str]()
    for shape in _shapes(model, devices, fixed):
        is_cut = shape.micro_batches(model.global_batch) > 1
        if reason := _objection(model, shape, devices) or (is_cut and not_to_be_cut(model, fixed)):
            reasons[reason] += 1
            continue
        choices = {
            "sp": range(1 + (shape.tp > 1)),
            "zero": range(bool(shape.zero_group), 4 if shape.dp * shape.cp > 1 else 1),
            "recompute": RECOMPUTE,
        }
        free = {key: values for key, values in choices.items() if key not in fixed}
        layouts = (shape._replace(**dict(zip(free, row))) for row in itertools.product(*free.values()))
        found += [layout for layout in layouts if not model.objection(layout)]
    if not found:
        # Most shapes fail on the count of devices, which tells nothing unless all do.
        telling = [reason for reason, _ in reasons.most_common() if not reason.startswith("dp * ")] or list(reasons)
        raise PirError(f"there is no such layout for {counted(devices, 'device')}: {'; or '.join(telling[:3])}")
    return found
