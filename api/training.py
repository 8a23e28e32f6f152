"""One call from a model to a training run."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from ..analysis.cost.cluster import Cluster
from ..core.diagnostics import PirError, UsageError
from ..core.extras import require_extra
from ..transforms.layout.keys import fixed_keys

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
    cuda_graph: bool = False,
    longest: int | None = None,
) -> Trainer:
    """Plans, proves and compiles the training of an `nn.Module` on all ranks of the process group. All ranks call it.

    `model` takes a batch like `example` as keywords, and gives a loss. `optimizer` is `torch.optim`'s SGD, Adam, AdamW
    or Muon, or a list of them. `global_batch` counts the rows of one update. `layout` fixes keys as for `pir-plan`, and
    `plan` is a plan file. `weights` is a checkpoint's folder or hub name. `dtype` is that of the arithmetic, by default
    bfloat16. `seed` is by default that of PyTorch on rank 0. `longest` is the largest length that memory is planned
    for, by default the example's.

    The model's and the optimizer's tensors become the program's own.
    """
    require_extra("torch")
    import torch

    from ..runtime.devices import cluster_of, device_of
    from ..torch_runtime.world import World
    from ..training.settings import Settings
    from ..training.trainer import Trainer

    if dtype is None:
        dtype = torch.bfloat16
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise UsageError(f"dtype is torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    if not isinstance(global_batch, int) or global_batch < 1 or (clip is not None and not clip > 0):
        raise UsageError("global_batch should be a positive integer, and clip a positive number or None")
    if longest is not None and (not isinstance(longest, int) or longest < 1):
        raise UsageError("longest should be a positive integer, or None")
    if not isinstance(model, torch.nn.Module) or not isinstance(example, Mapping):
        raise UsageError("parallelize takes an nn.Module, and a dict of the keyword arguments of its forward")
    # Those of an earlier call are of a class that only passes for `DTensor`.
    if any(hasattr(type(weight), "full_tensor") for weight in model.parameters()):
        raise UsageError("the model's weights are distributed already", hint="give it without fully_shard or a tp_plan")

    device = device_of(device)
    if compile is None:
        compile = device.type == "cuda"
    arithmetic = "bf16"
    if dtype == torch.float32:
        arithmetic = "f32"
    fixed = {"dtype": arithmetic, "compiled": int(bool(compile))} | fixed_keys(layout)
    if fixed["dtype"] != arithmetic:
        raise UsageError(f"the layout has dtype={fixed['dtype']}, but dtype is {dtype}")

    world = World(PirError)
    if cluster is None:
        cluster = cluster_of(device, world.is_dry_run)
    if seed is None:
        seed = torch.initial_seed() % (1 << 63)
    settings = Settings(
        devices=world.size,
        global_batch=global_batch,
        fixed=fixed,
        plan_file=plan,
        cluster=Cluster.load(cluster),
        clip=clip,
        dtype=dtype,
        skip_nonfinite=skip_nonfinite,
        prove=prove,
        longest=longest,
        packs_attention=device.type == "cpu",
        has_fixed_sizes=cuda_graph,
    )
    options = {"device": device, "seed": world.all_gather(seed)[0], "compile": compile, "cuda_graph": cuda_graph}
    return Trainer(model, optimizer, dict(example), settings, weights, options, world)
