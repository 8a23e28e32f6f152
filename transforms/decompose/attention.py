"""The relatives of `flash_attn`."""

from __future__ import annotations

import math

from ...core.diagnostics import require
from ...dialects.opdef.terms import Term
from .indexing import repeat_interleave
from .table import decomposition


def _positions(like: Term, count: int) -> Term:
    return Term(like.b, like.b.arange(0, count, 1, dtype="int64"))


@decomposition("flash_attn_qkvpacked")
def packed(qkv: Term, seed: Term | None, mask: Term | None, *, dropout: float, causal: bool, is_test: bool) -> Term:
    batch, length, parts, *heads = qkv.shape
    require(parts == 3, "its heads are grouped")
    q, k, v = (qkv.part(2, index, 1).view(batch, length, *heads) for index in range(3))
    return q.flash_attn(k, v, seed, mask, dropout=dropout, causal=causal, is_test=is_test)[0]


@decomposition("flash_attn_v3")
def third_version(
    q: Term,
    k: Term,
    v: Term,
    *quantized: Term | None,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
) -> Term:
    require(not any(quantized) and not softcap, "it is quantized or caps its scores")
    windows = {"window_size_left": window_size_left, "window_size_right": window_size_right}
    return q.flash_attn(k, v, causal=is_causal, softmax_scale=softmax_scale, **windows)[0]


@decomposition("memory_efficient_attention")
def memory_efficient(
    q: Term,
    k: Term,
    v: Term,
    bias: Term | None,
    *lengths: Term | None,
    causal: bool,
    dropout_p: float,
    scale: float,
    is_test: bool,
) -> Term:
    require(not any(lengths[:4]), "its sequences differ in length")
    attrs = {"dropout": dropout_p, "is_test": is_test, "softmax_scale": None if scale < 0 else scale}
    # Here the first query lines up with the first key.
    return q.flash_attn(k, v, None, bias, causal=causal, query_offset=None if q.shape == k.shape else 0, **attrs)[0]


@decomposition("flashmask_attention")
def column_masked(
    q: Term, k: Term, v: Term, bounds: Term, seed: Term | None, *, dropout: float, causal: bool, is_test: bool
) -> Term:
    """For each key, `bounds` gives the rows that are hidden below the diagonal and, unless `causal`, above it."""
    (batch, groups, keys, count), rows = bounds.shape, _positions(q, q.shape[1]).view(-1, 1)
    require(count in ((1, 2) if causal else (2, 4)), f"it has {count} bounds for each key")
    above = [rows < bounds.part(3, index, 1).to("int64").view(batch, groups, 1, keys) for index in range(count)]
    if count == 1 or (count == 2 and not causal):
        is_seen = above[0] if causal else above[0].logical_and(above[1].logical_not())
    else:
        ranges = [start.logical_or(end.logical_not()) for start, end in zip(above[::2], above[1::2])]
        is_seen = ranges[0] if causal else ranges[0].logical_and(ranges[1])
    is_seen = repeat_interleave(is_seen, repeats=q.shape[2] // groups, axis=1) if groups > 1 else is_seen
    return q.flash_attn(k, v, seed, is_seen, dropout=dropout, causal=causal, is_test=is_test)[0]


@decomposition("flash_attn_unpadded")
def unpadded(
    q: Term,
    k: Term,
    v: Term,
    q_starts: Term,
    k_starts: Term,
    seed: Term | None,
    mask: Term | None,
    *_longest: Term | None,
    scale: float,
    dropout: float,
    causal: bool,
    is_test: bool,
) -> Term:
    """Sequences lie end to end. In each, the last query lines up with the last key."""
    require(mask is None, "it has a mask")

    def places(x: Term, starts: Term) -> tuple[Term, Term]:
        ends, positions = starts.to("int64").part(0, 1, starts.shape[0] - 1), _positions(x, x.shape[0])
        sequence = (positions.view(-1, 1) < ends).logical_not().to("int64").sum([1])
        return sequence, ends.gather(sequence.minimum(sequence.like(ends.shape[0] - 1)), 0) - positions

    (q_sequence, q_left), (k_sequence, k_left) = places(q, q_starts), places(k, k_starts)
    is_seen = q_sequence.view(-1, 1).equal(k_sequence)
    is_seen = is_seen.logical_and(q_left.view(-1, 1).less_equal(k_left)) if causal else is_seen
    operands = [x.view(1, *x.shape) for x in (q, k, v)]
    attrs = {"dropout": dropout, "is_test": is_test, "softmax_scale": scale}
    out = q.call("flash_attn", *operands, seed, is_seen.view(1, 1, *is_seen.shape), **attrs)[0]
    return out.view(*out.shape[1:])


@decomposition("fused_softmax_mask", widens=True)
def masked_softmax(x: Term, mask: Term) -> Term:
    return (x + mask.detached()).softmax(axis=-1)


@decomposition("fused_softmax_mask_upper_triangle", widens=True)
def causal_softmax(x: Term) -> Term:
    is_later = _positions(x, x.shape[-2]).view(-1, 1) < _positions(x, x.shape[-1])
    return is_later.choose(-math.inf, x).softmax(axis=-1)
