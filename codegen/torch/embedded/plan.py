"""The tables that describe a program."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....core.tiles import box_at

# It takes the rank, and the tensors that the jobs of its micro-batch hand on.
Job = Callable[[Any, dict[Any, Any]], None]


def as_tensor(array: Any) -> Tensor:
    """PyTorch does not know NumPy's extension for bfloat16."""
    if isinstance(array, Tensor):
        return array.detach()
    return torch.tensor(array.astype("float32") if array.dtype.name == "bfloat16" else array)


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
        return tuple(slice(*bounds) for bounds in box_at(self.shape, self.mesh, self.placements, self.place(rank)))

    def tile_shape(self, rank: int) -> list[int]:
        return [part.stop - part.start for part in self.box(rank)]

    def tile(self, name: str, whole: Any, rank: int) -> Tensor:
        """Of a tensor, an array or a slice of a safetensors file, which reads just that part."""
        whole = whole if hasattr(whole, "shape") or hasattr(whole, "get_shape") else torch.tensor(whole)
        shape = tuple(whole.get_shape() if hasattr(whole, "get_shape") else whole.shape)
        if shape != self.shape and not math.prod(shape) == math.prod(self.shape) == 1:
            raise ValueError(f"'{name}' has shape {list(shape)}, but the program declares {list(self.shape)}")
        part = whole[self.box(rank)] if shape == self.shape and shape else whole[...]
        part = as_tensor(part)
        part = part if shape == self.shape else part.reshape(self.shape)[self.box(rank)]
        is_whole = not (self.dtype.is_floating_point or self.dtype.is_complex)
        # Floats of 8 bits come with scales.
        if part.is_floating_point() and (is_whole or part.itemsize == 1):
            raise ValueError(f"'{name}' holds {part.dtype}, but the program declares {self.dtype}")
        if is_whole and part.dtype != self.dtype and not torch.equal(part.to(self.dtype).long(), part.long()):
            raise ValueError(f"'{name}' holds values that do not fit the declared {self.dtype}")
        for index, reduction in zip(self.place(rank), self.placements):
            if index and reduction in ("sum", "prod"):
                part = torch.full_like(part, reduction == "prod")
        return part


class Variable(NamedTuple):
    """`kind` is weight, buffer, constant, state, rate, or accumulator for one that is zero between updates.

    For an output, it says whether each micro-batch or the update yields it.
    """

    name: str
    layout: Layout
    kind: str
    is_set_by_startup: bool = False
    # The variables from which startup derives it, as a master from its weight.
    sources: tuple[str, ...] = ()


class Piece(NamedTuple):
    """A tensor of a checkpoint, or `copies` of them with their numbers for a `*`, and what it holds of a variable.

    The elements have `shape`. The strides and the offset say where they lie in the one, and in the other.
    """

    key: str
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]
    stored_strides: tuple[int, ...]
    stored_offset: int
    strides: tuple[int, ...]
    offset: int
    copies: int = 1
    # From one copy's offset to the next one's.
    step: int = 0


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
    # By a variable's name: its other names, the ways in which checkpoints hold it, and its float32 master.
    aliases: Mapping[str, Sequence[str]]
    stored: Mapping[str, Sequence[Sequence[Sequence[Any]]]]
    masters: Mapping[str, str]
