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

from ..analysis.sharding.rows import Along
from ..analysis.training import GRADIENT_NORM, LABEL_COUNT
from ..core.diagnostics import PirError, require
from ..core.units import parse_bytes
from ..formats.torch.changing import Changing
from ..planning.search.explaining import plan_table
from ..torch_runtime.program import BaseProgram
from ..torch_runtime.world import World
from .batches import OwnRows, Padding, Request, fingerprint
from .compiling import Compiler, Executable, Settings, length_multiple, say
from .live import LiveModel
from .loading import Loader, local_folder, take_generation_config
from .optimizers import Optimizers
from .outputs import OwnOutputs, merged
from .pretrained import save_pretrained
from .programs import Programs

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
        self._padding = world.together(lambda: Padding(model, example))
        self._padding.exact, self._padding.pads_rows = world.from_rank_0(lambda: self._padding.exact_kinds(model))

        changing = Changing()
        compiler = Compiler(model, self._padding, settings, changing)
        compiler.choice, request, executable = world.from_rank_0(lambda: compiler.first(self._optimizers.groups))
        self._layout = compiler.choice.layout
        assert executable.estimates is not None
        self.plan = executable.estimates
        self.data_rank: int = executable.data_ranks[world.rank]
        self.data_ranks: int = self._layout.dp
        self.rows: int = settings.global_batch // self._layout.dp
        # The updates so far.
        self.steps = 0
        self._evaluations = 0
        self._has_run: set[str] = set()
        if world.leads:
            say(f"on {settings.cluster.name}:\n{plan_table([self.plan])}")

        self._live = LiveModel(model, self._optimizers, world, options["device"])
        self._programs = Programs(compiler, self._live, options)
        self._live.start(self._programs.started(executable, None), loader, options["seed"], changing)
        self._programs.add(request, executable)

    def _loader(self, model: Any, weights: FilePath | None) -> Loader:
        folder = None
        if weights is not None and not self._world.is_dry_run:
            folder = local_folder(weights)
            take_generation_config(model, folder)
        loader = Loader(model, folder)
        loader.restore_constants()
        return loader

    def _agreed(self, batch: Mapping[str, Any], trains: bool) -> Request:
        """The ranks' one exchange before a step: the sizes of their batches, and whether anything has changed."""
        error = None
        try:
            sizes = self._padding.sizes_of(batch)
            findings = self._live.check()
        except PirError as caught:
            error = caught
            sizes = [0] * sum(x.ndim or 1 for x in self._padding.tensors.values())
            findings = self._live.NO_FINDINGS
        least, most = self._world.ranges([error is not None, *findings, *sizes])
        if most[0]:

            def fail() -> None:
                if error is not None:
                    raise error

            self._world.together(fail)
        count = 1 + len(findings)
        self._live.catch_up(findings._make(map(bool, most[1:count])))
        return self._padding.request(least[count:], most[count:], length_multiple(self._layout), trains)

    def _refuse_other_rows(self, batch: Mapping[str, Any]) -> None:
        """A wrong sampler or seed shows at once, so this waits for the device only once for each program."""
        own = [fingerprint(batch[key]) for key in self._padding.tensors]
        firsts: dict[int, tuple[int, list[int]]] = {}
        for rank, (data_rank, marks) in enumerate(self._world.all_gather((self.data_rank, own))):
            first, expected = firsts.setdefault(data_rank, (rank, marks))
            if marks != expected:
                hint = "sample by data_ranks and data_rank, and seed a random collator by data_rank"
                raise PirError(f"ranks {first} and {rank} have one data_rank, but pass different rows", hint=hint)

    def _prepared(self, batch: Mapping[str, Any], trains: bool) -> tuple[Request, Executable, BaseProgram]:
        request = self._agreed(batch, trains)
        executable = self._programs.executable_for(request)
        if executable.key not in self._has_run:
            self._refuse_other_rows(batch)
            self._has_run.add(executable.key)
        return request, executable, self._programs.started(executable, self._live.program)

    def _run(
        self, program: BaseProgram, executable: Executable, request: Request, batch: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        """Returns this rank's shards of the outputs."""
        size, count = executable.cutting.cut(request)
        feeds: dict[str, Any] = {}
        for key, sizes in request.sizes:
            feeds[key] = [batch[key]] * count
            if batch[key].ndim:
                parts = self._padding.padded(key, batch[key], (count * size, *sizes)).split(size)
                feeds[key] = [OwnRows(part, self.data_rank, self.data_ranks) for part in parts]
        for name, number in self._live.numbers(executable.dependence).items():
            feeds[name] = [number] * count
        return program.run({feed.name: feeds[feed.name] for feed in program.plan.feeds.values()}, count)

    def step(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """One update. Returns the whole batch's `loss`, `grad_norm` before clipping, and the model's other scalars."""
        with self._live.in_use():
            request, executable, program = self._prepared(batch, trains=True)
            if self._live.train_with(program):
                self._programs.stop_all_but(program)
            with self._world.sharing_errors():
                program.raise_if_saving_failed()
                shards = self._run(program, executable, request, batch)
                outputs = program.gathered(shards, executable.cut[1])
            counts = outputs.pop(LABEL_COUNT, None)
            outputs = {name: merged(x, executable.merging.get(name, "same"), counts) for name, x in outputs.items()}
            was_made: Any = 1
            if self._may_skip:
                was_made = outputs[GRADIENT_NORM].isfinite()
            self._live.adam_steps.count(was_made)
            self._optimizers.note_step()
            self.steps = program.updates
            return outputs

    def evaluate(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Every output of the model in `eval()` mode, with no update.

        Those with rows have this rank's, and the others are the whole batch's. If the loss is a mean over labels,
        `label_count` is their number.
        """
        with self._live.in_use():
            request, executable, program = self._prepared(batch, trains=False)
            cut = executable.cutting.cut(request)
            with self._world.sharing_errors(), self._live.lent_to(program):
                program.done = _EVALUATION_DRAWS + self._evaluations
                self._evaluations += cut[1]
                shards = self._run(program, executable, request, batch)
                return self._evaluated(program, executable, request, batch, shards)

    def _evaluated(
        self,
        program: BaseProgram,
        executable: Executable,
        request: Request,
        batch: Mapping[str, Any],
        shards: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        cut = executable.cutting.cut(request)
        rows = next(len(batch[key]) for key, x in self._padding.tensors.items() if x.ndim)
        own = OwnOutputs(program.rank, self.data_rank, self.data_ranks, cut, rows)
        shardings = {output.name: output.layout for output in program.plan.outputs.values()}
        outputs: dict[str, Tensor] = {}
        counts = None
        if LABEL_COUNT in shardings:
            counts = program.rank.whole(shardings.pop(LABEL_COUNT), shards.get(LABEL_COUNT), cut[1])
        for name, sharding in shardings.items():
            way = executable.merging.get(name, "same")
            lengths = executable.lengths.get(name, {})
            added = {dim: dict(request.sizes)[key][0] - batch[key].shape[1] for dim, key in lengths.items()}
            if executable.is_per_rank and sharding.shape:
                outputs[name] = own.of_one_piece(sharding, shards.get(name), 0).flatten(0, 1)
            elif isinstance(way, Along):
                outputs[name] = own.with_rows(sharding, shards.get(name), way, added)
                continue
            else:
                outputs[name] = merged(program.rank.whole(sharding, shards.get(name), cut[1]), way, counts)
            for dim, count in added.items():
                outputs[name] = outputs[name].narrow(dim, 0, outputs[name].shape[dim] - count)
        # Otherwise the loss divides by something that the batch only passes in.
        if counts is not None and executable.merging.get("loss") in ("weighted", "none"):
            outputs[LABEL_COUNT] = counts.sum()
        return outputs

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
            saved = {
                "groups": self._optimizers.scheduled(),
                "extra": extra,
                "evaluations": self._evaluations,
                "adam_steps": self._live.adam_steps.by_name(),
            }
            self._live.program.save(folder, keep, saved, wait, self._live.unbound_state())

    def wait(self) -> None:
        """Until the last checkpoint is written."""
        self._live.program.wait()

    def resume(self, folder: FilePath, trust: bool = False) -> Any:
        """Loads the folder's last checkpoint, whatever its layout. Returns its `extra`, or None if there is none.

        Only with `trust` may that `extra` hold more than `torch.load` takes by default.
        """
        with self._live.synchronized():
            program = self._live.program
            if not program.resume(folder, trust, self._live.unbound_state()):
                return None
            # An exported program's checkpoint has only the variables.
            saved: Any = {}
            if isinstance(program.extra, dict) and "groups" in program.extra:
                saved = program.extra
                self._optimizers.restore(saved["groups"])
            self._live.adam_steps.resume(saved.get("adam_steps", {}))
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
