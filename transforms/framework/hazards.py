"""What a pattern must ask before it drops a copy or reads a value later: an in-place write may lie in between."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from ...dialects.opdef.buffers import buffer_uses, share_buffer
from ...dialects.opdef.operation import Op, kind_of, ops_of, spec_of
from ...dialects.opdef.traits import is_in_startup
from ...dialects.pir.module import program_of


class _Positions:
    """Numbers each block's ops once for a whole walk. An op inserted later lies just before the next old one."""

    def __init__(self, rewriter: PatternRewriter) -> None:
        self.blocks: dict[Block, dict[Operation, int]] = {}
        rewriter.operation_insertion_handler.append(self._forget)

    def _forget(self, op: Operation) -> None:
        for numbers in self.blocks.values():
            numbers.pop(op, None)

    def of(self, op: Operation, block: Block) -> float | None:
        """That of the op or of the one that holds it. None if it is outside the block."""
        if block not in self.blocks:
            self.blocks[block] = {other: index for index, other in enumerate(ops_of(block))}
        numbers, outer = self.blocks[block], block.find_ancestor_op_in_block(op)
        if outer is None or outer in numbers:
            return outer and numbers[outer]
        while outer is not None and outer not in numbers:
            outer = outer.next_op
        return math.inf if outer is None else numbers[outer] - 0.5


def _positions(rewriter: PatternRewriter) -> _Positions:
    """They live on the rewriter, so that they end with its walk."""
    if "positions" not in vars(rewriter):
        vars(rewriter)["positions"] = _Positions(rewriter)
    return vars(rewriter)["positions"]


def comes_before(first: Op, second: Op, rewriter: PatternRewriter) -> bool:
    block = first.parent
    if block is None or block is not second.parent:
        return False
    a, b = (_positions(rewriter).of(op, block) or 0 for op in (first, second))
    return first.is_before_in_block(second) if a == b else a < b


def may_change(value: SSAValue, first: Op, readers: Sequence[Operation], rewriter: PatternRewriter) -> bool:
    """Whether `value` may be overwritten after `first` has read it, and before all `readers` have run."""
    writers, block = [op for op in buffer_uses(value).writers if op is not first], first.parent
    if not writers or not readers or block is None:
        return False
    # Between two jobs of one micro-batch, other micro-batches run.
    leaves_job = any(reader.attributes.get("job") != first.attributes.get("job") for reader in readers)
    if leaves_job and any(isinstance(writer, Op) and writer.role != "optimize" for writer in writers):
        return True
    positions = _positions(rewriter)
    start, end = positions.of(first, block) or 0, max(positions.of(reader, block) or 0 for reader in readers)
    return any(at is None or start <= at <= end for at in (positions.of(writer, block) for writer in writers))


def drops_stop_gradient(op: Op) -> bool:
    """Whether a gradient would flow if the op's users read its first operand instead."""
    source = op.operand_values[0]
    if op.role != "forward" or not op.stops_gradient(0) or not spec_of(source).is_float or program_of(op):
        return False
    maker = source.owner
    return not (isinstance(maker, Op) and isinstance(source, OpResult) and maker.stops_gradient(source.index))


def is_needless_copy(op: Op, rewriter: PatternRewriter) -> bool:
    """For an op that leaves its first operand's elements as they are: whether its users could read that operand."""
    source, result = op.operand_values[0], op.results[0]
    if kind_of(source) is not kind_of(result) or drops_stop_gradient(op):
        return False
    if share_buffer(source, result):
        return True
    maker = source.owner
    if isinstance(maker, Op) and not maker.definition.declares and buffer_uses(source).readers == [op]:
        return True
    # In startup, each variable needs a value of its own, which `--params` can override.
    readers, writers = buffer_uses(result)
    return not is_in_startup(op) and not writers and not may_change(source, op, readers, rewriter)


def replace_by_operand(op: Op, rewriter: PatternRewriter) -> None:
    """Removes such an op, unless an in-place write or a mark needs the copy."""
    if is_needless_copy(op, rewriter):
        rewriter.replace(op, [], op.operand_values[:1])
