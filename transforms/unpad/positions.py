"""Sets of positions, as formulas of the batch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.ir import SSAValue


@dataclass(frozen=True)
class Atom:
    """Some of the `length` positions of each row."""

    length: int

    @property
    def tensors(self) -> list[SSAValue]:
        """Those of the batch that it reads itself."""
        return [field for field in vars(self).values() if isinstance(field, SSAValue)]


Positions = frozenset[Atom]


@dataclass(frozen=True)
class Every(Atom):
    """All of them."""


@dataclass(frozen=True)
class Unequal(Atom):
    """Where a tensor with one element for each position is not this number, as with labels that are not ignored."""

    value: SSAValue
    number: float


@dataclass(frozen=True)
class Picked(Atom):
    """Those that a tensor of indices names, in its rows."""

    indices: SSAValue


@dataclass(frozen=True)
class Shifted(Atom):
    """The positions of a slice, in the tensor that it is cut from."""

    inner: Positions
    start: int


@dataclass(frozen=True)
class Attended(Atom):
    """Some queries, the keys that they may see, and all in between. `mask` says which keys are seen at all."""

    queries: Positions
    mask: SSAValue | None
    is_causal: bool

    def covers(self, other: Atom) -> bool:
        if other in self.queries:
            return True
        if not isinstance(other, Attended) or other.mask is not self.mask or other == self:
            return False
        return other.queries <= self.queries and (other.is_causal or not self.is_causal)


def length_of(positions: Positions) -> int:
    return next(iter(positions)).length


def union(atoms: Iterable[Atom]) -> Positions:
    atoms = set(atoms)
    wide = [atom for atom in atoms if isinstance(atom, Attended)]
    return Positions(atom for atom in atoms if not any(other.covers(atom) for other in wide))


def attended(queries: Positions, mask: SSAValue | None, is_causal: bool) -> Positions:
    """What the keys of a layer attend to adds nothing, so all layers have one set."""
    roots: set[Atom] = set()
    for atom in queries:
        if isinstance(atom, Attended) and atom.mask is mask:
            roots |= atom.queries
            is_causal = is_causal and atom.is_causal
        else:
            roots.add(atom)
    return Positions([Attended(length_of(queries), Positions(roots), mask, is_causal)])
