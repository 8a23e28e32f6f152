"""Finds rotary embeddings."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ...analysis.slots import members_of
from ...analysis.training import maker_of, takes_gradient
from ...dialects import pd_op
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import producer, spec_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import AddOp, ConcatOp, MultiplyOp, ReshapeOp, SplitWithNumOp, StackOp, StridedSliceOp
from ..editing.matching import before_widening, either_way, is_plain, plain_maker, replace_by, scaled_by, sole_maker
from ..framework.patterns import typed_pattern


def _part(value: SSAValue) -> tuple[SSAValue, range] | None:
    """The tensor of which the value is a part, and its places along the last dimension."""
    op, last = maker_of(value), spec_of(value).ndim - 1
    c, source = call_of(op), next(iter(op.operand_values), value)
    if NotConstant in c.arguments.values():
        return None
    if isinstance(op, pd_op.SplitOp | SplitWithNumOp) and c.axis in (-1, last) and not op.stops_gradient(0):
        members = list(members_of(op.results[0]))
        start = sum(spec_of(member).shape[-1] for member in members[: members.index(value)])
        return source, range(start, start + spec_of(value).shape[-1])
    is_slice = isinstance(op, StridedSliceOp) or (isinstance(op, pd_op.SliceOp) and not c.decrease_axis)
    if is_slice and c.axes in ((-1,), (last,)) and is_plain(op):
        step = c.strides[0] if isinstance(op, StridedSliceOp) else 1
        return source, range(spec_of(source).shape[-1])[c.starts[0] : c.ends[0] : step]
    return None


def _turned(value: SSAValue, x: SSAValue) -> bool | None:
    """If the value is `x` with each pair (a, b) made (-b, a): whether the pairs are neighbours, or else the halves."""
    op, places = sole_maker(value), range(spec_of(x).shape[-1])
    pairs_neighbours = isinstance(op, ReshapeOp)
    op = sole_maker(op.x) if isinstance(op, ReshapeOp) else op
    if not isinstance(op, StackOp | ConcatOp) or len(places) % 2:
        return None
    joined, members = spec_of(op.out).shape, producer(op.operand_values[0]).operand_values
    is_last = call_of(op).arguments["axis"] in (-1, len(joined) - 1)
    if not is_last or joined != (
        (*spec_of(x).shape[:-1], len(places) // 2, 2) if pairs_neighbours else spec_of(x).shape
    ):
        return None
    # PyTorch stacks by giving each a last dimension, and joining those.
    members = [m.x if pairs_neighbours and isinstance(m := plain_maker(one), ReshapeOp) else one for one in members]
    negated = scaled_by(plain_maker(members[0])) if len(members) == 2 else None
    if not negated or negated[1] != -1:
        return None
    half = len(places) // 2
    first, second = (places[::2], places[1::2]) if pairs_neighbours else (places[:half], places[half:])
    return pairs_neighbours if (_part(negated[0]), _part(members[1])) == ((x, second), (x, first)) else None


def _rotated(x: Term, sin: Term, cos: Term, pairs_neighbours: bool) -> Term | None:
    """The tables are the same for all heads, which come before or after the positions."""
    shape = (1,) * (x.ndim - sin.ndim) + sin.shape
    heads = next((dim for dim in (2, 1) if shape[dim] == 1 and shape[3 - dim] == x.shape[3 - dim]), None)
    if heads is None or sin.shape != cos.shape or shape[3] != x.shape[3]:
        return None
    perm = (0, 3 - heads, heads, 3)
    x = x.permuted(*perm)
    # Where each row of the batch has positions of its own, the rows are one long sequence.
    rows = x if shape[0] == 1 else x.view(1, -1, *x.shape[2:])
    tables = (table.view(-1, shape[3]) for table in (sin, cos))
    fused = rows.fused_rotary_position_embedding(None, None, *tables, None, use_neox_rotary_style=pairs_neighbours)
    return fused[0].view(*x.shape).permuted(*perm)


class FuseRotary(RewritePattern):
    """Makes `x * cos + rotate_half(x) * sin` a `fused_rotary_position_embedding`, if the tables are not learnt."""

    @typed_pattern
    def match_and_rewrite(self, op: AddOp, rewriter: PatternRewriter, /) -> None:
        spec, products = spec_of(op.out), [sole_maker(value) for value in op.operand_values]
        if (
            spec.ndim != 4
            or not spec.is_float
            or not is_plain(op)
            or not all(isinstance(p, MultiplyOp) for p in products)
        ):
            return
        first, second = (either_way(product) for product in products if product)
        for straight, crossed in ((first, second), (second, first)):
            for (x, cos), (turned, sin) in ((one, other) for one in straight for other in crossed):
                if spec_of(x).shape != spec.shape or spec_of(turned).shape != spec.shape:
                    continue
                # Where the tables are wider than `x`, each product casts for itself.
                styles = {_turned(turned, x), _turned(before_widening(turned), before_widening(x))} - {None}
                if styles and not takes_gradient(sin) and not takes_gradient(cos):
                    b = Emitter().like(op)
                    if fused := _rotated(Term(b, x), Term(b, sin), Term(b, cos), bool(styles.pop())):
                        return replace_by(op, fused, rewriter)
