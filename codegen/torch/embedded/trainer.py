"""What the user of an exported program calls."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from .graphs import CapturedStep, Tiles
from .plan import Layout, Plan, Variable
from .rank import Rank


class Trainer:
    """One rank's part of the program. All ranks call each method, with the same arguments."""

    plan: ClassVar[Plan]

    def __init__(
        self, device: str | torch.device = "cpu", seed: int = 0, compile: bool | str = False, cuda_graph: bool = False
    ) -> None:
        """Makes the groups and runs startup. `compile` may name a back end of `torch.compile`."""
        device = torch.device(device)
        if device.type == "cuda":
            index = (
                int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) if device.index is None else device.index
            )
            device = torch.device("cuda", index)
            torch.cuda.set_device(device)
        needs_host = next((stage.needs_host for stage in self.plan.stages if stage.needs_host), None)
        if cuda_graph and (needs_host or device.type != "cuda"):
            raise ValueError(f"a CUDA graph cannot hold {needs_host or 'a step that runs on a CPU'}")
        self.rank = Rank(self.plan, device, seed, compile)
        self.stage = self.rank.stage
        # By the variables that are fed, since those decide what a step copies.
        self.graphs: dict[Any, CapturedStep] | None = {} if cuda_graph else None
        # Counts of micro-batches: in all, and since the last update.
        self.done = self.accumulated = 0
        self.unset = {variable.name for variable in self.plan.variables.values() if not variable.is_set_by_startup}
        self.meshes: dict[Any, Any] = {}
        self.stage.startup(self.rank, {})
        self._note_state()

    def _note_state(self) -> None:
        counted = self.rank.counts_steps
        self.rank.note_powers()
        if self.graphs and counted != self.rank.counts_steps:
            self.graphs.clear()

    def _set(self, name: str, whole: Any) -> None:
        for key, (other, layout, *_) in self.plan.variables.items():
            if other == name and key in self.rank.state:
                is_paired = isinstance(whole, Tensor) and whole.is_complex() and not layout.dtype.is_complex
                given = torch.view_as_real(whole) if is_paired else whole
                self.rank.state[key].copy_(layout.tile(name, given, self.rank.number))
        self.unset.discard(name)

    def load(self, weights: Mapping[str, Any]) -> None:
        """Takes global tensors by name, and keeps this rank's tiles. Masters follow their weights."""
        given = {variable.name for variable in self.plan.variables.values() if variable.name in weights}
        if len(weights) and not given:
            raise KeyError(f"the program has none of these variables, such as '{next(iter(weights))}'")
        for name in sorted(given):
            self._set(name, weights[name])
        self.rank.settable = {
            key for key, v in self.plan.variables.items() if v.name not in given and not given.isdisjoint(v.sources)
        }
        self.stage.derive(self.rank, {})
        self._note_state()

    def load_safetensors(self, path: str | os.PathLike[str]) -> None:
        """From a file, or a folder of them. Each rank reads only its tiles.

        A checkpoint of a base model fits a model with a head, whose names have one more part in front.
        """
        from safetensors import safe_open

        with ExitStack() as stack:
            paths = sorted(Path(path).glob("*.safetensors")) if Path(path).is_dir() else [path]
            files = [stack.enter_context(safe_open(one, "pt")) for one in paths]
            stored = {name: file.get_slice(name) for file in files for name in list(file.keys())}
            names = [variable.name for variable in self.plan.variables.values()]
            if stored.keys().isdisjoint(names):
                stored = {name: stored[short] for name in names if (short := name.partition(".")[2]) in stored}
            if not stored:
                raise KeyError(f"{path} holds none of the program's variables")
            self.load(stored)

    def step(self, feeds: Mapping[str, Any]) -> dict[str, Tensor]:
        """One update. Feeds and outputs are global tensors, whose first axis counts micro-batches."""
        count = self.plan.micro_batches
        for name in self._fed(feeds):
            if len(feeds[name]) != count:
                raise ValueError(f"'{name}' holds {len(feeds[name])} micro-batches, but a step has {count}")
        return self.gathered(self.run(feeds, count), count)

    def gathered(self, tiles: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
        """The global outputs of the last `count` micro-batches. Those of the update come once for each step."""
        updates = -((self.accumulated - count) // self.plan.micro_batches)
        return {
            name: self.rank.whole(layout, tiles.get(name), updates if kind == "update" else count)
            for name, layout, kind, *_ in self.plan.outputs.values()
        }

    def _fed(self, feeds: Mapping[str, Any]) -> set[str]:
        needed = {feed.name for feed in self.plan.feeds.values()}
        lacking = sorted(name for name in needed | self.unset if name not in feeds)
        if lacking:
            raise KeyError(
                f"nothing has loaded or fed {', '.join(lacking[:5])}" + (", and others" if lacking[5:] else "")
            )
        return needed | {variable.name for variable in self.plan.variables.values() if variable.name in feeds}

    @torch.no_grad()
    def run(
        self, feeds: Mapping[str, Any], count: int, report: Callable[[int], None] | None = None
    ) -> dict[str, Tensor]:
        """Any number of micro-batches, with an update after each whole step. Returns this rank's tiles."""
        rank, per_step, fed = self.rank, self.plan.micro_batches, self._fed(feeds)
        variables = tuple(
            key for key, variable in self.plan.variables.items() if variable.name in fed and key in rank.state
        )
        if any(key in variables for entry in self.stage.powers for key in entry[:2]):
            rank.counts_steps = False
        outputs: dict[str, list[Tensor]] = {}
        for first in range(-self.accumulated, count, per_step):

            def tiles(index: int, variable: Variable, first: int = first) -> Tensor:
                name, layout, *_ = variable
                return rank.on_device(layout.tile(name, feeds[name][first + index], rank.number), layout.dtype)

            present = range(max(-first, 0), min(count - first, per_step))
            step = partial(self._step, variables, present, self.done + first)
            if self.graphs is not None and len(present) == per_step:
                step = self.graphs.setdefault(variables, CapturedStep(step))
            for name, own in step(tiles).items():
                outputs.setdefault(name, []).extend(own)
            if report:
                report(min(first + per_step, count))
        self.unset -= fed
        self.done, self.accumulated = self.done + count, (self.accumulated + count) % per_step
        return {name: torch.stack(own) for name, own in outputs.items()}

    def _step(self, variables: Sequence[str], present: range, done: int, tiles: Tiles) -> dict[str, list[Tensor]]:
        """The jobs of those micro-batches. The update reads the last one's tensors."""
        rank, saved = self.rank, dict[int, dict[Any, Any]]()
        jobs = [(job, self.plan.micro_batches - 1 if i is None else i, i is None) for job, i in self.stage.schedule]
        last = {index: position for position, (_, index, _) in enumerate(jobs)}
        rank.outputs = {}
        for position, (job, index, is_update) in enumerate(jobs):
            if index in present:
                rank.micro_batch, rank.inputs = done + index, partial(tiles, index)
                for key in variables if is_update or index not in saved else ():
                    rank.state[key].copy_(rank.inputs(self.plan.variables[key]))
                with record_function(job.__name__.removeprefix("run_")):
                    job(rank, saved.setdefault(index, {}))
                if last[index] == position:
                    del saved[index]
        rank.finish_sends()
        return {name: [own[index] for index in sorted(own)] for name, own in rank.outputs.items()}

    def _whole(self, key: str) -> Tensor:
        tile = self.rank.state.get(key)
        return self.rank.whole(self.plan.variables[key].layout, None if tile is None else tile[None], 1)[0]

    def tensors(self, *kinds: str) -> Iterator[tuple[str, Tensor]]:
        """The global value of each variable of these kinds, one at a time."""
        for key, variable in self.plan.variables.items():
            if variable.kind in kinds and key == variable.name:
                yield key, self._whole(key)

    @torch.no_grad()
    def copy_to(self, module: torch.nn.Module | None) -> None:
        """Puts the weights and buffers back into the model. A rank that needs no copy gives None."""
        targets = dict([*module.named_parameters(), *module.named_buffers()]) if module is not None else {}
        for name, whole in self.tensors("weight", "buffer"):
            if name in targets:
                if targets[name].is_meta:
                    raise ValueError(f"'{name}' is on the meta device, so call to_empty() first")
                is_paired = targets[name].is_complex() and not whole.is_complex()
                targets[name].copy_(torch.view_as_complex(whole) if is_paired else whole)
            elif module is not None and self.plan.variables[name].kind == "weight":
                raise KeyError(f"the module has no weight '{name}'")

    def _distributed(self, layout: Layout, tile: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        placements = [Shard(dim) if isinstance(dim, int) else Replicate() for dim in layout.placements]
        shape, mesh = torch.Size(layout.shape), self.meshes[tuple(layout.ranks), layout.mesh]
        return DTensor.from_local(
            tile, mesh, placements, shape=shape, stride=torch.empty(shape, device="meta").stride()
        )

    def state_dict(self) -> dict[str, Tensor]:
        """For `torch.distributed.checkpoint`: this rank's variables as DTensors, which share their memory."""
        from torch.distributed.device_mesh import DeviceMesh

        if self.accumulated:
            raise RuntimeError("a checkpoint can be made only after an update")
        state = {"@seed": torch.tensor(self.rank.seed), "@micro_batches": torch.tensor(self.done)}
        for key, (name, layout, kind, *_) in self.plan.variables.items():
            if kind == "accumulator":
                continue
            mesh, tile = (tuple(layout.ranks), layout.mesh), self.rank.state.get(key)
            if mesh not in self.meshes and dist.is_initialized():
                processes = torch.tensor([self.rank.processes[rank] for rank in layout.ranks]).view(layout.mesh)
                self.meshes[mesh] = DeviceMesh(self.rank.device.type, processes)
            if any(isinstance(placement, str) for placement in layout.placements):
                whole = self._whole(key)
                tile = None if tile is None else whole[layout.box(self.rank.number)]
            if tile is not None and name not in state:
                state[name] = self._distributed(layout, tile) if dist.is_initialized() else tile
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave, once a checkpoint has been loaded into it."""
        for key, (name, layout, kind, *_) in self.plan.variables.items():
            if key in self.rank.state and kind == "accumulator":
                self.rank.state[key].zero_()
            elif key in self.rank.state:
                tile, own = (
                    state[name].to_local() if hasattr(state[name], "to_local") else state[name],
                    self.rank.state[key],
                )
                if tile.shape != own.shape:
                    raise ValueError(
                        f"'{name}' has another layout, so load the checkpoint into this program's state_dict()"
                    )
                own.copy_(tile)
                for index, reduction in zip(layout.place(self.rank.number), layout.placements):
                    if index and reduction in ("sum", "prod"):
                        own.fill_(reduction == "prod")
        self.rank.seed, self.done, self.accumulated = int(state["@seed"]), int(state["@micro_batches"]), 0
        self.unset.clear()
        self._note_state()

    def save(self, folder: str | os.PathLike[str], keep: int = 2) -> None:
        """Writes a checkpoint into a folder that all ranks see. It counts only once all of it is there."""
        import torch.distributed.checkpoint as checkpoints

        unfinished, is_first = Path(folder, "unfinished"), self.rank.world.index == 0
        if is_first:
            shutil.rmtree(unfinished, ignore_errors=True)
        self._barrier()
        checkpoints.save(self.state_dict(), checkpoint_id=unfinished, no_dist=not dist.is_initialized())
        if is_first:
            earlier = _checkpoints(folder)
            unfinished.rename(Path(folder, f"checkpoint-{int(earlier[-1].name[11:]) + 1 if earlier else 1}"))
            for old in earlier[: max(len(earlier) + 1 - keep, 0)]:
                shutil.rmtree(old.rename(unfinished))
        self._barrier()

    def resume(self, folder: str | os.PathLike[str]) -> bool:
        """Loads the last checkpoint of the folder, whatever its layout. Returns whether there was one."""
        import torch.distributed.checkpoint as checkpoints

        found = _checkpoints(folder)
        if found:
            self.accumulated = 0
            state = self.state_dict()
            checkpoints.load(state, checkpoint_id=found[-1], no_dist=not dist.is_initialized())
            self.load_state_dict(state)
        return bool(found)

    def _barrier(self) -> None:
        self.rank.world.all_reduce(torch.zeros(1, device=self.rank.device), "sum").wait().item()


def _checkpoints(folder: str | os.PathLike[str]) -> list[Path]:
    found = [path for path in Path(folder).glob("checkpoint-*") if path.name[11:].isdecimal()]
    return sorted(found, key=lambda path: int(path.name[11:]))
