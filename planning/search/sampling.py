"""Reads the costs of a decoder's parts off a lowered program that has the layout's mesh, but only a few layers."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.computing import Computing
from ...analysis.cost.memory import memory_changes
from ...analysis.cost.timing import Timing, Trace, computing_of, play_traces, trace_of
from ...analysis.execution.communication import payload
from ...analysis.execution.matching import Meetings
from ...dialects.opdef.operation import Op
from ...dialects.pir.module import programs_of, ranks_of
from ...formats.decoder_config import DecoderConfig
from ...transforms.framework.driver import transform
from ..report import model_flops
from .decoder import decoder
from .layout import Layout
from .stages import Cost, Costs
from .training import TRAINING, lowered

_PHASES = ("forward", "backward", "optimize")


def _memory(computing: Computing) -> tuple[float, float, float, float, float, float, float]:
    """For the last micro-batch, which the update follows."""
    state, jobs = memory_changes(computing)
    held, phase, reduced, starts, peaks = 0, 0, None, [0, 0, 0], [0, 0, 0]
    for op, made, freed in (c for job, own in jobs if job.micro_batch == jobs[-1][0].micro_batch for c in own):
        while phase < _PHASES.index(op.role):
            phase += 1
            starts[phase] = held
        reduced = held - starts[2] if reduced is None and op.definition.is_optimizer else reduced
        held += sum(size for _, size in made)
        peaks[phase] = max(peaks[phase], held - starts[phase])
        held -= sum(size for _, size in freed)
    (_, kept, left), reduced = starts, reduced or 0
    return sum(state), kept, left, reduced, peaks[0] - kept, peaks[1] - max(left - kept, 0), peaks[2] - reduced


def _seconds(trace: Trace, timing: Timing, micro_batches: int) -> tuple[float, float, float, float]:
    forward, backward = timing.busy["forward"] + timing.busy["main"], timing.busy["backward"]
    after = 0.0
    for action in trace.parts.get("optimizer", ()):
        is_norm = len(action.members) > 1 and action.op.attr("group") is None
        after = 0.0 if is_norm else after + action.computing + action.seconds
    after = min(after, timing.busy["optimizer"])
    return forward / micro_batches, backward / micro_batches, timing.busy["optimizer"] - after, after


def _lead(trace: Trace) -> float:
    seconds = 0.0
    for action in trace.parts.get("backward", ()):
        seconds += action.computing + action.seconds * (action.kind == "call")
        if action.kind == "wait" and action.op.definition.communicates == "recv":
            return seconds
    return 0.0


def _layer(fewer: Cost, more: Cost) -> Cost:
    return more.plus(fewer, -1)._replace(forward_scratch=0, backward_scratch=0, update_scratch=0)


def _end(own: Cost, fewer: Cost, more: Cost) -> Cost:
    """What the embedding or the head adds to a chunk that is otherwise like `fewer`."""
    scratch = (max(mine - theirs, 0) for mine, theirs in zip(own[-3:], more[-3:]))
    return Cost(*own.plus(fewer, -1)[:-3], *scratch)


def sampled_layers(layers: int, layout: Layout) -> int:
    """Of the sample's shortest chunk. ZeRO 3 gathers a layer ahead, so a long chunk settles into its pace later."""
    return (1 if layout.pp > 1 else 2) + (layout.zero == 3 and layers > 2 * layout.pp * layout.vpp)


class Sample:
    """It can be priced for any cluster."""

    def __init__(self, config: DecoderConfig, layout: Layout, seq: int, micro_batches: int) -> None:
        self.stage_size, self.micro_batches = layout.stage_size, min(micro_batches, 2)
        self.is_staged, self.layers = layout.pp > 1, sampled_layers(config.layers, layout)
        layout = layout._replace(pp=4 if self.is_staged else 1, vpp=1)

        def lowered_with(*runs: int) -> ModuleOp:
            return lowered(transform(decoder(config, layout, seq, runs), *TRAINING), layout, self.micro_batches)

        few = self.layers
        modules = [lowered_with(few, few, few + 1, few)] if self.is_staged else map(lowered_with, (few, few + 1))
        self.programs = [{program: computing_of(program) for program in programs_of(module)} for module in modules]

    def _stage_costs(self, programs: dict[Op, Computing], cluster: Cluster) -> list[tuple[Cost, float]]:
        """Where uneven shards give a stage several programs, each figure is the largest."""
        meetings, stages = Meetings(list(programs)), dict[int, list[tuple[float, ...]]]()
        traces = [trace_of(*pair, cluster, meetings) for pair in programs.items()]
        for (program, computing), trace, timing in zip(programs.items(), traces, play_traces(traces, cluster)):
            flops = model_flops(program, computing.execution) / self.micro_batches / len(ranks_of(program))
            cost = Cost(*_seconds(trace, timing, self.micro_batches), flops * self.stage_size, *_memory(computing))
            stages.setdefault(ranks_of(program)[0] // self.stage_size, []).append((*cost, _lead(trace)))
        largest = ([*map(max, zip(*own))] for _, own in sorted(stages.items()))
        return [(Cost(*figures[:-1]), figures[-1]) for figures in largest]

    def costs(self, cluster: Cluster) -> Costs:
        found, leads = zip(*(pair for programs in self.programs for pair in self._stage_costs(programs, cluster)))
        if not self.is_staged:
            layer = _layer(*found)
            return Costs(found[1].plus(layer, -self.layers - 1), layer, Cost(), Cost())
        first, fewer, more, last = found
        layer, ops = _layer(fewer, more), (op for own in self.programs[0].values() for op in own.execution.ops)
        sends = (op for op in ops if op.definition.communicates == "send" and op.role == "forward")
        boundary = max((payload(op).nbytes for op in sends), default=0)
        # The embedding's gradient comes last, when the layers have freed what they kept.
        first = first._replace(backward_scratch=first.backward_scratch + self.layers * layer.kept)
        embedding, head = _end(first, fewer, more), _end(last, fewer, more)
        return Costs(more.plus(layer, -self.layers - 1), layer, embedding, head, boundary, leads[1])
