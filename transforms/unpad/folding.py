"""Patterns that leave a tensor packed between two ops that both run on slots."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ...core.sizes import sliced_range
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import spec_of
from ...dialects.pd_op import SliceOp
from ...dialects.pir import PackOp, UnpackOp
from ..framework.patterns import typed_pattern


def _unpack_behind(value: SSAValue, pack: PackOp) -> UnpackOp | None:
    unpack = value.owner
    if isinstance(unpack, UnpackOp) and unpack.axes == pack.axes:
        return unpack
    return None


def _repack(pack: PackOp, unpack: UnpackOp, start: int, rewriter: PatternRewriter) -> None:
    # The new set may have positions that the old one lacks, and those must then get their zeros.
    if not unpack.zeros:
        b = Emitter().like(pack)
        b.emit("pir.repack", *unpack.operand_values, pack.live, pack.places, axes=pack.axes, start=start)
        rewriter.replace(pack, b.ops)


class FoldPackOfUnpack(RewritePattern):
    """Uses the packed tensor itself, or repacks it if its slots are those of another set."""

    @typed_pattern
    def match_and_rewrite(self, op: PackOp, rewriter: PatternRewriter, /) -> None:
        unpack = _unpack_behind(op.x, op)
        if unpack is None:
            return
        if unpack.places is op.places:
            rewriter.replace(op, [], [unpack.x])
        else:
            _repack(op, unpack, 0, rewriter)


class FoldPackOfSlice(RewritePattern):
    """Repacks a tensor of which a slice along the positions is packed, as when the labels are shifted."""

    @typed_pattern
    def match_and_rewrite(self, op: PackOp, rewriter: PatternRewriter, /) -> None:
        cut = op.x.owner
        if not isinstance(cut, SliceOp) or cut.decrease_axis or cut.stops_gradient(0):
            return
        unpack = _unpack_behind(cut.input, op)
        is_along_positions = cut.axes == op.axes[1:] and spec_of(cut.out).shape[:2] == spec_of(op.live).shape
        if unpack is not None and is_along_positions:
            length = spec_of(unpack.live).shape[1]
            start = sliced_range(length, slice(call_of(cut).starts[0], None))[0]
            _repack(op, unpack, start, rewriter)


FOLDING_PATTERNS = (FoldPackOfUnpack(), FoldPackOfSlice())
