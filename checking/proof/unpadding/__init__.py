"""Shows, with no data, that what `--unpad` has made of a program gives that program's outputs for every batch.

It follows the unpadded program op by op, and knows of each value which tensor of the padded one it holds, and at which
positions. It uses nothing that the pass has worked out. docs/proof.md has the method.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ....analysis.slots import result_slots
from ....core.caching import without_collection
from ....core.diagnostics import PirError, counted, require
from ....dialects import pd_op, pir
from ....dialects.opdef.calls import call_of
from ....dialects.opdef.operation import Op, producer, spec_of
from ....dialects.opdef.schema import NotConstant
from ....dialects.pir.module import body_ops, clone_module, has_effect, is_random, is_variable, name_of, startup_of
from ....dialects.pir.packing import Axes
from ....dialects.pir.verify import verify_module
from ....transforms.editing.normal_form import normalize
from ....transforms.editing.sizes import settle_sizes
from ....transforms.framework.base import number_random_ops
from ....transforms.unpad import PLACES
from .facts import (
    Attended,
    Every,
    Fact,
    InPart,
    Packed,
    Picked,
    Positions,
    Segmented,
    Shifted,
    Slots,
    Unequal,
    Whole,
    has_leading_axes,
    includes,
    shape_of,
)
from .in_part import in_part, start_along_positions
from .numbering import NULL, Numbering, PaddedProgram, all_inputs, op_key
from .on_slots import Outcome, on_slots

_PACKING = pir.PackOp | pir.UnpackOp | pir.RepackOp | pir.SegmentsOp


def is_unpadded(module: ModuleOp) -> bool:
    return any(isinstance(op, pir.LivePlacesOp) for op in body_ops(module.body.block))


class _Proof:
    def __init__(self, padded: PaddedProgram) -> None:
        self.padded = padded
        self.numbering = Numbering(padded.numbering.table)
        # A reshape of slots may stand for several of the padded program, so a value has a list of facts.
        self.facts: dict[SSAValue, list[Fact]] = {}
        # These go by the tensors' numbers.
        self.sets: dict[int, Positions] = {}
        self.slots: dict[int, tuple[int, Slots]] = {}
        self.counting: dict[int, int] = {}
        # For a whole tensor that the padded program lacks, the first op at which the two differ.
        self.strays: dict[int, Op] = {}
        self.draws_on_slots = False

    def _set_of(self, op: Op, inputs: Sequence[int]) -> Positions | None:
        """What the op yields, if that is a set of positions."""
        spec = spec_of(op.results[0])
        if spec is None or spec.dtype != "bool":
            return None
        if isinstance(op, pd_op.FullOp) and op.attr("value"):
            return Positions([Every(spec.shape)])
        if isinstance(op, pir.UnequalPositionsOp):
            return Positions([Unequal(spec.shape, inputs[0], op.number)])
        if isinstance(op, pir.PickedPositionsOp):
            return Positions([Picked(spec.shape, inputs[0])])
        first, second = map(self.sets.get, [*inputs, NULL, NULL][:2])
        if first and isinstance(op, pir.ShiftedPositionsOp):
            return Positions([Shifted(spec.shape, first, op.start)])
        if first and isinstance(op, pir.AttendedPositionsOp):
            return Positions([Attended(spec.shape, first, [*inputs, NULL][1], op.causal)])
        if first and second and isinstance(op, pd_op.LogicalOrOp) and shape_of(first) == shape_of(second):
            return first | second
        return None

    def _whole(self, op: Op, inputs: Sequence[int]) -> None:
        numbers = self.numbering.apply(op, inputs)
        for value, number in numbers.items():
            self.facts[value] = [Whole(number)]
            if number not in self.padded.makers:
                self.strays[number] = next((self.strays[own] for own in inputs if own in self.strays), op)
        if len(op.results) != 1 or op.definition.has_lists:
            return
        number = numbers[op.results[0]]
        if found := self._set_of(op, inputs):
            self.sets[number] = found
        elif isinstance(op, pir.LivePlacesOp) and inputs[0] in self.sets:
            self.slots[number] = inputs[0], Slots(number, self.sets[inputs[0]], spec_of(op.places).shape)
        elif isinstance(op, pd_op.ArangeOp):
            with suppress(NotConstant):
                if (call_of(op).start, call_of(op).step) == (0, 1):
                    self.counting[number] = spec_of(op.out).shape[0]

    def _slots_from(self, live: Fact, places: Fact) -> Slots | None:
        """If the places are those of that very set."""
        own, slots = self.slots.get(places.number, (None, None))
        if isinstance(live, Whole) and isinstance(places, Whole) and own == live.number:
            return slots
        return None

    def _repacked(self, op: pir.RepackOp, x: Packed, slots: Slots) -> Iterator[Fact]:
        if op.start == 0 and includes(x.slots.live, slots.live):
            yield Packed(x.number, x.axes, slots)
        shifted = Shifted(shape_of(x.slots.live), slots.live, op.start)
        if not includes(x.slots.live, Positions([shifted])):
            return
        for original in self.padded.readers.get(x.number, ()):
            if start_along_positions(original) == op.start and not original.stops_gradient(0):
                is_of_the_rows = has_leading_axes(x.axes, spec_of(original.operand_values[0]).shape, x.slots.live)
                if is_of_the_rows and spec_of(original.results[0]).shape[:2] == shape_of(slots.live):
                    yield Packed(self.padded.results[original][0], x.axes, slots)

    def _segments(self, facts: Sequence[Fact]) -> Iterator[Fact]:
        live, places, mask, live_keys, places_of_keys = [*facts, *[Whole(NULL)] * 3][:5]
        queries = keys = self._slots_from(live, places)
        if live_keys.number != NULL:
            keys = self._slots_from(live_keys, places_of_keys)
        if queries and keys and isinstance(mask, Whole):
            yield Segmented(mask.number, queries, keys, has_own_keys=live_keys.number != NULL)

    def _packing(self, op: Op, facts: Sequence[Fact]) -> Iterator[Fact]:
        if isinstance(op, pir.SegmentsOp):
            yield from self._segments(facts)
            return
        x = facts[0]
        slots = self._slots_from(*facts[1:3])
        axes = Axes(*op.attr("axes") or (0, 1)).from_the_start(spec_of(op.results[0]).ndim)
        if slots is None or op.stops_gradient(0):
            return
        if isinstance(op, pir.PackOp):
            if isinstance(x, Whole):
                yield Packed(x.number, axes, slots, fills_all_slots=True)
            elif isinstance(x, InPart) and x.axes == axes and includes(x.positions, slots.live):
                yield Packed(x.number, axes, slots)
        elif not isinstance(x, Packed) or (x.axes, x.slots) != (axes, slots):
            return
        elif isinstance(op, pir.RepackOp):
            if new_slots := self._slots_from(*facts[3:]):
                yield from self._repacked(op, x, new_slots)
        elif self._has_its_shape(op, x):
            if x.is_zero_elsewhere and op.flag("zeros"):
                yield Whole(x.number)
            else:
                yield InPart(x.number, axes, slots.live)

    def _has_its_shape(self, unpack: Op, x: Packed) -> bool:
        """A tensor that was broadcast when it was packed does not come back as it was."""
        maker = self.padded.makers.get(x.number)
        if maker is None:
            return False
        original = result_slots(maker)[self.padded.results[maker].index(x.number)]
        return spec_of(original).shape == spec_of(unpack.results[0]).shape

    def _outcomes(self, op: Op, facts: Sequence[Fact]) -> Iterator[Outcome]:
        if isinstance(op, _PACKING):
            yield from ([fact] for fact in self._packing(op, facts))
        elif has_effect(op) or op.regions:
            return
        elif not all(isinstance(fact, Whole | InPart) for fact in facts):
            self.draws_on_slots |= op.definition.may_be_random and is_random(op)
            yield from on_slots(self.padded, op, facts, self.counting)
        elif original := self.padded.by_key.get(op_key(op, [fact.number for fact in facts])):
            yield [in_part(self.padded, original, facts)]

    def _known_of(self, value: SSAValue) -> list[Fact]:
        if spec_of(value) is None:
            return [Whole(NULL)]
        return self.facts.get(value, [])

    def follow(self, op: Op) -> None:
        known = list(map(self._known_of, all_inputs(op)))
        wholes = [facts[0].number for facts in known if facts and isinstance(facts[0], Whole)]
        if len(wholes) == len(known) and not isinstance(op, _PACKING):
            self._whole(op, wholes)
            return
        for facts in itertools.product(*known):
            for outcome in self._outcomes(op, facts):
                for value, fact in zip(result_slots(op), outcome):
                    if fact is not None and fact not in self.facts.setdefault(value, []):
                        self.facts[value].append(fact)
        is_known = all(self._known_of(value) for value in result_slots(op) if value.first_use is not None)
        if has_effect(op) or not is_known:
            raise PirError(f"{op.name} may read other numbers than in the padded program{_described(known)}", op)

    def require_same_effects(self) -> None:
        own = self.numbering.effects
        needed = self.padded.numbering.effects
        for number, op in own.items():
            if number not in needed:
                inputs = (fact.number for value in all_inputs(op) for fact in self._known_of(value))
                first = next((self.strays[number] for number in inputs if number in self.strays), op)
                raise PirError(f"the padded program has no such {first.name}", first)
        for number, op in needed.items():
            if number not in own:
                raise PirError(f"the unpadded program lacks this {op.name}", op)


def _described(known: Sequence[Sequence[Fact]]) -> str:
    states = {Packed: "is packed", InPart: "is right only at some positions", Segmented: "numbers segments"}
    lines: list[str] = []
    for index, facts in enumerate(known):
        if facts and type(facts[0]) in states:
            lines.append(f"\n  operand {index} {states[type(facts[0])]}")
    return "".join(lines)


def _is_input_named(value: SSAValue, name: str) -> bool:
    op = producer(value)
    return isinstance(op, pd_op.DataOp) and not is_variable(op) and name_of(op) == name


def _normal_ops(module: ModuleOp, decomposes: bool) -> list[Op]:
    """Of a copy, with the names that any pass gives to sizes and to random ops."""
    copy = clone_module(module)
    number_random_ops(copy)
    settle_sizes(copy)
    return [*body_ops(startup_of(copy.body.block)), *normalize(copy.body.block, decomposes)]


@without_collection()
def prove_unpadding(padded: ModuleOp, unpadded: ModuleOp) -> str:
    """Says what has been proved. Raises `PirError` at the first op that may read a position which is not right."""
    require(not is_unpadded(padded), "the first program is unpadded too")
    verify_module(unpadded)
    proof = _Proof(PaddedProgram(_normal_ops(padded, decomposes=True), {}))
    ops = _normal_ops(unpadded, decomposes=False)
    for op in ops:
        if not op.definition.is_plumbing:
            proof.follow(op)
    proof.require_same_effects()

    sets = [op for op in ops if isinstance(op, pir.LivePlacesOp)]
    for number, op in enumerate(sets):
        if op.fed is not None and not _is_input_named(op.fed, f"{PLACES}{number}"):
            raise PirError(f"the host feeds the places of this set as '{PLACES}{number}'", op)

    outputs = sum(bool(op.definition.publishes) for op in body_ops(unpadded.body.block))
    proved = f"for every batch, the padded program's {counted(outputs, 'output')} and its writes stay the same"
    if proof.draws_on_slots:
        proved += ", but for the draws of dropout"
    if any(op.fed is not None for op in sets):
        proved += ", if the fed places are right"
    return proved
