"""Orders the update's own collectives, on the whole program: merged gradients first, and small weights in buckets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from ...analysis.execution.storage import Accesses
from ...dialects.dist import AllGatherOp, AllReduceOp, ReduceScatterOp
from ...dialects.opdef.operation import Op, producer, sole_user, users_of
from ...dialects.pd_op import AssignOutInplaceOp, CastOp, FullOp, ScaleInplaceOp
from ...dialects.pir.module import is_variable
from .buckets import UpdateBuckets, accumulates


def _preparation(reduction: Op, position: Mapping[Op, int]) -> tuple[SSAValue, list[Op]] | None:
    """The sum that it reduces and the ops that lead from there, if those only average, cast or slice it."""
    chain, value = [reduction], reduction.operand_values[0]
    while not is_variable(op := producer(value)):
        is_cheap = isinstance(op, CastOp) or (op.definition.is_step and not op.definition.moves_data)
        if not is_cheap or op.role != "optimize" or not sole_user(value):
            return None
        chain, value = [op, *chain], op.operand_values[0]
    before = [op for op in users_of(value) if op.role == "optimize" and position.get(op, 0) < position[chain[0]]]
    averages = [op for op in before if isinstance(op, ScaleInplaceOp) and isinstance(producer(op.scale), FullOp)]
    if len(averages) < len(before):
        return None
    return value, [*(one for op in averages for one in (producer(op.scale), op)), *chain[:-1]]


def with_early_reductions(ops: Sequence[Op], buckets: UpdateBuckets) -> list[Op]:
    """The update begins with its reductions, in the order in which backward finishes their sums."""
    position = {op: index for index, op in enumerate(ops)}
    finished = {op.operand_values[0]: position[op] for op in ops if accumulates(op)}
    start = next((position[op] for op in ops if op.role == "optimize" and not is_variable(op)), 0)
    ready: dict[Op, tuple[int, list[Op]]] = {}
    for op in (op for op in ops if isinstance(op, AllReduceOp | ReduceScatterOp) and op.role == "optimize"):
        total, leading = _preparation(op, position) or (None, [])
        if total and finished.get(total, start) < start and all(position[one] >= start for one in leading):
            ready[op] = finished[total], leading
    groups: dict[object, list[Op]] = {}
    for op in ready:
        groups.setdefault(op.attr("bucket", op), []).append(op)
    first: dict[Op, None] = {}
    for members in sorted(groups.values(), key=lambda members: max(ready[op][0] for op in members)):
        for op in members:
            op.set_attr("bucket", None)
            op.set_attr("starts_early", True)
        buckets.mark(members)
        first |= dict.fromkeys([*(one for op in members for one in ready[op][1]), *members])
    return [*ops[:start], *first, *(op for op in ops[start:] if op not in first)]


def with_weights_gathered_together(ops: Sequence[Op], buckets: UpdateBuckets) -> list[Op]:
    """An updated shard waits for the last of its bucket, if nothing touches it or its weight until then."""
    position, accesses = {op: index for index, op in enumerate(ops)}, Accesses(ops)
    stores: dict[Op, AssignOutInplaceOp] = {
        op: user
        for op in ops
        if isinstance(op, AllGatherOp) and op.role == "optimize"
        if isinstance(user := sole_user(op.results[0]), AssignOutInplaceOp) and not user.results[0].first_use
    }
    moved, due = set[Op](), dict[Op, list[Op]]()

    def may_wait(op: Op, until: int) -> bool:
        others = (position.get(user, until) for user in users_of(stores[op].output))
        is_read = any(position[stores[op]] < at <= until for at in others)
        return not is_read and not accesses.written_between(op.operand_values[0], position[op], until)

    for op, store in stores.items():
        # The update of an imported model names no layers.
        names = (user.attr("struct_name") for user in (op, *users_of(store.output)))
        op.set_attr("struct_name", next(filter(None, names), None))
    for members in buckets.grouped(stores):
        last = max((stores[op] for op in members), key=position.__getitem__)
        if len(members) > 1 and all(may_wait(op, position[last]) for op in members):
            buckets.mark(members)
            due[last] = [*members, *(stores[op] for op in members)]
            moved.update(due[last])
    return [one for op in ops for one in due.get(op, () if op in moved else [op])]
