"""A distributed training step, written by pir-opt. Its jobs are at the end of this file.

    torch.distributed.init_process_group(...)
    program = Program(device="cpu")
    program.load(weights)
    outputs = program.step(feeds)
"""

from __future__ import annotations

import hashlib
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class Started(NamedTuple):
    """A collective that is under way."""

    work: Any
    result: Callable[[], Tensor]

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.result()


def as_bytes(x: Tensor) -> Tensor:
    """Every back end can move these, whatever the dtype."""
    return x.contiguous().view(-1).view(torch.uint8)


class Group:
    """The ranks with which this one does a collective. Each method starts one, and `wait` gives its result."""

    def __init__(self, handle: Any, processes: Sequence[int], index: int) -> None:
        self.handle, self.size, self.index, self.processes = handle, len(processes), index, processes
        # PyTorch orders a group's members by their numbers, and a mesh need not.
        self.order = None if list(processes) == sorted(processes) else torch.tensor(processes).argsort()
        self.route: Any = None

    def reordered(self, x: Tensor, back: bool = False) -> Tensor:
        if self.order is None:
            return x.contiguous()
        return x.reshape(self.size, -1)[self.order.argsort() if back else self.order].reshape(x.shape)

    def all_reduce(self, x: Tensor, reduction: str, reuse: bool = False) -> Started:
        carrier = {torch.bool: torch.uint8, torch.int16: torch.int32}.get(x.dtype, x.dtype)
        total = x.to(carrier, memory_format=torch.contiguous_format, copy=not reuse).contiguous()
        names = {"avg": "SUM", "prod": "PRODUCT", "any": "MAX", "all": "MIN"}
        operation = getattr(dist.ReduceOp, names.get(reduction, reduction.upper()))
        if reduction == "avg" and total.is_floating_point():
            # Before the sum, which could overflow in 16 bits.
            total /= self.size
        work = self.handle and dist.all_reduce(total, operation, self.handle, async_op=True)
        divides, dtype = reduction == "avg" and not total.is_floating_point(), x.dtype
        return Started(work, lambda: (total / self.size if divides else total).to(dtype))

    def all_gather(self, x: Tensor) -> Started:
        if self.handle is None:
            return Started(None, x.clone)
        out = x.new_empty(self.size * len(torch.atleast_1d(x)), *x.shape[1:])
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        work = gather(as_bytes(out), as_bytes(x), self.handle, async_op=True)
        return Started(work, lambda: self.reordered(out, back=True))

    def all_to_all(self, x: Tensor) -> Started:
        if self.handle is None:
            return Started(None, x.clone)
        out = x.new_empty(x.shape)
        work = dist.all_to_all_single(as_bytes(out), as_bytes(self.reordered(x)), group=self.handle, async_op=True)
        return Started(work, lambda: self.reordered(out, back=True))

    def reduce_scatter(self, x: Tensor) -> Started:
        shape, dtype = (len(x) // self.size, *x.shape[1:]), x.dtype
        if self.handle is None or not (x.is_cuda and x.is_floating_point()):
            # Gloo's own is an all-reduce, which moves twice as much.
            blocks = self.all_to_all(x)
            return Started(blocks.work, lambda: blocks.result().view(self.size, *shape).sum(0).to(dtype))
        out, scatter = x.new_empty(shape), getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return Started(scatter(out, self.reordered(x), group=self.handle, async_op=True), lambda: out)

    def broadcast(self, x: Tensor, root: int) -> Started:
        out = x.clone(memory_format=torch.contiguous_format)
        return Started(
            self.handle and dist.broadcast(as_bytes(out), self.processes[root], self.handle, True), lambda: out
        )

    def routed(self, ids: Tensor, experts_per_rank: int) -> tuple[Tensor, list[int], list[int]]:
        """The rows in the order in which they leave, and how many go to each member and come from each."""
        if self.route is None or self.route[0] is not ids or self.route[1] != (ids._version, experts_per_rank):
            torch._assert_async((ids < self.size * experts_per_rank).all(), "an id names no expert")
            members = torch.where(ids < 0, self.size, ids // experts_per_rank).flatten()
            if self.order is not None:
                members = torch.cat([self.order.argsort(), torch.tensor([self.size])]).to(ids.device)[members]
            sent = members.bincount(minlength=self.size)[: self.size]
            received = torch.empty_like(sent)
            dist.all_to_all_single(received, sent, group=self.handle)
            sent, received = sent.tolist(), received.tolist()
            self.route = (
                ids,
                (ids._version, experts_per_rank),
                members.argsort(stable=True)[: sum(sent)],
                sent,
                received,
            )
        return self.route[2:]

    def all_to_all_v(self, x: Tensor, ids: Tensor, experts_per_rank: int, returns: bool) -> Started:
        order, sent, received = self.routed(ids, experts_per_rank)
        rest = x.shape[1 if returns else ids.ndim :]
        rows = x.contiguous() if returns else x.reshape(ids.numel(), *rest)[order]
        leaving, arriving = (received, sent) if returns else (sent, received)
        out = rows.new_empty(sum(arriving), *rest)
        work = dist.all_to_all_single(out, rows, arriving, leaving, self.handle, async_op=True)
        if not returns:
            return Started(work, lambda: out)
        return Started(
            work, lambda: out.new_zeros(ids.numel(), *rest).index_copy_(0, order, out).view(*ids.shape, *rest)
        )


class Layout(NamedTuple):
    """A global tensor on a mesh. Each axis has the dimension that it splits, a reduction, or None to replicate."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    ranks: Sequence[int]
    mesh: tuple[int, ...]
    placements: tuple[int | str | None, ...]

    def place(self, rank: int) -> list[int]:
        index = self.ranks.index(rank)
        return [index // math.prod(self.mesh[axis + 1 :]) % ways for axis, ways in enumerate(self.mesh)]

    def box(self, rank: int) -> tuple[slice, ...]:
        box = [range(size) for size in self.shape]
        for ways, index, dim in zip(self.mesh, self.place(rank), self.placements):
            if isinstance(dim, int):
                count = -(-len(box[dim]) // ways)
                box[dim] = box[dim][index * count : (index + 1) * count]
        return tuple(slice(part.start, max(part.start, part.stop)) for part in box)

    def tile_shape(self, rank: int) -> list[int]:
        return [part.stop - part.start for part in self.box(rank)]

    def tile(self, name: str, whole: Any, rank: int) -> Tensor:
        """Of a tensor, an array or a slice of a safetensors file, which reads just that part."""
        whole = whole if hasattr(whole, "shape") or hasattr(whole, "get_shape") else torch.tensor(whole)
        shape = tuple(whole.get_shape() if hasattr(whole, "get_shape") else whole.shape)
        if shape != self.shape and not math.prod(shape) == math.prod(self.shape) == 1:
            raise ValueError(f"'{name}' has shape {list(shape)}, but the program declares {list(self.shape)}")
        part = whole[self.box(rank)] if shape == self.shape and shape else whole[...]
        part = part.detach() if isinstance(part, Tensor) else torch.tensor(part)
        part = part if shape == self.shape else part.reshape(self.shape)[self.box(rank)]
        if part.is_floating_point() and not (self.dtype.is_floating_point or self.dtype.is_complex):
            raise ValueError(f"'{name}' holds {part.dtype}, but the program declares {self.dtype}")
        for index, reduction in zip(self.place(rank), self.placements):
            if index and reduction in ("sum", "prod"):
                part = torch.full_like(part, reduction == "prod")
        return part

    def joined(self, tiles: Sequence[Tensor]) -> Tensor:
        """From each rank's tile, with one more dimension in front."""
        for ways, placement in reversed(list(zip(self.mesh, self.placements))):
            groups = [list(tiles[start : start + ways]) for start in range(0, len(tiles), ways)]
            if isinstance(placement, int):
                tiles = [torch.cat(group, placement + 1) for group in groups]
            elif placement is None:
                tiles = [group[0] for group in groups]
            else:
                reduce = getattr(torch, {"avg": "mean", "max": "amax", "min": "amin"}.get(placement, placement))
                tiles = [reduce(torch.stack(group), 0).to(self.dtype) for group in groups]
        return tiles[0]


class Variable(NamedTuple):
    """`kind` is weight, buffer, state, or accumulator for one that is zero between updates.

    For an output, it says whether each micro-batch or the update yields it.
    """

    name: str
    layout: Layout
    kind: str
    is_set_by_startup: bool = False
    # The variables from which startup derives it, as a master from its weight.
    sources: tuple[str, ...] = ()


class Stage(NamedTuple):
    """What some ranks run. The schedule lists each job with its micro-batch, or None for the update."""

    ranks: Sequence[int]
    startup: Callable[[Rank], None]
    derive: Callable[[Rank], None]
    schedule: Sequence[tuple[Callable[[Rank, dict[str, Any]], None], int | None]]


class Plan(NamedTuple):
    micro_batches: int
    stages: Sequence[Stage]
    # For each group, its concrete sets of ranks.
    groups: Mapping[str, Sequence[Sequence[int]]]
    # By a key, which is the name unless several meshes declare that.
    variables: Mapping[str, Variable]
    feeds: Mapping[str, Variable]
    outputs: Mapping[str, Variable]


class Rank:
    def __init__(self, plan: Plan, device: torch.device, seed: int) -> None:
        ranks = sorted(rank for stage in plan.stages for rank in stage.ranks)
        started = dist.get_world_size() if dist.is_initialized() else 1
        if started != len(ranks):
            raise RuntimeError(f"the program needs a process group of {len(ranks)}, but it has {started}")
        self.plan, self.device, self.seed = plan, device, seed
        self.processes = {rank: index for index, rank in enumerate(ranks)}
        self.number = ranks[dist.get_rank() if dist.is_initialized() else 0]
        self.world = Group(dist.group.WORLD if started > 1 else None, range(started), self.processes[self.number])
        self.groups = self._make_groups()
        self.state = {
            key: torch.zeros(layout.tile_shape(self.number), dtype=layout.dtype, device=device)
            for key, (_, layout, *_) in plan.variables.items()
            if self.number in layout.ranks
        }
        # The micro-batch that is running, counted from the start of training, and its global inputs.
        self.micro_batch, self.inputs = 0, dict[str, Any]()
        self.outputs: dict[str, dict[int, Tensor]] = {}
        self.settable = set(self.state)
        self.known: dict[int, bool] = {}
        self.sends: dict[int, tuple[Any, Tensor]] = {}

    def _make_groups(self) -> dict[str, Group]:
        """Every process must make every group, in one order."""
        handles, groups = dict[tuple[int, ...], Any](), {}
        for name, rings in self.plan.groups.items():
            for ring in rings:
                processes = [self.processes[rank] for rank in ring]
                key = tuple(sorted(processes))
                if key not in handles:
                    handles[key] = dist.new_group(list(key)) if len(key) > 1 else None
                if self.number in ring:
                    groups[name] = Group(handles[key], processes, ring.index(self.number))
        return groups

    def feed(self, key: str) -> Tensor:
        name, layout, *_ = self.plan.feeds[key]
        return layout.tile(name, self.inputs[name], self.number).to(self.device, layout.dtype, copy=True)

    def output(self, name: str, tile: Tensor) -> None:
        self.outputs.setdefault(name, {})[self.micro_batch] = tile

    def set(self, key: str, tile: Tensor) -> None:
        if key in self.settable:
            self.state[key].copy_(tile)

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> Tensor:
        """Not to be written to, since its elements share their memory."""
        return torch.full((), value, dtype=dtype, device=self.device).expand(shape)

    def key(self, op: int) -> int:
        """A seed for one op in this micro-batch."""
        return _hashed(self.seed, op, self.micro_batch) % (2**31 - 1) + 1

    def random(self, key: int, offset: Sequence[int] = ()) -> torch.Generator:
        """Tiles at different offsets draw different numbers, and equal tiles the same."""
        return torch.Generator(self.device).manual_seed(_hashed(key, *offset))

    def send(self, x: Tensor, peer: int) -> None:
        """It returns at once, unless the peer has yet to take the tensor before."""
        if peer in self.sends:
            self.sends.pop(peer)[0].wait()
        data = as_bytes(x)
        self.sends[peer] = dist.isend(data, self.processes[peer]), data

    def receive(self, shape: Sequence[int], dtype: torch.dtype, peer: int) -> Started:
        out = torch.empty(shape, dtype=dtype, device=self.device)
        return Started(dist.irecv(as_bytes(out), self.processes[peer]), lambda: out)

    def finish_sends(self) -> None:
        while self.sends:
            self.sends.popitem()[1][0].wait()

    def exchange(self, x: Any, shape: Sequence[int] | None, dtype: torch.dtype, moves: Sequence[Any]) -> Any:
        """Each move has a peer, the box that it takes of `x`, and the box that it fills of the result."""
        out: Any = None if shape is None else torch.empty(shape, dtype=dtype, device=self.device)
        for peer, *boxes in moves:
            taken, filled = (None if box is None else tuple(slice(*bounds) for bounds in box) for box in boxes)
            if filled is None:
                self.send(x[taken].clone(), peer)
            else:
                out[filled] = self.receive(out[filled].shape, dtype, peer).wait() if taken is None else x[taken]
        return out

    def whole(self, layout: Layout, tiles: Tensor | None, count: int) -> Tensor:
        """`count` global tensors, on every rank. All ranks call this, with None if they hold no part."""
        if tiles is not None and len(layout.ranks) == self.world.size and set(layout.placements) == {None}:
            return tiles
        padded = torch.zeros(count, *layout.tile_shape(layout.ranks[0]), dtype=layout.dtype, device=self.device)
        if tiles is not None:
            padded[tuple(map(slice, tiles.shape))] = tiles
        everyones = (
            self.world.all_gather(padded[None]).wait()
            if padded.numel()
            else padded.expand(self.world.size, *padded.shape)
        )
        boxes = {
            rank: (self.processes[rank], slice(None), *map(slice, layout.tile_shape(rank))) for rank in layout.ranks
        }
        return layout.joined([everyones[box] for box in boxes.values()])


def _hashed(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=7).digest(), "big")


class Trainer:
    """One rank's part of the program. All ranks call each method, with the same arguments."""

    plan: ClassVar[Plan]

    def __init__(self, device: str | torch.device = "cpu", seed: int = 0, compile: bool = False) -> None:
        """Makes the groups and runs startup. With `compile`, `torch.compile` takes each job."""
        device = torch.device(device)
        if device.type == "cuda":
            index = (
                int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) if device.index is None else device.index
            )
            device = torch.device("cuda", index)
            torch.cuda.set_device(device)
        self.rank = Rank(self.plan, device, seed)
        self.stage = next(stage for stage in self.plan.stages if self.rank.number in stage.ranks)
        self.jobs = {
            job: self._compiled(job) if compile and index is not None else job for job, index in self.stage.schedule
        }
        # Counts of micro-batches: in all, and since the last update.
        self.done = self.accumulated = 0
        self.unset = {variable.name for variable in self.plan.variables.values() if not variable.is_set_by_startup}
        self.meshes: dict[Any, Any] = {}
        self.stage.startup(self.rank)

    def _compiled(self, job: Any) -> Any:
        """What keeps autograd's records, is fused already, talks to other ranks or draws seeds stays eager."""
        eager = {"attention", "attention_grad", "expert_ffn", "expert_ffn_grad", "adamw_"}
        for name in job.__globals__.keys() & eager:
            job.__globals__[name] = torch.compiler.disable(job.__globals__[name])
        for kind in (Rank, Group, Started):
            for name, method in list(vars(kind).items()):
                if callable(method) and not name.startswith("_") and name != "full":
                    setattr(kind, name, torch.compiler.disable(method))
        return torch.compile(job, dynamic=False)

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
        self.stage.derive(self.rank)
        self.rank.known.clear()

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
            raise KeyError(f"nothing has loaded or fed {', '.join(lacking[:5])}" + ", and others" * (len(lacking) > 5))
        return needed | {variable.name for variable in self.plan.variables.values() if variable.name in feeds}

    @torch.no_grad()
    def run(
        self, feeds: Mapping[str, Any], count: int, report: Callable[[int], None] | None = None
    ) -> dict[str, Tensor]:
        """Any number of micro-batches, with an update after each whole step. Returns this rank's tiles."""
        rank, per_step, fed = self.rank, self.plan.micro_batches, self._fed(feeds)
        variables = sorted(fed & {variable.name for variable in self.plan.variables.values()})
        rank.outputs = {}
        for first in range(-self.accumulated, count, per_step):
            jobs = [(job, first + (per_step - 1 if i is None else i), i is None) for job, i in self.stage.schedule]
            jobs = [entry for entry in jobs if 0 <= entry[1] < count]
            last = {index: position for position, (_, index, _) in enumerate(jobs)}
            saved: dict[int, dict[str, Any]] = {}
            for position, (job, index, is_update) in enumerate(jobs):
                rank.micro_batch, rank.inputs = self.done + index, {name: feeds[name][index] for name in fed}
                for name in variables if is_update or index not in saved else ():
                    self._set(name, rank.inputs[name])
                self.jobs[job](rank, saved.setdefault(index, {}))
                if last[index] == position:
                    del saved[index]
            rank.finish_sends()
            if report:
                report(min(first + per_step, count))
        self.done, self.accumulated = self.done + count, (self.accumulated + count) % per_step
        return {name: torch.stack([tiles[index] for index in sorted(tiles)]) for name, tiles in rank.outputs.items()}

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
        self.rank.known.clear()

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


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, band: Any, scale: float | None, dropout: float
) -> Tensor:
    """`band` is the first query's position, and how far before and after its own a query sees."""
    (first, left, right), queries, keys = band, q.shape[1], k.shape[1]
    if not q.numel() or not keys:
        return q.new_zeros(*q.shape[:3], v.shape[3]) + (q.sum() + k.sum() + v.sum()) * 0
    if mask is None and left == 0 <= first and right == math.inf and first + queries <= keys:
        # Read backwards, this is a causal mask, for which the kernels are fast.
        band = keys - first - queries, math.inf, 0
        return attend(q.flip(1), k[:, first:].flip(1), v[:, first:].flip(1), None, band, scale, dropout).flip(1)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    is_causal = mask is None and right == 0 <= first and left == math.inf and first + queries <= keys
    mask = mask if mask is None or mask.dtype == torch.bool else mask.to(q.dtype)
    if is_causal and first:
        from torch.nn.attention.bias import causal_lower_right

        k, v, mask = (
            k[:, :, : first + queries],
            v[:, :, : first + queries],
            causal_lower_right(queries, first + queries),
        )
    elif not is_causal and min(left, right) < math.inf:
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        seen = seen.tril_(int(min(first + right, keys))).triu_(int(max(first - left, -queries)))
        mask = seen if mask is None else mask & seen if mask.dtype == torch.bool else mask.masked_fill(~seen, -math.inf)
    if q.is_cuda and mask is not None:
        # The GPU's kernel for masks has no grouped heads.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    options = {"is_causal": is_causal and not first, "scale": scale, "enable_gqa": k.shape[1] != q.shape[1]}
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, **options).transpose(1, 2)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    band: Any,
    scale: Any,
    dropout: float = 0.0,
    random: Any = None,
) -> Any:
    """Autograd records this one call, so that PyTorch picks the device's best kernel. The record goes to backward."""
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    if random is not None:
        default = torch.cuda.default_generators[q.device.index] if q.is_cuda else torch.default_generator
        state = default.get_state()
        default.manual_seed(random.initial_seed())
        try:
            return attention(q, k, v, mask, band, scale, dropout)
        finally:
            default.set_state(state)
    with torch.enable_grad():
        out = attend(inputs[0], inputs[1], inputs[2], mask, band, scale, dropout)
    return out.detach(), (out, inputs)


