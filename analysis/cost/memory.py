"""How much memory a program holds over one step, from the liveness of its buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Block

from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pir.module import is_weight
from ..execution.order import Execution
from ..execution.storage import Buffer, buffer_spec
from ..execution.timeline import Job

CATEGORIES = ("weights", "gradients", "optimizer", "activations")
_WEIGHTS, _GRADIENTS, _OPTIMIZER, _ACTIVATIONS = range(4)


class Moment(NamedTuple):
    """The bytes held, by category, just after an op has made its results."""

    job: Job | None
    op: Op | None
    held: tuple[int, ...]


class MemoryProfile(NamedTuple):
    at_peak: Moment
    # The most that each category holds at any time.
    most: tuple[int, ...]
    # What is held after each op, if that was asked for.
    series: list[tuple[int, ...]]

    @property
    def peak(self) -> int:
        return sum(self.at_peak.held)


def _categories(execution: Execution) -> dict[Buffer, int]:
    """A gradient is what backward leaves for the update, and all that the update derives from it."""
    storage, found = execution.storage, {}
    for value, op in execution.variables.items():
        found[value] = _WEIGHTS if is_weight(op) else _OPTIMIZER
    for op in execution.ops:
        if op.role == "backward":
            accumulators = [b for b in storage.written_by(op) if found.get(b) == _OPTIMIZER]
            found.update(dict.fromkeys(accumulators, _GRADIENTS))
        elif op.role == "optimize":
            for buffer in storage.flat([*op.operand_values, *op.results]):
                maker = producer(buffer[0] if isinstance(buffer, tuple) else buffer)
                if maker is not None and maker.role != "forward":
                    found.setdefault(buffer, _GRADIENTS)
    return found


def _rows(buffer: Buffer, spec: Spec) -> int:
    """What a dynamic size is expected to be."""
    return 1 if spec.is_static or isinstance(buffer, tuple) else producer(buffer).attr("rows", 1)


def _bytes(buffers: Sequence[Buffer], categories: dict[Buffer, int]) -> list[tuple[int, int]]:
    specs = ((buffer, buffer_spec(buffer)) for buffer in buffers)
    return [(categories.get(buffer, _ACTIVATIONS), spec.nbytes * _rows(buffer, spec)) for buffer, spec in specs if spec]


def memory_profile(block: Block, keep_series: bool = False) -> MemoryProfile:
    """For a dense program. It counts no workspace inside an op, and no allocator's slack."""
    execution = Execution(block)
    categories, held = _categories(execution), [0] * len(CATEGORIES)
    for value in execution.variables:
        held[categories[value]] += spec_of(value).nbytes
    peak, most, series = Moment(None, None, tuple(held)), held.copy(), []
    highest = sum(held)
    changes: dict[int, list[tuple[Op, list[tuple[int, int]], list[tuple[int, int]]]]] = {}
    for job, instructions in execution.step():
        if id(instructions) not in changes:
            changes[id(instructions)] = [
                (i.op, _bytes(i.makes, categories), _bytes(i.frees, categories)) for i in instructions
            ]
        for op, made, freed in changes[id(instructions)]:
            for category, size in made:
                held[category] += size
                if held[category] > most[category]:
                    most[category] = held[category]
            if sum(held) > highest:
                peak, highest = Moment(job, op, tuple(held)), sum(held)
            if keep_series:
                series.append(tuple(held))
            for category, size in freed:
                held[category] -= size
    return MemoryProfile(peak, tuple(most), series)
