"""What rank 0 does for all: it traces, plans, proves and emits."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from ..analysis.cost.cluster import Cluster
from ..checking.check import check
from ..codegen.torch.export import program_text
from ..core.diagnostics import PirError, counted, require, without_warnings
from ..dialects.dist.placement import Shard, TensorDistAttr
from ..dialects.dist.tiles import tile
from ..dialects.pir.module import body_ops, is_variable, layout_of, meshes_in, name_of
from ..formats.mlir.writer import write_mlir
from ..formats.torch.changing import Changing
from ..formats.torch.models import Imported, as_array, read_model
from ..formats.torch.numbers import Dependence
from ..planning.search.estimate import estimate_of
from ..planning.search.estimator import Estimator
from ..planning.search.plans import TrainingPlan, best_plans, warn_if_cut
from ..planning.search.row_sums import Merging
from ..planning.search.traced import TracedModel, with_rows
from ..transforms.editing.label_count import label_count
from ..transforms.layout.keys import ParallelLayout
from ..transforms.layout.passes import Recipe, compile_layout
from ..transforms.optimizer.update import ParamGroup
from ..transforms.shard.plans import read_plan
from .batches import Cutting, Padding, Request, in_modes
from .cache import digest, read_entry, write_entry
from .optimizers import GroupedOptimizer
from .outputs import Lengths

# If the best layout does not compile or cannot be proved, so many are tried in all.
_TRIES = 4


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


class Choice(NamedTuple):
    """What all programs of a run share, so that their weights lie alike."""

    layout: ParallelLayout
    chunk_layers: tuple[int, ...]


class Executable(NamedTuple):
    """An emitted program, and how a batch goes through it."""

    # Equal keys mean equal programs.
    key: str
    text: str
    # For each rank, which rows are its own.
    data_ranks: list[int]
    estimates: TrainingPlan | None
    # The constants that startup does not set.
    constants: dict[str, torch.Tensor]
    cutting: Cutting
    cut: tuple[int, int]
    merging: dict[str, Merging]
    lengths: Lengths
    dependence: Dependence
    is_per_rank: bool

    def serves(self, request: Request, compiled_for: Request) -> bool:
        if (request.sizes, request.trains) != (compiled_for.sizes, compiled_for.trains):
            return False
        size, count = self.cutting.cut(request)
        # An evaluation takes any number of micro-batches.
        return size == self.cut[0] and (count == self.cut[1] or not request.trains)


def say(text: str) -> None:
    print(f"pir-opt: {text}", file=sys.stderr, flush=True)


def _data_ranks(step: ModuleOp, devices: int) -> list[int]:
    """Every stage splits the rows as the first feed's does."""
    ops = body_ops(step.body.block)
    feed = next(layout_of(op) for op in ops if op.definition.declares and not is_variable(op) and layout_of(op).ndim)
    dist = feed.dist or TensorDistAttr.replicated(next(iter(meshes_in(ops))))
    starts = [tile(feed.shape, dist, rank)[0][0] for rank in dist.mesh.ranks]
    order = {start: index for index, start in enumerate(sorted(set(starts)))}
    found: dict[int, int] = {}
    for stage in meshes_in(ops):
        if stage.shape == dist.mesh.shape:
            found |= {rank: order[start] for rank, start in zip(stage.ranks, starts)}
    require(sorted(found) == list(range(devices)), f"the plan is for {len(found)} ranks, but there are {devices}")
    return [found[rank] for rank in range(devices)]