def attention_grad(record: Any, out_grad: Tensor) -> Any:
    # A schedule may ask twice, for the inputs and for the weights. The record goes when its last name does.
    return torch.autograd.grad(record[0], record[1], out_grad, retain_graph=True)


Shape = Sequence[int]


Wanted = Sequence[bool]


def wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def rows_of(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def counts_steps(powers: Sequence[Tensor], betas: Sequence[float], known: dict[int, bool]) -> bool:
    """Whether both are the same whole power of their betas, which is all that the fused kernel can be told."""
    if id(powers[0]) not in known:
        first, second = map(float, powers)
        steps = round(math.log(second, betas[1])) if 0 < second < 1 and 0 < betas[1] < 1 else 0
        pairs = zip((first, second), betas)
        known[id(powers[0])] = steps > 0 and all(
            math.isclose(1 - x, 1 - beta**steps, rel_tol=1e-4) for x, beta in pairs
        )
    return known[id(powers[0])]


def adamw_(
    param: Tensor,
    grad: Tensor,
    learning_rate: Tensor,
    moment1: Tensor,
    moment2: Tensor,
    moment2_max: Tensor | None,
    beta1_pow: Tensor,
    beta2_pow: Tensor,
    master_param: Tensor | None,
    skip_update: Tensor | None,
    beta1: float,
    beta2: float,
    epsilon: float,
    known: dict[int, bool] | None,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
    lr_ratio: float = 1.0,
    coeff: float = 0.01,
    with_decay: bool = False,
) -> None:
    exact = master_param if multi_precision and master_param is not None else param
    rate, decay = (
        learning_rate.reshape(()) if lr_ratio == 1 else learning_rate.reshape(()) * lr_ratio,
        coeff * with_decay,
    )
    state = [exact, moment1, moment2, *([moment2_max] if amsgrad and moment2_max is not None else [])]
    is_alike = all(part.dtype == exact.dtype and part.is_contiguous() for part in state) and exact.numel()
    if is_alike and known is not None and counts_steps((beta1_pow, beta2_pow), (beta1, beta2), known):
        steps = beta2_pow.reshape(()).log().div_(math.log(beta2)).round_().float()
        skips = None if skip_update is None else skip_update.reshape(()).float()
        tensors = [exact], [grad.to(exact.dtype).contiguous()], [moment1], [moment2], state[3:], [steps]
        options: Any = {"beta1": beta1, "beta2": beta2, "eps": epsilon, "amsgrad": amsgrad, "maximize": False}
        torch._fused_adamw_(*tensors, lr=rate.float(), weight_decay=decay, found_inf=skips, **options)
    elif skip_update is None or not skip_update.item():
        moment1.copy_(wide(moment1) * beta1 + wide(grad) * (1 - beta1))
        moment2.copy_(wide(moment2) * beta2 + wide(grad).square() * (1 - beta2))
        second = wide(state[-1].copy_(torch.maximum(state[-1], moment2)) / (1 - beta2_pow.reshape(())))
        exact.copy_(
            wide(exact) * (1 - rate * decay) - rate / (1 - beta1_pow.reshape(())) * moment1 / (second.sqrt() + epsilon)
        )
    param.copy_(exact)
    for power, beta in () if use_global_beta_pow else ((beta1_pow, beta1), (beta2_pow, beta2)):
        power.mul_(beta) if skip_update is None else power.copy_(
            torch.where(skip_update.reshape(()), power, power * beta)
        )


def gaussian(shape: Shape, mean: float, std: float, dtype: torch.dtype, random: torch.Generator) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=random.device).normal_(mean, std, generator=random)


