"""Identities of single-device ops, in the forms that ranks can compute on tiles.

The proof adds each to the source, beside the op that it is about. The tests check them on numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op
from ...dialects.opdef.schema import Call, NotConstant
from ...dialects.opdef.terms import Term
from ...dialects.pd_op.embedding import NO_PADDING
from ...dialects.pd_op.reduction import reduced_axes

Lemma = Callable[..., Sequence[Term]]
LEMMAS: dict[str, Lemma] = {}


def lemma(*names: str) -> Callable[[Lemma], Lemma]:
    """The function takes the op's call and its operands, and returns a term for each result, or none."""

    def register(function: Lemma) -> Lemma:
        LEMMAS.update({f"pd_op.{name}": function for name in names})
        return function

    return register


def _total(x: Term, axis: int) -> Term:
    return x.sum([axis], keepdim=True)


def _zeros(x: Term) -> Term:
    return x.full_like(0.0, dtype=x.dtype)


@lemma("softmax", "log_softmax")
def _softmax(c: Call, x: Term) -> list[Term]:
    if not x.ndim:
        return []
    shifted = x - x.max([c.axis], keepdim=True)
    total = _total(shifted.exp(), c.axis)
    return [shifted.exp() / total if c.definition.short_name == "softmax" else shifted - total.log()]


@lemma("matmul_grad")
def _input_gradient(c: Call, x: Term, y: Term, grad: Term) -> list[Term]:
    is_linear_layer = y.ndim == 2 <= x.ndim and not c.transpose_x
    return [grad.matmul(y, transpose_y=not c.transpose_y)] if is_linear_layer else []


@lemma("softmax_grad")
def _softmax_grad(c: Call, out: Term, grad: Term) -> list[Term]:
    return [out * (grad - _total(out * grad, c.axis))] if out.ndim else []


@lemma("log_softmax_grad")
def _log_softmax_grad(c: Call, out: Term, grad: Term) -> list[Term]:
    return [grad - out.exp() * _total(grad, c.axis)] if out.ndim else []


def _is_labelled(label: Term, scores: Term, axis: int) -> Term:
    classes = label.call("arange", 0, scores.shape[axis], 1, dtype="int64").along(axis, scores.ndim)
    return label.to("int64").equal(classes)


def _unless_ignored(c: Call, label: Term, x: Term) -> Term:
    return label.not_equal(label.like(c.ignore_index)).choose(x, _zeros(x))


@lemma("cross_entropy_with_softmax")
def _cross_entropy(c: Call, x: Term, label: Term) -> list[Term]:
    if not c.use_softmax:
        return []
    axis = c.axis % x.ndim
    shifted = x - x.max([axis], keepdim=True)
    total = _total(shifted.exp(), axis)
    if c.soft_label:
        label = label.to(x.dtype)
        return [shifted.exp() / total, total.log() * _total(label, axis) - _total(label * shifted, axis)]
    picked = _total(_is_labelled(label, x, axis).choose(shifted, _zeros(shifted)), axis)
    return [shifted.exp() / total, _unless_ignored(c, label, total.log() - picked)]


@lemma("cross_entropy_with_softmax_grad")
def _cross_entropy_grad(c: Call, label: Term, softmax: Term, grad: Term) -> list[Term]:
    if c.soft_label or not c.use_softmax:
        return []
    error = softmax - _is_labelled(label, softmax, c.axis).to(softmax.dtype)
    return [error * _unless_ignored(c, label, grad.to(softmax.dtype))]


@lemma("max_grad", "min_grad")
def _extreme_grad(c: Call, x: Term, out: Term, grad: Term) -> list[Term]:
    axes = reduced_axes(x.ndim, c.axis, c.reduce_all)
    chosen = x.equal(x.sum_grad(out, axes, keepdim=c.keepdim)).to(x.dtype)
    return [chosen * x.sum_grad(grad / chosen.sum(axes, keepdim=c.keepdim), axes, keepdim=c.keepdim)]


@lemma("embedding")
def _embedding(c: Call, ids: Term, weight: Term) -> list[Term]:
    if c.padding_idx == NO_PADDING:
        return [weight.c_embedding(ids)]
    is_padding = ids.equal(ids.like(c.padding_idx))
    rows = weight.c_embedding(is_padding.choose(_zeros(ids), ids))
    return [is_padding.unsqueeze([-1]).choose(_zeros(rows), rows)]


@lemma("embedding_grad")
def _embedding_grad(c: Call, ids: Term, weight: Term, grad: Term) -> list[Term]:
    if c.padding_idx != NO_PADDING:
        ids = ids.equal(ids.like(c.padding_idx)).choose(ids.full_like(weight.shape[0], dtype=ids.dtype), ids)
    return [weight.c_embedding_grad(ids, grad, results=[c.weight_grad])]


def emit_lemma(b: Emitter, op: Op) -> list[SSAValue]:
    ports = zip(op.definition.operands, op.operand_values)
    operands = [Term(b, value) for port, value in ports if not port.is_setting]
    try:
        return [term.value for term in LEMMAS[op.name](call_of(op), *operands)]
    except NotConstant:
        return []
