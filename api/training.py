"""One call from a model to a training run."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from ..analysis.cost.cluster import Cluster
from ..core.diagnostics import UsageError
from ..core.extras import require_extra
from ..planning.search.layout import fixed_keys

if TYPE_CHECKING:
    from ..training.trainer import Trainer


def parallelize(
    model: Any,
    optimizer: Any,
    example: Mapping[str, Any],
    global_batch: int,
    layout: str | Mapping[str, Any] | None = None,
    *,
    plan: str | PathLike[str] | None = None,
    weights: str | PathLike[str] | None = None,
    clip: float | None = None,
    dtype: Any = None,
    device: Any = None,
    cluster: Cluster | str | PathLike[str] | None = None,
    compile: bool | str | None = None,
    skip_nonfinite: bool = False,
    prove: bool = True,
    seed: int | None = None,
) -> Trainer:
    """Plans, proves and compiles the training of an `nn.Module` on all ranks of the process group. All ranks call it.

    `model` takes a batch like `example` as keywords, and gives a loss. `optimizer` is `torch.optim`'s SGD, Adam, AdamW
    or Muon, or a list of them. `global_batch` counts the rows of one update. `layout` fixes keys as for `pir-plan`, and
    `plan` is a plan file. `weights` is a checkpoint's folder or hub name. `dtype` is that of the arithmetic, by default
    bfloat16. `seed` is by default that of PyTorch on the first rank.
    """
    require_extra("torch")
    import torch

    from ..runtime.devices import cluster_of, device_of
    from ..training.compiling import Settings
    from ..training.team import Team
    from ..training.trainer import Trainer

    dtype, device = torch.bfloat16 if dtype is None else dtype, device_of(device)
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise UsageError(f"dtype is torch.bfloat16, torch.float16 or torch.float32, not {dtype}")
    if not isinstance(global_batch, int) or global_batch < 1 or (clip is not None and not clip > 0):
        raise UsageError("global_batch should be a positive integer, and clip a positive number or None")
    if not isinstance(model, torch.nn.Module) or not isinstance(example, Mapping):
        raise UsageError("parallelize takes an nn.Module, and a dict of the keyword arguments of its forward")
    if any(hasattr(weight, "placements") for weight in model.parameters()):
        raise UsageError("the model's weights are distributed already", hint="give it without fully_shard or a tp_plan")
    compile, kind = device.type == "cuda" if compile is None else compile, "f32" if dtype == torch.float32 else "bf16"
    fixed = {"dtype": kind, "compiled": int(bool(compile))} | fixed_keys(layout)
    if fixed["dtype"] != kind:
        raise UsageError(f"the layout has dtype={fixed['dtype']}, but dtype is {dtype}")
    team, machines = Team(), cluster_of(device) if cluster is None else Cluster.load(cluster)
    settings = Settings(team.size, global_batch, fixed, plan, machines, clip, dtype, skip_nonfinite, prove)
    seed = team.from_first(lambda: torch.initial_seed() % (1 << 63) if seed is None else seed)
    return Trainer(
        model, optimizer, dict(example), settings, weights, {"device": device, "seed": seed, "compile": compile}, team
    )
