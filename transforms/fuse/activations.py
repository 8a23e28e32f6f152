"""Finds gated activations."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import plain_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import AddOp, GeluOp, MultiplyOp, PowOp, SigmoidOp, SiluOp, TanhOp
from ..editing.matching import either_way, is_plain, number_of, replace_by, scaled_by, sole_maker
from ..framework.patterns import typed_pattern


class FuseSilu(RewritePattern):
    """Makes `x * sigmoid(x)` a `silu`."""

    @typed_pattern
    def match_and_rewrite(self, op: MultiplyOp, rewriter: PatternRewriter, /) -> None:
        for x, other in either_way(op) if is_plain(op) else ():
            if isinstance(sigmoid := sole_maker(other), SigmoidOp) and sigmoid.x is x:
                return replace_by(op, Term(Emitter().like(op), x).silu(), rewriter)


def _inside_tanh_gelu(value: SSAValue) -> SSAValue | None:
    """The `x` of `sqrt(2 / pi) * (x + 0.044715 * x ** 3)`."""
    outer = scaled_by(sole_maker(value))
    if outer is None or not math.isclose(outer[1], math.sqrt(2 / math.pi), rel_tol=1e-7):
        return None
    total = sole_maker(outer[0])
    if not isinstance(total, AddOp):
        return None
    for x, term in either_way(total):
        inner = scaled_by(sole_maker(term))
        if inner is None or not math.isclose(inner[1], 0.044715, rel_tol=1e-7):
            continue
        cube = sole_maker(inner[0])
        if isinstance(cube, PowOp) and cube.x is x and cube.y == 3:
            return x
    return None


class FuseGelu(RewritePattern):
    """Makes `0.5 * x * (1 + tanh(...))`, as GPT-2 writes it, an approximate `gelu`."""

    @typed_pattern
    def match_and_rewrite(self, op: MultiplyOp, rewriter: PatternRewriter, /) -> None:
        if not is_plain(op):
            return
        for left, right in either_way(op):
            half = scaled_by(sole_maker(left))
            total = sole_maker(right)
            if half is None or half[1] != 0.5 or not isinstance(total, AddOp):
                continue
            for curve, one in either_way(total):
                tanh = sole_maker(curve)
                if number_of(one) == 1 and isinstance(tanh, TanhOp) and _inside_tanh_gelu(tanh.x) is half[0]:
                    return replace_by(op, Term(Emitter().like(op), half[0]).gelu(approximate=True), rewriter)


class FuseGate(RewritePattern):
    """Makes `silu(x) * y` a `swiglu`, and `gelu(x) * y` a `geglu`."""

    @typed_pattern
    def match_and_rewrite(self, op: MultiplyOp, rewriter: PatternRewriter, /) -> None:
        for gate, value in either_way(op) if is_plain(op) and plain_of(op.x) is plain_of(op.y) else ():
            activation, b = sole_maker(gate), Emitter().like(op)
            if isinstance(activation, SiluOp):
                return replace_by(op, Term(b, b.swiglu(activation.x, value)), rewriter)
            if isinstance(activation, GeluOp):
                fused = b.emit("pir.geglu", activation.x, value, approximate=activation.approximate)
                return replace_by(op, Term(b, fused), rewriter)
