"""Runs all ranks in one process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...analysis.execution.communication import Event
from ...analysis.execution.rendezvous import Process, run_together
from ...dialects.pir.module import inside, programs_of, random_ids, ranks_of
from ..inputs import Inputs
from ..interpreter import InterpretedProgram, InterpretedRank, OperandHook
from ..results import Result, collect, holdings, usage
from ..tiling import reduced


def _complete(event: Event, data: Sequence[Any]) -> Sequence[Any]:
    count = len(data)
    if event.kind in ("send", "recv"):
        return [None, data[0]]
    if event.kind == "broadcast":
        return [data[event.members.index(event.root or 0)]] * count
    if event.kind == "all_gather":
        return [np.concatenate(list(map(np.atleast_1d, data))) if count > 1 else data[0]] * count
    if event.kind == "all_to_all":
        return [np.concatenate(blocks) for blocks in zip(*(np.split(array, count) for array in data))]
    # In rank order, so that the rounding does not depend on which member arrived last.
    total = reduced(
        [array for _, array in sorted(zip(event.members, data), key=lambda pair: pair[0])], event.reduction or "sum"
    )
    return [total] * count if event.kind == "all_reduce" else np.split(total, count)


def _one_event_at_a_time(rank: InterpretedRank) -> Process:
    running, outcomes = rank.run(), None
    while True:
        try:
            _, events, data = running.send(outcomes)  # pyright: ignore[reportArgumentType]
        except StopIteration:
            return
        outcomes = []
        for call in zip(events, data):
            outcomes.append((yield call))


def make_ranks(module: ModuleOp, inputs: Inputs) -> list[InterpretedRank]:
    """The ranks of a dense module. Any other module runs as one device."""
    ids = random_ids(module)
    if not programs_of(module):
        return [InterpretedRank(InterpretedProgram(module.body.block, ids, inputs), None, inputs)]
    programs = [(InterpretedProgram(inside(op), ids, inputs), ranks_of(op)) for op in programs_of(module)]
    return [InterpretedRank(program, rank, inputs) for program, ranks in programs for rank in ranks]


def run_ranks(ranks: Sequence[InterpretedRank]) -> None:
    run_together({rank.rank or 0: _one_event_at_a_time(rank) for rank in ranks}, _complete)


def simulate(
    module: ModuleOp,
    inputs: Inputs,
    on_progress: Callable[[int], None] | None = None,
    on_operands: OperandHook | None = None,
) -> Result:
    ranks = make_ranks(module, inputs)
    ranks[0].on_progress = on_progress
    for rank in ranks:
        rank.on_operands = on_operands
    run_ranks(ranks)
    return collect((part for rank in ranks for part in holdings(rank)), {r.rank or 0: usage(r) for r in ranks})
