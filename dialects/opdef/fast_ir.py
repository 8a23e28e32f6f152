"""Makes and links xDSL's IR objects directly, since its general constructors cost several times as much.

Only this file knows the layout of those objects, and only `operation.py` imports it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self, cast

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, LocationAttr, UnknownLoc
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue, SSAValues, Use
from xdsl.irdl import IRDLOperation

from ...core.interning import QuickMeta
from ..dist.tensors import Kind
from ..pir.types import kind_from, type_for

NO_LOCATION = UnknownLoc()
_new = object.__new__
_kind = attrgetter("kind")


class _Values(SSAValues[Any]):
    __getitem__ = tuple.__getitem__  # pyright: ignore[reportAssignmentType]


class _Result(OpResult[Any]):
    """Holds its kind, and makes an xDSL type only when asked for one."""

    kind: Kind

    # xDSL compares by identity too, but in Python, which is most of what a dict lookup then costs.
    __hash__ = object.__hash__  # pyright: ignore[reportAssignmentType]
    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]

    @property
    def _type(self) -> Attribute:
        return type_for(self.kind)

    @_type.setter
    def _type(self, type_: Attribute) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        self.kind = kind_from(type_)

    def replace_all_uses_with(self, value: SSAValue) -> None:
        cast(LinkedOp, self.op).on_replacement(self, value)
        super().replace_all_uses_with(value)

    def replace_uses_with_if(self, value: SSAValue, predicate: Callable[[Use], bool]) -> None:
        cast(LinkedOp, self.op).on_replacement(self, value)
        super().replace_uses_with_if(value, predicate)


def kind_of(value: SSAValue) -> Kind:
    """A value's `Spec`. It is a tuple of them for a list, and None for a null."""
    try:
        return value.kind  # pyright: ignore[reportAttributeAccessIssue]
    except AttributeError:
        return kind_from(value.type)


def kinds_of(values: Sequence[SSAValue]) -> tuple[Kind, ...]:
    try:
        return tuple(map(_kind, values))
    except AttributeError:
        return tuple(map(kind_of, values))


def retype(value: SSAValue, kind: Kind) -> None:
    if type(value) is _Result:
        value.kind = kind
    else:
        value._type = type_for(kind)


