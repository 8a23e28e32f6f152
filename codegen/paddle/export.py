"""Writes the folder that trains in Paddle: each rank's programs, the same split into jobs, and the script."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...analysis.execution.timeline import UPDATE_JOBS
from ...core import tiles
from ...core.diagnostics import PirError
from ...core.replacing import write_folder
from ...dialects.opdef.operation import Op, walk
from ...dialects.pir.module import body_ops, inside, is_variable, is_weight, layout_of, name_of, ranks_of, startup_of
from ...formats.paddle.folder import layout_entry, rank_files
from ...formats.paddle.json_writer import write_paddle_json
from .jobs import MainJobs, startup_jobs
from .seeds import STEP_SEED, seed_random_ops


def _job_files(program: Op) -> Iterator[tuple[str, str]]:
    (rank,), block = ranks_of(program), inside(program)
    startup = startup_of(block)
    seed_random_ops(block, is_startup=False)
    if startup is not None:
        seed_random_ops(startup, is_startup=True)
    main, ops = MainJobs(block), body_ops(block)
    for name in main.programs:
        if not name.isidentifier() or name in ("plan", "initialize", "derive"):
            raise PirError(f"a job cannot be called '{name}' in an exported folder", program)
    for name, job in (startup_jobs(body_ops(startup)) | main.programs).items():
        yield f"job.{name}.rank{rank}.json", write_paddle_json(job)
    early = {
        name_of(op) for name, job in main.programs.items() if name not in UPDATE_JOBS for op in job if is_variable(op)
    }
    facts: dict[str, Any] = {"feeds": {}, "variables": {}, "outputs": {}}
    for op in ops:
        if op.definition.publishes:
            facts["outputs"][name_of(op)] = layout_entry(layout_of(op)) | {"held_as": main.outputs[name_of(op)]}
        elif is_variable(op):
            roles = {"is_weight": is_weight(op), "is_read_before_the_update": name_of(op) in early}
            facts["variables"][name_of(op)] = layout_entry(layout_of(op)) | roles
        elif op.definition.declares and name_of(op) != STEP_SEED:
            facts["feeds"][name_of(op)] = layout_entry(layout_of(op))
    kinds = {op.definition.short_name for op in walk([program]) if op.definition.communicates}
    facts |= {"jobs": main.order, "kept": main.kept, "communication": sorted(kinds)}
    facts["rings"] = {ring[0]: ring[1:] for ring in program.attr("rings", ())}
    yield f"job.plan.rank{rank}.json", json.dumps(facts) + "\n"


def _files(programs: Iterable[Op], jobs_only: bool) -> Iterator[tuple[str, str]]:
    script, copied = Path(__file__).with_name("train.py").read_text("utf-8"), inspect.getsource(tiles)
    yield "train.py", script.replace("from ...core.tiles import box_at\n", copied.partition("\n\n")[2] + "\n")
    for program in programs:
        if not jobs_only:
            yield from rank_files(program)
        yield from _job_files(program)


def write_paddle_folder(path: str | Path, programs: Iterable[Op], jobs_only: bool = False) -> None:
    """Each program must be bound to one rank, and is used up."""
    write_folder(path, _files(programs, jobs_only))