LAYOUT_0 = Layout((4, 4), torch.float32, (0,), (1,), ("sum",))
LAYOUT_1 = Layout((4, 4), torch.float32, (0,), (1,), (None,))
LAYOUT_2 = Layout((1,), torch.float32, (0,), (1,), (None,))
LAYOUT_3 = Layout((4, 4), torch.bfloat16, (0,), (1,), (None,))
LAYOUT_4 = Layout((2, 4, 2, 4), torch.float32, (0,), (1,), (0,))
LAYOUT_5 = Layout((), torch.float32, (0,), (1,), ("avg",))
GROUPS = {
}
VARIABLES = {
    "layers.0.q@GRAD@MERGE": Variable("layers.0.q@GRAD@MERGE", LAYOUT_0, "accumulator", True),
    "layers.0.k@GRAD@MERGE": Variable("layers.0.k@GRAD@MERGE", LAYOUT_0, "accumulator", True),
    "layers.0.v@GRAD@MERGE": Variable("layers.0.v@GRAD@MERGE", LAYOUT_0, "accumulator", True),
    "layers.1.q@GRAD@MERGE": Variable("layers.1.q@GRAD@MERGE", LAYOUT_0, "accumulator", True),
    "layers.1.k@GRAD@MERGE": Variable("layers.1.k@GRAD@MERGE", LAYOUT_0, "accumulator", True),
    "layers.1.v@GRAD@MERGE": Variable("layers.1.v@GRAD@MERGE", LAYOUT_0, "accumulator", True),
    "layers.0.q_fp32_master_0": Variable("layers.0.q_fp32_master_0", LAYOUT_1, "state", True, ("layers.0.q",)),
    "layers.0.k_fp32_master_0": Variable("layers.0.k_fp32_master_0", LAYOUT_1, "state", True, ("layers.0.k",)),
    "layers.0.v_fp32_master_0": Variable("layers.0.v_fp32_master_0", LAYOUT_1, "state", True, ("layers.0.v",)),
    "layers.1.q_fp32_master_0": Variable("layers.1.q_fp32_master_0", LAYOUT_1, "state", True, ("layers.1.q",)),
    "layers.1.k_fp32_master_0": Variable("layers.1.k_fp32_master_0", LAYOUT_1, "state", True, ("layers.1.k",)),
    "layers.1.v_fp32_master_0": Variable("layers.1.v_fp32_master_0", LAYOUT_1, "state", True, ("layers.1.v",)),
    "learning_rate_0": Variable("learning_rate_0", LAYOUT_2, "state", True),
    "layers.0.q_moment1_0": Variable("layers.0.q_moment1_0", LAYOUT_1, "state", True),
    "layers.0.q_moment2_0": Variable("layers.0.q_moment2_0", LAYOUT_1, "state", True),
    "layers.0.q_beta1_pow_acc_0": Variable("layers.0.q_beta1_pow_acc_0", LAYOUT_2, "state", True),
    "layers.0.q_beta2_pow_acc_0": Variable("layers.0.q_beta2_pow_acc_0", LAYOUT_2, "state", True),
    "layers.0.k_moment1_0": Variable("layers.0.k_moment1_0", LAYOUT_1, "state", True),
    "layers.0.k_moment2_0": Variable("layers.0.k_moment2_0", LAYOUT_1, "state", True),
    "layers.0.k_beta1_pow_acc_0": Variable("layers.0.k_beta1_pow_acc_0", LAYOUT_2, "state", True),
    "layers.0.k_beta2_pow_acc_0": Variable("layers.0.k_beta2_pow_acc_0", LAYOUT_2, "state", True),
    "layers.0.v_moment1_0": Variable("layers.0.v_moment1_0", LAYOUT_1, "state", True),
    "layers.0.v_moment2_0": Variable("layers.0.v_moment2_0", LAYOUT_1, "state", True),
    "layers.0.v_beta1_pow_acc_0": Variable("layers.0.v_beta1_pow_acc_0", LAYOUT_2, "state", True),
    "layers.0.v_beta2_pow_acc_0": Variable("layers.0.v_beta2_pow_acc_0", LAYOUT_2, "state", True),
    "layers.1.q_moment1_0": Variable("layers.1.q_moment1_0", LAYOUT_1, "state", True),
    "layers.1.q_moment2_0": Variable("layers.1.q_moment2_0", LAYOUT_1, "state", True),
    "layers.1.q_beta1_pow_acc_0": Variable("layers.1.q_beta1_pow_acc_0", LAYOUT_2, "state", True),
    "layers.1.q_beta2_pow_acc_0": Variable("layers.1.q_beta2_pow_acc_0", LAYOUT_2, "state", True),
    "layers.1.k_moment1_0": Variable("layers.1.k_moment1_0", LAYOUT_1, "state", True),
    "layers.1.k_moment2_0": Variable("layers.1.k_moment2_0", LAYOUT_1, "state", True),
    "layers.1.k_beta1_pow_acc_0": Variable("layers.1.k_beta1_pow_acc_0", LAYOUT_2, "state", True),
    "layers.1.k_beta2_pow_acc_0": Variable("layers.1.k_beta2_pow_acc_0", LAYOUT_2, "state", True),
    "layers.1.v_moment1_0": Variable("layers.1.v_moment1_0", LAYOUT_1, "state", True),
    "layers.1.v_moment2_0": Variable("layers.1.v_moment2_0", LAYOUT_1, "state", True),
    "layers.1.v_beta1_pow_acc_0": Variable("layers.1.v_beta1_pow_acc_0", LAYOUT_2, "state", True),
    "layers.1.v_beta2_pow_acc_0": Variable("layers.1.v_beta2_pow_acc_0", LAYOUT_2, "state", True),
    "layers.0.q": Variable("layers.0.q", LAYOUT_3, "weight", True),
    "layers.0.k": Variable("layers.0.k", LAYOUT_3, "weight", True),
    "layers.0.v": Variable("layers.0.v", LAYOUT_3, "weight", True),
    "layers.1.q": Variable("layers.1.q", LAYOUT_3, "weight", True),
    "layers.1.k": Variable("layers.1.k", LAYOUT_3, "weight", True),
    "layers.1.v": Variable("layers.1.v", LAYOUT_3, "weight", True),
}
FEEDS = {
    "x": Variable("x", LAYOUT_4, "micro-batch"),
}
OUTPUTS = {
    "loss": Variable("loss", LAYOUT_5, "micro-batch"),
}


