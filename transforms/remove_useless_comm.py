from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ..analysis.execution.communication import group_size, rings_of
from ..dialects.opdef.operation import Op
from ..dialects.opdef.schema import OpSchema
from ..dialects.pd_op import AllGatherOp, CAllgatherOp, CastOp, ShareDataInplaceOp
from ..dialects.pir.module import all_blocks, program_of
from .framework.base import Pass
from .framework.hazards import replace_by_operand
from .framework.patterns import DefinitionPattern, LoweringRewriter, rewrite_block, typed_pattern


def _has_one_rank(op: Op) -> bool:
    program = program_of(op)
    return group_size(op, rings_of(program) if program else {}) == 1 and not op.flag("async_op")


class RemoveAllGather(RewritePattern):
    """Removes an all-gather among one rank."""

    @typed_pattern
    def match_and_rewrite(self, op: AllGatherOp | CAllgatherOp, rewriter: PatternRewriter, /) -> None:
        if _has_one_rank(op):
            replace_by_operand(op, rewriter)


class RemoveCollectiveOfOne(DefinitionPattern):
    """Removes an all-reduce, reduce-scatter, all-to-all or broadcast among one rank."""

    def matches(self, definition: OpSchema) -> object:
        return definition.communicates in ("all_reduce", "reduce_scatter", "all_to_all", "broadcast")

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        if _has_one_rank(op):
            replace_by_operand(op, rewriter)


class RemoveIdentityCast(RewritePattern):
    """Removes a cast to the dtype that the operand has."""

    @typed_pattern
    def match_and_rewrite(self, op: CastOp, rewriter: PatternRewriter, /) -> None:
        replace_by_operand(op, rewriter)


class RemoveShareData(RewritePattern):
    """Removes a `share_data_` of a value that nothing else uses."""

    @typed_pattern
    def match_and_rewrite(self, op: ShareDataInplaceOp, rewriter: PatternRewriter, /) -> None:
        if op.x.has_one_use():
            replace_by_operand(op, rewriter)


PATTERNS = (RemoveAllGather(), RemoveCollectiveOfOne(), RemoveIdentityCast(), RemoveShareData())


def remove_useless_comm(module: ModuleOp) -> None:
    for block in all_blocks(module):
        rewrite_block(block, PATTERNS, LoweringRewriter)


@dataclass(frozen=True)
class RemoveUselessComm(Pass):
    """Removes collectives on a group of one, casts to the same dtype, and a `share_data_` of an unshared value.

    A copy stays where an in-place write would otherwise reach a new reader.
    """

    name = "remove-useless-comm"
    accepts_pruned = True

    def run(self, module: ModuleOp) -> None:
        remove_useless_comm(module)
