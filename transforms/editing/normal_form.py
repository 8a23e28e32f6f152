"""Brings a program to the form that whole-program passes rely on.

- A buffer has one name: readers of an in-place result or a view read the operand, which has the same content.
  Only what has been waited for has a second one.
- A list operand comes from a `pir.combine` of its own, right before the op.
- A list result has one user, a `pir.split` right after the op.
- No op works on a rank's own tile, and none that has a decomposition is left.
- One `pir.null`, at the top, serves all ops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import Block, SSAValue

from ...analysis.slots import members_of
from ...core.diagnostics import PirError
from ...dialects import pir
from ...dialects.opdef.classes import class_for
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, is_list, kind_of, producer, replace_uses, retype, spec_of, users_of, walk
from ...dialects.pd_op import FlashAttnOp, ShareDataInplaceOp
from ...dialects.pir import CombineOp, NullOp
from ...dialects.pir.module import bodies_of, body_ops, inputs_of, is_variable, set_body, specs_in
from ..decompose import decompose
from .local_regions import expand_local_code


def refresh_list_types(op: Op) -> None:
    """Gives the op's lists the types that their members now have."""
    for value in op.operand_values:
        if is_list(value):
            retype(value, tuple(map(spec_of, producer(value).operand_values)))
    for result in op.results:
        if is_list(result):
            retype(result, tuple(map(spec_of, users_of(result)[0].results)))


def _dissolve(op: Op, members: dict[SSAValue, Sequence[SSAValue]], null: SSAValue) -> None:
    operands = op.operand_values
    if isinstance(op, CombineOp):
        members[op.results[0]] = operands
    elif isinstance(op, NullOp):
        replace_uses(op.results[0], null)
    else:
        picked = members[operands[0]]
        for result, member in zip(op.results, picked if isinstance(op, pir.SplitOp) else [picked[op.attr("index")]]):
            spec = spec_of(result)
            if spec and spec.dist and not spec_of(member).dist:
                retype(member, spec)
            replace_uses(result, member)
    op.discard()


def _written_value(op: Op) -> SSAValue:
    return op.operand_values[op.definition.aliased_operands[0]]


def _pure_twin(op: Op) -> Op:
    """Replaces an in-place form by its pure op."""
    assert op.definition.pure_form is not None
    pure = class_for(op.definition.pure_form).make(
        op.operand_values, map(kind_of, op.results), op.attributes, op.location
    )
    for old, new in zip(op.results, pure.results):
        replace_uses(old, new)
    op.discard()
    return pure


def out_of_place(ops: Sequence[Op], picked: Callable[[Op], bool]) -> list[Op]:
    """Makes the picked in-place forms pure. The ops that follow one read its result instead of its operand."""
    latest: dict[SSAValue, SSAValue] = {}
    result: list[Op] = []
    for op in ops:
        for inner in walk([op]) if latest else ():
            for index, value in enumerate(inner.operand_values):
                while value in latest:
                    if spec_of(value).plain is not spec_of(latest[value]).plain:
                        raise PirError(
                            "this reads a value whose type an in-place op has changed", inner, "read its result"
                        )
                    value = inner.operands[index] = latest[value]
        if op.definition.pure_form and op.definition.inplace and picked(op):
            target = _written_value(op)
            if is_variable(producer(target)):
                raise PirError(
                    f"{op.name} cannot be applied to a variable here", op, "use the form without the underscore"
                )
            op = _pure_twin(op)
            latest[target] = op.results[0]
        result.append(op)
    return result


def _changes_type(op: Op) -> bool:
    return spec_of(op.results[0]).plain is not spec_of(_written_value(op)).plain


def _detaches(op: Op) -> bool:
    """A view that stops a gradient must keep its own readers. That is safe while nothing writes in place."""
    if not isinstance(op, ShareDataInplaceOp) or not op.flag("stop_gradient"):
        return False
    users = (user for value in (op.operand_values[0], op.results[0]) for user in users_of(value))
    return not any(user.definition.inplace and not user.definition.is_optimizer for user in users)


def _normal_ops(block: Block, null: SSAValue) -> list[Op]:
    b = Emitter()
    members: dict[SSAValue, Sequence[SSAValue]] = {}
    for op in out_of_place(body_ops(block), _changes_type):
        if op.definition.is_plumbing:
            _dissolve(op, members, null)
            continue
        for body in bodies_of(op) if op.regions else ():
            _refuse_outer_lists(op)
            set_body(body, _normal_ops(body, null))
        operands = op.operand_values
        for index, value in enumerate(operands):
            if value in members:
                op.set_operand(index, b.like(op).combine(members[value]))
        b.ops.append(op)
        if isinstance(op, FlashAttnOp) and op.softmax.first_use is None:
            # Paddle declares the whole matrix, which its kernel never makes.
            retype(op.softmax, None)
        if op.definition.has_lists:
            for result in op.results:
                if is_list(result):
                    members[result] = b.like(op).raw("pir.split", [result], specs_in([result])).results
        keeps_name = _detaches(op) or isinstance(op, pir.WaitOp)
        for result, operand in () if keeps_name else op.definition.aliased_operands.items():
            if operand < len(operands) and spec_of(operands[operand]) is not None and not op.definition.is_reshard:
                if op.results[result] in members:
                    members[op.results[result]] = members[operands[operand]]
                else:
                    replace_uses(op.results[result], operands[operand])
    return b.ops


def _refuse_outer_lists(op: Op) -> None:
    for value in filter(is_list, inputs_of(op)):
        raise PirError("a region reads a list from outside", producer(value), "pass the list's members instead")


def normalize(block: Block, decomposes: bool = True) -> list[Op]:
    """Returns the program's ops."""
    if decomposes:
        decompose(block)
    expand_local_code(block)
    null = NullOp.make([], [None], {})
    ops = _normal_ops(block, null.results[0])
    ops = [null, *ops] if null.results[0].first_use is not None else ops
    set_body(block, ops)
    return ops


def with_lists(op: Op) -> list[Op]:
    """The op, between those that pack its operands and unpack its results."""
    if not op.definition.has_lists:
        return [op]
    packing = [producer(value) for value in op.operand_values if is_list(value)]
    return [*packing, op, *(users_of(result)[0] for result in op.results if is_list(result))]


def set_normal_body(block: Block, ops: Sequence[Op]) -> None:
    """The ops come without their plumbing. A constant that is not among them goes before its first reader."""
    placed = set(ops)
    body: list[Op] = []
    for op in ops:
        for value in (member for operand in inputs_of(op) for member in members_of(operand)):
            maker = producer(value)
            if maker not in placed and not maker.operand_values:
                placed.add(maker)
                body.append(maker)
        body += with_lists(op)
    set_body(block, body)
