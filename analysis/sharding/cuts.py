"""Cuts a forward program into runs of equal work, at places where little is live."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Collection, Sequence

from ...dialects.opdef.calls import flops_of
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.pir.module import is_variable
from ..slots import result_slots
from ..training import maker_of
from .meshes import tensor_inputs

# How much of a run's work a cut may stray from its even place, for the sake of a narrower one.
_SLACK = 0.25


def spine_of(ops: Sequence[Op]) -> list[Op]:
    """The forward ops that depend on a feed. The rest, such as constants, go wherever their users do."""
    fed: set[Op] = set()
    for op in ops:
        if not op.definition.is_plumbing and op.role == "forward":
            is_feed = op.definition.declares and not is_variable(op)
            if is_feed or any(maker_of(value) in fed for value in tensor_inputs(op)):
                fed.add(op)
    return [op for op in ops if op in fed and not op.definition.declares]


def _live_bytes(spine: Sequence[Op]) -> list[int]:
    """For each position, the bytes that are made before it and read from it on."""
    last = {value: index for index, op in enumerate(spine) for value in tensor_inputs(op)}
    changes = [0] * (len(spine) + 1)
    for index, op in enumerate(spine):
        for result in (result for result in result_slots(op) if result in last):
            changes[index + 1] += spec_of(result).nbytes
            changes[last[result] + 1] -= spec_of(result).nbytes
    return list(itertools.accumulate(changes))


def balanced_cuts(spine: Sequence[Op], parts: int, uncut: Collection[Op] = ()) -> list[list[Op]]:
    """`parts` runs from at least that many ops. Where it can be helped, no run starts at an `uncut` op."""
    work = list(itertools.accumulate((flops_of(op) + 1e-3 for op in spine), initial=0.0))
    live, share = _live_bytes(spine), work[-1] / parts
    cuts = [0]
    for index in range(1, parts):
        target = work[cuts[-1]] + (work[-1] - work[cuts[-1]]) / (parts - index + 1)
        low, high = cuts[-1] + 1, len(spine) - (parts - index)
        nearest = min(max(bisect_left(work, target), low), high)
        slack = max(_SLACK * share, min(abs(work[i] - target) for i in (max(nearest - 1, low), nearest)) + 0.02 * share)
        window = range(max(bisect_left(work, target - slack), low), min(bisect_left(work, target + slack), high + 1))
        allowed = [i for i in range(low, high + 1) if spine[i] not in uncut] if uncut else window
        options = [i for i in allowed if i in window] or sorted(allowed, key=lambda i: abs(work[i] - target))[:1]
        # A reshard, which costs no FLOPs, goes with the op that follows it.
        cuts.append(min(options or [nearest], key=lambda i: (live[i], round(abs(work[i] - target)), i)))
    return [list(spine[start:stop]) for start, stop in itertools.pairwise([*cuts, len(spine)])]
