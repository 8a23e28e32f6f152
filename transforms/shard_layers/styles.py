"""Decides which weights tensor parallelism splits by columns, and which by rows."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...analysis.training import batch_feeds
from ...dialects.opdef.operation import Op, producer
from ...dialects.pd_op import CastOp, EmbeddingOp, MatmulOp, ReshapeOp, TransposeOp
from ...dialects.pir import LinearCrossEntropyOp
from ...dialects.pir.module import is_weight, layout_of
from ...dialects.pir.routed import RoutedOp


def weight_behind(value: SSAValue) -> Op | None:
    """The weight of which the value is a cast, a reshape or a transpose."""
    maker = producer(value)
    if isinstance(maker, CastOp | ReshapeOp | TransposeOp):
        return weight_behind(maker.operand_values[0])
    if is_weight(maker):
        return maker
    return None


def matrix_of(op: Op) -> Op | None:
    """The weight of a linear layer or of an embedding."""
    if not isinstance(op, MatmulOp | LinearCrossEntropyOp | EmbeddingOp):
        return None
    maker = producer(op.operand_values[1])
    if isinstance(maker, CastOp):
        maker = producer(maker.x)
    if is_weight(maker):
        return maker
    return None


def _is_worth_splitting(shape: Sequence[int]) -> bool:
    """The few columns of a router or a classifier are not."""
    return len(shape) == 2 and (min(shape) >= 256 or 32 * min(shape) > max(shape))


def _style_of(op: Op, weight: Op, has_split_input: bool, reads_batch: bool) -> str:
    if "tp_style" in weight.attributes:
        return weight.attr("tp_style")
    # A table of positions is read once for all rows, which would not pay for a collective.
    if not reads_batch or not _is_worth_splitting(layout_of(weight).shape):
        return "replicate"
    if has_split_input or isinstance(op, EmbeddingOp):
        return "rowwise"
    return "colwise"


def megatron_styles(ops: Sequence[Op]) -> dict[Op, str]:
    """For each layer that is split, `colwise` or `rowwise`.

    A weight's own `tp_style` comes first. Otherwise a matmul is split by columns, unless its input comes from one that
    is. Then it is split by rows, so that nothing is gathered between the two. An embedding's vocabulary is its rows.
    """
    styles: dict[Op, str] = {}
    split_values: set[SSAValue] = set()
    from_batch = {feed.results[0] for feed in batch_feeds(ops)}
    for op in ops:
        reads_batch = not from_batch.isdisjoint(op.operand_values)
        if reads_batch:
            from_batch.update(op.results)
        is_split = not split_values.isdisjoint(op.operand_values)
        if weight := matrix_of(op):
            style = _style_of(op, weight, is_split, reads_batch)
            if style != "replicate":
                styles[op] = style
            is_split = style == "colwise"
        if is_split and not isinstance(op, RoutedOp):
            split_values.update(op.results)
    return styles
