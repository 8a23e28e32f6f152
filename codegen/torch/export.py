"""Writes a dense module as `program.py`, and for an export also the runtime and the script that trains it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block as IrBlock

from ... import torch_runtime
from ...analysis.execution.bucket_copies import anchors_of_copies
from ...analysis.execution.buckets import Buckets
from ...analysis.execution.matching import check_communication
from ...analysis.execution.order import Execution
from ...analysis.execution.residency import check_residency
from ...analysis.execution.runs import Layers
from ...analysis.execution.storage import Buffer
from ...analysis.execution.timeline import UPDATE_JOBS
from ...analysis.layers import layer_names
from ...core.caching import without_collection
from ...core.diagnostics import PirError, refuse_ops
from ...core.replacing import write_folder
from ...dialects.dist.mesh import name_ranks
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op
from ...dialects.pir.module import (
    all_ops,
    body_ops,
    inside,
    name_of,
    programs_of,
    random_ids,
    ranks_of,
    require_layouts,
    startup_of,
    walk,
)
from ...transforms.tune_for_torch import tuned
from .buffers import Buffers
from .jobs import JobFunctions
from .library import exported_package, runtime_files
from .lowerings import has_steady_betas
from .persistent import PersistentBuffers
from .plugins import plugin_sources
from .printing import printed
from .startup import StartupPlan
from .statements import Outers
from .syntax import BREAK, Assign, Block, Code, Names, Number, call, identifier, numbered, ranks_literal, text
from .tables import Tables
from .writer import Writer, can_be_written

_HINT = "define a formula, register a kernel with pir_opt.api.torch_kernel, or use --backend sim"
_ABOUT = '''"""A distributed training step, written by pir-opt. Its jobs are at the end of this file.

    torch.distributed.init_process_group(...)
    program = Program(device="cpu")
    program.load(weights)
    outputs = program.step(feeds)
"""

import math
'''
_FINDING_THE_RUNTIME = """import sys
from pathlib import Path

# The runtime lies beside this file.
sys.path.append(str(Path(__file__).parent))
"""
_IMPORTS = """
import torch
import torch.nn.functional as F

from {runtime}.collectives import scope
from {runtime}.manifest import Manifest, Sharding, SizeSource, Stage, Variable
from {runtime}.operations.everything import *
from {runtime}.program import BaseProgram"""
_TRAIN = '''"""Trains the program in this folder, with one process for each rank:

    torchrun --nproc-per-node N train.py --params P.npz --feeds F.npz -o OUT.npz

Arrays are global, and the first axis of a feed or an output counts micro-batches.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))

from {runtime}.program import program_in
from {runtime}.script import main


def program_class():
    return program_in(Path(__file__).with_name("program.py"))


if __name__ == "__main__":
    main(program_class(), __doc__)
