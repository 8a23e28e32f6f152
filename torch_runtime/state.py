"""The variables of an emitted program: loading, reading, saving and resuming them."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from .manifest import Manifest, listed
from .rank import Rank
from .resuming import Saved, find_sources, other_name, unused_tensors, without
from .weights import Lookup, opened_safetensors

if TYPE_CHECKING:
    from .checkpoints import Checkpoints

FilePath = str | os.PathLike[str]
Tensors = Mapping[str, Tensor]
_NONE: Tensors = {}


def _named_apart(others: Tensors) -> dict[str, Tensor]:
    return {other_name(name): tensor for name, tensor in others.items()}


class ProgramState:
    """One rank's shards of the variables, and how far the run has come. All ranks call each method alike."""

    plan: ClassVar[Manifest]

    def __init__(self, rank: Rank) -> None:
        """Runs startup."""
        self.rank = rank
        # The micro-batches so far, and those since the last update.
        self.done = 0
        self.accumulated = 0
        # The updates so far, and the rows of the feeds that they and `accumulated` have taken.
        self.updates = 0
        self.rows = 0
        # This and `done` give a micro-batch the number that seeds it. After a resume with larger micro-batches there
        # are fewer done, but no number may come twice.
        self.skipped_draws = 0
        # What the checkpoint that was resumed held besides the variables.
        self.extra: Any = None
        self.unset: set[str] = {
            variable.name for variable in self.plan.variables.values() if not variable.is_set_by_startup
        }
        self.rates = self.plan.names("rate")
        self._checkpoints: Checkpoints | None = None
        self._keys: dict[str, list[str]] = {}
        for key, variable in self.plan.variables.items():
            self._keys.setdefault(variable.name, []).append(key)
        self.rank.stage.startup(self.rank, {})
        self.note_state()

    @property
    def rows_in_micro_batch(self) -> int:
        return next((feed.layout.shape[0] for feed in self.plan.feeds.values() if feed.layout.shape), 1)

    def note_state(self) -> None:
        """To be called after a write to the optimizer's state."""
        self.rank.note_powers()

    def own_key(self, name: str) -> str:
        """Several stages may declare a variable. This is the key of the rank's own copy, if it has one."""
        return next((key for key in self._keys[name] if key in self.rank.state), name)

    def whole(self, name: str) -> Tensor:
        """A variable's global value. It takes no more memory than that, and may be the variable itself."""
        shards = None
        if name in self.rank.state:
            shards = self.rank.state[name][None]
        return self.rank.whole(self.plan.variables[name].layout, shards, 1)[0]

    @torch.no_grad()
    def write(self, name: str, whole: Any) -> None:
        """Keeps the rank's shard of a variable's global value."""
        for key in self._keys[name]:
            if key in self.rank.state:
                self.rank.state[key].copy_(self.plan.variables[key].layout.shard(name, whole, self.rank.number))
        self.unset.discard(name)

    @torch.no_grad()
    def take_variables(self, other: ProgramState, names: Collection[str]) -> None:
        """Gives these variables the values that they have in another program. Shared memory is not copied."""
        for name in names:
            shardings = [self.plan.variables[key].layout for key in self._keys[name]]
            if shardings != [other.plan.variables[key].layout for key in other._keys[name]]:
                self.write(name, other.whole(name))
                continue
            own = self.rank.state.get(self.own_key(name))
            if own is not None and own.data_ptr() != (theirs := other.rank.state[other.own_key(name)]).data_ptr():
                own.copy_(theirs)
            self.unset.discard(name)

    def take_position(self, other: ProgramState) -> None:
        """Goes on counting, and saving, where another program has stopped."""
        self.done = other.done
        self.updates = other.updates
        self.rows = other.rows
        self.skipped_draws = other.skipped_draws
        self.rank.seed = other.rank.seed
        self._checkpoints = other._checkpoints

    @torch.no_grad()
    def _set(self, given: Mapping[str, Any], rounds: bool) -> None:
        values = dict(given)
        if not rounds:
            values = {master: given[name] for name, master in self.plan.masters.items() if name in given} | values
        for name, whole in values.items():
            is_complex = isinstance(whole, Tensor) and whole.is_complex()
            if is_complex and not self.plan.variables[name].layout.dtype.is_complex:
                whole = torch.view_as_real(whole)
            self.write(name, whole)
        self.rank.settable = {
            key
            for key, variable in self.plan.variables.items()
            if variable.name not in values and not values.keys().isdisjoint(variable.sources)
        }
        self.rank.stage.derive(self.rank, {})
        self.note_state()

    def _lacking(self, given: Collection[str]) -> list[str]:
        needed = [*self.plan.names("weight"), *(name for name in self.plan.names("buffer") if name in self.unset)]
        return [name for name in needed if name not in given]

    def load(self, weights: Mapping[str, Any], strict: bool = False, rounds: bool = True) -> list[str]:
        """Takes global tensors by name, and keeps this rank's shards. Returns the weights and buffers that they lack.

        A master follows its 16-bit weight, or without `rounds` takes the tensor as it is given.
        """
        given = Lookup(self.plan, weights).variables(is_file=False)
        if len(weights) and not given:
            raise KeyError(f"the program has none of these variables, such as '{next(iter(weights))}'")
        lacking = self._lacking(given)
        if lacking and strict:
            raise KeyError(f"the tensors lack {listed(lacking)}")
        self._set(given, rounds)
        return lacking

    def load_safetensors(
        self, path: FilePath, strict: bool = True, rounds: bool = True, only: Collection[str] | None = None
    ) -> list[str]:
        """As `load`, from a file or a folder of them. Each rank reads only its shards. `only` limits the variables."""
        with ExitStack() as stack:
            lookup = Lookup(self.plan, opened_safetensors(Path(path), stack), only)
            given = lookup.variables(is_file=True)
            if not given:
                raise KeyError(f"{path} holds none of the program's variables")
            lookup.refuse_quantized(given)
            lacking = self._lacking(given)
            if lacking and strict:
                raise KeyError(f"{path} lacks {listed(lacking)}; pass strict=False to load a part")
            self._set(given, rounds)
        return lacking

    def tensors(self, *kinds: str) -> Iterator[tuple[str, Tensor]]:
        """The global value of each variable of these kinds, one at a time."""
        also = {"state": "rate", "buffer": "constant"}
        for name in self.plan.names(*kinds, *(also[kind] for kind in kinds if kind in also)):
            yield name, self.whole(name)

    def trained(self, *kinds: str) -> Iterator[tuple[str, Tensor]]:
        """As `tensors`, but a weight that has a master comes from that."""
        for name in self.plan.names(*kinds):
            yield name, self.whole(self.plan.masters.get(name, name))

    @torch.no_grad()
    def copy_to(self, module: torch.nn.Module | None) -> None:
        """Puts the weights and buffers into a module. A rank that needs no copy gives None."""
        targets: dict[str, Tensor] = {}
        if module is not None:
            targets = dict([*module.named_parameters(), *module.named_buffers()])
        for name, whole in self.trained("weight", "buffer"):
            origin = self.plan.origin(name)
            target = targets.get(origin.name)
            if target is None:
                if module is not None and self.plan.variables[name].kind == "weight":
                    raise KeyError(f"the module has no weight '{name}'")
            elif target.is_meta:
                raise ValueError(f"'{origin.name}' is on the meta device, so call to_empty() first")
            else:
                origin.part_of(target, tuple(whole.shape)).copy_(whole)

    def state_dict(self) -> dict[str, Tensor]:
        """For `torch.distributed.checkpoint`: this rank's variables as DTensors, which share their memory."""
        if self.accumulated:
            raise RuntimeError("a checkpoint can be made only after an update")
        state = {"@seed": torch.tensor(self.rank.seed), "@micro_batches": torch.tensor(self.done)}
        for key, variable in self.plan.variables.items():
            if variable.kind in ("accumulator", "gradient") or (
                variable.kind == "constant" and variable.is_set_by_startup
            ):
                continue
            sharding = variable.layout
            shard = self.rank.state.get(key)
            if sharding.is_partial:
                whole = self.whole(key)
                if shard is not None:
                    shard = whole[sharding.box(self.rank.number)]
            tensor = shard
            if dist.is_initialized():
                # Ranks that are not on the mesh have to take part in making it.
                tensor = self.rank.as_dtensor(sharding, shard)
            if shard is not None and tensor is not None:
                state.setdefault(variable.name, tensor)
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave, once a checkpoint has been loaded into it."""
        from .checkpoints import local_part

        for key, own in self.rank.state.items():
            name, sharding, kind, *_ = self.plan.variables[key]
            if kind == "accumulator":
                own.zero_()
            elif name in state or kind not in ("constant", "rate", "gradient"):
                shard = local_part(state[name])
                if shard.shape != own.shape:
                    raise ValueError(f"'{name}' has another layout, so load the checkpoint into this state_dict()")
                own.copy_(sharding.as_term(shard, self.rank.number))
        self.rank.seed = int(state["@seed"])
        self.done = int(state["@micro_batches"])
        self.accumulated = 0
        self.updates = self.done // self.plan.micro_batches
        self.rows = self.done * self.rows_in_micro_batch
        self.unset &= {name for name in self.plan.names("constant") if name not in state}
        self.note_state()

    @property
    def checkpoints(self) -> Checkpoints:
        # It takes a second to import PyTorch's checkpoints.
        from .checkpoints import Checkpoints

        if self._checkpoints is None:
            self._checkpoints = Checkpoints(self.rank.world)
        return self._checkpoints

    def not_finite(self, names: Collection[str]) -> list[str]:
        """Those of the variables that hold a NaN or an infinity on any rank."""
        shards = {name: self.rank.state.get(self.own_key(name)) for name in names}
        own = [name for name, shard in shards.items() if shard is not None and not shard.isfinite().all()]
        return sorted({name for found in self.rank.world.all_gather(own) for name in found})

    def save(
        self, folder: FilePath, keep: int | None = 2, extra: Any = None, wait: bool = True, others: Tensors = _NONE
    ) -> None:
        """Writes a checkpoint into a folder that all ranks see. It counts only once all of it is there.

        Of this job's checkpoints, the last `keep` stay, or all unless that is positive. Without `wait`, it returns once
        the variables are copied, and the next `save` or `resume` waits for the files. `others` are further tensors,
        which every rank has whole.
        """
        trained = self.plan.names("weight", "state")
        if faulty := self.not_finite(trained):
            raise FloatingPointError(f"no checkpoint is saved, since these are not finite: {listed(faulty)}")
        about = {
            "updates": self.updates,
            "rows": self.rows,
            "draws": self.done + self.skipped_draws,
            "trained": trained,
        }
        self.checkpoints.save(Path(folder), self.state_dict() | _named_apart(others), about, extra, keep, wait)

    def wait(self) -> None:
        """Until the last checkpoint is written."""
        if self._checkpoints is not None:
            self._checkpoints.wait()

    def raise_if_saving_failed(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.raise_if_failed()

    def resume(self, folder: FilePath, trust: bool = False) -> bool:
        """Loads a checkpoint, or the last one of a folder, whatever its layout. Returns whether there was one.

        Without `trust`, its `extra` may hold only what `torch.load` takes by default.
        """
        saved = self.last_saved(folder)
        if saved is None:
            return False
        extra = self.checkpoints.extra(saved.path, trust)
        self.restore(saved)
        self.extra = extra
        return True

    def last_saved(self, folder: FilePath) -> Saved | None:
        path = self.checkpoints.latest(Path(folder))
        if path is None:
            return None
        return Saved(self.checkpoints, path)

    def restore(self, saved: Saved, others: Tensors = _NONE, left_out: Collection[str] = ()) -> None:
        """The variables that are `left_out` need not be in both the checkpoint and the program, and are not loaded."""
        checkpoints = self.checkpoints
        path = saved.path
        contents = saved.contents
        # The rate is this program's, where it has one, and so are the constants.
        names = self.plan.names("weight", "buffer", "state")
        names += [name for name in self.plan.names("rate", "constant") if name in self.unset]
        sources = find_sources(self.plan, without(names, left_out), saved)
        faults = sources.faults
        if self.plan.names("rate"):
            unused = unused_tensors(sources, without(contents.about.get("trained", ()), left_out))
            faults += [f"the program lacks its '{name}'" for name in unused]
        if faults:
            raise ValueError(f"{path} is of another model, optimizer or precision: {listed(faults)}")

        self.accumulated = 0
        state = {name: tensor for name, tensor in self.state_dict().items() if name in names or name.startswith("@")}
        # A weight and its master may come from one tensor, and a load takes each tensor once.
        rounds: list[dict[str, str]] = [{"@seed": "@seed", "@micro_batches": "@micro_batches"}]
        for name, source in sources.alike.items():
            if all(source in taken for taken in rounds):
                rounds.append({})
            next(taken for taken in rounds if source not in taken)[source] = name
        for taken in rounds:
            checkpoints.load(path, {source: state[name] for source, name in taken.items() if name in state})
        self.load_state_dict(state)
        if found := {name: tensor for name, tensor in _named_apart(others).items() if name in saved.shapes}:
            checkpoints.load(path, found)
        for name, parts in sources.repacked.items():
            self.write(name, saved.whole(name, self.plan.variables[name].layout.shape, parts))

        checkpoints.go_on_from(path, contents)
        draws = contents.about.get("draws", self.done)
        if contents.about:
            self.updates = contents.about["updates"]
            self.rows = contents.about["rows"]
            self.done = -(-self.rows // self.rows_in_micro_batch)
        self.skipped_draws = draws - self.done
