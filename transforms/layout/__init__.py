from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.memory import memory_profile
from ...analysis.cost.timing import computing_of
from ...analysis.training import batch_feeds
from ...core.diagnostics import PirError
from ...dialects.dist.mesh import MAX_RANKS
from ...dialects.dist.tensors import DYNAMIC
from ...dialects.pir.module import body_ops, inside, layout_of, programs_of
from ..framework.base import Pass, option
from ..framework.driver import run_passes
from ..fuse import Fuse
from ..shard import strip_placements
from .keys import ParallelLayout, fixed_keys
from .passes import Recipe, compile_layout, optimizer_from, passes_for
from .structure import Structure, computes_in_16_bits, fix_sizes, unplaced_forward


@dataclass(frozen=True)
class Layout(Pass):
    """Turns a forward program into the ranks' training step for a layout, as `pir-plan` and `parallelize` do.

    The options are the keys of a layout, and the program's own placements are dropped. Its batch is one micro-batch of
    all ranks. With `lower=false` it stops at the step that `pir-check` compares the ranks' programs with.
    """

    name = "layout"
    accepts_scheduled = False
    names_sizes = False

    dp: int = option(1, "the data-parallel degree")
    tp: int = option(1, "the tensor-parallel degree")
    pp: int = option(1, "the stages of the pipeline")
    cp: int = option(1, "the context-parallel degree")
    ep: int = option(1, "the expert-parallel degree, which divides dp")
    vpp: int = option(1, "the chunks of each stage")
    micro_batch: int | None = option(None, "one rank's rows in a micro-batch (default: what the program's batch gives)")
    sp: bool = option(False, "split the sequence over tp between the layers' matmuls")
    zero: int = option(0, "ZeRO's stage, from 0 to 3")
    recompute: str = option("none", "none, selective, full or auto")
    keep: int | None = option(
        None, "for auto, the percentage of activations that is kept (default: the most that fits)"
    )
    tiles: int = option(1, "the most pieces that a region runs in, as for `--tile`")
    offload: str = option("none", "none, or the kinds of `--offload`")
    offload_share: int = option(100, "the share of `--offload`")
    cluster: str | Path | None = option(
        None, "as for `pir-report`: recompute=auto fits its memory, and tp-overlap takes its nodes"
    )
    fused_attention: bool = option(True, "fuse attention")
    compiled: bool = option(False, "estimate the step as `torch.compile` would run it")
    accumulate: str = option("f32", "f32 or bf16, for the sum of the micro-batches' gradients")
    fused_loss: bool = option(True, "fuse the head with its cross-entropy")
    dtype: str = option("bf16", "bf16 or f32, for the arithmetic")
    fp8: bool = option(False, "run the layers' matmuls in 8 bits")
    tp_overlap: bool = option(False, "overlap tensor-parallel collectives with their own matmuls")
    zero_group: int = option(0, "shard ZeRO's state within groups of so many ranks; 0 is all")
    schedule: str = option("", "one that `--pipeline` knows (default: 1f1b, or with vpp interleaved)")
    unpad: bool = option(False, "run on the live positions alone, whose places are then inputs as for `--unpad=fed`")
    global_batch: int | None = option(None, "the rows of one update (default: one micro-batch)")
    optimizer: str = option("", "the options of `--optimizer`, in quotes (default: AdamW, with clip=1)")
    lower: bool = option(True, "go on from the training step to the ranks' programs")

    def __post_init__(self) -> None:
        self.check(self._keys().devices <= MAX_RANKS, f"there can be at most {MAX_RANKS} ranks")
        self.check(self.global_batch is None or self.global_batch > 0, "global-batch starts at 1")
        optimizer_from(self.optimizer)

    def _keys(self) -> ParallelLayout:
        given = {key: getattr(self, key) for key in ParallelLayout._fields}
        return ParallelLayout(**fixed_keys({key: value for key, value in given.items() if value is not None}))

    def _layout_for(self, forward: ModuleOp) -> ParallelLayout:
        layout = self._keys()
        feed = batch_feeds(body_ops(forward.body.block))[0]
        rows = layout_of(feed).shape[0]
        if rows == DYNAMIC:
            return layout
        if self.micro_batch is None:
            layout = layout._replace(micro_batch=max(rows // layout.dp, 1))
        if layout.rows != rows:
            raise PirError(f"dp times micro-batch is not the program's batch of {rows}", feed)
        return layout

    def _most_that_fits(self, forward: ModuleOp, layout: ParallelLayout, recipe: Recipe, limit: int) -> int:
        def fits(keep: int) -> bool:
            programs = programs_of(compile_layout(forward, layout._replace(keep=keep), recipe).ranks)
            return all(memory_profile(inside(one), computing=computing_of(one)).peak <= limit for one in programs)

        percentages = range(100, 0, -10)
        return [*percentages, 0][bisect_left(percentages, True, key=fits)]

    def run(self, module: ModuleOp) -> None:
        fused = unplaced_forward(module)
        layout = self._layout_for(fused)
        global_batch = self.global_batch or layout.rows
        fix_sizes(fused, layout.rows, None)
        Fuse()(fused)
        if objection := Structure.of(fused).objection(layout, global_batch):
            raise PirError(f"the layout does not suit the program: {objection}", body_ops(module.body.block)[0])

        strip_placements(module.body.block)
        fix_sizes(module, layout.rows, None)
        cluster = Cluster.load(self.cluster)
        recipe = Recipe(
            micro_batches=layout.micro_batches(global_batch),
            optimizer=optimizer_from(self.optimizer),
            is_low_already=computes_in_16_bits(module),
            packed_attention="all",
            peers=cluster.peers,
        )
        if layout.recompute == "auto" and self.keep is None:
            layout = layout._replace(keep=self._most_that_fits(module, layout, recipe, cluster.usable_memory))
        passes = passes_for(layout, recipe)
        run_passes(module, passes.from_forward_to_step)
        if self.lower:
            run_passes(module, passes.to_ranks)
