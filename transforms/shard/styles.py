"""`colwise` and `rowwise`: the placements of a layer's weight, by what they do to the layer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import cast

from xdsl.ir import Block, SSAValue

from ...analysis.slots import result_slots
from ...analysis.training import readers_of, users_of_op
from ...core.diagnostics import PirError
from ...dialects import pd_op
from ...dialects.dist.placement import REPLICATE, Placement, Shard, TensorDistAttr
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, producer, replace_uses, retype, spec_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import AddOp, CastOp, EmbeddingOp, MatmulOp, ReshapeOp, SplitWithNumOp, TransposeOp
from ...dialects.pir import LinearCrossEntropyOp, QuantizeOp, ScaledMatmulOp
from ...dialects.pir.module import is_weight, name_of
from ...dialects.pir.routed import RoutedOp
from ...formats.stored_forms import as_attribute, strides_of, whole_piece
from ..editing.editor import Editor
from ..framework.hazards import drops_stop_gradient

_LINEAR = MatmulOp | LinearCrossEntropyOp | ScaledMatmulOp


def styled(weight: SSAValue, style: str) -> Placement:
    """`colwise` splits a layer's outputs and `rowwise` its inputs, whichever way round its weight is stored."""
    ndim, is_colwise = spec_of(weight).ndim, style == "colwise"
    if ndim == 1:
        return Shard(0) if is_colwise else REPLICATE
    # Of a tied weight's two layers, take the one whose vocabulary the style splits.
    for user in sorted(readers_of(weight), key=lambda user: isinstance(user, _LINEAR) != is_colwise):
        if isinstance(user, QuantizeOp) or (isinstance(user, CastOp) and _reaches_layer(user)):
            return styled(user.out, style)
        if isinstance(user, _LINEAR | EmbeddingOp) and user.operand_values[1] is weight and ndim == 2:
            return Shard(int(is_colwise != user.flag("transpose_y")))
        if ndim == 4 and isinstance(user, RoutedOp):
            return Shard(2 if is_colwise else 3)
        if ndim == 2 and is_colwise and _reaches_experts(user):
            # It is their bias.
            return Shard(1)
        if ndim == 3 and _reaches_experts(user):
            return Shard(1 if is_colwise != isinstance(user, TransposeOp) else 2)
    raise PirError(f"{style} is for the weights of a linear layer, an embedding or experts", hint="give a shard(d)")


def _reaches_layer(cast: CastOp) -> bool:
    return any(isinstance(user, _LINEAR | EmbeddingOp) or _reaches_experts(user) for user in users_of_op(cast))


def _reaches_experts(op: Op) -> bool:
    is_view = isinstance(op, ReshapeOp | TransposeOp)
    return isinstance(op, RoutedOp) or (is_view and any(map(_reaches_experts, users_of_op(op))))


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


def _packed(weight: SSAValue) -> tuple[list[Op], dict[SSAValue, int]] | None:
    """For a projection that is cut up at once, as that of queries, keys and values: its chain, and its parts."""
    product, *others = readers_of(weight) or [None]
    if others or not isinstance(product, MatmulOp) or product.y is not weight or spec_of(weight).ndim != 2:
        return None
    chain = _chain_from(product)
    packed = chain[-1].results[0]
    parts = _packed_parts(packed) if spec_of(packed).is_known and not chain[-1].stops_gradient(0) else {}
    return None if not parts or any(map(is_overwritten, (*parts, *(op.results[0] for op in chain)))) else (chain, parts)


def _unpack(
    editor: Editor, chain: list[Op], parts: Mapping[SSAValue, int], part_of: Callable[[Term, int, int, int], Term]
) -> None:
    """Makes one product for each part. `part_of` takes a weight or a bias, a dimension, a start and a size."""
    product = cast(MatmulOp, chain[0])
    b, cutters = editor.after(chain[-1]), readers_of(chain[-1].results[0])
    for part, start in parts.items():
        size = spec_of(part).shape[-1]
        piece = part_of(Term(b, product.y), int(not product.transpose_y), start, size)
        y = Term(b, b.matmul(product.x, piece.value, transpose_x=product.transpose_x, transpose_y=product.transpose_y))
        for op in chain[1:]:
            shape = spec_of(op.results[0]).shape[:-1]
            y = y + part_of(Term(b, op.y), 0, start, size) if isinstance(op, AddOp) else y.view(*shape, size)
        replace_uses(part, y.value)
    for op in (*cutters, *reversed(chain)):
        editor.remove(op)


