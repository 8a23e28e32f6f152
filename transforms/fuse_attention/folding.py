"""Takes a mask of queries by keys apart: into attributes, and what is left for each key."""

from __future__ import annotations

import math
from collections.abc import Mapping

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import producer, spec_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import BitwiseAndOp, EqualOp, ExpandOp, FlashAttnOp, LogicalAndOp, TakeAlongAxisOp, WhereOp
from ...dialects.pd_op.attention import first_position, has_segments
from ..editing.matching import before_reshapes, either_way, is_plain, number_of, plain_maker
from .masks import HIDING, Constants
from .patterns import is_untrained, joined, with_heads


class RemoveIdentityLookUp(RewritePattern):
    """Removes indexing that takes every element in order, as `transformers` does to a mask of padding."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: TakeAlongAxisOp, rewriter: PatternRewriter, /) -> None:
        spec = spec_of(op.arr)
        if spec.ndim == 1 and not spec.is_float and is_plain(op) and self.constants.counts(op.indices, spec.size):
            rewriter.replace(op, [], [op.arr])


def _conjuncts(mask: SSAValue, constants: Constants) -> list[SSAValue]:
    op = producer(mask)
    if mask in constants.values or not isinstance(op, LogicalAndOp | BitwiseAndOp | ExpandOp) or not is_plain(op):
        return [mask]
    parts = [op.x] if isinstance(op, ExpandOp) else op.operand_values
    return [c for part in parts for c in _conjuncts(part, constants)] if spec_of(op.x).dtype == "bool" else [mask]


def _segments(mask: SSAValue, keys: int) -> SSAValue | None:
    """The numbers by key, where the mask compares each query's number with each key's."""
    op = plain_maker(mask)
    for by_query, by_key in either_way(op) if isinstance(op, EqualOp) else ():
        rows, columns = spec_of(by_query), spec_of(by_key)
        fits = rows.shape[1:] == (1, keys, 1) and columns.shape == (rows.shape[0], 1, 1, keys)
        if fits and columns.dtype.startswith("int") and before_reshapes(by_query) is before_reshapes(by_key):
            return by_key
    return None


def _is_bounded(band: Mapping[str, object]) -> bool:
    return bool(band["causal"]) or (band["window_size_left"], band["window_size_right"]) != (None, None)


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

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: FlashAttnOp, rewriter: PatternRewriter, /) -> None:
        mask, c = op.operand("attn_mask"), call_of(op)
        is_folded = c.causal or max(c.window_size_left, c.window_size_right) >= 0 or c.mask_value is not None
        if mask is None or is_folded or has_segments(c) or not is_untrained(op):
            return
        (flags, mask_value), queries, keys = self._as_flags(mask), c.q.shape[1], c.k.shape[1]
        bands = {part: self.constants.band(part, queries, keys) for part in _conjuncts(flags, self.constants)}
        bounded = [part for part, band in bands.items() if band and _is_bounded(band)]
        left = [part for part, band in bands.items() if band is None or part in bounded[1:]]
        attrs = (bands[bounded[0]] or {}) if bounded else {}
        is_aligned = queries == keys and not first_position(attrs.get("query_offset", c.query_offset), queries, keys)  # pyright: ignore[reportArgumentType]
        segments = _segments(left[0], keys) if len(left) == 1 and is_aligned else None
        if len(left) == len(bands) and not segments and (len(left) > 1 or left[0] is flags):
            return
        b = Emitter().like(op)
        rest = Term(b, segments) if segments else joined([with_heads(Term(b, part), 4) for part in left])
        index = op.definition.operand_index["attn_mask"]
        op.set_operand(index, b.operand(op.definition.operands[index], rest and rest.value))
        # Only padding can leave a query without a key.
        for name, value in {**attrs, "mask_value": mask_value if left and not segments else None}.items():
            op.set_attr(name, value)
        rewriter.insert(b.ops, InsertPoint.before(op))
