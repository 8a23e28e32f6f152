"""`aten`'s losses, where PyTorch's decomposition is slow or has other gradients than its kernel."""

from __future__ import annotations

import math

from ...dialects.dist.tensors import wide
from ...dialects.opdef.terms import Term
from .table import Out, converts, widened, with_slopes

_NONE, _MEAN = 0, 1


def _reduced(o: Out, losses: Term, reduction: int) -> Term:
    return (
        losses.view(*o.spec.shape) if reduction == _NONE else losses.mean([]) if reduction == _MEAN else losses.sum([])
    )


@converts("cross_entropy_loss")
def cross_entropy(
    o: Out, x: Term, target: Term, weight: Term | None, reduction: int, ignored: int, smoothing: float
) -> Term:
    axis = min(x.ndim - 1, 1)
    classes, rows = x.shape[axis], [size for dim, size in enumerate(x.shape) if dim != axis]

    def weighed(logs: Term) -> Term:
        return logs * weight.along(axis, x.ndim) if weight else logs

    if target.spec.is_float:
        soft = target * (1 - smoothing) + smoothing / classes
        losses, total = -weighed(x.log_softmax(axis=axis) * soft).sum([axis]), x.like(math.prod(rows))
    else:
        column, counts = target.view(*x.shape[:axis], 1, *x.shape[axis + 1 :]), target.not_equal(target.like(ignored))
        losses, shares = (
            x.cross_entropy_with_softmax(column, ignore_index=ignored, axis=axis)[1].view(*rows),
            counts.to(x.dtype),
        )
        if weight:
            shares = shares * weight.gather(counts.choose(target, 0).view(-1), 0).view(*rows)
            losses = losses * shares
        if smoothing:
            spread = counts.choose(-weighed(x.log_softmax(axis=axis)).sum([axis]), 0)
            losses = losses * (1 - smoothing) + spread * (smoothing / classes)
        total = shares.to(wide(x.dtype)).sum([])
    if reduction == _NONE:
        return losses
    summed = losses.to(wide(x.dtype)).sum([])
    return summed / total.to(summed.dtype) if reduction == _MEAN else summed


@converts("binary_cross_entropy")
@widened
def binary_cross_entropy(o: Out, x: Term, target: Term, weight: Term | None, reduction: int) -> Term:
    """A logarithm is at least -100, and the gradient's divisor at least 1e-12."""
    yes, no, floor = x.log(), (-x).log1p(), x.like(-100)
    losses = (target - 1) * no.maximum(floor) - target * yes.maximum(floor)
    losses = with_slopes(losses, (x, (x - target) / ((1 - x) * x).maximum(x.like(1e-12))), (target, no - yes))
    return _reduced(o, losses * weight if weight else losses, reduction)


@converts("nll_loss_forward", "nll_loss2d_forward")
@widened
def nll_loss(o: Out, x: Term, target: Term, weight: Term | None, reduction: int, ignored: int) -> list[Term]:
    axis, counts = min(x.ndim - 1, 1), target.not_equal(target.like(ignored))
    classes, shares = counts.choose(target, 0), counts.to(x.dtype)
    losses = -x.take_along_axis(classes.view(*x.shape[:axis], 1, *x.shape[axis + 1 :]), axis=axis).view(*target.shape)
    if weight:
        shares = counts.choose(weight.gather(classes.view(target.spec.size), 0).view(*target.shape), 0)
        losses = losses * shares
    losses, total = counts.choose(losses, 0), shares.sum([])
    return [losses.sum([]) / total if reduction == _MEAN else _reduced(o, losses, reduction), total]
