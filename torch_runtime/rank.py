"""What a job sees of its rank: variables, feeds, groups and random numbers."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import Communicator, Started, as_bytes
from .manifest import Manifest, Sharding, Variable
from .memory import Memory
from .offloading import HostLink
from .peer_memory import FusedMatmuls, seats_of
from .sizes import Tile, carrier, marking, nearly_equal
from .world import World

# Sends go onwards or back, and from a stage with an even or an odd number.
_LANES = 4
_REDUCTIONS = {"avg": "mean", "max": "amax", "min": "amin"}


def _hashed(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=7).digest(), "big")


def _slices(box: Sequence[tuple[int, int]]) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in box)


def _are_powers(first: float, second: float, beta1: float, beta2: float) -> bool:
    """Whether they are the two betas to one whole power."""
    # The power of the smaller beta may have underflowed.
    beta, power = max((beta1, first), (beta2, second))
    if not (0 < power < 1 and 0 < beta < 1):
        return False
    steps = round(math.log(power, beta))
    pairs = ((first, beta1), (second, beta2))
    return steps > 0 and all(math.isclose(1 - found, 1 - base**steps, rel_tol=1e-4) for found, base in pairs)


class Anomaly(NamedTuple):
    # Whether an operand was not finite either.
    is_inherited: bool
    what: str


# Inductor then updates or copies many weights with one kernel, as it does for PyTorch's own `foreach` optimizers.
SIDE_BY_SIDE: dict[str, Any] = {
    "combo_kernels": True,
    "combo_kernels_pointwise_only": True,
    "combo_kernels_autotune": 0,
    "combo_kernel_max_num_nodes": 32,
}


class Rank:
    def __init__(
        self, plan: Manifest, device: torch.device, seed: int, compile: bool | str, pool: MutableMapping[Any, Tensor]
    ) -> None:
        self.plan = plan
        self.device = device
        self.seed = seed
        self.compile = compile
        self.world = World()
        # A program's ranks need not be numbered from 0, as the processes are.
        ranks = sorted(rank for stage in plan.stages for rank in stage.ranks)
        if self.world.size != len(ranks):
            raise RuntimeError(f"the program needs a process group of {len(ranks)}, but it has {self.world.size}")
        self.processes = {rank: index for index, rank in enumerate(ranks)}
        self.number = ranks[self.world.rank]
        self.stage = next(stage for stage in plan.stages if self.number in stage.ranks)
        self.groups = self._communicators()
        handle = None
        if self.world.size > 1:
            handle = dist.group.WORLD
        self.everyone = Communicator(handle, range(self.world.size), self.world.rank, device, "world")
        self._stage_of = {rank: index for index, stage in enumerate(plan.stages) for rank in stage.ranks}
        self._lanes: list[Any] = []
        if any(stage.sends for stage in plan.stages):
            self._lanes = [self.world.lane(number, device) for number in range(_LANES)]
        self.fused: dict[str, FusedMatmuls] = {}
        if any(stage.fuses_matmuls for stage in plan.stages):
            seats = seats_of(self.world, device)
            self.fused = {name: FusedMatmuls(group, seats) for name, group in self.groups.items()}

        self.memory = Memory(plan, self.stage, self.number, device, pool)
        self.state = self.memory.state
        self.lasting = self.memory.lasting
        self.span = self.memory.span
        self.host = HostLink(device)
        self.constants = [
            torch.tensor(elements, dtype=dtype, device=device).reshape(shape)
            for elements, shape, dtype in plan.constants(self)
        ]
        # The variables that `set` may write to.
        self.settable = self.memory.new
        # Whether the powers of Adam's betas count whole steps, which is all that PyTorch's fused Adam can be told.
        self.counts_steps = False
        self._compiled: dict[Any, Any] = {}
        self._sends: dict[int, Started] = {}

        # The running micro-batch: its index in the step, whether the update follows it, and the number that seeds it.
        self.micro_batch = 0
        self.is_last = False
        self.draw = 0
        # Whether it has to quantize the weights, which the later ones then find.
        self.is_first = True
        self.sizes: Mapping[str, int] = {}
        self.carrier = carrier
        self.shard_of_feed: Callable[[Variable], Tensor]
        self.outputs: dict[str, dict[int, Tensor]] = {}
        # The first op whose result was not finite, in a program that checks for that.
        self.anomaly: Anomaly | None = None

    def _communicators(self) -> dict[str, Communicator]:
        """Every process must make every group, in one order."""
        own: dict[str, Communicator] = {}
        for name, rings in self.plan.groups.items():
            for ring in rings:
                processes = [self.processes[rank] for rank in ring]
                handle = self.world.process_group(processes, name)
                if self.number in ring:
                    own[name] = Communicator(handle, processes, ring.index(self.number), self.device, name)
        return own

    def compiled(
        self,
        function: Any,
        dynamic: bool = False,
        always: bool = False,
        varying: Sequence[tuple[int, int]] = (),
        side_by_side: bool = False,
    ) -> Any:
        if not (self.compile or always):
            return function
        if not self.plan.symbols:
            varying = ()
        if function not in self._compiled:
            backend = "inductor"
            if isinstance(self.compile, str):
                backend = self.compile
            is_dynamic = dynamic
            if varying:
                # An offset that follows from a size then becomes dynamic once it has changed.
                is_dynamic = None
            options = None
            if side_by_side and backend == "inductor" and self.device.type == "cuda":
                options = SIDE_BY_SIDE
            self._compiled[function] = torch.compile(
                function, fullgraph=True, dynamic=is_dynamic, backend=backend, options=options
            )
        if varying:
            return marking(self._compiled[function], varying)
        return self._compiled[function]

    def tiles(self, units: int, most: int) -> Iterator[Tile]:
        """Meanwhile the size `tile` is the present one's count of units."""
        for part in nearly_equal(units, min(most, units)):
            self.sizes = {**self.sizes, "tile": part.stop - part.start}
            yield Tile(part.start, part.stop, units)

    def note_powers(self) -> None:
        """Sets `counts_steps`. It waits for the device."""
        self.counts_steps = True
        if self.stage.powers and not self.world.is_dry_run:
            pairs = [self.state[key].reshape(()).double() for entry in self.stage.powers for key in entry[:2]]
            found = torch.stack(pairs).view(-1, 2).tolist()
            self.counts_steps = all(
                _are_powers(pair[0], pair[1], *entry[2:]) for pair, entry in zip(found, self.stage.powers)
            )

    def on_device(self, shard: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy. From pinned memory, it does not make the host wait."""
        is_gpu = self.device.type == "cuda"
        if is_gpu and shard.is_cpu:
            shard = torch.empty(shard.shape, dtype=dtype, pin_memory=True).copy_(shard)
        return shard.to(self.device, dtype, non_blocking=is_gpu, copy=True, memory_format=torch.contiguous_format)

    def on_host(self, seed: int) -> Tensor:
        return torch.tensor([seed], dtype=torch.int32)

    def feed(self, key: str) -> Tensor:
        return self.shard_of_feed(self.plan.feeds[key])

    def output(self, name: str, shard: Tensor) -> None:
        self.outputs.setdefault(name, {})[self.micro_batch] = shard

    def check_finite(self, x: Tensor, sources: Sequence[Tensor] | None, what: str) -> None:
        """An infinity that only passes through, as a mask's does, is no fault. It waits for the device."""
        if self.anomaly is None and not x.isfinite().all():
            is_inherited = not all(source.isfinite().all() for source in sources or ())
            if not is_inherited or x.isnan().any():
                self.anomaly = Anomaly(is_inherited, what)

    def set(self, key: str, shard: Tensor) -> None:
        if key in self.settable:
            self.state[key].copy_(shard)

    def key(self, op: int) -> int:
        """A seed for one op in this micro-batch."""
        return _hashed(self.seed, op, self.draw) % (2**31 - 1) + 1

    def random(self, key: int, offset: Sequence[int] = ()) -> torch.Generator:
        """Shards at different offsets draw different numbers, and equal shards the same."""
        return torch.Generator(self.device).manual_seed(_hashed(key, *offset))

    def _lane(self, sender: int, receiver: int) -> Any:
        """A stage of a pipeline has another for each neighbour and direction, so no transfer waits for another."""
        first = self._stage_of[sender]
        second = self._stage_of[receiver]
        goes_on = second - first == 1 or first - second > 1
        return self._lanes[2 * goes_on + first % 2]

    def _transfer(self, operation: Any, x: Tensor, peer: int, lane: Any) -> Any:
        (work,) = dist.batch_isend_irecv([dist.P2POp(operation, as_bytes(x), self.processes[peer], lane)])
        return work

    def send(self, x: Tensor, peer: int) -> None:
        """It returns at once, unless the peer has yet to take the tensor before."""
        if peer in self._sends:
            self._sends.pop(peer).wait()
        data = x.contiguous()
        work = self._transfer(dist.isend, data, peer, self._lane(self.number, peer))
        self._sends[peer] = Started(work, lambda: data, f"the send to rank {peer}")

    def receive(self, shape: Sequence[int], dtype: torch.dtype, peer: int) -> Started:
        out = torch.empty(shape, dtype=dtype, device=self.device)
        work = self._transfer(dist.irecv, out, peer, self._lane(peer, self.number))
        return Started(work, lambda: out, f"the receive from rank {peer}")

    def finish_sends(self) -> None:
        while self._sends:
            self._sends.popitem()[1].wait()

    def exchange(self, x: Any, shape: Sequence[int] | None, dtype: torch.dtype, moves: Sequence[Any]) -> Any:
        """Each move has a peer, the box that it takes of `x`, and the box that it fills of the result."""
        out: Any = None
        if shape is not None:
            out = torch.empty(shape, dtype=dtype, device=self.device)
        for peer, taken, filled in moves:
            if filled is None:
                self.send(x[_slices(taken)].clone(), peer)
            elif taken is None:
                out[_slices(filled)] = self.receive(out[_slices(filled)].shape, dtype, peer).wait()
            else:
                out[_slices(filled)] = x[_slices(taken)]
        return out

    def whole(self, sharding: Sharding, shards: Tensor | None, count: int) -> Tensor:
        """`count` global tensors, on every rank. All ranks call this, with None if they hold no part."""
        sharding = sharding.at(self)
        if shards is not None and sharding.is_whole_on(self.world.size):
            return shards
        # Each element has one rank that writes it. The terms of a partial lie side by side.
        partial_axes = [axis for axis, placement in enumerate(sharding.placements) if isinstance(placement, str)]
        ways = [sharding.mesh[axis] for axis in partial_axes]
        terms = torch.zeros(*ways, count, *sharding.shape, dtype=sharding.dtype, device=self.device)
        if shards is not None:
            coordinates = sharding.coordinates(self.number)
            is_replica = any(index for index, placement in zip(coordinates, sharding.placements) if placement is None)
            if not is_replica:
                terms[*(coordinates[axis] for axis in partial_axes), :, *sharding.box(self.number)] = shards
        self.everyone.all_reduce(as_bytes(terms), "sum", reuse=True).wait()
        for dim, axis in reversed(list(enumerate(partial_axes))):
            reduction = str(sharding.placements[axis])
            terms = getattr(torch, _REDUCTIONS.get(reduction, reduction))(terms, dim).to(sharding.dtype)
        return terms

    def device_mesh(self, sharding: Sharding) -> Any:
        """All ranks call this, the first time."""
        return self.world.device_mesh(
            self.device.type, [self.processes[rank] for rank in sharding.ranks], sharding.mesh
        )

    def as_dtensor(self, sharding: Sharding, shard: Tensor | None) -> Tensor:
        """It shares the shard's memory. All ranks call this, with None if they are not on the mesh."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        mesh = self.device_mesh(sharding)
        placements: list[Any] = [Replicate()] * len(sharding.mesh)
        for axis, dim in enumerate(sharding.placements):
            if isinstance(dim, int):
                placements[axis] = Shard(dim)
        if shard is None:
            shard = torch.empty(0, dtype=sharding.dtype, device=self.device)
        whole = torch.empty(sharding.shape, device="meta")
        return DTensor.from_local(shard, mesh, placements, shape=whole.shape, stride=whole.stride())
