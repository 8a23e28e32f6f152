from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ...analysis.execution.buckets import is_linear_layer
from ...analysis.execution.runs import Layers
from ...analysis.execution.storage import Accesses
from ...analysis.layers import layer_names
from ...analysis.sharding.strategies import space_of
from ...core.diagnostics import PirError
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.pd_op import FlashAttnGradOp, FlashAttnOp, MatmulGradOp, MatmulOp
from ...dialects.pir import ScaledMatmulOp
from ...dialects.pir.module import all_ops, inside, programs_of
from ..editing.normal_form import normalize, set_normal_body
from ..framework.base import Pass, option
from ..recompute_mlps import RecomputeMlps
from ..tune_for_torch import TuneForTorch
from .loops import as_loop
from .norms import with_norms_again
from .regions import Region, RegionFinder


def _factors_of_heads(op: Op) -> str:
    """For attention, fused or written out."""
    if isinstance(op, FlashAttnOp | FlashAttnGradOp):
        return (space_of(op).operands[0].dims or "")[2:3]
    if isinstance(op, MatmulOp | MatmulGradOp) and spec_of(op.x).ndim == spec_of(op.y).ndim == 4:
        return (space_of(op).operands[0].dims or "")[1:2]
    return ""


def _factors_of_tokens(op: Op) -> str:
    """For a projection."""
    if is_linear_layer(op) or (isinstance(op, ScaledMatmulOp) and not op.transpose_x):
        return (space_of(op).operands[0].dims or "")[:-1]
    return ""


def _with_loops(ops: list[Op], finder: RegionFinder, along_heads: bool) -> list[Op]:
    """`ops` are those of one layer. Each matmul that is in no loop yet may begin one."""
    factors_of = _factors_of_heads if along_heads else _factors_of_tokens
    for seed in [op for op in ops if op.role != "optimize" and factors_of(op)]:
        if seed not in ops:
            continue
        regions: list[Region] = []
        for factor in factors_of(seed):
            if region := finder.around(ops, seed, factor, along_heads):
                regions.append(region)
        if regions:
            best = max(regions, key=lambda region: region.saving)
            ops = [*best.before, as_loop(best), *best.after]
    return ops


def _tile(block: Block, count: int) -> None:
    ops = normalize(block)
    finder = RegionFinder(Accesses(ops), count)
    layers = Layers.of_main(ops, layer_names(ops))
    tiled: list[Op] = []
    for run in layers.runs([op for op in ops if not op.definition.is_plumbing]):
        own = _with_loops(with_norms_again(run.ops), finder, along_heads=True)
        tiled += _with_loops(own, finder, along_heads=False)
    set_normal_body(block, tiled)


@dataclass(frozen=True)
class Tile(Pass):
    """Runs MLPs, norms and projections in pieces along the tokens, and attention along groups of heads.

    Each region within a layer becomes a `pir.tiled`, and what only the region reads is never whole. Backward computes
    an MLP again, tile by tile, as after `--recompute-mlps`. The pass lowers the program, so it follows `--overlap`.
    """

    name = "tile"
    accepts_pruned = True

    count: int = option(4, "the most pieces that a region runs in")

    def __post_init__(self) -> None:
        self.check(self.count > 0, "count starts at 1")

    def run(self, module: ModuleOp) -> None:
        if transfer := next((op for op in all_ops(module) if op.definition.moves_to), None):
            raise PirError("--tile cannot move ops past a transfer", transfer, "run it before --offload")
        if not programs_of(module):
            RecomputeMlps().run(module)
        TuneForTorch().run(module)
        for program in programs_of(module):
            _tile(inside(program), self.count)
