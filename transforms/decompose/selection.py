"""A `masked_select` has no static size, but its sum and mean do."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, replace_uses, spec_of, users_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import CastOp, MeanOp, SumOp
from ...dialects.pd_op.reduction import masked_total


def _is_only_reduced(value: SSAValue) -> bool:
    for user in users_of(value):
        if isinstance(user, CastOp):
            if user.stops_gradient(0) or not _is_only_reduced(user.results[0]):
                return False
        elif not isinstance(user, MeanOp | SumOp) and user.name != "pd_op.mean_all":
            return False
    return True


def _reduce(value: SSAValue, chosen: SSAValue, mask: SSAValue) -> None:
    """`chosen` is the whole tensor, with zeros where the mask is false."""
    for user in users_of(value):
        b, spec = Emitter().like(user), spec_of(user.results[0])
        term = Term(b, chosen).to(spec.dtype)
        if isinstance(user, CastOp):
            user.put_before(b.ops)
            _reduce(user.results[0], term.value, mask)
        else:
            total = masked_total(term, Term(b, mask), not isinstance(user, SumOp))
            result = total.to(spec.dtype).view(*spec.shape).assign(stop_gradient=user.attr("stop_gradient"))
            user.put_before(b.ops)
            replace_uses(user.results[0], result.value)
        user.remove()


def reduce_selections(op: Op) -> None:
    """Removes a `masked_select` whose result is only cast, summed and averaged."""
    if all(spec_of(value).is_known for value in op.operand_values) and _is_only_reduced(op.results[0]):
        b = Emitter().like(op)
        x, mask = (Term(b, value) for value in op.operand_values)
        chosen = mask.choose(x.detached() if op.stops_gradient(0) else x, 0)
        mask = mask.broadcast(chosen.shape)
        op.put_before(b.ops)
        _reduce(op.results[0], chosen.value, mask.value)
        op.remove()
