"""The ranks of `pir-run --backend torch`. One process imports PyTorch, and forks them."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ....core.diagnostics import counted
from ....core.replacing import write_file
from ....formats.arrays import write_npz
from ..processes import LOOPBACK, print_progress


def shards_of(
    file: Path, job: Mapping[str, Any], params: Any, feeds: Any, report: Callable[[int], None] | None
) -> dict[str, Any]:
    """Runs this rank's part of the program in the file, and returns its shards by section and key."""
    from ....torch_runtime.program import program_in
    from ....torch_runtime.script import as_array, seed_in, start_from

    program = program_in(file)(job["device"], seed_in(params))
    start_from(program, params)
    if not program.rank.world.leads:
        report = None
    outputs = program.run(feeds, job["micro_batches"], report)
    shards = {f"outputs/{name}": as_array(shard) for name, shard in outputs.items()}
    if job["variables"]:
        shards |= {f"variables/{key}": as_array(shard) for key, shard in program.rank.state.items()}
    return shards


def _rank(index: int, folder: Path) -> None:
    from ....torch_runtime.script import process_group

    job = json.loads((folder / "job.json").read_text())
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(job["processes"]))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
    try:
        with process_group(job["device"], (folder / "store").as_uri()):
            params, feeds = np.load(folder / "params.npz"), dict(np.load(folder / "feeds.npz"))
            shards = shards_of(folder / "program.py", job, params, feeds, print_progress)
            write_npz(folder / f"shards{index}.npz", shards)
    except SystemExit as stop:
        write_file(folder / "error", str(stop))
        raise


def run_ranks(folder: Path) -> None:
    import torch

    job = json.loads((folder / "job.json").read_text())
    if job["device"] == "cuda" and torch.cuda.device_count() < job["processes"]:
        raise SystemExit(
            f"the program needs {counted(job['processes'], 'GPU')}, but PyTorch sees {torch.cuda.device_count()}"
        )
    torch.multiprocessing.start_processes(_rank, (folder,), job["processes"], start_method="fork")


if __name__ == "__main__":
    run_ranks(Path(sys.argv[1]))
