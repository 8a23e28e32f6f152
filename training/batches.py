"""A batch as flat tensors, the sizes that the ranks agree on, and the micro-batches that it is cut into."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.diagnostics import PirError, require
from ..formats.torch.nesting import flattened
from ..formats.torch.sizes import Dim, Varying
from ..torch_runtime.collectives import as_bytes

# The shape of each tensor of one rank's batch.
Shapes = dict[str, tuple[int, ...]]
# The name of the symbol for the rows.
ROWS = "rows"
_SAMPLED = 4096
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)


class Request(NamedTuple):
    """What a program is wanted for."""

    # One such batch.
    shapes: Shapes
    trains: bool
    varying: Varying = {}
    # The dimensions that the program must take just as they are, since padding them would show.
    fixed: tuple[Dim, ...] = ()
    # Likewise for the rows, which may then need another count of micro-batches.
    has_own_cut: bool = False
    # Whether it notes the first op whose result is not finite.
    finds_anomalies: bool = False
    # Whether a batch has had a negative integer so far, as an ignored label is.
    has_negatives: bool = True


def has_negatives(tensors: Iterable[Any]) -> bool:
    """A tensor without values may have some."""
    integers = (x for x in tensors if torch.is_tensor(x) and x.dtype in _SIGNED and x.numel())
    return any(x.is_meta or bool(x.min() < 0) for x in integers)


def rows_in(shapes: Shapes) -> int:
    """The first dimension of the first tensor."""
    return next(shape[0] for shape in shapes.values() if shape)


def is_ragged(shapes: Shapes) -> bool:
    """Whether a first dimension counts something else than the rows, such as the images in all of them."""
    return len({shape[0] for shape in shapes.values() if shape}) > 1


def with_rows(shapes: Shapes, rows: int) -> Shapes:
    if is_ragged(shapes):
        return shapes
    return {key: shape and (rows, *shape[1:]) for key, shape in shapes.items()}


def longest_of(everyones: Sequence[Shapes]) -> Shapes:
    """The largest size of each dimension."""
    return {key: tuple(map(max, zip(*(shapes[key] for shapes in everyones)))) for key in everyones[0]}


class Cutting(NamedTuple):
    """How a rank's rows may be cut into micro-batches."""

    micro_batch: int
    # Whether the model needs all rows at once.
    stays_whole: bool

    def cut(self, rows: int) -> tuple[int, int]:
        """The rows of a micro-batch, and how many there are."""
        if self.stays_whole or rows <= self.micro_batch:
            return rows, 1
        size = math.gcd(rows, self.micro_batch)
        return size, rows // size


