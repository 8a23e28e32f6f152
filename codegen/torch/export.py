"""Writes a dense module as `program.py`, which needs only PyTorch, and the script that trains it."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...analysis.execution.matching import check_communication
from ...analysis.execution.order import Execution, read_values
from ...analysis.execution.storage import Buffer, Storage
from ...analysis.execution.timeline import UPDATE_JOBS
from ...core.diagnostics import PirError, refuse_ops
from ...core.replacing import write_folder
from ...dialects.dist.mesh import name_ranks
from ...dialects.opdef.operation import Op, producer
from ...dialects.pir.module import (
    all_ops,
    body_ops,
    inside,
    layout_of,
    name_of,
    programs_of,
    random_ids,
    ranks_of,
    require_layouts,
    startup_of,
)
from ...transforms.propagate.startup import ops_that_set
from .jobs import Writer, can_be_written, function_lines
from .library import FOLDER, prelude
from .literals import Code, comment, identifier, literal, ranks_literal
from .tables import Tables

_HEADER = '''"""A distributed training step, written by pir-opt. Its jobs are at the end of this file.

    torch.distributed.init_process_group(...)
    program = Program(device="cpu")
    program.load(weights)
    outputs = program.step(feeds)
"""'''


def _function(name: str, parameters: str, about: str, lines: Sequence[str]) -> str:
    return "\n".join([f"def {name}({parameters}):", *(line and f"    {line}" for line in [comment(about), *lines])])


class _Stage:
    """The functions of the ranks that share one program."""

    def __init__(self, program: Op, suffix: str, tables: Tables, ids: Mapping[Op, int]) -> None:
        self.program, self.suffix, self.tables, self.ids = program, suffix, tables, ids
        self.execution, self.who = Execution(inside(program)), name_ranks(ranks_of(program))
        self.keys: dict[Any, str] = {value: tables.key(op, program) for value, op in self.execution.variables.items()}
        self.functions: list[str] = []
        self._write_startup(body_ops(startup_of(inside(program))))
        self.names = {job: f"run_{identifier(job)}{suffix}" for job in self.execution.parts}
        if len(set(self.names.values())) < len(self.names):
            self.names = {job: f"{name}_job{index}" for index, (job, name) in enumerate(self.names.items())}
        self._write_jobs()

    def _write_startup(self, ops: Sequence[Op]) -> None:
        """`derive` repeats the part that reads other variables, for when those are loaded."""
        by_name: dict[str, list[SSAValue]] = {}
        for value in self.keys:
            by_name.setdefault(name_of(producer(value)), []).append(value)
        targets = {
            op: list(
                {
                    self.keys[v]: None
                    for v in by_name.get(name_of(op), ())
                    if op.attr("layout") in (None, layout_of(producer(v)))
                }
            )
            for op in ops
            if op.definition.declares or op.definition.publishes
        }
        read: dict[Buffer, str] = {
            op.results[0]: (targets[op] or [self.tables.key(op, self.program)])[0]
            for op in ops
            if op.definition.declares
        }
        storage, setters = Storage(ops), [op for op in ops if op.definition.publishes and targets[op]]
        stands_for = {storage.of(op.operand_values[0]): targets[op][0] for op in reversed(setters)} | read
        sources: dict[Buffer, set[str]] = {}
        for op in (op for op in ops if not op.definition.is_plumbing and not op.definition.publishes):
            inputs = [b for b in storage.flat(read_values(op)) if b not in storage.written_by(op)]
            found = {key for b in inputs for key in ([stands_for[b]] if b in stands_for else sources.get(b, ()))}
            for buffer in storage.flat(op.results):
                sources.setdefault(buffer, set()).update(found)
        rows, derived = self.tables.rows["variables"], set[Op]()
        for op in setters:
            names = tuple(sorted({rows[key][0] for key in sources.get(storage.of(op.operand_values[0]), ())}))
            derived.update([op] * bool(names))
            for key in targets[op]:
                rows[key][3:] = [True, names] if names else [True]

        def publish(op: Op, value: str) -> list[str]:
            return [f"rank.set({literal(key)}, {value})" for key in targets[op]] or ["pass"]

        known = {buffer: key for buffer, key in stands_for.items() if not sources.get(buffer)}
        repeated = [
            op
            for op in ops_that_set(ops, derived)
            if known.keys().isdisjoint(storage.flat(op.results)) or op.definition.is_plumbing
        ]
        for name, part, variables, about in (
            ("startup", ops, read, "Sets the variables"),
            ("derive", repeated, known, "Sets what follows from loaded variables"),
        ):
            writer = Writer(self.program, part, {}, variables, self.tables, self.ids)
            statements = [statement for op in part if (statement := writer.statement(op, publish))]
            body = function_lines({name: statements})[name]
            self.functions.append(_function(f"{name}{self.suffix}", "rank", f"{about}, on {self.who}.", body))

    def _write_jobs(self) -> None:
        jobs = {op: name for name, ops in self.execution.parts.items() for op in ops}
        writer = Writer(self.program, self.execution.ops, jobs, self.keys, self.tables, self.ids)

        def publish(op: Op, value: str) -> list[str]:
            self.tables.key(op, self.program)
            return [f"rank.output({literal(name_of(op))}, {value})"]

        statements = {op: writer.statement(op, publish) for op in self.execution.ops}
        parts = {
            name: [statement for op in ops if (statement := statements[op])]
            for name, ops in self.execution.parts.items()
        }
        for job, body in function_lines(parts).items():
            self.functions.append(_function(self.names[job], "rank, saved", f"The job '{job}' of {self.who}.", body))

    def entry(self) -> str:
        schedule = [
            (Code(self.names[job.name]), None if job.name in UPDATE_JOBS else job.micro_batch)
            for job in self.execution.jobs
        ]
        text = "\n".join(textwrap.wrap(literal(schedule), 112, initial_indent=" " * 8, subsequent_indent=" " * 8))
        return (
            f"    Stage({ranks_literal(ranks_of(self.program))}, startup{self.suffix}, derive{self.suffix},\n{text}),"
        )


def program_text(module: ModuleOp) -> str:
    programs = programs_of(module)
    require_layouts(module)
    missing = [op for op in all_ops(module) if not can_be_written(op)]
    refuse_ops(missing, "no spelling in PyTorch", "decompose them into other ops, or use --backend sim")
    for op in missing:
        raise PirError(f"{op.name} has no spelling in PyTorch", op, "decompose it into other ops, or use --backend sim")
    # Real ranks cannot tell a deadlock from a slow peer, so rule it out first.
    check_communication(module)
    tables, ids = Tables(programs), random_ids(module)
    stages = [
        _Stage(program, f"_stage{index}" * (len(programs) > 1), tables, ids) for index, program in enumerate(programs)
    ]
    jobs = "\n\n\n".join(function for stage in stages for function in stage.functions)
    count = max(stage.execution.micro_batches for stage in stages)
    plan = ["STAGES = [", *(stage.entry() for stage in stages), "]", "", "", "class Program(Trainer):"]
    plan.append(f"    plan = Plan({count}, STAGES, GROUPS, VARIABLES, FEEDS, OUTPUTS)")
    return "\n\n\n".join([f"{_HEADER}\n\n{prelude(jobs)}", "\n".join(tables.lines()), jobs, "\n".join(plan)]) + "\n"


def write_torch_folder(path: str | PathLike[str], module: ModuleOp) -> None:
    write_folder(path, [("program.py", program_text(module)), ("train.py", (FOLDER / "train.py").read_text("utf-8"))])