class LinkedOp(IRDLOperation, metaclass=QuickMeta):
    __hash__ = object.__hash__  # pyright: ignore[reportAssignmentType]
    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]

    if TYPE_CHECKING:
        operand_values: tuple[SSAValue, ...]
    else:
        # `operands` as a plain tuple, which is several times as quick to read.
        operand_values = property(attrgetter("_operands"))

    @classmethod
    def make(
        cls,
        operands: Sequence[SSAValue],
        kinds: Iterable[Kind],
        attributes: dict[str, Attribute],
        at: LocationAttr = NO_LOCATION,
    ) -> Self:
        """Exactly this op, detached and with nothing inferred. It takes over `attributes`."""
        op = _new(cls)
        op.link(operands, kinds, attributes, at)
        return op

    def link(
        self, operands: Sequence[SSAValue], kinds: Iterable[Kind], attributes: dict[str, Attribute], at: LocationAttr
    ) -> None:
        uses: list[Use] = []
        for index, operand in enumerate(operands):
            following = operand.first_use
            use = operand.first_use = Use(self, index, None, following)
            if following is not None:
                following._prev_use = use
            uses.append(use)
        results: list[OpResult] = []
        for index, kind in enumerate(kinds):
            result = _new(_Result)
            result.kind, result.op, result.index, result.first_use = kind, self, index, None
            results.append(result)
        self._operands = _Values(operands)
        self._operand_uses = tuple(uses)
        self.results = _Values(results)
        self.properties = {}
        self.attributes = attributes
        self.location = at
        self.parent = self._next_op = self._prev_op = None

    @classmethod
    def create(
        cls,
        *,
        operands: Sequence[SSAValue] = (),
        result_types: Sequence[Attribute] = (),
        properties: Mapping[str, Attribute] = {},
        attributes: Mapping[str, Attribute] = {},
        location: LocationAttr | None = None,
        successors: Sequence[Block] = (),
        regions: Sequence[Region] = (),
    ) -> Self:
        op = cls.make(tuple(operands), map(kind_from, result_types), dict(attributes), location or NO_LOCATION)
        op.properties, op.successors = dict(properties), successors
        for region in regions:
            op.add_region(region)
        return op

    @classmethod
    def take_over(cls, op: Operation) -> Self:
        """Turns `op` itself into one of this class, so that whoever holds it or its results still does."""
        op.__class__ = cls
        for result in op.results:
            kind = kind_of(result)
            result.__class__ = _Result
            retype(result, kind)
        return cast(Self, op)

    def set_operand(self, index: int, value: SSAValue) -> None:
        operands, use = list(self._operands), self._operand_uses[index]
        _unlink(operands[index], use)
        use._prev_use, use._next_use = None, value.first_use
        if value.first_use is not None:
            value.first_use._prev_use = use
        value.first_use, operands[index] = use, value
        self._operands = _Values(operands)

    def discard(self) -> None:
        """Ends the op's uses of its operands. The caller leaves it out of its block, with `set_ops`."""
        if self.regions:
            self.drop_all_references()
        for value, use in zip(self._operands, self._operand_uses):
            _unlink(value, use)
        self.parent, self._operand_uses = None, ()

    def put_before(self, ops: Iterable[Operation]) -> None:
        """Inserts detached ops, as they are."""
        block = cast(Block, self.parent)
        for op in ops:
            op.parent = block
            Operation._insert_prev_op(self, op)
            if op._prev_op is None:
                block._first_op = op

    def remove(self) -> None:
        """Takes the op out of its block for good."""
        block, before, after = cast(Block, self.parent), self._prev_op, self._next_op
        if before is None:
            block._first_op = after
        else:
            before._next_op = after
        if after is None:
            block._last_op = before
        else:
            after._prev_op = before
        self.discard()

    # The op before this one, if that was the later of the two to anchor an `InsertPoint`.
    _followed: LinkedOp | None = None

    def parent_block(self) -> Block | None:
        """An `InsertPoint` stores "after one op" as "before the next", but asks the op that is meant for its block."""
        self._followed = None
        if isinstance(self._next_op, LinkedOp):
            self._next_op._followed = self
        return self.parent

    # xDSL's rewriters put an op next to another through these two, and replace a result through `_Result`.

    def _insert_prev_op(self, new_op: Operation) -> None:
        super()._insert_prev_op(new_op)
        (self._followed or self).on_insertion(new_op)

    def _insert_next_op(self, new_op: Operation) -> None:
        super()._insert_next_op(new_op)
        self.on_insertion(new_op)

    def on_insertion(self, new: Operation) -> None:
        """Called once xDSL has put `new` just before or after this op."""

    def on_replacement(self, result: OpResult, value: SSAValue) -> None:
        """Called before xDSL gives the uses of one of this op's results to `value`."""


def _integer(value: int) -> IntAttr:
    made: Any = _new(IntAttr)
    made.__dict__["data"] = value
    return made


def location(file: Attribute, line: int, column: int) -> FileLineColLoc:
    made: Any = _new(FileLineColLoc)
    made.__dict__.update(filename=file, line=_integer(line), column=_integer(column))
    return made


def _unlink(value: SSAValue, use: Use) -> None:
    before, after = use._prev_use, use._next_use
    if before is None:
        value.first_use = after
    else:
        before._next_use = after
    if after is not None:
        after._prev_use = before


def replace_uses(old: SSAValue, new: SSAValue) -> None:
    while old is not new and (use := old.first_use) is not None:
        LinkedOp.set_operand(cast(LinkedOp, use._operation), use._index, new)


def ops_of(block: Block) -> list[Any]:
    ops: list[Operation] = []
    op = block._first_op
    while op is not None:
        ops.append(op)
        op = op._next_op
    return ops


def set_ops(block: Block, ops: Iterable[Operation]) -> None:
    """Makes `ops` the whole content of `block`. The caller `discard`s the ops that it leaves out."""
    previous = block._first_op = None
    for op in ops:
        op.parent, op._prev_op = block, previous
        if previous is None:
            block._first_op = op
        else:
            previous._next_op = op
        previous = op
    if previous is not None:
        previous._next_op = None
    block._last_op = previous


def users_of(value: SSAValue) -> list[Any]:
    users: list[Operation] = []
    use = value.first_use
    while use is not None:
        users.append(use._operation)
        use = use._next_use
    return users
