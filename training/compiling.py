"""What the first rank does for all: it traces, plans, proves and emits."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from ..analysis.cost.cluster import Cluster
from ..checking.check import check
from ..codegen.torch.export import program_text
from ..core.diagnostics import PirError, counted, require
from ..dialects.dist.placement import Shard, TensorDistAttr
from ..dialects.dist.tiles import tile
from ..dialects.pir.module import body_ops, is_variable, is_weight, layout_of, meshes_in, name_of
from ..formats.mlir.writer import write_mlir
from ..formats.torch.holding import held_by
from ..planning.search.from_module import Traced
from ..planning.search.layout import Layout, fixed_keys
from ..planning.search.plans import TrainingPlan, plans_for, priced_plan, warn_if_cut
from ..planning.search.row_sums import Merging
from ..planning.search.training import lowered, sharding
from ..transforms.backward import Backward
from ..transforms.float8 import Float8
from ..transforms.framework.driver import transform
from ..transforms.fuse import Fuse
from ..transforms.master_weights import MasterWeights
from ..transforms.optimizer.update import Group
from ..transforms.shard import apply_plan
from ..transforms.shard.plans import read_plan
from .batches import in_modes
from .cache import cached, described, digest
from .evaluation import forward_of
from .optimizers import GroupedOptimizer, owner_of


class Settings(NamedTuple):
    """The arguments of `parallelize` that decide the program."""

    devices: int
    global_batch: int
    fixed: Mapping[str, Any]
    plan_file: str | PathLike[str] | None
    cluster: Cluster
    clip: float | None
    dtype: torch.dtype
    skip_nonfinite: bool
    prove: bool


class Shape(NamedTuple):
    """What one program is compiled for. `sizes` are those of each tensor of the batch, without its rows."""

    sizes: tuple[tuple[str, tuple[int, ...]], ...]
    micro_batch: int
    # None for the forward pass in `eval()` mode.
    micro_batches: int | None
    groups: tuple[tuple[str, Group], ...]


class Compiled(NamedTuple):
    text: str
    # The variables that no checkpoint holds and startup does not set.
    tensors: dict[str, torch.Tensor]
    # For each rank, which rows are its own.
    data_ranks: list[int]
    estimates: TrainingPlan
    proof: str
    # How the micro-batches' outputs give the whole batch's.
    merging: dict[str, Merging]


def say(text: str) -> None:
    print(f"pir-opt: {text}", file=sys.stderr, flush=True)


class _Trained(Traced):
    settings: Settings
    optimizer: GroupedOptimizer  # pyright: ignore[reportIncompatibleVariableOverride]

    def placed(self, module: ModuleOp, layout: Layout) -> ModuleOp:
        for op in (op for op in body_ops(module.body.block) if is_weight(op)):
            op.set_attr("trainable", (owner_of(name_of(op)) in self.optimizer.given,))
        if self.settings.plan_file is None:
            return super().placed(module, layout)
        apply_plan(module.body.block, read_plan(str(self.settings.plan_file)))
        self.mark_segments(module, layout)
        return module

    def trained(self, forward: ModuleOp, layout: Layout) -> ModuleOp:
        dtype, groups = self.settings.dtype, self.optimizer.given
        frozen = {weight.dtype for name, weight in self.model.named_parameters() if name not in groups}
        narrowing = (
            [MasterWeights(str(dtype).removeprefix("torch."), frozen=frozen == {dtype})] if dtype.itemsize == 2 else []
        )
        return transform(
            forward, *([Float8()] if layout.fp8 else []), Backward(weighted=True), self.optimizer, *narrowing
        )


def _data_ranks(step: ModuleOp, devices: int) -> list[int]:
    """Every stage splits the rows as the first feed's does."""
    ops = body_ops(step.body.block)
    feed = next(layout_of(op) for op in ops if op.definition.declares and not is_variable(op) and layout_of(op).ndim)
    dist, found = feed.dist or TensorDistAttr.replicated(next(iter(meshes_in(ops)))), dict[int, int]()
    mesh = dist.mesh
    starts = [tile(feed.shape, dist, rank)[0][0] for rank in mesh.ranks]
    order = {start: index for index, start in enumerate(sorted(set(starts)))}
    for stage in (other for other in meshes_in(ops) if other.shape == mesh.shape):
        found |= {rank: order[start] for rank, start in zip(stage.ranks, starts)}
    require(sorted(found) == list(range(devices)), f"the plan is for {len(found)} ranks, but there are {devices}")
    return [found[rank] for rank in range(devices)]


