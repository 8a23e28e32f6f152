from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ..core.sizes import may_equal
from ..dialects.opdef.buffers import is_overwritten
from ..dialects.opdef.calls import constant_of
from ..dialects.opdef.operation import Op, spec_of
from ..dialects.opdef.traits import is_in_startup
from ..dialects.pd_op import ReshapeOp, ScaleOp, TransposeOp
from ..dialects.pir.module import all_blocks, dist_attr_of
from . import remove_useless_comm
from .dce import remove_unused_ops
from .framework.base import Pass
from .framework.hazards import drops_stop_gradient, may_change, replace_by_operand
from .framework.patterns import rewrite_block, typed_pattern
from .optimize_collectives.patterns import FOLDS


def _may_bypass(inner: Op, op: Op, rewriter: PatternRewriter) -> bool:
    """Whether `op` may read what `inner` reads. What has been placed or annotated stays as the user put it."""
    source = inner.operand_values[0]
    is_placed = any(spec_of(value).dist for value in (source, inner.results[0]))
    is_annotated = any(annotation and annotation.is_complete for annotation in map(dist_attr_of, (inner, op)))
    if is_placed or is_annotated or drops_stop_gradient(inner) or is_overwritten(inner.results[0]):
        return False
    # Reading further back would keep another value alive across jobs, or undo a recompute.
    is_near = all(
        inner.attr(name) == op.attr(name) for name in ("job", "op_dist_attr", "fwd_recompute_id", "bwd_recompute_id")
    )
    return is_near and inner.role == op.role and not is_in_startup(op) and not may_change(source, inner, [op], rewriter)


class FoldTransposes(RewritePattern):
    """Makes two transposes in a row one."""

    @typed_pattern
    def match_and_rewrite(self, op: TransposeOp, rewriter: PatternRewriter, /) -> None:
        inner = op.x.owner
        if isinstance(inner, TransposeOp) and _may_bypass(inner, op, rewriter):
            rewriter.replace(op, TransposeOp(inner.x, perm=[inner.perm[axis] for axis in op.perm]))


class FoldReshapes(RewritePattern):
    """Makes two reshapes in a row one."""

    @typed_pattern
    def match_and_rewrite(self, op: ReshapeOp, rewriter: PatternRewriter, /) -> None:
        inner, result = op.x.owner, spec_of(op.out)
        # In a shape, Paddle reads 0 as "copy the size".
        has_elements = result.is_known and not may_equal(result.size, 0)
        if isinstance(inner, ReshapeOp) and has_elements and _may_bypass(inner, op, rewriter):
            rewriter.replace(op, ReshapeOp(inner.x, result.shape))


class RemoveIdentityOp(RewritePattern):
    """Removes a reshape, transpose or scale that changes nothing."""

    @typed_pattern
    def match_and_rewrite(self, op: ReshapeOp | TransposeOp | ScaleOp, rewriter: PatternRewriter, /) -> None:
        spec = spec_of(op.x)
        if isinstance(op, ScaleOp):
            is_identity = constant_of(op.scale) == (1,) and op.bias == 0
        elif isinstance(op, TransposeOp):
            is_identity = all(axis % spec.ndim == index for index, axis in enumerate(op.perm))
        else:
            is_identity = spec.is_known
        if is_identity:
            replace_by_operand(op, rewriter)


PATTERNS = (FoldTransposes(), FoldReshapes(), RemoveIdentityOp(), *remove_useless_comm.PATTERNS, *FOLDS)


@dataclass(frozen=True)
class Canonicalize(Pass):
    """Folds chains of transposes, reshapes and reshards, and removes ops that change nothing or are unused.

    A copy stays where an in-place write or a `stop_gradient` needs it.
    """

    name = "canonicalize"
    accepts_pruned = True

    def run(self, module: ModuleOp) -> None:
        for block in all_blocks(module):
            while rewrite_block(block, PATTERNS) | remove_unused_ops(block):
                pass
