"""A distributed training step, written by pir-opt. Its jobs are at the end of this file.

    torch.distributed.init_process_group(...)
    program = Program(device="cpu")
    program.load(weights)
    outputs = program.step(feeds)
"""

from __future__ import annotations

import atexit
import gc
import hashlib
import itertools
import json
import math
import os
import pickle
import re
import shutil
import uuid
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar, cast
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import record_function
from torch.utils.weak import WeakTensorKeyDictionary


def piece(start: int, stop: int, ways: int, index: int) -> tuple[int, int]:
    """Each piece gets ceil(n / ways) items until they run out."""
    step = -((start - stop) // ways)
    return min(start + index * step, stop), min(start + (index + 1) * step, stop)


def box_at(
    shape: Sequence[int], mesh: Sequence[int], dims: Sequence[object], place: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    """For each axis of the mesh, `dims` has the dimension that it splits, or anything but a number."""
    box = [(0, size) for size in shape]
    for ways, dim, index in zip(mesh, dims, place):
        if isinstance(dim, int):
            box[dim] = piece(*box[dim], ways, index)
    return tuple(box)


class CollectiveError(RuntimeError):
    """`scope` adds the layer and the job on the way out."""


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Names a job or a layer, for the profiler and for errors."""
    try:
        with record_function(name):
            yield
    except CollectiveError as error:
        what, colon, cause = str(error).partition(": ")
        error.args = (f"{what}, in {name}{colon}{cause}",)
        raise


def job_timeout() -> Any:
    """That of the default group. A new group would otherwise wait for half an hour."""
    world: Any = dist.group.WORLD
    return world._get_backend(world._device_types[0]).options._timeout


class Started(NamedTuple):
    """A collective that is under way."""

    work: Any
    result: Callable[[], Any]
    what: str = ""

    def wait(self) -> Tensor:
        try:
            if self.work is not None:
                self.work.wait()
        except RuntimeError as error:
            raise CollectiveError(f"{self.what} failed: {error}") from None
        return self.result()


def as_bytes(x: Tensor) -> Tensor:
    """Every back end can move these, whatever the dtype."""
    # A tensor of one element or none counts as contiguous whatever its strides.
    return x.contiguous().as_strided([x.numel()], [1]).view(torch.uint8)


class Group:
    """The ranks with which this one does a collective. Each method starts one, and `wait` gives its result."""

    def __init__(self, handle: Any, processes: Sequence[int], index: int, device: torch.device, name: str) -> None:
        self.label = f"in the group '{name}' of {len(processes)} ranks from {min(processes)} to {max(processes)}"
        self.handle, self.size, self.index, self.processes = handle, len(processes), index, processes
        # PyTorch orders a group's members by their numbers, and a mesh need not.
        self.order = None if list(processes) == sorted(processes) else torch.tensor(processes, device=device).argsort()
        # By the ids that they are for, as long as those live. So backward finds the route of forward.
        self.routes = WeakTensorKeyDictionary()

    def reordered(self, x: Tensor, back: bool = False) -> Tensor:
        if self.order is None:
            return x.contiguous()
        return x.reshape(self.size, x.numel() // self.size)[self.order.argsort() if back else self.order].reshape(
            x.shape
        )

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
        return Started(work, lambda: (total / self.size if divides else total).to(dtype), f"all_reduce {self.label}")

    def all_gather(self, x: Tensor) -> Started:
        if self.handle is None:
            return Started(None, x.clone)
        out = x.new_empty(self.size * len(torch.atleast_1d(x)), *x.shape[1:])
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        work = gather(as_bytes(out), as_bytes(x), self.handle, async_op=True)
        return Started(work, lambda: self.reordered(out, back=True), f"all_gather {self.label}")

    def all_to_all(self, x: Tensor) -> Started:
        if self.handle is None:
            return Started(None, x.clone)
        out = x.new_empty(x.shape)
        work = dist.all_to_all_single(as_bytes(out), as_bytes(self.reordered(x)), group=self.handle, async_op=True)
        return Started(work, lambda: self.reordered(out, back=True), f"all_to_all {self.label}")

    def reduce_scatter(self, x: Tensor) -> Started:
        shape, dtype = (len(x) // self.size, *x.shape[1:]), x.dtype
        what = f"reduce_scatter {self.label}"
        if self.handle is None or not (x.is_cuda and x.is_floating_point()):
            # Gloo's own is an all-reduce, which moves twice as much.
            blocks = self.all_to_all(x)
            return Started(blocks.work, lambda: blocks.result().view(self.size, *shape).sum(0).to(dtype), what)
        out, scatter = x.new_empty(shape), getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return Started(scatter(out, self.reordered(x), group=self.handle, async_op=True), lambda: out, what)

    def broadcast(self, x: Tensor, root: int) -> Started:
        out = x.clone(memory_format=torch.contiguous_format)
        return Started(
            self.handle and dist.broadcast(as_bytes(out), self.processes[root], self.handle, True),
            lambda: out,
            f"broadcast {self.label}",
        )

    def routed(self, ids: Tensor, experts_per_rank: int) -> tuple[Tensor, list[int], list[int]]:
        """The rows in the order in which they leave, and how many go to each member and come from each."""
        key = ids._version, experts_per_rank
        if ids not in self.routes or self.routes[ids][0] != key:
            torch._assert_async((ids < self.size * experts_per_rank).all(), "an id names no expert")
            members = torch.where(ids < 0, self.size, ids // experts_per_rank).flatten().long()
            if self.order is not None:
                members = torch.cat([self.order.argsort(), self.order.new_full([1], self.size)])[members]
            counts = members.new_zeros(2, self.size + 1)
            counts[0].scatter_add_(0, members, torch.ones_like(members))
            work = dist.all_to_all_single(counts[1, :-1], counts[0, :-1], group=self.handle, async_op=True)
            Started(work, lambda: counts, f"all_to_all of the tokens' counts {self.label}").wait()
            # The one place where a step waits for the device.
            sent, received = counts[:, :-1].tolist()
            self.routes[ids] = key, members.argsort(stable=True)[: sum(sent)], sent, received
        return self.routes[ids][1:]

    def all_to_all_v(self, x: Tensor, ids: Tensor, experts_per_rank: int, returns: bool) -> Started:
        order, sent, received = self.routed(ids, experts_per_rank)
        rest = x.shape[1 if returns else ids.ndim :]
        rows = x.contiguous() if returns else x.reshape(ids.numel(), *rest)[order]
        leaving, arriving = (received, sent) if returns else (sent, received)
        out = rows.new_empty(sum(arriving), *rest)
        work = dist.all_to_all_single(out, rows, arriving, leaving, self.handle, async_op=True)
        if not returns:
            return Started(work, lambda: out, f"all_to_all_v {self.label}")
        return Started(
            work,
            lambda: out.new_zeros(ids.numel(), *rest).index_copy_(0, order, out).view(*ids.shape, *rest),
            f"all_to_all_v {self.label}",
        )


# It takes the rank, and the tensors that the jobs of its micro-batch hand on.
Job = Callable[[Any, dict[Any, Any]], None]


def as_tensor(array: Any) -> Tensor:
    """PyTorch does not know NumPy's extension for bfloat16."""
    if isinstance(array, Tensor):
        return array.detach()
    return torch.tensor(array.astype("float32") if array.dtype.name == "bfloat16" else array)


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
        return tuple(slice(*bounds) for bounds in box_at(self.shape, self.mesh, self.placements, self.place(rank)))

    def tile_shape(self, rank: int) -> list[int]:
        return [part.stop - part.start for part in self.box(rank)]

    def tile(self, name: str, whole: Any, rank: int) -> Tensor:
        """Of a tensor, an array or a slice of a safetensors file, which reads just that part."""
        whole = whole if hasattr(whole, "shape") or hasattr(whole, "get_shape") else torch.tensor(whole)
        shape = tuple(whole.get_shape() if hasattr(whole, "get_shape") else whole.shape)
        if shape != self.shape and not math.prod(shape) == math.prod(self.shape) == 1:
            raise ValueError(f"'{name}' has shape {list(shape)}, but the program declares {list(self.shape)}")
        part = whole[self.box(rank)] if shape == self.shape and shape else whole[...]
        part = as_tensor(part)
        part = part if shape == self.shape else part.reshape(self.shape)[self.box(rank)]
        is_whole = not (self.dtype.is_floating_point or self.dtype.is_complex)
        # Floats of 8 bits come with scales.
        if part.is_floating_point() and (is_whole or part.itemsize == 1):
            raise ValueError(f"'{name}' holds {part.dtype}, but the program declares {self.dtype}")
        if is_whole and part.dtype != self.dtype and not torch.equal(part.to(self.dtype).long(), part.long()):
            raise ValueError(f"'{name}' holds values that do not fit the declared {self.dtype}")
        for index, reduction in zip(self.place(rank), self.placements):
            if index and reduction in ("sum", "prod"):
                part = torch.full_like(part, reduction == "prod")
        return part


class Variable(NamedTuple):
    """`kind` is weight, buffer, constant, state, rate, or accumulator for one that is zero between updates.

    For an output, it says whether each micro-batch or the update yields it.
    """

    name: str
    layout: Layout
    kind: str
    is_set_by_startup: bool = False
    # The variables from which startup derives it, as a master from its weight.
    sources: tuple[str, ...] = ()


class Piece(NamedTuple):
    """A tensor of a checkpoint, or `copies` of them with their numbers for a `*`, and what it holds of a variable.

    The elements have `shape`. The strides and the offset say where they lie in the one, and in the other.
    """

    key: str
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]
    stored_strides: tuple[int, ...]
    stored_offset: int
    strides: tuple[int, ...]
    offset: int
    copies: int = 1
    # From one copy's offset to the next one's.
    step: int = 0


class Stage(NamedTuple):
    """What some ranks run. The schedule lists each job with its micro-batch, or None for the update."""

    ranks: Sequence[int]
    startup: Job
    derive: Job
    schedule: Sequence[tuple[Job, int | None]]
    # The keys of the tensors that lie side by side, and the shapes and dtypes of those that are no variables.
    buckets: Sequence[Sequence[str]] = ()
    gradients: Sequence[tuple[str, tuple[int, ...], torch.dtype]] = ()
    # The keys of the powers of Adam's betas, with the betas.
    powers: Sequence[tuple[str, str, float, float]] = ()
    # The first op that keeps the step out of a CUDA graph.
    needs_host: str | None = None


class Plan(NamedTuple):
    micro_batches: int
    stages: Sequence[Stage]
    # For each group, its concrete sets of ranks.
    groups: Mapping[str, Sequence[Sequence[int]]]
    # By a key, which is the name unless several meshes declare that.
    variables: Mapping[str, Variable]
    feeds: Mapping[str, Variable]
    outputs: Mapping[str, Variable]
    # From a rank to the elements, the shape and the dtype of each constant.
    constants: Callable[[Any], Sequence[tuple[Any, tuple[int, ...], torch.dtype]]]
    # By a variable's name: its other names, the ways in which checkpoints hold it, and its float32 master.
    aliases: Mapping[str, Sequence[str]]
    stored: Mapping[str, Sequence[Sequence[Sequence[Any]]]]
    masters: Mapping[str, str]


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


# From a micro-batch of the step and an input to the rank's tile, on its device.
Tiles = Callable[[int, Variable], Tensor]


class CapturedStep:
    """The first step runs as usual, and shows which inputs it takes. The second is recorded, and all replay that."""

    def __init__(self, step: Callable[[Tiles], Any]) -> None:
        self.step, self.graph, self.outputs = step, None, None
        self.inputs: list[tuple[int, Variable, Tensor]] | None = None

    def __call__(self, tiles: Tiles) -> Any:
        if self.inputs is None:
            taken: list[tuple[int, Variable, Tensor]] = []

            def noting(index: int, variable: Variable) -> Tensor:
                taken.append((index, variable, tiles(index, variable)))
                return taken[-1][2].clone()

            outputs, self.inputs = self.step(noting), taken
            return outputs
        for index, variable, place in self.inputs:
            place.copy_(tiles(index, variable))
        if self.graph is None:
            graph, places = torch.cuda.CUDAGraph(), iter(self.inputs)
            # NCCL's watchdog asks about earlier collectives meanwhile, from a thread of its own.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self.outputs = self.step(lambda index, variable: next(places)[2])
            self.graph = graph
        self.graph.replay()
        return {name: [tile.clone() for tile in own] for name, own in self.outputs.items()}  # pyright: ignore[reportOptionalMemberAccess]


# What DistributedDataParallel, torch.compile, activation checkpointing and peft add to a name.
WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.|base_model\.model\.)+"
    r"|\.(_orig_mod|_checkpoint_wrapped_module|original_module|modules_to_save|default)(?=\.|$)"
    # The adapters of one module's weights are nested, and differ only in their depth.
    r"|\.base_layer(?=\.)(?!.*\.lora_)"
)


