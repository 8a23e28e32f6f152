"""What the proof knows of a value of the unpadded program. Tensors go by their numbers in the padded one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ....dialects.dist.tiles import Shape
from ....dialects.pir.packing import Axes


@dataclass(frozen=True)
class Atom:
    """Some positions. Each kind is what the op of that name in `dialects/pir/positions.py` yields."""

    # The rows and the length.
    shape: Shape


Positions = frozenset[Atom]


@dataclass(frozen=True)
class Every(Atom):
    pass


@dataclass(frozen=True)
class Unequal(Atom):
    tensor: int
    number: float


@dataclass(frozen=True)
class Picked(Atom):
    indices: int


@dataclass(frozen=True)
class Shifted(Atom):
    inner: Positions
    start: int


@dataclass(frozen=True)
class Attended(Atom):
    queries: Positions
    mask: int
    is_causal: bool

    def has_all_keys(self, mask: int, is_causal: bool) -> bool:
        """Whether none of its positions sees a key outside it, in such an attention."""
        return mask == self.mask and (is_causal or not self.is_causal)


def shape_of(positions: Positions) -> Shape:
    return next(iter(positions)).shape


def atoms_within(positions: Positions) -> Iterator[Atom]:
    for atom in positions:
        yield atom
        if isinstance(atom, Attended):
            yield from atoms_within(atom.queries)


def _covers(outer: Atom, inner: Atom) -> bool:
    if outer.shape != inner.shape:
        return False
    if isinstance(outer, Attended) and isinstance(inner, Attended):
        return outer.has_all_keys(inner.mask, inner.is_causal) and includes(Positions([outer]), inner.queries)
    if isinstance(outer, Shifted) and isinstance(inner, Shifted):
        return outer.start == inner.start and includes(outer.inner, inner.inner)
    return outer == inner or isinstance(outer, Every)


def includes(outer: Positions, inner: Positions) -> bool:
    """For every batch."""
    atoms = set(atoms_within(outer))
    return all(atom in atoms or any(_covers(own, atom) for own in atoms) for atom in inner)


@dataclass(frozen=True)
class Slots:
    """A result of `pir.live_places`."""

    number: int
    live: Positions
    # The ranks, and the slots of each.
    shape: Shape


@dataclass(frozen=True)
class Whole:
    """The value is that tensor."""

    number: int


@dataclass(frozen=True)
class InPart:
    """The value has the tensor's shape, and its elements at some positions."""

    number: int
    axes: Axes
    positions: Positions

    def has(self, atom: Atom) -> bool:
        return includes(self.positions, Positions([atom]))


@dataclass(frozen=True)
class Packed:
    """The slot of each live position holds the tensor's elements there, after broadcasting."""

    number: int
    axes: Axes
    slots: Slots
    # Whether the other slots hold the tensor's elements at their places too.
    fills_all_slots: bool = False
    # Whether the tensor is zero wherever it is not live.
    is_zero_elsewhere: bool = False


@dataclass(frozen=True)
class Segmented:
    """A result of `pir.segments`. `number` is that of the padded attention's mask."""

    number: int
    queries: Slots
    keys: Slots
    has_own_keys: bool


Fact = Whole | InPart | Packed | Segmented


def has_leading_axes(axes: Axes, shape: Shape, positions: Positions) -> bool:
    """Whether a padded tensor of this shape is [rows, length, ...]."""
    return axes.positions == 1 and axes.rows <= 1 and shape[:2] == shape_of(positions)
