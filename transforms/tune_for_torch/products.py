"""Makes the products of one input with several weights one product, in forward and in backward."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from xdsl.ir import Block, SSAValue

from ...analysis.execution.buckets import is_linear_layer
from ...analysis.execution.order import job_of, read_values
from ...analysis.execution.storage import Storage
from ...analysis.execution.views import is_view
from ...dialects import pir
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, replace_uses, sole_user, spec_of, users_of
from ...dialects.pd_op import AddNOp, MatmulGradOp, MatmulOp, ReshapeOp, SplitOp
from ...dialects.pir import CombineOp
from ...dialects.pir.module import body_ops, is_weight
from ..editing.splitting import split_off

# A 16-bit product is several times slower where its rows are no multiple of this.
_ALIGNMENT = 8
Product = MatmulOp | MatmulGradOp


def _leaves_a_bucket(op: Op) -> bool:
    """Whether it copies a weight out of a gathered bucket. That copy can as well go into a joint matrix."""
    for kind in ReshapeOp, pir.SplitOp, SplitOp:
        if not isinstance(op, kind):
            return False
        op = producer(op.operand_values[0])
    if isinstance(op, pir.WaitOp):
        op = producer(op.x)
    return op.definition.communicates == "all_gather"


def _is_joinable(op: Product) -> bool:
    """Only weights that are stored with their outputs first can lie side by side as one matrix."""
    weight, rows = producer(op.y), spec_of(op.y).shape[0]
    fits = op.transpose_y and is_linear_layer(op) and rows and rows % _ALIGNMENT == 0 and spec_of(op.x).is_known
    tensors = (op.x, *op.operand_values[2:], *op.results)
    is_own = weight and (is_weight(weight) or _leaves_a_bucket(weight))
    return bool(is_own and fits and op.role != "optimize" and not any(map(is_overwritten, tensors)))


def _siblings(block: Block, kind: type[Product], also_by: Callable[[Any], object]) -> list[list[Any]]:
    """Groups in the order of their weights. A frozen weight stays apart, since it has no gradient to join."""
    ops, groups = body_ops(block), dict[object, dict[SSAValue, Op]]()
    for op in (op for op in ops if isinstance(op, kind) and _is_joinable(op) and also_by(op)):
        key = op.x, op.role, job_of(op), op.attr("bwd_recompute_id"), producer(op.y).flag("trainable", True)
        groups.setdefault((*key, also_by(op)), {}).setdefault(op.y, op)
    position: dict[SSAValue, int] = {value: index for index, op in enumerate(ops) for value in op.results}
    return [[group[y] for y in sorted(group, key=position.__getitem__)] for group in groups.values() if len(group) > 1]


def _window(members: Sequence[Op]) -> list[Op]:
    """The ops from the first member to the last."""
    found, missing = deque[Any](members[:1]), set(members[1:])
    while missing:
        found.extendleft(filter(None, [found[0].prev_op]))
        found.extend(filter(None, [found[-1].next_op]))
        missing -= {found[0], found[-1]}
    places = [index for index, op in enumerate(found) if op in members]
    return list(found)[places[0] : places[-1] + 1]


def _dependents(window: Sequence[Op], members: Sequence[Op], storage: Storage) -> list[Op] | None:
    """The ops that must follow the members, unless a member is among them. Collectives keep their order."""
    read, made, late = set[object](), set[object](), list[Op]()
    for op in window:
        inputs, written = {*op.operand_values, *storage.flat(op.operand_values)}, set(storage.written_by(op))
        keeps_order = op.definition.communicates and any(other.definition.communicates for other in late)
        is_late = made & inputs or read & written or keeps_order
        if op.regions or not op.definition.is_known or (is_late and op in members):
            return None
        if is_late or op in members:
            read |= inputs
            made |= {*op.results, *written}
            late += [] if op in members else [op]
    return late


def _replace(
    members: Sequence[Op], storage: Storage, emit: Callable[[Emitter], Mapping[SSAValue, SSAValue]], *gone: Op
) -> None:
    """The joint product stands where the last member did. `emit` returns what takes the place of each old value."""
    window = _window(members)
    late = _dependents(window, members, storage)
    if late is None:
        return
    b = Emitter().like(window[-1])
    for old, new in emit(b).items():
        replace_uses(old, new)
    for op in late:
        op.detach()
    window[-1].put_before([*b.ops, *late])
    for op in (*gone, *members):
        op.remove()


def _is_kept(value: SSAValue, role: str) -> bool:
    """Whether a later phase reads the value's memory."""
    return any(
        user.role != role
        or ((is_view(user) or user.definition.is_plumbing) and any(_is_kept(r, role) for r in user.results))
        for user in users_of(value)
        if value in read_values(user)
    )


