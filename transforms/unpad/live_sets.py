"""What the host needs to know of an unpadded program: how to find each set of live positions, and what one costs."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ...core.sizes import example, symbols_in
from ...dialects.opdef.calls import flops_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, is_list, producer, spec_of
from ...dialects.pir import LivePlacesOp
from ...dialects.pir.module import body_ops, clone_op, new_module
from .liveness import given_and_learnt


@dataclass
class LiveSets:
    # A program that yields the mask of each set, as `0`, `1` and so on, from the batch alone.
    masks: ModuleOp
    # The FLOPs that one live position of each set costs.
    costs: list[float]
    # Whether no tensor with a vector for each position is left padded, so that padding costs next to nothing.
    is_complete: bool


def _masks_program(ops: list[Op], sets: list[LivePlacesOp]) -> ModuleOp:
    needed = {producer(op.live) for op in sets}
    for op in reversed(ops):
        if op in needed:
            needed.update(map(producer, op.operand_values))
    copies = {}
    b = Emitter([clone_op(op, copies) for op in ops if op in needed])
    for number, op in enumerate(sets):
        b.raw("pir.shadow_output", [copies[op.live]], [], {"output_name": str(number)})
    return new_module(b.ops)


def live_sets(unpadded: ModuleOp) -> LiveSets:
    """For a program whose places are fed."""
    ops = body_ops(unpadded.body.block)
    sets = [op for op in ops if isinstance(op, LivePlacesOp)]
    slots = {symbols_in(spec_of(op.places).shape[1])[0]: example(spec_of(op.places).size) for op in sets}
    tokens = min((example(spec_of(op.live).size) for op in sets), default=0)
    _, learnt = given_and_learnt(ops)
    costs = dict.fromkeys(slots, 0.0)
    is_complete = True
    for op in ops:
        if op.definition.is_plumbing or op.definition.is_composite or not op.results or op.results[0] not in learnt:
            continue
        specs = [spec_of(value) for value in (*op.results, *op.operand_values) if not is_list(value)]
        own = [symbol for spec in specs if spec for symbol in symbols_in(spec.shape) if symbol in slots]
        if own:
            costs[own[0]] += flops_of(op) / slots[own[0]]
        elif op.definition.is_product:
            # One row of position embeddings serves all rows, and costs little.
            is_shared = op.definition.looks_up and specs[0].shape[0] == 1
            is_complete &= example(specs[0].size) < tokens or is_shared
    return LiveSets(_masks_program(ops, sets), list(costs.values()), is_complete)
