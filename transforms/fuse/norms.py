"""Finds RMS norms. Models cast and scale them in any order, so each of these patterns takes one step."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, plain_of, spec_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import (
    AddOp,
    CastOp,
    DivideOp,
    MeanOp,
    MultiplyOp,
    PowOp,
    ReshapeOp,
    RmsNormOp,
    RsqrtOp,
    ScaleOp,
    SqrtOp,
    SquareOp,
)
from ..editing.matching import before_widening, either_way, is_plain, number_of, plain_maker, replace_by, sole_maker
from ..framework.patterns import typed_pattern

_POWERS = {SquareOp: 2, SqrtOp: 0.5, RsqrtOp: -0.5}


def _base(value: SSAValue, power: float) -> SSAValue | None:
    """What the value is that power of."""
    op = plain_maker(value)
    if isinstance(op, MultiplyOp):
        return op.x if op.x is op.y and power == 2 else None
    return op.operand_values[0] if op and (op.y if isinstance(op, PowOp) else _POWERS.get(type(op))) == power else None


def _plus_constant(op: Op | None) -> tuple[SSAValue, float] | None:
    if isinstance(op, ScaleOp) and call_of(op).arguments["scale"] == 1:
        return op.x, op.bias
    pairs = ((x, number_of(y)) for x, y in (either_way(op) if isinstance(op, AddOp) else ()))
    return next(((x, number) for x, number in pairs if number is not None), None)


def _mean_square_of(value: SSAValue) -> SSAValue | None:
    """Over the last dimension, which stays with a size of 1."""
    op = plain_maker(value)
    op = plain_maker(op.x) if isinstance(op, ReshapeOp) else op
    if not isinstance(op, MeanOp):
        return None
    shape = spec_of(op.x).shape
    is_by_row = call_of(op).arguments["axis"] in ((-1,), (len(shape) - 1,)) and spec_of(value).shape == (*shape[:-1], 1)
    return _base(op.x, 2) if is_by_row and shape else None


class FuseRmsNorm(RewritePattern):
    """Makes `x * rsqrt(mean(x * x) + epsilon)` an `rms_norm`."""

    @typed_pattern
    def match_and_rewrite(self, op: MultiplyOp | DivideOp, rewriter: PatternRewriter, /) -> None:
        pairs, power = (either_way(op), -0.5) if isinstance(op, MultiplyOp) else ([(op.x, op.y)], 0.5)
        for x, root in pairs if is_plain(op) and spec_of(op.out).is_float else ():
            variance = _base(root, power)
            mean, epsilon = _plus_constant(variance and plain_maker(variance)) or (None, 0)
            squared = mean and _mean_square_of(mean)
            if squared and before_widening(squared) is before_widening(x):
                term = Term(Emitter().like(op), x)
                return replace_by(
                    op, term.rms_norm(None, normalized_shape=term.shape[-1:], epsilon=epsilon)[0], rewriter
                )


def _norm_again(norm: RmsNormOp, x: SSAValue, scale: Term | None, b: Emitter) -> Term:
    return Term(b, x).rms_norm(scale, normalized_shape=norm.normalized_shape, epsilon=norm.epsilon)[0]


class NarrowRmsNorm(RewritePattern):
    """Drops the casts to float32 and back around an `rms_norm`, which computes in float32 by itself."""

    @typed_pattern
    def match_and_rewrite(self, op: CastOp, rewriter: PatternRewriter, /) -> None:
        norm, b = sole_maker(op.x), Emitter().like(op)
        if isinstance(norm, RmsNormOp) and op.x is norm.y and is_plain(op):
            x, scale = before_widening(norm.x), norm.operand("scale")
            if plain_of(x) is plain_of(op.out) and spec_of(op.x).dtype == "float32":
                replace_by(op, _norm_again(norm, x, scale and Term(b, scale), b), rewriter)


class ScaleRmsNorm(RewritePattern):
    """Makes the vector that multiplies an `rms_norm` its scale."""

    @typed_pattern
    def match_and_rewrite(self, op: MultiplyOp, rewriter: PatternRewriter, /) -> None:
        for y, scale in either_way(op) if is_plain(op) else ():
            norm, b = sole_maker(y), Emitter().like(op)
            is_open = isinstance(norm, RmsNormOp) and y is norm.y and norm.operand("scale") is None
            if is_open and isinstance(norm, RmsNormOp) and spec_of(scale).shape == tuple(norm.normalized_shape):
                return replace_by(op, _norm_again(norm, norm.x, Term(b, scale), b), rewriter)
