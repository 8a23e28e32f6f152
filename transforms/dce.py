from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.transforms.dead_code_elimination import would_be_trivially_dead

from ..dialects.opdef.operation import Op
from ..dialects.opdef.traits import is_awaited
from ..dialects.pir.module import all_blocks
from .framework.base import Pass
from .framework.patterns import rewrite_block


class RemoveUnusedOp(RewritePattern):
    """Removes an op whose results nothing uses, if its traits say that it has no other effect."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if any(result.first_use is not None for result in op.results):
            return
        is_unsent = isinstance(op, Op) and op.definition.is_reshard and not is_awaited(op)
        if is_unsent or would_be_trivially_dead(op):
            rewriter.erase(op)


def remove_unused_ops(block: Block) -> bool:
    return rewrite_block(block, [RemoveUnusedOp()], backwards=True)


@dataclass(frozen=True)
class DCE(Pass):
    """Removes ops whose results nothing uses.

    Inputs, in-place writes, unknown ops and the collectives of a pruned program stay, since other ranks wait for those.
    """

    name = "dce"
    accepts_pruned = True

    def run(self, module: ModuleOp) -> None:
        for block in all_blocks(module):
            remove_unused_ops(block)
