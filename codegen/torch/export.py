"""Writes a dense module as `program.py`, which needs only PyTorch, and the script that trains it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...analysis.execution.buckets import Buckets
from ...analysis.execution.matching import check_communication
from ...analysis.execution.order import Execution, read_values
from ...analysis.execution.runs import Layers
from ...analysis.execution.storage import Buffer, Storage
from ...analysis.execution.timeline import UPDATE_JOBS
from ...analysis.layers import LayerNamed, layer_names
from ...core.caching import without_collection
from ...core.diagnostics import PirError, refuse_ops
from ...core.replacing import write_folder
from ...dialects.dist.mesh import name_ranks
from ...dialects.opdef.calls import call_of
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
from ...transforms.tune_for_torch import tuned
from .buffers import Buffers
from .homes import Homes
from .jobs import Jobs
from .library import FOLDER, prelude
from .literals import Code, comment, identifier, index, indexed, literal, ranks_literal
from .loops import finished
from .plugins import plugin_sources
from .spellings import has_steady_betas
from .statements import Writer, can_be_written
from .tables import Tables
from .values import Values

_HINT = "define a formula, register a kernel with pir_opt.api.torch_kernel, or use --backend sim"
_HEADER = '''"""A distributed training step, written by pir-opt. Its jobs are at the end of this file.

    torch.distributed.init_process_group(...)
    program = Program(device="cpu")
    program.load(weights)
    outputs = program.step(feeds)
"""'''


def _head(name: str, about: str) -> str:
    return f"def {name}(rank, saved):\n    {comment(about)}"


class _Stage:
    """The functions of the ranks that share one program."""

    def __init__(
        self, program: Op, suffix: str, tables: Tables, jobs: Jobs, ids: Mapping[Op, int], named: LayerNamed
    ) -> None:
        self.program, self.suffix, self.tables, self.jobs, self.ids = program, suffix, tables, jobs, ids
        self.execution, self.who = Execution(inside(program)), name_ranks(ranks_of(program))
        self.keys: dict[Any, str] = {value: tables.key(op, program) for value, op in self.execution.variables.items()}
        self.layers = Layers.of_main(self.execution.ops, named)
        self.homes = Homes(jobs.values, self.keys, self.layers, Buckets(self.execution))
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
            if names:
                derived.add(op)
            for key in targets[op]:
                rows[key][3:] = [True, names] if names else [True]

        def publish(op: Op, value: str) -> list[str]:
            return [f"rank.set({indexed(key)}, {value})" for key in targets[op]]

        by_variable = {
            op: self.layers.of(producer(by_name[name_of(op)][0])) for op in targets if name_of(op) in by_name
        }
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
            layers = Layers(part, by_variable)
            homes = Homes(self.jobs.values, variables, layers, Buckets(Execution(Block())))
            parts = Writer(self.program, Buffers(part, {}), homes, layers, self.tables, self.ids).jobs(
                {name: part}, publish
            )
            head = _head(f"{name}{self.suffix}", f"{about}, on {self.who}.")
            self.jobs.add({name: head}, parts, [[name]])

    def _write_jobs(self) -> None:
        execution = self.execution
        buffers = Buffers(execution.ops, {op: name for name, ops in execution.parts.items() for op in ops})
        writer = Writer(self.program, buffers, self.homes, self.layers, self.tables, self.ids)

        def publish(op: Op, value: str) -> list[str]:
            self.tables.key(op, self.program)
            return [f"rank.output({indexed(name_of(op))}, {value})"]

        parts = writer.jobs(execution.last_parts, publish, execution.early)
        orders: dict[int, list[str]] = {}
        for job in execution.jobs_for():
            orders.setdefault(job.micro_batch, []).append(job.name)
        # The update follows only the last micro-batch, so for the others it is as good as last too.
        updates = [name for name in execution.parts if name in UPDATE_JOBS]
        distinct = {(*(name for name in order if name not in updates), *updates) for order in orders.values()}
        heads = {job: _head(name, f"The job '{job}' of {self.who}.") for job, name in self.names.items()}
        self.jobs.add(heads, self.jobs.with_stretches(parts), list(distinct))
        self.needs_host = writer.needs_host and writer.needs_host.name

    def entry(self) -> str:
        schedule = [
            (Code(self.names[job.name]), None if job.name in UPDATE_JOBS else index(job.micro_batch))
            for job in self.execution.jobs
        ]
        powers = [
            (*(indexed(self.keys[op.operand(f"beta{n}_pow")]) for n in (1, 2)), call_of(op).beta1, call_of(op).beta2)
            for op in filter(has_steady_betas, self.execution.ops)
        ]
        fields = dict(zip(("schedule", "buckets", "gradients", "powers"), (schedule, *self.homes.tables(), powers)))
        lines = [
            f"{name}={literal(value)}," for name, value in (fields | {"needs_host": self.needs_host}).items() if value
        ]
        first = f"{ranks_literal(ranks_of(self.program))}, startup{self.suffix}, derive{self.suffix},"
        return "\n".join(["    Stage(", *(f"        {line}" for line in [first, *lines]), "    ),"])


@without_collection()
def program_text(module: ModuleOp) -> str:
    """It lowers the module if need be."""
    module = tuned(module)
    programs = programs_of(module)
    require_layouts(module)
    missing = [op for op in all_ops(module) if not can_be_written(op)]
    refuse_ops(missing, "no spelling in PyTorch", _HINT)
    for op in missing:
        raise PirError(f"{op.name} has no spelling in PyTorch", op, _HINT)
    # Real ranks cannot tell a deadlock from a slow peer, so rule it out first.
    check_communication(module)
    tables, jobs, ids, named = Tables(programs), Jobs(Values()), random_ids(module), layer_names(list(all_ops(module)))
    stages = [
        _Stage(program, f"_stage{number}" if programs[1:] else "", tables, jobs, ids, named)
        for number, program in enumerate(programs)
    ]
    count = max(stage.execution.micro_batches for stage in stages)
    plan = ["STAGES = [", *(stage.entry() for stage in stages), "]", "", "", "class Program(Trainer):"]
    plan.append(
        f"    plan = Plan({count}, STAGES, GROUPS, VARIABLES, FEEDS, OUTPUTS, constants, ALIASES, STORED, MASTERS)"
    )
    own = finished("\n\n\n".join(["\n".join(tables.lines()), *jobs.functions(), "\n".join(plan)]))
    return "\n\n\n".join([f"{_HEADER}\n\n{prelude(own)}", *plugin_sources(all_ops(module)), f"{own}\n"])


def write_torch_folder(path: str | PathLike[str], module: ModuleOp) -> None:
    write_folder(path, [("program.py", program_text(module)), ("train.py", (FOLDER / "train.py").read_text("utf-8"))])