def startup(rank):
    # Sets the variables, on rank 0.
    state = rank.state
    gaussian_1 = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(0)))
    gaussian_2 = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(1)))
    gaussian_3 = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(2)))
    gaussian_4 = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(3)))
    gaussian_5 = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(4)))
    gaussian_6 = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(5)))
    rank.set("learning_rate_0", rank.full((1,), 0.01, torch.float32))
    rank.set("layers.0.q_moment1_0", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.0.q_moment2_0", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.0.q_beta1_pow_acc_0", rank.full((1,), 0.9, torch.float32))
    rank.set("layers.0.q_beta2_pow_acc_0", rank.full((1,), 0.999, torch.float32))
    rank.set("layers.0.k_moment1_0", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.0.k_moment2_0", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.0.k_beta1_pow_acc_0", rank.full((1,), 0.9, torch.float32))
    rank.set("layers.0.k_beta2_pow_acc_0", rank.full((1,), 0.999, torch.float32))
    rank.set("layers.0.v_moment1_0", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.0.v_moment2_0", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.0.v_beta1_pow_acc_0", rank.full((1,), 0.9, torch.float32))
    rank.set("layers.0.v_beta2_pow_acc_0", rank.full((1,), 0.999, torch.float32))
    rank.set("layers.1.q_moment1_0", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.1.q_moment2_0", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.1.q_beta1_pow_acc_0", rank.full((1,), 0.9, torch.float32))
    rank.set("layers.1.q_beta2_pow_acc_0", rank.full((1,), 0.999, torch.float32))
    rank.set("layers.1.k_moment1_0", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.1.k_moment2_0", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.1.k_beta1_pow_acc_0", rank.full((1,), 0.9, torch.float32))
    rank.set("layers.1.k_beta2_pow_acc_0", rank.full((1,), 0.999, torch.float32))
    rank.set("layers.1.v_moment1_0", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.1.v_moment2_0", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.1.v_beta1_pow_acc_0", rank.full((1,), 0.9, torch.float32))
    rank.set("layers.1.v_beta2_pow_acc_0", rank.full((1,), 0.999, torch.float32))
    cast_1 = gaussian_1.to(torch.bfloat16, copy=True)
    del gaussian_1
    rank.set("layers.0.q", cast_1)
    cast_2 = cast_1.to(torch.float32, copy=True)
    del cast_1
    rank.set("layers.0.q_fp32_master_0", cast_2)
    del cast_2
    cast_3 = gaussian_2.to(torch.bfloat16, copy=True)
    del gaussian_2
    rank.set("layers.0.k", cast_3)
    cast_4 = cast_3.to(torch.float32, copy=True)
    del cast_3
    rank.set("layers.0.k_fp32_master_0", cast_4)
    del cast_4
    cast_5 = gaussian_3.to(torch.bfloat16, copy=True)
    del gaussian_3
    rank.set("layers.0.v", cast_5)
    cast_6 = cast_5.to(torch.float32, copy=True)
    del cast_5
    rank.set("layers.0.v_fp32_master_0", cast_6)
    del cast_6
    cast_7 = gaussian_4.to(torch.bfloat16, copy=True)
    del gaussian_4
    rank.set("layers.1.q", cast_7)
    cast_8 = cast_7.to(torch.float32, copy=True)
    del cast_7
    rank.set("layers.1.q_fp32_master_0", cast_8)
    del cast_8
    cast_9 = gaussian_5.to(torch.bfloat16, copy=True)
    del gaussian_5
    rank.set("layers.1.k", cast_9)
    cast_10 = cast_9.to(torch.float32, copy=True)
    del cast_9
    rank.set("layers.1.k_fp32_master_0", cast_10)
    del cast_10
    cast_11 = gaussian_6.to(torch.bfloat16, copy=True)
    del gaussian_6
    rank.set("layers.1.v", cast_11)
    cast_12 = cast_11.to(torch.float32, copy=True)
    del cast_11
    rank.set("layers.1.v_fp32_master_0", cast_12)
    del cast_12
    rank.set("layers.0.q@GRAD@MERGE", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.0.k@GRAD@MERGE", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.0.v@GRAD@MERGE", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.1.q@GRAD@MERGE", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.1.k@GRAD@MERGE", rank.full((4, 4), 0.0, torch.float32))
    rank.set("layers.1.v@GRAD@MERGE", rank.full((4, 4), 0.0, torch.float32))


