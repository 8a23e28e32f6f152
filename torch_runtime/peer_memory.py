"""Tensor-parallel collectives that are one op with their matmul, on tensors of shape [rows, positions, width].

Where the group's GPUs can read each other's memory, PyTorch's symmetric-memory ops move one rank's positions while they
multiply another's. Elsewhere the two run one after the other.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import importlib
import socket
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .collectives import Communicator
from .operations.matmuls import linear
from .world import World


class Seat(NamedTuple):
    host: str
    device: int
    # The devices of that host whose memory it can read.
    peers: Sequence[int]


def seats_of(world: World, device: torch.device) -> list[Seat]:
    """That of each process, or none if they are not on real GPUs. All ranks call this."""
    if device.type != "cuda" or world.is_alone:
        return []
    others = [index for index in range(torch.cuda.device_count()) if index != device.index]
    peers = [index for index in others if torch.cuda.can_device_access_peer(device.index, index)]
    # Each copy of the runtime has a class of its own, so only the fields travel.
    return [Seat(*fields) for fields in world.all_gather((socket.gethostname(), device.index, peers))]


def are_peers(seats: Sequence[Seat]) -> bool:
    devices = {seat.device for seat in seats}
    if len({seat.host for seat in seats}) != 1 or len(devices) != len(seats):
        return False
    return all(devices <= {seat.device, *seat.peers} for seat in seats)


class FusedMatmuls:
    def __init__(self, group: Communicator, seats: Sequence[Seat]) -> None:
        self.group = group
        # PyTorch's ops take the shards in the order of the processes.
        is_in_order = group.handle is not None and group.order is None
        self.is_symmetric = bool(seats) and is_in_order and are_peers([seats[process] for process in group.processes])
        if self.is_symmetric:
            # That defines the ops.
            importlib.import_module("torch.distributed._symmetric_memory")

    def gather_matmul(self, shard: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The product of all ranks' positions with the weight, and those positions."""
        group = self.group
        if self.is_symmetric and shard.numel():
            whole, (product,) = torch.ops.symm_mem.fused_all_gather_matmul(
                shard.contiguous(), [weight], 1, group.handle.group_name
            )
            return product, whole
        rows, positions, width = shard.shape
        blocks = group.all_gather(shard).wait().view(group.size, rows, positions, width)
        whole = blocks.transpose(0, 1).reshape(rows, group.size * positions, width)
        return linear(whole, weight), whole

    def matmul_scatter(self, x: Tensor, weight: Tensor) -> Tensor:
        """This rank's positions of the sum of all ranks' products."""
        group = self.group
        if self.is_symmetric and x.shape[:2].numel():
            return torch.ops.symm_mem.fused_matmul_reduce_scatter(x, weight, "sum", 1, group.handle.group_name)
        blocks = linear(x, weight).unflatten(1, (group.size, x.shape[1] // group.size))
        return group.reduce_scatter(blocks.transpose(0, 1).flatten(0, 1)).wait()
