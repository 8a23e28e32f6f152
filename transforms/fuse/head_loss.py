"""Finds the head's product with its cross-entropy."""

from __future__ import annotations

import math
from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ...analysis.execution.buckets import is_linear_layer
from ...core.sizes import sliced_range
from ...dialects import pd_op
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import (
    AddOp,
    AssignOp,
    CastOp,
    CrossEntropyWithSoftmaxOp,
    LogSoftmaxOp,
    MatmulOp,
    MeanOp,
    NotEqualOp,
    ReshapeOp,
    SumOp,
    TanhOp,
    TransposeOp,
    WhereOp,
)
from ...dialects.pd_op.reduction import reduced_axes
from ...dialects.pir import LinearCrossEntropyOp
from ..editing.matching import (
    before_reshapes,
    either_way,
    is_plain,
    number_of,
    plain_maker,
    readers,
    replace_by,
    scaled_by,
    sole_maker,
)
from ..framework.patterns import typed_pattern


class _Logits(NamedTuple):
    product: MatmulOp
    bias: SSAValue | None = None
    scale: float = 1.0
    soft_cap: float | None = None
    # The reshapes and slices that pick the rows.
    moves: tuple[Op, ...] = ()


def _keeps_classes(op: Op) -> bool:
    """Whether it only moves or drops rows."""
    before, after, c = spec_of(op.operand_values[0]), spec_of(op.results[0]), call_of(op)
    is_slice = isinstance(op, pd_op.SliceOp) and NotConstant not in c.arguments.values() and not c.decrease_axis
    return (is_slice or isinstance(op, ReshapeOp)) and after.ndim > 1 and before.shape[-1:] == after.shape[-1:]


def _logits(op: Op | None) -> _Logits | None:
    """For the op that makes logits with the classes last."""
    if isinstance(op, MatmulOp):
        return _Logits(op) if is_linear_layer(op) else None
    if isinstance(op, AddOp):
        for inner, bias in either_way(op):
            found = _logits(sole_maker(inner)) if spec_of(bias).shape == spec_of(inner).shape[-1:] else None
            if found and (found.bias, found.scale, found.soft_cap) == (None, 1, None):
                return found._replace(bias=bias)
        return None
    inner, factor = scaled_by(op) or (op and op.operand_values[0], None)
    is_step = op and (
        factor
        or isinstance(op, TanhOp | CastOp | AssignOp)
        or (isinstance(op, ReshapeOp | pd_op.SliceOp) and _keeps_classes(op))
    )
    found = _logits(sole_maker(inner)) if is_step and inner and spec_of(inner).is_float else None
    if found is None or op is None or not spec_of(op.results[0]).is_float:
        return None
    if factor:
        return found._replace(scale=found.scale * factor, soft_cap=found.soft_cap and found.soft_cap * abs(factor))
    if isinstance(op, TanhOp):
        return None if found.soft_cap else found._replace(soft_cap=1.0)
    return found if isinstance(op, CastOp | AssignOp) else found._replace(moves=(*found.moves, op))


def _picked_rows(x: Term, moves: tuple[Op, ...]) -> Term:
    """A reshape that no slice follows is left out, so that the sequence can stay split."""
    while moves and isinstance(moves[-1], ReshapeOp):
        moves = moves[:-1]
    for op in moves:
        if isinstance(op, ReshapeOp):
            x = x.view(*spec_of(op.out).shape[:-1], x.shape[-1])
        else:
            c = call_of(op)
            for axis, start, end in zip(c.axes, c.starts, c.ends):
                if axis % x.ndim < x.ndim - 1:
                    x = x.part(axis, *sliced_range(x.shape[axis], slice(start, end)))
    return x


def _sole_reader(value: SSAValue) -> Op | None:
    reader, *others = readers(value) or [None]
    return (
        reader
        if reader and not others and reader.results and not reader.definition.is_plumbing and is_plain(reader)
        else None
    )


