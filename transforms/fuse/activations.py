"""Finds gated activations."""

from __future__ import annotations

from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import plain_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import GeluOp, MultiplyOp, SigmoidOp, SiluOp
from ..editing.matching import either_way, is_plain, replace_by, sole_maker


class FuseSilu(RewritePattern):
    """Makes `x * sigmoid(x)` a `silu`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: MultiplyOp, rewriter: PatternRewriter, /) -> None:
        for x, other in either_way(op) if is_plain(op) else ():
            if isinstance(sigmoid := sole_maker(other), SigmoidOp) and sigmoid.x is x:
                return replace_by(op, Term(Emitter().like(op), x).silu(), rewriter)


class FuseGate(RewritePattern):
    """Makes `silu(x) * y` a `swiglu`, and `gelu(x) * y` a `geglu`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: MultiplyOp, rewriter: PatternRewriter, /) -> None:
        for gate, value in either_way(op) if is_plain(op) and plain_of(op.x) is plain_of(op.y) else ():
            activation, b = sole_maker(gate), Emitter().like(op)
            if isinstance(activation, SiluOp):
                return replace_by(op, Term(b, b.swiglu(activation.x, value)), rewriter)
            if isinstance(activation, GeluOp):
                fused = b.emit("pir.geglu", activation.x, value, approximate=activation.approximate)
                return replace_by(op, Term(b, fused), rewriter)
