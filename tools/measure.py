"""`pir-measure`: a cluster file for the machine or the job where it runs."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from ..core.diagnostics import PirError, UsageError, counted
from ..core.extras import require_extra
from .command import run_command


def _main(argv: Sequence[str] | None) -> None:
    about = "Times products, attention, memory, the host and the collectives, and writes a file for --cluster."
    parser = argparse.ArgumentParser("pir-measure", description=about, allow_abbrev=False)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    add("--ranks", metavar="N", type=int, help="how many to start, unless torchrun has (default: the GPUs, or 2)")
    add("-o", "--output", metavar="CLUSTER.toml", type=Path, required=True)
    given = parser.parse_args(argv)
    if given.ranks is not None and not 0 < given.ranks <= 1024:
        raise UsageError("ranks should lie from 1 to 1024")
    if given.output.is_dir() or not os.access(given.output.parent, os.W_OK):
        raise PirError(f"{given.output} cannot be written")
    require_extra("torch")
    import torch

    from ..runtime.measuring import measure

    gpus = torch.cuda.device_count()
    kind = given.device or ("cuda" if gpus else "cpu")
    ranks = given.ranks or (max(gpus, 1) if kind == "cuda" else 2)
    if kind == "cuda" and ranks > gpus:
        raise PirError(f"this needs {counted(ranks, 'GPU')}, but PyTorch sees {gpus}")
    measure(kind, ranks, given.output)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _main(argv))
