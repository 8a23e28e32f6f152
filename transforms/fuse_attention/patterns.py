"""The patterns of `--fuse-attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.rewriter import InsertPoint

from ...dialects.dist.tiles import Shape
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, plain_of, producer, spec_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import (
    AddOp,
    DivideOp,
    DropoutOp,
    ExpandOp,
    FlashAttnOp,
    MatmulOp,
    MultiplyOp,
    ReshapeOp,
    ScaleOp,
    SliceOp,
    SoftmaxOp,
    TanhOp,
    TransposeOp,
    WhereOp,
)
from ...dialects.pd_op.attention import HIDING, attention
from ...dialects.pd_op.elementwise import Elementwise
from ..editing.matching import is_plain, number_of, past_casts, scaled_by, sole_maker
from ..framework.patterns import typed_pattern
from .masks import Constants
from .sinks import scores_and_sink


def _has_merged_heads(value: SSAValue, lead: Shape) -> bool:
    op = sole_maker(value)
    if isinstance(op, ReshapeOp):
        return spec_of(op.x).shape[:2] == lead or (spec_of(op.x).ndim == 3 and _has_merged_heads(op.x, lead))
    return op is not None and _is_per_head(op) and any(_has_merged_heads(v, lead) for v in op.operand_values)


def _is_per_head(op: Op) -> bool:
    """For an op on [batch * heads, rows, columns]."""
    if isinstance(op, MatmulOp):
        return spec_of(op.x).ndim == spec_of(op.y).ndim == 3
    is_inner = isinstance(op, TransposeOp | SoftmaxOp) and op.attr("perm", op.attr("axis")) in ((0, 2, 1), 2, -1)
    return spec_of(op.results[0]).ndim == 3 and (is_inner or isinstance(op.definition, Elementwise))


def _unmerged(b: Emitter, value: SSAValue, lead: Shape) -> SSAValue:
    op, shape = producer(value), spec_of(value).shape
    if len(shape) < 3 or shape[0] == 1:
        return value
    if not _has_merged_heads(value, lead):
        return Term(b, value).view(*lead, *shape[1:]).value
    if isinstance(op, ReshapeOp):
        source = op.x if spec_of(op.x).ndim != 3 or spec_of(op.x).shape != shape else _unmerged(b, op.x, lead)
        return Term(b, source).view(*lead, *shape[1:]).value
    changes = (
        {"perm": (0, 1, 3, 2)} if isinstance(op, TransposeOp) else {"axis": -1} if isinstance(op, SoftmaxOp) else {}
    )
    operands = [_unmerged(b, operand, lead) for operand in op.operand_values]
    return b.raw(op.name, operands, [spec_of(value).with_shape([*lead, *shape[1:]])], op.attributes | changes).results[
        0
    ]


class UnmergeHeads(RewritePattern):
    """Keeps the batch and the heads apart around a `bmm`, since one merged dimension cannot be split by heads."""

    @typed_pattern
    def match_and_rewrite(self, op: ReshapeOp, rewriter: PatternRewriter, /) -> None:
        before, after = spec_of(op.x).shape, spec_of(op.out).shape
        is_split = len(before) == 3 and len(after) == 4 and before[1:] == after[2:] and before[0] != 1
        if (
            is_split
            and is_plain(op)
            and not isinstance(producer(op.x), ReshapeOp)
            and _has_merged_heads(op.x, after[:2])
        ):
            b = Emitter().like(op)
            out = _unmerged(b, op.x, after[:2])
            rewriter.replace(op, b.ops, [out])


class _Scores(NamedTuple):
    product: MatmulOp
    scale: float
    # Each mask, with None for one that is added, or else whether it is true where keys are seen.
    masks: tuple[tuple[SSAValue, bool | None], ...] = ()
    soft_cap: float | None = None

    def times(self, factor: float) -> _Scores:
        return self._replace(scale=self.scale * factor, soft_cap=self.soft_cap and self.soft_cap * abs(factor))


class FuseWrittenOut(RewritePattern):
    """Finds `dropout(softmax(q k' * scale + masks)) v`, also with a soft cap or a sink, whose scores are unread."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants

    def scores(self, value: SSAValue) -> _Scores | None:
        op = sole_maker(past_casts(value))
        if isinstance(op, MatmulOp):
            return _Scores(op, 1.0)
        if scaled := scaled_by(op):
            found = self.scores(scaled[0])
            return found.times(scaled[1]) if found and not found.masks else None
        if isinstance(op, TanhOp):
            found = self.scores(op.x)
            return found._replace(soft_cap=1.0) if found and not found.masks and not found.soft_cap else None
        if isinstance(op, AddOp | WhereOp):
            for inner, other in ((op.x, op.y), (op.y, op.x)):
                found = self.scores(inner) if plain_of(inner) is plain_of(op.out) else None
                if found and isinstance(op, AddOp):
                    return found._replace(masks=(*found.masks, (other, None)))
                if found and isinstance(op, WhereOp) and self.hides(op, other):
                    return found._replace(masks=(*found.masks, (op.condition, inner is op.x)))
        return None

    def hides(self, op: WhereOp, fill: SSAValue) -> bool:
        """A finite fill gives a query that sees no key the mean of all values, so there must be no such query."""
        number = number_of(fill)
        if number is None or number > HIDING or number == -math.inf:
            return number == -math.inf
        b = Emitter()
        is_seen = op.condition if fill is op.y else b.logical_not(op.condition)
        self.constants.add(b.ops)
        is_band = self.constants.band(is_seen, *spec_of(op.out).shape[-2:]) is not None
        for new in b.ops:
            new.discard()
        # Another mask could hide all keys of the band.
        return is_band and isinstance(producer(past_casts(op.x if fill is op.y else op.y)), _UNMASKED)

    @typed_pattern
    def match_and_rewrite(self, op: MatmulOp, rewriter: PatternRewriter, /) -> None:
        if op.transpose_x or op.transpose_y or spec_of(op.x).ndim not in (3, 4) or not is_plain(op):
            return
        step, attrs = sole_maker(past_casts(op.x)), {}
        if isinstance(step, DropoutOp):
            c = call_of(step)
            if c.mode != "upscale_in_train" or c.seed_tensor or c.fix_seed or c.arguments["p"] in (1, NotConstant):
                return
            attrs = {"dropout": 0.0 if c.is_test else c.p, "rng_id": step.attr("rng_id")}
            step = sole_maker(past_casts(step.x))
        sliced = None
        if isinstance(step, SliceOp):
            sliced = step
            step = sole_maker(past_casts(step.input))
        is_softmax = isinstance(step, SoftmaxOp) and step.axis in (-1, spec_of(op.x).ndim - 1)
        if step is None or not is_softmax:
            return
        logits = step.operand_values[0]
        sink = None
        if sliced is not None:
            parts = scores_and_sink(sliced, logits)
            if parts is None:
                return
            logits, sink = parts
        found = self.scores(logits)
        if found is None or found.product.transpose_x:
            return
        b = Emitter().like(op)
        q, k, v = (Term(b, value) for value in (found.product.x, found.product.y, op.y))
        if not (q.shape[:-2] == k.shape[:-2] == v.shape[:-2] == spec_of(op.x).shape[:-2] and q.dtype == v.dtype):
            return
        k = k if found.product.transpose_y else k.permuted(*range(k.ndim - 2), k.ndim - 1, k.ndim - 2)
        masks = [
            with_heads(Term(b, b.logical_not(mask) if sees is False else mask), q.ndim) for mask, sees in found.masks
        ]
        if sink is not None:
            q = Term(b, b.concat([q.value, Term(b, sink).to(q.dtype).value], q.ndim - 1))
            attrs["has_sink"] = True
        q, k, v = (with_heads(x, x.ndim) for x in (q, k, v))
        out = attention(q, k, v, joined(masks), found.scale, soft_cap=found.soft_cap, **attrs)
        out.view(*spec_of(op.out).shape).assign(stop_gradient=op.attr("stop_gradient"))
        self.constants.add(b.ops)
        rewriter.replace(op, b.ops)


