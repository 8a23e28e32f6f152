"""The layouts that a model, a batch and a count of devices allow."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...core.diagnostics import PirError, counted
from ...transforms.layout.keys import DEFINING, RECOMPUTE, ParallelLayout
from .estimator import Estimator

# The keys that the user has fixed, by the names of the layout's fields.
Fixed = Mapping[str, Any]
# Beyond this degree, context parallelism is tried only while each rank keeps a long sequence.
_USUAL_CP = 8
_LONG_SEQUENCE = 2048
# A device is as busy as it gets with fewer tokens than this.
_MOST_TOKENS = 1 << 15
# Tensor parallelism is lost over more nodes than this.
_MOST_NODES_FOR_TP = 4


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _chunk_counts(layers: int, stages: int) -> list[int]:
    """The counts that leave the chunks nearly even."""
    counts = {1}
    if stages > 1:
        for layers_in_chunk in range(1, layers + 1):
            count = round(layers / stages / layers_in_chunk)
            if count and count * stages <= layers + 2:
                counts.add(count)
    return sorted(counts)


def _micro_batch_sizes(estimator: Estimator, dp: int, ranks_for_a_row: int) -> list[int]:
    sizes = _divisors(max(estimator.global_batch // dp, 1))
    if estimator.model.fixed_rows or estimator.model.why_uncut:
        return sizes
    return [size for size in sizes if size == 1 or size * estimator.tokens <= _MOST_TOKENS * ranks_for_a_row]


def variants(layout: ParallelLayout, choices: Mapping[str, Iterable[Any]], fixed: Fixed) -> list[ParallelLayout]:
    """The layout under each combination of the choices for keys that are not fixed."""
    free = {key: values for key, values in choices.items() if key not in fixed}
    return [layout._replace(**dict(zip(free, values))) for values in itertools.product(*free.values())]


def _degrees(estimator: Estimator, devices: int, fixed: Fixed) -> Iterator[ParallelLayout]:
    """The ways to split the devices, the batch and the layers."""

    def options(key: str, values: list[int]) -> list[int]:
        if key in fixed:
            return [fixed[key]]
        return values

    # With dp fixed, the other degrees have to take all the remaining devices, however unusual that is.
    tries_all = "dp" in fixed
    most_tp = _MOST_NODES_FOR_TP * estimator.cluster.devices_per_node
    tp_degrees = [n for n in _divisors(devices) if tries_all or n <= most_tp]
    most_cp = max(_USUAL_CP, (estimator.structure.seq or 0) // _LONG_SEQUENCE)
    for tp, pp in itertools.product(options("tp", tp_degrees), options("pp", _divisors(devices))):
        rest = max(devices // (tp * pp), 1)
        for cp in options("cp", [n for n in _divisors(rest) if tries_all or n <= most_cp]):
            dp = fixed.get("dp", max(rest // cp, 1))
            choices = {
                "ep": _divisors(dp),
                "micro_batch": _micro_batch_sizes(estimator, dp, tp * cp),
                "vpp": _chunk_counts(estimator.structure.layers, pp),
            }
            yield from variants(ParallelLayout(dp, tp, pp, cp)._replace(**fixed), choices, fixed)


def is_recompute_open(fixed: Fixed) -> bool:
    """`auto` is never slower than another kind that fits, so without `keep` it stands for any."""
    return fixed.get("recompute", "auto") == "auto" and "keep" not in fixed


def why_no_micro_batches(estimator: Estimator, fixed: Fixed) -> str | None:
    why_uncut = estimator.model.why_uncut
    if why_uncut and "micro_batch" not in fixed:
        return f"{why_uncut}, so micro-batches would change its numbers; fix micro-batch to allow that"
    return None


def candidates(estimator: Estimator, devices: int, fixed: Fixed) -> list[ParallelLayout]:
    """Raises an error with the reasons if there is none."""
    if is_recompute_open(fixed):
        fixed = {key: value for key, value in fixed.items() if key != "recompute"}
    found: list[ParallelLayout] = []
    reasons: Counter[str] = Counter()
    for degrees in _degrees(estimator, devices, fixed):
        if degrees.devices != devices:
            continue
        reason = estimator.objection(degrees)
        if estimator.base_recipe.is_cut and degrees.rows != estimator.global_batch:
            continue
        if not reason and degrees.micro_batches(estimator.global_batch) > 1:
            reason = why_no_micro_batches(estimator, fixed)
        if reason:
            reasons[reason] += 1
            continue
        choices: dict[str, Iterable[Any]] = {"sp": [0], "zero": [0], "recompute": RECOMPUTE}
        if degrees.tp > 1:
            choices["sp"] = [0, 1]
        if degrees.zero_group:
            choices["zero"] = [1, 2, 3]
        elif degrees.dp * degrees.cp > 1:
            choices["zero"] = [0, 1, 2, 3]
        layouts = variants(degrees, choices, fixed)
        found += [layout for layout in layouts if not estimator.structure.objection_to_options(layout)]
    if not found:
        commonest = [reason for reason, _ in reasons.most_common(3)] or [f"dp * tp * pp * cp is not {devices}"]
        raise PirError(f"there is no such layout for {counted(devices, 'device')}: {'; or '.join(commonest)}")
    return found


def refinements(estimator: Estimator, layout: ParallelLayout, fixed: Fixed) -> list[ParallelLayout]:
    """The layout itself, and then with each value of the refining keys that might pay."""
    if fixed.keys() >= set(DEFINING):
        return [layout]
    choices: dict[str, list[Any]] = {"tp_overlap": [0], "zero_group": [0], "schedule": [""]}
    if layout.tp > 1 or layout.ep > 1:
        choices["tp_overlap"].append(1)
    if layout.zero > 1 and layout.ep == 1:
        in_node = estimator.cluster.devices_per_node // layout.tp
        replicas = layout.dp * layout.cp
        choices["zero_group"] += [
            size for size in (in_node, 8 * in_node) if 1 < size < replicas and not replicas % size
        ]
    # With recompute or ZeRO 3, the weights' gradients would keep all that backward has recomputed or gathered.
    if layout.pp > 1 and layout.recompute == "none" and layout.zero < 3:
        if layout.vpp == 1:
            choices["schedule"].append("zero-bubble")
        elif layout.vpp == 2:
            choices["schedule"].append("zero-bubble-v")
    return variants(layout, choices, fixed)


def with_narrow_accumulators(estimator: Estimator, layout: ParallelLayout) -> ParallelLayout | None:
    """The layout with 16-bit accumulators, if it has any that ZeRO does not shard."""
    if layout.zero < 2 and layout.accumulate == "f32" and layout.micro_batches(estimator.global_batch) > 1:
        return layout._replace(accumulate="bf16")
    return None
