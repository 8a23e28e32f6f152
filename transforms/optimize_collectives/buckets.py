"""Brings small reductions on one group next to each other, and marks them as one `bucket`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Block, SSAValue

from ...analysis.execution.runs import Layers
from ...analysis.execution.storage import Accesses
from ...analysis.layers import OUTSIDE, layer_names
from ...analysis.training import readers_of
from ...dialects.dist import AllReduceOp, ReduceScatterOp
from ...dialects.opdef.operation import Op, is_list, producer, spec_of
from ...dialects.pd_op import FlashAttnGradOp
from ...dialects.pir import CombineOp
from ...dialects.pir.module import body_ops, has_effect, set_body

# How many cheap ops, such as a cast or a norm, may be pulled forward along with a reduction.
_MOST_PULLED = 3


@dataclass
class _Bucket:
    # The position of the first op that cannot run until the bucket has.
    deadline: int
    size: int = 0
    members: list[Op] = field(default_factory=list)
    pulled: list[Op] = field(default_factory=list)


def _kind(op: Op) -> tuple[object, ...]:
    """Reductions of one kind can share a collective."""
    src, dst = spec_of(op.operand_values[0]), spec_of(op.results[0])
    changes = tuple(old if old is not new else None for old, new in zip(src.placed.placements, dst.placed.placements))
    return type(op), dst.placed.mesh, changes, src.dtype, op.role, op.attr("job")


def _may_share(op: Op) -> bool:
    is_reduction = isinstance(op, AllReduceOp | ReduceScatterOp)
    return is_reduction and not op.flag("anchored") and not op.flag("repeatable") and spec_of(op.results[0]).is_static


def _size(op: Op) -> int:
    return spec_of(op.operand_values[0]).largest_tile.nbytes


class _Packer:
    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops, self.accesses = ops, Accesses(ops)
        self.position = {op: index for index, op in enumerate(ops)}
        # Where each op runs, once it has been moved.
        self.moved: dict[Op, _Bucket] = {}
        self.attentions = [index for index, op in enumerate(ops) if isinstance(op, FlashAttnGradOp)]

    def kind(self, op: Op) -> tuple[object, ...]:
        """The gradient of some heads' keys travels during the attention of the others, so it does not wait for that."""
        is_needed = op.role == "backward" and any(user.role == "backward" for user in readers_of(op.results[0]))
        return *_kind(op), is_needed and bisect_left(self.attentions, self.position[producer(op.operand_values[0])])

    def deadline(self, op: Op) -> int:
        """The first op that reads the result or overwrites the operand."""
        writes = self.accesses.writes.get(self.accesses.of(op.operand_values[0]), [])
        later = writes[bisect_left(writes, self.position[op]) :][:1]
        return min([*(self.position[user] for user in readers_of(op.results[0])), *later, len(self.ops)])

    def pull(self, value: SSAValue, user: Op, before: int, depth: int) -> list[Op] | None:
        """The ops that must move for `value` to be ready `before` a position, or None if it cannot be."""
        maker = producer(value)
        if maker in self.moved or self.accesses.written_between(
            value, before - 1, max(self.position[user] - 1, before - 1)
        ):
            return None
        if self.position[maker] < before:
            return []
        definition = maker.definition
        is_plain = not (has_effect(maker) or definition.declares or definition.is_reshard or definition.has_lists)
        if not depth or not is_plain or maker.role != "optimize" or any(is_list(v) for v in maker.operand_values):
            return None
        parts = [self.pull(operand, maker, before, depth - 1) for operand in maker.operand_values]
        return None if None in parts else [*(op for part in parts for op in part or ()), maker]

    def _room_needed(self, reductions: Sequence[Op], limit: int) -> dict[Op, int]:
        """A layer's first reduction needs room for all of the layer's, so that equal layers are cut alike."""
        sizes = {op: _size(op) for op in reductions}
        if sum(sizes.values()) > limit:
            layers, firsts = Layers.of_main(self.ops, layer_names(self.ops)), dict[object, Op]()
            for op in (op for op in reductions if layers.of(op) != OUTSIDE):
                first = firsts.setdefault((_kind(op), layers.of(op)), op)
                sizes[first] += _size(op) if first is not op else 0
        return sizes

    def buckets(self, limit: int) -> Iterator[_Bucket]:
        open_: dict[tuple[object, ...], _Bucket] = {}
        small = [op for op in self.ops if _may_share(op) and _size(op) < limit]
        for op, room in self._room_needed(small, limit).items():
            size, operand = _size(op), op.operand_values[0]
            if producer(operand) in self.moved:
                continue
            bucket = open_.get(self.kind(op))
            pulled = bucket and bucket.size + room <= limit and self.pull(operand, op, bucket.deadline, _MOST_PULLED)
            if bucket is None or not isinstance(pulled, list):
                bucket, pulled = _Bucket(self.deadline(op)), []
                open_[self.kind(op)] = bucket
                yield bucket
            bucket.deadline, bucket.size = min(bucket.deadline, self.deadline(op)), bucket.size + size
            bucket.members.append(op)
            bucket.pulled += [other for other in dict.fromkeys(pulled) if other not in self.moved]
            self.moved.update(dict.fromkeys((*pulled, op), bucket))


def pack_buckets(block: Block, limit: int) -> None:
    ops = body_ops(block)
    packer, due = _Packer(ops), {}
    full = [bucket for bucket in list(packer.buckets(limit)) if len(bucket.members) > 1]
    for number, bucket in enumerate(full):
        # A list's combine may come before the op that reads it.
        start = bucket.deadline
        while start and isinstance(ops[start - 1], CombineOp):
            start -= 1
        due.setdefault(start, []).extend([*bucket.pulled, *bucket.members])
        for op in bucket.members:
            op.set_attr("bucket", number)
    moved = {op for group in due.values() for op in group}
    staying = ([] if op in moved else [op] for op in ops)
    set_body(block, [op for position, own in enumerate([*staying, []]) for op in (*due.get(position, ()), *own)])
