"""The order in which a program's ops run in one step, and when each buffer is freed.

The interpreter, the memory analysis and the communication check all follow this.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from xdsl.ir import Block, SSAValue

from ...core.diagnostics import PirError
from ...dialects.dist.tensors import specs_of
from ...dialects.opdef.operation import Op, kind_of, spec_of
from ...dialects.pir import ProgramOp
from ...dialects.pir.module import body_ops, inputs_of, is_variable, schedule_of
from .early import with_early_ops
from .per_update import per_update_ops
from .storage import Buffer, Storage, buffer_spec
from .timeline import UPDATE_JOBS, Job

_WHOLE = "main"
_BY_ROLE = {"forward": "forward", "backward": "backward", "optimize": "optimizer"}


class Instruction(NamedTuple):
    op: Op
    makes: list[Buffer]
    frees: list[Buffer]


def job_of(op: Op) -> str:
    return op.attr("job") or _BY_ROLE[op.role]


def merged_jobs(micro_batches: int) -> list[Job]:
    """The schedule of plain gradient merge."""
    return [
        *(Job(name, index) for index in range(micro_batches) for name in ("forward", "backward")),
        Job("optimizer", 0),
    ]


def read_values(op: Op) -> list[SSAValue]:
    """The op's inputs, without those that it reads only for a shape that their type gives."""
    inputs, ports = inputs_of(op), op.definition.operands
    return [
        value
        for index, value in enumerate(inputs)
        if not (index < len(ports) and ports[index].shape_only and _is_known(value))
    ]


def _is_known(value: SSAValue) -> bool:
    return all(spec.is_known for spec in specs_of(kind_of(value)))


class Execution:
    def __init__(self, block: Block) -> None:
        self.ops = body_ops(block)
        self.storage = Storage(self.ops)
        self.variables = {op.results[0]: op for op in self.ops if is_variable(op)}
        holder = block.parent_op()
        listed = holder.attr("jobs") if isinstance(holder, ProgramOp) else None
        schedule = schedule_of(block)
        if listed is not None:
            self.jobs, part = list(map(Job.parse, listed)), job_of
        elif schedule is not None:
            # One device plays all stages, so their orders do not matter.
            self.jobs = [
                *(Job(_WHOLE, index) for index in range(schedule.attr("micro_batches"))),
                Job("optimizer", 0),
            ]
            part = lambda op: "optimizer" if op.role == "optimize" else _WHOLE  # noqa: E731
        else:
            self.jobs, part = [Job(_WHOLE, 0)], lambda op: _WHOLE
        self.micro_batches = 1 + max((job.micro_batch for job in self.jobs), default=0)
        self.parts: dict[str, list[Op]] = {job.name: [] for job in self.jobs}
        for op in self.ops:
            if not op.definition.is_plumbing and not is_variable(op):
                if part(op) not in self.parts:
                    raise PirError(f"{op.name} belongs to the job '{part(op)}', which the schedule never runs", op)
                self.parts[part(op)].append(op)
        self._instructions: dict[tuple[tuple[str, ...], bool], list[list[Instruction]]] = {}

    @cached_property
    def last_parts(self) -> dict[str, list[Op]]:
        """As the last micro-batch runs them. They give the numbers of `parts`, but the update may begin early."""
        *others, update = self.jobs or [Job(_WHOLE, 0)]
        if not others or update.name not in UPDATE_JOBS or others[-1].micro_batch != self.micro_batches - 1:
            return self.parts
        return self.parts | with_early_ops(self.parts, others[-1].name, update.name, self.storage)

    @cached_property
    def early(self) -> set[Op]:
        """The ops of the update that run in another job."""
        return {
            op for name in self.parts if name in UPDATE_JOBS for op in {*self.parts[name]} - {*self.last_parts[name]}
        }

    @cached_property
    def per_update(self) -> set[Op]:
        """The ops that a PyTorch program runs in the first micro-batch alone."""
        if self.micro_batches == 1:
            return set()
        return per_update_ops(self.ops)

    def jobs_for(self, micro_batches: range | None = None) -> list[Job]:
        """The update reads the last micro-batch's values, so a part of a step that lacks that one has no update."""
        last = self.micro_batches - 1
        jobs = [Job(job.name, last) if job.name in UPDATE_JOBS else job for job in self.jobs]
        return jobs if micro_batches is None else [job for job in jobs if job.micro_batch in micro_batches]

    def step(self, micro_batches: range | None = None) -> Iterator[tuple[Job, list[Instruction]]]:
        jobs = self.jobs_for(micro_batches)
        names: dict[int, list[str]] = {}
        for job in jobs:
            names.setdefault(job.micro_batch, []).append(job.name)
        last = self.micro_batches - 1
        remaining = {i: iter(self._instructions_for(tuple(order), i == last)) for i, order in names.items()}
        for job in jobs:
            yield job, next(remaining[job.micro_batch])

    def _instructions_for(self, names: tuple[str, ...], is_last: bool) -> list[list[Instruction]]:
        if (names, is_last) not in self._instructions:
            parts = self.last_parts if is_last else self.parts
            self._instructions[names, is_last] = self._with_frees([parts[name] for name in names])
        return self._instructions[names, is_last]

    def _with_frees(self, parts: Sequence[Sequence[Op]]) -> list[list[Instruction]]:
        last: dict[Buffer, Instruction] = {}
        instructions = [[Instruction(op, [], []) for op in ops] for ops in parts]
        for instruction in (instruction for part in instructions for instruction in part):
            op = instruction.op
            for buffer in self.storage.flat([value for value in read_values(op) if spec_of(value) is not None]):
                if buffer in last:
                    last[buffer] = instruction
                elif buffer not in self.variables and not (isinstance(buffer, tuple) and buffer_spec(buffer) is None):
                    raise PirError(f"{op.name} runs before the job that makes its operand", op, "reorder the jobs")
            for buffer in self.storage.flat([result for result in op.results if spec_of(result) is not None]):
                if buffer not in last and buffer not in self.variables:
                    instruction.makes.append(buffer)
                    last[buffer] = instruction
        for buffer, instruction in last.items():
            instruction.frees.append(buffer)
        return instructions
