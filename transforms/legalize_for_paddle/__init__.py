from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ...dialects.opdef.operation import Op, set_ops
from ...dialects.pir.module import body_ops, inside, set_body, startup_of, without_dead_ops
from ...formats.paddle.sizes import read_sizes_at_run_time
from ..dist_to_dense import dist_to_dense
from ..dist_to_dense.binding import Binder
from ..editing.fitting import without_loops_and_transfers
from ..editing.formulas import expand_formulas, runs_in_paddle
from ..framework.base import Pass
from ..framework.patterns import LoweringRewriter, rewrite_block
from .attention import FitAttention
from .broadcasts import ExpandForMatmulGrad, ExpandForWhere, GatherGradByVector, NormalizeOneRow
from .patterns import (
    AverageBySum,
    MakeEmptyResults,
    PadByConcat,
    ReadEmptyTiles,
    RefuseExperts,
    ScaleBeforeUpdate,
    SendAsIntegers,
    SliceInThreeDimensions,
    SpellRotation,
    SpellWithKernels,
    UpdateTheMaster,
    WaitAtOnce,
)

# What these make may need the others.
SPELLINGS = (WaitAtOnce(), FitAttention(), SpellRotation(), RefuseExperts())
PATTERNS = (
    MakeEmptyResults(),
    ReadEmptyTiles(),
    AverageBySum(),
    SendAsIntegers(),
    PadByConcat(),
    SliceInThreeDimensions(),
    SpellWithKernels(),
    ScaleBeforeUpdate(),
    UpdateTheMaster(),
    ExpandForWhere(),
    ExpandForMatmulGrad(),
    GatherGradByVector(),
    NormalizeOneRow(),
)


def legalize(program: Op) -> Op:
    """Changes one rank's program in place, and returns it."""
    for block in filter(None, (startup_of(inside(program)), inside(program))):
        without_loops_and_transfers(block)
        expand_formulas(block, runs_in_paddle)
        rewrite_block(block, SPELLINGS, LoweringRewriter)
        rewrite_block(block, PATTERNS, LoweringRewriter)
        read_sizes_at_run_time(block)
        set_body(block, without_dead_ops(body_ops(block)))
    return program


def programs_for_paddle(module: ModuleOp) -> Iterator[Op]:
    """Each rank's own program, in ops that Paddle has kernels for. The module is dense, and stays as it is."""
    binder = Binder(module)
    return (legalize(binder.bind(rank)) for rank in sorted(binder.programs))


@dataclass(frozen=True)
class LegalizeForPaddle(Pass):
    """Gives each rank a dense program of its own, in which Paddle has a kernel for every op. `--emit paddle` runs it.

    An average becomes a sum, booleans are sent as integers, narrow or high-dimensional pads and slices are spelt
    otherwise, broadcasts are made explicit, optimizers update the master weight itself, and empty results become
    constants. Loops over tiles run in one piece, and nothing is offloaded.
    """

    name = "legalize-for-paddle"
    accepts_pruned = True

    def run(self, module: ModuleOp) -> None:
        dist_to_dense(module)
        set_ops(module.body.block, list(programs_for_paddle(module)))