def fingerprint(x: Tensor) -> int:
    """Of a sample of its elements."""
    flat = x.detach().flatten()
    return zlib.crc32(as_bytes(flat[:: len(flat) // _SAMPLED + 1].cpu()).numpy().data)


@contextmanager
def in_modes(modes: Mapping[Any, bool]) -> Iterator[None]:
    """Whether each module trains."""
    before = {module: module.training for module in modes}
    try:
        for module, trains in modes.items():
            module.training = trains
        yield
    finally:
        for module, trains in before.items():
            module.training = trains


class BatchForm:
    """What all batches have in common with the example: its structure, and its values that are no tensors."""

    def __init__(self, example: Mapping[str, Any], has_own_scalars: bool = False) -> None:
        self.has_own_scalars = has_own_scalars
        # The first tensor has the rows.
        self.example = dict(sorted(flattened(example).items(), key=lambda item: getattr(item[1], "ndim", 1) == 0))
        self.tensors: dict[str, Tensor] = {key: x for key, x in self.example.items() if torch.is_tensor(x)}
        self.shapes: Shapes = {key: tuple(x.shape) for key, x in self.tensors.items()}
        require(any(self.shapes.values()), "the example has no tensor with rows")
        # How many numbers `sizes_of` gives.
        self.count = sum(len(shape) or 1 for shape in self.shapes.values())

    def tensors_of(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        flat = flattened(batch)
        if flat.keys() != self.example.keys():
            raise PirError(f"the batch has {', '.join(flat)}, but the example had {', '.join(self.example)}")
        for key, like in self.example.items():
            x = flat[key]
            if key not in self.tensors:
                require(not torch.is_tensor(x) and x == like, f"'{key}' is no tensor, so it must stay {like!r}")
            elif not torch.is_tensor(x) or x.ndim != like.ndim:
                raise PirError(f"'{key}' should be a tensor of {like.ndim} dimensions, as in the example")
        return {key: flat[key] for key in self.tensors}

    def sizes_of(self, tensors: Mapping[str, Tensor]) -> list[int]:
        """Those of all tensors in a row, with the fingerprint of a scalar that all ranks must have alike."""
        if self.has_own_scalars:
            return [size for x in tensors.values() for size in x.shape or [0]]
        return [size for x in tensors.values() for size in x.shape or [fingerprint(x)]]

    def shapes_from(self, everyones: Sequence[Sequence[float]]) -> list[Shapes]:
        """The distinct shapes among the ranks' `sizes_of`."""
        distinct = list(dict.fromkeys(tuple(map(int, sizes)) for sizes in everyones))
        found: list[Shapes] = [{} for _ in distinct]
        start = 0
        for key, like in self.shapes.items():
            if not like and len({sizes[start] for sizes in distinct}) > 1:
                hint = "give the whole batch's value"
                raise PirError(f"'{key}' has no rows, but differs between the ranks", hint=hint)
            for shapes, sizes in zip(found, distinct):
                shapes[key] = sizes[start : start + len(like)]
            start += len(like) or 1
        require(max(map(rows_in, found)), "the batch has no rows")
        return found

    def varying(self, everyones: Sequence[Shapes], earlier: Sequence[Varying]) -> Varying:
        """The dimensions that become symbols, with the rows first. Those that have been equal so far share one.

        They are the first ones, the second of a tensor of integers, and any that has differed.
        """
        known = {dim for varying in earlier for dims in varying.values() for dim in dims}
        alike: dict[tuple[object, ...], list[Dim]] = {}
        wanted: set[tuple[object, ...]] = set()
        for key, x in self.tensors.items():
            for dim in range(x.ndim):
                sizes = (x.shape[dim], *(shapes[key][dim] for shapes in everyones))
                kind = (dim == 0, *sizes)
                if dim == 0 or len(set(sizes)) > 1 or (key, dim) in known or (dim == 1 and not x.is_floating_point()):
                    wanted.add(kind)
                elif dim > 1:
                    continue
                if dim == 0 or max(sizes[1:]) > 1:
                    alike.setdefault(kind, []).append((key, dim))
        groups = [dims for kind, dims in alike.items() if kind in wanted]
        firsts = [dims for dims in groups if dims[0][1] == 0]
        others = [dims for dims in groups if dims[0][1] > 0]
        if is_ragged(longest_of(everyones)):
            named = {f"count{number or ''}": dims for number, dims in enumerate(firsts)}
        else:
            named = {ROWS: [dim for dims in firsts for dim in dims]}
        return named | {f"length{number or ''}": dims for number, dims in enumerate(others)}

    def blank(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """For a trace."""
        blanks = {key: torch.empty(shapes[key], dtype=x.dtype, device="meta") for key, x in self.tensors.items()}
        return self.example | blanks


class OwnRows:
    """Stands for a global tensor, of which this rank has, and is asked for, only its rows."""

    def __init__(self, rows: Tensor, data_rank: int, data_ranks: int) -> None:
        self.rows = rows
        self.first = data_rank * len(rows)
        self.shape = (data_ranks * len(rows), *rows.shape[1:])

    def __getitem__(self, box: Any) -> Tensor:
        start = box[0].start - self.first
        stop = box[0].stop - self.first
        require(0 <= start <= stop <= len(self.rows), "the plan gives a rank rows that are not its own")
        return self.rows[start:stop, *box[1:]]
