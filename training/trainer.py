"""What `parallelize` returns."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..analysis.training import GRADIENT_NORM
from ..core.diagnostics import PirError, require
from ..core.units import parse_bytes
from ..torch_runtime.program import BaseProgram
from ..torch_runtime.world import World
from .batches import BatchForm, fingerprint
from .compiling import Compiler
from .gradients import gradients_of
from .optimizers import ForeignOptimizers, Optimizers
from .outputs import of_a_step, of_an_evaluation
from .pretrained import save_pretrained
from .resting import state_outside
from .runner import Run, Runner, unwrapped
from .settings import Settings

FilePath = str | PathLike[str]
# An evaluation counts its random draws from here, where no step will come.
_EVALUATION_DRAWS = 1 << 48


class Trainer(Runner):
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
        model = unwrapped(model)
        super().__init__(model, world)
        self._may_skip = settings.skip_nonfinite or settings.dtype == torch.float16
        self._scales_loss = settings.dtype == torch.float16
        kind = Optimizers
        if settings.hands_over:
            kind = ForeignOptimizers
        self._optimizers = world.together(lambda: kind(model, optimizer))
        form = world.together(lambda: BatchForm(example))
        self._compiler = Compiler(model, form, settings, self._changing)
        self.plan, executable = self._start(self._compiler, self._optimizers, weights, options, True, example)
        layout = self._compiler.choice.layout
        self.data_rank: int = executable.data_ranks[world.rank]
        self.data_ranks: int = layout.dp
        self.rows: int = settings.global_batch // layout.dp
        # The updates so far.
        self.steps = 0
        self._evaluations = 0
        self._has_run: set[str] = set()

    def _refuse_other_rows(self, tensors: Mapping[str, Tensor]) -> None:
        """A wrong sampler or seed shows at once, so this waits for the device only once for each program."""
        own = list(map(fingerprint, tensors.values()))
        firsts: dict[int, tuple[int, list[int]]] = {}
        for rank, (data_rank, marks) in enumerate(self._world.all_gather((self.data_rank, own))):
            first, expected = firsts.setdefault(data_rank, (rank, marks))
            if marks != expected:
                hint = "sample by data_ranks and data_rank, and seed a random collator by data_rank"
                raise PirError(f"ranks {first} and {rank} have one data_rank, but pass different rows", hint=hint)

    def _prepared(self, batch: Mapping[str, Any], trains: bool) -> Run:
        run = self._run_for(self._compiler, batch, trains)
        if run.executable.key not in self._has_run:
            self._refuse_other_rows(run.tensors)
            self._has_run.add(run.executable.key)
        return run

    def _run(self, run: Run) -> dict[str, Tensor]:
        """Returns this rank's shards of the outputs."""
        program, executable, shaped, *_ = run
        _, count = shaped.cut
        may_deal = executable.is_row_wise and shaped.is_uniform and count * self.data_ranks > 1
        program.rank.anomaly = None
        return program.run(self._feeds(run, shaped.pad(run.tensors), shaped.cut, may_deal), count)

    def _update_outside(self, program: BaseProgram, shards: Mapping[str, Tensor], norm: Tensor) -> None:
        """The optimizers find the gradients in `.grad`, for as long as their `step` takes."""
        assert isinstance(self._optimizers, ForeignOptimizers)
        if self._may_skip and not norm.isfinite():
            return
        gradients = gradients_of(self._live.binding, program, shards)
        try:
            for weight, gradient in gradients:
                weight.grad = gradient
            self._optimizers.step()
        finally:
            for weight, _ in gradients:
                weight.grad = None

    def step(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """One update. Returns the whole batch's `loss`, `grad_norm` before clipping, and the model's other scalars."""
        with self._live.in_use():
            run = self._prepared(batch, trains=True)
            self._train_with(run.program)
            with self._world.sharing_errors(), run.program.handing_over() as gradients:
                run.program.raise_if_saving_failed()
                outputs = of_a_step(run.program, run.executable, self._run(run))
            if self._live.finds_anomalies and not self._scales_loss:
                # Such a program skips the update only for gradients that are not finite.
                self._raise_anomaly(run.program.rank.anomaly, [outputs[GRADIENT_NORM]])
            if self._optimizers.hands_over:
                self._update_outside(run.program, gradients, outputs[GRADIENT_NORM])
            was_made: Any = 1
            if self._may_skip:
                was_made = outputs[GRADIENT_NORM].isfinite()
            self._live.adam_steps.count(was_made)
            self._optimizers.note_step()
            self.steps = run.program.updates
            return outputs

    # The trace and the program's state need tensors that count their writes.
    @torch.inference_mode(False)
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
            resting = state_outside(self._live.binding)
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
            resting = state_outside(self._live.binding)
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
        model = unwrapped(model)
        is_own = model is self._live.model
        if any(self._world.all_gather(is_own)):
            require(is_own or model is None, "some ranks copy to the trained module, and some to another")
            self._live.binding.open(is_wanted=is_own)
            return
        with self._live.synchronized():
            self._live.program.copy_to(model)
