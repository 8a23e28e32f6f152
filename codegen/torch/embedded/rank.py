"""What a job sees of its rank: variables, feeds, groups and random numbers."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import Group, Started, as_bytes
from .plan import Layout, Plan, Stage, Variable


class Rank:
    def __init__(self, plan: Plan, device: torch.device, seed: int, compile: bool | str) -> None:
        ranks = sorted(rank for stage in plan.stages for rank in stage.ranks)
        started = dist.get_world_size() if dist.is_initialized() else 1
        if started != len(ranks):
            raise RuntimeError(f"the program needs a process group of {len(ranks)}, but it has {started}")
        self.plan, self.device, self.seed, self.compile = plan, device, seed, compile
        self.processes = {rank: index for index, rank in enumerate(ranks)}
        self.number = ranks[dist.get_rank() if dist.is_initialized() else 0]
        self.world = Group(
            dist.group.WORLD if started > 1 else None, range(started), self.processes[self.number], device
        )
        self.groups = self._make_groups()
        self.stage = next(stage for stage in plan.stages if self.number in stage.ranks)
        self._allocate(self.stage)
        self.constants = [
            torch.tensor(elements, dtype=dtype, device=device).reshape(shape)
            for elements, shape, dtype in plan.constants(self)
        ]
        # The micro-batch that is running, counted from the start of training, and what gives its inputs' tiles.
        self.micro_batch = 0
        self.inputs: Callable[[Variable], Tensor]
        self.outputs: dict[str, dict[int, Tensor]] = {}
        self.settable = set(self.state)
        self.counts_steps = False
        self.functions: dict[Any, Any] = {}
        self.sends: dict[int, tuple[Any, Tensor]] = {}

    def _make_groups(self) -> dict[str, Group]:
        """Every process must make every group, in one order."""
        handles, groups = dict[tuple[int, ...], Any](), {}
        for name, rings in self.plan.groups.items():
            for ring in rings:
                processes = [self.processes[rank] for rank in ring]
                key = tuple(sorted(processes))
                if key not in handles:
                    handles[key] = dist.new_group(list(key), group_desc=name) if len(key) > 1 else None
                if self.number in ring:
                    groups[name] = Group(handles[key], processes, ring.index(self.number), self.device)
        return groups

    def _allocate(self, stage: Stage) -> None:
        own = ((key, v.layout) for key, v in self.plan.variables.items() if self.number in v.layout.ranks)
        variables = {key: (layout.tile_shape(self.number), layout.dtype) for key, layout in own}
        types = variables | {key: (shape, dtype) for key, shape, dtype in stage.gradients}
        # For each member of a bucket: the bucket, and where it starts and ends there.
        self.places: dict[str, tuple[Tensor, int, int]] = {}
        self.spans: dict[Any, Tensor] = {}
        for keys in stage.buckets:
            ends = list(itertools.accumulate(math.prod(types[key][0]) for key in keys))
            bucket = torch.zeros(ends[-1], dtype=types[keys[0]][1], device=self.device)
            self.places.update((key, (bucket, *bounds)) for key, bounds in zip(keys, itertools.pairwise([0, *ends])))
        tensors = {
            key: self.span(key, key, tuple(shape))
            if key in self.places
            else torch.zeros(shape, dtype=dtype, device=self.device)
            for key, (shape, dtype) in types.items()
        }
        self.state, self.gradients = {key: tensors.pop(key) for key in variables}, tensors

    def span(self, first: str, last: str, shape: tuple[int, ...]) -> Tensor:
        """Those members of a bucket and all between them, as one tensor."""
        if (first, last, shape) not in self.spans:
            bucket, start, _ = self.places[first]
            # Not as a view: a compiled function that writes to one would take the whole bucket for its argument.
            self.spans[first, last, shape] = torch.from_dlpack(bucket[start : self.places[last][2]].view(shape))
        return self.spans[first, last, shape]

    def compiled(self, function: Any, dynamic: bool = False, always: bool = False) -> Any:
        if not (self.compile or always):
            return function
        if function not in self.functions:
            backend = self.compile if isinstance(self.compile, str) else "inductor"
            self.functions[function] = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)
        return self.functions[function]

    def note_powers(self) -> None:
        """Whether they are equal, whole powers of their betas, which is all that PyTorch's fused Adam can be told."""
        powers = [self.state[key].reshape(()).double() for entry in self.stage.powers for key in entry[:2]]
        numbers, self.counts_steps = torch.stack(powers).tolist() if powers else [], True
        for (*_, beta1, beta2), first, second in zip(self.stage.powers, numbers[::2], numbers[1::2]):
            steps = round(math.log(second, beta2)) if 0 < second < 1 and 0 < beta2 < 1 else 0
            pairs = (first, beta1), (second, beta2)
            self.counts_steps &= steps > 0 and all(
                math.isclose(1 - x, 1 - beta**steps, rel_tol=1e-4) for x, beta in pairs
            )

    def on_device(self, tile: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy. From pinned memory, it does not make the host wait."""
        if tile.is_cpu and self.device.type == "cuda":
            tile = torch.empty(tile.shape, dtype=dtype, pin_memory=True).copy_(tile)
        return tile.to(
            self.device,
            dtype,
            non_blocking=self.device.type == "cuda",
            copy=True,
            memory_format=torch.contiguous_format,
        )

    def on_host(self, seed: int) -> Tensor:
        return torch.tensor([seed], dtype=torch.int32)

    def feed(self, key: str) -> Tensor:
        return self.inputs(self.plan.feeds[key])

    def output(self, name: str, tile: Tensor) -> None:
        self.outputs.setdefault(name, {})[self.micro_batch] = tile

    def set(self, key: str, tile: Tensor) -> None:
        if key in self.settable:
            self.state[key].copy_(tile)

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
