"""Turns `scf.if` and `scf.for` into `if` and `while`, and the scalars that steer them into tensors."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, Region, SSAValue

from ...core.diagnostics import PirError
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, kind_of, kinds_of, ops_of, producer, replace_uses, set_ops, spec_of
from ...dialects.opdef.values import from_attribute
from ...dialects.pir.types import ForeignType, type_for

STRUCTURED = ("scf.if", "scf.for")
_ARITHMETIC = {
    "arith.addi": "add",
    "arith.subi": "subtract",
    "arith.muli": "multiply",
    "arith.andi": "bitwise_and",
    "arith.ori": "bitwise_or",
    "arith.xori": "bitwise_xor",
}
# In the order of `arith.cmpi`'s predicates. The unsigned ones follow.
_COMPARISONS = ("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal")
_CASTS = ("arith.index_cast", "arith.extsi")
_SCALAR_OPS = ("arith.constant", "arith.cmpi", "tensor.extract", *_CASTS, *_ARITHMETIC)
# A loop's counter is a tensor from the start, and this stands for it as a scalar until all users have been converted.
_COUNTER = "tensor.extract"


def _is_scalar(value: SSAValue) -> bool:
    kind = kind_of(value)
    return isinstance(kind, Spec) and isinstance(kind.dtype, ForeignType)


def _dtype(scalar: SSAValue) -> str:
    if str(scalar.type) == "i1":
        return "bool"
    return "int64"


def _as_tensor(b: Emitter, scalar: SSAValue, user: Op) -> SSAValue:
    op = producer(scalar)
    if not _is_scalar(scalar):
        return scalar
    if op is not None:
        operands = op.operand_values
        if op.name == "arith.constant":
            return b.constant(from_attribute(op.properties["value"]), _dtype(scalar))
        if op.name == "tensor.extract" and spec_of(operands[0]).size == 1:
            element = operands[0]
            if spec_of(element).ndim:
                element = b.reshape(element, [])
            return b.as_dtype(element, _dtype(scalar))
        if op.name in _CASTS:
            return _as_tensor(b, operands[0], user)
        name = _ARITHMETIC.get(op.name)
        if op.name == "arith.cmpi":
            name = dict(enumerate(_COMPARISONS)).get(from_attribute(op.properties["predicate"]))
        if name is not None:
            return b.emit(f"pd_op.{name}", *(_as_tensor(b, operand, user) for operand in operands))
    hint = "work it out on tensors, and take it with tensor.extract"
    raise PirError(f"{user.name} depends on a scalar that cannot become a tensor", op or user, hint)


def _remove_unused(scalars: Sequence[SSAValue]) -> None:
    for scalar in scalars:
        op = producer(scalar)
        if op is not None and op.parent is not None and op.name in _SCALAR_OPS and scalar.first_use is None:
            op.remove()
            _remove_unused(op.operand_values)


def _body(op: Op, region: Region) -> tuple[list[Op], Sequence[SSAValue]]:
    """Its ops, and what it yields."""
    if not region.blocks:
        return [], []
    *ops, end = ops_of(region.block)
    if any(map(_is_scalar, end.operand_values)):
        raise PirError(f"{op.name} yields a scalar", end, "yield a tensor")
    set_ops(region.block, [])
    end.discard()
    return ops, end.operand_values


def _if(b: Emitter, op: Op) -> Op:
    new = b.raw("pd_op.if", [_as_tensor(b, op.operand_values[0], op)], kinds_of(op.results))
    for region in op.regions:
        ops, yielded = _body(op, region)
        inner = Emitter(ops).like(op)
        inner.raw("pir.yield", yielded, [])
        new.add_region(Region(Block()))
        set_ops(new.regions[-1].block, ops)
    return new


def _convert_counting(block: Block) -> None:
    """Converts the ops that can read a loop's counter as a tensor."""
    for op in ops_of(block):
        if op.name in STRUCTURED and op.parent is not None:
            as_control_flow(op)
        elif op.name == "tensor.from_elements" and len(op.operand_values) == 1 and not spec_of(op.results[0]).is_float:
            b = Emitter().like(op)
            spec = spec_of(op.results[0])
            element = b.as_dtype(_as_tensor(b, op.operand_values[0], op), spec.dtype)
            replace_uses(op.results[0], b.reshape(element, spec.shape))
            op.put_before(b.ops)
            op.remove()
            _remove_unused(op.operand_values)
    for op in ops_of(block):
        for region in op.regions:
            for inner in region.blocks:
                _convert_counting(inner)


def _while(b: Emitter, op: Op) -> Op:
    start, stop, step = (_as_tensor(b, bound, op) for bound in op.operand_values[:3])
    carried = [start, *op.operand_values[3:]]
    index, *arguments = op.regions[0].block.args
    kinds = [spec_of(start).plain, *kinds_of(op.results)]
    new = b.raw("pd_op.while", [b.less_than(start, stop), *carried], kinds)
    block = Block(arg_types=list(map(type_for, kinds)))
    new.add_region(Region(block))
    inner = Emitter().like(op)
    counter = inner.raw(_COUNTER, [block.args[0]], [kind_of(index)])
    ops, yielded = _body(op, op.regions[0])
    inner.ops += ops
    following = inner.add(block.args[0], step)
    inner.raw("pir.yield", [inner.less_than(following, stop), following, *yielded], [])
    set_ops(block, inner.ops)
    for old, value in zip([index, *arguments], [*counter.results, *block.args[1:]]):
        replace_uses(old, value)
    _convert_counting(block)
    _remove_unused(counter.results)
    return new


def as_control_flow(op: Op) -> None:
    b = Emitter().like(op)
    if op.name == "scf.if":
        new = _if(b, op)
    else:
        new = _while(b, op)
    op.put_before(b.ops)
    for old, value in zip(reversed(op.results), reversed(new.results)):
        replace_uses(old, value)
    operands = op.operand_values
    op.remove()
    _remove_unused(operands)
