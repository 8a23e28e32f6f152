"""Reads what each distinct layer costs off a lowered step that has one stage's mesh, and only a few layers."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.computing import Computing
from ...analysis.cost.memory import groups_of, memory_changes
from ...analysis.cost.timing import Timing, Trace, computing_of, play_traces, trace_of
from ...analysis.execution.matching import Meetings
from ...analysis.execution.runs import is_models_own
from ...analysis.layers import OUTSIDE, Layer, LayerNamed, layer_names
from ...analysis.training import active_values, content_inputs, maker_of
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pir.module import body_ops, is_weight, name_of, programs_of, ranks_of
from ..report import flops_of
from .layout import Layout
from .stages import Cost, Costs
from .training import lowered

# For each layer of a model, in the order of the forward pass: itself, and the layer of the sample that is like it.
StandIns = Sequence[tuple[Layer, Layer]]
_PHASES = ("forward", "backward", "backward_w")


def _phase(op: Op) -> str:
    return "backward_w" if op.attr("job") == "backward_w" else op.role


def units_of(ops: Sequence[Op], layers: Sequence[Layer], named: LayerNamed) -> dict[Op, tuple[str, int]]:
    """The phase in which each op runs, and its unit then: 2i + 1 for layer i, and 2i for what lies before that."""
    numbers = {layer: 2 * index + 1 for index, layer in enumerate(layers)}
    ends = {_phase(op): index for index, op in enumerate(ops) if is_models_own(op) or op.role == "backward"}
    found, unit = dict[Op, tuple[str, int]](), 0
    for index, op in enumerate(ops):
        phase = next((phase for phase in _PHASES if index <= ends.get(phase, -1)), "update")
        if phase == "backward_w" and index == ends["backward"] + 1:
            unit = 2 * len(layers)
        if is_models_own(op) and (own := numbers.get(named(op.attr("struct_name", "")))):
            unit = max(unit, own) if phase == "forward" else min(unit, own)
        elif is_models_own(op) and unit % 2 and _leaves(ops, index, layers[unit // 2], named, phase):
            unit += 1 if phase == "forward" else -1
        found[op] = phase, unit
    return found


def _leaves(ops: Sequence[Op], index: int, layer: Layer, named: LayerNamed, phase: str) -> bool:
    """An op without a layer's name may lie amid that layer's."""
    later = (op for op in itertools.islice(ops, index, None) if _phase(op) == phase and is_models_own(op))
    return next((own for op in later if (own := named(op.attr("struct_name", ""))) != OUTSIDE), None) != layer


def layers_of(ops: Sequence[Op]) -> list[Layer]:
    named = layer_names(ops)
    found = (named(op.attr("struct_name", "")) for op in ops if op.role == "forward" and is_models_own(op))
    return [layer for layer in dict.fromkeys(found) if layer != OUTSIDE]


def users_of_weights(ops: Sequence[Op], units: Mapping[Op, tuple[str, int]]) -> dict[str, list[int]]:
    behind: dict[Op, set[str]] = {op: {name_of(op)} for op in ops if is_weight(op)}
    found = defaultdict[str, list[int]](list)
    for op in (op for op in ops if op.role == "forward" and not op.definition.is_plumbing):
        names = {name for value in content_inputs(op) for name in behind.get(maker_of(value), ())}
        for name in names if is_models_own(op) else ():
            found[name].append(units[op][1])
        if (
            names
            and not is_models_own(op)
            and all(maker_of(v) in behind or not maker_of(v).operand_values for v in content_inputs(op))
        ):
            behind[op] = names
    return found


def crossing_bytes(ops: Sequence[Op], units: Mapping[Op, tuple[str, int]]) -> int:
    """Of the tensors with a gradient that pass from the first layer on."""
    forward, active = [op for op in ops if op.role == "forward" and not op.definition.is_plumbing], active_values(ops)
    read = {value for op in forward if units[op][1] > 1 for value in content_inputs(op) if value in active}
    return sum(spec_of(v).nbytes for v in read if maker_of(v).operand_values and units[maker_of(v)][1] <= 1)


class Sample:
    """It can be priced for any cluster and any pipeline. `step` has the layers that stand in for the others."""

    def __init__(
        self, step: ModuleOp, stand_ins: StandIns, layout: Layout, micro_batches: int, sends_parts: bool
    ) -> None:
        ops, self.layout, self.stand_ins = body_ops(step.body.block), layout, stand_ins
        self.named, self.layers, self.micro_batches = layer_names(ops), layers_of(ops), min(micro_batches, 2)
        units = units_of(ops, self.layers, self.named)
        self.users = users_of_weights(ops, units)
        self.is_gathered = sends_parts and not layout.sp
        self.boundary = crossing_bytes(ops, units) / layout.stage_size * (1 if sends_parts or layout.sp else layout.tp)
        module = lowered(step, layout.on_one_stage(), self.micro_batches)
        self.programs = {program: computing_of(program) for program in programs_of(module)}

    def _owner(self, name: str) -> str | None:
        """The weight whose name a variable's begins with."""
        return next((name[:end] for end in range(len(name), 0, -1) if name[:end] in self.users), None)

    def _state(self, computing: Computing) -> tuple[Counter[int], Counter[int], Counter[str]]:
        """For each unit, the bytes of its variables and of the weights that it trains. Last, those that are tied."""
        state, trained, tied, last = Counter[int](), Counter[int](), Counter[str](), 2 * len(self.layers)
        updated = {self._owner(name_of(op)) for op in computing.execution.variables.values() if not is_weight(op)}
        updated |= {
            name_of(m)
            for op in computing.execution.ops
            if op.definition.is_optimizer and (m := producer(op.operand_values[0])).definition.declares
        }
        for value, op in computing.execution.variables.items():
            owner, size = self._owner(name_of(op)), spec_of(value).nbytes
            users, own = self.users[owner] if owner else [0], size * (is_weight(op) and owner in updated)
            state[min(users)] += size
            trained[min(users)] += own
            if min(users) < max(users) == last:
                tied.update(state=size, trained=own, elements=spec_of(value).size * bool(own))
        return state, trained, tied

    def _costs(self, program: Op, trace: Trace, timing: Timing, units: Mapping[Op, tuple[str, int]]) -> list[Cost]:
        """Of each unit, and last of a tied weight's copy. The update is shared out by the sizes of the weights."""
        computing = self.programs[program]
        (held, jobs), (state, trained, tied) = memory_changes(computing), self._state(computing)
        changes, peaks, reduced = Counter[tuple[str, int]](), Counter[tuple[str, int]](), None
        flops = defaultdict[int, float](float)
        for op, made, freed in (c for job, own in jobs if job.micro_batch == jobs[-1][0].micro_batch for c in own):
            key = ("update", 0) if units[op][0] == "update" else units[op]
            reduced = changes[key] if reduced is None and op.definition.is_optimizer else reduced
            changes[key] += sum(size for _, size in made)
            peaks[key] = max(peaks[key], changes[key])
            changes[key] -= sum(size for _, size in freed)
            flops[units[op][1]] += flops_of(op, program)
        total, lasting = sum(trained.values()) or 1, sum(held) - sum(state.values())
        busy, computed = defaultdict[str, float](float), defaultdict[str, float](float)
        for name, actions in trace.parts.items():
            busy[name.partition("/")[2]] += timing.busy[name]
            computed[name.partition("/")[2]] += sum(action.computing for action in actions)
        updating = computed["update"]
        starts = (action for actions in trace.parts.values() for action in actions if action.kind == "start")
        early = min(
            sum(action.seconds for action in starts if action.op.flag("starts_early")), busy["update"] - updating
        )

        def update(weights: float, state: float) -> Cost:
            share = weights / total
            seconds = {"reducing": (busy["update"] - updating) * share, "updating": updating * share}
            seconds |= {"early": early * share, "late": early * share}
            return Cost(**seconds, state=state + lasting * share, reduced=(reduced or 0) * share)

        costs = [
            update(trained[unit], state[unit])._replace(
                forward=busy[f"forward {unit}"] / self.micro_batches,
                backward=busy[f"backward {unit}"] / self.micro_batches,
                backward_w=busy[f"backward_w {unit}"] / self.micro_batches,
                exposed=sum(busy[f"{p} {unit}"] / self.micro_batches - computed[f"{p} {unit}"] for p in _PHASES),
                starved=trace.starved * sum(computed[f"{phase} {unit}"] for phase in _PHASES),
                released=changes["backward_w", unit],
                flops=flops[unit] * self.layout.stage_size / len(ranks_of(program)),
                kept=changes["forward", unit],
                gained=changes["backward", unit],
                forward_peak=peaks["forward", unit],
                backward_peak=peaks["backward", unit],
                update_peak=(peaks["update", 0] - (reduced or 0)) * trained[unit] / max(*trained.values(), 1),
            )
            for unit in range(2 * len(self.layers) + 1)
        ]
        return [*costs, update(tied["trained"], tied["state"]), Cost(state=4 * tied["elements"])]

    def costs(self, cluster: Cluster) -> Costs:
        """Where uneven shards give a stage several programs, each figure is the largest."""
        meetings, units, traces = Meetings(list(self.programs)), list[dict[Op, tuple[str, int]]](), list[Trace]()
        for program, computing in self.programs.items():
            units.append(
                units_of([op for ops in computing.execution.parts.values() for op in ops], self.layers, self.named)
            )
            segments = {
                op: phase if phase == "update" else f"{phase} {unit}" for op, (phase, unit) in units[-1].items()
            }
            traces.append(trace_of(program, computing, cluster, meetings, segments))
        timings = play_traces(traces, cluster)
        each = map(self._costs, self.programs, traces, timings, units)
        *found, tied, swapped = (Cost(*map(max, zip(*own))) for own in zip(*each))
        places = {layer: 2 * index + 1 for index, layer in enumerate(self.layers)}
        # What lies between two layers goes with the first.
        after = {
            layer: found[place + 1 : place + 2] if layer != self.layers[-1] else [] for layer, place in places.items()
        }
        layers = [reduce(Cost.then, after.get(layer, ()), found[places[like]]) for layer, like in self.stand_ins]
        tp, groups = self.layout.tp, max(groups_of(own.execution) for own in self.programs.values())
        gathering = cluster.seconds("all_gather", self.boundary * (tp - 1), range(tp)) if self.is_gathered else 0.0
        return Costs(found[0], layers, found[-1], tied, swapped.state, self.boundary, gathering, groups)
