"""Groups of ranks, and what they do together."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function
from torch.utils.weak import WeakTensorKeyDictionary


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
