"""Fused attention in plain ops, for a mask that needs a gradient and for devices that lack the kernel."""

from __future__ import annotations

import math
from functools import reduce

from ...core.diagnostics import PirError, require
from ...dialects.dist.tensors import wide
from ...dialects.opdef.calls import call_of, require_known
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, replace_uses
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import FlashAttnOp
from ...dialects.pd_op.attention import blocks_of, first_position, has_segments, reach
from ...dialects.pir.module import dist_attr_of
from .meshes import put_on

_WRITTEN_OUT = ("causal", "window_size_left", "window_size_right", "query_offset", "mask_value", "softmax_scale")
_WRITTEN_OUT += ("soft_cap", "has_sink", "dropout", "is_test", "rng_name", "return_softmax")


class WrittenOut:
    """The terms of a `flash_attn` or of its gradient op, as [batch, heads, sequence, width]."""

    def __init__(self, b: Emitter, op: Op) -> None:
        require_known(op, *_WRITTEN_OUT, *(["in_blocks"] if blocks_of(call_of(op)) == 1 else []))
        self.b, self.op, self.call = b, op, call_of(op)
        require(self.call.q.is_known and self.call.k.is_known, "attention with dynamic sizes cannot be written out")
        self.dtype, self.groups = self.call.q.dtype, self.call.k.shape[2]
        self.q, self.k, self.v = map(self.by_head, "qkv")
        self.sink = None
        if self.call.has_sink:
            self.sink = self.q.part(3, self.k.shape[3], 1)
            self.q = self.q.part(3, 0, self.k.shape[3])
        scale = self.call.softmax_scale
        self.scale = self.q.shape[3] ** -0.5 if scale is None else scale
        scores, cap = self.q.matmul(self.k, transpose_y=True).scale(self.scale), self.call.soft_cap
        self.bent = cap and scores.scale(1 / cap).tanh()
        self.probabilities = self._softmax(self.bent.scale(cap) if cap else scores)

    def term(self, name: str) -> Term | None:
        value = self.op.operand(name)
        return value and Term(self.b, value)

    def by_head(self, name: str) -> Term:
        x, heads = self.term(name), self.call.q.shape[2]
        assert x
        x = x.to(wide(x.dtype)).permuted(0, 2, 1, 3)
        batch, groups, *rest = x.shape
        if groups == heads:
            return x
        return (
            x.view(batch, groups, 1, *rest).broadcast([batch, groups, heads // groups, *rest]).view(batch, heads, *rest)
        )

    def restored(self, x: Term, is_shared: bool = False) -> Term:
        batch, heads, *rest = x.shape
        if is_shared and heads != self.groups:
            x = x.view(batch, self.groups, heads // self.groups, *rest).sum([2])
        return x.permuted(0, 2, 1, 3).to(self.dtype)

    def _softmax(self, scores: Term) -> Term:
        c, mask, (queries, keys) = self.call, self.term("attn_mask"), scores.shape[2:]
        left, right = reach(c.causal, c.window_size_left, c.window_size_right)
        first, hidden = first_position(c.query_offset, queries, keys), list[Term]()
        if mask and has_segments(c):
            of_queries = mask.part(2, mask.shape[2] - 1, 1).part(3, first, queries).view(-1, 1, queries, 1)
            hidden.append(mask.part(2, 0, 1).part(3, 0, keys).not_equal(of_queries))
        elif mask and mask.dtype == "bool":
            hidden.append(mask.logical_not())
        elif mask:
            scores = scores + mask.to(scores.dtype)
        if min(left, right) < math.inf:
            rows, columns = (Term(self.b, self.b.arange(0, size, 1, dtype="int64")) for size in (queries, keys))
            ahead = columns - (rows + first).view(-1, 1)
            hidden += [ahead > right] if right < math.inf else []
            hidden += [ahead < -left] if left < math.inf else []
        if hidden:
            lowered = -math.inf if c.mask_value is None else scores + c.mask_value
            scores = reduce(lambda a, b: a.logical_or(b), hidden).choose(lowered, scores)
        elif not mask and not self.sink:
            return scores.softmax(axis=-1)
        # Paddle's CPU kernel clips at exp(-64), so hidden keys are zeroed again. That also serves a query with no key.
        is_hidden = scores.isinf().logical_and(scores < 0)
        if self.sink:
            with_sink = Term(self.b, self.b.concat([scores.value, self.sink.value], 3))
            return is_hidden.choose(0, with_sink.softmax(axis=-1).part(3, 0, keys))
        is_blind = is_hidden.all(axis=[-1], keepdim=True)
        return is_hidden.choose(0, is_blind.choose(0, scores).softmax(axis=-1))

    def forward(self) -> Term:
        weights, c = self.probabilities, self.call
        if self.op.definition.is_random(c):
            require(not c.fixed_seed_offset, "attention with a fixed seed cannot be written out")
            weights = weights.dropout(None, c.dropout, mode="upscale_in_train", rng_id=self.op.attr("rng_id"))[0]
        return self.restored(weights.matmul(self.v))

    def gradients(self) -> list[Term]:
        incoming, p = self.by_head("out_grad"), self.probabilities
        unscaled = p.softmax_grad(incoming.matmul(self.v, transpose_y=True), axis=-1)
        scores = unscaled.scale(self.scale)
        scores = scores * (1 - self.bent.square()) if self.bent else scores
        shared = (scores.matmul(self.q, transpose_x=True), p.matmul(incoming, transpose_x=True))
        q_grad = scores.matmul(self.k)
        if self.sink:
            # The gradients of a softmax's scores sum to zero.
            sink_grad = unscaled.sum([3]).view(*self.sink.shape).scale(-1.0)
            q_grad = Term(self.b, self.b.concat([q_grad.value, sink_grad.value], 3))
        return [self.restored(q_grad), *(self.restored(x, is_shared=True) for x in shared)]


def write_out(op: FlashAttnOp) -> None:
    """Replaces an op of which only `out` is read."""
    b, annotation = Emitter().like(op), dist_attr_of(op)
    if any(result.first_use for result in op.results[1:]):
        raise PirError("attention cannot be written out here, because its other results are read", op)
    try:
        out = WrittenOut(b, op).forward().value
    except PirError as error:
        raise error.located(op) from None
    put_on(b.ops, annotation and annotation.mesh)
    op.put_before(b.ops)
    replace_uses(op.out, out)
    op.remove()
