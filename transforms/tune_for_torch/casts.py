"""Keeps a 16-bit tensor in place of its float32 copy."""

from __future__ import annotations

from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.rewriter import InsertPoint

from ...analysis.execution.order import read_values
from ...analysis.execution.views import is_view
from ...dialects.dist.tensors import LOW
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, spec_of, users_of
from ...dialects.pd_op import CastOp
from ..framework.patterns import typed_pattern


def _computes(op: Op) -> bool:
    d = op.definition
    return d.is_known and not (
        d.is_plumbing or d.communicates or d.publishes or d.views or (is_view(op) and op.role != "optimize")
    )


class CastAgain(RewritePattern):
    """Widens a tensor anew for backward, and for each reader in the update. A compiler fuses that into the reader."""

    @typed_pattern
    def match_and_rewrite(self, op: CastOp, rewriter: PatternRewriter, /) -> None:
        if spec_of(op.x).dtype not in LOW or spec_of(op.out).dtype != "float32" or op.parent is None:
            return
        readers = [user for user in dict.fromkeys(users_of(op.out)) if op.out in read_values(user)]
        is_shared = op.role == "optimize" and len(readers) > 1
        later = [reader for reader in readers if reader.role != op.role or is_shared]
        if not later or is_overwritten(op.x) or is_overwritten(op.out):
            return
        if all(reader.parent is op.parent and _computes(reader) for reader in later):
            for reader in later:
                b = Emitter().like(reader)
                copy = b.cast(op.x, dtype="float32")
                rewriter.insert(b.ops, InsertPoint.before(reader))
                reader.operands = [copy if value is op.out else value for value in reader.operand_values]
            if op.out.first_use is None:
                rewriter.erase(op)