def derive(rank):
    # Sets what follows from loaded variables, on rank 0.
    state = rank.state
    gaussian_1 = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(0)))
    del gaussian_1
    gaussian_2 = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(1)))
    del gaussian_2
    gaussian_3 = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(2)))
    del gaussian_3
    gaussian_4 = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(3)))
    del gaussian_4
    gaussian_5 = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(4)))
    del gaussian_5
    gaussian_6 = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(5)))
    del gaussian_6
    cast_1 = state["layers.0.q"].to(torch.float32, copy=True)
    rank.set("layers.0.q_fp32_master_0", cast_1)
    del cast_1
    cast_2 = state["layers.0.k"].to(torch.float32, copy=True)
    rank.set("layers.0.k_fp32_master_0", cast_2)
    del cast_2
    cast_3 = state["layers.0.v"].to(torch.float32, copy=True)
    rank.set("layers.0.v_fp32_master_0", cast_3)
    del cast_3
    cast_4 = state["layers.1.q"].to(torch.float32, copy=True)
    rank.set("layers.1.q_fp32_master_0", cast_4)
    del cast_4
    cast_5 = state["layers.1.k"].to(torch.float32, copy=True)
    rank.set("layers.1.k_fp32_master_0", cast_5)
    del cast_5
    cast_6 = state["layers.1.v"].to(torch.float32, copy=True)
    rank.set("layers.1.v_fp32_master_0", cast_6)
    del cast_6


