"""What `parallelize` returns."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..analysis.training import GRADIENT_NORM
from ..core.diagnostics import PirError, require
from ..core.units import parse_bytes
from ..formats.torch.changing import Changing
from ..planning.search.explaining import plan_table
from ..torch_runtime.program import BaseProgram
from ..torch_runtime.world import World
from .batches import BatchForm, OwnRows, Shapes, fingerprint, longest_of
from .choosing import start
from .compiling import Compiler, Executable
from .live import LiveModel, Noticed
from .loading import Loader, local_folder, take_generation_config
from .optimizers import Optimizers
from .outputs import of_a_step, of_an_evaluation
from .pretrained import save_pretrained
from .programs import Programs
from .resting import RestingState
from .settings import Settings, say
from .shaping import ShapedBatch

FilePath = str | PathLike[str]
# An evaluation counts its random draws from here, where no step will come.
_EVALUATION_DRAWS = 1 << 48


def _unwrapped(model: Any) -> Any:
    """The step takes the place of `torch.compile` and of DDP, whose forward would wait for the other ranks."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(model.module)
    if hasattr(model, "_orig_mod"):
        return _unwrapped(model._orig_mod)
    return model


class _Run(NamedTuple):
    """A batch that is ready to go through a program."""

    program: BaseProgram
    executable: Executable
    shaped: ShapedBatch
    # This rank's tensors as they were given, and the largest shape that any rank has given for each.
    tensors: dict[str, Tensor]
    longest: Shapes


