"""What a job sees of its rank: variables, feeds, groups and random numbers."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import Group, Started, as_bytes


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
