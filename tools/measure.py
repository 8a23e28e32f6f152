"""`pir-measure`: a cluster file for the machine or the job where it runs."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..analysis.cost.cluster import Cluster
from ..analysis.cost.rates import Rates
from ..codegen.torch.export import program_text
from ..core.diagnostics import PirError, UsageError, counted
from ..core.extras import require_extra
from ..planning.search.plans import plan
from .command import run_command

_TINY = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 16, "intermediate_size": 16, "vocab_size": 16}


def _idle_step(kind: str) -> tuple[str, float]:
    host_alone = replace(Cluster.load(None), flops=1e30, rates=Rates(host=1.0, runs_ahead=0))
    layout = {"recompute": "none", "dtype": "bf16" if kind == "cuda" else "f32"}
    (step,) = plan(_TINY | {"num_attention_heads": 2}, 1, 1, seq=8, cluster=host_alone, layout=layout)
    return program_text(step.lowered), step.step_seconds


def _main(argv: Sequence[str] | None) -> None:
    about = (
        "Times products, attention, memory, the host, its link and the collectives, and writes a file for --cluster."
    )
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

    from ..runtime.measuring import IdleStep, measure

    gpus = torch.cuda.device_count()
    kind = given.device or ("cuda" if gpus else "cpu")
    ranks = given.ranks or (max(gpus, 1) if kind == "cuda" else 2)
    if kind == "cuda" and ranks > gpus:
        raise PirError(f"this needs {counted(ranks, 'GPU')}, but PyTorch sees {gpus}")
    measure(kind, ranks, given.output, IdleStep(*_idle_step(kind)))


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _main(argv))