def _smoothing(op: CrossEntropyWithSoftmaxOp) -> tuple[Op, float] | None:
    """The sum in `loss * (1 - s) + where(label != ignored, -sum(log_softmax(logits)), 0) * s / classes`, and `s`."""
    rows = _sole_reader(op.loss)
    lessened = _sole_reader(rows.out) if isinstance(rows, ReshapeOp) else None
    kept, total = scaled_by(lessened), lessened and _sole_reader(lessened.results[0])
    if not (kept and lessened and isinstance(total, AddOp)):
        return None
    spread = scaled_by(sole_maker(total.y if total.x is lessened.results[0] else total.x))
    masked = spread and sole_maker(spread[0])
    if not (spread and isinstance(masked, WhereOp) and number_of(masked.y) == 0):
        return None
    counts, negated = plain_maker(masked.condition), scaled_by(sole_maker(masked.x))
    summed = negated and negated[1] == -1 and sole_maker(negated[0])
    logs = sole_maker(summed.x) if isinstance(summed, SumOp) else None
    if not (isinstance(counts, NotEqualOp) and isinstance(summed, SumOp) and isinstance(logs, LogSoftmaxOp)):
        return None
    scores, smoothing = spec_of(op.input), 1 - kept[1]
    is_alike = (
        logs.x is op.input
        and call_of(summed).arguments["axis"] == (logs.axis,) == (op.axis,)
        and before_reshapes(counts.x) is before_reshapes(op.label)
        and number_of(counts.y) == op.ignore_index
        and len({spec_of(value).shape for value in (counts.out, summed.out, kept[0], total.out)}) == 1
    )
    return (
        (total, smoothing)
        if is_alike and math.isclose(spread[1] * scores.shape[op.axis], smoothing, rel_tol=1e-6)
        else None
    )


class FuseHeadLoss(RewritePattern):
    """Makes a product and the cross-entropy of its result one op, where nothing else reads the logits.

    A bias, a scale, a soft cap, casts and a slice of the rows may lie in between, and the labels may be smoothed.
    """

    @typed_pattern
    def match_and_rewrite(self, op: CrossEntropyWithSoftmaxOp, rewriter: PatternRewriter, /) -> None:
        if op.soft_label or not op.use_softmax or op.softmax.first_use or op.stops_gradient(1) or not _is_open(op):
            return
        smoothed, maker, ndim = _smoothing(op), plain_maker(op.input), spec_of(op.input).ndim
        if len(readers(op.input)) > 1 + bool(smoothed):
            return
        order = [*(dim for dim in range(ndim) if dim != op.axis % ndim), op.axis % ndim]
        if isinstance(maker, TransposeOp) and [maker.perm[dim] % ndim for dim in order] == list(range(ndim)):
            maker = sole_maker(maker.x)
        elif order != sorted(order):
            return
        if (found := _logits(maker)) is None:
            return
        b = Emitter().like(op)
        x = _picked_rows(Term(b, found.product.x), found.moves)
        loss = b.emit(
            LinearCrossEntropyOp.name,
            x.value,
            found.product.y,
            found.bias,
            Term(b, op.label).view(*x.shape[:-1]).value,
            transpose_y=found.product.transpose_y,
            logit_scale=None if math.isclose(found.scale, 1, rel_tol=1e-12) else found.scale,
            soft_cap=found.soft_cap,
            ignore_index=op.ignore_index,
            label_smoothing=smoothed and smoothed[1],
        )[0]
        if smoothed:
            replace_by(smoothed[0], Term(b, loss), rewriter)
        else:
            rows = Term(b, loss).view(*spec_of(op.loss).shape).to(spec_of(op.loss).dtype)
            rewriter.replace(op, b.ops, [None, rows.value])


def _is_open(op: CrossEntropyWithSoftmaxOp) -> bool:
    """Paddle marks the unused softmax, which `is_plain` would take for a stopped gradient."""
    tensors = (op.input, op.label, op.loss)
    return spec_of(op.input).is_known and not spec_of(op.loss).dist and not any(map(is_overwritten, tensors))


class SumHeadLoss(RewritePattern):
    """Moves the sum or mean over all rows into the fused loss, which can then work its gradients out at once."""

    @typed_pattern
    def match_and_rewrite(self, op: SumOp | MeanOp, rewriter: PatternRewriter, /) -> None:
        rows, axis, fused = spec_of(op.x), call_of(op).arguments["axis"], sole_maker(op.x)
        while isinstance(fused, ReshapeOp | CastOp) and spec_of(fused.out).is_float:
            fused = sole_maker(fused.x)
        if not isinstance(fused, LinearCrossEntropyOp) or fused.summed or axis is NotConstant or not is_plain(op):
            return
        if len(reduced_axes(rows.ndim, axis)) == rows.ndim and spec_of(op.out).is_float and rows.size != 0:
            b, attrs = Emitter().like(fused), {name: fused.attr(name) for name in fused.definition.attrs}
            operands = (fused.operand(port.name) for port in fused.definition.operands)
            attrs["summed"] = True
            total = Term(b, b.emit(fused.name, *operands, **attrs)[0])
            replace_by(op, total / rows.size if isinstance(op, MeanOp) else total, rewriter)