def unpack_projection(editor: Editor, weight: SSAValue, placed: TensorDistAttr) -> None:
    """A tile of a packed weight lies across its parts, so this moves the weight where else the activations would."""

    def moved(whole: Term, dim: int, start: int, size: int) -> Term:
        piece = whole.part(dim, start, size)
        if whole.ndim == 1:
            return piece
        return Term(piece.b, piece.b.raw("dist.reshard", [piece.value], [piece.spec.with_dist(placed)]).results[0])

    if found := _packed(weight):
        _unpack(editor, *found, moved)


def _declare_gates_apart(editor: Editor, weight: SSAValue) -> bool:
    """Experts hold their gate and their up matrix as one. With a dimension for the two, each can be split."""
    view, *others = readers_of(weight) or [None]
    if others or not isinstance(view, ReshapeOp) or spec_of(weight).ndim != 3:
        return False
    shape = spec_of(view.out).shape
    is_read_by_experts = all(isinstance(op, RoutedOp) and op.up is view.out for op in readers_of(view.out))
    op = producer(weight)
    if not is_read_by_experts or len(shape) != 4 or shape[1] == 1 or editor.setter_of(name_of(op)):
        return False
    # The elements keep their order, so the ways in which files hold the weight stay as they are.
    ways = op.attr("stored_as", ()) + as_attribute([whole_piece(name_of(op), spec_of(weight).shape)])
    op.set_attr("stored_as", ways)
    retype(weight, spec_of(weight).with_shape(shape))
    replace_uses(view.out, weight)
    editor.remove(view)
    return True


def declare_parts(block: Block, is_kept: Callable[[str], bool]) -> None:
    """Makes each part of a packed projection a weight of its own, `<name>:<start>`, so that nothing need move."""
    editor = Editor(block)

    def is_free(value: SSAValue) -> bool:
        op = producer(value)
        return (
            is_weight(op)
            and len(readers_of(value)) == 1
            and "stored_as" not in op.attributes
            and not is_kept(name_of(op))
        )

    def declared(whole: Term, dim: int, start: int, size: int) -> Term:
        op, strides = producer(whole.value), strides_of(whole.shape)
        shape = tuple(size if index == dim else n for index, n in enumerate(whole.shape))
        piece = whole_piece(name_of(op), shape)._replace(
            stored_shape=whole.shape, stored_strides=strides, stored_offset=start * strides[dim]
        )
        ways = ([piece._replace(key=key)] for key in (name_of(op), *op.attr("aliases", ())))
        attrs = op.attributes | {
            "parameter_name": f"{name_of(op)}:{start}",
            "aliases": None,
            "stored_as": as_attribute(*ways),
        }
        return Term(whole.b, editor.before(op).raw(op.name, [], [whole.spec.with_shape(shape)], attrs).results[0])

    for weight in (op.results[0] for op in editor.ops if is_weight(op) and op not in editor.removed):
        if not is_kept(name_of(producer(weight))) and _declare_gates_apart(editor, weight):
            continue
        chain, parts = _packed(weight) or ([], {})
        owners = [weight, *(op.y for op in chain if isinstance(op, AddOp))]
        ends = sorted((start, start + spec_of(part).shape[-1]) for part, start in parts.items())
        bounds = [0, *(end for _, end in ends)]
        is_exact = (
            parts and ends == list(itertools.pairwise(bounds)) and bounds[-1] == spec_of(chain[0].results[0]).shape[-1]
        )
        if is_exact and all(map(is_free, owners)) and not any(editor.setter_of(name_of(producer(v))) for v in owners):
            _unpack(editor, chain, parts, declared)
            for value in owners:
                editor.remove(producer(value))
    editor.finish()
