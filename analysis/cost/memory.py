"""How much memory a program holds over one step, from the liveness of its buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Block, SSAValue

from ...dialects.dist.tensors import Spec
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pir import FetchOp, OffloadOp
from ...dialects.pir.module import is_weight
from ..execution.order import Execution, Instruction
from ..execution.residency import host_buffers
from ..execution.storage import Buffer, buffer_spec
from ..execution.timeline import Job
from .computing import Computing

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
    # What is held after each op that takes memory, if that was asked for.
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
        if isinstance(op, FetchOp) and op.x in found:
            found[op.out] = found[op.x]
        elif op.role == "backward":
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
    return 1 if spec.is_known or isinstance(buffer, tuple) else producer(buffer).attr("rows", 1)


class Allocation(NamedTuple):
    category: int
    size: int
    # None for a workspace.
    owner: Buffer | None


class MemoryChange(NamedTuple):
    """What an op takes, and what it then gives back."""

    op: Op
    made: list[Allocation]
    freed: list[Allocation]


def workspace_of(op: Op, computing: Computing) -> int:
    """The bytes that an op holds only while it runs. For a loop, those are one tile's tensors and the wide sums."""
    if op in computing.loops:
        tile = computing.loops[op]
        held, jobs = memory_changes(tile.computing)
        return _profile(held, jobs, False).peak - sum(held) + tile.widened
    if op.definition.is_fused and computing.is_compiled:
        return op.definition.compiled_workspace(call_of(op))
    if op.definition.is_fused:
        return op.definition.workspace(call_of(op))
    return 0


def _changes(
    computing: Computing, parts: Sequence[list[Instruction]], kinds: dict[Buffer, int]
) -> list[list[MemoryChange]]:
    """For the jobs of one micro-batch. Memory is freed with the last of its views."""
    views, names = computing.views, Counter[Buffer]()

    def counted(buffers: Sequence[Buffer], step: int) -> list[Allocation]:
        found: list[Allocation] = []
        for owner in map(views.owner, buffers):
            spec = owner and buffer_spec(owner)
            is_lasting = owner in computing.execution.variables or owner in views.lasting
            if owner and spec and not (is_lasting or owner in computing.unstored or owner in computing.borrowed):
                names[owner] += step
                if names[owner] == (step > 0):
                    found.append(Allocation(kinds.get(owner, _ACTIVATIONS), spec.nbytes * _rows(owner, spec), owner))
        return found

    def change(op: Op, makes: Sequence[Buffer], frees: Sequence[Buffer]) -> MemoryChange:
        size = workspace_of(op, computing)
        workspace = [Allocation(_ACTIVATIONS, size, None)] if size else []
        return MemoryChange(op, counted(makes, 1) + workspace, counted(frees, -1) + workspace)

    return [[change(*instruction) for instruction in part] for part in parts]


def memory_changes(computing: Computing) -> tuple[list[int], list[tuple[Job, list[MemoryChange]]]]:
    """What the variables hold, and what each job of a step does."""
    execution = computing.execution
    categories, held = _categories(execution), [0] * len(CATEGORIES)
    for buffer, category in list(categories.items()):
        categories.setdefault(computing.views.owner(buffer) or buffer, category)
    for value in execution.variables:
        if computing.views.owner(value) is not None:
            held[categories[value]] += spec_of(value).nbytes
    for value in computing.views.lasting:
        if producer(value) in execution.per_update:
            held[_WEIGHTS] += spec_of(value).nbytes
        else:
            held[_GRADIENTS] += spec_of(value).nbytes
    step, sequences = list(execution.step()), dict[int, list[list[Instruction]]]()
    for job, instructions in step:
        sequences.setdefault(job.micro_batch, []).append(instructions)
    changes: dict[int, list[MemoryChange]] = {}
    for parts in sequences.values():
        if id(parts[0]) not in changes:
            changes.update(zip(map(id, parts), _changes(computing, parts, categories)))
    return held, [(job, changes[id(instructions)]) for job, instructions in step]


def memory_profile(block: Block, keep_series: bool = False, computing: Computing | None = None) -> MemoryProfile:
    """For a dense program. It counts no allocator's slack, and no workspace but a fused op's own."""
    return _profile(*memory_changes(computing or Computing(Execution(block))), keep_series)


def _profile(held: list[int], jobs: Sequence[tuple[Job, list[MemoryChange]]], keep_series: bool) -> MemoryProfile:
    held = held.copy()
    peak, most, series = Moment(None, None, tuple(held)), held.copy(), []
    highest = sum(held)
    for job, changes in jobs:
        for op, made, freed in changes:
            for category, size, _ in made:
                held[category] += size
                if held[category] > most[category]:
                    most[category] = held[category]
            if made and sum(held) > highest:
                peak, highest = Moment(job, op, tuple(held)), sum(held)
            if keep_series and made:
                series.append(tuple(held))
            for category, size, _ in freed:
                held[category] -= size
    return MemoryProfile(peak, tuple(most), series or [tuple(held)])


def pinned_bytes(value: SSAValue) -> int:
    """PyTorch's allocator for pinned memory rounds each size up to a power of two."""
    return 1 << max(spec_of(value).nbytes - 1, 0).bit_length()


def host_peak(execution: Execution) -> int:
    """The most pinned memory that the rank holds. A micro-batch gives its own back with its last job."""
    buffers = host_buffers(execution.ops)
    held = peak = sum(pinned_bytes(value) for value in buffers if value in execution.variables)
    taken = {
        job: sum(pinned_bytes(op.out) for op in ops if isinstance(op, OffloadOp))
        for job, ops in execution.parts.items()
    }
    jobs = execution.jobs_for()
    last_jobs = {job.micro_batch: job for job in jobs}
    for job in jobs:
        held += taken[job.name]
        peak = max(peak, held)
        if job == last_jobs[job.micro_batch]:
            held -= sum(taken.values())
    return peak


def groups_of(execution: Execution) -> int:
    """How many the ranks communicate in, each of which has buffers of its own. All sends count as one."""
    ops = (op for op in execution.ops if op.definition.communicates)
    return len({op.attr("group") or op.attr("ring_id") for op in ops})
