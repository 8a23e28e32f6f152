"""The ranks of `pir-run --backend torch`. One process imports PyTorch, and forks them."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import json
import os
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ....core.diagnostics import counted
from ....core.replacing import write_file
from ....formats.arrays import write_npz
from ..processes import LOOPBACK, print_progress


def tiles_of(
    folder: Path, job: Mapping[str, Any], params: Any, feeds: Any, report: Callable[[int], None] | None
) -> dict[str, Any]:
    """Runs this rank's part of the job, and returns its tiles by section and key."""
    script = runpy.run_path(str(folder / "train.py"))
    program = script["started"](params, job["device"])
    outputs = program.run(feeds, job["micro_batches"], None if program.rank.world.index else report)
    state = program.rank.state if job["variables"] else {}
    sections = {"outputs": outputs, "variables": state}
    return {
        f"{section}/{key}": script["as_array"](tile)
        for section, tiles in sections.items()
        for key, tile in tiles.items()
    }


def _rank(index: int, folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(job["processes"]))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
    process_group = runpy.run_path(str(folder / "ranks/train.py"))["process_group"]
    try:
        with process_group(job["device"], (folder / "store").as_uri()):
            params, feeds = np.load(folder / "params.npz"), dict(np.load(folder / "feeds.npz"))
            tiles = tiles_of(folder / "ranks", job, params, feeds, print_progress)
            write_npz(folder / f"tiles{index}.npz", tiles)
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
