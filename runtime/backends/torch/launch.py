"""Runs a dense module on `torch.distributed`: in processes of its own, or as a rank of the user's `torchrun`."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ....codegen.torch.export import program_text
from ....codegen.torch.tables import Tables
from ....core.diagnostics import PirError
from ....core.extras import require_extra
from ....dialects.pir.module import body_ops, inside, is_variable, is_weight, layout_of, name_of, programs_of, ranks_of
from ....formats.arrays import storable, write_npz
from ....kernels.dtypes import Array, numpy_dtype
from ...inputs import RUN_STATE, Inputs
from ...results import Holding, Result, collect
from ..processes import Report, run_processes, threads_for
from .worker import shards_of


def is_launched() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def _holdings(module: ModuleOp, shards: Sequence[Mapping[str, Array]]) -> Iterator[Holding]:
    programs = programs_of(module)
    tables, ranks = Tables(programs), sorted(rank for program in programs for rank in ranks_of(program))
    for program in programs:
        named = (op for op in body_ops(inside(program)) if op.definition.publishes or is_variable(op))
        for key, op in {(bool(op.definition.publishes), tables.key(op, program)): op for op in named}.items():
            section = "outputs" if key[0] else "parameters" if is_weight(op) else "state"
            stored = f"outputs/{name_of(op)}" if key[0] else f"variables/{key[1]}"
            for rank in (
                rank for rank in ranks_of(program) if stored in shards[ranks.index(rank)] and not op.flag("private")
            ):
                array = shards[ranks.index(rank)][stored].astype(numpy_dtype(layout_of(op).dtype))
                yield Holding(
                    section, name_of(op), layout_of(op), rank, list(map(np.asarray, array)) if key[0] else [array]
                )


def start_ranks(folder: Path, count: int, report: Report) -> None:
    command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(folder)]
    if failure := run_processes(command, [threads_for(count) | dict(os.environ)], folder, report):
        told = folder / "error"
        raise PirError("\n".join(told.read_text().strip().splitlines()[-12:]) if told.exists() else failure.log)


def _join_job(folder: Path, job: Mapping[str, Any], params: Any, feeds: Any, report: Report) -> list[Any]:
    """Only rank 0 gets the shards."""
    import torch.distributed as dist

    from ....torch_runtime.script import process_group

    try:
        with process_group(job["device"]):
            shards: Any = [None] * job["processes"] if dist.get_rank() == 0 else None
            dist.gather_object(shards_of(folder / "program.py", job, params, feeds, report), shards)
    except SystemExit as stop:
        raise PirError(str(stop)) from None
    return shards or []


def run_in_torch(module: ModuleOp, inputs: Inputs, device: str, variables: bool, report: Report) -> Result:
    require_extra("torch")
    count = sum(len(ranks_of(program)) for program in programs_of(module))
    job = {"device": device, "micro_batches": inputs.micro_batches, "variables": variables, "processes": count}
    # PyTorch has no unsigned 64 bits.
    progress: dict[str, Array] = dict(zip(RUN_STATE, map(np.array, (inputs.seed % (1 << 63), *inputs.progress))))
    params, feeds = _Stored(ChainMap(progress, cast("dict[str, Array]", inputs.params))), _Stored(inputs.feeds)
    with tempfile.TemporaryDirectory(prefix="pir-run-") as name:
        folder = Path(name)
        (folder / "program.py").write_text(program_text(module), "utf-8")
        if is_launched():
            shards = _join_job(folder, job, params, dict(feeds), report)
        else:
            write_npz(folder / "params.npz", params)
            write_npz(folder / "feeds.npz", feeds)
            (folder / "job.json").write_text(json.dumps(job))
            start_ranks(folder, count, report)
            shards = [dict(np.load(folder / f"shards{index}.npz")) for index in range(count)]
    return collect(_holdings(module, shards), {}) if shards else Result()


class _Stored(Mapping[str, Array]):
    """Arrays in dtypes that PyTorch takes from NumPy, each converted when it is asked for."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays

    def __getitem__(self, name: str) -> Array:
        return storable(self.arrays[name])

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)
