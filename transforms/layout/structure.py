"""What a forward program is made of, and so which layouts suit it."""

from __future__ import annotations

import math
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from ...analysis.training import batch_feeds
from ...core.diagnostics import PirError, counted
from ...dialects.dist.tensors import DYNAMIC, LOW
from ...dialects.opdef.operation import spec_of
from ...dialects.pd_op import FlashAttnOp
from ...dialects.pir.module import body_ops, clone_module, is_weight, layout_of, name_of, programs_of
from ...dialects.pir.routed import RoutedOp
from ...dialects.pir.verify import MAX_MICRO_BATCHES
from ..editing.sizes import set_shapes
from ..recompute.segments import layer_spans, marked_spans
from ..shard import strip_placements
from ..shard_layers.styles import megatron_styles
from .keys import ParallelLayout


def unplaced_forward(module: ModuleOp) -> ModuleOp:
    """A copy without placements. It refuses a program that no layout could train."""
    if programs_of(module) or any(op.role != "forward" for op in body_ops(module.body.block)):
        raise PirError("a layout needs a forward program, but this one has a backward pass or is lowered")
    module = clone_module(module)
    strip_placements(module.body.block)
    ops = body_ops(module.body.block)
    if not batch_feeds(ops):
        raise PirError("the program has no input with a batch")
    if not any(op.definition.publishes and layout_of(op).size == 1 for op in ops):
        raise PirError("the program has no loss to train", hint="give it a scalar output named loss")
    return module


def fix_sizes(module: ModuleOp, rows: int, seq: int | None) -> None:
    """Gives the inputs' dynamic sizes their values: the rows to a first dimension, and the sequence to a second."""
    fixed: dict[str, list[int]] = {}
    for feed in batch_feeds(body_ops(module.body.block)):
        shape = list(layout_of(feed).shape)
        if DYNAMIC not in shape:
            continue
        for dim, size in enumerate([rows, seq][: len(shape)]):
            if shape[dim] == DYNAMIC and size:
                shape[dim] = size
        if DYNAMIC in shape:
            hint = "give pir-plan --seq, or fix it with pir-opt --set-shapes"
            raise PirError(f"'{name_of(feed)}' has a dynamic size", hint=hint)
        fixed[name_of(feed)] = shape
    if fixed:
        set_shapes(module, fixed)


def computes_in_16_bits(module: ModuleOp) -> bool:
    weights = [spec_of(op.results[0]) for op in body_ops(module.body.block) if is_weight(op)]
    return bool(weights) and all(weight.dtype in LOW for weight in weights)


class Structure(NamedTuple):
    # The repeated layers or marked segments. A program without any counts one for each pair of matmuls.
    layers: int
    has_layers: bool
    # The length of the sequence, if the activations have one.
    seq: int | None
    # Whether there is a matmul with a weight that tensor parallelism could split.
    has_matmuls: bool
    # The greatest common divisor of the numbers of key heads, and of the numbers of experts. It is 0 for none.
    key_heads: int
    experts: int

    @staticmethod
    def of(fused: ModuleOp) -> Structure:
        ops = body_ops(fused.body.block)
        styles = megatron_styles(ops)
        spans = marked_spans(ops) or layer_spans(ops)
        pairs = list(styles.values()).count("colwise")
        lengths = [layout_of(feed).shape[1] for feed in batch_feeds(ops) if layout_of(feed).ndim > 1]
        has_sequence = any(spec_of(op.results[0]).shape[1:-1] == tuple(lengths[:1]) for op in styles)
        seq = None
        if lengths and has_sequence:
            seq = lengths[0]
        return Structure(
            layers=len(spans) or max(pairs, 1),
            has_layers=bool(spans),
            seq=seq,
            has_matmuls=bool(styles),
            key_heads=math.gcd(*(spec_of(op.k).shape[2] for op in ops if isinstance(op, FlashAttnOp))),
            experts=math.gcd(*(spec_of(op.up).shape[0] for op in ops if isinstance(op, RoutedOp))),
        )

    def objection(self, layout: ParallelLayout, global_batch: int) -> str | None:
        """Why the layout does not suit the program and the batch, or None if it does."""
        return (
            _objection_to_keys(layout, global_batch)
            or self._objection_to_degrees(layout)
            or self.objection_to_options(layout)
        )

    def _objection_to_degrees(self, layout: ParallelLayout) -> str | None:
        # The first and the last chunk may hold only the embedding and the head.
        if layout.pp * layout.vpp > self.layers + 2 or layout.pp > self.layers:
            return f"there are too many stages and chunks for {counted(self.layers, 'layer')}"
        if layout.tp > 1 and not self.has_matmuls:
            return "the program has no matmul with a weight for tp to split"
        # All ranks can share a single head of keys.
        if self.key_heads > 1 and self.key_heads % layout.tp:
            return f"tp does not divide the {self.key_heads} heads of keys"
        if layout.cp > 1 and (not self.seq or self.seq % layout.cp):
            return "cp needs a sequence that it divides"
        if layout.ep > 1 and not self.experts:
            return "the model has no experts"
        if self.experts % layout.ep:
            return f"ep does not divide the {self.experts} experts"
        return None

    def objection_to_options(self, layout: ParallelLayout) -> str | None:
        """The part of `objection` that concerns `sp` and `recompute`, which a search tries for each set of degrees."""
        if layout.sp and layout.tp > 1 and (self.seq or 0) < layout.tp * layout.cp:
            return "sp needs a sequence with a position for each rank"
        if layout.recompute != "none" and not self.has_layers:
            return "the program has no repeated layers or marked segments to recompute"
        return None


def _objection_to_keys(layout: ParallelLayout, global_batch: int) -> str | None:
    if layout.dp % layout.ep:
        return "ep does not divide dp"
    if global_batch % layout.rows:
        return f"dp times micro-batch does not divide the global batch of {global_batch}"
    if layout.micro_batches(global_batch) > MAX_MICRO_BATCHES:
        return f"a step would have more than {MAX_MICRO_BATCHES} micro-batches"
    if layout.pp == 1 and layout.vpp > 1:
        return "vpp needs a pipeline"
    if layout.pp == 1 and layout.schedule:
        return "schedule needs a pipeline"
    if layout.schedule and {work.chunk for work in layout.works(0, 1)} != set(range(layout.vpp)):
        return f"the schedule {layout.schedule} does not run {counted(layout.vpp, 'chunk')}"
    if layout.zero_group and (layout.zero_group == 1 or layout.dp * layout.cp % layout.zero_group):
        return "zero-group is not above 1, or does not divide dp times cp"
    return None
