"""The collectives of a step."""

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

from .operations.common import version_of

# Gloo and NCCL cannot reduce these types.
_CARRIERS = {torch.bool: torch.uint8, torch.int16: torch.int32}
_REDUCTIONS = {"avg": "SUM", "prod": "PRODUCT", "any": "MAX", "all": "MIN"}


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


class Started(NamedTuple):
    """A collective that is under way."""

    work: Any
    result: Callable[[], Any]
    what: str = ""
    # NCCL holds what it sends until the wait. A dry run's process group does not, and would show too small a peak.
    sent: Tensor | None = None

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


class _Gathers:
    """All-gathers that are one call. NCCL runs them in one kernel, each straight into its own tensor."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        # The result and the operand of each.
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self.work: Any = None
        self.has_started = False

    def start(self) -> None:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        if len(self.pairs) == 1:
            self.work = gather(*self.pairs[0], self.handle, async_op=True)
        else:
            with dist._coalescing_manager(self.handle, async_ops=True) as self.work:
                for pair in self.pairs:
                    gather(*pair, self.handle, async_op=True)
        self.pairs = []
        self.has_started = True

    def wait(self) -> None:
        if not self.has_started:
            self.start()
        if self.work is not None:
            self.work.wait()
        # The work holds all results, and one may be needed for much longer than another.
        self.work = None


class _Route(NamedTuple):
    # The rows in the order in which they leave, and how many go to each member and come from each.
    order: Tensor
    sent: list[int]
    received: list[int]


class Communicator:
    """The ranks with which this one does a collective. Each method starts one, and `wait` gives its result."""

    def __init__(self, handle: Any, processes: Sequence[int], index: int, device: torch.device, name: str) -> None:
        """`handle` is the process group, or None for one rank alone. `index` is this rank's place in `processes`."""
        self.handle = handle
        self.processes = processes
        self.size = len(processes)
        self.index = index
        self.label = f"in the group '{name}' of {len(processes)} ranks from {min(processes)} to {max(processes)}"
        # PyTorch orders a group's members by their numbers, and a mesh need not.
        self.order = None
        if list(processes) != sorted(processes):
            self.order = torch.tensor(processes, device=device).argsort()
        # A route lasts as long as the ids that it is for, so backward finds that of forward.
        self.routes = WeakTensorKeyDictionary()
        self._put_off: _Gathers | None = None

    def _reordered(self, x: Tensor, back: bool = False) -> Tensor:
        """Brings the members' blocks from the mesh's order into PyTorch's, or back."""
        if self.order is None:
            return x.contiguous()
        order = self.order
        if back:
            order = order.argsort()
        return x.reshape(self.size, x.numel() // self.size)[order].reshape(x.shape)

    def all_reduce(self, x: Tensor, reduction: str, reuse: bool = False) -> Started:
        dtype = x.dtype
        total = x.to(_CARRIERS.get(dtype, dtype), memory_format=torch.contiguous_format, copy=not reuse).contiguous()
        if reduction == "avg" and total.is_floating_point():
            # It is divided before the sum, which could overflow in 16 bits.
            total /= self.size
        operation = getattr(dist.ReduceOp, _REDUCTIONS.get(reduction, reduction.upper()))
        work = self.handle and dist.all_reduce(total, operation, self.handle, async_op=True)

        def result() -> Tensor:
            if reduction == "avg" and not total.is_floating_point():
                return (total / self.size).to(dtype)
            return total.to(dtype)

        return Started(work, result, f"all_reduce {self.label}")

    def all_gather(self, x: Tensor, with_next: bool = False, into: Tensor | None = None) -> Started:
        """`with_next` puts its start off until the group's next gather, so that the two are one call."""
        out = into
        if out is None:
            out = x.new_empty(self.size * len(torch.atleast_1d(x)), *x.shape[1:])
        if self.handle is None:
            return Started(None, lambda: out.copy_(x))
        gathers = self._put_off
        if gathers is None or gathers.has_started:
            gathers = _Gathers(self.handle)
        gathers.pairs.append((as_bytes(out), as_bytes(x)))
        self._put_off = None
        if with_next:
            self._put_off = gathers
        else:
            gathers.start()

        def in_order() -> Tensor:
            if self.order is None:
                return out
            return out.copy_(self._reordered(out, back=True))

        return Started(gathers, in_order, f"all_gather {self.label}")

    def all_to_all(self, x: Tensor) -> Started:
        if self.handle is None:
            return Started(None, x.clone)
        out = x.new_empty(x.shape)
        work = dist.all_to_all_single(as_bytes(out), as_bytes(self._reordered(x)), group=self.handle, async_op=True)
        return Started(work, lambda: self._reordered(out, back=True), f"all_to_all {self.label}")

    def reduce_scatter(self, x: Tensor) -> Started:
        shape = (len(x) // self.size, *x.shape[1:])
        dtype = x.dtype
        what = f"reduce_scatter {self.label}"
        if self.handle is None or not (x.is_cuda and x.is_floating_point()):
            # Gloo's own is an all-reduce, which moves twice as much.
            blocks = self.all_to_all(x)
            return Started(blocks.work, lambda: blocks.result().view(self.size, *shape).sum(0).to(dtype), what)
        out = x.new_empty(shape)
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        sent = self._reordered(x)
        return Started(scatter(out, sent, group=self.handle, async_op=True), lambda: out, what, sent)

    def broadcast(self, x: Tensor, root: int) -> Started:
        out = x.clone(memory_format=torch.contiguous_format)
        work = self.handle and dist.broadcast(as_bytes(out), self.processes[root], self.handle, async_op=True)
        return Started(work, lambda: out, f"broadcast {self.label}")

    def _new_route(self, ids: Tensor, experts_per_rank: int) -> _Route:
        torch._assert_async((ids < self.size * experts_per_rank).all(), "an id names no expert")
        # The rows that are dropped go to one more member, which does not exist.
        members = torch.where(ids < 0, self.size, ids // experts_per_rank).flatten().long()
        if self.order is not None:
            members = torch.cat([self.order.argsort(), self.order.new_full([1], self.size)])[members]
        counts = members.new_zeros(2, self.size + 1)
        counts[0].scatter_add_(0, members, torch.ones_like(members))
        work = dist.all_to_all_single(counts[1, :-1], counts[0, :-1], group=self.handle, async_op=True)
        Started(work, lambda: counts, f"all_to_all of the tokens' counts {self.label}").wait()
        # This is the one place where a step waits for the device.
        sent, received = counts[:, :-1].tolist()
        return _Route(members.argsort(stable=True)[: sum(sent)], sent, received)

    def _route(self, ids: Tensor, experts_per_rank: int) -> _Route:
        key = (version_of(ids), experts_per_rank)
        if ids not in self.routes or self.routes[ids][0] != key:
            self.routes[ids] = (key, self._new_route(ids, experts_per_rank))
        return self.routes[ids][1]

    def all_to_all_v(self, x: Tensor, ids: Tensor, experts_per_rank: int, returns: bool) -> Started:
        """Takes rows to the ranks of their experts, or with `returns` brings them back."""
        route = self._route(ids, experts_per_rank)
        what = f"all_to_all_v {self.label}"
        if not returns:
            rows = x.reshape(ids.numel(), *x.shape[ids.ndim :])[route.order]
            arrived = rows.new_empty(sum(route.received), *rows.shape[1:])
            work = dist.all_to_all_single(arrived, rows, route.received, route.sent, self.handle, async_op=True)
            return Started(work, lambda: arrived, what)
        row = x.shape[1:]
        returned = x.new_empty(sum(route.sent), *row)
        work = dist.all_to_all_single(returned, x.contiguous(), route.sent, route.received, self.handle, async_op=True)

        def in_order() -> Tensor:
            return returned.new_zeros(ids.numel(), *row).index_copy_(0, route.order, returned).view(*ids.shape, *row)

        return Started(work, in_order, what)
