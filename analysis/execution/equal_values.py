"""Whether two values of a dense program are copies of one tensor, as the gathers of a weight in two passes are."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...dialects import pd_op, pir
from ...dialects.opdef.buffers import buffer_uses
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, kind_of, producer

_COPYING = pd_op.AllGatherOp | pd_op.CastOp | pd_op.ConcatOp | pd_op.FullIntArrayOp | pd_op.FullOp | pd_op.PadOp


def _arrived(value: SSAValue) -> SSAValue:
    if isinstance(wait := value.owner, pir.WaitOp):
        return wait.x
    return value


def _stays_until_the_update(value: SSAValue) -> bool:
    return all(isinstance(op, Op) and op.role == "optimize" for op in buffer_uses(value).writers)


def hold_the_same(first: SSAValue, second: SSAValue) -> bool:
    """Anywhere in forward and backward."""
    first = _arrived(first)
    second = _arrived(second)
    if not (_stays_until_the_update(first) and _stays_until_the_update(second)):
        return False
    if first is second:
        return True
    if not isinstance(first.owner, Op) or type(first.owner) is not type(second.owner):
        return False
    one = producer(first)
    other = producer(second)
    if not (isinstance(one, _COPYING) or one.definition.is_plumbing or one.definition.strides):
        return False
    is_alike = call_of(one).arguments == call_of(other).arguments and one.attr("group") == other.attr("group")
    is_same_result = one.results.index(first) == other.results.index(second) and kind_of(first) == kind_of(second)
    return is_alike and is_same_result and all(map(hold_the_same, one.operand_values, other.operand_values))