class Compiler:
    def __init__(self, model: Any, example: Mapping[str, Any], groups: Mapping[str, Group], settings: Settings) -> None:
        self.model, self.example, self.groups, self.settings = model, example, groups, settings
        self.modes = {module: module.training for module in model.modules()}
        say(f"tracing {type(model).__name__}")
        self.traced = _Trained(
            model,
            example,
            settings.cluster,
            settings.global_batch,
            GroupedOptimizer(given=groups, clip=settings.clip, skip_nonfinite=settings.skip_nonfinite, grad_norm=True),
            # Muon orthogonalizes a packed weight as one matrix, and a plan file names it.
            lambda name: settings.plan_file is not None or (name in groups and groups[name].kind == "muon"),
            outputs=None,
        )
        self.traced.settings = settings
        plan, cluster = settings.plan_file and Path(settings.plan_file).read_bytes(), vars(settings.cluster)
        # The shallow trace shows what no description can, such as a global that the model reads.
        self.key = digest(*described(model), write_mlir(self.traced.sampled), settings._replace(cluster=cluster), plan)

    def _layout_of_file(self) -> Layout:
        plan, fixed = read_plan(str(self.settings.plan_file)), self.settings.fixed
        key = next(key for key, x in self.example.items() if torch.is_tensor(x) and x.ndim)
        globs = sorted((glob for glob in plan.tensors if fnmatchcase(key, glob)), key=lambda glob: glob == key)
        placements = plan.tensors[globs[-1]] if globs else ()
        ways = math.prod(size for size, placement in zip(plan.stages[0].shape, placements) if placement is Shard(0))
        rows = fixed.get("micro_batch", max(self.settings.global_batch // ways, 1))
        require(
            self.settings.global_batch % (ways * rows) == 0,
            f"{ways} ranks of {rows} rows do not divide the global batch",
        )
        return Layout(
            **{
                **fixed,
                "dp": ways,
                "tp": len(plan.stages[0].ranks) // ways,
                "pp": len(plan.stages),
                "micro_batch": rows,
            }
        )

    def _search(self) -> Layout:
        if self.settings.plan_file is not None:
            return self._layout_of_file()
        say(f"searching the layouts for {counted(self.settings.devices, 'device')}")
        return Layout(
            **fixed_keys(plans_for(self.traced, self.settings.devices, self.settings.fixed, 1, False)[0].layout)
        )

    @cached_property
    def layout(self) -> Layout:
        return cached(digest(self.key, self.groups), self._search)

    def _compile(self, shape: Shape) -> Compiled:
        traced, trains = self.traced, shape.micro_batches is not None
        layout, sizes = self.layout._replace(micro_batch=shape.micro_batch), dict(shape.sizes)
        rows = layout.dp * layout.micro_batch
        batch = dict(self.example) | {
            key: torch.empty((rows, *sizes[key]) if x.ndim else (), dtype=x.dtype, device="meta")
            for key, x in self.example.items()
            if torch.is_tensor(x)
        }
        what = ", ".join(f"{key} {list(batch[key].shape)}" for key in sizes)
        say(f"compiling {'a step' if trains else 'the evaluation'} for {what}")
        with in_modes(self.modes if trains else dict.fromkeys(self.modes, False)):
            module, tensors = traced.read(batch, micro_batches=shape.micro_batches or 1)
        traced.optimizer = replace(traced.optimizer, given=dict(shape.groups))
        fused = transform(module, Fuse(attention=bool(layout.fused_attention), loss=bool(layout.fused_loss)))
        step = traced.trained(traced.placed(fused, layout), layout)
        data_ranks = _data_ranks(step, self.settings.devices)
        if not trains:
            step = forward_of(transform(step, *sharding(step, layout)))
            layout = layout._replace(zero=0, pp=1, schedule="")
        ranks = lowered(step, layout, shape.micro_batches or 1)
        proof = "not proved, as asked"
        if self.settings.prove:
            try:
                proof = f"proved: {check(step, ranks, prove=True).proved}"
            except PirError as error:
                raise PirError(error.message, error.position, "try another layout, or pass prove=False") from None
        estimates = replace(priced_plan(traced, layout, traced.price_of(ranks)), _model=None)
        saved, text = {one.name for one in held_by(self.model) if one.is_saved}, program_text(ranks)
        own = {name: tensor.detach().cpu() for name, tensor in tensors.items() if name not in saved}
        # In a step, the sum is in the loss already.
        merging = dict(traced.merging)
        if trains and merging.get("loss") == "sum":
            merging["loss"] = "mean"
        return Compiled(text, own, data_ranks, estimates, proof, merging)

    def compiled(self, shape: Shape) -> Compiled:
        warn_if_cut(self.traced, shape.micro_batches or 1)
        began = time.monotonic()
        compiled = cached(digest(self.key, self.layout, shape), lambda: self._compile(shape))
        say(f"{compiled.proof} ({time.monotonic() - began:.0f} s)")
        return compiled