def run_forward(rank, saved):
    # The job 'forward' of rank 0.
    state = rank.state
    x_1 = rank.feed("x")

    # layer_0
    layer_0_cast_1 = x_1.to(torch.bfloat16, copy=True)
    layer_0_matmul_1 = layer_0_cast_1 @ state["layers.0.q"]
    layer_0_matmul_2 = layer_0_cast_1 @ state["layers.0.k"]
    layer_0_matmul_3 = layer_0_cast_1 @ state["layers.0.v"]
    saved["layer_0_cast_1"] = layer_0_cast_1
    del layer_0_cast_1
    layer_0_flash_attn_out_1, layer_0_flash_attn_softmax_lse_1 = attention(layer_0_matmul_1, layer_0_matmul_2, layer_0_matmul_3, None, (0, math.inf, 0), None)
    saved["layer_0_flash_attn_softmax_lse_1"] = layer_0_flash_attn_softmax_lse_1
    del layer_0_flash_attn_softmax_lse_1, layer_0_matmul_1, layer_0_matmul_2, layer_0_matmul_3
    layer_0_cast_2 = layer_0_flash_attn_out_1.to(torch.float32, copy=True)
    del layer_0_flash_attn_out_1
    layer_0_add_1 = x_1.add_(layer_0_cast_2)
    del x_1, layer_0_cast_2

    # layer_1
    layer_1_cast_1 = layer_0_add_1.to(torch.bfloat16, copy=True)
    layer_1_matmul_1 = layer_1_cast_1 @ state["layers.1.q"]
    layer_1_matmul_2 = layer_1_cast_1 @ state["layers.1.k"]
    layer_1_matmul_3 = layer_1_cast_1 @ state["layers.1.v"]
    saved["layer_1_cast_1"] = layer_1_cast_1
    del layer_1_cast_1
    layer_1_flash_attn_out_1, layer_1_flash_attn_softmax_lse_1 = attention(layer_1_matmul_1, layer_1_matmul_2, layer_1_matmul_3, None, (0, math.inf, 0), None)
    saved["layer_1_flash_attn_softmax_lse_1"] = layer_1_flash_attn_softmax_lse_1
    del layer_1_flash_attn_softmax_lse_1, layer_1_matmul_1, layer_1_matmul_2, layer_1_matmul_3
    layer_1_cast_2 = layer_1_flash_attn_out_1.to(torch.float32, copy=True)
    del layer_1_flash_attn_out_1
    layer_1_add_1 = layer_0_add_1.add_(layer_1_cast_2)
    del layer_0_add_1, layer_1_cast_2
    multiply_1 = layer_1_add_1 * layer_1_add_1
    saved["layer_1_add_1"] = layer_1_add_1
    del layer_1_add_1
    mean_1 = multiply_1.mean((0, 1, 2, 3), False)
    del multiply_1
    rank.output("loss", mean_1)
    del mean_1


