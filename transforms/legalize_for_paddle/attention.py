"""Fits fused attention to Paddle's kernel, which runs only on 16 bits."""

from __future__ import annotations

from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ...core.diagnostics import PirError
from ...dialects.dist.tensors import LOW, Spec
from ...dialects.opdef.calls import call_of, unknown_attribute
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, retype, spec_of, users_of
from ...dialects.pd_op import FlashAttnGradOp, FlashAttnOp
from ..editing.attention import WrittenOut
from ..framework.patterns import typed_pattern


def _is_native(op: Op) -> bool:
    c, is_plain = call_of(op), not unknown_attribute(op, "dropout", "causal", "return_softmax", "is_test", "rng_name")
    return is_plain and c.q.dtype in LOW and (not c.attn_mask or (c.attn_mask.dtype == c.q.dtype and not c.causal))


class FitAttention(RewritePattern):
    """Writes attention out where Paddle's kernel cannot do it. Otherwise it gets the types that Paddle infers."""

    @typed_pattern
    def match_and_rewrite(self, op: FlashAttnOp | FlashAttnGradOp, rewriter: PatternRewriter, /) -> None:
        c, b = call_of(op), Emitter().like(op)
        if _is_native(op):
            if isinstance(op, FlashAttnOp) and c.softmax is None and c.q.is_static and c.k.is_static:
                shape = (c.q.shape[0], c.q.shape[2], *(-(-x.shape[1] // 128) * 128 for x in (c.q, c.k)))
                retype(op.softmax, Spec(shape, c.q.dtype))
                retype(op.softmax_lse, Spec(shape[:3], "float32"))
            return
        if c.dropout and any(isinstance(user, FlashAttnGradOp) for user in (op, *users_of(op.results[-1]))):
            hint = "use 16 bits without a window, or --backend torch"
            raise PirError("Paddle has no kernel for this attention, and its dropout cannot be written out", op, hint)
        terms = WrittenOut(b, op)
        if isinstance(op, FlashAttnGradOp):
            rewriter.replace(op, b.ops, [term.value for term in terms.gradients()])
            return
        if any(not isinstance(user, FlashAttnGradOp) for result in op.results[1:3] for user in users_of(result)):
            raise PirError("attention cannot be written out here, because its other results are read", op)
        extras = [spec and b.constant(0, spec.dtype, spec.shape) for spec in map(spec_of, op.results[1:])]
        rewriter.replace(op, b.ops, [terms.forward().value, *extras])
