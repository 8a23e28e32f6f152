"""Emits the sets of live positions, and the slots that each is packed into."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import spec_of
from .liveness import Liveness
from .positions import Atom, Attended, Every, Picked, Positions, Shifted, Unequal

# Takes a set and its number, and emits its `pir.live_places`.
PlacesFor = Callable[[Emitter, SSAValue, int], SSAValue]


class Slots(NamedTuple):
    """The operands that tell a packing op about a set."""

    live: SSAValue
    places: SSAValue

    @property
    def shape(self) -> tuple[int, ...]:
        """The ranks, and the slots of each."""
        return spec_of(self.places).shape


class Packing:
    """What the patterns share. It emits each set where it is first needed, so they must take the ops in order."""

    def __init__(self, liveness: Liveness, places_for: PlacesFor) -> None:
        self.liveness = liveness
        self.places_for = places_for
        self._sets: dict[Atom | Positions, SSAValue] = {}
        self._slots: dict[Positions, Slots] = {}

    def slots(self, b: Emitter, positions: Positions) -> Slots:
        if positions not in self._slots:
            live = self._union(b, positions)
            self._slots[positions] = Slots(live, self.places_for(b, live, len(self._slots)))
        return self._slots[positions]

    def _union(self, b: Emitter, positions: Positions) -> SSAValue:
        if positions not in self._sets:
            # The ops come in one order in every run.
            atoms = sorted(positions, key=self.liveness.order.__getitem__)
            for atom in atoms:
                if atom not in self._sets:
                    self._sets[atom] = self._emit(b, atom)
            found = self._sets[atoms[0]]
            for atom in atoms[1:]:
                found = b.logical_or(found, self._sets[atom])
            self._sets[positions] = found
        return self._sets[positions]

    def _emit(self, b: Emitter, atom: Atom) -> SSAValue:
        shape = (self.liveness.rows, atom.length)
        if isinstance(atom, Every):
            return b.constant(1, "bool", shape)
        if isinstance(atom, Unequal):
            return b.emit("pir.unequal_positions", atom.value, number=atom.number, shape=shape)
        if isinstance(atom, Picked):
            return b.emit("pir.picked_positions", atom.indices, shape=shape)
        if isinstance(atom, Shifted):
            return b.emit("pir.shifted_positions", self._union(b, atom.inner), start=atom.start, length=atom.length)
        assert isinstance(atom, Attended)
        return b.emit("pir.attended_positions", self._union(b, atom.queries), atom.mask, causal=atom.is_causal)
