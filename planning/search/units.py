"""Cuts a step into units, whose costs add up to those of a model of any depth.

Unit 2i + 1 is layer i, and unit 2i is what lies before that layer. Unit 0 is the embedding, and the last is the head.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...analysis.execution.runs import is_models_own
from ...analysis.layers import OUTSIDE, Layer, LayerNamed, layer_names
from ...analysis.training import active_values, content_inputs, maker_of
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.pir.module import is_weight, name_of

# For each layer of a model, in the order of the forward pass: the layer, and the proxy's layer that is like it.
StandIns = Sequence[tuple[Layer, Layer]]
PHASES = ("forward", "backward", "backward_w")


class UnitMoment(NamedTuple):
    """When an op runs: in one of the `PHASES` or in the update, and during which unit."""

    phase: str
    unit: int


def _phase_of(op: Op) -> str:
    if op.attr("job") == "backward_w":
        return "backward_w"
    return op.role


def layers_of(ops: Sequence[Op]) -> list[Layer]:
    layer_named = layer_names(ops)
    found = [layer_named(op.attr("struct_name", "")) for op in ops if op.role == "forward" and is_models_own(op)]
    return [layer for layer in dict.fromkeys(found) if layer != OUTSIDE]


def _next_layer(ops: Sequence[Op], start: int, phase: str, layer_named: LayerNamed) -> Layer | None:
    for op in itertools.islice(ops, start, None):
        if _phase_of(op) == phase and is_models_own(op):
            layer = layer_named(op.attr("struct_name", ""))
            if layer != OUTSIDE:
                return layer
    return None


def places_of(ops: Sequence[Op], layers: Sequence[Layer], layer_named: LayerNamed) -> dict[Op, UnitMoment]:
    """Only the model's own arithmetic moves on to another unit. A collective counts where it stands."""
    units = {layer: 2 * index + 1 for index, layer in enumerate(layers)}
    last_of_phase = {_phase_of(op): index for index, op in enumerate(ops) if is_models_own(op) or op.role == "backward"}
    places: dict[Op, UnitMoment] = {}
    unit = 0
    for index, op in enumerate(ops):
        phase = next((phase for phase in PHASES if index <= last_of_phase.get(phase, -1)), "update")
        if phase == "backward_w" and index == last_of_phase["backward"] + 1:
            # The weights' gradients start again at the head.
            unit = 2 * len(layers)
        if is_models_own(op):
            own = units.get(layer_named(op.attr("struct_name", "")))
            # An op without a layer's name may still lie amid that layer's ops.
            leaves_layer = not own and unit % 2 and _next_layer(ops, index, phase, layer_named) != layers[unit // 2]
            if own and phase == "forward":
                unit = max(unit, own)
            elif own:
                unit = min(unit, own)
            elif leaves_layer and phase == "forward":
                unit += 1
            elif leaves_layer:
                unit -= 1
        places[op] = UnitMoment(phase, unit)
    return places


def units_of_weights(ops: Sequence[Op], places: Mapping[Op, UnitMoment]) -> dict[str, list[int]]:
    """For each weight, the units whose forward pass reads it, or reads a cast or a gather of it."""
    weights_behind = {op: {name_of(op)} for op in ops if is_weight(op)}
    found: dict[str, list[int]] = defaultdict(list)
    for op in ops:
        if op.role != "forward" or op.definition.is_plumbing:
            continue
        makers = [maker_of(value) for value in content_inputs(op)]
        names = {name for maker in makers for name in weights_behind.get(maker, ())}
        if is_models_own(op):
            for name in names:
                found[name].append(places[op].unit)
        elif names and all(maker in weights_behind or not maker.operand_values for maker in makers):
            weights_behind[op] = names
    return found


def boundary_bytes(ops: Sequence[Op], places: Mapping[Op, UnitMoment]) -> int:
    """The size of the tensors with a gradient that the first layer hands on."""
    active = active_values(ops)
    later = [op for op in ops if op.role == "forward" and not op.definition.is_plumbing and places[op].unit > 1]
    read = {value for op in later for value in content_inputs(op) if value in active}
    crossing = [value for value in read if maker_of(value).operand_values and places[maker_of(value)].unit <= 1]
    return sum(spec_of(value).nbytes for value in crossing)
