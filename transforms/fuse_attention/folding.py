"""Takes a mask of queries by keys apart: into attributes, and what is left for each key."""

from __future__ import annotations

import math
from collections.abc import Mapping

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.rewriter import InsertPoint

from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import producer, spec_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import BitwiseAndOp, ExpandOp, FlashAttnOp, LogicalAndOp, TakeAlongAxisOp, WhereOp
from ...dialects.pd_op.attention import HIDING, has_segments
from ..editing.matching import is_plain, number_of, plain_maker
from ..framework.patterns import typed_pattern
from .masks import Constants
from .packing import by_index, positions_behind, segments_of
from .patterns import is_untrained, joined, with_heads

Band = Mapping[str, object]


class RemoveIdentityLookUp(RewritePattern):
    """Removes indexing that takes every element in order, as `transformers` does to a mask of padding."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants

    @typed_pattern
    def match_and_rewrite(self, op: TakeAlongAxisOp, rewriter: PatternRewriter, /) -> None:
        spec = spec_of(op.arr)
        takes_all = op.axis in (-1, spec.ndim - 1) and spec_of(op.indices).shape == spec.shape
        if takes_all and not spec.is_float and is_plain(op) and self.constants.counts(op.indices):
            rewriter.replace(op, [], [op.arr])


def _conjuncts(mask: SSAValue, constants: Constants) -> list[SSAValue]:
    op = producer(mask)
    if mask in constants.values or not isinstance(op, LogicalAndOp | BitwiseAndOp | ExpandOp) or not is_plain(op):
        return [mask]
    parts = [op.x] if isinstance(op, ExpandOp) else op.operand_values
    return [c for part in parts for c in _conjuncts(part, constants)] if spec_of(op.x).dtype == "bool" else [mask]


def _one_band(bands: Mapping[SSAValue, Band | None]) -> tuple[Band, list[SSAValue]]:
    """The attributes for as many of the parts as fit together, and the other parts."""
    attrs, left = dict[str, object](), list[SSAValue]()
    for part, band in bands.items():
        own = {name: value for name, value in (band or {}).items() if value is not None and value is not False}
        bounds = own.keys() - {"query_offset"}
        sides = [name.replace("causal", "window_size_right") for name in (*bounds, *attrs.keys() - {"query_offset"})]
        clashes = len(set(sides)) < len(sides) or (
            bounds and attrs and own.get("query_offset") != attrs.get("query_offset")
        )
        if band is None or clashes:
            left.append(part)
        elif bounds:
            attrs |= own
    return attrs, left


class FoldBandMask(RewritePattern):
    """Makes a constant causal or windowed mask an attribute, also where it is joined with padding or packing.

    With `takes_floats`, so is a mask that is added to the scores, and that a boolean one selects.
    """

    def __init__(self, constants: Constants, takes_floats: bool = False) -> None:
        self.constants, self.takes_floats = constants, takes_floats

    def _as_flags(self, mask: SSAValue) -> tuple[SSAValue, float | None]:
        """What the mask selects by, and the finite number that it adds where that is false."""
        op = plain_maker(mask)
        if self.takes_floats and isinstance(op, WhereOp) and mask not in self.constants.values:
            fill = number_of(op.y)
            if number_of(op.x) == 0 and fill is not None and fill <= HIDING:
                return op.condition, fill if fill > -math.inf else None
        return mask, None

    def _band(self, part: SSAValue, positions: SSAValue | None, queries: int, keys: int) -> Band | None:
        b = Emitter()
        constant = (positions and by_index(b, part, positions)) or part
        self.constants.add(b.ops)
        band = self.constants.band(constant, queries, keys)
        for op in reversed(b.ops):
            op.discard()
        return band

    @typed_pattern
    def match_and_rewrite(self, op: FlashAttnOp, rewriter: PatternRewriter, /) -> None:
        mask, c = op.operand("attn_mask"), call_of(op)
        is_folded = c.causal or max(c.window_size_left, c.window_size_right) >= 0 or c.mask_value is not None
        if mask is None or is_folded or has_segments(c) or not is_untrained(op):
            return
        (flags, mask_value), queries, keys = self._as_flags(mask), c.q.shape[1], c.k.shape[1]
        parts = _conjuncts(flags, self.constants)
        # A query finds its segment at its own position among the keys.
        packed = {part: found for part in parts if queries == keys and (found := segments_of(part, keys))}
        positions = next(filter(None, map(positions_behind, packed.values())), None)
        bands = {part: self._band(part, positions, queries, keys) for part in parts}
        attrs, left = _one_band(bands)
        segments = packed.get(left[0]) if len(left) == 1 and not attrs.get("query_offset", c.query_offset) else None
        if len(left) == len(bands) and not segments and (len(left) > 1 or left[0] is flags):
            return
        b = Emitter().like(op)
        rest = Term(b, segments) if segments else joined([with_heads(Term(b, part), 4) for part in left])
        index = op.definition.operand_index["attn_mask"]
        op.set_operand(index, b.operand(op.definition.operands[index], rest and rest.value))
        is_own_seen = queries == keys and not attrs.get("query_offset", c.query_offset)
        sees_a_key = c.has_sink or (is_own_seen and (segments or not left))
        for name, value in {**attrs, "mask_value": None if sees_a_key else mask_value}.items():
            op.set_attr(name, value)
        rewriter.insert(b.ops, InsertPoint.before(op))
