"""Reads what each distinct layer costs off a proxy model: a lowered step with a few layers, on one stage's mesh."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.computing import Computing
from ...analysis.cost.memory import MemoryChange, groups_of, memory_changes, pinned_bytes
from ...analysis.cost.timing import TimedTrace, Timing, computing_of, play_traces, trace_of
from ...analysis.execution.matching import Meetings
from ...analysis.execution.storage import Buffer
from ...analysis.layers import layer_names
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pir import FetchOp, OffloadOp
from ...dialects.pir.module import body_ops, is_weight, name_of, programs_of, ranks_of
from ...transforms.layout.keys import ParallelLayout
from ...transforms.layout.passes import Compiled
from ..report import flops_of
from .pipeline import JobCost, ModelCosts
from .units import PHASES, StandIns, UnitMoment, boundary_bytes, layers_of, places_of, units_of_weights

_UPDATE = UnitMoment("update", 0)


class _Variables(NamedTuple):
    # By unit: the bytes of all variables, and of the weights that are trained.
    held: Counter[int]
    trained: Counter[int]
    # The same for the weights that the head shares with an earlier unit, and the elements of those that are trained.
    tied: Counter[str]
    # By unit, the pinned bytes of the variables that are on the host instead.
    on_host: Counter[int]


class _Memory(NamedTuple):
    # The bytes that the rank holds at all times.
    lasting: int
    # By place: the bytes that are held more at its end than at its start, and at its peak.
    changes: Counter[UnitMoment]
    peaks: Counter[UnitMoment]
    # What the update holds more once it has reduced the gradients.
    reduced: int
    flops: dict[int, float]


def _lasting(
    steps: Sequence[MemoryChange], computing: Computing, places: Mapping[Op, UnitMoment]
) -> set[Buffer | None]:
    """The tensors that add up with the depth: those that stay for a later phase, and the update's reduced gradients."""
    made_in: dict[Buffer | None, str] = {}
    lasting: set[Buffer | None] = set()
    for op, made, freed in steps:
        if not isinstance(op, FetchOp):
            made_in.update((one.owner, places[op].phase) for one in made)
            lasting.update(one.owner for one in made if places[op].phase == "update")
        if isinstance(op, OffloadOp):
            made_in.pop(computing.views.owner(computing.views.storage.of(op.x)), None)
        lasting.update(one.owner for one in freed if made_in.get(one.owner, places[op].phase) != places[op].phase)
    return lasting - {None}


def _memory_of(program: Op, computing: Computing, places: Mapping[Op, UnitMoment]) -> _Memory:
    """Follows the last micro-batch and the update.

    What only passes between neighbouring units counts in their peaks alone, as do gathers and transfers that run ahead.
    """
    held, jobs = memory_changes(computing)
    last_micro_batch = jobs[-1][0].micro_batch
    steps = [step for job, own in jobs if job.micro_batch == last_micro_batch for step in own]
    lasting = _lasting(steps, computing, places)
    changes: Counter[UnitMoment] = Counter()
    peaks: Counter[UnitMoment] = Counter()
    flops: dict[int, float] = defaultdict(float)
    passing = 0
    reduced = None
    for op, made, freed in steps:
        place = places[op]
        flops[place.unit] += flops_of(op, program)
        if place.phase == "update":
            place = _UPDATE
        if reduced is None and op.definition.is_optimizer:
            reduced = changes[place]
        for sign, allocations in ((1, made), (-1, freed)):
            for _, size, owner in allocations:
                if owner in lasting:
                    changes[place] += sign * size
                else:
                    passing += sign * size
            peaks[place] = max(peaks[place], changes[place] + passing)
    return _Memory(sum(held), changes, peaks, reduced or 0, flops)


def _segment_of(place: UnitMoment) -> str:
    if place.phase == "update":
        return "update"
    return f"{place.phase} {place.unit}"