def run_backward(rank, saved):
    # The job 'backward' of rank 0.
    state = rank.state
    mean_grad_1 = (rank.full((), 1.0, torch.float32).reshape((1, 1, 1, 1)) / 64).expand((2, 4, 2, 4))
    layer_1_add_1 = saved.pop("layer_1_add_1")
    multiply_x_grad_1 = mean_grad_1 * layer_1_add_1
    multiply_y_grad_1 = mean_grad_1 * layer_1_add_1
    del mean_grad_1, layer_1_add_1

    # layer_1
    layer_1_add_n_1 = multiply_x_grad_1.add_(multiply_y_grad_1)
    del multiply_x_grad_1, multiply_y_grad_1
    layer_1_add_x_grad_1 = layer_1_add_n_1
    layer_1_add_y_grad_1 = layer_1_add_n_1
    del layer_1_add_n_1
    layer_1_cast_3 = layer_1_add_y_grad_1.to(torch.bfloat16, copy=True)
    del layer_1_add_y_grad_1
    layer_1_flash_attn_softmax_lse_1 = saved.pop("layer_1_flash_attn_softmax_lse_1")
    layer_1_flash_attn_q_grad_1, layer_1_flash_attn_k_grad_1, layer_1_flash_attn_v_grad_1 = attention_grad(layer_1_flash_attn_softmax_lse_1, layer_1_cast_3)
    del layer_1_flash_attn_softmax_lse_1, layer_1_cast_3
    layer_1_cast_1 = saved.pop("layer_1_cast_1")
    layer_1_matmul_x_grad_1 = layer_1_flash_attn_v_grad_1 @ state["layers.1.v"].T
    layer_1_matmul_y_grad_1 = rows_of(layer_1_cast_1).T @ rows_of(layer_1_flash_attn_v_grad_1)
    del layer_1_flash_attn_v_grad_1
    layer_1_cast_4 = layer_1_matmul_y_grad_1
    del layer_1_matmul_y_grad_1
    state["layers.1.v@GRAD@MERGE"].add_(layer_1_cast_4)
    del layer_1_cast_4
    layer_1_matmul_x_grad_2 = layer_1_flash_attn_k_grad_1 @ state["layers.1.k"].T
    layer_1_matmul_y_grad_2 = rows_of(layer_1_cast_1).T @ rows_of(layer_1_flash_attn_k_grad_1)
    del layer_1_flash_attn_k_grad_1
    layer_1_cast_5 = layer_1_matmul_y_grad_2
    del layer_1_matmul_y_grad_2
    state["layers.1.k@GRAD@MERGE"].add_(layer_1_cast_5)
    del layer_1_cast_5
    layer_1_matmul_x_grad_3 = layer_1_flash_attn_q_grad_1 @ state["layers.1.q"].T
    layer_1_matmul_y_grad_3 = rows_of(layer_1_cast_1).T @ rows_of(layer_1_flash_attn_q_grad_1)
    del layer_1_flash_attn_q_grad_1, layer_1_cast_1
    layer_1_cast_6 = layer_1_matmul_y_grad_3
    del layer_1_matmul_y_grad_3
    state["layers.1.q@GRAD@MERGE"].add_(layer_1_cast_6)
    del layer_1_cast_6

    # layer_0
    layer_0_cast_3 = layer_1_matmul_x_grad_1.to(torch.float32, copy=True)
    del layer_1_matmul_x_grad_1
    layer_0_cast_4 = layer_1_matmul_x_grad_2.to(torch.float32, copy=True)
    del layer_1_matmul_x_grad_2
    layer_0_cast_5 = layer_1_matmul_x_grad_3.to(torch.float32, copy=True)
    del layer_1_matmul_x_grad_3
    layer_0_add_n_1 = layer_1_add_x_grad_1.add_(layer_0_cast_3).add_(layer_0_cast_4).add_(layer_0_cast_5)
    del layer_1_add_x_grad_1, layer_0_cast_3, layer_0_cast_4, layer_0_cast_5
    layer_0_add_y_grad_1 = layer_0_add_n_1
    del layer_0_add_n_1
    layer_0_cast_6 = layer_0_add_y_grad_1.to(torch.bfloat16, copy=True)
    del layer_0_add_y_grad_1
    layer_0_flash_attn_softmax_lse_1 = saved.pop("layer_0_flash_attn_softmax_lse_1")
    layer_0_flash_attn_q_grad_1, layer_0_flash_attn_k_grad_1, layer_0_flash_attn_v_grad_1 = attention_grad(layer_0_flash_attn_softmax_lse_1, layer_0_cast_6)
    del layer_0_flash_attn_softmax_lse_1, layer_0_cast_6
    layer_0_cast_1 = saved.pop("layer_0_cast_1")
    layer_0_matmul_y_grad_1 = rows_of(layer_0_cast_1).T @ rows_of(layer_0_flash_attn_v_grad_1)
    del layer_0_flash_attn_v_grad_1
    layer_0_cast_7 = layer_0_matmul_y_grad_1
    del layer_0_matmul_y_grad_1
    state["layers.0.v@GRAD@MERGE"].add_(layer_0_cast_7)
    del layer_0_cast_7
    layer_0_matmul_y_grad_2 = rows_of(layer_0_cast_1).T @ rows_of(layer_0_flash_attn_k_grad_1)
    del layer_0_flash_attn_k_grad_1
    layer_0_cast_8 = layer_0_matmul_y_grad_2
    del layer_0_matmul_y_grad_2
    state["layers.0.k@GRAD@MERGE"].add_(layer_0_cast_8)
    del layer_0_cast_8
    layer_0_matmul_y_grad_3 = rows_of(layer_0_cast_1).T @ rows_of(layer_0_flash_attn_q_grad_1)
    del layer_0_cast_1, layer_0_flash_attn_q_grad_1
    layer_0_cast_9 = layer_0_matmul_y_grad_3
    del layer_0_matmul_y_grad_3
    state["layers.0.q@GRAD@MERGE"].add_(layer_0_cast_9)
    del layer_0_cast_9


