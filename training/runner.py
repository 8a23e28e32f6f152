"""What `parallelize` and `distribute` both do: start the first program, and ready a batch for the right one."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.diagnostics import PirError, require
from ..formats.torch.changing import Changing
from ..formats.torch.nesting import flattened
from ..planning.search.explaining import plan_table
from ..planning.search.plans import TrainingPlan
from ..torch_runtime.program import BaseProgram
from ..torch_runtime.rank import Anomaly
from ..torch_runtime.world import World
from .batches import BatchForm, OwnRows, Shapes, has_negatives, longest_of
from .choosing import start
from .compiling import Compiler, Executable
from .hosting import host_state_of
from .live import LiveModel, Noticed
from .loading import Loader, local_folder, take_generation_config
from .optimizers import Optimizers
from .programs import Programs
from .settings import say
from .shaping import ShapedBatch
from .stepping import follow_all_optimizers


def unwrapped(model: Any) -> Any:
    """The step takes the place of `torch.compile` and of DDP, whose forward would wait for the other ranks."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrapped(model.module)
    if hasattr(model, "_orig_mod"):
        return unwrapped(model._orig_mod)
    return model


class Run(NamedTuple):
    """A batch that is ready to go through a program."""

    program: BaseProgram
    executable: Executable
    shaped: ShapedBatch
    # This rank's tensors as they were given, and the largest shape that any rank has given for each.
    tensors: dict[str, Tensor]
    longest: Shapes


class Runner:
    def __init__(self, model: torch.nn.Module, world: World) -> None:
        self._model = model
        self._world = world
        self._changing = Changing()
        self._live: LiveModel
        self._programs: Programs

    def _loader(self, weights: str | PathLike[str] | None) -> Loader:
        folder = None
        if weights is not None and not self._world.is_dry_run:
            folder = local_folder(weights)
            take_generation_config(self._model, folder)
        loader = Loader(self._model, folder)
        loader.restore_constants()
        return loader

    def _start(
        self,
        compiler: Compiler,
        optimizers: Optimizers,
        weights: str | PathLike[str] | None,
        options: Mapping[str, Any],
        trains: bool,
        example: Mapping[str, Any],
    ) -> tuple[TrainingPlan, Executable]:
        """Chooses the layout, and makes the module's tensors those of a program for the compiler's example."""
        world = self._world
        loader = world.together(lambda: self._loader(weights))
        examples = world.all_gather(compiler.form.shapes)
        forms = {tuple((key, len(shape)) for key, shape in shapes.items()) for shapes in examples}
        require(len(forms) == 1, "the ranks' examples have different tensors")
        was_seen = any(world.all_gather(has_negatives(flattened(example).values())))
        compiler.choice, plan, executable = world.from_rank_0(
            lambda: start(compiler, example, examples, optimizers.groups, trains, was_seen)
        )
        if world.leads:
            say(f"on {compiler.settings.cluster.name}:\n{plan_table([plan])}")
        self._live = LiveModel(self._model, optimizers, world, options["device"])
        self._programs = Programs(self._live, options, was_seen)
        self._live.start(self._programs.started(executable, None), loader, options["seed"], self._changing)
        self._programs.add(compiler, executable)
        share = compiler.choice.layout.offloaded_share("optimizer")
        if optimizers.hands_over and share:
            host_state_of((weight for weight in self._model.parameters() if weight.requires_grad), share)
            follow_all_optimizers()
        return plan, executable

    def _agreed(self, form: BatchForm, batch: Mapping[str, Any]) -> tuple[dict[str, Tensor], list[Shapes]]:
        """The ranks' one exchange before a step: the sizes of their batches, and whether anything has changed."""
        error = None
        tensors: dict[str, Tensor] = {}
        was_seen = self._programs.has_negatives
        try:
            tensors = form.tensors_of(batch)
            own = [False, was_seen or has_negatives(tensors.values()), *self._live.check(), *form.sizes_of(tensors)]
        except PirError as caught:
            error = caught
            own = [True, was_seen, *[0] * (len(Noticed._fields) + form.count)]
        everyones = self._world.numbers(own)
        count = 2 + len(Noticed._fields)
        has_failed, self._programs.has_negatives, *findings = map(any, zip(*(numbers[:count] for numbers in everyones)))
        if has_failed:

            def fail() -> None:
                if error is not None:
                    raise error

            self._world.together(fail)
        self._live.catch_up(Noticed(*findings))
        return tensors, form.shapes_from([numbers[count:] for numbers in everyones])

    def _run_for(self, compiler: Compiler, batch: Mapping[str, Any], trains: bool) -> Run:
        tensors, everyones = self._agreed(compiler.form, batch)
        shaped, executable = self._programs.executable_for(compiler, tensors, everyones, trains)
        program = self._programs.started(executable, self._live.program)
        return Run(program, executable, shaped, tensors, longest_of(everyones))

    def _train_with(self, program: BaseProgram) -> None:
        if self._live.train_with(program):
            self._programs.stop_all_but(program)

    def _feeds(self, run: Run, tensors: dict[str, Tensor], cut: tuple[int, int], may_deal: bool) -> dict[str, Any]:
        """For each micro-batch. `tensors` are those of this rank's data rank, with their padding."""
        program, executable, *_ = run
        size, count = cut
        parts: dict[str, Sequence[Tensor]] = {}
        if executable.unpadding is not None:
            positions = self._programs.live_positions(executable)
            tensors, parts = positions.prepared(tensors, cut, run.longest, may_deal)
        for key, x in tensors.items():
            parts[key] = [x] * count
            if x.ndim and count > 1:
                parts[key] = x.split(size)
        for name, number in self._live.numbers(executable.dependence).items():
            parts[name] = [number] * count

        data_rank = executable.data_ranks[self._world.rank]
        data_ranks = max(executable.data_ranks) + 1
        feeds: dict[str, Any] = {}
        for feed in program.plan.feeds.values():
            if feed.name in parts and feed.layout.shape:
                feeds[feed.name] = [OwnRows(x, data_rank, data_ranks) for x in parts[feed.name]]
            elif feed.name in parts:
                feeds[feed.name] = parts[feed.name]
        return feeds

    def _raise_anomaly(self, anomaly: Anomaly | None, results: Iterable[Tensor]) -> None:
        """Only if a result of some rank is not finite. An op may yield such a number harmlessly, under a mask."""
        is_finite = all(bool(x.isfinite().all()) for x in results)
        everyones = self._world.all_gather((is_finite, anomaly))
        found = [(anomaly.is_inherited, rank, anomaly.what) for rank, (_, anomaly) in enumerate(everyones) if anomaly]
        if found and not all(is_finite for is_finite, _ in everyones):
            is_inherited, rank, what = min(found)
            message = f"on rank {rank}, the first result that is not finite is that of {what}"
            raise PirError(message, hint="one of its operands is not finite either" if is_inherited else None)
