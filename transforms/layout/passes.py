"""The passes that a layout runs, in their order.

`--layout`, `pir-plan` and `parallelize` all take their passes from `passes_for`. So what is estimated is what is
written and trained. `keys.py` has the defaults of a layout's keys: bf16 and unpadded, and nothing split or compiled.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from ..backward import Backward
from ..cse import CSE
from ..cut_at_outputs import CutAtOutputs
from ..decompose import Decompose
from ..float8 import Float8
from ..forward_only import ForwardOnly
from ..framework.base import Pass
from ..framework.driver import transform
from ..fuse import Fuse
from ..gradient_merge import GradientMerge
from ..master_weights import MasterWeights
from ..offload import Offload
from ..optimize_collectives import OptimizeCollectives
from ..optimizer import Optimizer
from ..overlap import Overlap
from ..own_rows import OwnRows
from ..pipeline import Pipeline
from ..quantize_once import QuantizeOnce
from ..recompute import Recompute
from ..recompute_cheap import RecomputeCheap
from ..recompute_mlps import RecomputeMlps
from ..regather import Regather
from ..shard import ShardByPlan
from ..shard_layers import ShardLayers
from ..split_context import SplitContext
from ..split_stages import SplitStages
from ..stack_ranks import StackRanks
from ..tile import Tile
from ..tune_for_torch import TuneForTorch
from ..unpack_weights import UnpackWeights
from ..unpad import Unpad
from ..zero import Zero
from .keys import ParallelLayout

DEFAULT_OPTIMIZER = Optimizer(kind="adamw", clip=1.0)
# A smaller chunk loses more to the latency of its collective than it hides.
OVERLAP_IN_CHUNKS = Overlap(chunks=4, chunk_size="32MiB")


class Recipe(NamedTuple):
    """What decides a step besides its layout."""

    micro_batches: int = 1
    optimizer: Pass = DEFAULT_OPTIMIZER
    # The type that a layout with `dtype=bf16` computes in. `parallelize` may ask for float16.
    low_dtype: str = "bfloat16"
    # Whether the forward program computes in that type already. Otherwise it is in float32, and is converted.
    is_low_already: bool = False
    # A plan file takes the place of the layout's own placements and stages.
    plan_file: str | None = None
    # How many layers each chunk of a pipeline gets. Without this, the chunks get equal FLOPs.
    chunk_layers: Sequence[int] = ()
    # The packed weights that tensor parallelism may not take apart, or None if it may take none apart.
    packed: Sequence[str] | None = None
    # Whether the forward program is for one rank's rows, which it must see without those of the others.
    is_per_rank: bool = False
    # Which attention is quick on packed rows, as for `--unpad`. `parallelize` gives it, and so unpads unless the layout
    # says `unpad=0`. With None the step stays padded, for want of a host that finds the live positions.
    packed_attention: str | None = None
    # For an estimate, the percentage of each set of positions that is live. Without it, their counts are symbols.
    live: Sequence[int] = ()
    # An evaluation is the forward pass of the step, on weights that lie as they do in training.
    is_evaluation: bool = False
    # Whether an optimizer outside the program writes to the weights. They then keep their types, without masters.
    hands_over: bool = False
    # Whether the program is cut at its outputs, for the user's own loop. Each rank then has its own rows and scalars,
    # but for the `shared_feeds`, and backward is a job that takes the outputs' gradients.
    is_cut: bool = False
    shared_feeds: Sequence[str] = ()
    # How many neighbouring ranks can read each other's memory, or 0.
    peers: int = 0


class Passes(NamedTuple):
    # These rewrite a forward program for one device.
    to_fused: list[Pass]
    # This leaves the padding out, if the layout does. A proof compares its result with the fused program.
    to_unpadded: list[Pass]
    # These turn the forward program into a training step for all devices, with placements.
    to_step: list[Pass]
    # These turn the step into the program of each rank. A proof compares their result with the step.
    to_ranks: list[Pass]

    @property
    def from_forward_to_step(self) -> list[Pass]:
        return [*self.to_fused, *self.to_unpadded, *self.to_step]


def passes_for(layout: ParallelLayout, recipe: Recipe) -> Passes:
    to_fused: list[Pass] = []
    to_unpadded: list[Pass] = []
    to_step: list[Pass] = []
    to_ranks: list[Pass] = []

    # 1. Rewrite the forward program, while no reshard stands between the ops of a pattern. Unpadding needs attention
    # and the loss fused, since they tell it which positions are read.
    if layout.tp > 1 and recipe.packed is not None and recipe.plan_file is None:
        to_fused.append(UnpackWeights(keep=",".join(recipe.packed)))
    # A sum over all ranks' tokens is not what a rank wants that sees only its own.
    to_fused.append(Fuse(bool(layout.fused_attention), bool(layout.fused_loss), summed=not recipe.is_per_rank))
    if recipe.is_cut:
        to_fused.append(StackRanks(layout.devices, own_scalars=True, shared=",".join(recipe.shared_feeds)))
    elif recipe.is_per_rank:
        to_fused.append(StackRanks(ranks=layout.dp))
    if layout.unpad and recipe.packed_attention is not None:
        live = ",".join(map(str, recipe.live))
        to_unpadded.append(
            Unpad(layout.dp, recipe.packed_attention, fed=True, multiple=length_multiple(layout), live=live)
        )
        # The packing ops become plain look-ups, which can be placed. Many of them work out the same indices.
        to_step += [Decompose(), CSE()]

    # 2. Place the inputs and the weights, and cut the layers into stages. Each gradient can then follow its op.
    if recipe.plan_file is not None:
        to_step.append(ShardByPlan(plan=recipe.plan_file))
    else:
        to_step.append(ShardLayers(dp=layout.dp, tp=layout.tp, cp=layout.cp, ep=layout.ep, sp=bool(layout.sp)))
        if layout.cp > 1:
            to_step.append(SplitContext(strict=False))
        if layout.pp > 1:
            layers = ",".join(map(str, recipe.chunk_layers)) or None
            to_step.append(SplitStages(layout.pp, layout.vpp, layers, layout.v_shape, scatter="tp"))

    # 3. Differentiate and update. A matmul in 8 bits has a gradient of its own, so it comes first, and the masters
    # come last, since they rewrite the update. The loss is weighted by its labels, so any cut of the batch is exact.
    if layout.fp8:
        to_step.append(Float8())
    if recipe.hands_over:
        to_step.append(MasterWeights(convert=False))
    if not recipe.is_cut:
        to_step += [Backward(weighted=True), recipe.optimizer]
    elif not recipe.is_evaluation:
        to_step += [Backward(seeded=True), recipe.optimizer]
    if layout.dtype == "bf16" and not recipe.hands_over:
        to_step.append(MasterWeights(recipe.low_dtype, convert=not recipe.is_low_already))
    if recipe.is_cut:
        to_step.append(OwnRows())

    # 4. Save memory, and cut the batch. This changes no number, which the proof checks. ZeRO gathers weights for what
    # is recomputed too, and a pipeline orders all that the others have made. An evaluation is the step's forward pass,
    # so that its weights lie as in training, and ZeRO has a say in that.
    is_lean = _is_lean(layout)
    if recipe.is_evaluation:
        to_step += _zero(layout, recipe)
        to_step.append(ForwardOnly())
    else:
        if layout.tiles > 1 and layout.recompute != "full":
            to_ranks.append(RecomputeMlps())
        if layout.recompute == "auto":
            to_ranks.append(Recompute(layers=True, keep=layout.keep))
        elif layout.recompute != "none":
            to_ranks.append(Recompute(layers=True, selective=layout.recompute == "selective"))
        keeps_most = layout.recompute in ("none", "auto")
        if keeps_most and layout.sp:
            # Backward gathers the sequence again, so that only its shards are kept.
            to_ranks.append(Regather())
        if keeps_most and is_lean:
            to_ranks.append(RecomputeCheap())
        if layout.fp8 and recipe.micro_batches > 1 and "weights" not in layout.offload:
            to_ranks.append(QuantizeOnce())
        to_ranks += _zero(layout, recipe)
        if recipe.micro_batches > 1:
            to_ranks.append(GradientMerge(steps=recipe.micro_batches, wide=layout.accumulate == "f32"))
        if layout.pp > 1 or layout.splits_backward:
            to_ranks.append(Pipeline(schedule=layout.schedule_name, micro_batches=recipe.micro_batches))

    # 5. Lower to each rank's program, and merge and hide its communication. `--optimize-collectives` lowers first.
    if recipe.is_cut:
        # No update follows that could hide the last bucket's reduction, so the buckets are small.
        to_ranks.append(OptimizeCollectives(bucket_size="4MiB"))
    else:
        to_ranks.append(OptimizeCollectives())
    to_ranks.append(_overlap(layout, recipe))
    if recipe.is_cut:
        to_ranks.append(CutAtOutputs())
    has_room = layout.recompute == "none" and layout.tiles == 1 and not is_lean
    to_ranks.append(TuneForTorch(compiled=bool(layout.compiled), keep_experts=has_room))

    # 6. Fit each rank's program into its device. Offloading comes last, since it needs the final order of the ops.
    if layout.tiles > 1:
        to_ranks.append(Tile(count=layout.tiles))
    if layout.offload != "none":
        to_ranks.append(Offload(kinds=layout.offload, share=layout.offload_share, gradients=not recipe.hands_over))
    return Passes(to_fused, to_unpadded, to_step, to_ranks)


def length_multiple(layout: ParallelLayout) -> int:
    """A sequence that is split must split evenly, and context parallelism gives each rank two parts of it."""
    multiple = 1
    if layout.cp > 1:
        multiple *= 2 * layout.cp
    if layout.sp:
        multiple *= layout.tp
    if layout.sp and layout.tp_overlap:
        multiple *= OVERLAP_IN_CHUNKS.chunks
    return multiple


def _is_lean(layout: ParallelLayout) -> bool:
    """ZeRO 3 is for want of memory, and a compiler fuses most of the copies and the small ops that save some more."""
    return layout.zero == 3 and bool(layout.compiled)


def _overlap(layout: ParallelLayout, recipe: Recipe) -> Overlap:
    overlap = Overlap()
    if layout.tp_overlap:
        overlap = OVERLAP_IN_CHUNKS
    # A matmul inside a loop over tiles cannot be one op with its collective.
    if layout.tp_overlap and layout.tiles == 1:
        overlap = replace(overlap, node=recipe.peers)
    # Within ZeRO's groups a call costs little, and the last layer's two reductions would be waited for whole.
    return replace(overlap, whole_layers=_is_lean(layout) and not layout.zero_group)


def _zero(layout: ParallelLayout, recipe: Recipe) -> list[Pass]:
    if not layout.zero:
        return []
    zero = Zero(layout.zero, group=layout.zero_group or None, keep_last=_is_lean(layout))
    if recipe.hands_over and layout.zero < 3:
        # An optimizer outside the program shards its state only if the weights themselves are shards.
        zero = replace(zero, stage=3, keep=True)
    if recipe.plan_file is not None:
        # The file names its own axes, and the pass finds the one that splits the batch.
        return [zero]
    axes = [axis for axis in layout.mesh.names if axis != "tp"]
    return [replace(zero, axis=",".join(axes))]


def optimizer_from(options: str) -> Optimizer:
    """The options that the text does not give stay as in the default."""
    if not re.search(r"\bclip=", options):
        options = f"{options} clip={DEFAULT_OPTIMIZER.clip}"
    return Optimizer.from_text(options)


class Compiled(NamedTuple):
    step: ModuleOp
    ranks: ModuleOp


def compile_layout(forward: ModuleOp, layout: ParallelLayout, recipe: Recipe) -> Compiled:
    """Runs the passes on a copy of the forward program."""
    passes = passes_for(layout, recipe)
    step = transform(forward, *passes.from_forward_to_step)
    return Compiled(step, transform(step, *passes.to_ranks))
