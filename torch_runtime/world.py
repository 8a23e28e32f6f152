"""All ranks of the job: their process groups, and what they tell each other outside a step.

That talk goes over gloo, so the host never waits for a device.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import atexit
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import as_bytes

T = TypeVar("T")
# The others wait for so long while rank 0 compiles, or writes a model.
_PATIENCE = timedelta(hours=6)
_FIRST_ERROR = "pir-opt: first error"
# For each default group, the groups and meshes that have been made in it. All programs of a process share them.
_MADE: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()
# A destroyed group's threads end only with the last program that holds it, and abort if Python ends first.
atexit.register(gc.collect)


def _message(error: BaseException) -> str:
    """The compiler's own errors need no type in front."""
    if hasattr(error, "hint"):
        return str(error).removeprefix("error: ")
    return f"{type(error).__name__}: {error}"


class World:
    """Every rank calls each method, in one order."""

    def __init__(self, error_type: Callable[[str], Exception] = RuntimeError) -> None:
        """`error_type` is what a rank raises for the error of another."""
        self.error_type = error_type
        self.rank = 0
        self.size = 1
        # Under PyTorch's fake process group, one rank plays its part and no other exists.
        self.is_dry_run = False
        self._made: dict[Any, Any] = {}
        if dist.is_initialized():
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()
            self.is_dry_run = dist.get_backend() == "fake"
            self._made = _MADE.setdefault(dist.group.WORLD, {})
        self.is_alone = self.size == 1 or self.is_dry_run
        # Whether this rank does the work that is done once for all.
        self.leads = self.rank == 0 or self.is_alone

    def _once(self, key: object, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _job_timeout(self) -> timedelta | None:
        """That of the default group. A new group would otherwise wait for half an hour."""
        if self.is_dry_run:
            return None
        default: Any = dist.group.WORLD
        return default._get_backend(default._device_types[0]).options._timeout

    def process_group(self, ranks: Sequence[int], name: str) -> Any:
        """The group for a step's collectives. One rank alone needs none."""
        if len(ranks) == 1:
            return None
        members = tuple(sorted(ranks))
        return self._once(members, lambda: dist.new_group(list(members), self._job_timeout(), group_desc=name))

    def lane(self, number: int, device: torch.device) -> Any:
        """A group of all ranks for sends alone. NCCL runs what one group starts in order, but groups side by side."""

        def make() -> Any:
            group = dist.new_group(timeout=self._job_timeout(), group_desc=f"sends {number}")
            # NCCL connects a group at its first use, which all ranks must join.
            dist.all_reduce(torch.zeros(1, device=device), group=group)
            return group

        return self._once(("lane", number), make)

    def device_mesh(self, device_type: str, ranks: Sequence[int], shape: tuple[int, ...]) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        key = (device_type, tuple(ranks), shape)
        return self._once(key, lambda: DeviceMesh(device_type, torch.tensor(ranks).view(shape)))

    def host_group(self, purpose: str = "talk") -> Any:
        """A thread needs a group with a `purpose` of its own, since its collectives may come in any order with ours."""
        if self.is_alone:
            return None
        return self._once(purpose, lambda: dist.new_group(backend="gloo", timeout=_PATIENCE))

    def all_gather(self, own: T) -> list[T]:
        if self.is_alone:
            return [own]
        found = [own] * self.size
        dist.all_gather_object(found, own, self.host_group())
        return found

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites a contiguous tensor on the host with that of rank 0."""
        if not self.is_alone:
            dist.broadcast(as_bytes(tensor), 0, self.host_group())

    def _step_group(self) -> Any:
        """For what the ranks exchange in each step, which has the job's timeout."""
        return self._once("steps", lambda: dist.new_group(backend="gloo", timeout=self._job_timeout()))

    def numbers(self, own: Sequence[float]) -> list[list[float]]:
        """Those of each rank. All have equally many."""
        if self.is_alone:
            return [list(own)]
        found = torch.zeros(self.size, len(own), dtype=torch.float64)
        found[self.rank] = torch.tensor(own, dtype=torch.float64)
        dist.all_reduce(found, group=self._step_group())
        return found.tolist()

    def ranges(self, numbers: Sequence[float]) -> tuple[list[float], list[float]]:
        """The least and the largest of each number, over the ranks."""
        if self.is_alone:
            return list(numbers), list(numbers)
        both = torch.tensor([[-number for number in numbers], numbers], dtype=torch.float64)
        dist.all_reduce(both, dist.ReduceOp.MAX, self._step_group())
        return (-both[0]).tolist(), both[1].tolist()

    def exchange(self, sent: Mapping[int, Tensor], counts: Mapping[int, int]) -> dict[int, Tensor]:
        """Sends some ranks rows on the host, and returns the rows of which `counts` says that they come from each."""
        ranks = range(self.size)
        data = torch.cat([sent[rank] for rank in sorted(sent)])
        incoming = [counts.get(rank, 0) for rank in ranks]
        outgoing = [len(sent.get(rank, ())) for rank in ranks]
        received = data.new_empty(sum(incoming), *data.shape[1:])
        dist.all_to_all_single(received, data, incoming, outgoing, self._step_group())
        return dict(zip(ranks, received.split(incoming)))

    def together(self, work: Callable[[], T]) -> T:
        """For work without collectives. If it fails on one rank, all raise its error."""
        try:
            result = work()
        except Exception as error:
            self.all_gather(_message(error))
            raise
        for rank, message in enumerate(self.all_gather("")):
            if message:
                raise self.error_type(f"on rank {rank}: {message}")
        return result

    def from_rank_0(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result or its error."""
        results: list[T | None] = [None]

        def work_if_leading() -> None:
            if self.leads:
                results[0] = work()

        self.together(work_if_leading)
        if not self.is_alone:
            dist.broadcast_object_list(results, 0, self.host_group())
        return cast(T, results[0])

    def first_error(self, error: BaseException) -> str:
        """A rank that fails amid collectives leaves its message for the others, which then lose their connection."""
        own = f"on rank {self.rank}: {_message(error)}"
        if not self.is_alone:
            with suppress(RuntimeError, ValueError):
                store: Any = dist.distributed_c10d._get_default_store()
                return store.compare_set(_FIRST_ERROR, "", own).decode()
        return own

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """For work with collectives. If it fails, each rank raises the error that came first."""
        try:
            yield
        except Exception as error:
            first = self.first_error(error)
            if first.startswith(f"on rank {self.rank}:"):
                raise
            raise self.error_type(first) from error
