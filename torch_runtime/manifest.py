"""The tables by which an emitted program describes itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# It takes the rank, and the tensors that the jobs of its micro-batch hand on.
Job = Callable[[Any, dict[Any, Any]], None]


def as_tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    if array.dtype.name == "bfloat16":
        # PyTorch does not know NumPy's extension for this type.
        array = array.astype("float32")
    return torch.tensor(array)


def shape_of(stored: Any) -> tuple[int, ...]:
    """Of a tensor, an array, or a slice of a safetensors file."""
    if hasattr(stored, "get_shape"):
        return tuple(stored.get_shape())
    return tuple(getattr(stored, "shape", ()))


def listed(names: Sequence[str]) -> str:
    """For a message."""
    if len(names) > 8:
        return f"{', '.join(names[:8])}, and {len(names) - 8} others"
    return ", ".join(names)


class Sharding(NamedTuple):
    """A global tensor on a mesh. Each axis has the dimension that it splits, a reduction, or None to replicate."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    ranks: Sequence[int]
    mesh: tuple[int, ...]
    placements: tuple[int | str | None, ...]
    # Where it has symbolic sizes, this gives the shape for a rank's present ones, and `shape` is the example's.
    sized: Callable[[Any], tuple[int, ...]] | None = None

    def at(self, rank: Any) -> Sharding:
        """With the sizes of the rank's latest micro-batch."""
        if self.sized is None:
            return self
        return self._replace(shape=self.sized(rank), sized=None)

    @property
    def is_partial(self) -> bool:
        return any(isinstance(placement, str) for placement in self.placements)

    def is_whole_on(self, count: int) -> bool:
        """Whether each of so many ranks holds all of the tensor."""
        is_replicated = all(placement is None or ways == 1 for placement, ways in zip(self.placements, self.mesh))
        return len(self.ranks) == count and is_replicated

    def coordinates(self, rank: int) -> list[int]:
        index = self.ranks.index(rank)
        return [index // math.prod(self.mesh[axis + 1 :]) % ways for axis, ways in enumerate(self.mesh)]

    def box(self, rank: int) -> tuple[slice, ...]:
        """The rank's shard. Each axis cuts what the earlier ones have left, as `torch.chunk` does."""
        box = [range(size) for size in self.shape]
        for ways, dim, index in zip(self.mesh, self.placements, self.coordinates(rank)):
            if isinstance(dim, int):
                length = math.ceil(len(box[dim]) / ways)
                box[dim] = box[dim][index * length : (index + 1) * length]
        return tuple(slice(part.start, part.stop) for part in box)

    def shard_shape(self, rank: int) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.box(rank))

    def as_term(self, shard: Tensor, rank: int) -> Tensor:
        """Of a partial sum or product, the first rank of the axis gets the value, and the others change nothing."""
        for index, reduction in zip(self.coordinates(rank), self.placements):
            if index and reduction in ("sum", "prod"):
                return torch.full_like(shard, reduction == "prod")
        return shard

    def shard(self, name: str, whole: Any, rank: int) -> Tensor:
        """The rank's part of a tensor, a number, an array, or a slice of a safetensors file, which reads just that."""
        if not hasattr(whole, "shape") and not hasattr(whole, "get_shape"):
            whole = torch.tensor(whole)
        shape = shape_of(whole)
        if shape == self.shape and shape:
            shard = as_tensor(whole[self.box(rank)])
        elif math.prod(shape) == math.prod(self.shape) == 1:
            shard = as_tensor(whole[...]).reshape(self.shape)[self.box(rank)]
        else:
            raise ValueError(f"'{name}' has shape {list(shape)}, but the program declares {list(self.shape)}")
        is_integral = not (self.dtype.is_floating_point or self.dtype.is_complex)
        # Floats of 8 bits come with scales.
        if shard.is_floating_point() and (is_integral or shard.itemsize == 1):
            raise ValueError(f"'{name}' holds {shard.dtype}, but the program declares {self.dtype}")
        if is_integral and shard.dtype != self.dtype and not torch.equal(shard.to(self.dtype).long(), shard.long()):
            raise ValueError(f"'{name}' holds values that do not fit the declared {self.dtype}")
        return self.as_term(shard, rank)


