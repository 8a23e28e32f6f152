"""What every emitted `Program` can do."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import importlib.util
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import scope
from .graphs import CapturedStep, Feeding, Outputs
from .manifest import Manifest, Variable, listed, shape_of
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


class BaseProgram:
    """One rank's part of the program. All ranks call each method, with the same arguments."""

    plan: ClassVar[Manifest]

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
            raise ValueError(f"a CUDA graph cannot hold {needs_host or 'a step that runs on a CPU'}")
        if cuda_graph and self.plan.symbols:
            raise ValueError("a CUDA graph needs fixed sizes")
        pool: Any = WeakValueDictionary()
        if like is not None:
            pool = like.rank.memory.pool
        self.rank = Rank(self.plan, device, seed, compile, pool)
        # The captured steps, by the variables that are fed, since those decide what a step copies.
        self.graphs: dict[Any, CapturedStep] | None = None
        if cuda_graph:
            self.graphs = {}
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
        self.unset = {variable.name for variable in self.plan.variables.values() if not variable.is_set_by_startup}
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
        counted_steps = self.rank.counts_steps
        self.rank.note_powers()
        if self.graphs and counted_steps != self.rank.counts_steps:
            self.graphs.clear()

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
    def take_variables(self, other: BaseProgram, names: Collection[str]) -> None:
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

    def take_position(self, other: BaseProgram) -> None:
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

    def step(self, feeds: Mapping[str, Any]) -> dict[str, Tensor]:
        """One update. Feeds and outputs are global tensors, whose first axis counts micro-batches."""
        count = self.plan.micro_batches
        for name in self._fed(feeds):
            if len(feeds[name]) != count:
                raise ValueError(f"'{name}' holds {len(feeds[name])} micro-batches, but a step has {count}")
        return self.gathered(self.run(feeds, count), count)

    def gathered(self, shards: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
        """The global outputs of the last `count` micro-batches. Those of the update come once for each step."""
        counts = {"micro-batch": count, "update": -((self.accumulated - count) // self.plan.micro_batches)}
        return {
            output.name: self.rank.whole(output.layout, shards.get(output.name), counts[output.kind])
            for output in self.plan.outputs.values()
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

        def shard_of(first: int, index: int, variable: Variable) -> Tensor:
            shard = variable.layout.at(rank).shard(variable.name, feeds[variable.name][first + index], rank.number)
            return rank.on_device(shard, variable.layout.dtype)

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
            for name, shards in step(partial(shard_of, first)).items():
                outputs.setdefault(name, []).extend(shards)
            if report:
                report(min(first + per_step, count))
        self.unset -= fed
        self.updates += (self.accumulated + count) // per_step
        self.accumulated = (self.accumulated + count) % per_step
        self.rows += count * self.rows_in_micro_batch
        self.done += count
        return {name: torch.stack(shards) for name, shards in outputs.items()}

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
        saved: dict[int, dict[Any, Any]] = {}
        rank.outputs = {}
        for position, (job, index, is_update) in enumerate(jobs):
            if index not in present:
                continue
            rank.micro_batch = index
            rank.sizes = sizes[index]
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
            if variable.kind == "accumulator" or (variable.kind == "constant" and variable.is_set_by_startup):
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
            elif name in state or kind not in ("constant", "rate"):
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
