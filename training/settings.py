"""What decides the programs of a run, apart from the model and its batches."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..analysis.cost.cluster import Cluster
from ..transforms.layout.keys import ParallelLayout


class Settings(NamedTuple):
    """The arguments of `parallelize` and `distribute` that decide the program."""

    devices: int
    global_batch: int
    fixed: Mapping[str, Any]
    plan_file: str | PathLike[str] | None
    cluster: Cluster
    clip: float | None
    # None stands for the types that the model has.
    dtype: torch.dtype | None
    skip_nonfinite: bool
    prove: bool
    # The largest length that memory is planned for.
    longest: int | None
    # Which attention is quick on packed rows, as for `--unpad`.
    packed_attention: str
    # A CUDA graph needs that.
    has_fixed_sizes: bool
    # As in a `Recipe`.
    hands_over: bool = False
    is_cut: bool = False

    @property
    def key(self) -> object:
        """For the cache."""
        return self._replace(cluster=vars(self.cluster)), self.plan_file and Path(self.plan_file).read_bytes()


class LayoutChoice(NamedTuple):
    """What all programs of a run share, so that their weights lie alike."""

    layout: ParallelLayout
    chunk_layers: tuple[int, ...]
    # So many rows in a micro-batch are sure to fit.
    most_rows: int
    is_nearly_full: bool = False


def say(text: str) -> None:
    print(f"pir-opt: {text}", file=sys.stderr, flush=True)
