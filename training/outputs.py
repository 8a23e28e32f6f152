"""Turns what the micro-batches have yielded into what the model would have returned for the whole batch."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from ..analysis.sharding.rows import Along
from ..analysis.training import LABEL_COUNT
from ..planning.search.row_sums import Merging
from ..torch_runtime.manifest import Sharding
from ..torch_runtime.program import BaseProgram
from ..torch_runtime.rank import Rank
from .batches import rows_in
from .compiling import Executable
from .shaping import ShapedBatch


def merged(x: Tensor, way: Merging, counts: Tensor | None) -> Tensor:
    """For an output without rows. `x` and `counts`, those of the labels, have an entry for each micro-batch."""
    if len(x) == 1 or way == "same":
        return x[0]
    if way == "sum":
        return x.sum(0)
    if way == "mean" or counts is None:
        return x.float().mean(0)
    shares = counts.float() / counts.sum().clamp(min=1e-30)
    shares = shares.view(-1, *[1] * (x.ndim - 1))
    return torch.where(shares > 0, x * shares, 0).sum(0)


class OwnOutputs:
    """This rank's rows of the outputs, without the rows and positions that padding has added."""

    def __init__(self, rank: Rank, data_rank: int, data_ranks: int, cut: tuple[int, int], rows: int) -> None:
        self.rank = rank
        self.data_rank = data_rank
        self.data_ranks = data_ranks
        self.size, self.count = cut
        self.rows = rows

    def _is_split_by_rows(self, sharding: Sharding, dim: int) -> bool:
        """Whether each rank has just its own rows, and all of them."""
        splits = [
            (place, ways) for place, ways in zip(sharding.placements, sharding.mesh) if place is not None and ways > 1
        ]
        is_first_axis = sharding.placements[0] == dim and splits == [(dim, self.data_ranks)]
        return is_first_axis and len(sharding.ranks) == self.rank.world.size

    def of_one_piece(self, sharding: Sharding, shards: Tensor | None, dim: int) -> Tensor:
        """Along `dim`, the ranks' parts follow each other. The result has an entry for each micro-batch."""
        if shards is not None and self._is_split_by_rows(sharding, dim):
            return shards
        return self.rank.whole(sharding, shards, self.count).chunk(self.data_ranks, dim + 1)[self.data_rank]

    def with_rows(self, sharding: Sharding, shards: Tensor | None, along: Along, added: Mapping[int, int]) -> Tensor:
        """`added` says how many positions of padding each dimension has."""
        dim, inner = along
        outer = sharding.shape[dim] // (self.data_ranks * self.size * inner)
        if outer == 1:
            x = self.of_one_piece(sharding, shards, dim).unflatten(dim + 1, (1, self.size, inner))
        else:
            x = self.rank.whole(sharding, shards, self.count).unflatten(dim + 1, (outer, -1, inner))
            x = x.chunk(self.data_ranks, dim + 2)[self.data_rank]
        x = torch.cat(x.unbind(), dim + 1).narrow(dim + 1, 0, self.rows)
        for padded, count in added.items():
            if padded > dim or (padded == dim and inner > 1):
                padded += 2
            x = x.narrow(padded, 0, x.shape[padded] - count)
        return x.flatten(dim, dim + 2)


def of_a_step(program: BaseProgram, executable: Executable, shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
    count = program.plan.micro_batches
    # The counts only weigh several micro-batches against each other, and to add them up takes a collective.
    unread = [LABEL_COUNT] if count == 1 else []
    outputs = program.gathered(shards, count, unread)
    counts = outputs.pop(LABEL_COUNT, None)
    return {name: merged(x, executable.merging.get(name, "same"), counts) for name, x in outputs.items()}


def of_an_evaluation(
    program: BaseProgram,
    executable: Executable,
    shards: Mapping[str, Tensor],
    shaped: ShapedBatch,
    given: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """`given` is this rank's batch before its padding."""
    rank = program.rank
    own_shapes = {key: tuple(x.shape) for key, x in given.items()}
    cut = shaped.cut
    data_ranks = executable.data_ranks
    own = OwnOutputs(rank, data_ranks[rank.world.rank], max(data_ranks) + 1, cut, rows_in(own_shapes))
    shardings = {output.name: output.layout.at(rank) for output in program.plan.outputs.values()}
    counts = None
    if LABEL_COUNT in shardings:
        counts = rank.whole(shardings.pop(LABEL_COUNT), shards.get(LABEL_COUNT), cut[1])

    outputs: dict[str, Tensor] = {}
    for name, sharding in shardings.items():
        way = executable.merging.get(name, "same")
        lengths = [(size, target) for size, target in shaped.targets if size.dims[0][1]]
        added = {dim: target - size.of(own_shapes) for size, target in lengths for dim in size.outputs.get(name, ())}
        if isinstance(way, Along):
            outputs[name] = own.with_rows(sharding, shards.get(name), way, added)
            continue
        if executable.is_per_rank and sharding.shape:
            x = own.of_one_piece(sharding, shards.get(name), 0).flatten(0, 1)
        else:
            x = merged(rank.whole(sharding, shards.get(name), cut[1]), way, counts)
        for dim, count in added.items():
            x = x.narrow(dim, 0, x.shape[dim] - count)
        outputs[name] = x
    # Otherwise the loss divides by something that the batch only passes in.
    if counts is not None and executable.merging.get("loss") in ("weighted", "none"):
        outputs[LABEL_COUNT] = counts.sum()
    return outputs