class Proxy:
    """It can be estimated for any cluster, and its costs serve any pipeline."""

    def __init__(self, compiled: Compiled, stand_ins: StandIns, layout: ParallelLayout, micro_batches: int) -> None:
        ops = body_ops(compiled.step.body.block)
        self.layout = layout
        self.stand_ins = stand_ins
        self.micro_batches = micro_batches
        self.layer_named = layer_names(ops)
        self.layers = layers_of(ops)
        places = places_of(ops, self.layers, self.layer_named)
        self.units_of_weights = units_of_weights(ops, places)
        # Each tensor-parallel rank sends only a part to the next stage.
        self.boundary = boundary_bytes(ops, places) / layout.stage_size
        self.programs = {program: computing_of(program) for program in programs_of(compiled.ranks)}

    def _weight_of(self, variable: str) -> str | None:
        """The optimizer names a weight's state by adding to the weight's name."""
        prefixes = (variable[:end] for end in range(len(variable), 0, -1))
        return next((prefix for prefix in prefixes if prefix in self.units_of_weights), None)

    def _variables(self, computing: Computing) -> _Variables:
        declarations = computing.execution.variables
        updated = {self._weight_of(name_of(op)) for op in declarations.values() if not is_weight(op)}
        for op in computing.execution.ops:
            if op.definition.is_optimizer and producer(op.operand_values[0]).definition.declares:
                updated.add(name_of(producer(op.operand_values[0])))
        found = _Variables(Counter(), Counter(), Counter(), Counter())
        head = 2 * len(self.layers)
        for value, op in declarations.items():
            spec = spec_of(value)
            weight = self._weight_of(name_of(op))
            units = self.units_of_weights.get(weight or "", [0])
            is_trained = is_weight(op) and weight in updated
            is_tied = min(units) < max(units) == head
            held = spec.nbytes
            if op.flag("on_host"):
                held = 0
                found.on_host[min(units)] += pinned_bytes(value)
            found.held[min(units)] += held
            if is_trained:
                found.trained[min(units)] += spec.nbytes
            if is_tied:
                found.tied["held"] += held
            if is_tied and is_trained:
                found.tied.update(trained=spec.nbytes, elements=spec.size)
        return found

    def _unit_costs(
        self, program: Op, trace: TimedTrace, timing: Timing, places: Mapping[Op, UnitMoment]
    ) -> list[JobCost]:
        """The cost of each unit. Then come that of a tied weight's copy, and the size of its gradient."""
        computing = self.programs[program]
        memory = _memory_of(program, computing, places)
        variables = self._variables(computing)
        busy: dict[str, float] = defaultdict(float)
        computed: dict[str, float] = defaultdict(float)
        offloading: dict[str, float] = defaultdict(float)
        starting_early = 0.0
        for name, actions in trace.parts.items():
            segment = name.partition("/")[2]
            busy[segment] += timing.busy[name]
            offloading[segment] += timing.offloading[name]
            computed[segment] += sum(action.computing for action in actions)
            starting_early += sum(a.seconds for a in actions if a.kind == "start" and a.op.flag("starts_early"))
        reducing = busy["update"] - computed["update"]
        early = min(starting_early, reducing)
        all_trained = sum(variables.trained.values()) or 1
        buckets = memory.lasting - sum(variables.held.values())

        def update_cost(trained: int, held: int) -> JobCost:
            """The update and the gradients' buckets are shared out by the sizes of the trained weights."""
            share = trained / all_trained
            return JobCost(
                reducing=reducing * share,
                updating=computed["update"] * share,
                early=early * share,
                late=early * share,
                state=held + buckets * share,
                reduced=memory.reduced * share,
                offloading_in_update=offloading["update"] * share,
            )

        offloaded: Counter[int] = Counter()
        for op, place in places.items():
            if isinstance(op, OffloadOp):
                offloaded[place.unit] += pinned_bytes(op.out)
        costs: list[JobCost] = []
        for unit in range(2 * len(self.layers) + 1):
            segments = [_segment_of(UnitMoment(phase, unit)) for phase in PHASES]
            forward, backward, backward_w = (busy[segment] / self.micro_batches for segment in segments)
            arithmetic = sum(computed[segment] for segment in segments)
            share_of_largest = variables.trained[unit] / max(*variables.trained.values(), 1)
            cost = update_cost(variables.trained[unit], variables.held[unit])._replace(
                forward=forward,
                backward=backward,
                backward_w=backward_w,
                exposed=forward + backward + backward_w - arithmetic,
                starved=trace.starved * arithmetic,
                flops=memory.flops[unit] * self.layout.stage_size / len(ranks_of(program)),
                kept=memory.changes[UnitMoment("forward", unit)],
                gained=memory.changes[UnitMoment("backward", unit)],
                released=memory.changes[UnitMoment("backward_w", unit)],
                forward_peak=memory.peaks[UnitMoment("forward", unit)],
                backward_peak=memory.peaks[UnitMoment("backward", unit)],
                update_peak=(memory.peaks[_UPDATE] - memory.reduced) * share_of_largest,
                on_host=variables.on_host[unit],
                offloaded=offloaded[unit],
                offloading=sum(offloading[segment] for segment in segments) / self.micro_batches,
            )
            costs.append(cost)
        tied = variables.tied
        return [*costs, update_cost(tied["trained"], tied["held"]), JobCost(state=4 * tied["elements"])]

    def costs(self, cluster: Cluster) -> ModelCosts:
        meetings = Meetings(list(self.programs))
        all_places: list[dict[Op, UnitMoment]] = []
        traces: list[TimedTrace] = []
        for program, computing in self.programs.items():
            ops = [op for job in computing.execution.parts.values() for op in job]
            places = places_of(ops, self.layers, self.layer_named)
            segments = {op: _segment_of(place) for op, place in places.items()}
            all_places.append(places)
            traces.append(trace_of(program, computing, cluster, meetings, segments))
        by_program = map(self._unit_costs, self.programs, traces, play_traces(traces, cluster), all_places)
        # Where uneven shards give a stage several programs, each figure is the largest.
        *units, tied, tied_gradient = (JobCost(*map(max, zip(*alike))) for alike in zip(*by_program))

        unit_of = {layer: 2 * index + 1 for index, layer in enumerate(self.layers)}
        # What lies between two layers goes with the first of them.
        between = {layer: [units[unit_of[layer] + 1]] for layer in self.layers[:-1]}
        layers = [reduce(JobCost.then, between.get(layer, ()), units[unit_of[like]]) for layer, like in self.stand_ins]
        gathering = 0.0
        if not self.layout.sp:
            gathering = cluster.seconds("all_gather", self.boundary * (self.layout.tp - 1), range(self.layout.tp))
        groups = max(groups_of(computing.execution) for computing in self.programs.values())
        return ModelCosts(units[0], layers, units[-1], tied, tied_gradient.state, self.boundary, gathering, groups)