_UNMASKED = MatmulOp | ScaleOp | MultiplyOp | DivideOp


def with_heads(x: Term, ndim: int) -> Term:
    shape = (1,) * (ndim - x.ndim) + x.shape
    return x.view(*shape) if ndim == 4 else x.view(shape[0], 1, *shape[1:])


def joined(masks: Sequence[Term]) -> Term | None:
    flags, added = ([mask for mask in masks if (mask.dtype == "bool") == wanted] for wanted in (True, False))
    is_seen = reduce(lambda a, b: a.logical_and(b), flags) if flags else None
    bias = reduce(lambda a, b: a + b.to(a.dtype), added) if added else None
    return is_seen.choose(bias, -math.inf) if is_seen and bias else is_seen or bias


def is_untrained(op: FlashAttnOp) -> bool:
    """It has no gradient op yet."""
    return is_plain(op) and not any(result.first_use for result in op.results[1:])


def _before_repeat(x: SSAValue) -> SSAValue | None:
    """[batch, groups, sequence, width], where `x` repeats each of its heads."""
    chain = [x]
    for kind in (TransposeOp, ReshapeOp, ExpandOp):
        op = producer(chain[-1])
        while isinstance(op, TransposeOp) and kind is ReshapeOp and _is_undone(op):
            op = producer(producer(op.x).operand_values[0])
        if not isinstance(op, kind) or not is_plain(op) or (kind is TransposeOp and op.attr("perm") != (0, 2, 1, 3)):
            return None
        chain.append(op.operand_values[0])
    (batch, _, *rest), spread, source = (spec_of(value).shape for value in chain[1:])
    is_repeat = len(spread) == 5 and spread[:1] + spread[3:] == (batch, *rest) and source == (*spread[:2], 1, *rest)
    return chain[-1] if is_repeat else None


def _is_undone(op: TransposeOp) -> bool:
    inner = producer(op.x)
    is_pair = isinstance(inner, TransposeOp) and is_plain(op) and is_plain(inner)
    return is_pair and [inner.attr("perm")[axis] for axis in op.perm] == [0, 1, 2, 3]


class GroupHeads(RewritePattern):
    """Gives attention its keys and values as they are before each head is repeated."""

    @typed_pattern
    def match_and_rewrite(self, op: FlashAttnOp, rewriter: PatternRewriter, /) -> None:
        k, v = _before_repeat(op.k), _before_repeat(op.v)
        if k and v and spec_of(k).shape[1] == spec_of(v).shape[1] and is_untrained(op):
            b = Emitter().like(op)
            for index, value in ((1, k), (2, v)):
                batch, groups, _, *rest = spec_of(value).shape
                op.set_operand(index, Term(b, value).view(batch, groups, *rest).permuted(0, 2, 1, 3).value)
            rewriter.insert(b.ops, InsertPoint.before(op))
