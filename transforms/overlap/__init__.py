from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import require
from ...core.units import parse_bytes
from ...dialects.pir.module import body_ops, main_blocks, meshes_in, programs_of, schedule_of, set_body
from ..dist_to_dense import dist_to_dense
from ..editing.parallel_loss import take_collectives_out
from ..framework.base import Pass, option
from ..lower_reshard import lower_reshards
from .buckets import UpdateBuckets
from .chunks import cut_into_chunks
from .experts import cut_routes, fill_routes
from .starts import Hoister, bytes_of_a_layer, follows_a_scatter, start_operands_together
from .update import with_early_reductions, with_weights_gathered_together
from .waits import put_off_waits

# Beyond this, copying into a bucket and out of it costs about what the calls do, unless a compiler fuses the copies.
_LARGEST_BUCKET = 8 << 20
# A weight is small if so many of its size would fit into a layer.
_SMALL_WEIGHTS_IN_A_LAYER = 256


@dataclass(frozen=True)
class Overlap(Pass):
    """Lets collectives run while the rank computes. It lowers the program, so it comes last.

    A collective gets `async_op`, and a `pir.wait` stands where its result is needed. Gradients are reduced during
    backward, and merged ones during the last micro-batch's. An input's gradient is reduced while its weight's is
    computed. Weights are gathered ahead of their use, and a pipeline's tensors travel as soon as they are ready.
    Under ZeRO, a layer's small weights share one collective, and so do their gradients. With `chunks`, a
    tensor-parallel collective that nothing else hides overlaps its own product.
    In a program that is dense already, only the waits move.
    """

    name = "overlap"
    accepts_pruned = True

    memory: int | str | None = option(
        None, "the most bytes that are gathered ahead or under way (default: one layer's)"
    )

    whole_layers: bool = option(
        False, "let a layer's large weights share the collective too, and those beside the layers the nearest one's"
    )
    chunks: int = option(1, "into how many a gather before a product, or a reduction after one, is cut with it")
    chunk_size: int | str = option(0, "halve that count, down to 2, while a chunk has fewer bytes than this")
    node: int = option(0, "the ranks of a node. Within one, a split sequence gets `with_matmul` in place of chunks.")

    def __post_init__(self) -> None:
        self.check(0 < self.chunks <= 64, "chunks lies from 1 to 64")
        self.check(self.node >= 0, "node is a count of ranks")
        parse_bytes(self.chunk_size)
        if self.memory is not None:
            parse_bytes(self.memory)

    def run(self, module: ModuleOp) -> None:
        block, is_whole = module.body.block, not programs_of(module)
        if is_whole:
            lower_reshards(module)
        if self.chunks > 1:
            require(is_whole, "--overlap can cut chunks only before the ranks are pruned")
            cut_into_chunks(block, self.chunks, parse_bytes(self.chunk_size), self.node)
            lower_reshards(module)
        if is_whole and (schedule := schedule_of(block)) and schedule.attr("stages"):
            schedule.set_attr("sends_early", True)
        sizes = (bytes_of_a_layer(body_ops(main)) for main in main_blocks(module))
        limit = max(sizes) if self.memory is None else parse_bytes(self.memory)
        bucket_size = min(limit, _LARGEST_BUCKET)
        small = 0
        if self.whole_layers:
            small = limit // _SMALL_WEIGHTS_IN_A_LAYER
            if self.memory is None:
                # A few of those may then go with a layer.
                limit += 4 * small
            bucket_size = limit
        if is_whole and meshes_in(body_ops(block)):
            hoister = Hoister(body_ops(block), limit, bucket_size, small)
            hoister.gather_ahead(by_one_layer=self.memory is None)
            hoister.scatter_together()
            hoister.reduce_in_backward()
            hoister.regather_ahead()
            hoister.reduce_beside_weight_gradients()
            ops = hoister.ordered()
            if any(map(follows_a_scatter, ops)):
                # The scatters have only just got their places.
                hoister = Hoister(ops, limit, bucket_size)
                hoister.reduce_across_groups()
                ops = hoister.ordered()
            if self.whole_layers:
                start_operands_together(ops)
            buckets = UpdateBuckets(ops, bucket_size)
            set_body(block, with_weights_gathered_together(with_early_reductions(ops, buckets), buckets))
        dist_to_dense(module)
        take_collectives_out(module)
        for main in main_blocks(module):
            if self.chunks > 1:
                cut_routes(main, parse_bytes(self.chunk_size))
            if is_whole:
                fill_routes(main)
            put_off_waits(main, limit)
