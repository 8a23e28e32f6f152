"""Norms, normalisations and losses. Each reduces over the whole tensor, however that is split."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.diagnostics import require
from ...dialects.dist.tensors import Spec, wide
from ...dialects.opdef.operation import producer
from ...dialects.opdef.terms import Term
from ...dialects.pd_op.normalization import batch_normalized
from .table import decomposition


def _axes(x: Term, axis: Sequence[int], reduce_all: bool = False) -> list[int]:
    return list(range(x.ndim) if reduce_all or not axis else axis)


def _root(total: Term, power: float) -> Term:
    """Its gradient at 0 is 0, as Paddle's is."""
    is_zero = total.equal(total.like(0))
    safe = is_zero.choose(1, total)
    return is_zero.choose(0, safe.sqrt() if power == 2 else safe.pow(y=1 / power))


@decomposition("logsumexp", widens=True)
def logsumexp(x: Term, *, axis: Sequence[int], reduce_all: bool, results: Sequence[Spec]) -> Term:
    axes = _axes(x, axis, reduce_all)
    top = x.detached().max(axes, keepdim=True)
    top = top.isfinite().choose(top, 0)
    return ((x - top).exp().sum(axes, keepdim=True).log() + top).view(*results[0].shape)


@decomposition("p_norm", widens=True)
def p_norm(x: Term, *, porder: float, axis: int, asvector: bool, results: Sequence[Spec]) -> Term:
    axes = _axes(x, [axis], asvector)
    if porder == 0:
        norm = x.not_equal(x.like(0)).to(x.dtype).sum(axes)
    elif math.isinf(porder):
        norm = x.abs().max(axes) if porder > 0 else x.abs().min(axes)
    else:
        norm = _root((x.square() if porder == 2 else x.abs().pow(y=porder)).sum(axes), porder)
    return norm.view(*results[0].shape)


@decomposition("dist", widens=True)
def dist(x: Term, y: Term, *, p: float, results: Sequence[Spec]) -> Term:
    return p_norm(x - y, porder=p, axis=0, asvector=True, results=results)


@decomposition("frobenius_norm", widens=True)
def frobenius_norm(x: Term, axis: Term, *, reduce_all: bool, results: Sequence[Spec]) -> Term:
    return _root(x.square().sum(_axes(x, axis.known(), reduce_all)), 2).view(*results[0].shape)


@decomposition("amax")
def amax(x: Term, *, axis: Sequence[int], keepdim: bool) -> Term:
    return x.max(list(axis), keepdim=keepdim)


@decomposition("amin")
def amin(x: Term, *, axis: Sequence[int], keepdim: bool) -> Term:
    return x.min(list(axis), keepdim=keepdim)


def _moments(x: Term, axes: Sequence[int]) -> tuple[Term, Term]:
    mean = x.mean(list(axes), keepdim=True)
    return mean, (x - mean).square().mean(list(axes), keepdim=True)


def _affine(x: Term, scale: Term | None, bias: Term | None, axis: int) -> Term:
    x = x * scale.along(axis, x.ndim) if scale else x
    return x + bias.along(axis, x.ndim) if bias else x


