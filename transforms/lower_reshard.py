from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ..analysis.sharding.reshard_plan import plan_reshard
from ..core.diagnostics import PirError
from ..dialects.dist import ReshardOp
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import spec_of
from ..dialects.pir.module import all_blocks
from .framework.base import Pass
from .framework.patterns import LoweringRewriter, rewrite_block, typed_pattern
from .framework.stages import stage
from .partition import partition


class ExpandReshard(RewritePattern):
    """Replaces a `dist.reshard` by the steps that bring the busiest rank the fewest bytes."""

    @typed_pattern
    def match_and_rewrite(self, op: ReshardOp, rewriter: PatternRewriter, /) -> None:
        b, value, target = Emitter(), op.x, spec_of(op.out)
        if spec_of(value).dist is None:
            return
        for step in plan_reshard(spec_of(value), target).steps:
            if not target.is_known and step.kind not in ("all_reduce", "relabel"):
                raise PirError(f"cannot reshard {target.plain}: its size is dynamic", op, "fix it with --set-shapes")
            attrs = {name: op.attr(name) for name in ("cause", "anchored", "repeatable")}
            value = b.like(op).raw(f"dist.{step.kind}", [value], [step.result], attrs).results[0]
        rewriter.replace(op, b.ops)
        for step in b.ops:
            # A step on the source mesh belongs to whichever job makes its operand.
            if spec_of(step.results[0]).placed.mesh is not target.placed.mesh:
                step.set_attr("job", None)


def expand_reshards(module: ModuleOp) -> None:
    for block in all_blocks(module):
        rewrite_block(block, [ExpandReshard()], LoweringRewriter)


def lower_reshards(module: ModuleOp) -> None:
    partition(module.body.block)
    with stage("lower-reshard", module):
        expand_reshards(module)


@dataclass(frozen=True)
class LowerReshard(Pass):
    """Replaces each `dist.reshard` by the collectives that bring the busiest rank the fewest bytes.

    It first partitions the program, if need be.
    """

    name = "lower-reshard"

    def run(self, module: ModuleOp) -> None:
        lower_reshards(module)
