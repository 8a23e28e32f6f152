"""What the user of an exported program calls."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from .checkpoints import Checkpoints, local_part
from .collectives import scope
from .graphs import CapturedStep, Tiles
from .plan import Layout, Plan, Variable
from .rank import Rank
from .weights import Lookup, listed, opened_safetensors, put_part


class Trainer:
    """One rank's part of the program. All ranks call each method, with the same arguments."""

    plan: ClassVar[Plan]

    def __init__(
        self,
        device: str | torch.device = "cpu",
        seed: int = 0,
        compile: bool | str = False,
        cuda_graph: bool = False,
        like: Trainer | None = None,
    ) -> None:
        """Makes the groups and runs startup. `compile` may name a back end of `torch.compile`.

        `like` is a program for the same model and layout, but for other shapes. The two then share their variables.
        """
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
        self.rank = Rank(self.plan, device, seed, compile, like and like.rank)
        self.stage = self.rank.stage
        # By the variables that are fed, since those decide what a step copies.
        self.graphs: dict[Any, CapturedStep] | None = {} if cuda_graph else None
        # Counts of micro-batches: in all, and since the last update.
        self.done = self.accumulated = 0
        # The updates so far, and the rows of the feeds that they and `accumulated` have taken.
        self.updates = self.rows = 0
        self.checkpoints: Checkpoints | None = None
        # What the checkpoint that was resumed held besides the variables.
        self.extra: Any = None
        self.unset = {variable.name for variable in self.plan.variables.values() if not variable.is_set_by_startup}
        self.meshes: dict[Any, Any] = {}
        self.rates = [key for key, variable in self.plan.variables.items() if variable.kind == "rate"]
        self.stage.startup(self.rank, {})
        self._note_state()
        if like is not None:
            self.take_over(like)

    @property
    def rows_in_micro_batch(self) -> int:
        return next((feed.layout.shape[0] for feed in self.plan.feeds.values() if feed.layout.shape), 1)

    @torch.no_grad()
    def take_over(self, other: Trainer) -> None:
        """Goes on where a program that it is `like` has stopped. Only what they could not share is copied."""
        theirs = {(v.name, v.layout): other.rank.state.get(key) for key, v in other.plan.variables.items()}
        names = {v.name for v in other.plan.variables.values() if v.kind not in ("constant", "accumulator")}
        for key, (name, layout, *_) in self.plan.variables.items():
            if name not in names:
                continue
            if (name, layout) not in theirs:
                raise ValueError(f"the two programs place '{name}' differently")
            if (tile := theirs[name, layout]) is not None and tile.data_ptr() != self.rank.state[key].data_ptr():
                self.rank.state[key].copy_(tile)
            self.unset -= {name} - other.unset
        self.done, self.updates, self.rows = other.done, other.updates, other.rows
        self.rank.seed, self.rank.counts_steps = other.rank.seed, other.rank.counts_steps
        self.checkpoints, self.meshes = other.checkpoints, other.meshes

    def _note_state(self) -> None:
        counted = self.rank.counts_steps
        self.rank.note_powers()
        if self.graphs and counted != self.rank.counts_steps:
            self.graphs.clear()

    @torch.no_grad()
    def _set(self, given: Mapping[str, Any], rounds: bool) -> None:
        masters = {} if rounds else {master: given[name] for name, master in self.plan.masters.items() if name in given}
        given = {**masters, **given}
        for key, (name, layout, *_) in self.plan.variables.items():
            if name in given and key in self.rank.state:
                whole = given[name]
                is_paired = isinstance(whole, Tensor) and whole.is_complex() and not layout.dtype.is_complex
                self.rank.state[key].copy_(
                    layout.tile(name, torch.view_as_real(whole) if is_paired else whole, self.rank.number)
                )
        self.unset -= given.keys()
        variables = self.plan.variables.items()
        self.rank.settable = {
            key for key, v in variables if v.name not in given and not given.keys().isdisjoint(v.sources)
        }
        self.stage.derive(self.rank, {})
        self._note_state()

    def _lacking(self, given: Collection[str]) -> list[str]:
        needed = (
            v.name
            for v in self.plan.variables.values()
            if v.kind == "weight" or (v.kind == "buffer" and v.name in self.unset)
        )
        return [name for name in dict.fromkeys(needed) if name not in given]

    def load(self, weights: Mapping[str, Any], strict: bool = False, rounds: bool = True) -> list[str]:
        """Takes global tensors by name, and keeps this rank's tiles. Returns the weights and buffers that they lack.

        A master follows its 16-bit weight, or without `rounds` takes the tensor as it is given.
        """
        given = Lookup(self.plan, weights).variables(is_file=False)
        if len(weights) and not given:
            raise KeyError(f"the program has none of these variables, such as '{next(iter(weights))}'")
        if (lacking := self._lacking(given)) and strict:
            raise KeyError(f"the tensors lack {listed(lacking)}")
        self._set(given, rounds)
        return lacking

    def load_safetensors(self, path: str | os.PathLike[str], strict: bool = True, rounds: bool = True) -> list[str]:
        """As `load`, from a file or a folder of them. Each rank reads only its tiles."""
        with ExitStack() as stack:
            stored = opened_safetensors(Path(path), stack)
            lookup = Lookup(self.plan, stored)
            given = lookup.variables(is_file=True)
            if not given:
                raise KeyError(f"{path} holds none of the program's variables")
            lookup.refuse_quantized()
            for name, tensor in given.items():
                is_packed = hasattr(tensor, "get_dtype") and tensor.get_dtype()[0] in "IU"
                if is_packed and self.plan.variables[name].layout.dtype.is_floating_point:
                    raise ValueError(f"'{name}' is stored as {tensor.get_dtype()}, so dequantize the checkpoint first")
            if (lacking := self._lacking(given)) and strict:
                raise KeyError(f"{path} lacks {listed(lacking)}; pass strict=False to load a part")
            self._set(given, rounds)
        return lacking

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
            raise KeyError(f"nothing has loaded or fed {listed(lacking)}")
        fed = needed | {variable.name for variable in self.plan.variables.values() if variable.name in feeds}
        if unread := [name for name in feeds if name not in fed]:
            warnings.warn(f"the program does not read {listed(unread)}", stacklevel=3)
        return fed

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
        self.updates += (self.accumulated + count) // per_step
        self.rows += count * self.rows_in_micro_batch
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
                rank.is_last = index == self.plan.micro_batches - 1
                for key in variables if is_update or index not in saved else ():
                    rank.state[key].copy_(rank.inputs(self.plan.variables[key]))
                with scope(job.__name__.removeprefix("run_")):
                    job(rank, saved.setdefault(index, {}))
                if last[index] == position:
                    del saved[index]
        rank.finish_sends()
        return {name: [own[index] for index in sorted(own)] for name, own in rank.outputs.items()}

    def whole(self, key: str) -> Tensor:
        """A variable's global value. It takes no more memory than that."""
        tile = self.rank.state.get(key)
        return self.rank.whole(self.plan.variables[key].layout, None if tile is None else tile[None], 1)[0]

    def tensors(self, *kinds: str) -> Iterator[tuple[str, Tensor]]:
        """The global value of each variable of these kinds, one at a time."""
        for key, variable in self.plan.variables.items():
            if {"rate": "state", "constant": "buffer"}.get(
                variable.kind, variable.kind
            ) in kinds and key == variable.name:
                yield key, self.whole(key)

    def trained(self, *kinds: str) -> Iterator[tuple[str, Tensor]]:
        """As `tensors`, but a weight that has a master comes from that."""
        for key, variable in self.plan.variables.items():
            if variable.kind in kinds and key == variable.name:
                yield key, self.whole(self.plan.masters.get(key, key))

    @torch.no_grad()
    def copy_to(self, module: torch.nn.Module | None) -> None:
        """Puts the weights and buffers back into the model. A rank that needs no copy gives None."""
        targets = dict([*module.named_parameters(), *module.named_buffers()]) if module is not None else {}
        for name, whole in self.trained("weight", "buffer"):
            owner = name if name in targets else name.rpartition(":")[0]
            if owner in targets and targets[owner].is_meta:
                raise ValueError(f"'{owner}' is on the meta device, so call to_empty() first")
            if owner in targets and owner != name:
                put_part(self.plan, name, whole, targets[owner])
            elif owner in targets:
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
            if kind == "accumulator" or (kind == "constant" and self.plan.variables[key].is_set_by_startup):
                continue
            mesh, tile = (tuple(layout.ranks), layout.mesh), self.rank.state.get(key)
            if mesh not in self.meshes and dist.is_initialized():
                processes = torch.tensor([self.rank.processes[rank] for rank in layout.ranks]).view(layout.mesh)
                self.meshes[mesh] = DeviceMesh(self.rank.device.type, processes)
            if any(isinstance(placement, str) for placement in layout.placements):
                whole = self.whole(key)
                tile = None if tile is None else whole[layout.box(self.rank.number)]
            if tile is not None and name not in state:
                state[name] = self._distributed(layout, tile) if dist.is_initialized() else tile
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave, once a checkpoint has been loaded into it."""
        for key, (name, layout, kind, *_) in self.plan.variables.items():
            if key in self.rank.state and kind == "accumulator":
                self.rank.state[key].zero_()
            elif key in self.rank.state and (name in state or kind not in ("constant", "rate")):
                tile, own = local_part(state[name]), self.rank.state[key]
                if tile.shape != own.shape:
                    raise ValueError(
                        f"'{name}' has another layout, so load the checkpoint into this program's state_dict()"
                    )
                own.copy_(tile)
                for index, reduction in zip(layout.place(self.rank.number), layout.placements):
                    if index and reduction in ("sum", "prod"):
                        own.fill_(reduction == "prod")
        self.rank.seed, self.done, self.accumulated = int(state["@seed"]), int(state["@micro_batches"]), 0
        self.updates, self.rows = self.done // self.plan.micro_batches, self.done * self.rows_in_micro_batch
        self.unset &= {v.name for v in self.plan.variables.values() if v.kind == "constant" and v.name not in state}
        self._note_state()

    def _checkpoints(self) -> Checkpoints:
        self.checkpoints = self.checkpoints or Checkpoints()
        return self.checkpoints

    def _names(self, *kinds: str) -> list[str]:
        return list(dict.fromkeys(v.name for v in self.plan.variables.values() if v.kind in kinds))

    def save(self, folder: str | os.PathLike[str], keep: int = 2, extra: Any = None, wait: bool = True) -> None:
        """Writes a checkpoint into a folder that all ranks see. It counts only once all of it is there.

        Without `wait`, it returns once the variables are copied, and the next `save` or `resume` waits for the files.
        """
        about = {"updates": self.updates, "rows": self.rows, "trained": self._names("weight", "state")}
        self._checkpoints().save(Path(folder), self.state_dict(), about, extra, keep, wait)

    def wait(self) -> None:
        """Until the last checkpoint is written."""
        self._checkpoints().wait()

    def resume(self, folder: str | os.PathLike[str]) -> bool:
        """Loads a checkpoint, or the last one of a folder, whatever its layout. Returns whether there was one."""
        checkpoints = self._checkpoints()
        path = checkpoints.latest(Path(folder))
        if path is None:
            return False
        about, shapes = checkpoints.contents(path)
        wanted = {v.name: v for v in self.plan.variables.values() if v.kind != "accumulator"}
        # The rate is this program's, where it has one, and so are the constants.
        own = {name for name, v in wanted.items() if v.kind in ("rate", "constant") and name not in self.unset}
        faults = [f"it lacks '{name}'" for name in wanted if name not in shapes and name not in own]
        faults += [
            f"its '{name}' has another shape"
            for name, v in wanted.items()
            if name not in own and shapes.get(name, v.layout.shape) != v.layout.shape
        ]
        if self._names("rate"):
            faults += [f"the program lacks its '{name}'" for name in about.get("trained", ()) if name not in wanted]
        if faults:
            raise ValueError(f"{path} is of another model, optimizer or precision: {listed(faults)}")
        self.accumulated = 0
        state = {name: tensor for name, tensor in self.state_dict().items() if name not in own}
        self.extra = checkpoints.load(path, state)
        self.load_state_dict(state)
        if about:
            self.updates, self.rows = about["updates"], about["rows"]
            self.done = -(-self.rows // self.rows_in_micro_batch)
        return True
