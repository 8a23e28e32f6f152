"""Paddle's cross entropies over classes that are split. In a whole program they are ordinary ones."""

from __future__ import annotations

from typing import Any

from ...core.diagnostics import require
from ...dialects.opdef.operation import Op, ops_of
from ...dialects.opdef.terms import Term
from ...dialects.pir.module import meshes_in
from .table import decomposition


def _require_all_classes(op: Op) -> None:
    """In one rank's program, the op has only that rank's classes."""
    is_whole = op.attr("nranks", 1) <= 1 or (op.parent is not None and meshes_in(ops_of(op.parent)))
    require(is_whole, "it has only its own rank's classes")


def _as_column(x: Term, scores: Term) -> Term:
    return x.view(*scores.shape[:-1], 1)


@decomposition("c_softmax_with_cross_entropy_grad")
def cross_entropy_grad(softmax: Term, label: Term, loss_grad: Term, *, op: Op, ignore_index: int, **_: Any) -> Term:
    """Unlike its forward op, it needs no collective."""
    _require_all_classes(op)
    label = _as_column(label, softmax)
    return label.cross_entropy_with_softmax_grad(softmax, _as_column(loss_grad, softmax), ignore_index=ignore_index)


def _weighted_labels(scores: Term, label: Term, weight: Term, ignore_index: int) -> list[Term]:
    """For each of a row's labels, its weight at its class and zeros at the others."""
    classes = label.call("arange", 0, scores.shape[-1], 1, dtype="int64")
    weight = label.equal(label.like(ignore_index)).choose(0, weight)
    found: list[Term] = []
    for index in range(label.shape[-1]):
        is_labelled = label.part(-1, index, 1).to("int64").equal(classes)
        found.append(is_labelled.choose(weight.part(-1, index, 1), 0))
    return found


@decomposition("c_softmax_with_multi_label_cross_entropy", widens=True)
def multi_label(logits: Term, label: Term, weight: Term, *, op: Op, ignore_index: int, **attrs: Any) -> list[Term]:
    _require_all_classes(op)
    logs = logits.log_softmax(axis=-1)
    targets = _weighted_labels(logits, label, weight.detached(), ignore_index)
    losses = [-target.equal(target.like(0)).choose(0, target * logs).sum([-1], keepdim=True) for target in targets]
    if attrs["sum_multi_label_loss"]:
        return [logs.exp(), logs.call("add_n", losses)]
    return [logs.exp(), logs.call("concat", losses, logits.ndim - 1)]


@decomposition("c_softmax_with_multi_label_cross_entropy_grad", widens=True)
def multi_label_grad(
    softmax: Term, label: Term, weight: Term, loss_grad: Term, *, op: Op, ignore_index: int, **_: Any
) -> Term:
    """Paddle's kernel takes a row's weights to add up to 1, and reads the gradient of its first loss alone."""
    _require_all_classes(op)
    target = softmax.call("add_n", _weighted_labels(softmax, label, weight, ignore_index))
    return (softmax - target) * loss_grad.part(-1, 0, 1)