def _joined_weights(b: Emitter, members: Sequence[Product]) -> tuple[SSAValue, list[int]]:
    return b.concat([op.y for op in members], 0), [spec_of(op.y).shape[0] for op in members]


def _forward(members: Sequence[MatmulOp], b: Emitter) -> dict[SSAValue, SSAValue]:
    weight, sizes = _joined_weights(b, members)
    parts = b.split(b.matmul(members[0].x, weight, transpose_y=True), sizes, -1)
    kept = [_is_kept(op.out, op.role) for op in members]
    # A part that backward needs would keep the others' memory too, so it is copied.
    return {
        op.out: b.cast(part, dtype=spec_of(part).dtype) if stays and not all(kept) else part
        for op, part, stays in zip(members, parts, kept)
    }


class _Gradients:
    def __init__(self) -> None:
        # Both products of a group read one joined gradient, if the first has made it in their job.
        self.joined: dict[object, SSAValue] = {}

    def _product(self, members: Sequence[MatmulGradOp], b: Emitter, index: int) -> tuple[SSAValue, list[int]]:
        key = job_of(members[0]), *(op.out_grad for op in members)
        grad = self.joined.get(key)
        if grad is None or not _is_ready(grad, _window(members)[-1]):
            grad = self.joined[key] = b.concat([op.out_grad for op in members], -1)
        (weight, sizes), x = _joined_weights(b, members), members[0].x
        kinds = [None, spec_of(weight)] if index else [spec_of(x), None]
        return b.matmul_grad(x, weight, grad, transpose_y=True, results=kinds)[index], sizes

    def of_input(self, members: Sequence[MatmulGradOp], total: AddNOp, b: Emitter) -> dict[SSAValue, SSAValue]:
        return {total.out: self._product(members, b, 0)[0]}

    def of_weights(self, members: Sequence[MatmulGradOp], b: Emitter) -> dict[SSAValue, SSAValue]:
        return dict(zip((op.y_grad for op in members), b.split(*self._product(members, b, 1), 0)))


def _is_ready(value: SSAValue, at: Op) -> bool:
    return _window([producer(value), at])[-1] is at


def _sum_of(op: MatmulGradOp) -> AddNOp | None:
    """The sum that alone reads the input's gradient."""
    listed = sole_user(op.x_grad)
    total = sole_user(listed.results[0]) if isinstance(listed, CombineOp) else None
    is_own = isinstance(total, AddNOp) and not is_overwritten(total.out) and job_of(total) == job_of(op)
    return cast(AddNOp, total) if is_own else None


def join_products(block: Block) -> None:
    storage = Storage(body_ops(block))
    for members in _siblings(block, MatmulOp, lambda op: True):
        _replace(members, storage, partial(_forward, members))
    for op in itertools.chain(*_siblings(block, MatmulGradOp, lambda op: True)):
        if all(map(spec_of, op.results)):
            op.next_op.put_before([split_off(op, (False, True))])
    gradients = _Gradients()
    for members in _siblings(block, MatmulGradOp, _sum_of):
        total = cast(AddNOp, _sum_of(members[0]))
        if len((addends := producer(total.inputs)).operand_values) == len(members):
            _replace(members, storage, partial(gradients.of_input, members, total), total, addends)
    for members in _siblings(block, MatmulGradOp, lambda op: spec_of(op.x_grad) is None):
        _replace(members, storage, partial(gradients.of_weights, members))
