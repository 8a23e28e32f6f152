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

from ..core.caching import Memo
from ..core.diagnostics import require
from ..dialects.opdef.operation import Op, spec_of
from ..dialects.pir.module import body_ops, inside, name_of, programs_of
from ..dialects.pir.sizes import feeds_in, values_for, with_values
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
from .batches import Shapes

# Rows with more bytes than this for each position, such as images, cost more to send than to wait for.
_MOST_BYTES_TO_DEAL = 256
# Rows stay where they are unless dealing them out saves more than this share of the time.
_LEAST_SAVING = 0.01
# For each micro-batch, the mask of each set of live positions.
Masks = list[list[NDArray[Any]]]


class Unpadding(NamedTuple):
    # The text of the program that gives one rank's masks for one micro-batch.
    masks: str
    # For each set of positions, what one of them costs.
    costs: Sequence[float]
    # The count of a rank's slots is a multiple of this.
    multiple: int
    # Whether nothing of weight is left padded.
    is_complete: bool
    # Whether each rank may have its own count of slots.
    may_differ: bool = False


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
        self.module = read_mlir(unpadding.masks, "<live positions>")
        self._by_shapes = Memo[object, dict[Op, BoundKernel | None]]()

    def _kernels(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[Op, BoundKernel | None]:
        """The ops for one micro-batch of all ranks, each with its kernel if it computes."""
        key = tuple(shapes.values())
        if key not in self._by_shapes:
            module = with_values(self.module, values_for(feeds_in(self.module), shapes))
            kernels = self._by_shapes.keep(key, dict.fromkeys(body_ops(inside(programs_of(module)[0]))))
            for op in kernels:
                if not (op.definition.is_plumbing or op.definition.declares or op.definition.publishes):
                    kernels[op] = BoundKernel(op)
        return self._by_shapes[key]

    def _masks_of(self, tensors: Mapping[str, Tensor], rows: slice) -> list[NDArray[Any]]:
        values: dict[Any, Any] = {}
        masks: list[NDArray[Any]] = []
        size = rows.stop - rows.start
        shapes = {key: (len(self.peers) * len(x[rows]), *x.shape[1:]) for key, x in tensors.items() if x.ndim}
        for op, kernel in self._kernels(shapes).items():
            operands = [values[value] for value in op.operand_values]
            if op.definition.declares:
                x = tensors[name_of(op)]
                results = [as_array(x[rows] if x.ndim else x).astype(numpy_dtype(spec_of(op.results[0]).dtype))]
            elif op.definition.publishes:
                mask = operands[0]
                if len(mask) > size:
                    # It does not depend on the batch, so it has all ranks' rows.
                    mask = mask[self.data_rank * size :][:size]
                masks.append(mask)
                results = []
            elif op.definition.packs:
                results = [operands]
            elif kernel is None:
                results = next(iter(operands), [None])
            else:
                results = kernel(operands, self.data_rank)
            values.update(zip(op.results, results))
        return masks

    def masks(self, tensors: Mapping[str, Tensor], cut: tuple[int, int]) -> Masks:
        size, count = cut
        return [self._masks_of(tensors, slice(index * size, (index + 1) * size)) for index in range(count)]

    def _order(self, masks: Masks, cut: tuple[int, int]) -> Tensor | None:
        """For each data rank, the rows of all that it gets. None if they may as well stay."""
        size, count = cut
        ranks = len(self.peers)
        own = [sum(cost * mask.sum(1) for cost, mask in zip(self.unpadding.costs, sets)) for sets in masks]
        everyones = self.world.numbers(np.concatenate(own).tolist())
        if self.world.is_alone:
            ranks = 1
            work = everyones[0]
        else:
            work = [cost for peer in self.peers for cost in everyones[peer]]
        # The micro-batches that run side by side are neighbours.
        order = np.array(dealt(work, ranks * count)).reshape(count, ranks, size).transpose(1, 0, 2)
        before = np.reshape(work, order.shape).sum(2).max()
        after = np.array(work)[order].sum(2).max()
        if after >= (1 - _LEAST_SAVING) * before:
            return None
        return torch.from_numpy(order.reshape(ranks, -1))

    def _deal(self, tensors: Mapping[str, Tensor], order: Tensor, lengths: Shapes) -> dict[str, Tensor]:
        """The rows that this rank gets instead of its own. Beyond `lengths`, all rows hold the same padding."""
        ranks, rows = order.shape
        keys = [key for key, x in tensors.items() if x.ndim]
        if ranks == 1:
            return {**tensors, **{key: tensors[key][order[0]] for key in keys}}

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
    def _is_worth_dealing(lengths: Mapping[str, Sequence[int]], tensors: Mapping[str, Tensor]) -> bool:
        row_bytes = sum(np.prod(lengths[key][1:]) * x.itemsize for key, x in tensors.items() if x.ndim)
        longest = max(max(shape[1:2], default=1) for shape in lengths.values())
        return bool(row_bytes <= _MOST_BYTES_TO_DEAL * longest)

    def _places(self, masks: Masks) -> dict[str, Sequence[Tensor]]:
        """For each set and micro-batch, the position of each slot. The live ones come first."""
        # A compiler takes a size of 1 for fixed.
        needed: Sequence[float] = [min(max(int(mask.sum()), 2), mask.size) for sets in masks for mask in sets]
        if not self.unpadding.may_differ:
            _, needed = self.world.ranges(needed)
        counts = iter(needed)
        feeds: dict[str, Any] = {}
        for sets in masks:
            for number, mask in enumerate(sets):
                count = int(next(counts))
                places = np.argsort(~mask.ravel(), kind="stable")[: count + -count % self.unpadding.multiple]
                feeds.setdefault(f"{PLACES}{number}", []).append(torch.from_numpy(places)[None])
        return feeds

    def prepared(
        self, tensors: dict[str, Tensor], cut: tuple[int, int], lengths: Shapes, may_deal: bool
    ) -> tuple[dict[str, Tensor], dict[str, Sequence[Tensor]]]:
        """This rank's rows, and the feeds that say which of their positions are live."""
        masks = self.masks(tensors, cut)
        if may_deal and self._is_worth_dealing(lengths, tensors) and (order := self._order(masks, cut)) is not None:
            tensors = self._deal(tensors, order, lengths)
            masks = self.masks(tensors, cut)
        return tensors, self._places(masks)
