"""From a model to a training run: in the user's own loop, under the Trainer of `transformers`, or as one step."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar

from ..analysis.cost.cluster import Cluster
from ..core.diagnostics import UsageError
from ..core.extras import require_extra

if TYPE_CHECKING:
    from ..training.trainer import Trainer


Model = TypeVar("Model")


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

    `model` takes a batch like `example` as keywords, and gives a loss. `optimizer` is any of `torch.optim`'s
    kind, or a list of them. `global_batch` counts the rows of one update. `layout` fixes keys as for `pir-plan`, and
    `plan` is a plan file. `weights` is a checkpoint's folder or hub name. `dtype` is that of the arithmetic, by default
    bfloat16. `seed` is by default that of PyTorch on rank 0. `longest` is the largest length that memory is planned
    for, by default the example's.

    The model's and the optimizer's tensors become the program's own.
    """
    require_extra("torch")
    import torch

    from ..training.arguments import Arguments
    from ..training.optimizers import can_be_fused
    from ..training.trainer import Trainer

    if dtype is None:
        dtype = torch.bfloat16
    if not isinstance(global_batch, int) or global_batch < 1 or (clip is not None and not clip > 0):
        raise UsageError("global_batch should be a positive integer, and clip a positive number or None")
    if not isinstance(model, torch.nn.Module) or not isinstance(example, Mapping):
        raise UsageError("parallelize takes an nn.Module, and a dict of the keyword arguments of its forward")
    hands_over = not can_be_fused(optimizer)
    if hands_over and (dtype == torch.float16 or cuda_graph):
        raise UsageError("float16 and cuda_graph need torch.optim's own SGD, Adam, AdamW or Muon")
    arguments = Arguments(model, layout, dtype, device, cluster, compile, prove, seed, longest)
    settings = arguments.settings(global_batch, dtype)._replace(
        plan_file=plan, clip=clip, skip_nonfinite=skip_nonfinite, has_fixed_sizes=cuda_graph, hands_over=hands_over
    )
    options = arguments.options() | {"cuda_graph": cuda_graph}
    return Trainer(model, optimizer, dict(example), settings, weights, options, arguments.world)


def distribute(
    model: Model,
    layout: str | Mapping[str, Any] | None = None,
    *,
    outputs: Collection[str] | None = None,
    weights: str | PathLike[str] | None = None,
    dtype: Any = None,
    device: Any = None,
    cluster: Cluster | str | PathLike[str] | None = None,
    compile: bool | str | None = None,
    prove: bool = True,
    seed: int | None = None,
    longest: int | None = None,
) -> Model:
    """Takes the place of DDP or `fully_shard`, and returns the module itself. All ranks call it.

    From its first call on, the module runs a compiled program. Each rank passes its own rows and gets its own outputs,
    and backward leaves the mean of the ranks' gradients in `.grad`. `outputs` names the fields of the result that are
    read, so that the others need not be computed. `dtype` is by default autocast's, or else the model's own. The other
    arguments are as for `parallelize`. The module gets the context managers `no_sync` and `gathered`.
    """
    require_extra("torch")
    import torch

    from ..training.arguments import Arguments
    from ..training.distribution import Distribution

    if not isinstance(model, torch.nn.Module) or isinstance(outputs, str):
        raise UsageError("distribute takes an nn.Module, and as outputs a tuple of names")
    arguments = Arguments(model, layout, dtype, device, cluster, compile, prove, seed, longest)
    Distribution(model, arguments, outputs, weights)
    return model


def distribute_trainer(trainer: Any, layout: str | Mapping[str, Any] | None = None, **options: Any) -> Any:
    """Makes a `transformers.Trainer`, or a subclass such as TRL's, run its model through `distribute`. Returns it.

    All ranks call it, before `train`. `options` are those of `distribute`.
    """
    require_extra("transformers")
    from ..training.hugging_face import adapt_trainer, require_suitable

    require_suitable(trainer)
    options.setdefault("device", trainer.args.device)
    distribute(trainer.model, layout, **options)
    adapt_trainer(trainer)
    return trainer
