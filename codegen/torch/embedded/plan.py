"""The tables that describe a program."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# It takes the rank, and the tensors that the jobs of its micro-batch hand on.
Job = Callable[[Any, dict[Any, Any]], None]


class Layout(NamedTuple):
    """A global tensor on a mesh. Each axis has the dimension that it splits, a reduction, or None to replicate."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    ranks: Sequence[int]
    mesh: tuple[int, ...]
    placements: tuple[int | str | None, ...]

    def place(self, rank: int) -> list[int]:
        index = self.ranks.index(rank)
        return [index // math.prod(self.mesh[axis + 1 :]) % ways for axis, ways in enumerate(self.mesh)]

    def box(self, rank: int) -> tuple[slice, ...]:
        box = [range(size) for size in self.shape]
        for ways, index, dim in zip(self.mesh, self.place(rank), self.placements):
            if isinstance(dim, int):
                count = -(-len(box[dim]) // ways)
                box[dim] = box[dim][index * count : (index + 1) * count]
        return tuple(slice(part.start, max(part.start, part.stop)) for part in box)

    def tile_shape(self, rank: int) -> list[int]:
        return [part.stop - part.start for part in self.box(rank)]

    def tile(self, name: str, whole: Any, rank: int) -> Tensor:
        """Of a tensor, an array or a slice of a safetensors file, which reads just that part."""
        whole = whole if hasattr(whole, "shape") or hasattr(whole, "get_shape") else torch.tensor(whole)
        shape = tuple(whole.get_shape() if hasattr(whole, "get_shape") else whole.shape)
        if shape != self.shape and not math.prod(shape) == math.prod(self.shape) == 1:
            raise ValueError(f"'{name}' has shape {list(shape)}, but the program declares {list(self.shape)}")
        part = whole[self.box(rank)] if shape == self.shape and shape else whole[...]
        part = part.detach() if isinstance(part, Tensor) else torch.tensor(part)
        part = part if shape == self.shape else part.reshape(self.shape)[self.box(rank)]
        if part.is_floating_point() and not (self.dtype.is_floating_point or self.dtype.is_complex):
            raise ValueError(f"'{name}' holds {part.dtype}, but the program declares {self.dtype}")
        for index, reduction in zip(self.place(rank), self.placements):
            if index and reduction in ("sum", "prod"):
                part = torch.full_like(part, reduction == "prod")
        return part

    def joined(self, tiles: Sequence[Tensor]) -> Tensor:
        """From each rank's tile, with one more dimension in front."""
        for ways, placement in reversed(list(zip(self.mesh, self.placements))):
            groups = [list(tiles[start : start + ways]) for start in range(0, len(tiles), ways)]
            if isinstance(placement, int):
                tiles = [torch.cat(group, placement + 1) for group in groups]
            elif placement is None:
                tiles = [group[0] for group in groups]
            else:
                reduce = getattr(torch, {"avg": "mean", "max": "amax", "min": "amin"}.get(placement, placement))
                tiles = [reduce(torch.stack(group), 0).to(self.dtype) for group in groups]
        return tiles[0]


class Variable(NamedTuple):
    """`kind` is weight, buffer, state, or accumulator for one that is zero between updates.

    For an output, it says whether each micro-batch or the update yields it.
    """

    name: str
    layout: Layout
    kind: str
    is_set_by_startup: bool = False
    # The variables from which startup derives it, as a master from its weight.
    sources: tuple[str, ...] = ()


class Stage(NamedTuple):
    """What some ranks run. The schedule lists each job with its micro-batch, or None for the update."""

    ranks: Sequence[int]
    startup: Job
    derive: Job
    schedule: Sequence[tuple[Job, int | None]]
    # The keys of the tensors that lie side by side, and the shapes and dtypes of those that are no variables.
    buckets: Sequence[Sequence[str]] = ()
    gradients: Sequence[tuple[str, tuple[int, ...], torch.dtype]] = ()
    # The keys of the powers of Adam's betas, with the betas.
    powers: Sequence[tuple[str, str, float, float]] = ()
    # The first op that keeps the step out of a CUDA graph.
    needs_host: str | None = None


class Plan(NamedTuple):
    micro_batches: int
    stages: Sequence[Stage]
    # For each group, its concrete sets of ranks.
    groups: Mapping[str, Sequence[Sequence[int]]]
    # By a key, which is the name unless several meshes declare that.
    variables: Mapping[str, Variable]
    feeds: Mapping[str, Variable]
    outputs: Mapping[str, Variable]
    # From a rank to the elements, the shape and the dtype of each constant.
    constants: Callable[[Any], Sequence[tuple[Any, tuple[int, ...], torch.dtype]]]
