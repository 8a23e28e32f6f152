"""What the fusing patterns ask as they walk back from a result."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from ...analysis.execution.order import read_values
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.calls import call_of, constant_of, unknown_attribute
from ...dialects.opdef.operation import Op, plain_of, producer, spec_of, users_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import AssignOp, CastOp, DivideOp, ExpandOp, FullLikeOp, FullOp, MultiplyOp, ReshapeOp, ScaleOp
from ...dialects.pir.module import dist_attr_of
from ..framework.hazards import drops_stop_gradient

# The attributes that the patterns read. An op on which any other is set is left alone.
_UNDERSTOOD = """
    activation approximate axes axis bias bias_after_scale causal decrease_axis descending diagonal dropout epsilon
    exclusive fix_seed flatten has_sink stable
    ignore_index is_test keepdim label_smoothing logit_scale mask_value mode normalized_shape num numeric_stable_mode
    perm query_offset return_softmax reverse rng_name seed soft_cap soft_label softmax_scale summed transpose_x
    transpose_y use_softmax value window_size_left window_size_right y
""".split()  # noqa: SIM905


def is_plain(op: Op) -> bool:
    """Nothing marks, places or overwrites what the op reads and yields, but for the placement of an input."""
    if unknown_attribute(op, *_UNDERSTOOD):
        return False
    annotation = dist_attr_of(op)
    is_placed = (annotation and annotation.is_complete) or spec_of(op.results[0]).dist
    is_written = any(map(is_overwritten, (*op.operand_values, op.results[0])))
    stops = op.stops_gradient(0) if op.definition.has_lists else drops_stop_gradient(op)
    return not (is_placed or is_written or stops) and spec_of(op.results[0]).is_known


def readers(value: SSAValue) -> list[Op]:
    return [user for user in users_of(value) if value in read_values(user)]


def plain_maker(value: SSAValue) -> Op | None:
    op = producer(value)
    return op if op and op.operand_values and not op.definition.is_plumbing and is_plain(op) else None


def sole_maker(value: SSAValue) -> Op | None:
    """The op that makes a value for just one reader."""
    op = plain_maker(value)
    is_alone = op and len(readers(value)) == 1 and not any(result.first_use for result in op.results[1:])
    return op if is_alone else None


def past_casts(value: SSAValue) -> SSAValue:
    while isinstance(op := sole_maker(value), CastOp | AssignOp) and spec_of(op.x).is_float:
        value = op.x
    return value


def before_widening(value: SSAValue) -> SSAValue:
    """It has the same numbers, whoever else reads them."""
    while isinstance(op := plain_maker(value), CastOp) and spec_of(op.x).is_float and spec_of(op.out).is_float:
        if spec_of(op.x).dtype != spec_of(op.out).dtype and spec_of(op.x).itemsize >= spec_of(op.out).itemsize:
            break
        value = op.x
    return value


def before_reshapes(value: SSAValue) -> SSAValue:
    while isinstance(op := plain_maker(value), ReshapeOp):
        value = op.x
    return value


def number_of(value: SSAValue) -> float | None:
    op = producer(value)
    if isinstance(op, CastOp | ExpandOp):
        return number_of(op.x)
    number = call_of(op).arguments["value"] if isinstance(op, FullOp | FullLikeOp) else None
    return number if isinstance(number, int | float) and not is_overwritten(value) else None


def either_way(op: Op) -> list[tuple[SSAValue, SSAValue]]:
    """The two operands of an op that commutes."""
    x, y = op.operand_values
    return [(x, y), (y, x)]


def scaled_by(op: Op | None) -> tuple[SSAValue, float] | None:
    """The operand and the factor, if the op only multiplies by a constant."""
    if isinstance(op, ScaleOp) and not op.bias and (factor := constant_of(op.scale)):
        return op.x, factor[0]
    if isinstance(op, MultiplyOp | DivideOp):
        for x, y in either_way(op)[: 2 if isinstance(op, MultiplyOp) else 1]:
            if (factor := number_of(y)) and plain_of(x) is plain_of(op.out):
                return x, factor if isinstance(op, MultiplyOp) else 1 / factor
    return None


def replace_by(op: Op, result: Term, rewriter: PatternRewriter) -> None:
    """With the term's ops. The term is given the type of the op's result."""
    spec = spec_of(op.results[0])
    value = result.view(*spec.shape).to(spec.dtype).value
    rewriter.replace(op, result.b.ops, [value])