def unwrapped(name: str) -> str:
    return (
        WRAPPERS.sub("", name)
        .replace("LayerNorm.gamma", "LayerNorm.weight")
        .replace("LayerNorm.beta", "LayerNorm.bias")
    )


def shape_of(stored: Any) -> tuple[int, ...]:
    return tuple(stored.get_shape() if hasattr(stored, "get_shape") else getattr(stored, "shape", ()))


class Assembled:
    """A variable that a checkpoint holds in another form. A box of it reads only the pieces that lie in its rows."""

    def __init__(self, shape: tuple[int, ...], parts: Sequence[tuple[Piece, Any]]) -> None:
        self.shape, self.parts = shape, parts

    def __getitem__(self, box: Any) -> Tensor:
        box = box if isinstance(box, tuple) else tuple(slice(0, size) for size in self.shape)
        row = math.prod(self.shape[1:])
        low, high = (box[0].start * row, box[0].stop * row) if box else (0, 1)
        ends = (p.offset + 1 + sum((n - 1) * s for n, s in zip(p.shape, p.strides)) for p, _ in self.parts)
        needed = [(p, stored, end) for (p, stored), end in zip(self.parts, ends) if p.offset < high and end > low]
        start, end = min([low, *(p.offset for p, *_ in needed)]), max([high, *(end for *_, end in needed)])
        flat = None
        for p, stored, _ in needed:
            tensor = as_tensor(stored[...]).clone(memory_format=torch.contiguous_format)
            flat = tensor.new_empty(end - start) if flat is None else flat
            source = tensor.as_strided(p.shape, p.stored_strides, p.stored_offset)
            flat.as_strided(p.shape, p.strides, p.offset - start).copy_(source)
        rows = torch.empty(0) if flat is None else flat[low - start : high - start]
        return rows.view(box[0].stop - box[0].start, *self.shape[1:])[:, *box[1:]] if box else rows.view(())


class Lookup:
    """A checkpoint of a base model fits one with a head, whose names have one more part in front, and the reverse."""

    def __init__(self, plan: Plan, tensors: Mapping[str, Any]) -> None:
        self.plan, self.tensors, self.used = plan, tensors, set[str]()
        self.keys = {unwrapped(key): key for key in tensors}
        names = [unwrapped(v.name) for v in plan.variables.values() if v.kind == "weight"]
        names += [unwrapped(piece[0]) for ways in plan.stored.values() for way in ways for piece in way]
        names += [unwrapped(alias) for aliases in plan.aliases.values() for alias in aliases]
        prefixes = {name.partition(".")[0] + "." for name in (*names, *self.keys) if "." in name}
        shifts = [("", ""), *(pair for prefix in sorted(prefixes) for pair in ((prefix, ""), ("", prefix)))]
        counts = [sum(theirs + name.removeprefix(ours) in self.keys for name in names) for ours, theirs in shifts]
        self.ours, self.theirs = shifts[counts.index(max(counts))]

    def key(self, name: str) -> str | None:
        plain = unwrapped(name)
        shifted = self.theirs + plain.removeprefix(self.ours)
        return name if name in self.tensors else self.keys.get(shifted) or self.keys.get(plain)

    def _assembled(self, name: str, way: Sequence[Sequence[Any]]) -> Assembled | None:
        pieces = [
            piece._replace(key=self.key(piece.key.replace("*", str(i))) or "", offset=piece.offset + i * piece.step)
            for piece in (Piece(*row) for row in way)
            for i in range(piece.copies)
        ]
        if not all(piece.key and shape_of(self.tensors[piece.key]) == piece.stored_shape for piece in pieces):
            return None
        self.used.update(piece.key for piece in pieces)
        return Assembled(self.plan.variables[name].layout.shape, [(p, self.tensors[p.key]) for p in pieces])

    def variable(self, name: str, is_file: bool) -> Any:
        """A square weight may be stored transposed under its own name, so for a file the stored forms come first."""
        key = next(filter(None, map(self.key, (name, *self.plan.aliases.get(name, ())))), None)
        if is_file or key is None or shape_of(self.tensors[key]) != self.plan.variables[name].layout.shape:
            for way in self.plan.stored.get(name, ()):
                if not way:
                    raise ValueError(
                        f"files hold '{name}' in a form that only transformers reads, so load its state_dict"
                    )
                if found := self._assembled(name, way):
                    return found
        self.used.update(filter(None, [key]))
        return None if key is None else self.tensors[key]

    def variables(self, is_file: bool) -> dict[str, Any]:
        names = dict.fromkeys(variable.name for variable in self.plan.variables.values())
        return {name: found for name in names if (found := self.variable(name, is_file)) is not None}

    def refuse_quantized(self) -> None:
        stems = {key.removesuffix(".weight"): key for key in self.used if key.endswith(".weight")}
        for key in self.tensors.keys() - self.used:
            stem, _, last = key.rpartition(".")
            if (
                re.fullmatch(r"weight_(scale|zero_point).*|scales?|SCB|absmax", last)
                and stem.removesuffix(".weight") in stems
            ):
                raise ValueError(f"the checkpoint is quantized, as '{key}' shows, so dequantize it first")


def opened_safetensors(path: Path, stack: ExitStack) -> dict[str, Any]:
    """Of a file or a folder, whose index says which files count. Nothing is read until a part is asked for."""
    from safetensors import SafetensorError, safe_open

    index, paths = (
        path / "model.safetensors.index.json",
        sorted(path.glob("*.safetensors")) if path.is_dir() else [path],
    )
    if index.exists():
        paths = [path / name for name in sorted(set(json.loads(index.read_text("utf-8"))["weight_map"].values()))]
    if missing := [str(one) for one in paths if not one.exists()] if paths else [f"{path}/*.safetensors"]:
        raise FileNotFoundError(f"there is no {', '.join(missing)}")
    tensors: dict[str, Any] = {}
    for one in paths:
        try:
            file = stack.enter_context(safe_open(one, "pt"))
        except SafetensorError as error:
            raise ValueError(f"{one} is damaged: {error}") from None
        for key in list(file.keys()):
            if key in tensors:
                raise ValueError(f"two files of {path} hold '{key}', and no index says which counts")
            tensors[key] = file.get_slice(key)
    return tensors


def put_part(plan: Plan, name: str, part: Tensor, whole: Tensor) -> None:
    """For a weight `<name>:<start>`, which is a part of a packed one."""
    piece = Piece(*plan.stored[name][0][0])
    dim = next((dim for dim, size in enumerate(piece.shape) if size != whole.shape[dim]), 0)
    whole.narrow(dim, int(name.rpartition(":")[2]), piece.shape[dim]).copy_(part)


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f", and {len(names) - 8} others" if names[8:] else "")


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            total = zlib.crc32(block, total)
    return total


def numbered_checkpoints(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("checkpoint-*") if path.name[11:].isdecimal()]
    return sorted(found, key=lambda path: int(path.name[11:]))