@decomposition("batch_norm", "batch_norm_", "sync_batch_norm_")
def batch_norm(
    x: Term,
    running_mean: Term,
    running_variance: Term,
    scale: Term | None,
    bias: Term | None,
    *,
    is_test: bool,
    momentum: float,
    epsilon: float,
    data_format: str,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> list[Term]:
    axis = 1 if data_format.startswith("NC") else x.ndim - 1
    if use_global_stats or (is_test and not trainable_statistics):
        y = batch_normalized(x, scale, bias, axis, epsilon, (running_mean, running_variance))[0]
    else:
        y, mean, variance = batch_normalized(x, scale, bias, axis, epsilon)
        for running, batch in ((running_mean, mean), (running_variance, variance)):
            require(producer(running.value).definition.declares, "its statistics are not float32 variables")
            (running * momentum + batch.detached().to(running.dtype) * (1 - momentum)).assign_out_(running)
    return [y, running_mean, running_variance]


@decomposition("group_norm", widens=True)
def group_norm(
    x: Term, scale: Term | None, bias: Term | None, *, epsilon: float, groups: int, data_format: str
) -> Term:
    is_first = data_format.startswith("NC")
    grouped = x.view(x.shape[0], groups, -1) if is_first else x.view(x.shape[0], -1, groups, x.shape[-1] // groups)
    mean, variance = _moments(grouped, [2] if is_first else [1, 3])
    return _affine(((grouped - mean) * (variance + epsilon).rsqrt()).view(*x.shape), scale, bias, 1 if is_first else -1)


@decomposition("instance_norm", widens=True)
def instance_norm(x: Term, scale: Term | None, bias: Term | None, *, epsilon: float) -> Term:
    return group_norm(x, scale, bias, epsilon=epsilon, groups=x.shape[1], data_format="NCHW")


def _reduced(loss: Term, reduction: str) -> Term:
    require(reduction in ("none", "sum", "mean", "batchmean"), f"the reduction '{reduction}' is unknown")
    if reduction == "batchmean":
        return loss.sum([]) / loss.shape[0]
    return loss if reduction == "none" else loss.call(reduction, loss, [])


@decomposition("kldiv_loss", widens=True)
def kldiv_loss(x: Term, label: Term, *, reduction: str, log_target: bool) -> Term:
    label = label.detached()
    loss = (
        label.exp() * (label - x)
        if log_target
        else (label > 0).choose(label * ((label > 0).choose(label, 1).log() - x), 0)
    )
    return _reduced(loss, reduction)


@decomposition("sigmoid_cross_entropy_with_logits", widens=True)
def sigmoid_cross_entropy(x: Term, label: Term, weight: Term | None, *, normalize: bool, ignore_index: int) -> Term:
    require(weight is None, "it has a pos_weight")
    label, is_positive = label.detached(), x > 0
    counts = label.not_equal(label.like(ignore_index))
    loss = counts.choose(is_positive.choose(x, 0) - x * label + is_positive.choose(-x, x).exp().log1p(), 0)
    return loss / counts.to(x.dtype).sum([]).maximum(x.like(1e-5)) if normalize else loss


@decomposition("bce_loss", widens=True)
def bce_loss(x: Term, label: Term) -> Term:
    """As in Paddle, a logarithm is at least -100."""
    logs = [(p > 0).choose((p > 0).choose(p, 1).log().maximum(x.like(-100)), -100) for p in (x, 1 - x)]
    return -(label.detached() * logs[0] + (1 - label.detached()) * logs[1])


@decomposition("log_loss", widens=True)
def log_loss(x: Term, label: Term, *, epsilon: float) -> Term:
    return -(label.detached() * (x + epsilon).log() + (1 - label.detached()) * (1 - x + epsilon).log())


@decomposition("huber_loss", widens=True)
def huber_loss(x: Term, label: Term, *, delta: float) -> list[Term]:
    residual = label - x
    return [(residual.abs() > delta).choose((residual.abs() - delta / 2) * delta, residual.square() / 2), residual]


@decomposition("nll_loss", widens=True)
def nll_loss(x: Term, label: Term, weight: Term | None, *, ignore_index: int, reduction: str) -> Term:
    counts = label.not_equal(label.like(ignore_index))
    label = counts.choose(label, 0)
    weights = counts.to(x.dtype) * (weight.detached().gather(label.view(-1), 0).view(*label.shape) if weight else 1)
    picked = x.take_along_axis(label.view(label.shape[0], 1, *label.shape[1:]), axis=1).view(*label.shape)
    loss = counts.choose(-picked * weights, 0)
    if reduction != "mean":
        return _reduced(loss, reduction)
    total = weights.sum([])
    return loss.sum([]) / total.equal(total.like(0)).choose(1, total)


@decomposition("label_smooth", widens=True)
def label_smooth(label: Term, prior: Term | None, *, epsilon: float) -> Term:
    return label * (1 - epsilon) + (prior.view(-1) * epsilon if prior else epsilon / label.shape[-1])


decomposition("mean_all")(lambda x: x.mean([]))


def _shared_by_ties(x: Term, middle: Term) -> Term:
    """`middle`, whose gradient goes evenly to all elements of its row that equal it."""
    is_tied = x.equal(middle).logical_and(x.isfinite())
    count = is_tied.to(x.dtype).sum([-1], keepdim=True).maximum(x.like(1))
    return middle.detached() + is_tied.choose((x - x.detached()) / count, 0).sum([-1], keepdim=True)


@decomposition("median", widens=True)
def median(x: Term, *, axis: Sequence[int], mode: str, results: Sequence[Spec]) -> list[Term | None]:
    """A row with a NaN gives its first one. Ties share the gradient, except along an axis with `mode` min."""
    require(
        len(axis) < 2 and mode in ("avg", "min") and x.spec.size, "it has several axes, another mode or no elements"
    )
    last = axis[0] % x.ndim if axis and x.ndim else None
    rows = x.view(-1) if last is None else x.permuted(*(dim for dim in range(x.ndim) if dim != last), last)
    order, count = rows.detached().argsort(axis=-1, stable=True)[1], rows.shape[-1]
    places = [order.part(-1, (count - 1) // 2, 1), order.part(-1, count // 2, 1)]
    if x.spec.is_float:
        first_nan = rows.isnan().to("int32").argmax(-1, keepdims=True)
        places = [rows.isnan().any(axis=[-1], keepdim=True).choose(first_nan, place) for place in places]
    low, high = (rows.take_along_axis(place, axis=rows.ndim - 1) for place in places)
    if x.spec.is_float and (mode == "avg" or last is None):
        is_single = low.equal(high) if mode == "avg" else low.equal(low)
        low = is_single.choose(_shared_by_ties(rows, low), low / 2 + high / 2)
    return [low.view(*results[0].shape), places[0].view(*results[0].shape) if mode == "min" else None]


@decomposition("var", widens=True)
def variance(x: Term, *, axis: Sequence[int], unbiased: bool, correction: float, results: Sequence[Spec]) -> Term:
    """`correction` already says what `unbiased` does."""
    axes = _axes(x, axis)
    squares = (x - x.mean(axes, keepdim=True)).square().sum(axes)
    count = x.like(math.prod(x.shape[dim] for dim in axes))
    return (squares / (count - correction).maximum(x.like(0))).view(*results[0].shape)


@decomposition("std", widens=True)
def deviation(x: Term, *, axis: Sequence[int], unbiased: bool, correction: float, results: Sequence[Spec]) -> Term:
    return _root(variance(x, axis=axis, unbiased=unbiased, correction=correction, results=results), 2)


@decomposition("nansum", widens=True)
def nansum(x: Term, *, axis: Sequence[int], results: Sequence[Spec]) -> Term:
    if x.spec.is_float:
        x = x.isnan().choose(0, x)
    return x.to(wide(results[0].dtype)).sum(_axes(x, axis)).view(*results[0].shape)
