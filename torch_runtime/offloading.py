"""Pinned memory, and the transfers between it and the device, each way on a stream of its own."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .collectives import Started


def zeros_on_host(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a GPU, it is a CUDA tensor whose memory is the host's.

    Pinned memory has the same address on the device. So whatever else reads or writes it, as the user's code or a
    checkpoint does, is in order with the step's transfers, and no step has to wait for those.
    """
    if device.type != "cuda":
        return torch.zeros(shape, dtype=dtype, device=device)
    pinned = torch.empty(shape, dtype=dtype, pin_memory=True)
    size = math.prod(shape) * dtype.itemsize
    storage: Any = torch._C._construct_storage_from_data_pointer(pinned.data_ptr(), device, size)
    # The storage owns nothing, so this keeps the memory for as long as any tensor has it.
    storage.pinned = pinned
    empty: Any = torch.empty(0, dtype=dtype, device=device)
    return empty.set_(storage, 0, shape).zero_()


def is_on_host(x: Tensor) -> bool:
    """Whether it is a CUDA tensor of `zeros_on_host`."""
    return hasattr(x.untyped_storage(), "pinned")


def _pinned(x: Tensor) -> Tensor:
    """As a CPU tensor, for which PyTorch uses the GPU's copy engines."""
    if x.is_cuda:
        storage: Any = x.untyped_storage()
        return storage.pinned
    return x


class HostLink:
    """Each method starts a transfer, and `wait` has the computing wait for it. On a CPU, they are plain copies."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._streams: dict[str, torch.cuda.Stream] = {}

    def _copy(self, target: Tensor, source: Tensor, direction: str) -> Started:
        """The device's tensor is the computing stream's, and is held until the wait. So it needs no `record_stream`."""
        event = None
        if self.device.type == "cuda":
            if direction not in self._streams:
                self._streams[direction] = torch.cuda.Stream(self.device)
            stream = self._streams[direction]
            stream.wait_stream(torch.cuda.current_stream(self.device))
            with stream:
                target.copy_(source, non_blocking=True)
            event = stream.record_event()
        else:
            target.copy_(source)
        held = (target, source)
        return Started(event, lambda: held[0], f"the transfer {direction}")

    def fetch(self, x: Tensor) -> Started:
        return self._copy(torch.empty(x.shape, dtype=x.dtype, device=self.device), _pinned(x), "to the device")

    def offload(self, x: Tensor) -> Started:
        return self._copy(torch.empty(x.shape, dtype=x.dtype, pin_memory=x.is_cuda), x.contiguous(), "to the host")

    def write_back(self, x: Tensor, variable: Tensor) -> Started:
        return self._copy(_pinned(variable), x, "to the host")