class Checkpoints:
    """The ranks coordinate over gloo: NCCL would keep buffers on the first rank for every other."""

    def __init__(self) -> None:
        self.group: Any = dist.new_group(backend="gloo", timeout=job_timeout()) if dist.is_initialized() else None
        self.index, self.size = (dist.get_rank(), dist.get_world_size()) if self.group else (0, 1)
        self.options: dict[str, Any] = {"process_group": self.group, "no_dist": self.group is None}
        self.writer, self.writing = ThreadPoolExecutor(1), list[Future[None]]()

    def everyones(self, own: Any) -> list[Any]:
        found = [own] * self.size
        if self.group:
            dist.all_gather_object(found, own, self.group)
        return found

    def wait(self) -> None:
        while self.writing:
            self.writing.pop().result()

    def _begin(self, unfinished: Path) -> None:
        token = uuid.uuid4().hex
        if self.index == 0:
            shutil.rmtree(unfinished, ignore_errors=True)
            (unfinished / token).mkdir(parents=True)
        token = self.everyones(token)[0]
        apart = [str(rank) for rank, sees in enumerate(self.everyones((unfinished / token).exists())) if not sees]
        if self.index == 0:
            (unfinished / token).rmdir()
        if apart:
            raise ValueError(f"all ranks must share the folder {unfinished.parent}, but not ranks {listed(apart)}")

    def _write(self, folder: Path, state: Mapping[str, Tensor], about: Any, extra: bytes, keep: int) -> None:
        import torch.distributed.checkpoint as dcp

        unfinished = folder / "unfinished"
        dcp.save(dict(state), checkpoint_id=unfinished, **self.options)
        own = {path.name: checksum(path) for path in unfinished.glob(f"__{self.index}_*.distcp")}
        sums = {name: total for one in self.everyones(own) for name, total in one.items()}
        if self.index == 0:
            (unfinished / "extra.pickle").write_bytes(extra)
            sums |= {name: checksum(unfinished / name) for name in (".metadata", "extra.pickle")}
            (unfinished / "about.json").write_text(json.dumps(about | {"checksums": sums}), "utf-8")
            earlier = numbered_checkpoints(folder)
            unfinished.rename(folder / f"checkpoint-{int(earlier[-1].name[11:]) + 1 if earlier else 1}")
            for old in earlier[: max(len(earlier) + 1 - keep, 0)]:
                shutil.rmtree(old.rename(unfinished))
        self.everyones(None)

    def save(self, folder: Path, state: dict[str, Any], about: Any, extra: Any, keep: int, wait: bool) -> None:
        self.wait()
        pickled = pickle.dumps(extra)
        faulty = [name for name in about["trained"] if name in state and not local_part(state[name]).isfinite().all()]
        faulty = sorted({name for names in self.everyones(faulty) for name in names})
        if faulty:
            raise FloatingPointError(f"no checkpoint is saved, since these are not finite: {listed(faulty)}")
        self._begin(folder / "unfinished")
        if wait:
            self._write(folder, state, about, pickled, keep)
        else:
            copies = {name: copied_to_host(tensor) for name, tensor in state.items()}
            self.writing.append(self.writer.submit(self._write, folder, copies, about, pickled, keep))

    def latest(self, folder: Path) -> Path | None:
        """`folder` may be a checkpoint itself."""
        self.wait()
        is_one = (folder.name.startswith("checkpoint-") and any(folder.glob("*.distcp"))) or (
            folder / ".metadata"
        ).exists()
        found = folder if is_one else next(reversed(numbered_checkpoints(folder)), None)
        if len(set(self.everyones(found and found.name))) > 1:
            raise ValueError(f"all ranks must share the folder {folder}, but they see different checkpoints")
        return found

    @staticmethod
    def _damaged(path: Path, what: object) -> ValueError:
        others = numbered_checkpoints(path.parent)
        earlier = others[: others.index(path)] if path in others else []
        return ValueError(f"{path} is damaged: {what}" + (f"; you can resume from {earlier[-1]}" if earlier else ""))

    def contents(self, path: Path) -> tuple[dict[str, Any], dict[str, tuple[int, ...]]]:
        """What it says about itself, which the first format does not, and the shapes of its tensors."""
        import torch.distributed.checkpoint as dcp

        about, shapes, fault = {}, {}, None
        try:
            about = json.loads((path / "about.json").read_text("utf-8")) if (path / "extra.pickle").exists() else {}
            own = list(about.get("checksums", {}).items())[self.index :: self.size]
            fault = next((f"{name} has changed" for name, total in own if checksum(path / name) != total), None)
            entries: Any = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
            shapes = {name: tuple(entry.size) for name, entry in entries.items()}
        except (OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
            fault = fault or str(error)
        for found in filter(None, self.everyones(fault)):
            raise self._damaged(path, found)
        return about, shapes

    def load(self, path: Path, state: dict[str, Tensor]) -> Any:
        """Returns what was saved as `extra`."""
        import torch.distributed.checkpoint as dcp

        try:
            dcp.load(state, checkpoint_id=path, **self.options)
        except dcp.CheckpointException as error:
            raise self._damaged(path, next(iter(error.failures.values()))[0]) from None
        return pickle.loads((path / "extra.pickle").read_bytes()) if (path / "extra.pickle").exists() else None


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def copied_to_host(tensor: Any) -> Tensor:
    """A DTensor keeps its mesh."""
    copy = local_part(tensor).to(torch.device("cpu"), copy=True)
    return type(tensor)(copy, tensor._spec, requires_grad=False) if hasattr(tensor, "to_local") else copy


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


Shape = Sequence[int]


Function = TypeVar("Function", bound=Callable[..., Any])


# From a function to itself, or to what `torch.compile` makes of it.
Compiled = Callable[..., Any]


LOW = (torch.float16, torch.bfloat16)


def wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in LOW else x


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.dtype in LOW else x.dtype


def rows_of(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def filled(shape: Shape, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Not to be written to, since its elements share their memory."""
    return torch.full((), value, dtype=dtype, device=device).expand(shape)


def capability(x: Tensor) -> int:
    """The generation of the tensor's GPU, or 0."""
    return torch.cuda.get_device_capability(x.device)[0] if x.is_cuda else 0


def opaque(results: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[Function], Function]:
    """A compiled function calls this one as it stands. `results` makes empty tensors like those that it returns."""

    def wrap(function: Function) -> Function:
        # Each program that a process loads has ops of its own.
        names = (f"{function.__name__}_{number}" for number in itertools.count())
        name = next(name for name in names if not hasattr(torch.ops.pir, name))
        op = torch.library.custom_op(f"pir::{name}", function, mutates_args=mutates)
        op.register_fake(results)

        def call(*operands: Any, **named: Any) -> Any:
            return (op if torch.compiler.is_compiling() else function)(*operands, **named)

        return cast(Function, call)

    return wrap


# PyTorch multiplies with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in str(getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name"))
)


def suits_onednn(x: Tensor, y: Tensor) -> bool:
    """A small product does not pay for the call."""
    return PREFERS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() * y.shape[1] >= 1 << 20


@opaque(lambda x, y: x.new_empty(len(x), y.shape[1]))
def onednn_product(x: Tensor, y: Tensor) -> Tensor:
    # It is quick for a dense matrix either way round, but not for a slice of one.
    y = y if y.T.is_contiguous() else y.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, y.T, None, "none", [], "")


def linear(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y`, for a matrix `y`."""
    return onednn_product(rows_of(x), y).view(*x.shape[:-1], y.shape[1]) if suits_onednn(x, y) else x @ y


@opaque(lambda total, x, y, adds: None, mutates=["total"])
def product_into(total: Tensor, x: Tensor, y: Tensor, adds: bool) -> None:
    """Writes `x @ y` over `total`, or adds it. A GPU widens 16-bit operands inside the product."""
    if total.dtype == x.dtype and not suits_onednn(x, y):
        total.addmm_(x, y, beta=int(adds))
    elif x.is_cuda and x.dtype in LOW:
        torch.addmm(total, x, y, out_dtype=total.dtype, beta=int(adds), out=total)
    else:
        (total.add_ if adds else total.copy_)(linear(x, y))


def added(xs: Sequence[Tensor]) -> Tensor:
    """Many small tensors take two kernels in all."""
    if xs[0].numel() == 1:
        return torch.stack(list(xs)).sum(0).to(xs[0].dtype)
    total = xs[0] + xs[1]
    for x in xs[2:]:
        total += x
    return total


class Block(NamedTuple):
    """Some queries with the keys that they see. `is_causal` lines the first query up with the first key."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    is_causal: bool
    scale: float


class CpuKernel:
    def forward(self, b: Block) -> Any:
        run = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return run(b.q, b.k, b.v, 0.0, b.is_causal, attn_mask=b.bias, scale=b.scale)

    def backward(self, b: Block, out: Tensor, lse: Tensor, grad: Tensor) -> Any:
        run = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return run(grad, b.q, b.k, b.v, out, lse, 0.0, b.is_causal, attn_mask=b.bias, scale=b.scale)


class CudnnKernel:
    """The fastest from Hopper on. It gets no bias."""

    def forward(self, b: Block) -> Any:
        run = torch.ops.aten._scaled_dot_product_cudnn_attention
        out, lse, *_ = run(b.q, b.k, b.v, None, True, 0.0, b.is_causal, False, scale=b.scale)
        return out, lse.reshape(out.shape[:3])

    def backward(self, b: Block, out: Tensor, lse: Tensor, grad: Tensor) -> Any:
        run, seed = torch.ops.aten._scaled_dot_product_cudnn_attention_backward, out.new_empty((), dtype=torch.int64)
        unused, lengths = (seed, seed, None, None, None), (b.q.shape[2], b.k.shape[2])
        return run(
            grad, b.q, b.k, b.v, out, lse.contiguous()[..., None], *unused, *lengths, 0.0, b.is_causal, scale=b.scale
        )


class EfficientKernel:
    """It takes any bias, and float32, but no grouped heads."""

    def _operands(self, b: Block) -> list[Any]:
        keys, shared = b.k.shape[2], b.q.shape[1] // b.k.shape[1]
        # The bias's rows must begin at multiples of 16.
        bias = None if b.bias is None else F.pad(b.bias.expand(*b.bias.shape[:3], keys), (0, -keys % 16))[..., :keys]
        k, v = (x if shared == 1 else x.repeat_interleave(shared, 1) for x in (b.k, b.v))
        return [b.q, k, v, None if bias is None else bias.expand(*b.q.shape[:3], keys)]

    def forward(self, b: Block) -> Any:
        run = torch.ops.aten._scaled_dot_product_efficient_attention
        out, lse, *_ = run(*self._operands(b), True, 0.0, b.is_causal, scale=b.scale)
        return out, lse[..., : out.shape[2]]

    def backward(self, b: Block, out: Tensor, lse: Tensor, grad: Tensor) -> Any:
        run, seed = torch.ops.aten._scaled_dot_product_efficient_attention_backward, torch.empty((), dtype=torch.int64)
        lse, wanted = F.pad(lse, (0, -lse.shape[2] % 32), value=math.inf), [True, True, True, False]
        q, k, v, _ = run(grad, *self._operands(b), out, lse, seed, seed, 0.0, wanted, b.is_causal, scale=b.scale)
        return q, summed_by_group(k, b.k.shape[1]), summed_by_group(v, b.k.shape[1])


class PlainKernel(NamedTuple):
    """Holds a block's scores, so it can do what the others cannot. It is never told `is_causal`."""

    soft_cap: float | None
    dropout: float
    random: torch.Generator | None

    def _weights(self, b: Block) -> tuple[Tensor, Tensor, Any, Any]:
        """The softmax, its log-sum-exp, dropout's factors, and the slope of the scores."""
        scores, slope = self._product(wide(b.q) * b.scale, wide(b.k).mT), b.scale
        if self.soft_cap:
            bent = scores.div_(self.soft_cap).tanh_()
            scores, slope = bent * self.soft_cap, (1 - bent.square()) * b.scale
        scores = scores if b.bias is None else scores.add_(b.bias)
        top = scores.amax(3, keepdim=True)
        weights = scores.sub_(top.masked_fill(top == -math.inf, 0)).exp_()
        total, kept = weights.sum(3, keepdim=True), 1.0
        if self.dropout:
            kept = torch.empty_like(weights).bernoulli_(1 - self.dropout, generator=self.random) / (1 - self.dropout)
        return weights.div_(total.masked_fill(total == 0, 1)), (top + total.log())[..., 0], kept, slope

    def _product(self, x: Tensor, shared: Tensor) -> Tensor:
        """Neighbouring heads of `x` share one of the other's."""
        return (self._by_group(x, shared) @ shared).view(*x.shape[:3], shared.shape[3])

    def _by_group(self, x: Tensor, shared: Tensor) -> Tensor:
        return x.reshape(*shared.shape[:2], -1, x.shape[3])

    def forward(self, b: Block) -> Any:
        weights, lse, kept, _ = self._weights(b)
        return self._product(weights.mul_(kept), wide(b.v)), lse

    def backward(self, b: Block, out: Tensor, lse: Tensor, grad: Tensor) -> Any:
        (weights, _, kept, slope), grad = self._weights(b), wide(grad)
        v_grad = self._by_group(weights * kept, b.k).mT @ self._by_group(grad, b.k)
        scores = self._product(grad, wide(b.v).mT).mul_(kept)
        scores = scores.sub_((scores * weights).sum(3, keepdim=True)).mul_(weights).mul_(slope)
        return self._product(scores, wide(b.k)), self._by_group(scores, b.k).mT @ self._by_group(wide(b.q), b.k), v_grad


def summed_by_group(x: Tensor, groups: int) -> Tensor:
    return x if x.shape[1] == groups else x.unflatten(1, (groups, -1)).sum(2)


def suits_cudnn(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> bool:
    # What it can do depends on whether there will be a gradient.
    with torch.enable_grad():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        asked = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, is_causal, True)
        return capability(q) >= 9 and torch.backends.cuda.can_use_cudnn_attention(asked)


def suits_flash(q: Tensor, v: Tensor, dropout: float) -> bool:
    """Below Hopper, its gradient with dropout is not there for the widest heads on all GPUs."""
    widest = 192 if dropout and capability(q) < 9 else 256
    return capability(q) >= 8 and q.dtype in LOW and q.shape[3] == v.shape[3] <= widest and q.shape[3] % 8 == 0


def masked_kernel(q: Tensor, v: Tensor) -> Any:
    """The device's kernel that takes a bias, if it has one for these tensors."""
    if q.is_cuda:
        is_aligned = q.shape[3] % 8 == v.shape[3] % 8 == 0 and (q.dtype != torch.bfloat16 or capability(q) >= 8)
        return EfficientKernel() if is_aligned and q.dtype != torch.float64 else None
    return CpuKernel() if q.is_cpu and q.shape[3] == v.shape[3] else None


@contextmanager
def seeded(q: Tensor, random: torch.Generator | None) -> Iterator[None]:
    """The GPU's kernel draws from the default generator, which gets its state back."""
    default: Any = random and torch.cuda.default_generators[q.device.index]
    state = default and default.get_state()
    try:
        yield default and random and default.manual_seed(random.initial_seed())
    finally:
        if default:
            default.set_state(state)


class Scores(NamedTuple):
    """`first` is the first query's position. A query sees `left` keys before its own, and `right` after it."""

    first: int
    left: int | None
    right: int | None
    scale: float
    soft_cap: float | None
    mask_value: float | None

    def seen_by(self, start: int, stop: int, keys: int) -> slice:
        """The keys that any of those queries sees."""
        low = 0 if self.left is None else min(max(self.first + start - self.left, 0), keys)
        return slice(low, keys if self.right is None else max(min(self.first + stop + self.right, keys), low))


def holds_segments(mask: Tensor | None) -> bool:
    return mask is not None and not mask.is_floating_point() and mask.dtype != torch.bool


class Attention:
    """One use of it, with the heads before the sequence. It picks the kernel, and the blocks in which that works."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Scores, dropout: float) -> None:
        self.q, self.k, self.v = (self.by_head(x) for x in (q, k, v))
        self.mask, self.scores, self.dropout, self.queries, self.keys = mask, scores, dropout, q.shape[1], k.shape[1]
        self.seen = self.seen_by(0, self.queries)
        self.first, count = scores.first - self.seen.start, self.seen.stop - self.seen.start
        # Among the keys that are seen at all, a bound may hide none.
        self.left = None if scores.left is None or self.first + self.queries - 1 <= scores.left else scores.left
        self.right = None if scores.right is None or self.first + scores.right >= count - 1 else scores.right
        self.is_causal = self.left is None and self.right is not None and self.first + self.right == 0
        self.is_whole = (self.is_causal or self.left is self.right is None) and not holds_segments(mask)
        self.is_plain = bool(scores.soft_cap or scores.mask_value is not None)
        self.is_empty = not (q.numel() and v.numel() and count)
        is_simple = self.q.is_cuda and self.is_whole and mask is None and not (self.is_plain or dropout)
        self.uses_cudnn = is_simple and suits_cudnn(
            self.q, self.k[:, :, self.seen], self.v[:, :, self.seen], self.is_causal
        )

    def by_head(self, x: Tensor) -> Tensor:
        """The kernels load aligned rows."""
        is_aligned = x.stride(3) == 1 and all(stride % 8 == 0 and stride for stride in x.stride()[:3])
        return (x if is_aligned and x.storage_offset() % 8 == 0 else x.contiguous()).transpose(1, 2)

    def seen_by(self, start: int, stop: int) -> slice:
        """Under a finite `mask_value`, a query that sees no key attends to all."""
        is_bounded = self.scores.mask_value is None
        return self.scores.seen_by(start, stop, self.keys) if is_bounded else slice(0, self.keys)

    def flash_options(self) -> dict[str, Any] | None:
        """For FlashAttention, which lines the last query up with the last key. None if it cannot do this."""
        if self.mask is not None or self.is_plain or not suits_flash(self.q, self.v, self.dropout):
            return None
        shift = self.seen.stop - self.seen.start - self.queries - self.first
        left, right = (None if n is None else n + by for n, by in ((self.left, shift), (self.right, -shift)))
        if min(left or 0, right or 0) < 0 or (shift + self.first < 0 and (left, right) != (None, None)):
            return None
        return {"scale": self.scores.scale, "window_size_left": left, "window_size_right": right}

    def flash_operands(self, *more: Tensor) -> list[Tensor]:
        return [x.transpose(1, 2) for x in (self.q, self.k[:, :, self.seen], self.v[:, :, self.seen], *more)]

    def suits_flex(self) -> bool:
        mask, is_wanted = self.mask, self.scores.soft_cap or holds_segments(self.mask)
        is_by_key = mask is None or (mask.shape[1:] == (1, 1, self.keys) and not mask.is_floating_point())
        fits = self.q.dtype != torch.float64 and min(self.q.shape[3], self.v.shape[3]) >= 16 and not self.dropout
        return bool(self.q.is_cuda and is_wanted and is_by_key and fits and self.scores.mask_value is None)

    def bias(self, rows: slice, keys: slice, has_band: bool, dtype: torch.dtype) -> Tensor | None:
        mask, added, is_seen = self.mask, None, list[Tensor]()
        if mask is not None:
            part = mask[:, :, rows if mask.shape[2] > 1 else slice(1), keys if mask.shape[3] > 1 else slice(1)]
            if holds_segments(mask):
                is_seen.append(part == mask[..., self.scores.first + rows.start : self.scores.first + rows.stop].mT)
            elif mask.dtype == torch.bool:
                is_seen.append(part)
            else:
                added = part.to(dtype)
        if has_band:
            places = torch.arange(rows.start, rows.stop, device=self.q.device) + self.scores.first
            ahead = torch.arange(keys.start, keys.stop, device=self.q.device) - places.view(1, 1, -1, 1)
            is_seen += [] if self.left is None else [ahead >= -self.left]
            is_seen += [] if self.right is None else [ahead <= self.right]
        if not is_seen:
            return added
        added = torch.zeros((), dtype=dtype, device=self.q.device) if added is None else added
        lowered = -math.inf if self.scores.mask_value is None else added + self.scores.mask_value
        return torch.where(math.prod(is_seen[1:], start=is_seen[0]), added, lowered)

    def blocks(self, random: torch.Generator | None) -> Iterator[tuple[Any, slice, slice, Block]]:
        """Each with its kernel, its queries and its keys."""
        kernel = None if self.is_plain or self.dropout else masked_kernel(self.q, self.v)
        kernel, is_whole = CudnnKernel() if self.uses_cudnn else kernel, self.is_whole and kernel is not None
        # A block's scores, or only its bias, stay within some hundred megabytes.
        height = (1 << 25) // max(len(self.q) * (1 if kernel else self.q.shape[1]) * self.keys, 1)
        height = self.queries if is_whole else min(max(height, 16), 1024 if self.q.is_cuda else 256)
        dtype = self.q.dtype if kernel else wide_dtype(self.q)
        for start in () if self.is_empty else range(0, self.queries, height):
            rows = slice(start, min(start + height, self.queries))
            keys = self.seen_by(rows.start, rows.stop)
            if keys.start < keys.stop:
                tensors = self.q[:, :, rows], self.k[:, :, keys], self.v[:, :, keys]
                block = Block(
                    *tensors, self.bias(rows, keys, not is_whole, dtype), is_whole and self.is_causal, self.scores.scale
                )
                yield kernel or PlainKernel(self.scores.soft_cap, self.dropout, random), rows, keys, block

    def forward(
        self, random: torch.Generator | None, compiled: Compiled | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Also what dropout's gradient needs to draw the same."""
        if compiled and not self.is_empty and self.suits_flex():
            return *compiled(flexed, always=True)(self.q, self.k, self.v, self.mask, self.scores), None
        if not self.is_empty and not self.uses_cudnn and (options := self.flash_options()):
            sizes, run = (self.queries, self.seen.stop - self.seen.start), torch.ops.aten._flash_attention_forward
            with seeded(self.q, random):
                out, lse, state, *_ = run(
                    *self.flash_operands(), None, None, *sizes, self.dropout, False, False, **options
                )
            return out.transpose(1, 2), lse, state.view(torch.int64)
        seed, out, lse = random and torch.tensor([random.initial_seed(), 0]), None, None
        for kernel, rows, _, block in self.blocks(random):
            if rows == slice(0, self.queries):
                return *kernel.forward(block), seed
            out, lse = (out, lse) if out is not None and lse is not None else self.nothing_seen()
            out[:, :, rows], lse[:, :, rows] = kernel.forward(block)
        return *(self.nothing_seen() if out is None or lse is None else (out, lse)), seed

    def nothing_seen(self) -> tuple[Tensor, Tensor]:
        batch, heads, queries, _ = self.q.shape
        out = self.q.new_zeros(batch, queries, heads, self.v.shape[3]).transpose(1, 2)
        return out, self.q.new_full((batch, heads, queries), -math.inf, dtype=wide_dtype(self.q))

    def backward(self, out: Tensor, lse: Tensor, grad: Tensor, seed: Tensor | None, compiled: Compiled | None) -> Any:
        if compiled and not self.is_empty and self.suits_flex():
            # Only autograd reaches its gradient, so the forward kernel runs again.
            with torch.enable_grad():
                inputs = [x.detach().requires_grad_() for x in (self.q, self.k, self.v)]
                return torch.autograd.grad(
                    compiled(flexed, always=True)(*inputs, self.mask, self.scores)[0], inputs, grad
                )
        if not self.is_empty and not self.uses_cudnn and (options := self.flash_options()):
            state = (out.new_empty(2, dtype=torch.int64) if seed is None else seed).view(torch.uint64)
            sizes, (*inputs, out, grad) = (
                (self.queries, self.seen.stop - self.seen.start),
                self.flash_operands(out, grad),
            )
            rest = lse.contiguous(), None, None, *sizes, self.dropout, False, state, state[0]
            found = torch.ops.aten._flash_attention_backward(grad, *inputs, out, *rest, **options)
            parts = [(slice(0, self.queries), self.seen, [x.transpose(1, 2) for x in found])]
        else:
            random = None if seed is None else torch.Generator(out.device).manual_seed(int(seed[0]))
            parts = (
                (rows, keys, kernel.backward(block, out[:, :, rows], lse[:, :, rows], grad[:, :, rows]))
                for kernel, rows, keys, block in self.blocks(random)
            )
        totals: list[Tensor] = []
        for rows, keys, found in parts:
            if (rows, keys) == (slice(0, self.queries), slice(0, self.keys)):
                return found
            totals = totals or [torch.zeros_like(x, dtype=wide_dtype(x)) for x in (self.q, self.k, self.v)]
            for total, places, part in zip(totals, (rows, keys, keys), found):
                total[:, :, places].add_(part)
        return totals or [torch.zeros_like(x) for x in (self.q, self.k, self.v)]


def flexed(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Scores) -> tuple[Tensor, Tensor]:
    """Only once it is compiled does this hold no scores."""
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    by_key, cap = None if mask is None else mask[:, 0, 0].expand(len(q), -1), scores.soft_cap

    def is_seen(batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        place = query + scores.first
        seen = key >= (0 if scores.left is None else place - scores.left)
        seen = seen if scores.right is None else seen & (key <= place + scores.right)
        if by_key is None:
            return seen
        return seen & (by_key[batch, key] == by_key[batch, place] if holds_segments(by_key) else by_key[batch, key])

    def capped(score: Tensor, _batch: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
        return cap * (score / cap).tanh() if cap else score

    blocks = create_block_mask(is_seen, None if mask is None else len(q), None, q.shape[2], k.shape[2], q.device)
    asked = {"scale": scores.scale, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
    out, more = flex_attention(q, k, v, capped, blocks, **asked)  # pyright: ignore
    return out, more.lse


def by_position(x: Tensor, like: Tensor) -> Tensor:
    return x.transpose(1, 2).to(like.dtype).contiguous()


@opaque(
    lambda q, k, v, *_: (
        q.new_empty(*q.shape[:3], v.shape[3]),
        q.new_empty(q.transpose(1, 2).shape[:3], dtype=wide_dtype(q)),
    )
)
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    first: int,
    left: int | None,
    right: int | None,
    scale: float,
    soft_cap: float | None,
    mask_value: float | None,
) -> tuple[Tensor, Tensor]:
    out, lse, _ = Attention(q, k, v, mask, Scores(first, left, right, scale, soft_cap, mask_value), 0.0).forward(
        None, None
    )
    return by_position(out, q), lse.contiguous()


@opaque(lambda out, lse, grad, q, k, v, *_: (q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)))
def attend_grad(
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    first: int,
    left: int | None,
    right: int | None,
    scale: float,
    soft_cap: float | None,
    mask_value: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    use = Attention(q, k, v, mask, Scores(first, left, right, scale, soft_cap, mask_value), 0.0)
    q_grad, k_grad, v_grad = use.backward(use.by_head(out), lse, use.by_head(grad), None, None)
    return by_position(q_grad, q), by_position(k_grad, q), by_position(v_grad, q)


def flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    scores: Scores,
    dropout: float = 0.0,
    random: torch.Generator | None = None,
    stored_as: tuple[int, torch.dtype] | None = None,
    compiled: Compiled | None = None,
) -> Any:
    """Without `compiled`, it may be part of a compiled function. Paddle's programs store a longer log-sum-exp."""
    if compiled:
        out, lse, seed = Attention(q, k, v, attn_mask, scores, dropout).forward(random, compiled)
        out = by_position(out, q)
    else:
        (out, lse), seed = attend(q, k, v, attn_mask, *scores), None
    lse = F.pad(lse, (0, stored_as[0] - lse.shape[2])).to(stored_as[1]) if stored_as else lse
    return out, None, lse, seed if dropout else q.new_zeros(2, dtype=torch.int64)


def flash_attn_grad(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    attn_mask: Tensor | None,
    out_grad: Tensor,
    scores: Scores,
    dropout: float = 0.0,
    seed_offset: Tensor | None = None,
    compiled: Compiled | None = None,
) -> Any:
    # One that was rounded to 16 bits is too coarse.
    is_coarse = softmax_lse.dtype in LOW
    lse = flash_attn(q, k, v, attn_mask, scores, compiled=compiled)[2] if is_coarse else softmax_lse[..., : q.shape[1]]
    if not compiled:
        return attend_grad(out, lse, out_grad, q, k, v, attn_mask, *scores)
    use = Attention(q, k, v, attn_mask, scores, dropout)
    return [
        by_position(x, q) for x in use.backward(use.by_head(out), lse, use.by_head(out_grad), seed_offset, compiled)
    ]


def squared_norm(x: Tensor) -> Tensor:
    """A compiler fuses the square into the sum. Eagerly, the product is the one kernel."""
    flat = wide(x).flatten()
    return (flat.square().sum() if torch.compiler.is_compiling() else flat.dot(flat)).reshape(1)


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
    factor: Any = None,
    spends_grad: bool = False,
    counts_steps: bool = False,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
    lr_ratio: float = 1.0,
    coeff: float = 0.01,
    with_decay: bool = False,
) -> None:
    """The gradient still lacks its `factor`. With `spends_grad`, it may be overwritten."""
    exact = master_param if multi_precision and master_param is not None else param
    rate = learning_rate.reshape(()) if lr_ratio == 1 else learning_rate.reshape(()) * lr_ratio
    skips, decay = None if skip_update is None else skip_update.reshape(()), coeff * with_decay
    state = [exact, moment1, moment2, *([moment2_max] if amsgrad and moment2_max is not None else [])]
    is_alike = all(part.dtype == exact.dtype and part.is_contiguous() for part in state) and exact.numel()
    if is_alike and counts_steps and not torch.compiler.is_compiling():
        # The kernel divides the gradient by a scale, in place.
        inverse = torch.ones_like(rate, dtype=torch.float32) / factor if spends_grad else None
        grad = (grad if spends_grad or factor is None else grad * factor).to(exact.dtype).contiguous()
        power = beta2_pow if beta2 >= beta1 else beta1_pow
        steps = power.reshape(()).log().div_(math.log(max(beta1, beta2))).round_().float()
        options: Any = {"beta1": beta1, "beta2": beta2, "eps": epsilon, "amsgrad": amsgrad, "maximize": False}
        options |= {"grad_scale": inverse, "found_inf": None if skips is None else skips.float(), "weight_decay": decay}
        torch._fused_adamw_([exact], [grad], [moment1], [moment2], state[3:], [steps], lr=rate.float(), **options)
    else:
        grad = wide(grad) if factor is None else grad * factor
        first = (wide(moment1) * beta1 + grad * (1 - beta1)).to(moment1.dtype)
        second = (wide(moment2) * beta2 + grad.square() * (1 - beta2)).to(moment2.dtype)
        largest = torch.maximum(state[3], second) if state[3:] else second
        root = (wide(largest) / (1 - beta2_pow.reshape(())).to(rate.dtype)).sqrt() + epsilon
        weight = wide(exact) * (1 - rate * decay) - rate / (1 - beta1_pow.reshape(())).to(rate.dtype) * first / root
        for old, new in zip(state, (weight, first, second, largest)):
            old.copy_(new if skips is None else torch.where(skips, old, new))
    if exact is not param:
        param.copy_(exact)
    if skips is None and not use_global_beta_pow:
        torch._foreach_mul_([beta1_pow, beta2_pow], [beta1, beta2])
    elif skips is not None and not use_global_beta_pow:
        for power, beta in ((beta1_pow, beta1), (beta2_pow, beta2)):
            power.copy_(torch.where(skips, power, power * beta))


def gaussian(shape: Shape, mean: float, std: float, dtype: torch.dtype, random: torch.Generator) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=random.device).normal_(mean, std, generator=random)


def dropout_grad(mask: Tensor | None, out_grad: Tensor, p: float, is_test: bool, mode: str) -> Tensor:
    upscales = mode == "upscale_in_train"
    if is_test or mask is None:
        return out_grad * (1 if upscales else 1 - p)
    return torch.where(mask.bool(), out_grad, 0).mul_(1 / (1 - p) if upscales and p < 1 else 1)


def dropout(x: Tensor, p: float, is_test: bool, mode: str, mask: Tensor) -> Any:
    return dropout_grad(mask, x, p, is_test, mode), mask


LAYOUT_0 = Layout((4, 4), torch.float32, (0,), (1,), ("sum",))
LAYOUT_1 = Layout((4, 4), torch.float32, (0,), (1,), (None,))
LAYOUT_2 = Layout((1,), torch.float32, (0,), (1,), (None,))
LAYOUT_3 = Layout((4, 4), torch.bfloat16, (0,), (1,), (None,))
LAYOUT_4 = Layout((2, 4, 2, 4), torch.float32, (0,), (1,), (0,))
LAYOUT_5 = Layout((), torch.float32, (0,), (1,), ("avg",))
GROUPS = {
}
VARIABLES = {}
for i in range(0, 2):
    VARIABLES[f"layers.{i}.q@GRAD@MERGE"] = Variable(f"layers.{i}.q@GRAD@MERGE", LAYOUT_0, "accumulator", True)
    VARIABLES[f"layers.{i}.k@GRAD@MERGE"] = Variable(f"layers.{i}.k@GRAD@MERGE", LAYOUT_0, "accumulator", True)
    VARIABLES[f"layers.{i}.v@GRAD@MERGE"] = Variable(f"layers.{i}.v@GRAD@MERGE", LAYOUT_0, "accumulator", True)
for i in range(0, 2):
    VARIABLES[f"layers.{i}.q_fp32_master_0"] = Variable(
        f"layers.{i}.q_fp32_master_0", LAYOUT_1, "state", True, (f"layers.{i}.q",))
    VARIABLES[f"layers.{i}.k_fp32_master_0"] = Variable(
        f"layers.{i}.k_fp32_master_0", LAYOUT_1, "state", True, (f"layers.{i}.k",))
    VARIABLES[f"layers.{i}.v_fp32_master_0"] = Variable(
        f"layers.{i}.v_fp32_master_0", LAYOUT_1, "state", True, (f"layers.{i}.v",))
VARIABLES["learning_rate_0"] = Variable("learning_rate_0", LAYOUT_2, "rate", True)
for i in range(0, 2):
    VARIABLES[f"layers.{i}.q_moment1_0"] = Variable(f"layers.{i}.q_moment1_0", LAYOUT_1, "state", True)
    VARIABLES[f"layers.{i}.q_moment2_0"] = Variable(f"layers.{i}.q_moment2_0", LAYOUT_1, "state", True)
    VARIABLES[f"layers.{i}.q_beta1_pow_acc_0"] = Variable(f"layers.{i}.q_beta1_pow_acc_0", LAYOUT_2, "state", True)
    VARIABLES[f"layers.{i}.q_beta2_pow_acc_0"] = Variable(f"layers.{i}.q_beta2_pow_acc_0", LAYOUT_2, "state", True)
    VARIABLES[f"layers.{i}.k_moment1_0"] = Variable(f"layers.{i}.k_moment1_0", LAYOUT_1, "state", True)
    VARIABLES[f"layers.{i}.k_moment2_0"] = Variable(f"layers.{i}.k_moment2_0", LAYOUT_1, "state", True)
    VARIABLES[f"layers.{i}.k_beta1_pow_acc_0"] = Variable(f"layers.{i}.k_beta1_pow_acc_0", LAYOUT_2, "state", True)
    VARIABLES[f"layers.{i}.k_beta2_pow_acc_0"] = Variable(f"layers.{i}.k_beta2_pow_acc_0", LAYOUT_2, "state", True)
    VARIABLES[f"layers.{i}.v_moment1_0"] = Variable(f"layers.{i}.v_moment1_0", LAYOUT_1, "state", True)
    VARIABLES[f"layers.{i}.v_moment2_0"] = Variable(f"layers.{i}.v_moment2_0", LAYOUT_1, "state", True)
    VARIABLES[f"layers.{i}.v_beta1_pow_acc_0"] = Variable(f"layers.{i}.v_beta1_pow_acc_0", LAYOUT_2, "state", True)
    VARIABLES[f"layers.{i}.v_beta2_pow_acc_0"] = Variable(f"layers.{i}.v_beta2_pow_acc_0", LAYOUT_2, "state", True)
for i in range(0, 2):
    VARIABLES[f"layers.{i}.q"] = Variable(f"layers.{i}.q", LAYOUT_3, "weight", True)
    VARIABLES[f"layers.{i}.k"] = Variable(f"layers.{i}.k", LAYOUT_3, "weight", True)
    VARIABLES[f"layers.{i}.v"] = Variable(f"layers.{i}.v", LAYOUT_3, "weight", True)
FEEDS = {}
FEEDS["x"] = Variable("x", LAYOUT_4, "micro-batch")
OUTPUTS = {}
OUTPUTS["loss"] = Variable("loss", LAYOUT_5, "micro-batch")
ALIASES = {}
STORED = {}
MASTERS = {}
for i in range(0, 2):
    MASTERS[f"layers.{i}.q"] = f"layers.{i}.q_fp32_master_0"
    MASTERS[f"layers.{i}.k"] = f"layers.{i}.k_fp32_master_0"
    MASTERS[f"layers.{i}.v"] = f"layers.{i}.v_fp32_master_0"


def constants(rank):
    return []


def forward_layer_part1(x_1, q_1, k_1, v_1):
    cast_1 = x_1.to(torch.bfloat16, copy=True)
    matmul_1 = linear(cast_1, q_1)
    matmul_2 = linear(cast_1, k_1)
    matmul_3 = linear(cast_1, v_1)
    (flash_attn_out_1, _, flash_attn_softmax_lse_1, flash_attn_seed_offset_1) = flash_attn(matmul_1, matmul_2, matmul_3,
        None, scores=Scores(0, None, 0, 0.5, None, None), stored_as=(4, torch.bfloat16))
    del flash_attn_seed_offset_1
    cast_2 = flash_attn_out_1.to(torch.float32, copy=True)
    add_1 = x_1.add_(cast_2)
    return (cast_1, matmul_1, matmul_2, matmul_3, flash_attn_out_1, flash_attn_softmax_lse_1, add_1)


def forward_layer_part2(add_1, q_1, k_1, v_1):
    cast_1 = add_1.to(torch.bfloat16, copy=True)
    matmul_1 = linear(cast_1, q_1)
    matmul_2 = linear(cast_1, k_1)
    matmul_3 = linear(cast_1, v_1)
    (flash_attn_out_1, _, flash_attn_softmax_lse_1, flash_attn_seed_offset_1) = flash_attn(matmul_1, matmul_2, matmul_3,
        None, scores=Scores(0, None, 0, 0.5, None, None), stored_as=(4, torch.bfloat16))
    del flash_attn_seed_offset_1
    cast_2 = flash_attn_out_1.to(torch.float32, copy=True)
    add_2 = cast_2.add_(add_1)
    return (cast_1, matmul_1, matmul_2, matmul_3, flash_attn_out_1, flash_attn_softmax_lse_1, add_2)


def forward_part1(add_1):
    multiply_1 = add_1 * add_1
    del add_1
    mean_1 = multiply_1.mean((0, 1, 2, 3), False)
    return (mean_1)


def backward_layer_part1(multiply_x_grad_1, multiply_y_grad_1, matmul_1, matmul_2, matmul_3, flash_attn_out_1,
    flash_attn_softmax_lse_1, v_1, v_grad_merge_1, cast_1, k_1, k_grad_merge_1, q_1, q_grad_merge_1):
    add_n_1 = (multiply_x_grad_1 + multiply_y_grad_1)
    del multiply_x_grad_1, multiply_y_grad_1
    add_x_grad_1 = add_n_1
    add_y_grad_1 = add_n_1
    del add_n_1
    cast_2 = add_y_grad_1.to(torch.bfloat16, copy=True)
    del add_y_grad_1
    (flash_attn_q_grad_1, flash_attn_k_grad_1, flash_attn_v_grad_1) = flash_attn_grad(matmul_1, matmul_2, matmul_3,
        flash_attn_out_1, flash_attn_softmax_lse_1, None, cast_2, scores=Scores(0, None, 0, 0.5, None, None))
    del matmul_1, matmul_2, matmul_3, flash_attn_out_1, flash_attn_softmax_lse_1, cast_2
    matmul_x_grad_1 = linear(flash_attn_v_grad_1, v_1.T)
    product_into(v_grad_merge_1, rows_of(cast_1).T, rows_of(flash_attn_v_grad_1), adds=True)
    del flash_attn_v_grad_1
    matmul_x_grad_2 = linear(flash_attn_k_grad_1, k_1.T)
    product_into(k_grad_merge_1, rows_of(cast_1).T, rows_of(flash_attn_k_grad_1), adds=True)
    del flash_attn_k_grad_1
    matmul_x_grad_3 = linear(flash_attn_q_grad_1, q_1.T)
    product_into(q_grad_merge_1, rows_of(cast_1).T, rows_of(flash_attn_q_grad_1), adds=True)
    return (add_x_grad_1, matmul_x_grad_1, matmul_x_grad_2, matmul_x_grad_3)


def backward_layer_part2(matmul_x_grad_1, matmul_x_grad_2, matmul_x_grad_3, add_x_grad_1, matmul_1, matmul_2, matmul_3,
    flash_attn_out_1, flash_attn_softmax_lse_1, v_grad_merge_1, cast_1, k_grad_merge_1, q_grad_merge_1):
    cast_2 = matmul_x_grad_1.to(torch.float32, copy=True)
    del matmul_x_grad_1
    cast_3 = matmul_x_grad_2.to(torch.float32, copy=True)
    del matmul_x_grad_2
    cast_4 = matmul_x_grad_3.to(torch.float32, copy=True)
    del matmul_x_grad_3
    add_n_1 = (add_x_grad_1 + cast_2).add_(cast_3).add_(cast_4)
    del add_x_grad_1, cast_2, cast_3, cast_4
    add_y_grad_1 = add_n_1
    del add_n_1
    cast_5 = add_y_grad_1.to(torch.bfloat16, copy=True)
    del add_y_grad_1
    (flash_attn_q_grad_1, flash_attn_k_grad_1, flash_attn_v_grad_1) = flash_attn_grad(matmul_1, matmul_2, matmul_3,
        flash_attn_out_1, flash_attn_softmax_lse_1, None, cast_5, scores=Scores(0, None, 0, 0.5, None, None))
    del matmul_1, matmul_2, matmul_3, flash_attn_out_1, flash_attn_softmax_lse_1, cast_5
    product_into(v_grad_merge_1, rows_of(cast_1).T, rows_of(flash_attn_v_grad_1), adds=True)
    del flash_attn_v_grad_1
    product_into(k_grad_merge_1, rows_of(cast_1).T, rows_of(flash_attn_k_grad_1), adds=True)
    del flash_attn_k_grad_1
    product_into(q_grad_merge_1, rows_of(cast_1).T, rows_of(flash_attn_q_grad_1), adds=True)


def update_layer_part1(q_1, q_grad_merge_1, learning_rate_0_1, q_moment1_0_1, q_moment2_0_1, q_beta1_pow_acc_0_1,
    q_beta2_pow_acc_0_1, q_fp32_master_0_1, reshape_1, counts_steps_1, k_1, k_grad_merge_1, k_moment1_0_1,
    k_moment2_0_1, k_beta1_pow_acc_0_1, k_beta2_pow_acc_0_1, k_fp32_master_0_1, v_1, v_grad_merge_1, v_moment1_0_1,
    v_moment2_0_1, v_beta1_pow_acc_0_1, v_beta2_pow_acc_0_1, v_fp32_master_0_1):
    adamw_(q_1, q_grad_merge_1, learning_rate_0_1, q_moment1_0_1, q_moment2_0_1, None, q_beta1_pow_acc_0_1,
        q_beta2_pow_acc_0_1, q_fp32_master_0_1, None, beta1=0.9, beta2=0.999, epsilon=1e-08,
        factor=reshape_1.reshape(()) * 0.5, spends_grad=True, counts_steps=counts_steps_1, multi_precision=True,
        with_decay=True)
    q_grad_merge_1.fill_(0.0)
    adamw_(k_1, k_grad_merge_1, learning_rate_0_1, k_moment1_0_1, k_moment2_0_1, None, k_beta1_pow_acc_0_1,
        k_beta2_pow_acc_0_1, k_fp32_master_0_1, None, beta1=0.9, beta2=0.999, epsilon=1e-08,
        factor=reshape_1.reshape(()) * 0.5, spends_grad=True, counts_steps=counts_steps_1, multi_precision=True,
        with_decay=True)
    k_grad_merge_1.fill_(0.0)
    adamw_(v_1, v_grad_merge_1, learning_rate_0_1, v_moment1_0_1, v_moment2_0_1, None, v_beta1_pow_acc_0_1,
        v_beta2_pow_acc_0_1, v_fp32_master_0_1, None, beta1=0.9, beta2=0.999, epsilon=1e-08,
        factor=reshape_1.reshape(()) * 0.5, spends_grad=True, counts_steps=counts_steps_1, multi_precision=True,
        with_decay=True)
    del reshape_1
    v_grad_merge_1.fill_(0.0)


def startup_layer1(rank, saved, i):
    with scope(f"layer.{i}"):
        saved["gaussian_1", i] = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32,
            random=rank.random(rank.key(3 * i)))
        saved["gaussian_2", i] = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32,
            random=rank.random(rank.key(3 * i + 1)))
        saved["gaussian_3", i] = gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32,
            random=rank.random(rank.key(3 * i + 2)))


def startup_layer2(rank, saved, i):
    with scope(f"layer.{i}"):
        rank.set(f"layers.{i}.q_moment1_0", filled((4, 4), 0.0, torch.float32, rank.device))
        rank.set(f"layers.{i}.q_moment2_0", filled((4, 4), 0.0, torch.float32, rank.device))
        rank.set(f"layers.{i}.q_beta1_pow_acc_0", filled((1,), 0.9, torch.float32, rank.device))
        rank.set(f"layers.{i}.q_beta2_pow_acc_0", filled((1,), 0.999, torch.float32, rank.device))
        rank.set(f"layers.{i}.k_moment1_0", filled((4, 4), 0.0, torch.float32, rank.device))
        rank.set(f"layers.{i}.k_moment2_0", filled((4, 4), 0.0, torch.float32, rank.device))
        rank.set(f"layers.{i}.k_beta1_pow_acc_0", filled((1,), 0.9, torch.float32, rank.device))
        rank.set(f"layers.{i}.k_beta2_pow_acc_0", filled((1,), 0.999, torch.float32, rank.device))
        rank.set(f"layers.{i}.v_moment1_0", filled((4, 4), 0.0, torch.float32, rank.device))
        rank.set(f"layers.{i}.v_moment2_0", filled((4, 4), 0.0, torch.float32, rank.device))
        rank.set(f"layers.{i}.v_beta1_pow_acc_0", filled((1,), 0.9, torch.float32, rank.device))
        rank.set(f"layers.{i}.v_beta2_pow_acc_0", filled((1,), 0.999, torch.float32, rank.device))


def startup_layer3(rank, saved, i):
    with scope(f"layer.{i}"):
        cast_1 = saved.pop(("gaussian_1", i)).to(torch.bfloat16, copy=True)
        rank.set(f"layers.{i}.q", cast_1)
        cast_2 = cast_1.to(torch.float32, copy=True)
        del cast_1
        rank.set(f"layers.{i}.q_fp32_master_0", cast_2)
        del cast_2
        cast_3 = saved.pop(("gaussian_2", i)).to(torch.bfloat16, copy=True)
        rank.set(f"layers.{i}.k", cast_3)
        cast_4 = cast_3.to(torch.float32, copy=True)
        del cast_3
        rank.set(f"layers.{i}.k_fp32_master_0", cast_4)
        del cast_4
        cast_5 = saved.pop(("gaussian_3", i)).to(torch.bfloat16, copy=True)
        rank.set(f"layers.{i}.v", cast_5)
        cast_6 = cast_5.to(torch.float32, copy=True)
        del cast_5
        rank.set(f"layers.{i}.v_fp32_master_0", cast_6)
        del cast_6


def startup_layer4(rank, saved, i):
    with scope(f"layer.{i}"):
        rank.set(f"layers.{i}.q@GRAD@MERGE", filled((4, 4), 0.0, torch.float32, rank.device))
        rank.set(f"layers.{i}.k@GRAD@MERGE", filled((4, 4), 0.0, torch.float32, rank.device))
        rank.set(f"layers.{i}.v@GRAD@MERGE", filled((4, 4), 0.0, torch.float32, rank.device))


def startup_layer5(rank, saved, i):
    state = rank.state
    with scope(f"layer.{i}"):
        cast_1 = state[f"layers.{i}.q"].to(torch.float32, copy=True)
        rank.set(f"layers.{i}.q_fp32_master_0", cast_1)
        del cast_1
        cast_2 = state[f"layers.{i}.k"].to(torch.float32, copy=True)
        rank.set(f"layers.{i}.k_fp32_master_0", cast_2)
        del cast_2
        cast_3 = state[f"layers.{i}.v"].to(torch.float32, copy=True)
        rank.set(f"layers.{i}.v_fp32_master_0", cast_3)
        del cast_3


def forward_layer1(rank, saved):
    state = rank.state
    with scope("layer.0"):
        x_1 = rank.feed("x")
        (saved["cast_1", 0], saved["matmul_1", 0], saved["matmul_2", 0], saved["matmul_3", 0],
            saved["flash_attn_out_1", 0], saved["flash_attn_softmax_lse_1", 0],
            saved["add_1", 0]) = rank.compiled(forward_layer_part1)(x_1, state["layers.0.q"], state["layers.0.k"],
            state["layers.0.v"])
        del x_1


def forward_layer2(rank, saved):
    state = rank.state
    with scope("layer.1"):
        (saved["cast_1", 1], saved["matmul_1", 1], saved["matmul_2", 1], saved["matmul_3", 1],
            saved["flash_attn_out_1", 1], saved["flash_attn_softmax_lse_1", 1],
            saved["add_1", 1]) = rank.compiled(forward_layer_part2)(saved.pop(("add_1", 0)), state["layers.1.q"],
            state["layers.1.k"], state["layers.1.v"])


def backward_layer1(rank, saved):
    state = rank.state
    with scope("layer.1"):
        (saved["add_x_grad_1", 0], saved["matmul_x_grad_1", 1], saved["matmul_x_grad_2", 1],
            saved["matmul_x_grad_3", 1]) = rank.compiled(backward_layer_part1)(saved.pop(("multiply_x_grad_", 1)),
            saved.pop(("multiply_y_grad_", 1)), saved.pop(("matmul_1", 1)), saved.pop(("matmul_2", 1)),
            saved.pop(("matmul_3", 1)), saved.pop(("flash_attn_out_1", 1)), saved.pop(("flash_attn_softmax_lse_1", 1)),
            state["layers.1.v"], state["layers.1.v@GRAD@MERGE"], saved.pop(("cast_1", 1)), state["layers.1.k"],
            state["layers.1.k@GRAD@MERGE"], state["layers.1.q"], state["layers.1.q@GRAD@MERGE"])


def backward_layer2(rank, saved):
    state = rank.state
    with scope("layer.0"):
        rank.compiled(backward_layer_part2)(saved.pop(("matmul_x_grad_1", 1)), saved.pop(("matmul_x_grad_2", 1)),
            saved.pop(("matmul_x_grad_3", 1)), saved.pop(("add_x_grad_1", 0)), saved.pop(("matmul_1", 0)),
            saved.pop(("matmul_2", 0)), saved.pop(("matmul_3", 0)), saved.pop(("flash_attn_out_1", 0)),
            saved.pop(("flash_attn_softmax_lse_1", 0)), state["layers.0.v@GRAD@MERGE"], saved.pop(("cast_1", 0)),
            state["layers.0.k@GRAD@MERGE"], state["layers.0.q@GRAD@MERGE"])


def update_layer1(rank, saved, i):
    state = rank.state
    with scope(f"layer.{i}"):
        saved["squared_l2_norm_1", i] = squared_norm(state[f"layers.{i}.q@GRAD@MERGE"]).to(torch.float32) * (0.5) ** 2
        saved["squared_l2_norm_2", i] = squared_norm(state[f"layers.{i}.k@GRAD@MERGE"]).to(torch.float32) * (0.5) ** 2
        saved["squared_l2_norm_3", i] = squared_norm(state[f"layers.{i}.v@GRAD@MERGE"]).to(torch.float32) * (0.5) ** 2


def update_layer2(rank, saved):
    state = rank.state
    with scope("layer.0"):
        rank.compiled(update_layer_part1)(state["layers.0.q"], state["layers.0.q@GRAD@MERGE"], state["learning_rate_0"],
            state["layers.0.q_moment1_0"], state["layers.0.q_moment2_0"], state["layers.0.q_beta1_pow_acc_0"],
            state["layers.0.q_beta2_pow_acc_0"], state["layers.0.q_fp32_master_0"], saved["reshape_", 1],
            rank.counts_steps, state["layers.0.k"], state["layers.0.k@GRAD@MERGE"], state["layers.0.k_moment1_0"],
            state["layers.0.k_moment2_0"], state["layers.0.k_beta1_pow_acc_0"], state["layers.0.k_beta2_pow_acc_0"],
            state["layers.0.k_fp32_master_0"], state["layers.0.v"], state["layers.0.v@GRAD@MERGE"],
            state["layers.0.v_moment1_0"], state["layers.0.v_moment2_0"], state["layers.0.v_beta1_pow_acc_0"],
            state["layers.0.v_beta2_pow_acc_0"], state["layers.0.v_fp32_master_0"])


def update_layer3(rank, saved):
    state = rank.state
    with scope("layer.1"):
        rank.compiled(update_layer_part1)(state["layers.1.q"], state["layers.1.q@GRAD@MERGE"], state["learning_rate_0"],
            state["layers.1.q_moment1_0"], state["layers.1.q_moment2_0"], state["layers.1.q_beta1_pow_acc_0"],
            state["layers.1.q_beta2_pow_acc_0"], state["layers.1.q_fp32_master_0"], saved.pop(("reshape_", 1)),
            rank.counts_steps, state["layers.1.k"], state["layers.1.k@GRAD@MERGE"], state["layers.1.k_moment1_0"],
            state["layers.1.k_moment2_0"], state["layers.1.k_beta1_pow_acc_0"], state["layers.1.k_beta2_pow_acc_0"],
            state["layers.1.k_fp32_master_0"], state["layers.1.v"], state["layers.1.v@GRAD@MERGE"],
            state["layers.1.v_moment1_0"], state["layers.1.v_moment2_0"], state["layers.1.v_beta1_pow_acc_0"],
            state["layers.1.v_beta2_pow_acc_0"], state["layers.1.v_fp32_master_0"])


def startup(rank, saved):
    # Sets the variables, on rank 0.
    startup_layer1(rank, saved, 0)
    startup_layer1(rank, saved, 1)
    rank.set("learning_rate_0", filled((1,), 0.01, torch.float32, rank.device))
    startup_layer2(rank, saved, 0)
    startup_layer2(rank, saved, 1)
    startup_layer3(rank, saved, 0)
    startup_layer3(rank, saved, 1)
    startup_layer4(rank, saved, 0)
    startup_layer4(rank, saved, 1)


def derive(rank, saved):
    # Sets what follows from loaded variables, on rank 0.
    gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(0)))
    gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(1)))
    gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(2)))
    gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(3)))
    gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(4)))
    gaussian(shape=(4, 4), mean=0.0, std=0.5, dtype=torch.float32, random=rank.random(rank.key(5)))
    startup_layer5(rank, saved, 0)
    startup_layer5(rank, saved, 1)


def run_forward(rank, saved):
    # The job 'forward' of rank 0.
    forward_layer1(rank, saved)
    forward_layer2(rank, saved)
    mean_1 = rank.compiled(forward_part1)(saved["add_1", 1])
    rank.output("loss", mean_1)
    del mean_1


def run_backward(rank, saved):
    # The job 'backward' of rank 0.
    mean_grad_1 = (filled((), 1.0, torch.float32, rank.device).reshape((1, 1, 1, 1)) / 64).expand((2, 4, 2, 4))
    saved["multiply_x_grad_", 1] = mean_grad_1 * saved["add_1", 1]
    saved["multiply_y_grad_", 1] = mean_grad_1 * saved.pop(("add_1", 1))
    del mean_grad_1
    backward_layer1(rank, saved)
    backward_layer2(rank, saved)


def run_optimizer(rank, saved):
    # The job 'optimizer' of rank 0.
    update_layer1(rank, saved, 0)
    update_layer1(rank, saved, 1)
    add_n_1 = added([item for i in range(0, 2) for item in [saved.pop(("squared_l2_norm_1", i)),
        saved.pop(("squared_l2_norm_2", i)), saved.pop(("squared_l2_norm_3", i))]])
    sqrt_1 = add_n_1.sqrt_()
    del add_n_1
    maximum_1 = sqrt_1.maximum(filled((1,), 1.0, torch.float32, rank.device))
    del sqrt_1
    divide_1 = filled((1,), 1.0, torch.float32, rank.device) / maximum_1
    del maximum_1
    saved["reshape_", 1] = divide_1.reshape(())
    del divide_1
    update_layer2(rank, saved)
    update_layer3(rank, saved)


STAGES = [
    Stage(
        (0,), startup, derive,
        schedule=[*[item for i in range(0, 2) for item in [(run_forward, i), (run_backward, i)]],
            (run_optimizer, None)],
        buckets=[item for i in range(1, -1, -1) for item in [[f"layers.{i}.v@GRAD@MERGE"], [f"layers.{i}.k@GRAD@MERGE"],
            [f"layers.{i}.q@GRAD@MERGE"]]],
        powers=[item for i in range(0, 2)
            for item in [(f"layers.{i}.q_beta1_pow_acc_0", f"layers.{i}.q_beta2_pow_acc_0", 0.9, 0.999),
            (f"layers.{i}.k_beta1_pow_acc_0", f"layers.{i}.k_beta2_pow_acc_0", 0.9, 0.999),
            (f"layers.{i}.v_beta1_pow_acc_0", f"layers.{i}.v_beta2_pow_acc_0", 0.9, 0.999)]],
    ),
]


class Program(Trainer):
    plan = Plan(2, STAGES, GROUPS, VARIABLES, FEEDS, OUTPUTS, constants, ALIASES, STORED, MASTERS)
