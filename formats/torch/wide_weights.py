"""Keeps in float32 each weight that a 16-bit trace widens, so that the model reads its exact value."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import SSAValue

from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, replace_uses, retype, spec_of, users_of
from ...dialects.pd_op import AssignOp, CastOp, ExpandOp, ReshapeOp, SliceOp, TransposeOp
from ...dialects.pir.module import is_weight

_VIEWS = (AssignOp, ExpandOp, ReshapeOp, SliceOp, TransposeOp)


def _is_widening(op: Op) -> bool:
    return isinstance(op, CastOp) and spec_of(op.out).dtype == "float32"


def _leads_to_widening(op: Op) -> bool:
    return _is_widening(op) or (isinstance(op, _VIEWS) and any(map(_leads_to_widening, users_of(op.results[0]))))


def _widen(value: SSAValue, narrowings: dict[Op, list[Op]]) -> None:
    """A reader that takes 16 bits gets a cast of its own, since it may be on another stage than the others."""
    low = spec_of(value).dtype
    retype(value, spec_of(value).with_dtype("float32"))
    for reader in dict.fromkeys(users_of(value)):
        if _is_widening(reader):
            replace_uses(reader.results[0], value)
        elif _leads_to_widening(reader):
            _widen(reader.results[0], narrowings)
        else:
            b = Emitter(narrowings.setdefault(reader, [])).like(reader)
            narrow = b.cast(value, dtype=low)
            for index, operand in enumerate(reader.operand_values):
                if operand is value:
                    reader.set_operand(index, narrow)


def with_wide_weights(ops: list[Op], has_exact_value: Callable[[Op], bool]) -> list[Op]:
    """`has_exact_value` says of a weight whether there is more of it than its 16 bits. Some casts are left unused."""
    narrowings: dict[Op, list[Op]] = {}
    for op in ops:
        if not is_weight(op) or spec_of(op.results[0]).itemsize != 2 or not has_exact_value(op):
            continue
        if any(map(_leads_to_widening, users_of(op.results[0]))):
            _widen(op.results[0], narrowings)
    return [new for op in ops for new in (*narrowings.get(op, ()), op)]