'''


class _ModuleWriter:
    """Writes the programs of all stages, which share their tables and their layers' functions."""

    def __init__(self, module: ModuleOp) -> None:
        self.tables = Tables(programs_of(module))
        self.functions = JobFunctions()
        self.outers = Outers()
        self.random_ids = random_ids(module)
        self.layer_named = layer_names(list(all_ops(module)))
        self.micro_batches = 1

    def _startup_function(
        self, name: str, about: str, program: Op, startup: StartupPlan, layers: Layers, derives: bool
    ) -> None:
        ops = startup.ops
        variables: Mapping[Buffer, str] = startup.read
        if derives:
            ops = startup.deriving_ops
            variables = startup.loaded

        def publish(op: Op, value: Code) -> list[Code]:
            return [call("rank.set", numbered(key), value) for key in startup.targets[op]]

        own_layers = Layers(ops, {op: layers.of(declaration) for op, declaration in startup.declarations.items()})
        persistent = PersistentBuffers(self.outers, variables, own_layers, Buckets(Execution(IrBlock())))
        writer = Writer(program, Buffers(ops, {}), persistent, own_layers, self.tables, self.random_ids)
        self.functions.add(writer.jobs({name: ops}, publish), [[name]], {name: (name, about)})

    def _job_functions(
        self, program: Op, execution: Execution, persistent: PersistentBuffers, layers: Layers, names: Mapping[str, str]
    ) -> Writer:
        """Returns their writer, which knows what the manifest must say of them."""

        def publish(op: Op, value: Code) -> list[Code]:
            self.tables.key(op, program)
            return [call("rank.output", numbered(name_of(op)), value)]

        buffers = Buffers(execution.ops, {op: job for job, ops in execution.parts.items() for op in ops})
        writer = Writer(program, buffers, persistent, layers, self.tables, self.random_ids)
        if program.flag("compiled"):
            self.functions.regions.anchors |= anchors_of_copies(execution.ops)
        conditions = dict.fromkeys(execution.per_update, "rank.is_first")
        conditions |= dict.fromkeys(execution.early, "rank.is_last")
        parts = self.functions.with_regions(writer.jobs(execution.last_parts, publish, conditions))
        who = name_ranks(ranks_of(program))
        heads = {job: (name, f"The job '{job}' of {who}.") for job, name in names.items()}
        self.functions.add(parts, _job_orders(execution), heads)
        return writer

    def stage(self, program: Op, suffix: str) -> Code:
        """Writes the functions of the ranks that share one program, and returns their entry in the manifest."""
        execution = Execution(inside(program))
        check_residency(execution)
        self.micro_batches = max(self.micro_batches, execution.micro_batches)
        keys: dict[Any, str] = {value: self.tables.key(op, program) for value, op in execution.variables.items()}
        layers = Layers.of_main(execution.ops, self.layer_named)
        persistent = PersistentBuffers(self.outers, keys, layers, Buckets(execution))

        who = name_ranks(ranks_of(program))
        startup = StartupPlan(body_ops(startup_of(inside(program))), program, keys, self.tables)
        self._startup_function(f"startup{suffix}", f"Sets the variables, on {who}.", program, startup, layers, False)
        about = f"Sets what follows from loaded variables, on {who}."
        self._startup_function(f"derive{suffix}", about, program, startup, layers, True)
        names = _job_names(list(execution.parts), suffix)
        writer = self._job_functions(program, execution, persistent, layers, names)

        schedule: list[tuple[Code, Number | None]] = []
        for job in execution.jobs:
            if job.name in UPDATE_JOBS:
                schedule.append((text(names[job.name]), None))
            else:
                schedule.append((text(names[job.name]), Number(job.micro_batch)))
        powers = []
        for op in filter(has_steady_betas, execution.ops):
            own_keys = [numbered(keys[op.operand(name)]) for name in ("beta1_pow", "beta2_pow")]
            powers.append((*own_keys, call_of(op).beta1, call_of(op).beta2))
        optional = {
            "buckets": persistent.bucket_members(),
            "lasting": persistent.lasting_types(),
            "fuses_matmuls": bool(writer.fused),
            "powers": powers,
            "needs_host": writer.first_on_host and writer.first_on_host.name,
            "sends": any(op.definition.communicates in ("send", "exchange") for op in walk(execution.ops)),
        }
        functions = (text(f"startup{suffix}"), text(f"derive{suffix}"))
        given = {name: value for name, value in optional.items() if value}
        return Code((BREAK, call("Stage", ranks_literal(ranks_of(program)), *functions, schedule, **given)))


def _job_names(jobs: Sequence[str], suffix: str) -> dict[str, str]:
    """Jobs are numbered only where their names would be the same in Python."""
    stems = {job: f"run_{identifier(job)}{suffix}" for job in jobs}
    if len(set(stems.values())) == len(jobs):
        return stems
    names = Names("job")
    return {job: names.new(stem) for job, stem in stems.items()}


def _job_orders(execution: Execution) -> list[tuple[str, ...]]:
    """The distinct orders in which a micro-batch passes the jobs."""
    by_micro_batch: dict[int, list[str]] = {}
    for job in execution.jobs_for():
        order = by_micro_batch.setdefault(job.micro_batch, [])
        if job.name not in UPDATE_JOBS:
            order.append(job.name)
    # The update follows only the last micro-batch, so for the others it is as good as last too.
    updates = [job for job in execution.parts if job in UPDATE_JOBS]
    return list({(*order, *updates) for order in by_micro_batch.values()})


def _require_writable(module: ModuleOp) -> None:
    require_layouts(module)
    missing = [op for op in all_ops(module) if not can_be_written(op)]
    refuse_ops(missing, "no lowering to PyTorch", _HINT)
    if missing:
        raise PirError(f"{missing[0].name} has no lowering to PyTorch", missing[0], _HINT)
    # Real ranks cannot tell a deadlock from a slow peer, so it is ruled out first.
    check_communication(module)


@without_collection()
def program_text(module: ModuleOp, is_exported: bool = False) -> str:
    """It lowers the module if need be. The program imports the installed runtime, or if it is exported a copy."""
    module = tuned(module)
    _require_writable(module)
    writer = _ModuleWriter(module)
    programs = programs_of(module)
    if len(programs) == 1:
        stages = [writer.stage(programs[0], "")]
    else:
        stages = [writer.stage(program, f"_stage{number}") for number, program in enumerate(programs)]
    tables = map(text, ("GROUPS", "VARIABLES", "FEEDS", "OUTPUTS", "constants", "ALIASES", "STORED", "MASTERS"))
    manifest = Assign(
        ("plan",), call("Manifest", writer.micro_batches, text("STAGES"), *tables, *writer.tables.symbols())
    )

    header = _ABOUT + _IMPORTS.format(runtime=torch_runtime.__name__)
    if is_exported:
        header = _ABOUT + _FINDING_THE_RUNTIME + _IMPORTS.format(runtime=exported_package())
    functions = [writer.tables.constants_function(), *writer.functions.functions()]
    sections = [
        header,
        *plugin_sources(all_ops(module)),
        printed(writer.tables.statements()),
        *(printed([function]) for function in functions),
        printed([Assign(("STAGES",), Code(("[", *(Code((stage, ",")) for stage in stages), "]")))]),
        printed([Block(text("class Program(BaseProgram)"), (manifest,))]),
    ]
    return "\n\n\n".join(sections) + "\n"


def write_torch_folder(path: str | PathLike[str], module: ModuleOp) -> None:
    files = {
        "program.py": program_text(module, is_exported=True),
        "train.py": _TRAIN.format(runtime=exported_package()),
    }
    files |= {f"{exported_package()}/{name}": source for name, source in runtime_files().items()}
    write_folder(path, files.items())
