"""What a job sees of its rank: variables, feeds, groups and random numbers."""

from __future__ import annotations

import atexit
import gc
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import Group, Started, as_bytes, job_timeout
from .plan import Layout, Plan, Stage, Variable


class Rank:
    def __init__(self, plan: Plan, device: torch.device, seed: int, compile: bool | str, like: Rank | None) -> None:
        """It shares the groups of `like`, and the memory of the variables and buckets that both have."""
        self.handles: dict[tuple[int, ...], Any] = like.handles if like else {}
        self.memory: dict[Any, Tensor] = like.memory if like else {}
        ranks = sorted(rank for stage in plan.stages for rank in stage.ranks)
        started = dist.get_world_size() if dist.is_initialized() else 1
        if started != len(ranks):
            raise RuntimeError(f"the program needs a process group of {len(ranks)}, but it has {started}")
        self.plan, self.device, self.seed, self.compile = plan, device, seed, compile
        self.processes = {rank: index for index, rank in enumerate(ranks)}
        self.number = ranks[dist.get_rank() if dist.is_initialized() else 0]
        self.world = Group(
            dist.group.WORLD if started > 1 else None, range(started), self.processes[self.number], device, "world"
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
        # Whether the update follows it.
        self.is_last = False
        self.outputs: dict[str, dict[int, Tensor]] = {}
        self.counts_steps = False
        self.functions: dict[Any, Any] = {}
        self.sends: dict[int, Started] = {}

    def _make_groups(self) -> dict[str, Group]:
        """Every process must make every group, in one order."""
        handles, groups = self.handles, {}
        if not handles:
            # A destroyed group's threads end only with the last program that holds it, and abort if Python ends first.
            atexit.register(gc.collect)
        for name, rings in self.plan.groups.items():
            for ring in rings:
                processes = [self.processes[rank] for rank in ring]
                key = tuple(sorted(processes))
                if key not in handles:
                    handles[key] = dist.new_group(list(key), job_timeout(), group_desc=name) if len(key) > 1 else None
                if self.number in ring:
                    groups[name] = Group(handles[key], processes, ring.index(self.number), self.device, name)
        return groups

    def _allocate(self, stage: Stage) -> None:
        variables = {key: v for key, v in self.plan.variables.items() if self.number in v.layout.ranks}
        types = {key: (tuple(v.layout.tile_shape(self.number)), v.layout.dtype) for key, v in variables.items()}
        types |= {key: (shape, dtype) for key, shape, dtype in stage.gradients}
        # What another program knows the same tensor by. Constants differ between programs.
        labels: dict[str, Any] = {key: (key, *own) for key, own in types.items()}
        labels |= {key: object() if v.kind == "constant" else (v.name, v.layout) for key, v in variables.items()}
        self.settable = {key for key in variables if labels[key] not in self.memory}
        # For each member of a bucket: the bucket, and where it starts and ends there.
        self.places: dict[str, tuple[Tensor, int, int]] = {}
        self.spans: dict[Any, Tensor] = {}

        def zeros(label: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            if label not in self.memory:
                self.memory[label] = torch.zeros(shape, dtype=dtype, device=self.device)
            return self.memory[label]

        tensors: dict[str, Tensor] = {}
        for keys in stage.buckets:
            ends = list(itertools.accumulate(math.prod(types[key][0]) for key in keys))
            bucket = zeros(tuple(map(labels.get, keys)), ends[-1:], types[keys[0]][1])
            for key, bounds in zip(keys, itertools.pairwise([0, *ends])):
                self.places[key] = (bucket, *bounds)
                tensors[key] = self.span(key, key, types[key][0])
                self.memory.setdefault(labels[key], tensors[key])
        tensors |= {key: zeros(labels[key], *types[key]) for key in types if key not in tensors}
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
            # The power of the smaller beta may have underflowed.
            pairs = (first, beta1), (second, beta2)
            power, largest = pairs[beta2 >= beta1]
            steps = round(math.log(power, largest)) if 0 < power < 1 and 0 < largest < 1 else 0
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
            self.sends.pop(peer).wait()
        data = as_bytes(x)
        self.sends[peer] = Started(dist.isend(data, self.processes[peer]), lambda: data, f"the send to rank {peer}")

    def receive(self, shape: Sequence[int], dtype: torch.dtype, peer: int) -> Started:
        out = torch.empty(shape, dtype=dtype, device=self.device)
        return Started(dist.irecv(as_bytes(out), self.processes[peer]), lambda: out, f"the receive from rank {peer}")

    def finish_sends(self) -> None:
        while self.sends:
            self.sends.popitem()[1].wait()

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
        # Each element has one rank that writes it. A partial's terms lie side by side.
        pending = {axis: kind for axis, kind in enumerate(layout.placements) if isinstance(kind, str)}
        terms = torch.zeros(
            *(layout.mesh[axis] for axis in pending), count, *layout.shape, dtype=layout.dtype, device=self.device
        )
        if tiles is not None:
            place = layout.place(self.number)
            if not any(index for index, kind in zip(place, layout.placements) if kind is None):
                terms[*(place[axis] for axis in pending), :, *layout.box(self.number)] = tiles
        self.world.all_reduce(as_bytes(terms), "sum", reuse=True).wait()
        for dim, kind in reversed(list(enumerate(pending.values()))):
            terms = getattr(torch, {"avg": "mean", "max": "amax", "min": "amin"}.get(kind, kind))(terms, dim).to(
                layout.dtype
            )
        return terms


def _hashed(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=7).digest(), "big")
