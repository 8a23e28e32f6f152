"""What a program costs, from its shapes alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from os import PathLike

from xdsl.dialects.builtin import ModuleOp

from ..analysis.cost.cluster import Cluster
from ..analysis.cost.computing import Computing, call_on, is_priced
from ..analysis.cost.explaining import axes_of, origins_of
from ..analysis.cost.memory import CATEGORIES, groups_of, host_peak, memory_profile
from ..analysis.cost.timing import Timing, communication_seconds, time_step
from ..analysis.execution.communication import payload, received_bytes, rings_of
from ..analysis.execution.order import Execution
from ..core.caching import without_collection
from ..core.diagnostics import PirError, position_of, warn
from ..core.sizes import symbols_in
from ..dialects import pir
from ..dialects.dist.tensors import DYNAMIC, Spec
from ..dialects.opdef.operation import Op, ops_of
from ..dialects.pd_op import FlashAttnGradOp
from ..dialects.pir import LinearCrossEntropyGradOp
from ..dialects.pir.module import body_ops, inside, is_variable, is_weight, layout_of, name_of, programs_of, ranks_of
from ..dialects.pir.sizes import at_example, feeds_in
from ..transforms.tune_for_torch import tuned
from .figures import Collective, Figures, RankClass
from .page import page
from .table import table

_MOST_SAMPLES = 400


class Report(Figures):
    """`str()` gives the table that `pir-report` prints."""

    def to_html(self, other: Report | None = None) -> str:
        """One self-contained page, with `other` beside this report if it is given."""
        return page([self, other] if other else [self])

    def __str__(self) -> str:
        return table(self)


def _at(op: Op) -> str:
    return str(position_of(op) or "")


def _collectives(program: Op, runs: Counter[Op], cluster: Cluster) -> tuple[list[Collective], list[float]]:
    ranks, rings = ranks_of(program), rings_of(program)
    found, shared, exchanges = [], 0.0, {}
    for op, count in ((op, count) for op, count in runs.items() if op.definition.communicates):
        if isinstance(op, pir.ExchangeOp):
            # Only here do the ranks of a class differ.
            key = op.attr("src"), op.attr("dst")
            if key not in exchanges:
                exchanges[key] = [[received_bytes(op, rank, rings) for rank in ranks], 0]
            exchanges[key][1] += count
            most, tensor = max(exchanges[key][0]), op.attr("src").plain
        else:
            most, tensor = received_bytes(op, ranks[0], rings), payload(op)
            shared += most * count
        axis = ",".join(axes_of(op)) or ("stages" if op.attr("src") else f"ring {op.attr('ring_id', 0)}")
        seconds, cause = communication_seconds(op, program, cluster) * count, op.attr("cause", "")
        kind = op.definition.communicates or ""
        found.append(
            Collective(kind, axis, str(tensor), count, most * count, seconds, op.role, cause, _at(op), origins_of(op))
        )
    return found, [
        shared + sum(each[index] * count for each, count in exchanges.values()) for index in range(len(ranks))
    ]


def _sampled(series: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The highest of each stretch, so that no peak is lost."""
    width = max(1, -(-len(series) // _MOST_SAMPLES))
    return [max(series[start : start + width], key=sum) for start in range(0, len(series), width)]


def _runs(execution: Execution) -> Counter[Op]:
    jobs = Counter(job.name for job in execution.jobs)
    runs = Counter({op: jobs[name] for name, ops in execution.parts.items() for op in ops})
    for op in execution.per_update.intersection(runs):
        runs[op] = 1
    return runs


# One of the five products in attention's gradient is the scores again, and one of the head's three the logits.
_NOT_REPEATED: dict[type[Op], float] = {FlashAttnGradOp: 4 / 5, LinearCrossEntropyGradOp: 2 / 3}


def flops_of(op: Op, program: Op) -> float:
    """Those of all the program's ranks, if the op is a product that is not recomputed."""
    if isinstance(op, pir.TiledOp):
        return sum(flops_of(inner, program) for inner in ops_of(inside(op)))
    if not op.definition.is_product or "bwd_recompute_id" in op.attributes:
        return 0
    ranks = ranks_of(program)
    flops = sum(op.definition.flops(call_on(op, rank)) for rank in (ranks[0], ranks[-1])) / 2
    return len(ranks) * flops * _NOT_REPEATED.get(type(op), 1)


def _all_flops(op: Op, rank: int) -> int:
    if isinstance(op, pir.TiledOp):
        return sum(_all_flops(inner, rank) for inner in ops_of(inside(op)))
    return op.definition.flops(call_on(op, rank))


def model_flops(program: Op, execution: Execution) -> float:
    return sum(count * flops_of(op, program) for op, count in _runs(execution).items())


def _tokens(programs: Sequence[Op]) -> int | None:
    """Of one micro-batch: the size of the first input that holds rows of ids."""
    feeds = (op for p in programs for op in body_ops(inside(p)) if op.definition.declares and not is_variable(op))
    return next((spec.size for spec in map(layout_of, feeds) if spec.ndim == 2 and spec.dtype.startswith("int")), None)


def _rank_class(program: Op, computing: Computing, timing: Timing, step_seconds: float, cluster: Cluster) -> RankClass:
    memory, runs = memory_profile(inside(program), True, computing), _runs(computing.execution)
    collectives, received = _collectives(program, runs, cluster)
    peak = memory.at_peak.op
    return RankClass(
        list(ranks_of(program)),
        memory.peak,
        "the start" if peak is None else " at ".join(filter(None, (f"{peak.name} in {peak.role}", _at(peak)))),
        dict(zip(CATEGORIES, memory.at_peak.held)),
        dict(zip(CATEGORIES, memory.most)),
        max(
            sum(_all_flops(op, rank) * count for op, count in runs.items())
            for rank in {ranks_of(program)[0], ranks_of(program)[-1]}
        ),
        received,
        timing.compute,
        timing.communication,
        max(0.0, round(step_seconds - timing.compute - timing.communication, 15)),
        collectives,
        _sampled(memory.series),
        timing.spans,
        host_peak(computing.execution),
        sum(timing.offloading.values()),
        sum(count * runs[op] for op, count in computing.launches().items()),
    )


@without_collection()
def report(
    module: ModuleOp,
    cluster: Cluster | str | PathLike[str] | None = None,
    name: str = "program",
    compiled: bool = False,
) -> Report:
    """Lowers the program if need be. `cluster` is `a100`, `h100`, `h100-hbm2e`, `h200` or a TOML file.

    With `compiled`, or where `pir-plan` has marked the program so, chains of elementwise ops count as fused.
    """
    for feed in feeds_in(module):
        sizes = layout_of(feed).shape
        if DYNAMIC in sizes or any(symbol.example == 1 for symbol in symbols_in(sizes)):
            message = f"'{name_of(feed)}' has a dynamic size, so the cost is unknown"
            raise PirError(message, feed, "fix it with --set-shapes")
    cluster, programs = Cluster.load(cluster), programs_of(at_example(tuned(module)))
    layouts: dict[Spec, list[str]] = {}
    ops = [op for program in programs for op in body_ops(inside(program))]
    for op in (op for op in ops if op.definition.declares):
        if layout_of(op).dist and (is_weight(op) or not is_variable(op)):
            layouts.setdefault(layout_of(op), []).append(name_of(op))
    unpriced = sorted({op.name for op in ops if not is_priced(op)})
    if unpriced:
        warn(f"the FLOPs of unknown ops and of regions are not counted in full: {', '.join(unpriced)}")
    computings = [Computing(Execution(inside(program)), compiled or program.flag("compiled")) for program in programs]
    timings = time_step(programs, cluster, computings)
    seconds = max(timing.end for timing in timings)
    micro_batches, tokens = computings[0].execution.micro_batches, _tokens(programs)
    return Report(
        name,
        cluster,
        micro_batches,
        seconds,
        [_rank_class(*own, seconds, cluster) for own in zip(programs, computings, timings)],
        {spec: list(dict.fromkeys(names)) for spec, names in layouts.items()},
        tokens and tokens * micro_batches,
        sum(model_flops(program, own.execution) for program, own in zip(programs, computings)),
        unpriced,
        max(groups_of(own.execution) for own in computings),
    )
