"""Gives equal tensors of two whole programs one number: equal ops on equal numbers yield equal ones."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from xdsl.ir import SSAValue

from ....analysis.slots import operand_slots, result_slots, written_values
from ....analysis.training import active_values
from ....dialects.opdef.operation import Op, kind_of, spec_of, walk
from ....dialects.opdef.values import from_attribute, value_key
from ....dialects.pir.module import bodies_of, body_ops, has_effect, inputs_of

NULL = 0
# They tell people and estimates about an op, and change nothing that it computes.
_REMARKS = ("struct_name", "cause", "sequences")


def attributes_key(op: Op, without: Collection[str] = ()) -> object:
    names = op.attributes.keys() - {*_REMARKS, *without}
    return frozenset((name, value_key(from_attribute(op.attributes[name]))) for name in names)


def all_inputs(op: Op) -> list[SSAValue]:
    """Its operands, and then what its regions read from outside."""
    return [*operand_slots(op), *inputs_of(op)[len(op.operand_values) :]]


def _regions_key(op: Op) -> object:
    places = {value: index for index, value in enumerate(all_inputs(op))}
    parts: list[object] = []
    for inner in walk([op]):
        bodies = []
        if inner.regions:
            bodies = bodies_of(inner)
        for value in (*inner.results, *(argument for body in bodies for argument in body.args)):
            places[value] = -1 - len(places)
        operands = tuple(map(places.get, inner.operand_values))
        lengths = tuple(len(body_ops(body)) for body in bodies)
        parts.append((inner.name, attributes_key(inner), operands, tuple(map(kind_of, inner.results)), lengths))
    return tuple(parts)


def op_key(op: Op, inputs: Sequence[int]) -> object:
    """What the op does to tensors of these numbers, whatever their sizes."""
    given = list(inputs)
    # Optional operands at the end may be left out.
    while given and given[-1] == NULL:
        given.pop()
    if op.regions:
        return _regions_key(op), tuple(given)
    return (
        op.name,
        attributes_key(op),
        tuple(given),
        tuple(spec and spec.dtype for spec in map(spec_of, result_slots(op))),
    )


class Numbering:
    """Of one program. Those that share a table can be compared."""

    def __init__(self, table: dict[object, int]) -> None:
        self.table = table
        # What the program does besides computing, in order: its outputs, its writes and its unknown ops.
        self.effects: dict[int, Op] = {}

    def _number(self, key: object) -> int:
        return self.table.setdefault(key, len(self.table) + 1)

    def apply(self, op: Op, inputs: Sequence[int]) -> dict[SSAValue, int]:
        """The numbers of the op's results, and the new ones of what it overwrites."""
        results = result_slots(op)
        key = (op_key(op, inputs), tuple(map(kind_of, results)))
        inner_ops = [op]
        if op.regions:
            inner_ops = list(walk([op]))
        written: list[SSAValue] = []
        if any(map(has_effect, inner_ops)):
            key = (key, len(self.effects))
            self.effects[self._number(key)] = op
            targets = {value for inner in inner_ops for value in written_values(inner)}
            written = [value for value in all_inputs(op) if value in targets]
        number = self._number(key)
        found: dict[SSAValue, int] = {}
        for index, value in enumerate((*results, *written)):
            found[value] = NULL
            if spec_of(value) is not None:
                found[value] = self._number((number, index))
        return found


class PaddedProgram:
    """The source of the proof, in which the ops that read some numbers can be looked up."""

    def __init__(self, ops: Sequence[Op], table: dict[object, int]) -> None:
        self.numbering = Numbering(table)
        self.taking_gradients = active_values(ops)
        self.by_key: dict[object, Op] = {}
        # By the number of their first operand.
        self.readers: dict[int, list[Op]] = {}
        self.makers: dict[int, Op] = {}
        self.inputs: dict[Op, list[int]] = {}
        self.results: dict[Op, list[int]] = {}
        numbers: dict[SSAValue, int] = {}
        for op in ops:
            if op.definition.is_plumbing:
                continue
            inputs = [numbers.get(value, NULL) for value in all_inputs(op)]
            numbers |= self.numbering.apply(op, inputs)
            self.inputs[op] = inputs
            self.results[op] = [numbers[value] for value in result_slots(op)]
            self.by_key[op_key(op, inputs)] = op
            self.makers |= dict.fromkeys(self.results[op], op)
            if inputs:
                self.readers.setdefault(inputs[0], []).append(op)
