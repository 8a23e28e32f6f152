"""What `parallelize` returns."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import importlib.util
import math
import sys
import tempfile
import uuid
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..analysis.training import LABEL_COUNT
from ..core.diagnostics import PirError, require, warn
from ..core.units import parse_bytes
from ..planning.search.layout import Layout
from ..planning.search.plans import plan_table
from ..planning.search.row_sums import Merging
from .batches import OwnRows, Padding, Shapes
from .compiling import Compiled, Compiler, Settings, Shape, say
from .loading import load_weights
from .optimizers import Optimizers, owner_of
from .pretrained import save_pretrained
from .team import Team, fingerprint

FilePath = str | PathLike[str]


def _merged(name: str, x: Tensor, way: Merging, counts: Tensor | None) -> Tensor:
    """The whole batch's output, from a row for each micro-batch."""
    if len(x) == 1:
        return x[0]
    if way == "sum":
        return x.sum(0)
    if way == "none" and name != "loss":
        warn(f"'{name}' is the mean over the micro-batches, which is not the whole batch's value")
    if way == "mean" or counts is None:
        return x.float().mean(0)
    shares = counts.float() / counts.sum().clamp(min=1e-30)
    return torch.where(shares > 0, x * shares, 0).sum(0)


def _unwrapped(model: Any) -> Any:
    """The step takes the place of `torch.compile` and of DDP, whose forward would wait for the other ranks."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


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
        team: Team,
    ) -> None:
        """`options` are those of the emitted `Program`."""
        model = self._model = _unwrapped(model)
        self._team, self._options = team, options
        self._optimizers = team.together(lambda: Optimizers(model, optimizer))
        self._padding = team.together(lambda: Padding(model, example))
        self._programs: dict[Shape, Any] = {}
        self._merging: dict[Shape, dict[str, Merging]] = {}
        self._has_run = set[Shape]()
        # The program that has made the last update.
        self._current: Any = None
        # Its functions need their file for as long as they may be compiled.
        self._folder = tempfile.TemporaryDirectory(prefix="pir-opt-")
        planned = team.from_first(lambda: self._planned(example, settings))
        self._layout, self._exact, self._pads_rows, self._stays_whole = planned
        layout = self._layout
        self.data_ranks: int = layout.dp
        self.rows: int = settings.global_batch // layout.dp
        own = {key: tuple(x.shape) for key, x in self._padding.tensors.items()}
        sizes = team.from_first(lambda: self._common(own, own))
        shape = self._shape(sizes, layout.micro_batch, self.rows // layout.micro_batch)
        compiled = team.from_first(lambda: self._compiler.compiled(shape))
        self.plan, self.data_rank = compiled.estimates, compiled.data_ranks[team.rank]
        if team.rank == 0:
            say(f"on {settings.cluster.name}:\n{plan_table([self.plan])}")
        self._current = self._started(shape, compiled)
        load_weights(self._current, model, weights, team, options["seed"])
        self._pads_rows &= LABEL_COUNT in self._current.plan.outputs

    def _planned(self, example: Mapping[str, Any], settings: Settings) -> tuple[Layout, list[str], bool, bool]:
        """The search sees the example at a length that every layout's padding could give it."""
        exact, pads_rows = self._padding.exact_kinds(self._model)
        own = {key: tuple(x.shape) for key, x in self._padding.tensors.items()}
        sizes = self._padding.common_shapes(own, own, exact, 2 * math.gcd(settings.devices, 8))
        padded = {key: self._padding.padded(key, example[key], (*own[key][:1], *shape)) for key, shape in sizes.items()}
        self._compiler = Compiler(self._model, {**example, **padded}, self._optimizers.groups(), settings)
        traced = self._compiler.traced
        return self._compiler.layout, exact, pads_rows and not traced.mixes_rows, bool(traced.why_uncut)

    def _common(self, least: Shapes, most: Shapes) -> Shapes:
        layout = self._layout
        multiple = (2 * layout.cp if layout.cp > 1 else 1) * (layout.tp if layout.sp else 1)
        return self._padding.common_shapes(least, most, self._exact, multiple)

    def _shape(self, sizes: Shapes, micro_batch: int, micro_batches: int | None) -> Shape:
        return Shape(tuple(sizes.items()), micro_batch, micro_batches, tuple(self._optimizers.groups().items()))

    def _started(self, shape: Shape, compiled: Compiled) -> Any:
        name = f"program_{uuid.uuid4().hex}"
        path = Path(self._folder.name, f"{name}.py")
        path.write_text(compiled.text, "utf-8")
        spec: Any = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self._merging[shape] = compiled.merging
        program = self._programs[shape] = module.Program(**self._options, like=self._current)
        program.load({name: tensor for name, tensor in compiled.tensors.items() if name in program.unset})
        return program

    def _agreed(self, batch: Mapping[str, Any], trains: bool) -> tuple[Shapes, int, int]:
        """The sizes of all ranks' tensors once they are padded, the rows of a micro-batch, and how many there are."""
        try:
            sizes, error = self._padding.sizes_of(batch), None
            self._optimizers.check()
        except PirError as caught:
            sizes, error = [0] * sum(x.ndim or 1 for x in self._padding.tensors.values()), caught
        (*least, _), (*most, has_failed) = self._team.ranges([*sizes, error is not None])
        if has_failed:
            self._team.together(lambda: require(error is None, error.message if error else ""))
        least, most = self._padding.shapes_from(least, most)
        fewest, rows = (next(shape[0] for shape in shapes.values() if shape) for shapes in (least, most))
        require(rows, "the batch has no rows")
        require(
            not trains or rows <= self.rows, f"a rank has {rows} rows, but its share of the global batch is {self.rows}"
        )
        size = self._layout.micro_batch
        if self._pads_rows:
            return self._common(least, most), size, self.rows // size if trains else -(-rows // size)
        if fewest != rows:
            hint = "give all ranks equally many rows, as with drop_last=True"
            raise PirError("the ranks differ in their rows, and rows of padding would change this loss", hint=hint)
        size = rows if size == self.rows and (rows <= size or self._stays_whole) else math.gcd(rows, size)
        return self._common(least, most), size, rows // size

    def _refuse_other_rows(self, batch: Mapping[str, Any]) -> None:
        """A wrong sampler or seed shows at once, so this waits for the device only once for each program."""
        own = [fingerprint(batch[key]) for key in self._padding.tensors]
        firsts: dict[int, tuple[int, list[int]]] = {}
        for rank, (data_rank, marks) in enumerate(self._team.everyones((self.data_rank, own))):
            first, expected = firsts.setdefault(data_rank, (rank, marks))
            if marks != expected:
                hint = "sample by data_ranks and data_rank, and seed a random collator by data_rank"
                raise PirError(f"ranks {first} and {rank} have one data_rank, but pass different rows", hint=hint)

    def _run(self, batch: Mapping[str, Any], trains: bool) -> dict[str, Tensor]:
        sizes, size, count = self._agreed(batch, trains)
        shape = self._shape(sizes, size, count if trains else None)
        if shape not in self._has_run:
            self._refuse_other_rows(batch)
            self._has_run.add(shape)
        program = self._programs.get(shape) or self._started(
            shape, self._team.from_first(lambda: self._compiler.compiled(shape))
        )
        if program is not self._current:
            program.take_over(self._current)
        feeds: dict[str, Any] = {}
        for key, own in sizes.items():
            x = batch[key]
            parts = self._padding.padded(key, x, (count * size, *own)).split(size) if x.ndim else ()
            feeds[key] = [OwnRows(part, self.data_rank, self.data_ranks) for part in parts] or [x] * count
        if trains:
            self._current = program
            self._set_numbers(program)
        with self._team.sharing_errors():
            outputs = program.gathered(
                program.run({feed.name: feeds[feed.name] for feed in program.plan.feeds.values()}, count), count
            )
        counts = outputs.pop(LABEL_COUNT, None)
        return {name: _merged(name, x, self._merging[shape].get(name, "none"), counts) for name, x in outputs.items()}

    def _set_numbers(self, program: Any) -> None:
        numbers, betas = self._optimizers.numbers(), self._optimizers.cycled_betas()
        for key in program.plan.variables if betas else program.rates:
            name = program.plan.variables[key].name
            # PyTorch corrects Adam's bias as if the present beta had always held.
            beta = (
                betas.get(owner_of(name.removesuffix("_beta1_pow_acc_0")))
                if name.endswith("_beta1_pow_acc_0")
                else None
            )
            number = numbers.get(name) if beta is None else beta ** (program.updates + 1)
            if number is not None and key in program.rank.state:
                program.rank.state[key].fill_(number)

    @property
    def steps(self) -> int:
        """The updates so far."""
        return self._current.updates

    def step(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """One update. Returns the whole batch's `loss`, `grad_norm` before clipping, and the model's other scalars."""
        outputs = self._run(batch, trains=True)
        self._optimizers.note_step()
        return outputs

    def evaluate(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """The model's scalars in `eval()` mode, with no update."""
        return self._run(batch, trains=False)

    def save(self, folder: FilePath, extra: Any = None, *, keep: int = 2, wait: bool = True) -> None:
        """Adds a checkpoint to a folder that all ranks see. `extra` is the first rank's, and is pickled.

        Without `wait`, it returns before the files are written. The checkpoint is whole or absent either way.
        """
        self._current.save(folder, keep, {"groups": self._optimizers.scheduled(), "extra": extra}, wait)

    def wait(self) -> None:
        """Until the last checkpoint is written."""
        self._current.wait()

    def resume(self, folder: FilePath) -> Any:
        """Loads the folder's last checkpoint, whatever its layout. Returns its `extra`, or None if there is none."""
        if not self._current.resume(folder) or not isinstance(saved := self._current.extra, dict):
            return None
        self._optimizers.restore(saved["groups"])
        return saved["extra"]

    def save_pretrained(self, folder: FilePath, max_shard_size: int | str = "5GB") -> None:
        """Writes what `from_pretrained` loads, or for an adapter what `peft` does."""
        trained = self._optimizers.groups().keys()
        save_pretrained(self._current, self._model, trained, Path(folder), parse_bytes(max_shard_size), self._team)

    def copy_to(self, model: Any) -> None:
        """Puts the weights and buffers back into a module. A rank that needs no copy gives None."""
        self._current.copy_to(_unwrapped(model))
