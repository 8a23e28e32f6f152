"""Turns the model into an emitted program, for one layout and one shape of a batch. Rank 0 does that for all."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping, Sequence
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from ..analysis.cost.cluster import Cluster
from ..checking.check import check
from ..codegen.torch.export import program_text
from ..codegen.torch.syntax import LEAST_PRIME
from ..core.diagnostics import PirError, require, without_warnings
from ..dialects.dist.placement import TensorDistAttr
from ..dialects.dist.tiles import tile
from ..dialects.pir.module import all_ops, body_ops, is_variable, layout_of, meshes_in, name_of
from ..formats.mlir.writer import write_mlir
from ..formats.torch.changing import Changing
from ..formats.torch.guards import Guards
from ..formats.torch.models import Imported, as_array, read_guards, read_model
from ..formats.torch.numbers import Dependence
from ..formats.torch.tracing import Outputs
from ..planning.search.estimate import estimate_of
from ..planning.search.estimator import Estimator
from ..planning.search.plans import TrainingPlan, warn_if_cut
from ..planning.search.row_sums import Merging
from ..planning.search.traced import TracedModel, with_rows
from ..transforms.editing.resizing import is_sized, resized, unused_primes
from ..transforms.framework.driver import transform
from ..transforms.layout.keys import ParallelLayout
from ..transforms.layout.passes import Recipe, compile_layout, passes_for
from ..transforms.optimizer.update import ParamGroup
from ..transforms.shard_layers import ShardLayers
from ..transforms.unpad import Unpad, live_sets
from .batches import BatchForm, Cutting, Request, Shapes, in_modes, rows_in
from .batches import with_rows as shapes_with_rows
from .cache import digest, read_entry, write_entry
from .optimizers import GroupedOptimizer
from .padding import Dim, Regime, Size, fused_program, sizes_of
from .unpadding import Unpadding, own_masks

Groups = Mapping[str, ParamGroup]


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
    # The largest length that memory is planned for.
    longest: int | None
    # Whether attention is quick on packed rows, and whether sizes may change from step to step.
    packs_attention: bool
    may_unpad: bool

    @property
    def key(self) -> object:
        """For the cache."""
        return self._replace(cluster=vars(self.cluster)), self.plan_file and Path(self.plan_file).read_bytes()


class LayoutChoice(NamedTuple):
    """What all programs of a run share, so that their weights lie alike."""

    layout: ParallelLayout
    chunk_layers: tuple[int, ...]


class Executable(NamedTuple):
    """An emitted program, and how a batch goes through it."""

    request: Request
    # Equal keys mean equal programs.
    key: str
    text: str
    # For each rank, which rows are its own.
    data_ranks: list[int]
    estimates: TrainingPlan | None
    # The constants that startup does not set.
    constants: dict[str, torch.Tensor]
    cutting: Cutting
    merging: dict[str, Merging]
    dependence: Dependence
    # Whether each rank's rows go through the model by themselves, and whether any row may go to any micro-batch.
    is_per_rank: bool
    is_row_wise: bool
    unpadding: Unpadding | None

    def serves(self, request: Request) -> bool:
        if request.with_rows(0) != self.request.with_rows(0):
            return False
        size, count = self.cutting.cut(request.rows)
        own_size, own_count = self.cutting.cut(self.request.rows)
        # An evaluation takes any number of micro-batches.
        return size == own_size and (count == own_count or not request.trains)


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


def _constants(imported: Imported) -> dict[str, torch.Tensor]:
    ops = body_ops(imported.module.body.block)
    names = {name_of(op) for op in ops if is_variable(op) and op.flag("is_constant")}
    return {name: tensor.detach().cpu() for name, tensor in imported.tensors.items() if name in names}


def _digest_with(constants: Mapping[str, torch.Tensor], text: str) -> str:
    return digest(text, *(as_array(x).tobytes() for x in constants.values()))


class Compiler:
    def __init__(self, model: torch.nn.Module, form: BatchForm, settings: Settings, changing: Changing) -> None:
        self.model = model
        self.form = form
        self.settings = settings
        self.changing = changing
        self.choice: LayoutChoice

    def _in_mode(self, trains: bool) -> Any:
        if trains:
            return in_modes({})
        return in_modes(dict.fromkeys(self.model.modules(), False))

    def traced(self, request: Request, groups: Groups) -> TracedModel:
        # Muon orthogonalizes a packed weight as one matrix.
        packed = [name for name, group in groups.items() if group.kind == "muon"]
        batch = self.form.blank(dict(request.shapes))
        return TracedModel(
            self.model, batch, self.settings.dtype, packed, groups, _outputs(request.trains), self.changing
        )

    def estimator(self, traced: TracedModel, groups: Groups) -> Estimator:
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

    def _read(self, shapes: Shapes, trains: bool, groups: Groups) -> Imported:
        """For an analysis, to which the type of the arithmetic makes no difference."""
        with self._in_mode(trains), without_warnings():
            batch = self.form.blank(shapes)
            return read_model(self.model, batch, _outputs(trains), torch.float32, groups, False, self.changing)

    def fingerprint(self, request: Request, groups: Groups) -> str:
        """Of this rank's own trace, constants and all."""
        imported = self._read(dict(request.shapes), request.trains, groups)
        return _digest_with(_constants(imported), write_mlir(imported.module))

    def regime(self, shapes: Shapes, dims: Sequence[Sequence[Dim]], trains: bool, groups: Groups) -> Regime:
        """How those groups of dimensions may be padded, in batches like this one."""
        # With one row, a trace may drop the dimension.
        shapes = shapes_with_rows(shapes, max(rows_in(shapes), 2))
        with self._in_mode(trains), without_warnings():
            guards = read_guards(
                self.model, self.form.blank(shapes), [dim for own in dims for dim in own], self.changing
            )
        base = self._read(shapes, trains, groups)
        fused = fused_program(base.module)

        def program_for(other: Shapes) -> ModuleOp:
            if other == shapes:
                return fused
            return fused_program(self._read(other, trains, groups).module)

        regime = Regime(shapes, sizes_of(dims, shapes, guards, program_for), guards, base.dependence)
        if not trains:
            return regime
        sets = live_sets(fused, self.settings.packs_attention)
        is_free = sets.is_complete and self.settings.packs_attention
        return regime._replace(can_unpad=bool(sets.costs), is_padding_free=is_free)

    def row_size(self, shapes: Shapes, trains: bool, groups: Groups) -> Size:
        """How rows may be added."""
        shapes = shapes_with_rows(shapes, max(rows_in(shapes), 2))
        dims = [(key, 0) for key, shape in shapes.items() if shape]
        unguarded = Guards((), "True")
        return sizes_of(
            [dims], shapes, unguarded, lambda other: fused_program(self._read(other, trains, groups).module)
        )[0]

    @property
    def unpads(self) -> bool:
        layout = self.choice.layout
        # A split sequence has its own order of the positions, and a scale for 8 bits depends on all of them.
        is_suited = layout.cp == 1 and not layout.fp8 and self.settings.plan_file is None
        return bool(layout.unpad) and is_suited and self.settings.may_unpad

    def request(self, regime: Regime, everyones: Sequence[Shapes], trains: bool) -> Request:
        """What the ranks' batches are padded to, with the rows of the first."""
        layout = self.choice.layout
        multiple = 1
        if layout.cp > 1:
            multiple *= 2 * layout.cp
        if layout.sp:
            multiple *= layout.tp
        unpads = self.unpads and regime.can_unpad
        longest = None
        if unpads and regime.is_padding_free:
            longest = self.settings.longest or 0
        return Request.of(regime.padded(everyones, multiple, longest), trains, unpads)

    def compile(self, request: Request, groups: Groups, estimator: Estimator | None = None) -> Executable:
        """An `estimator` has traced the model for these shapes already."""
        with self._in_mode(request.trains):
            estimator = estimator or self.estimator(self.traced(request, groups), groups)
            return self._compile(request, estimator)

    def _cutting(self, traced: TracedModel) -> Cutting:
        layout = self.choice.layout
        is_asked_for = "micro_batch" in self.settings.fixed and layout.rows < self.settings.global_batch
        return Cutting(layout.micro_batch, traced.is_ragged or (bool(traced.why_uncut) and not is_asked_for))

    def _whole_trace(self, request: Request, traced: TracedModel) -> tuple[Imported, Cutting]:
        """A layer that the shallow trace has skipped may be the one that forbids micro-batches."""
        while True:
            cutting = self._cutting(traced)
            rows, _ = cutting.cut(request.rows)
            if not traced.is_per_rank:
                rows *= self.choice.layout.dp
            imported = traced.read(with_rows(traced.example, rows))
            evidence = imported.module
            if rows == 1 and request.rows > 1:
                evidence = traced.forward(2, 1)
            if rows == request.rows == 1 or traced.is_per_rank or not traced.revise(evidence, max(rows, 2)):
                return imported, cutting

    def _compile(self, request: Request, estimator: Estimator) -> Executable:
        began = time.monotonic()
        traced = estimator.model
        assert isinstance(traced, TracedModel)
        imported, cutting = self._whole_trace(request, traced)
        size, count = cutting.cut(request.rows)
        warn_if_cut(traced.why_uncut, count)
        layout = self.choice.layout._replace(micro_batch=size)
        recipe = estimator.base_recipe._replace(
            chunk_layers=self.choice.chunk_layers, is_per_rank=traced.is_per_rank, is_evaluation=not request.trains
        )
        merging: dict[str, Merging] = dict(traced.row_use.merging)
        if traced.is_per_rank:
            merging = dict.fromkeys(merging, "mean")
        if request.trains:
            recipe = recipe._replace(micro_batches=count)
            traced.for_micro_batches(imported.module, count)
            if merging.get("loss") == "sum":
                # That has put the sum into the loss.
                merging["loss"] = "mean"

        key = digest(write_mlir(imported.module), layout, recipe, request.is_unpadded, self.settings.key)
        entry = read_entry(key)
        if entry is None:
            shapes = ", ".join(f"{name} {list(shape)}" for name, shape in request.with_rows(size).shapes if shape)
            if request.is_unpadded:
                say(f"compiling an unpadded step for up to {shapes} on each rank")
            elif request.trains:
                say(f"compiling a step for {shapes} on each rank")
            else:
                say(f"compiling the evaluation for {shapes} on each rank")
            entry = self._lower(imported.module, layout, recipe, request.is_unpadded, estimator)
            write_entry(key, entry)
        say(f"{entry['proof']} ({time.monotonic() - began:.0f} s)")
        constants = _constants(imported)
        return Executable(
            request=request,
            key=_digest_with(constants, key),
            text=entry["text"],
            data_ranks=entry["data_ranks"],
            estimates=entry["estimates"] and TrainingPlan(**entry["estimates"]),
            constants=constants,
            cutting=cutting,
            merging=merging,
            dependence=imported.dependence,
            is_per_rank=traced.is_per_rank,
            is_row_wise=not traced.why_uncut,
            unpadding=entry["unpadding"] and Unpadding(*entry["unpadding"]),
        )

    def _unpadding(self, forward: ModuleOp, layout: ParallelLayout, recipe: Recipe) -> Unpadding:
        earlier = takewhile(lambda one: not isinstance(one, ShardLayers), passes_for(layout, recipe).to_step)
        fused = transform(forward, *earlier)
        sets = live_sets(fused, self.settings.packs_attention)
        multiple = 1
        if layout.sp:
            multiple = layout.tp
        primes = unused_primes(fused, LEAST_PRIME)
        return Unpadding(own_masks(sets.masks, layout.dp), sets.costs, [next(primes) for _ in sets.costs], multiple)

    def _lower(
        self, forward: ModuleOp, layout: ParallelLayout, recipe: Recipe, unpads: bool, estimator: Estimator
    ) -> dict[str, Any]:
        """Returns an entry of the cache."""
        unpadding = None
        primes: Sequence[int] = ()
        if unpads:
            unpadding = self._unpadding(forward, layout, recipe)
            primes = unpadding.primes
            slots = ",".join(str(prime * unpadding.multiple) for prime in primes)
            recipe = recipe._replace(unpad=Unpad(layout.dp, self.settings.packs_attention, slots))
        step, ranks = compile_layout(forward, layout, recipe)
        if primes:
            _require_any_size(ranks, primes)
        proof = "not proved, as asked"
        if self.settings.prove:
            try:
                proof = f"proved: {check(step, ranks, prove=True).proved}"
            except PirError as error:
                raise PirError(error.message, error.position, "try another layout, or pass prove=False") from None
        estimates = None
        if not (recipe.is_evaluation or unpads):
            estimates = TrainingPlan.of(estimator, layout, estimate_of(ranks, self.settings.cluster)).to_dict()
        return {
            "text": program_text(ranks, primes=primes),
            "data_ranks": _data_ranks(step, self.settings.devices),
            "estimates": estimates,
            "proof": proof,
            "unpadding": unpadding,
        }


def _outputs(trains: bool) -> Outputs:
    if trains:
        return "scalars"
    return "all"


def _require_any_size(ranks: ModuleOp, primes: Sequence[int]) -> None:
    """The program must be valid for other values of the primes too. A pass may have cut a tensor into uneven parts."""
    shapes = (layout_of(op).shape for op in all_ops(ranks) if is_variable(op))
    require(
        not any(is_sized(size, primes) for shape in shapes for size in shape),
        "a weight has the size of the slots",
    )
    resized(ranks, {prime: 2 * prime + 2 for prime in primes})