def _layout_of_file(settings: Settings, example: Mapping[str, Any]) -> ParallelLayout:
    plan = read_plan(str(settings.plan_file))
    key = next(key for key, x in example.items() if torch.is_tensor(x) and x.ndim)
    globs = sorted((glob for glob in plan.tensors if fnmatchcase(key, glob)), key=lambda glob: glob == key)
    dp = 1
    if globs:
        dp = math.prod(size for size, place in zip(plan.stages[0].shape, plan.tensors[globs[-1]]) if place is Shard(0))
    rows = settings.fixed.get("micro_batch", max(settings.global_batch // dp, 1))
    require(settings.global_batch % (dp * rows) == 0, f"{dp} ranks of {rows} rows do not divide the global batch")
    degrees = {"dp": dp, "tp": len(plan.stages[0].ranks) // dp, "pp": len(plan.stages), "micro_batch": rows}
    return ParallelLayout(**{**settings.fixed, **degrees})


def _counts_labels(module: ModuleOp) -> bool:
    ops = body_ops(module.body.block)
    losses = [op.operand_values[0] for op in ops if op.definition.publishes and name_of(op) == "loss"]
    return bool(losses) and label_count(ops, losses[0]) is not None


class Compiler:
    def __init__(self, model: torch.nn.Module, padding: Padding, settings: Settings, changing: Changing) -> None:
        self.model = model
        self.padding = padding
        self.settings = settings
        self.changing = changing
        self.choice: Choice
        self._plan_text = settings.plan_file and Path(settings.plan_file).read_bytes()

    def _in_mode(self, trains: bool) -> Any:
        if trains:
            return in_modes({})
        return in_modes(dict.fromkeys(self.model.modules(), False))

    def _traced(self, request: Request, groups: Mapping[str, ParamGroup]) -> TracedModel:
        # Muon orthogonalizes a packed weight as one matrix.
        packed = [name for name, group in groups.items() if group.kind == "muon"]
        batch = self.padding.blank_batch(request)
        if request.trains:
            return TracedModel(self.model, batch, self.settings.dtype, packed, groups, "scalars", self.changing)
        return TracedModel(self.model, batch, self.settings.dtype, packed, groups, "all", self.changing)

    def _estimator(self, traced: TracedModel, groups: Mapping[str, ParamGroup]) -> Estimator:
        settings = self.settings
        optimizer = GroupedOptimizer(
            given=groups, clip=settings.clip, skip_nonfinite=settings.skip_nonfinite, grad_norm=True
        )
        recipe = Recipe(optimizer=optimizer)
        if settings.dtype == torch.float16:
            recipe = recipe._replace(low_dtype="float16")
        if settings.plan_file is not None:
            recipe = recipe._replace(plan_file=str(settings.plan_file))
        return Estimator(traced, settings.cluster, settings.global_batch, ParallelLayout(**settings.fixed), recipe)

    def _choices(self, estimator: Estimator, key: str) -> Iterator[Choice]:
        """The best first. The search sees a few of the layers, which can cost speed but never changes a number."""
        settings = self.settings
        if settings.plan_file is not None:
            yield Choice(_layout_of_file(settings, self.padding.example), ())
            return
        tried: set[ParallelLayout] = set()
        if entry := read_entry(key):
            tried.add(ParallelLayout.of(entry["layout"]))
            yield Choice(ParallelLayout.of(entry["layout"]), tuple(entry["chunk_layers"]))
        say(f"searching the layouts for {counted(settings.devices, 'device')}")
        for top in (1, _TRIES):
            for plan in best_plans(estimator, settings.devices, settings.fixed, top, exact=False):
                layout = ParallelLayout.of(plan.layout)
                if layout not in tried:
                    tried.add(layout)
                    yield Choice(layout, tuple(estimator.recipe(layout).chunk_layers))

    def first(self, groups: Mapping[str, ParamGroup]) -> tuple[Choice, Request, Executable]:
        """Chooses the layout, and compiles the step for the example."""
        settings = self.settings
        say(f"tracing {type(self.model).__name__}")
        # The search sees the example at a length that every layout's padding could give it.
        searched = self.padding.example_request(2 * math.gcd(settings.devices, 8))
        traced = self._traced(searched, groups)
        estimator = self._estimator(traced, groups)
        shapes = [(name, tuple(weight.shape)) for name, weight in self.model.named_parameters()]
        key = digest(write_mlir(traced.shallow), shapes, groups, settings._replace(cluster=vars(settings.cluster)))
        errors: list[PirError] = []
        for choice in self._choices(estimator, key):
            self.choice = choice
            layout = self.choice.layout
            rows = settings.global_batch // layout.dp
            request = self.padding.example_request(length_multiple(layout))._replace(fewest=rows, rows=rows)
            try:
                if request.sizes == searched.sizes:
                    executable = self._compile(request, traced, estimator)
                else:
                    executable = self.compile(request, groups)
            except PirError as error:
                errors.append(error)
                continue
            write_entry(key, {"layout": layout.to_dict(), "chunk_layers": self.choice.chunk_layers})
            return self.choice, request, executable
        raise errors[0]

    def compile(self, request: Request, groups: Mapping[str, ParamGroup]) -> Executable:
        with self._in_mode(request.trains):
            traced = self._traced(request, groups)
            return self._compile(request, traced, self._estimator(traced, groups))

    def fingerprint(self, request: Request, groups: Mapping[str, ParamGroup]) -> str:
        """Of this rank's own trace, constants and all."""
        with self._in_mode(request.trains), without_warnings():
            batch = self.padding.blank_batch(request)
            imported = read_model(self.model, batch, "scalars", None, groups, False, self.changing)
        return digest(write_mlir(imported.module), *(as_array(x).tobytes() for x in self._constants(imported).values()))

    def _constants(self, imported: Imported) -> dict[str, torch.Tensor]:
        ops = body_ops(imported.module.body.block)
        names = {name_of(op) for op in ops if is_variable(op) and op.flag("is_constant")}
        return {name: tensor.detach().cpu() for name, tensor in imported.tensors.items() if name in names}

    def _cutting(self, traced: TracedModel) -> Cutting:
        layout = self.choice.layout
        rows = self.settings.global_batch // layout.dp
        is_asked_for = "micro_batch" in self.settings.fixed and layout.micro_batch < rows
        use = traced.row_use
        is_row_wise = not (use.mixes or use.is_positional)
        pads = self.padding.pads_rows and is_row_wise and _counts_labels(traced.shallow)
        # A mean over all rows would count those of padding.
        pads = pads and not {"mean", "none"} & set(use.merging.values())
        return Cutting(layout.micro_batch, rows, pads, bool(traced.why_uncut) and not is_asked_for)

    def _whole_trace(self, request: Request, traced: TracedModel) -> tuple[Imported, Cutting]:
        """A layer that the shallow trace has skipped may be the one that forbids micro-batches."""
        while True:
            cutting = self._cutting(traced)
            rows, _ = cutting.cut(request)
            if not traced.is_per_rank:
                rows *= self.choice.layout.dp
            imported = traced.read(with_rows(traced.example, rows))
            evidence = imported.module
            if rows == 1 and request.rows > 1:
                evidence = traced.forward(2, 1)
            if rows == request.rows == 1 or traced.is_per_rank or not traced.revise(evidence, max(rows, 2)):
                return imported, cutting

    def _compile(self, request: Request, traced: TracedModel, estimator: Estimator) -> Executable:
        began = time.monotonic()
        imported, cutting = self._whole_trace(request, traced)
        size, count = cutting.cut(request)
        warn_if_cut(traced.why_uncut, count)
        layout = self.choice.layout._replace(micro_batch=size)
        recipe = estimator.base_recipe._replace(chunk_layers=self.choice.chunk_layers, is_per_rank=traced.is_per_rank)
        merging: dict[str, Merging] = dict(traced.row_use.merging)
        if traced.is_per_rank:
            merging = dict.fromkeys(merging, "mean")
        lengths: Lengths = {}
        if request.trains:
            recipe = recipe._replace(micro_batches=count)
            traced.for_micro_batches(imported.module, count)
            if merging.get("loss") == "sum":
                # That has put the sum into the loss.
                merging["loss"] = "mean"
        else:
            recipe = recipe._replace(is_evaluation=True)
            lengths = self._lengths(traced, imported.module)

        settings = self.settings
        key = digest(
            write_mlir(imported.module),
            layout,
            recipe,
            self._plan_text,
            settings._replace(cluster=vars(settings.cluster)),
        )
        entry = read_entry(key)
        if entry is None:
            shapes = ", ".join(
                f"{name} {[layout.rows, *sizes]}" for name, sizes in request.sizes if self.padding.tensors[name].ndim
            )
            if request.trains:
                say(f"compiling a step for {shapes}")
            else:
                say(f"compiling the evaluation for {shapes}")
            entry = self._lower(imported.module, layout, recipe, estimator)
            write_entry(key, entry)
        say(f"{entry['proof']} ({time.monotonic() - began:.0f} s)")
        constants = self._constants(imported)
        return Executable(
            key=digest(key, *(as_array(x).tobytes() for x in constants.values())),
            text=entry["text"],
            data_ranks=entry["data_ranks"],
            estimates=entry["estimates"] and TrainingPlan(**entry["estimates"]),
            constants=constants,
            cutting=cutting,
            cut=(size, count),
            merging=merging,
            lengths=lengths,
            dependence=imported.dependence,
            is_per_rank=traced.is_per_rank,
        )

    def _lower(self, forward: ModuleOp, layout: ParallelLayout, recipe: Recipe, estimator: Estimator) -> dict[str, Any]:
        step, ranks = compile_layout(forward, layout, recipe)
        data_ranks = _data_ranks(step, self.settings.devices)
        proof = "not proved, as asked"
        if self.settings.prove:
            try:
                proof = f"proved: {check(step, ranks, prove=True).proved}"
            except PirError as error:
                raise PirError(error.message, error.position, "try another layout, or pass prove=False") from None
        estimates = None
        if not recipe.is_evaluation:
            estimates = TrainingPlan.of(estimator, layout, estimate_of(ranks, self.settings.cluster)).to_dict()
        return {"text": program_text(ranks), "data_ranks": data_ranks, "estimates": estimates, "proof": proof}

    def _lengths(self, traced: TracedModel, forward: ModuleOp) -> Lengths:
        """Which sizes of the outputs follow the length of a padded sequence. A trace for a shorter one shows that."""
        ops = body_ops(forward.body.block)
        shapes = {name_of(op): layout_of(op).shape for op in ops if op.definition.publishes}
        rows = next(
            layout_of(op).shape[0]
            for op in ops
            if op.definition.declares and not is_variable(op) and layout_of(op).ndim
        )
        lengths: Lengths = {}
        if not any(shapes.values()):
            return lengths
        for keys in self.padding.padded_sequences():
            batch = with_rows(traced.example, rows)
            with without_warnings():
                shorter = traced.read(batch | {key: batch[key][:, 1:] for key in keys}, loads=False).module
            for op in (op for op in body_ops(shorter.body.block) if op.definition.publishes):
                for dim, (size, less) in enumerate(zip(shapes[name_of(op)], layout_of(op).shape)):
                    if size != less:
                        lengths.setdefault(name_of(op), {})[dim] = keys[0]
        return lengths


def length_multiple(layout: ParallelLayout) -> int:
    """A sequence is padded to a multiple of this."""
    multiple = 1
    if layout.cp > 1:
        multiple *= 2 * layout.cp
    if layout.sp:
        multiple *= layout.tp
    return multiple
