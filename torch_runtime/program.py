"""How every emitted `Program` runs its step."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import importlib.util
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .collectives import scope
from .graphs import CapturedStep, Feeding, Outputs
from .manifest import Variable, listed, shape_of
from .rank import Rank
from .state import ProgramState


def program_in(path: Path) -> type[BaseProgram]:
    """The class `Program` of an emitted file. `torch.compile` needs its functions to be in a module of their own."""
    spec: Any = importlib.util.spec_from_file_location(f"program_{uuid.uuid4().hex}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Program


def _own_device(given: str | torch.device) -> torch.device:
    device = torch.device(given)
    if device.type != "cuda":
        return device
    if device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    torch.cuda.set_device(device)
    return device


class BaseProgram(ProgramState):
    """One rank's part of the program. All ranks call each method, with the same arguments."""

    def __init__(
        self,
        device: str | torch.device = "cpu",
        seed: int = 0,
        compile: bool | str = False,
        cuda_graph: bool = False,
        like: BaseProgram | None = None,
    ) -> None:
        """Makes the groups and runs startup. `compile` may name a back end of `torch.compile`.

        `like` is another program for the same model. The two share the variables that they place alike.
        """
        device = _own_device(device)
        needs_host = next((stage.needs_host for stage in self.plan.stages if stage.needs_host), None)
        if cuda_graph and (needs_host or device.type != "cuda"):
            what = needs_host or "a step that runs on a CPU"
            if what in ("pir.fetch", "pir.offload"):
                what += ", which offloading needs"
            raise ValueError(f"a CUDA graph cannot hold {what}")
        if cuda_graph and self.plan.symbols:
            raise ValueError("a CUDA graph needs fixed sizes")
        pool: Any = WeakValueDictionary()
        if like is not None:
            pool = like.rank.memory.pool
        # The captured steps, by the variables that are fed, since those decide what a step copies.
        self.graphs: dict[Any, CapturedStep] | None = None
        if cuda_graph:
            self.graphs = {}
        super().__init__(Rank(self.plan, device, seed, compile, pool))
        for key, shard in self.rank.state.items():
            if self.plan.variables[key].kind == "gradient":
                self.rank.state[key] = shard.new_empty(0)

    def note_state(self) -> None:
        counted_steps = self.rank.counts_steps
        super().note_state()
        if self.graphs and counted_steps != self.rank.counts_steps:
            self.graphs.clear()

    def step(self, feeds: Mapping[str, Any]) -> dict[str, Tensor]:
        """One update. Feeds and outputs are global tensors, whose first axis counts micro-batches."""
        count = self.plan.micro_batches
        for name in self._fed(feeds):
            if len(feeds[name]) != count:
                raise ValueError(f"'{name}' holds {len(feeds[name])} micro-batches, but a step has {count}")
        return self.gathered(self.run(feeds, count), count)

    def gathered(self, shards: Mapping[str, Tensor], count: int, unread: Collection[str] = ()) -> dict[str, Tensor]:
        """The global outputs of the last `count` micro-batches. Those of the update come once for each step."""
        counts = {"micro-batch": count, "update": -((self.accumulated - count) // self.plan.micro_batches)}
        return {
            output.name: self.rank.whole(output.layout, shards.get(output.name), counts[output.kind])
            for output in self.plan.outputs.values()
            if output.name not in unread
        }

    def _fed(self, feeds: Mapping[str, Any]) -> set[str]:
        """The names of the inputs, and of the variables that are fed."""
        needed = {feed.name for feed in self.plan.feeds.values()}
        if lacking := sorted(name for name in needed | self.unset if name not in feeds):
            raise KeyError(f"nothing has loaded or fed {listed(lacking)}")
        fed = needed | {name for name in feeds if name in self._keys}
        if unread := [name for name in feeds if name not in fed]:
            warnings.warn(f"the program does not read {listed(unread)}", stacklevel=3)
        return fed

    @torch.no_grad()
    def run(
        self,
        feeds: Mapping[str, Any],
        count: int,
        report: Callable[[int], None] | None = None,
    ) -> dict[str, Tensor]:
        """Any number of micro-batches, with an update after each whole step. Returns this rank's shards."""
        rank = self.rank
        per_step = self.plan.micro_batches
        fed = self._fed(feeds)
        variables = tuple(key for name in sorted(fed) for key in self._keys.get(name, ()) if key in rank.state)
        if variables and any(key in variables for entry in rank.stage.powers for key in entry[:2]):
            rank.counts_steps = False

        outputs: Outputs = {}
        # The first step may have begun in an earlier call, and the last may end in a later one.
        for first in range(-self.accumulated, count, per_step):
            present = range(max(-first, 0), min(count - first, per_step))
            step = partial(
                self._step,
                variables,
                present,
                self.done + self.skipped_draws + first,
                {index: self._sizes_in(feeds, first + index) for index in present},
            )
            if self.graphs is not None and len(present) == per_step:
                step = self.graphs.setdefault(variables, CapturedStep(step))
            for name, shards in step(partial(self._shard_of, feeds, first)).items():
                outputs.setdefault(name, []).extend(shards)
            if report:
                report(min(first + per_step, count))
        self.unset -= fed
        self.updates += (self.accumulated + count) // per_step
        self.accumulated = (self.accumulated + count) % per_step
        self.rows += count * self.rows_in_micro_batch
        self.done += count
        return {name: torch.stack(shards) for name, shards in outputs.items()}

    def _shard_of(self, feeds: Mapping[str, Any], first: int, index: int, variable: Variable) -> Tensor:
        rank = self.rank
        shard = variable.layout.at(rank).shard(variable.name, feeds[variable.name][first + index], rank.number)
        return rank.on_device(shard, variable.layout.dtype)

    @torch.no_grad()
    def run_job(self, number: int, feeds: Mapping[str, Any], saved: dict[Any, Any], draw: int) -> dict[str, Tensor]:
        """One job of a step that has one micro-batch, for a caller that keeps what the jobs hand on in `saved`."""
        rank = self.rank
        job, _ = rank.stage.schedule[number]
        rank.sizes = self._sizes_in(feeds, 0)
        rank.is_first = True
        rank.is_last = True
        rank.draw = draw
        rank.shard_of_feed = partial(self._shard_of, feeds, 0, 0)
        rank.outputs = {}
        with scope(job.__name__.removeprefix("run_")):
            job(rank, saved)
        rank.finish_sends()
        outputs = {name: shards[0] for name, shards in rank.outputs.items()}
        rank.outputs = {}
        return outputs

    @contextmanager
    def handing_over(self) -> Iterator[dict[str, Tensor]]:
        """Gives the gradients new memory, which is the caller's afterwards. It yields this rank's, by their keys."""
        state = self.rank.state
        shards: dict[str, Tensor] = {}
        for key, variable in self.plan.variables.items():
            if variable.kind == "gradient" and key in state:
                shards[key] = state[key].new_empty(variable.layout.shard_shape(self.rank.number))
        state.update(shards)
        try:
            yield shards
        finally:
            state.update((key, shard.new_empty(0)) for key, shard in shards.items())

    def _sizes_in(self, feeds: Mapping[str, Any], index: int) -> dict[str, int]:
        return {name: source.value(shape_of(feeds[source.feed][index])) for name, source in self.plan.symbols.items()}

    def _step(
        self,
        fed_variables: Sequence[str],
        present: range,
        first_draw: int,
        sizes: Mapping[int, Mapping[str, int]],
        feeding: Feeding,
    ) -> Outputs:
        """Runs the jobs of those micro-batches. The update counts as a job of the last one, whose tensors it reads."""
        rank = self.rank
        last = self.plan.micro_batches - 1
        jobs = [(job, last if index is None else index, index is None) for job, index in rank.stage.schedule]
        last_position = {index: position for position, (_, index, _) in enumerate(jobs)}
        feeds_weights = any(self.plan.variables[key].kind == "weight" for key in fed_variables)
        saved: dict[int, dict[Any, Any]] = {}
        rank.outputs = {}
        for position, (job, index, is_update) in enumerate(jobs):
            if index not in present:
                continue
            rank.micro_batch = index
            rank.sizes = sizes[index]
            rank.is_first = index == present[0] or feeds_weights
            rank.is_last = index == last
            rank.draw = first_draw + index
            rank.shard_of_feed = partial(feeding, index)
            if is_update or index not in saved:
                for key in fed_variables:
                    rank.state[key].copy_(feeding(index, self.plan.variables[key]))
            with scope(job.__name__.removeprefix("run_")):
                job(rank, saved.setdefault(index, {}))
            if position == last_position[index]:
                del saved[index]
        rank.finish_sends()
        return {name: [shards[index] for index in sorted(shards)] for name, shards in rank.outputs.items()}