class Variable(NamedTuple):
    """A variable, a feed or an output.

    A variable's `kind` is weight, buffer, constant, state, rate, or accumulator for one that is zero between updates.
    A gradient is what the step leaves for an optimizer outside it, and has memory only while it runs.
    An output's says whether each `micro-batch` or the `update` yields it.
    """

    name: str
    layout: Sharding
    kind: str
    is_set_by_startup: bool = False
    # The variables from which startup derives it, as a master from its weight.
    sources: tuple[str, ...] = ()
    # Whether its memory is the host's, from which the step fetches it.
    on_host: bool = False


class StoredPiece(NamedTuple):
    """A tensor of a model's files, or `copies` of them with their numbers for a `*`, and what it holds of a variable.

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


class Origin(NamedTuple):
    """The model's tensor that a variable is, or is a part of."""

    name: str
    shape: tuple[int, ...]
    # Where the part begins, along the dimension in which it is smaller.
    start: int | None = None

    def part_of(self, whole: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The view of the model's tensor that the variable holds. That has `shape`."""
        if whole.is_complex() and len(shape) == whole.ndim + 1:
            return torch.view_as_real(whole)
        if self.start is None:
            return whole.view(shape)
        dim = next((dim for dim, size in enumerate(shape) if size != self.shape[dim]), 0)
        return whole.narrow(dim, self.start, shape[dim])


class Stage(NamedTuple):
    """What some ranks run. The schedule lists each job with its micro-batch, or None for the update."""

    ranks: Sequence[int]
    startup: Job
    derive: Job
    schedule: Sequence[tuple[Job, int | None]]
    # The keys of the tensors that lie side by side.
    buckets: Sequence[Sequence[str]] = ()
    # The keys, shapes and dtypes of the tensors that keep their memory, but are no variables.
    lasting: Sequence[tuple[str, tuple[int, ...], torch.dtype]] = ()
    # The keys of the powers of Adam's betas, with the betas.
    powers: Sequence[tuple[str, str, float, float]] = ()
    # The first op that keeps the step out of a CUDA graph.
    needs_host: str | None = None
    # Whether it sends a tensor to a single rank.
    sends: bool = False
    # Whether a collective is one op with its matmul.
    fuses_matmuls: bool = False


class SizeSource(NamedTuple):
    """Where a symbol is read: that dimension of that feed is `factor * symbol + constant`."""

    feed: str
    dim: int
    factor: int
    constant: int
    least: int
    most: int

    def value(self, shape: Sequence[int]) -> int:
        if len(shape) <= self.dim:
            raise ValueError(f"'{self.feed}' has the shape {list(shape)}, with too few dimensions")
        value, rest = divmod(shape[self.dim] - self.constant, self.factor)
        if rest or not self.least <= value <= self.most:
            least, most = (self.factor * bound + self.constant for bound in (self.least, self.most))
            needed = f"{least} to {most} in steps of {self.factor}"
            raise ValueError(
                f"dimension {self.dim} of '{self.feed}' is {shape[self.dim]}, but the program takes {needed}"
            )
        return value


class Manifest(NamedTuple):
    micro_batches: int
    stages: Sequence[Stage]
    # For each group, its concrete sets of ranks.
    groups: Mapping[str, Sequence[Sequence[int]]]
    # These go by a key, which is the name unless several meshes declare that.
    variables: Mapping[str, Variable]
    feeds: Mapping[str, Variable]
    outputs: Mapping[str, Variable]
    # From a rank to the elements, the shape and the dtype of each constant.
    constants: Callable[[Any], Sequence[tuple[Any, tuple[int, ...], torch.dtype]]]
    # These go by a variable's name: its other names, the ways in which a model's files hold it, and its float32 master.
    aliases: Mapping[str, Sequence[str]]
    stored: Mapping[str, Sequence[Sequence[Sequence[Any]]]]
    masters: Mapping[str, str]
    symbols: Mapping[str, SizeSource] = {}

    def names(self, *kinds: str) -> list[str]:
        return list(dict.fromkeys(variable.name for variable in self.variables.values() if variable.kind in kinds))

    def origin(self, name: str) -> Origin:
        """Tensor parallelism declares a packed weight in parts `<name>:<start>`, or with one more dimension."""
        shape = self.variables[name].layout.shape
        packed, _, start = name.rpartition(":")
        for way in self.stored.get(name, ()):
            if len(way) != 1:
                continue
            piece = StoredPiece(*way[0])
            if piece.key == packed and start.isdecimal():
                return Origin(packed, piece.stored_shape, int(start))
            if piece.key == name and len(piece.stored_shape) < len(shape):
                return Origin(name, piece.stored_shape)
        return Origin(name, shape)