class Trainer:
    """One rank's part of a training run. All ranks call each method, each with its own rows of a batch."""

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        example: Mapping[str, Any],
        settings: Settings,
        weights: FilePath | None,
        options: Mapping[str, Any],
        world: World,
    ) -> None:
        """`options` are those of the emitted `Program`."""
        model = _unwrapped(model)
        self._world = world
        self._may_skip = settings.skip_nonfinite or settings.dtype == torch.float16
        self._optimizers = world.together(lambda: Optimizers(model, optimizer))
        loader = world.together(lambda: self._loader(model, weights))
        self._form = world.together(lambda: BatchForm(example))
        examples = world.all_gather(self._form.shapes)
        forms = {tuple((key, len(shape)) for key, shape in shapes.items()) for shapes in examples}
        require(len(forms) == 1, "the ranks' examples have different tensors")

        changing = Changing()
        compiler = Compiler(model, self._form, settings, changing)
        compiler.choice, self.plan, executable = world.from_rank_0(
            lambda: start(compiler, examples, self._optimizers.groups)
        )
        layout = compiler.choice.layout
        self.data_rank: int = executable.data_ranks[world.rank]
        self.data_ranks: int = layout.dp
        self.rows: int = settings.global_batch // layout.dp
        # The updates so far.
        self.steps = 0
        self._evaluations = 0
        self._has_run: set[str] = set()
        if world.leads:
            say(f"on {settings.cluster.name}:\n{plan_table([self.plan])}")

        self._live = LiveModel(model, self._optimizers, world, options["device"])
        self._programs = Programs(compiler, self._live, options)
        self._live.start(self._programs.started(executable, None), loader, options["seed"], changing)
        self._programs.add(executable)

    def _loader(self, model: Any, weights: FilePath | None) -> Loader:
        folder = None
        if weights is not None and not self._world.is_dry_run:
            folder = local_folder(weights)
            take_generation_config(model, folder)
        loader = Loader(model, folder)
        loader.restore_constants()
        return loader

    def _agreed(self, batch: Mapping[str, Any]) -> tuple[dict[str, Tensor], list[Shapes]]:
        """The ranks' one exchange before a step: the sizes of their batches, and whether anything has changed."""
        error = None
        tensors: dict[str, Tensor] = {}
        try:
            tensors = self._form.tensors_of(batch)
            own = [False, *self._live.check(), *self._form.sizes_of(tensors)]
        except PirError as caught:
            error = caught
            own = [True, *[0] * (len(Noticed._fields) + self._form.count)]
        everyones = self._world.numbers(own)
        count = 1 + len(Noticed._fields)
        has_failed, *findings = map(any, zip(*(numbers[:count] for numbers in everyones)))
        if has_failed:

            def fail() -> None:
                if error is not None:
                    raise error

            self._world.together(fail)
        self._live.catch_up(Noticed(*findings))
        return tensors, self._form.shapes_from([numbers[count:] for numbers in everyones])

    def _refuse_other_rows(self, tensors: Mapping[str, Tensor]) -> None:
        """A wrong sampler or seed shows at once, so this waits for the device only once for each program."""
        own = list(map(fingerprint, tensors.values()))
        firsts: dict[int, tuple[int, list[int]]] = {}
        for rank, (data_rank, marks) in enumerate(self._world.all_gather((self.data_rank, own))):
            first, expected = firsts.setdefault(data_rank, (rank, marks))
            if marks != expected:
                hint = "sample by data_ranks and data_rank, and seed a random collator by data_rank"
                raise PirError(f"ranks {first} and {rank} have one data_rank, but pass different rows", hint=hint)

    def _prepared(self, batch: Mapping[str, Any], trains: bool) -> _Run:
        tensors, everyones = self._agreed(batch)
        shaped, executable = self._programs.executable_for(tensors, everyones, trains)
        if executable.key not in self._has_run:
            self._refuse_other_rows(tensors)
            self._has_run.add(executable.key)
        program = self._programs.started(executable, self._live.program)
        return _Run(program, executable, shaped, tensors, longest_of(everyones))

    def _run(self, run: _Run) -> dict[str, Tensor]:
        """Returns this rank's shards of the outputs."""
        program, executable, shaped, *_ = run
        size, count = cut = shaped.cut
        tensors = shaped.pad(run.tensors)
        parts: dict[str, Sequence[Tensor]] = {}
        if executable.unpadding is not None:
            positions = self._programs.live_positions(executable)
            may_deal = executable.is_row_wise and shaped.is_uniform and count * self.data_ranks > 1
            tensors, parts = positions.prepared(tensors, cut, run.longest, may_deal)
        for key, x in tensors.items():
            parts[key] = [x] * count
            if x.ndim and count > 1:
                parts[key] = x.split(size)
        for name, number in self._live.numbers(executable.dependence).items():
            parts[name] = [number] * count
        feeds: dict[str, Any] = {}
        for feed in program.plan.feeds.values():
            feeds[feed.name] = parts[feed.name]
            if feed.layout.shape:
                feeds[feed.name] = [OwnRows(x, self.data_rank, self.data_ranks) for x in parts[feed.name]]
        return program.run(feeds, count)

    def step(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """One update. Returns the whole batch's `loss`, `grad_norm` before clipping, and the model's other scalars."""
        with self._live.in_use():
            run = self._prepared(batch, trains=True)
            if self._live.train_with(run.program):
                self._programs.stop_all_but(run.program)
            with self._world.sharing_errors():
                run.program.raise_if_saving_failed()
                outputs = of_a_step(run.program, run.executable, self._run(run))
            was_made: Any = 1
            if self._may_skip:
                was_made = outputs[GRADIENT_NORM].isfinite()
            self._live.adam_steps.count(was_made)
            self._optimizers.note_step()
            self.steps = run.program.updates
            return outputs

    def evaluate(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Every output of the model in `eval()` mode, with no update.

        Those with rows have this rank's, and the others are the whole batch's. If the loss is a mean over labels,
        `label_count` is their number.
        """
        with self._live.in_use():
            run = self._prepared(batch, trains=False)
            with self._world.sharing_errors(), self._live.lent_to(run.program):
                run.program.done = _EVALUATION_DRAWS + self._evaluations
                shards = self._run(run)
                self._evaluations = run.program.done - _EVALUATION_DRAWS
                return of_an_evaluation(run.program, run.executable, shards, run.shaped, run.tensors)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside it the module is whole on every rank, and has its own types, as for `generate`. Writes count."""
        with self._live.gathered():
            yield

    def save(self, folder: FilePath, extra: Any = None, *, keep: int = 2, wait: bool = True) -> None:
        """Adds a checkpoint to a folder that all ranks see. `extra` is rank 0's, and is written with `torch.save`.

        Without `wait`, it returns before the files are written. The checkpoint is whole or absent either way.
        """
        with self._live.synchronized():
            resting = RestingState(self._live.binding)
            saved = {
                "groups": self._optimizers.scheduled(),
                "extra": extra,
                "evaluations": self._evaluations,
                "adam_steps": self._live.adam_steps.by_name(),
                "state": resting.about(),
            }
            self._live.program.save(folder, keep, saved, wait, self._live.unbound_state() | resting.tensors())

    def wait(self) -> None:
        """Until the last checkpoint is written."""
        self._live.program.wait()

    def resume(self, folder: FilePath, trust: bool = False) -> Any:
        """Loads the folder's last checkpoint, whatever its layout. Returns its `extra`, or None if there is none.

        Only with `trust` may that `extra` hold more than `torch.load` takes by default.
        """
        with self._live.synchronized():
            program = self._live.program
            checkpoint = program.last_saved(folder)
            if checkpoint is None:
                return None
            saved = program.checkpoints.extra(checkpoint.path, trust)
            if not (isinstance(saved, dict) and "groups" in saved):
                # An exported program's checkpoint has only the variables.
                saved = {}
            resting = RestingState(self._live.binding)
            about = saved.get("state", {})
            program.restore(checkpoint, self._live.unbound_state(), resting.unmatched(about))
            if saved:
                self._optimizers.restore(saved["groups"])
            self._live.adam_steps.resume(saved.get("adam_steps", {}))
            resting.restore(checkpoint, about, saved.get("adam_steps", {}))
            self._evaluations = saved.get("evaluations", 0)
            self.steps = program.updates
            return saved.get("extra")

    def save_pretrained(self, folder: FilePath, max_shard_size: int | str = "5GB") -> None:
        """Writes what `from_pretrained` loads, or for an adapter what `peft` does."""
        with self._live.synchronized():
            save_pretrained(self._live.binding, self._optimizers.groups, Path(folder), parse_bytes(max_shard_size))

    def copy_to(self, model: Any) -> None:
        """Puts the weights and buffers into a module. A rank that needs no copy gives None.

        The trained module itself becomes whole, as in `gathered`, until the trainer is next used.
        """
        model = _unwrapped(model)
        is_own = model is self._live.model
        if any(self._world.all_gather(is_own)):
            require(is_own or model is None, "some ranks copy to the trained module, and some to another")
            self._live.binding.open(is_wanted=is_own)
            return
        with self._live.synchronized():
            self._live.program.copy_to(model)
