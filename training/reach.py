"""What autograd would know of a model's outputs, and cannot see inside a program."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..analysis.slots import result_slots, written_values
from ..analysis.training import active_values, content_inputs
from ..dialects.pir.module import body_ops, is_weight, name_of


class Reach(NamedTuple):
    # For each output that takes a gradient, the weights that get a part of it.
    weights: dict[str, frozenset[str]]
    # The outputs from which another one is computed.
    inner: frozenset[str]


def reach_of(forward: ModuleOp) -> Reach:
    ops = [op for op in body_ops(forward.body.block) if not op.definition.is_plumbing]
    active = active_values(body_ops(forward.body.block))
    outputs = {name_of(op): op.operand_values[0] for op in ops if op.definition.publishes}
    outputs = {name: value for name, value in outputs.items() if value in active}
    # For each value, a bit for each output that its gradient comes from.
    sources: dict[SSAValue, int] = {}
    for index, value in enumerate(outputs.values()):
        sources[value] = sources.get(value, 0) | 1 << index
    for op in reversed(ops):
        bits = 0
        for value in (*result_slots(op), *written_values(op)):
            bits |= sources.get(value, 0)
        for value in active.intersection(content_inputs(op)):
            sources[value] = sources.get(value, 0) | bits
    weights = {name_of(op): sources.get(op.results[0], 0) for op in ops if is_weight(op)}
    reached: dict[str, frozenset[str]] = {}
    for index, name in enumerate(outputs):
        reached[name] = frozenset(weight for weight, bits in weights.items() if bits >> index & 1)
    return Reach(reached, frozenset(name for name, value in outputs.items() if sources[value].bit_count() > 1))
