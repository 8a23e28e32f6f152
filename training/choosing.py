"""Chooses the layout of a run: the best that the search finds, and that compiles. Rank 0 does that for all."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from ..analysis.training import batch_feeds
from ..core.diagnostics import PirError, counted, require
from ..dialects.dist.placement import Shard
from ..dialects.pir.module import name_of
from ..formats.mlir.writer import write_mlir
from ..planning.search.estimator import Estimator
from ..planning.search.plans import TrainingPlan, best_plans
from ..planning.search.traced import TracedModel
from ..transforms.editing.normal_form import normalize
from ..transforms.layout.keys import ParallelLayout
from ..transforms.shard.plans import read_plan
from ..transforms.unpad.flow import fill_for
from .batches import Request, Shapes, is_ragged
from .cache import digest, read_entry, write_entry
from .compiling import Compiler, Executable, Groups, LayoutChoice, Settings, say
from .padding import Regime, fused_program, varying_dims

# If the best layout does not compile or cannot be proved, so many are tried in all.
_TRIES = 4
# With a smaller share of padding in the example, the first program is for full batches of just its shape.
_LEAST_PADDING = 0.05


class Start(NamedTuple):
    choice: LayoutChoice
    plan: TrainingPlan
    executable: Executable
    regimes: list[Regime]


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


def _choices(compiler: Compiler, estimator: Estimator, key: str) -> Iterator[LayoutChoice]:
    """The best first. The search sees a few of the layers, which can cost speed but never changes a number."""
    settings = compiler.settings
    if settings.plan_file is not None:
        yield LayoutChoice(_layout_of_file(settings, compiler.form.example), ())
        return
    tried: set[ParallelLayout] = set()
    if entry := read_entry(key):
        tried.add(ParallelLayout.of(entry["layout"]))
        yield LayoutChoice(ParallelLayout.of(entry["layout"]), tuple(entry["chunk_layers"]))
    say(f"searching the layouts for {counted(settings.devices, 'device')}")
    for top in (1, _TRIES):
        for plan in best_plans(estimator, settings.devices, settings.fixed, top, exact=False):
            layout = ParallelLayout.of(plan.layout)
            if layout not in tried:
                tried.add(layout)
                yield LayoutChoice(layout, tuple(estimator.recipe(layout).chunk_layers))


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


def _has_padding(compiler: Compiler, traced: TracedModel) -> bool:
    """Whether the example has ignored labels or a mask. That only decides which program is compiled first."""
    for feed in batch_feeds(normalize(fused_program(traced.shallow).body.block)):
        x = compiler.form.tensors[name_of(feed)]
        if x.ndim != 2 or x.is_meta or x.is_floating_point() or not x.numel():
            continue
        fill = fill_for(feed.results[0])
        is_mask = x.max() == 1 and x.min() == 0
        if (fill < 0 or is_mask) and (x == fill).float().mean() > _LEAST_PADDING:
            return True
    return False


def start(compiler: Compiler, everyones: Sequence[Shapes], groups: Groups) -> Start:
    """`everyones` are the shapes of the ranks' examples."""
    settings = compiler.settings
    say(f"tracing {type(compiler.model).__name__}")
    searched = Request.of(_searched_shapes(compiler), trains=True)
    traced = compiler.traced(searched, groups)
    estimator = compiler.estimator(traced, groups)
    weights = [(name, tuple(weight.shape)) for name, weight in compiler.model.named_parameters()]
    key = digest(write_mlir(traced.shallow), weights, groups, settings.key)

    own = Request.of(compiler.form.shapes, trains=True)
    is_uniform = len({Request.of(shapes, True).with_rows(0) for shapes in everyones} | {searched.with_rows(0)}) == 1
    regimes: list[Regime] = []
    if not is_ragged(compiler.form.shapes) and (not is_uniform or _has_padding(compiler, traced)):
        dims = varying_dims(everyones, compiler.form.tensors, ())
        regimes.append(compiler.regime(compiler.form.shapes, dims, True, groups))

    def requests() -> Iterator[Request]:
        for regime in regimes:
            request = compiler.request(regime, [compiler.form.shapes], trains=True)
            if request.is_unpadded:
                yield request
                regimes[0] = regime = regime._replace(can_unpad=False)
            if not is_uniform:
                yield compiler.request(regime, [compiler.form.shapes], trains=True)
                return
        yield own

    errors: list[PirError] = []
    for choice in _choices(compiler, estimator, key):
        compiler.choice = choice
        for request in requests():
            request = request.with_rows(settings.global_batch // choice.layout.dp)
            is_traced = request.with_rows(0).shapes == searched.with_rows(0).shapes
            try:
                executable = compiler.compile(request, groups, estimator if is_traced else None)
            except PirError as error:
                if request.is_unpadded:
                    say(f"the step stays padded: {error.message}")
                else:
                    errors.append(error)
                continue
            write_entry(key, {"layout": choice.layout.to_dict(), "chunk_layers": choice.chunk_layers})
            plan = executable.estimates
            if plan is None or (not is_traced and settings.plan_file is None):
                plan = TrainingPlan(
                    **TrainingPlan.of(estimator, choice.layout, estimator.estimate(choice.layout)).to_dict()
                )
            return Start(choice, plan, executable, regimes)
    raise errors[0]
