"""`aten`'s products, norms and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.diagnostics import require
from ...core.sizes import Size
from ...dialects.opdef.terms import Term
from ...dialects.pd_op.attention import attention
from ...dialects.pd_op.normalization import batch_normalized
from .movement import searchsorted
from .table import Out, converts

_BAG_MEAN, _BAG_MAX = 1, 2

converts("mm", "bmm", "matmul")(lambda o, x, y: x.matmul(y))
converts("_softmax")(lambda o, x, dim: o.term(x).softmax(axis=dim))
converts("_log_softmax")(lambda o, x, dim: o.term(x).log_softmax(axis=dim))


@converts("linear")
def linear(o: Out, x: Term, weight: Term, bias: Term | None) -> Term:
    product = x.matmul(weight, transpose_y=True)
    return product + bias if bias else product


@converts("bilinear")
def bilinear(o: Out, x: Term, y: Term, weight: Term, bias: Term | None) -> Term:
    outputs, left, right = weight.shape
    halves = x.matmul(weight.permuted(1, 0, 2).view(left, outputs * right)).view(*o.spec.shape, right)
    product = halves.matmul(y.view(*y.shape, 1)).view(*o.spec.shape)
    return product + bias if bias else product


@converts("_safe_softmax")
def safe_softmax(o: Out, x: Term, dim: int) -> Term:
    is_blind = x.equal(x.like(-math.inf)).all(axis=[dim], keepdim=True)
    return is_blind.choose(0, o.term(is_blind.choose(0, x)).softmax(axis=dim))


@converts("addmm", "baddbmm")
def addmm(o: Out, bias: Term, x: Term, y: Term, beta: float, alpha: float) -> Term:
    product = x.matmul(y) if alpha == 1 else x.matmul(y).scale(float(alpha))
    return product + (bias if beta == 1 else bias.scale(float(beta))) if beta else product


@converts("_grouped_mm", "grouped_mm_fallback")
def grouped_product(o: Out, x: Term, weights: Term, ends: Term | None, bias: Term | None = None) -> Term:
    """Each expert multiplies all rows, and keeps its own."""
    require((x.ndim, weights.ndim) == (2, 3) and ends and not bias, "it is supported for rows sorted by expert")
    assert ends
    rows, ends = o.counted(x.shape[0]), ends.to("int64").view(-1, 1)
    is_before = (rows < ends).to("int64")
    is_own = is_before.cumsum(0).equal(rows.like(1)).logical_and(rows < ends)
    return is_own.view(*is_own.shape, 1).choose(x.view(1, *x.shape).matmul(weights), 0).sum([0])


@converts("embedding")
def embedding(o: Out, weight: Term, ids: Term, padding: int, scales_by_frequency: bool) -> Term:
    """Unlike Paddle's, the padding row is read as it is. It only gets no gradient."""
    require(not scales_by_frequency, "it scales the gradient by frequency")
    rows = ids.embedding(weight)
    return rows if padding < 0 else ids.equal(ids.like(padding)).view(*ids.shape, 1).choose(rows.detached(), rows)


@converts("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    o: Out,
    weight: Term,
    ids: Term,
    starts: Term,
    scales_by_frequency: bool,
    mode: int,
    _sparse: bool,
    shares: Term | None,
    _has_end: bool,
    padding: int,
) -> list[Term]:
    require(mode != _BAG_MAX, "it is supported for sums and means")
    rows = embedding(o, weight, ids, -1, scales_by_frequency)
    bags = searchsorted(o, starts, o.counted(ids.shape[0]), False, right=True, side=None) - 1
    # Ids beyond the last bag's end belong to none.
    counts = ids.not_equal(ids.like(padding)).logical_and(bags < o.spec.shape[0])
    bags, ones = counts.choose(bags, 0), counts.to(rows.dtype).view(-1, 1)

    def summed(x: Term) -> Term:
        zeros = Out(o.b, o.spec.with_shape([o.spec.shape[0], x.shape[1]])).filled(0)
        return zeros.put_along_axis(bags.view(-1, 1).broadcast(x.shape), x, axis=0, reduce="add")

    total = summed(counts.view(-1, 1).choose(rows * shares.view(-1, 1) if shares else rows, 0))
    return [total / summed(ones).maximum(ones.like(1)) if mode == _BAG_MEAN else total]


