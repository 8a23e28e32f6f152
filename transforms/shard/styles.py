"""`colwise` and `rowwise`: the placements of a layer's weight, by what they do to the layer."""

from __future__ import annotations

import itertools

from xdsl.ir import SSAValue

from ...analysis.slots import result_slots
from ...analysis.training import readers_of, users_of_op
from ...core.diagnostics import PirError
from ...dialects import pd_op
from ...dialects.dist.placement import REPLICATE, Placement, Shard, TensorDistAttr
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, replace_uses, spec_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import AddOp, EmbeddingOp, MatmulOp, ReshapeOp, SplitWithNumOp, TransposeOp
from ...dialects.pir import ExpertFfnOp, LinearCrossEntropyOp
from ..editing.editor import Editor
from ..framework.hazards import drops_stop_gradient

_LINEAR = MatmulOp | LinearCrossEntropyOp


def styled(weight: SSAValue, style: str) -> Placement:
    """`colwise` splits a layer's outputs and `rowwise` its inputs, whichever way round its weight is stored."""
    ndim, is_colwise = spec_of(weight).ndim, style == "colwise"
    if ndim == 1:
        return Shard(0) if is_colwise else REPLICATE
    # Of a tied weight's two layers, take the one whose vocabulary the style splits.
    for user in sorted(readers_of(weight), key=lambda user: isinstance(user, _LINEAR) != is_colwise):
        if isinstance(user, _LINEAR | EmbeddingOp) and user.operand_values[1] is weight and ndim == 2:
            return Shard(int(is_colwise != user.flag("transpose_y")))
        if ndim == 3 and _reaches_experts(user):
            return Shard(1 if is_colwise != isinstance(user, TransposeOp) else 2)
    raise PirError(f"{style} is for the weights of a linear layer, an embedding or experts", hint="give a shard(d)")


def _reaches_experts(op: Op) -> bool:
    is_view = isinstance(op, ReshapeOp | TransposeOp)
    return isinstance(op, ExpertFfnOp) or (is_view and any(map(_reaches_experts, users_of_op(op))))


def _packed_parts(value: SSAValue) -> dict[SSAValue, int]:
    """The parts into which its users cut the value's last dimension, each with its start. Nothing else may read it."""
    parts, last = dict[SSAValue, int](), spec_of(value).ndim - 1
    for user in readers_of(value):
        c = call_of(user)
        if NotConstant in c.arguments.values() or drops_stop_gradient(user):
            return {}
        if isinstance(user, pd_op.SplitOp | SplitWithNumOp) and c.axis in (-1, last):
            members = result_slots(user)
            parts |= dict(zip(members, itertools.accumulate((spec_of(m).shape[-1] for m in members), initial=0)))
        elif isinstance(user, pd_op.SliceOp) and c.axes in ((-1,), (last,)) and not c.decrease_axis:
            parts[user.out] = range(c.input.shape[-1])[c.starts[0] :].start
        else:
            return {}
    return parts


def _chain_from(product: MatmulOp) -> list[Op]:
    """The product, and the reshapes and additions of a bias that follow it."""
    chain: list[Op] = [product]
    while len(users := readers_of(value := chain[-1].results[0])) == 1 and not chain[-1].stops_gradient(0):
        user, width = users[0], spec_of(value).shape[-1:]
        is_bias = isinstance(user, AddOp) and user.x is value and spec_of(user.y).shape == width
        if not (is_bias or (isinstance(user, ReshapeOp) and spec_of(user.out).shape[-1:] == width)):
            break
        chain.append(user)
    return chain


def unpack_projection(editor: Editor, weight: SSAValue, placed: TensorDistAttr) -> None:
    """Makes one product for each part of a packed projection, such as that of queries, keys and values.

    A tile of the packed weight lies across the parts, so this moves the weight where else the activations would move.
    """
    product, *others = readers_of(weight) or [None]
    if others or not isinstance(product, MatmulOp) or product.y is not weight or spec_of(weight).ndim != 2:
        return
    chain = _chain_from(product)
    packed = chain[-1].results[0]
    parts = _packed_parts(packed) if spec_of(packed).is_static and not chain[-1].stops_gradient(0) else {}
    if not parts or any(map(is_overwritten, (*parts, *(op.results[0] for op in chain)))):
        return
    b, cutters = editor.after(chain[-1]), readers_of(packed)
    for part, start in parts.items():
        size = spec_of(part).shape[-1]
        piece = Term(b, weight).part(int(not product.transpose_y), start, size)
        spread = b.raw("dist.reshard", [piece.value], [piece.spec.with_dist(placed)]).results[0]
        y = Term(b, b.matmul(product.x, spread, transpose_x=product.transpose_x, transpose_y=product.transpose_y))
        for op in chain[1:]:
            shape = spec_of(op.results[0]).shape[:-1]
            y = y + Term(b, op.y).part(0, start, size) if isinstance(op, AddOp) else y.view(*shape, size)
        replace_uses(part, y.value)
    for op in (*cutters, *reversed(chain)):
        editor.remove(op)
