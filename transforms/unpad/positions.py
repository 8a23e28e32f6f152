"""Sets of positions, as formulas of the batch, and the integer ops that work them out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import spec_of
from ...dialects.opdef.terms import Term


class Axes(NamedTuple):
    """The dimensions of a tensor's rows and positions. They are one if it is flattened, or if there is a single row."""

    rows: int
    positions: int

    @property
    def are_one(self) -> bool:
        return self.rows == self.positions


@dataclass(frozen=True)
class Atom:
    """Some of the `length` positions of each row."""

    length: int


Positions = frozenset[Atom]


@dataclass(frozen=True)
class Unequal(Atom):
    """Where a tensor with one element for each position is not this number, as with labels that are not ignored."""

    value: SSAValue
    number: float


@dataclass(frozen=True)
class Interval(Atom):
    start: int
    count: int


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
        if isinstance(atom, Attended) and atom.mask is mask and (atom.is_causal or not is_causal):
            roots |= atom.queries
        elif isinstance(atom, Attended) and atom.mask is mask:
            return queries
        else:
            roots.add(atom)
    return Positions([Attended(length_of(queries), Positions(roots), mask, is_causal)])


class Masks:
    """Emits each set once, as booleans of the shape [rows, length]."""

    def __init__(self, b: Emitter, rows: int, order: dict[Atom, int]) -> None:
        """`order` numbers the atoms, so that the ops come in one order in every run."""
        self.b = b
        self.rows = rows
        self.order = order
        self._made: dict[Atom | Positions, Term] = {}

    def of(self, positions: Positions) -> Term:
        if positions not in self._made:
            first, *others = map(self._of_atom, sorted(positions, key=self.order.__getitem__))
            for other in others:
                first = first.logical_or(other)
            self._made[positions] = first
        return self._made[positions]

    def _of_atom(self, atom: Atom) -> Term:
        if atom not in self._made:
            self._made[atom] = self._emit(atom).broadcast((self.rows, atom.length))
        return self._made[atom]

    def counting(self, length: int) -> Term:
        return Term(self.b, self.b.arange(0, length, 1, dtype="int64")).view(1, length)

    def _emit(self, atom: Atom) -> Term:
        if isinstance(atom, Unequal):
            x = Term(self.b, atom.value).view(-1, atom.length)
            if x.dtype == "bool" and atom.number:
                return x.logical_not()
            if x.dtype == "bool":
                return x
            return x.not_equal(x.like(atom.number))
        if isinstance(atom, Shifted):
            after = atom.length - atom.start - length_of(atom.inner)
            return self.of(atom.inner).to("int32").pad(0, paddings=[0, 0, atom.start, after]) > 0
        places = self.counting(atom.length)
        if isinstance(atom, Interval):
            return (places > atom.start - 1).logical_and(places < atom.start + atom.count)
        if isinstance(atom, Picked):
            indices = Term(self.b, atom.indices).to("int64").view(self.rows, -1, 1)
            indices = (indices < 0).choose(indices + atom.length, indices)
            return indices.equal(places.view(1, 1, -1)).to("int32").sum([1]) > 0
        assert isinstance(atom, Attended)
        return self._attended(atom, places)

    def _attended(self, atom: Attended, places: Term) -> Term:
        queries = self.of(atom.queries)
        seen = queries.logical_or(queries.logical_not())
        if atom.mask is not None and spec_of(atom.mask).dtype == "bool":
            seen = queries.logical_or(Term(self.b, atom.mask).view(-1, atom.length))
        first = seen.choose(places, atom.length).min([1], keepdim=True)
        last = queries.choose(places, -1).max([1], keepdim=True)
        if not atom.is_causal:
            last = (last < 0).choose(last, seen.choose(places, -1).max([1], keepdim=True))
        return places.greater_equal(first).logical_and(places.less_equal(last))
