"""The host's part of `--unpad`: it finds the live positions before a step, and deals the rows out by their work."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from ..core.diagnostics import require
from ..dialects.opdef.operation import spec_of
from ..dialects.pir.module import body_ops, inside, name_of, programs_of
from ..formats.mlir.reader import read_mlir
from ..formats.mlir.writer import write_mlir
from ..formats.torch.models import as_array
from ..kernels.dispatch import BoundKernel
from ..kernels.dtypes import numpy_dtype
from ..torch_runtime.collectives import as_bytes
from ..torch_runtime.world import World
from ..transforms.dist_to_dense import lower
from ..transforms.framework.driver import transform
from ..transforms.shard_layers import ShardLayers
from ..transforms.unpad import PLACES

# Rows with more bytes than this for each position, such as images, cost more to send than to wait for.
_MOST_BYTES_TO_DEAL = 256


class Unpadding(NamedTuple):
    # The text of the program that gives one rank's masks for one micro-batch.
    masks: str
    # For each set of positions: what one of them costs, and the prime that stands for its slots over `multiple`.
    costs: Sequence[float]
    primes: Sequence[int]
    multiple: int


def own_masks(masks: ModuleOp, ranks: int) -> str:
    """The program for the rows of one rank."""
    lowered = lower(transform(masks, ShardLayers(dp=ranks)))
    ops = [op for program in programs_of(lowered) for op in body_ops(inside(program))]
    is_alone = len(programs_of(lowered)) == 1 and not any(op.definition.communicates for op in ops)
    require(is_alone, "the live positions of a row depend on other rows")
    return write_mlir(lowered)


def dealt(work: Sequence[float], bins: int) -> list[int]:
    """The order in which the rows fill bins of equal counts, with nearly equal work. The heaviest is placed first."""
    room = len(work) // bins
    members: list[list[int]] = [[] for _ in range(bins)]
    lightest = [(0.0, number) for number in range(bins)]
    for row in sorted(range(len(work)), key=lambda row: -work[row]):
        load, number = heapq.heappop(lightest)
        members[number].append(row)
        if len(members[number]) < room:
            heapq.heappush(lightest, (load + work[row], number))
    return [row for own in members for row in own]


class LivePositions:
    def __init__(self, unpadding: Unpadding, world: World, data_ranks: Sequence[int]) -> None:
        """`data_ranks` has that of each rank."""
        self.unpadding = unpadding
        self.world = world
        self.data_rank = data_ranks[world.rank]
        # One rank for each data rank: those that have the same place among their peers as this one.
        place = data_ranks[: world.rank].count(self.data_rank)
        self.peers = [
            [rank for rank, own in enumerate(data_ranks) if own == n][place] for n in range(max(data_ranks) + 1)
        ]
        self.ops = body_ops(inside(programs_of(read_mlir(unpadding.masks, "<live positions>"))[0]))
        computing = (
            op
            for op in self.ops
            if not (op.definition.is_plumbing or op.definition.declares or op.definition.publishes)
        )
        self.kernels = {op: BoundKernel(op) for op in computing}

    def _masks_of(self, tensors: Mapping[str, Tensor], rows: slice) -> list[NDArray[Any]]:
        values: dict[Any, Any] = {}
        masks: list[NDArray[Any]] = []
        for op in self.ops:
            operands = [values[value] for value in op.operand_values]
            if op.definition.declares:
                x = tensors[name_of(op)]
                results = [as_array(x[rows] if x.ndim else x).astype(numpy_dtype(spec_of(op.results[0]).dtype))]
            elif op.definition.publishes:
                mask = operands[0]
                size = rows.stop - rows.start
                if len(mask) > size:
                    # It does not depend on the batch, so it has all ranks' rows.
                    mask = mask[self.data_rank * size :][:size]
                masks.append(mask)
                results = []
            elif op.definition.packs:
                results = [operands]
            elif op.definition.is_plumbing:
                results = next(iter(operands), [None])
            else:
                results = self.kernels[op](operands, self.data_rank)
            values.update(zip(op.results, results))
        return masks

    def masks(self, tensors: Mapping[str, Tensor], cut: tuple[int, int]) -> list[list[NDArray[Any]]]:
        """For each micro-batch, the mask of each set."""
        size, count = cut
        return [self._masks_of(tensors, slice(index * size, (index + 1) * size)) for index in range(count)]

    def deal(
        self, tensors: Mapping[str, Tensor], cut: tuple[int, int], lengths: Mapping[str, Sequence[int]]
    ) -> dict[str, Tensor]:
        """The rows that this rank gets instead of its own. Beyond `lengths`, all rows hold the same padding."""
        size, count = cut
        ranks = len(self.peers)
        own = [
            sum(cost * mask.sum(1) for cost, mask in zip(self.unpadding.costs, masks))
            for masks in self.masks(tensors, cut)
        ]
        everyones = self.world.numbers(np.concatenate(own).tolist())
        if self.world.is_alone:
            ranks = 1
            work = everyones[0]
        else:
            work = [cost for peer in self.peers for cost in everyones[peer]]
        # The micro-batches that run side by side are neighbours.
        order = torch.tensor(dealt(work, ranks * count)).view(count, ranks, size).transpose(0, 1).reshape(ranks, -1)
        keys = [key for key, x in tensors.items() if x.ndim]
        if ranks == 1:
            return {**tensors, **{key: tensors[key][order[0]] for key in keys}}

        rows = size * count
        real = {key: tensors[key][:, *map(slice, lengths[key][1:])].cpu() for key in keys}
        data = torch.cat([as_bytes(x).view(rows, -1) for x in real.values()], 1)
        sent = {peer: wanted[wanted // rows == self.data_rank] % rows for peer, wanted in zip(self.peers, order)}
        sources = order[self.data_rank] // rows
        counts = {peer: int((sources == number).sum()) for number, peer in enumerate(self.peers)}
        arrived = self.world.exchange({peer: data[own] for peer, own in sent.items()}, counts)
        received = torch.empty_like(data)
        for number, peer in enumerate(self.peers):
            received[sources == number] = arrived[peer]
        found = dict(tensors)
        for (key, x), part in zip(real.items(), received.split([x[0].nbytes for x in real.values()], 1)):
            found[key] = tensors[key].cpu().clone()
            found[key][:, *map(slice, x.shape[1:])] = (
                part.clone(memory_format=torch.contiguous_format).view(x.dtype).view(x.shape)
            )
        return found

    @staticmethod
    def is_worth_dealing(lengths: Mapping[str, Sequence[int]], tensors: Mapping[str, Tensor]) -> bool:
        row_bytes = sum(np.prod(lengths[key][1:]) * x.itemsize for key, x in tensors.items() if x.ndim)
        longest = max(max(shape[1:2], default=1) for shape in lengths.values())
        return bool(row_bytes <= _MOST_BYTES_TO_DEAL * longest)

    def feeds(
        self, tensors: Mapping[str, Tensor], cut: tuple[int, int]
    ) -> tuple[dict[str, list[Tensor]], list[dict[int, int]]]:
        """For each micro-batch, the places of the slots of each set, and the value of each prime."""
        unpadding = self.unpadding
        masks = self.masks(tensors, cut)
        # All ranks take as many slots as the fullest needs, so that they run one program. A compiler takes 1 for fixed.
        _, most = self.world.ranges([max(int(mask.sum()), 2) for own in masks for mask in own])
        counts = iter(most)
        feeds: dict[str, list[Tensor]] = {}
        sizes: list[dict[int, int]] = []
        for own in masks:
            sizes.append({})
            for number, (prime, mask) in enumerate(zip(unpadding.primes, own)):
                sizes[-1][prime] = -(-int(next(counts)) // unpadding.multiple)
                places = np.argsort(~mask.ravel(), kind="stable")[: sizes[-1][prime] * unpadding.multiple]
                feeds.setdefault(f"{PLACES}{number}", []).append(torch.from_numpy(places)[None])
        return feeds, sizes
