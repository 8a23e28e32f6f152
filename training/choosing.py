"""Chooses the layout of a run: the best that the search finds, and that compiles. Rank 0 does that for all."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from ..core.caching import collecting_only_new_objects
from ..core.diagnostics import PirError, counted, require
from ..dialects.dist.placement import Shard
from ..formats.mlir.writer import write_mlir
from ..planning.search.estimator import Estimator
from ..planning.search.plans import TrainingPlan, best_plans
from ..transforms.layout.keys import ParallelLayout
from ..transforms.shard.plans import read_plan
from .batches import Request, Shapes, longest_of, with_rows
from .cache import digest, read_entry, write_entry
from .compiling import Compiler, Executable, Groups
from .live_shares import live_percentages
from .settings import LayoutChoice, Settings, say

# If the best layout does not compile or cannot be proved, so many are tried in all.
_TRIES = 4
# Above this share of the memory, the unpadded step is estimated too before it is taken.
_NEARLY_FULL = 0.7


class Start(NamedTuple):
    choice: LayoutChoice
    plan: TrainingPlan
    executable: Executable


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


def _choice(plan: TrainingPlan, chunk_layers: Sequence[int], settings: Settings) -> LayoutChoice:
    layout = ParallelLayout.of(plan.layout)
    # The memory grows no faster than the rows do.
    most_rows = int(layout.micro_batch * settings.cluster.usable_memory / max(plan.peak_bytes, 1))
    is_nearly_full = plan.fits and plan.peak_bytes > _NEARLY_FULL * settings.cluster.usable_memory
    return LayoutChoice(layout, tuple(chunk_layers), most_rows, is_nearly_full)


def _choices(compiler: Compiler, estimator: Estimator, key: str) -> Iterator[tuple[LayoutChoice, TrainingPlan | None]]:
    """The best first. The search sees a few of the layers, which can cost speed but never changes a number."""
    settings = compiler.settings
    if settings.plan_file is not None:
        layout = _layout_of_file(settings, compiler.form.example)
        yield LayoutChoice(layout, (), layout.micro_batch), None
        return
    tried: list[object] = []
    if entry := read_entry(key):
        plan = TrainingPlan(**entry["plan"])
        tried.append(plan.layout)
        yield _choice(plan, entry["chunk_layers"], settings), plan
    say(f"searching the layouts for {counted(settings.devices, 'device')}")
    for top in (1, _TRIES):
        for plan in best_plans(estimator, settings.devices, settings.fixed, top, exact=False):
            if plan.layout not in tried:
                tried.append(plan.layout)
                chunk_layers = estimator.recipe(ParallelLayout.of(plan.layout)).chunk_layers
                yield _choice(plan, chunk_layers, settings), TrainingPlan(**plan.to_dict())


def _searched_shapes(compiler: Compiler) -> Shapes:
    """The example's, at the length that memory is planned for, and one that a split sequence can take."""
    settings = compiler.settings
    shapes = dict(compiler.form.shapes)
    lengths = [x.shape[1] for x in compiler.form.tensors.values() if x.ndim > 1 and not x.is_floating_point()]
    if not lengths:
        return shapes
    length = settings.longest or max(lengths)
    if settings.fixed.get("cp", 1) > 1:
        length += -length % (2 * settings.fixed["cp"])
    return {
        key: (shape[0], length, *shape[2:]) if shape[1:2] == (max(lengths),) else shape for key, shape in shapes.items()
    }


@collecting_only_new_objects()
def start(
    compiler: Compiler,
    example: Mapping[str, Any],
    everyones: Sequence[Shapes],
    groups: Groups,
    trains: bool,
    has_negatives: bool,
) -> Start:
    """`everyones` are the shapes of the ranks' examples."""
    settings = compiler.settings
    say(f"tracing {type(compiler.model).__name__}")
    searched = _searched_shapes(compiler)
    traced = compiler.traced(Request(searched, trains=True), groups)
    estimator = compiler.estimator(traced, groups)
    weights = [(name, tuple(weight.shape)) for name, weight in compiler.model.named_parameters()]
    live = ()
    # With `longest`, or in a plan file, the example is not the batch that is estimated.
    if trains and searched == compiler.form.shapes and not settings.has_fixed_sizes and settings.plan_file is None:
        live = live_percentages(estimator, compiler.form.tensors_of(example), settings.packed_attention)
    if live:
        estimator.unpadded_recipe = estimator.base_recipe._replace(
            packed_attention=settings.packed_attention, live=live
        )
    key = digest(write_mlir(traced.shallow), weights, groups, settings.key, live)

    errors: list[PirError] = []
    for choice, plan in _choices(compiler, estimator, key):
        compiler.choice = choice
        shapes = longest_of(everyones)
        if not settings.is_cut:
            shapes = with_rows(shapes, settings.global_batch // choice.layout.dp)
        request = Request(shapes, trains, compiler.form.varying(everyones, ()), has_negatives=has_negatives)
        try:
            executable = compiler.compile(request, groups, estimator)
        except PirError as error:
            errors.append(error)
            continue
        plan = plan or executable.estimates
        assert plan is not None
        write_entry(key, {"plan": plan.to_dict(), "chunk_layers": choice.chunk_layers})
        return Start(choice, plan, executable)
    raise errors[0]
