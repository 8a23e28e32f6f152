"""Turns the model into the program for one kind of batch. Rank 0 does that for all."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from ..analysis.training import active_values
from ..core.diagnostics import PirError, without_warnings
from ..dialects.pir.module import body_ops, is_variable, name_of, random_ids
from ..dialects.pir.sizes import at_example, feeds_in, values_for, with_values
from ..formats.mlir.writer import write_mlir
from ..formats.torch.calling import Calling, Skeleton
from ..formats.torch.changing import Changing
from ..formats.torch.guards import Guards
from ..formats.torch.models import Imported, as_array, read_model
from ..formats.torch.numbers import Dependence
from ..formats.torch.sizes import Varying
from ..formats.torch.tracing import Outputs
from ..planning.search.estimator import Estimator
from ..planning.search.plans import TrainingPlan, warn_if_cut
from ..planning.search.row_sums import Merging
from ..planning.search.traced import TracedModel
from ..transforms.editing.normal_form import normalize
from ..transforms.framework.driver import transform
from ..transforms.layout.keys import ParallelLayout
from ..transforms.layout.passes import Recipe
from ..transforms.optimizer.update import ParamGroup
from .batches import ROWS, BatchForm, Cutting, Request, in_modes, rows_in, with_rows
from .cache import digest, read_entry, write_entry
from .lowering import Lowering
from .optimizers import GroupedOptimizer
from .padding import VaryingSize
from .reach import Reach, reach_of
from .settings import LayoutChoice, Settings, say
from .unpadding import Unpadding

Groups = Mapping[str, ParamGroup]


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
    micro_batches: int
    merging: dict[str, Merging]
    dependence: Dependence
    # The guards are on the trace, which had so many rows of each of so many ranks.
    guards: Guards
    traced_rows: int
    traced_ranks: int
    rows: VaryingSize
    sizes: Sequence[VaryingSize]
    # Whether each rank's rows go through the model by themselves, and whether any row may go to any micro-batch.
    is_per_rank: bool
    is_row_wise: bool
    unpadding: Unpadding | None
    # Whether it is padded only because no label has been ignored so far.
    is_for_full_batches: bool
    # For a program that is cut at its outputs: how those make the model's result, and what else a forward pass does.
    result: Skeleton | None
    reach: Reach | None
    draws: bool
    writes_buffers: bool


def _constants(imported: Imported) -> dict[str, torch.Tensor]:
    ops = body_ops(imported.module.body.block)
    names = {name_of(op) for op in ops if is_variable(op) and op.flag("is_constant")}
    return {name: tensor.detach().cpu() for name, tensor in imported.tensors.items() if name in names}


def _digest_with(constants: Mapping[str, torch.Tensor], text: str) -> str:
    return digest(text, *(as_array(x).tobytes() for x in constants.values()))


class Compiler:
    def __init__(
        self,
        model: torch.nn.Module,
        form: BatchForm,
        settings: Settings,
        changing: Changing,
        calling: Calling | None = None,
    ) -> None:
        """With `calling`, the program is for the user's own loop."""
        self.calling = calling
        self.model = model
        self.form = form
        self.settings = settings
        self.changing = changing
        self.choice: LayoutChoice

    def _in_mode(self, trains: bool) -> Any:
        if trains or self.calling:
            return in_modes({})
        return in_modes(dict.fromkeys(self.model.modules(), False))

    def _outputs(self, trains: bool) -> Outputs:
        if self.calling:
            return self.calling
        if trains:
            return "scalars"
        return "all"

    def traced(self, request: Request, groups: Groups) -> TracedModel:
        # Muon orthogonalizes a packed weight as one matrix.
        packed = [name for name, group in groups.items() if group.kind == "muon"]
        batch = self.form.blank(request.shapes)
        settings = self.settings
        outputs = self._outputs(request.trains)
        return TracedModel(
            self.model, batch, settings.dtype, packed, groups, outputs, self.changing, not settings.hands_over
        )

    def _optimizer(self, groups: Groups, finds_anomalies: bool = False) -> GroupedOptimizer:
        settings = self.settings
        if settings.is_cut:
            return GroupedOptimizer(given=groups)
        # A step that is going to raise an error leaves the weights alone.
        skips = settings.skip_nonfinite or finds_anomalies
        return GroupedOptimizer(given=groups, clip=settings.clip, skip_nonfinite=skips, grad_norm=True)

    def estimator(self, traced: TracedModel, groups: Groups) -> Estimator:
        settings = self.settings
        if settings.hands_over:
            # The state of the user's optimizer is taken to be as large as Adam's.
            groups = dict.fromkeys(groups, ParamGroup("adam", 0.0))
        recipe = Recipe(optimizer=self._optimizer(groups), hands_over=settings.hands_over, is_cut=settings.is_cut)
        if settings.is_cut:
            ops = normalize(transform(traced.shallow).body.block)
            active = active_values(ops)
            trains = any(op.definition.publishes and op.operand_values[0] in active for op in ops)
            recipe = recipe._replace(is_evaluation=not (groups and trains))
        if settings.dtype == torch.float16:
            recipe = recipe._replace(low_dtype="float16")
        if settings.plan_file is not None:
            recipe = recipe._replace(plan_file=str(settings.plan_file))
        return Estimator(traced, settings.cluster, settings.global_batch, ParallelLayout(**settings.fixed), recipe)

    def fingerprint(self, request: Request, groups: Groups) -> str:
        """Of this rank's own trace, constants and all."""
        with self._in_mode(request.trains), without_warnings():
            batch = self.form.blank(request.shapes)
            outputs = self._outputs(request.trains)
            imported = read_model(self.model, batch, outputs, torch.float32, groups, False, self.changing)
        return _digest_with(_constants(imported), write_mlir(imported.module))

    def compile(self, request: Request, groups: Groups, estimator: Estimator | None = None) -> Executable:
        """An `estimator` has traced the model for batches like this one already."""
        with self._in_mode(request.trains):
            estimator = estimator or self.estimator(self.traced(request, groups), groups)
            return self._compile(request, groups, estimator)

    def _cutting(self, traced: TracedModel) -> Cutting:
        layout = self.choice.layout
        if self.calling:
            return Cutting(layout.micro_batch, stays_whole=True)
        is_asked_for = "micro_batch" in self.settings.fixed and layout.rows < self.settings.global_batch
        return Cutting(layout.micro_batch, traced.is_ragged or (bool(traced.why_uncut) and not is_asked_for))

    def _cut(self, request: Request, cutting: Cutting) -> tuple[int, int]:
        """Fewer rows than usual get the usual program, and more rows get more micro-batches."""
        rows = rows_in(request.shapes)
        if request.has_own_cut or cutting.stays_whole:
            return cutting.cut(rows)
        rows = max(rows, self.settings.global_batch // self.choice.layout.dp)
        return cutting.cut(rows + -rows % cutting.micro_batch)

    def _read(self, traced: TracedModel, request: Request, rows: int) -> Imported:
        """With symbols for as many of the request's sizes as the model can be traced with."""
        batch = self.form.blank(with_rows(request.shapes, rows))
        varying: Varying = request.varying
        if self.settings.has_fixed_sizes:
            varying = {}
        if rows == 1:
            # PyTorch's own code takes other ways for one row, so the trace would hold for no other count.
            varying = {name: dims for name, dims in varying.items() if name != ROWS}
        while varying:
            try:
                return traced.read(batch, varying=varying)
            except PirError as error:
                name = next(iter(varying))
                say(f"'{name}' stays fixed: {error.message.splitlines()[-1].strip()}")
                varying = {other: dims for other, dims in varying.items() if other != name}
        return traced.read(batch)

    def _whole_trace(self, request: Request, traced: TracedModel) -> tuple[Imported, Cutting]:
        """A layer that the shallow trace has skipped may be the one that forbids micro-batches."""
        while True:
            cutting = self._cutting(traced)
            rows, count = self._cut(request, cutting)
            if not traced.is_per_rank:
                rows *= self.choice.layout.dp
            imported = self._read(traced, request, rows)
            if traced.is_per_rank or rows == count == 1:
                return imported, cutting
            evidence = _at_sizes_of(traced, imported.module, rows)
            if rows == 1:
                evidence = traced.forward(2, 1)
            if not traced.revise(evidence, max(rows, 2)):
                return imported, cutting

    def _compile(self, request: Request, groups: Groups, estimator: Estimator) -> Executable:
        began = time.monotonic()
        traced = estimator.model
        assert isinstance(traced, TracedModel)
        imported, cutting = self._whole_trace(request, traced)
        size, count = self._cut(request, cutting)
        warn_if_cut(traced.why_uncut, count)
        layout = self.choice.layout._replace(micro_batch=size)
        recipe = estimator.base_recipe._replace(
            optimizer=self._optimizer(groups, request.finds_anomalies),
            chunk_layers=self.choice.chunk_layers,
            is_per_rank=traced.is_per_rank,
            is_evaluation=not request.trains,
        )
        merging: dict[str, Merging] = {}
        if self.calling:
            recipe = recipe._replace(shared_feeds=list(imported.dependence.feeds))
            if _asks_for_recompute(self.model) and estimator.structure.has_layers:
                layout = layout._replace(recompute=self.settings.fixed.get("recompute", "full"))
        else:
            merging = _merging(traced, request.trains)
        if request.trains:
            recipe = recipe._replace(micro_batches=count)
            traced.for_micro_batches(imported.module, count)

        is_nearly_full = self.choice.is_nearly_full
        about = (layout, recipe, request.fixed, request.has_negatives, self.settings.key, is_nearly_full)
        key = digest(write_mlir(imported.module), *about)
        if request.finds_anomalies:
            # Its messages name the model's lines.
            key = digest(key, write_mlir(imported.module, debug_info=True))
        entry = read_entry(key)
        if entry is None:
            entry = Lowering(imported.module, request, layout, recipe, estimator, self.settings, is_nearly_full).entry()
            write_entry(key, entry)
        say(f"{entry['proof']} ({time.monotonic() - began:.0f} s)")
        sizes = {name: VaryingSize(*fields) for name, fields in entry["sizes"].items()}
        rows = sizes.pop(ROWS, VaryingSize((), {}, "the model's Python code", least=size, most=size))
        if not cutting.stays_whole:
            rows = rows._replace(most=min(rows.most, max(self.choice.most_rows, size)))
        constants = _constants(imported)
        return Executable(
            request=request,
            key=_digest_with(constants, key),
            text=entry["text"],
            data_ranks=entry["data_ranks"],
            estimates=entry["estimates"] and TrainingPlan(**entry["estimates"]),
            constants=constants,
            cutting=cutting,
            micro_batches=count,
            merging=merging,
            dependence=imported.dependence,
            guards=imported.guards,
            traced_rows=size,
            traced_ranks=1 if traced.is_per_rank else layout.dp,
            rows=rows,
            sizes=list(sizes.values()),
            is_per_rank=traced.is_per_rank,
            is_row_wise=not traced.why_uncut,
            unpadding=entry["unpadding"] and Unpadding(*entry["unpadding"]),
            is_for_full_batches=entry["is_for_full_batches"],
            result=self.calling and self.calling.result,
            reach=self.calling and reach_of(imported.module),
            draws=bool(random_ids(imported.module)),
            writes_buffers=any(op.definition.inplace for op in body_ops(imported.module.body.block)),
        )


def _at_sizes_of(traced: TracedModel, module: ModuleOp, rows: int) -> ModuleOp:
    """A constant that follows from a length then equals that of the first trace, which may be for a longer one."""
    shapes = {key: tuple(x.shape) for key, x in traced.example.items() if torch.is_tensor(x)}
    try:
        return with_values(module, values_for(feeds_in(module), with_rows(shapes, rows)))
    except PirError:
        return at_example(module)


def _merging(traced: TracedModel, trains: bool) -> dict[str, Merging]:
    merging: dict[str, Merging] = dict(traced.row_use.merging)
    if traced.is_per_rank:
        return dict.fromkeys(merging, "mean")
    if trains and merging.get("loss") == "sum":
        # The program's loss is multiplied by the count of micro-batches.
        merging["loss"] = "mean"
    return merging


def _asks_for_recompute(model: torch.nn.Module) -> bool:
    """`transformers` has had both names for the flag."""
    flags = ("gradient_checkpointing", "activation_checkpointing")
    return any(vars(module).get(flag) is True for module in model.modules() for flag in flags)