@converts("native_dropout")
def dropout(o: Out, x: Term, p: float, trains: bool | None) -> list[Term]:
    return [x, o.filled(1)] if trains is False or not p else x.dropout(None, p, mode="upscale_in_train")


@converts("layer_norm")
def layer_norm(o: Out, x: Term, shape: Sequence[int], scale: Term | None, bias: Term | None, epsilon: float) -> Term:
    flat = (part and part.view(-1) for part in (scale, bias))
    return x.layer_norm(*flat, epsilon=epsilon, begin_norm_axis=x.ndim - len(shape))[0]


@converts("native_group_norm")
def group_norm(
    o: Out, x: Term, scale: Term | None, bias: Term | None, _n: int, _c: int, _size: int, groups: int, epsilon: float
) -> list[Term]:
    return [x.raw("group_norm", [x, scale, bias], [o.spec], epsilon=epsilon, groups=groups, data_format="NCHW")]


@converts("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    o: Out, x: Term, scale: Term | None, bias: Term | None, mean: Term, variance: Term, _: float, epsilon: float
) -> list[Term]:
    return [batch_normalized(x, scale, bias, 1, epsilon, (mean, variance))[0]]


@converts("_native_batch_norm_legit.no_stats")
def unkept_batch_norm(
    o: Out, x: Term, scale: Term | None, bias: Term | None, _trains: bool, _: float, epsilon: float
) -> list[Term]:
    return [batch_normalized(x, scale, bias, 1, epsilon)[0]]


def _unbiasing(variance: Term, count: int) -> Term | float:
    if isinstance(count, Size):
        return variance.like(count) / (count - 1)
    return count / max(count - 1, 1)


@converts("_native_batch_norm_legit_functional")
def batch_norm(
    o: Out,
    x: Term,
    scale: Term | None,
    bias: Term | None,
    old_mean: Term,
    old_variance: Term,
    trains: bool,
    momentum: float,
    epsilon: float,
) -> list[Term | None]:
    require(trains, "it updates its statistics without training")
    (y, mean, variance), count = batch_normalized(x, scale, bias, 1, epsilon), x.spec.size // x.shape[1]
    # The running variance is the unbiased one.
    pairs = ((old_mean, mean), (old_variance, variance * _unbiasing(variance, count)))
    running = [old.to(new.dtype) * (1 - momentum) + new.detached() * momentum for old, new in pairs]
    return [y, None, None, *running]


@converts("scaled_dot_product_attention")
def scaled_dot_product(
    o: Out,
    q: Term,
    k: Term,
    v: Term,
    mask: Term | None,
    p: float,
    is_causal: bool,
    scale: float | None,
    has_groups: bool,
) -> Term:
    lead = o.spec.shape[:-2]

    def folded(x: Term, is_mask: bool = False) -> Term:
        """With one dimension for the batch, and one for the heads."""
        x = x.view(*[1] * (len(lead) + 2 - x.ndim), *x.shape)
        if len(lead) < 2:
            x = x if is_mask else x.broadcast([*lead, *x.shape[-2:]])
            return x.view(-1, 1, *x.shape[-2:])
        is_shared = is_mask and set(x.shape[:-3]) == {1}
        x = x if is_shared else x.broadcast([*lead[:-1], *x.shape[-3:]])
        return x.view(-1, *x.shape[-3:])

    if has_groups and len(lead) == 1:
        q, k, v = (x.view(1, *x.shape) for x in (q, k, v))
        lead = (1, *lead)
    q = q.broadcast([*lead, *q.shape[-2:]])
    # PyTorch lines the first query up with the first key.
    offset = 0 if is_causal and q.shape[-2] != k.shape[-2] else None
    attrs = {"dropout": p, "causal": is_causal, "query_offset": offset}
    return attention(folded(q), folded(k), folded(v), mask and folded(mask, True), scale, **attrs).view(*o.spec.shape)


@converts("rms_norm")
def rms_norm(o: Out, x: Term, shape: Sequence[int], scale: Term | None, epsilon: float | None) -> Term:
    rounding = 2.0 ** (-52 if x.dtype == "float64" else -23)
    return x.rms_norm(scale, normalized_shape=shape, epsilon=rounding if epsilon is None else epsilon)[0]
