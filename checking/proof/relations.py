"""What the ranks of one program hold of the source's tensors.

All that differs from rank to rank is an interned `PerRank`, which does not say what tensor it is about. So equal layers
and equal stages work it out once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

from ...core.caching import LIMIT, bounded_cache
from ...core.interning import Interned
from ...core.sizes import Undecided, is_at_most
from ...dialects.dist.tiles import Shape
from ...dialects.opdef.operation import Op
from .components import Mismatch
from .shares import Share, describe

T = TypeVar("T")
# None stands for every start: the tensor does not change along that dimension.
Start = tuple[int | None, ...]


@dataclass(eq=False)
class SourceTensor:
    """A tensor of the source. Equal ops on equal tensors give one symbol. A constant has no shape, and fits any."""

    shape: Shape | None
    dtype: str
    about: str
    number: float | None = None
    # The symbols with the same elements in other shapes.
    family: dict[Shape, SourceTensor] = field(default_factory=dict)
    # A padded tile is both pieces of the tensor and a part of a sum. A twin lets the two travel side by side.
    original: SourceTensor | None = None

    @cached_property
    def twin(self) -> SourceTensor:
        return replace(self, original=self)


@dataclass(frozen=True, eq=False)
class HeldTile(Interned):
    """A rank holds this share of the box that begins here."""

    start: Start
    share: Share | None = None


@dataclass(frozen=True, eq=False)
class PerRank(Interned):
    items: tuple[Any, ...]
    # 2, 2.0 and Fraction(2) are equal, but must not stand in for each other.
    kind: type


def per_rank(items: Iterable[object]) -> PerRank:
    items = tuple(items)
    return PerRank(items, type(items[0]))


@lru_cache(LIMIT, typed=True)
def same_for(count: int, item: object) -> PerRank:
    return per_rank((item,) * count)


@bounded_cache
def each(function: Callable[..., object], settings: tuple[object, ...], *vectors: PerRank) -> PerRank | None:
    """`function(*settings, *items)` for each rank, unless it fails for one."""
    done: dict[tuple[object, ...], object] = {}
    rows = list(zip(*(vector.items for vector in vectors)))
    try:
        for row in rows:
            if row not in done:
                done[row] = function(*settings, *row)
    except (Mismatch, Undecided):
        return None
    return per_rank(tuple(map(done.__getitem__, rows)))


@bounded_cache
def column(vector: PerRank, index: int) -> PerRank | None:
    items = tuple(row[index] for row in vector.items)
    return None if None in items else per_rank(items)


def ensure(condition: object) -> None:
    if not condition:
        raise Mismatch


def open_tile(shape: Shape, whole: Shape, share: Share | None) -> HeldTile:
    """For what is the same wherever it lies."""
    ensure(len(shape) == len(whole) and all(map(is_at_most, shape, whole)))
    return HeldTile(tuple(0 if size == total else None for size, total in zip(shape, whole)), share)


class Packed(NamedTuple):
    """For each rank, pieces of tensors that lie anywhere in its buffer. A piece names its symbol by position."""

    symbols: tuple[SourceTensor, ...]
    pieces: PerRank


class Loss(NamedTuple):
    """The first op on the way to a value that had no relation to the source."""

    op: Op
    rank: int
    reason: Callable[[], str]


@dataclass(eq=False)
class Held:
    """All that is known of one buffer. Each entry of `tiles` is true by itself."""

    shape: Shape
    dtype: str
    tiles: dict[SourceTensor, PerRank] = field(default_factory=dict)
    # The one number that fills it, for each rank.
    numbers: PerRank | None = None
    # How it was put together, worked out only if it is sent. `is_packed` says that it is yet to be taken apart.
    packing: Callable[[], Packed | None] | None = None
    is_packed: bool = False
    routed: Any = None
    loss: Loss | None = None

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def is_filled_with(self, number: float) -> bool:
        return self.numbers is not None and self.numbers is same_for(len(self.numbers.items), float(number))


def describe_tile(tile: HeldTile, shape: Shape, symbol: SourceTensor) -> str:
    spans = [
        f"{('rows', 'columns')[dim] if dim < 2 == len(shape) or not dim else 'places'} {start}-{start + size - 1}"
        + (f" of dimension {dim}" if dim > 0 and len(shape) != 2 else "")
        for dim, (start, size, whole) in enumerate(zip(tile.start, shape, symbol.shape or ()))
        if start is not None and size != whole
    ]
    return f"{' and '.join(spans) or 'all'} of {symbol.about}" + (f", {describe(tile.share)}" if tile.share else "")


def describe_held(held: Held, index: int = 0) -> str:
    if not held.tiles:
        return "an empty tile" if held.is_empty else "nothing that the source has"
    symbol, tiles = next(iter(held.tiles.items()))
    return describe_tile(tiles.items[index], held.shape, symbol)
