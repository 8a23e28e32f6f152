from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ...analysis.execution.matching import Meetings
from ...dialects.pir.module import all_blocks, inside, programs_of
from ..dist_to_dense import dist_to_dense, is_lowered
from ..editing.formulas import ExpandFormula, expand_formulas, runs_in_torch
from ..editing.parallel_loss import take_collectives_out
from ..framework.base import Pass, option
from ..framework.driver import transform
from ..framework.patterns import rewrite_block
from .casts import CastAgain
from .copies import gather_copies
from .experts import keep_first_products
from .float8 import transpose_once
from .products import join_products
from .sums import sum_early
from .update import average_at_readers

__all__ = ["CastAgain", "ExpandFormula", "TuneForTorch", "tuned"]


@dataclass(frozen=True)
class TuneForTorch(Pass):
    """Gives the dense program the form that PyTorch runs. `--emit torch` and `pir-report` run it by themselves.

    Products of one input with several weights become one. The update averages a gradient where it reads it, and clears
    its accumulator at once. A tensor that was only widened is kept in 16 bits. Ops that are just a formula become that.
    The gradient of recomputed experts takes their first product from them. A weight that is quantized once is
    also transposed once.
    """

    name = "tune-for-torch"
    accepts_pruned = True

    compiled: bool = option(
        False, "for `torch.compile`: mark the program for its estimates, and bring together what one kernel can do"
    )
    keep_experts: bool = option(False, "keep the experts' first product for backward, even where it is not recomputed")

    def run(self, module: ModuleOp) -> None:
        if not is_lowered(module):
            dist_to_dense(module)
        take_collectives_out(module)
        for block in all_blocks(module):
            expand_formulas(block, runs_in_torch)
        meetings = Meetings(programs_of(module))
        for program in programs_of(module):
            join_products(inside(program))
            keep_first_products(inside(program), self.keep_experts)
            transpose_once(inside(program))
            rewrite_block(inside(program), [CastAgain()])
            average_at_readers(program, meetings)
            if self.compiled:
                sum_early(inside(program))
                gather_copies(inside(program))
                program.set_attr("compiled", True)


def tuned(module: ModuleOp) -> ModuleOp:
    """A copy, which is lowered if need be."""
    return transform(module, TuneForTorch())
