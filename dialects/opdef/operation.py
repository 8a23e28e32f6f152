"""`Op`, the base of every op class, and the small interface through which passes read and link the IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, cast

from xdsl.dialects.builtin import UnknownLoc
from xdsl.ir import Block, Operation, OpResult, SSAValue

from ..dist.placement import OpDistAttr
from ..dist.tensors import Kind, Spec, plain_kind
from . import fast_ir
from .schema import OpSchema
from .values import from_attribute, to_attribute

ROLES = ("forward", "backward", "optimize")
# What an op passes on to the ops that are made for it.
INHERITED = ("op_role", "job", "chunk_id", "struct_name", "fwd_recompute_id", "bwd_recompute_id")
_RANDOMNESS = ("rng_id", "rng_shape", "rng_offset")


class Op(fast_ir.LinkedOp):
    """A new op takes its role, job, mesh and location from the op that it is inserted before or after."""

    definition: ClassVar[OpSchema]
    # The constants and lists that the constructor made for operands, until they go into a block with the op.
    helpers: list[Op] | None = None

    def attr(self, name: str, default: object = None) -> Any:
        """An attribute's plain value."""
        return from_attribute(self.attributes[name]) if name in self.attributes else default

    def set_attr(self, name: str, value: object) -> None:
        if value is None:
            self.attributes.pop(name, None)
        else:
            self.attributes[name] = to_attribute(value)

    def flag(self, name: str, default: bool = False) -> bool:
        """A boolean that Paddle may hold as an array, with an entry for each result."""
        value = self.attr(name, default)
        return all(value) and bool(value) if isinstance(value, tuple) else bool(value)

    def operand(self, name: str) -> SSAValue | None:
        index, operands = self.definition.operand_index[name], self.operand_values
        return operands[index] if index < len(operands) and spec_of(operands[index]) is not None else None

    @property
    def role(self) -> str:
        """forward, backward or optimize. Paddle's numbers are read too."""
        found = self.attributes.get("op_role")
        role = "forward" if found is None else from_attribute(found)
        if isinstance(role, int):
            return ROLES[role & 3] if role > 0 and role & 3 < 3 else "forward"
        return role

    def on_insertion(self, new: Operation) -> None:
        helpers = new.helpers if isinstance(new, Op) else None
        if new.next_op is None and helpers is None:
            # The parser and `clone` append ops that are complete already.
            return
        if isinstance(new, Op) and helpers and new.prev_op is not None:
            new.insert_helpers()
        self._pass_place_to(new)
        for constant in _constants_before(new):
            for name in (*INHERITED, "op_dist_attr"):
                constant.attributes.pop(name, None)
            self._pass_place_to(constant)

    def insert_helpers(self) -> None:
        helpers, self.helpers = self.helpers or [], None
        self.put_before(helpers)
        for helper in helpers:
            self._pass_place_to(helper)

    def _pass_place_to(self, new: Operation) -> None:
        names: list[str] = [*INHERITED]
        publishes = self.definition.publishes
        if publishes and type(new) is type(self) and new.attributes.get(publishes) == self.attributes[publishes]:
            names.append("layout")
        self._pass_attributes(new, names)
        annotation = self.attr("op_dist_attr")
        needs_mesh = not isinstance(new, Op) or not (new.definition.is_plumbing or new.definition.is_reshard)
        if annotation is not None and needs_mesh:
            new.attributes.setdefault(
                "op_dist_attr", to_attribute(OpDistAttr(annotation.mesh, (), (), annotation.chunk_id))
            )
        if isinstance(new.location, UnknownLoc):
            new.location = self.location

    def _pass_attributes(self, new: Operation, names: Iterable[str]) -> None:
        for name in names:
            if name in self.attributes:
                new.attributes.setdefault(name, self.attributes[name])

    def on_replacement(self, result: OpResult, value: SSAValue) -> None:
        """A value that was made to replace `result` takes over its placements, `stop_gradient` and randomness."""
        new = value.owner
        if not isinstance(value, OpResult) or not isinstance(new, Op) or value.first_use is not None:
            return
        if type(new) is type(self):
            self._pass_attributes(new, self.attributes.keys() - self.definition.attrs.keys() - {"op_dist_attr"})
        elif new.definition.declares:
            return
        if new.definition.may_be_random:
            self._pass_attributes(new, _RANDOMNESS)
        if kind_of(value) == plain_kind(kind_of(result)):
            retype(value, kind_of(result))
        if self.stops_gradient(result.index):
            new.set_attr("stop_gradient", [r is value or new.stops_gradient(r.index) for r in new.results])

    def stops_gradient(self, index: int) -> bool:
        """Whether the result is marked, by one flag for all results or by one for each."""
        stops = self.attr("stop_gradient", False)
        return any(stops[index : index + 1]) if isinstance(stops, tuple) else bool(stops)


def _constants_before(op: Operation) -> list[Op]:
    """The constants that stand just before the op and serve it alone, the nearest first."""
    found: list[Op] = []
    previous = op.prev_op
    while isinstance(previous, Op) and not previous.operand_values and not previous.definition.declares:
        if len(previous.results) != 1 or users_of(previous.results[0]) != [op]:
            break
        found.append(previous)
        previous = previous.prev_op
    return found


NO_LOCATION = fast_ir.NO_LOCATION
location = fast_ir.location
kind_of = fast_ir.kind_of
kinds_of = fast_ir.kinds_of
retype = fast_ir.retype
replace_uses = fast_ir.replace_uses
set_ops = fast_ir.set_ops
ops_of: Callable[[Block], list[Op]] = fast_ir.ops_of
users_of: Callable[[SSAValue], list[Op]] = fast_ir.users_of
# `kind_of`, for a value that is known to be one tensor.
spec_of = cast("Callable[[SSAValue], Spec]", kind_of)


def plain_of(value: SSAValue) -> Kind:
    return plain_kind(kind_of(value))


def is_list(value: SSAValue) -> bool:
    return type(kind_of(value)) is tuple


def producer(value: SSAValue) -> Op:
    """The op that defines `value`. Only a region of `if` or `while` has values without one, which give None."""
    return getattr(value, "op", None)  # pyright: ignore[reportReturnType]


def sole_user(value: SSAValue) -> Op | None:
    users = users_of(value)
    return users[0] if len(users) == 1 else None


def walk(ops: Sequence[Op]) -> Iterator[Op]:
    """`ops` and everything nested in them."""
    for op in ops:
        yield op
        for region in op.regions:
            for block in region.blocks:
                yield from walk(ops_of(block))


def written_operands(op: Op) -> Sequence[int]:
    """The indices of the operands that `op` may overwrite."""
    definition, count = op.definition, len(op.operand_values)
    if definition.inplace:
        indices = (definition.operand_index[name] for name in definition.inplace.values())
        return [index for index in indices if index < count]
    return range(count) if definition.may_write else ()
