"""Takes a product of joined weights apart again, into a product for each."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...dialects import pd_op
from ...dialects.opdef.buffers import buffer_uses, is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pd_op import ConcatOp, MatmulGradOp, MatmulOp
from ...dialects.pir import CombineOp
from .relations import ensure


def _members(value: SSAValue, axis: int, reader: Op) -> Sequence[SSAValue]:
    """What was joined along that axis, if the reader could as well read those."""
    op = producer(value)
    ensure(
        isinstance(op, ConcatOp) and isinstance(producer(op.operand_values[0]), CombineOp) and not is_overwritten(value)
    )
    ensure(call_of(op).arguments["axis"] in (axis, axis % spec_of(value).ndim))
    members = producer(op.operand_values[0]).operand_values
    ensure(not any(map(is_overwritten, members)) or follows_at_once(op, reader, members))
    return members


def follows_at_once(first: Op, later: Op, values: Sequence[SSAValue]) -> bool:
    """Whether nothing writes to the values between the two ops."""
    writers = {writer for value in values for writer in buffer_uses(value).writers}
    op = first.next_op
    while isinstance(op, Op) and op is not later and not (op in writers or op.regions):
        op = op.next_op
    return op is later and first.attr("job") == later.attr("job") and first.role == later.role


def _factors(product: Op, reader: Op) -> tuple[SSAValue, Sequence[SSAValue]]:
    """The input and the weights."""
    x, y = product.operand_values[:2]
    ensure(product.flag("transpose_y") and not product.flag("transpose_x") and spec_of(y).ndim == 2)
    ensure(not any(map(is_overwritten, (x, *product.results))))
    return x, _members(y, 0, reader)


def _gradients(b: Emitter, product: Op, reader: Op, index: int) -> list[SSAValue]:
    (x, weights), grads = _factors(product, reader), _members(product.operand_values[2], -1, reader)
    ensure([spec_of(grad).shape[-1] for grad in grads] == [spec_of(weight).shape[0] for weight in weights])
    kinds = ([None, spec_of(weight)] if index else [spec_of(x), None] for weight in weights)
    return [b.matmul_grad(x, *pair, transpose_y=True, results=own)[index] for *pair, own in zip(weights, grads, kinds)]


def unjoined(b: Emitter, op: Op) -> SSAValue:
    """For a split of such a product or of its weights' gradient, or for its input's gradient."""
    if isinstance(op, MatmulGradOp):
        ensure(spec_of(op.y_grad) is None)
        return b.add_n(_gradients(b, op, op, 0))
    assert isinstance(op, pd_op.SplitOp)
    product, c = producer(op.x), call_of(op)
    if isinstance(product, MatmulOp):
        ensure(c.arguments["axis"] in (-1, c.x.ndim - 1))
        x, weights = _factors(product, op)
        parts = [b.matmul(x, weight, transpose_y=True) for weight in weights]
    else:
        ensure(isinstance(product, MatmulGradOp) and op.x is product.y_grad and c.arguments["axis"] == 0)
        parts = _gradients(b, product, op, 1)
    ensure(tuple(map(spec_of, parts)) == c.out)
    return b.combine(parts)