def run_optimizer(rank, saved):
    # The job 'optimizer' of rank 0.
    state = rank.state

    # layer_0
    state["layers.0.q@GRAD@MERGE"].copy_(state["layers.0.q@GRAD@MERGE"] * 0.5)
    state["layers.0.k@GRAD@MERGE"].copy_(state["layers.0.k@GRAD@MERGE"] * 0.5)
    state["layers.0.v@GRAD@MERGE"].copy_(state["layers.0.v@GRAD@MERGE"] * 0.5)

    # layer_1
    state["layers.1.q@GRAD@MERGE"].copy_(state["layers.1.q@GRAD@MERGE"] * 0.5)
    state["layers.1.k@GRAD@MERGE"].copy_(state["layers.1.k@GRAD@MERGE"] * 0.5)
    state["layers.1.v@GRAD@MERGE"].copy_(state["layers.1.v@GRAD@MERGE"] * 0.5)

    # layer_0
    layer_0_squared_l2_norm_1 = wide(state["layers.0.q@GRAD@MERGE"]).flatten().dot(wide(state["layers.0.q@GRAD@MERGE"]).flatten()).reshape(1).to(torch.float32)
    layer_0_squared_l2_norm_2 = wide(state["layers.0.k@GRAD@MERGE"]).flatten().dot(wide(state["layers.0.k@GRAD@MERGE"]).flatten()).reshape(1).to(torch.float32)
    layer_0_squared_l2_norm_3 = wide(state["layers.0.v@GRAD@MERGE"]).flatten().dot(wide(state["layers.0.v@GRAD@MERGE"]).flatten()).reshape(1).to(torch.float32)

    # layer_1
    layer_1_squared_l2_norm_1 = wide(state["layers.1.q@GRAD@MERGE"]).flatten().dot(wide(state["layers.1.q@GRAD@MERGE"]).flatten()).reshape(1).to(torch.float32)
    layer_1_squared_l2_norm_2 = wide(state["layers.1.k@GRAD@MERGE"]).flatten().dot(wide(state["layers.1.k@GRAD@MERGE"]).flatten()).reshape(1).to(torch.float32)
    layer_1_squared_l2_norm_3 = wide(state["layers.1.v@GRAD@MERGE"]).flatten().dot(wide(state["layers.1.v@GRAD@MERGE"]).flatten()).reshape(1).to(torch.float32)

    # layer_0
    layer_0_add_n_2 = layer_0_squared_l2_norm_1.add_(layer_0_squared_l2_norm_2).add_(layer_0_squared_l2_norm_3).add_(layer_1_squared_l2_norm_1).add_(layer_1_squared_l2_norm_2).add_(layer_1_squared_l2_norm_3)
    del layer_0_squared_l2_norm_1, layer_0_squared_l2_norm_2, layer_0_squared_l2_norm_3, layer_1_squared_l2_norm_1, layer_1_squared_l2_norm_2, layer_1_squared_l2_norm_3
    layer_0_sqrt_1 = layer_0_add_n_2.sqrt_()
    del layer_0_add_n_2
    layer_0_maximum_1 = layer_0_sqrt_1.maximum(rank.full((1,), 1.0, torch.float32))
    del layer_0_sqrt_1
    layer_0_divide_1 = rank.full((1,), 1.0, torch.float32) / layer_0_maximum_1
    del layer_0_maximum_1
    layer_0_reshape_1 = layer_0_divide_1.reshape(())
    del layer_0_divide_1
    layer_0_multiply_1 = state["layers.0.q@GRAD@MERGE"] * layer_0_reshape_1
    adamw_(state["layers.0.q"], layer_0_multiply_1, state["learning_rate_0"], state["layers.0.q_moment1_0"], state["layers.0.q_moment2_0"], None, state["layers.0.q_beta1_pow_acc_0"], state["layers.0.q_beta2_pow_acc_0"], state["layers.0.q_fp32_master_0"], None, beta1=0.9, beta2=0.999, epsilon=1e-08, known=rank.known, multi_precision=True, with_decay=True)
    del layer_0_multiply_1
    layer_0_multiply_2 = state["layers.0.k@GRAD@MERGE"] * layer_0_reshape_1
    adamw_(state["layers.0.k"], layer_0_multiply_2, state["learning_rate_0"], state["layers.0.k_moment1_0"], state["layers.0.k_moment2_0"], None, state["layers.0.k_beta1_pow_acc_0"], state["layers.0.k_beta2_pow_acc_0"], state["layers.0.k_fp32_master_0"], None, beta1=0.9, beta2=0.999, epsilon=1e-08, known=rank.known, multi_precision=True, with_decay=True)
    del layer_0_multiply_2
    layer_0_multiply_3 = state["layers.0.v@GRAD@MERGE"] * layer_0_reshape_1
    adamw_(state["layers.0.v"], layer_0_multiply_3, state["learning_rate_0"], state["layers.0.v_moment1_0"], state["layers.0.v_moment2_0"], None, state["layers.0.v_beta1_pow_acc_0"], state["layers.0.v_beta2_pow_acc_0"], state["layers.0.v_fp32_master_0"], None, beta1=0.9, beta2=0.999, epsilon=1e-08, known=rank.known, multi_precision=True, with_decay=True)
    del layer_0_multiply_3

    # layer_1
    layer_1_multiply_1 = state["layers.1.q@GRAD@MERGE"] * layer_0_reshape_1
    adamw_(state["layers.1.q"], layer_1_multiply_1, state["learning_rate_0"], state["layers.1.q_moment1_0"], state["layers.1.q_moment2_0"], None, state["layers.1.q_beta1_pow_acc_0"], state["layers.1.q_beta2_pow_acc_0"], state["layers.1.q_fp32_master_0"], None, beta1=0.9, beta2=0.999, epsilon=1e-08, known=rank.known, multi_precision=True, with_decay=True)
    del layer_1_multiply_1
    layer_1_multiply_2 = state["layers.1.k@GRAD@MERGE"] * layer_0_reshape_1
    adamw_(state["layers.1.k"], layer_1_multiply_2, state["learning_rate_0"], state["layers.1.k_moment1_0"], state["layers.1.k_moment2_0"], None, state["layers.1.k_beta1_pow_acc_0"], state["layers.1.k_beta2_pow_acc_0"], state["layers.1.k_fp32_master_0"], None, beta1=0.9, beta2=0.999, epsilon=1e-08, known=rank.known, multi_precision=True, with_decay=True)
    del layer_1_multiply_2
    layer_1_multiply_3 = state["layers.1.v@GRAD@MERGE"] * layer_0_reshape_1
    del layer_0_reshape_1
    adamw_(state["layers.1.v"], layer_1_multiply_3, state["learning_rate_0"], state["layers.1.v_moment1_0"], state["layers.1.v_moment2_0"], None, state["layers.1.v_beta1_pow_acc_0"], state["layers.1.v_beta2_pow_acc_0"], state["layers.1.v_fp32_master_0"], None, beta1=0.9, beta2=0.999, epsilon=1e-08, known=rank.known, multi_precision=True, with_decay=True)
    del layer_1_multiply_3

    # layer_0
    state["layers.0.q@GRAD@MERGE"].fill_(0.0)
    state["layers.0.k@GRAD@MERGE"].fill_(0.0)
    state["layers.0.v@GRAD@MERGE"].fill_(0.0)

    # layer_1
    state["layers.1.q@GRAD@MERGE"].fill_(0.0)
    state["layers.1.k@GRAD@MERGE"].fill_(0.0)
    state["layers.1.v@GRAD@MERGE"].fill_(0.0)


STAGES = [
    Stage((0,), startup, derive,
        [(run_forward, 0), (run_backward, 0), (run_forward, 1), (run_backward, 1), (run_optimizer, None)]),
]


class Program(Trainer):
    plan = Plan(2, STAGES, GROUPS, VARIABLES, FEEDS, OUTPUTS)
