"""What the ranks tell each other outside a step. It goes over gloo, so the host never waits for a device."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..codegen.torch.embedded.collectives import as_bytes, job_timeout
from ..core.diagnostics import PirError

T = TypeVar("T")
# The others wait for so long while the first rank compiles.
_PATIENCE = timedelta(hours=6)
_FIRST_ERROR = "pir-opt: first error"
_SAMPLED = 4096


def _message(error: Exception) -> str:
    return str(error).removeprefix("error: ") if isinstance(error, PirError) else f"{type(error).__name__}: {error}"


def fingerprint(x: Tensor) -> int:
    """Of a sample of its elements."""
    flat = x.detach().flatten()
    return zlib.crc32(as_bytes(flat[:: len(flat) // _SAMPLED + 1].cpu()).numpy().data)


class Team:
    def __init__(self) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.patient: Any = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.size > 1 else None
        self.prompt: Any = dist.new_group(backend="gloo", timeout=job_timeout()) if self.size > 1 else None

    def everyones(self, own: T) -> list[T]:
        found = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(found, own, self.patient)
        return found

    def together(self, work: Callable[[], T]) -> T:
        """For work without collectives. If it fails on one rank, all raise its error."""
        try:
            result = work()
        except Exception as error:
            self.everyones(_message(error))
            raise
        for rank, message in enumerate(self.everyones(cast("str | None", None))):
            if message is not None:
                raise PirError(f"on rank {rank}: {message}")
        return result

    def from_first(self, work: Callable[[], T]) -> T:
        box = [self.together(lambda: None if self.rank else work())]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.patient)
        return cast(T, box[0])

    def ranges(self, numbers: Sequence[int]) -> tuple[list[int], list[int]]:
        """The least and the largest of each, over the ranks."""
        if self.size == 1:
            return list(numbers), list(numbers)
        both = torch.tensor([[-number for number in numbers], numbers])
        dist.all_reduce(both, dist.ReduceOp.MAX, self.prompt)
        return (-both[0]).tolist(), both[1].tolist()

    def as_on_first(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Ranks that were seeded differently have built different models."""
        marks, found = list(map(fingerprint, tensors.values())), dict(tensors)
        for name, least, most in zip(tensors, *self.ranges(marks)) if self.size > 1 and marks else ():
            if least != most:
                found[name] = tensors[name].detach().to("cpu", copy=True).contiguous()
                dist.broadcast(as_bytes(found[name]), 0, self.patient)
        return found

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """A rank that fails amid collectives leaves its message, for the others that then lose their connection."""
        try:
            yield
        except Exception as error:
            own = first = f"on rank {self.rank}: {_message(error)}"
            with suppress(RuntimeError, ValueError):
                store: Any = dist.distributed_c10d._get_default_store()
                first = store.compare_set(_FIRST_ERROR, "", own).decode()
            if first != own and not first.startswith(f"on rank {self.rank}:"):
                raise PirError(first) from error
            raise
