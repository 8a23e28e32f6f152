"""Attention, a block of queries at a time, so that its memory is linear in the sequence."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.diagnostics import require
from ...dialects.pd_op.attention import first_position, reach
from ..dispatch import kernel
from ..dtypes import Array
from ..random import Random
from .elementwise import Results
from .normalization import softmax_grad

_BLOCK = 256


@dataclass
class _Scores:
    """Queries are [batch, group, head in the group, sequence, width]. Keys have one head in each group."""

    q: Array
    k: Array
    mask: Array | None
    scale: float
    first: int
    reach: tuple[float, float]
    soft_cap: float | None
    mask_value: float | None
    dropout: float
    random: Random
    sinks: Array | None

    def blocks(self) -> Iterator[tuple[slice, Array, Array, Array | float, Array | float]]:
        """The rows, their probabilities, their log-sum-exp, dropout's factors, and the slope of the scores."""
        for start in range(0, self.q.shape[3], _BLOCK):
            rows = slice(start, min(start + _BLOCK, self.q.shape[3]))
            scores, slope = self.q[..., rows, :] @ self.k.swapaxes(-1, -2) * self.scale, self.scale
            if self.soft_cap:
                bent = np.tanh(scores / self.soft_cap)
                scores, slope = bent * self.soft_cap, (1 - bent**2) * self.scale
            scores = self._masked(scores, rows)
            top = scores.max(-1, keepdims=True, initial=-np.inf)
            weights = np.exp(scores - np.where(top == -np.inf, 0, top))
            total = weights.sum(-1, keepdims=True)
            weights /= np.where(total == 0, 1, total)
            log_sum = top + np.log(total)
            if self.sinks is not None:
                weights /= 1 + np.exp(self.sinks[..., rows, :] - log_sum)
            yield rows, weights, log_sum, self._kept(scores, start), slope

    def _masked(self, scores: Array, rows: slice) -> Array:
        places = np.arange(self.first + rows.start, self.first + rows.stop)
        ahead = np.arange(scores.shape[-1]) - places[:, None]
        is_seen = (-self.reach[0] <= ahead) & (ahead <= self.reach[1])
        if self.mask is not None and self.mask.dtype.kind in "iu":
            segments = _by_head(self.mask, 1)
            is_seen = is_seen & (segments[..., :1, : scores.shape[-1]] == segments[..., -1:, places].swapaxes(-1, -2))
        elif self.mask is not None:
            mask = self.mask[:, :, rows] if self.mask.shape[2] > 1 else self.mask
            mask = _by_head(mask, 1 if mask.shape[1] == 1 else scores.shape[1])
            if mask.dtype == bool:
                is_seen = is_seen & mask
            else:
                scores = scores + mask.astype(scores.dtype)
        return np.where(is_seen, scores, -np.inf if self.mask_value is None else scores + self.mask_value)

    def _kept(self, scores: Array, start: int) -> Array | float:
        """The same numbers as a `dropout` of the whole matrix draws."""
        if not self.dropout:
            return 1.0
        batch, groups, shared, rows, keys = scores.shape
        b, s, h, _ = self.random.shape or (batch, self.q.shape[3], groups * shared, 0)
        b0, s0, h0, _ = self.random.offset or (0, 0, 0, 0)
        random = Random(self.random.key, (b, h, s, keys), (b0, h0, s0 + start, 0))
        is_kept = random.uniform((batch, groups * shared, rows, keys)).reshape(scores.shape) >= self.dropout
        return is_kept.astype(scores.dtype) / (1 - self.dropout)


def _by_head(x: Array, groups: int) -> Array:
    return x.reshape(x.shape[0], groups, x.shape[1] // max(groups, 1), *x.shape[2:])


def _joined(x: Array) -> Array:
    return x.reshape(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]).swapaxes(1, 2)


def _scores(
    q: Array, k: Array, mask: Array | None, attrs: Mapping[str, Any], dropout: float, random: Random
) -> _Scores:
    width = k.shape[3]
    queries = _by_head(q.swapaxes(1, 2), k.shape[2])
    sinks = None
    if attrs["has_sink"]:
        sinks = queries[..., width:]
    return _Scores(
        queries[..., :width],
        k.swapaxes(1, 2)[:, :, None],
        mask,
        width**-0.5 if attrs["softmax_scale"] is None else attrs["softmax_scale"],
        first_position(attrs["query_offset"], q.shape[1], k.shape[1]),
        reach(attrs["causal"], attrs["window_size_left"], attrs["window_size_right"]),
        attrs["soft_cap"],
        attrs["mask_value"],
        dropout,
        random,
        sinks,
    )


def _as_batch(mask: Array | None, *tensors: Array) -> list[Array]:
    """Each block becomes a row of the batch. The mask comes first."""
    assert mask is not None
    batch, (_, heads, count, keys) = len(tensors[0]), mask.shape
    rows = np.broadcast_to(mask, (batch, heads, count, keys)).swapaxes(1, 2).reshape(batch * count, heads, 1, keys)
    return [rows, *(x.reshape(batch * count, x.shape[1] // count, *x.shape[2:]) for x in tensors)]


@kernel("flash_attn")
def flash_attn(
    q: Array,
    k: Array,
    v: Array,
    fixed_seed_offset: Array | None,
    attn_mask: Array | None,
    attrs: Mapping[str, Any],
    random: Random,
    results: Results,
) -> Any:
    require(not attrs["return_softmax"], "it does not return the softmax here")
    if attrs["in_blocks"]:
        mask, queries, keys, values = _as_batch(attn_mask, q, k, v)
        out, unfilled, sums, seed = flash_attn(
            queries, keys, values, None, mask, {**attrs, "in_blocks": False}, random, [None] * 4
        )
        sums = sums.swapaxes(1, 2).reshape(q.shape[:3]).swapaxes(1, 2)
        return out.reshape(*q.shape[:3], v.shape[3]), unfilled, sums, seed
    random = random if fixed_seed_offset is None else random.with_key(int(fixed_seed_offset.sum()))
    drops = attrs["dropout"] > 0 and not attrs["is_test"]
    scores, values = _scores(q, k, attn_mask, attrs, attrs["dropout"] * drops, random), v.swapaxes(1, 2)[:, :, None]
    out, sums = (np.zeros((*scores.q.shape[:4], width), q.dtype) for width in (v.shape[3], 1))
    for rows, probabilities, log_sum, kept, _ in scores.blocks():
        out[..., rows, :], sums[..., rows, :] = (probabilities * kept) @ values, log_sum
    rounded = max(results[2].shape[2] - q.shape[1], 0) if results[2] else 0
    sums = np.pad(sums.reshape(q.shape[0], q.shape[2], q.shape[1]), ((0, 0), (0, 0), (0, rounded)))
    unfilled = results[1] and np.broadcast_to(np.zeros((), q.dtype), results[1].shape)
    return _joined(out), unfilled, sums, np.array([random.key, 1]) * drops


@kernel("flash_attn_grad")
def flash_attn_grad(
    q: Array,
    k: Array,
    v: Array,
    seed_offset: Array,
    attn_mask: Array | None,
    out_grad: Array,
    attrs: Mapping[str, Any],
    random: Random,
) -> Any:
    if attrs["in_blocks"]:
        mask, grad, queries, keys, values = _as_batch(attn_mask, out_grad, q, k, v)
        found = flash_attn_grad(queries, keys, values, seed_offset, mask, grad, {**attrs, "in_blocks": False}, random)
        return tuple(gradient.reshape(x.shape) for gradient, x in zip(found, (q, k, v)))
    key, drops = map(int, seed_offset)
    scores = _scores(q, k, attn_mask, attrs, attrs["dropout"] * drops, random.with_key(key))
    values, incoming = v.swapaxes(1, 2)[:, :, None], _by_head(out_grad.swapaxes(1, 2), k.shape[2])
    q_grad = np.zeros((*scores.q.shape[:4], q.shape[3]), q.dtype)
    k_grad, v_grad = (np.zeros(x.shape, q.dtype) for x in (scores.k, values))
    width = k.shape[3]
    for rows, probabilities, _, kept, slope in scores.blocks():
        grad = incoming[..., rows, :]
        v_grad += ((probabilities * kept).swapaxes(-1, -2) @ grad).sum(2, keepdims=True)
        scores_grad = softmax_grad(probabilities, grad @ values.swapaxes(-1, -2) * kept, -1)
        # The gradients of a softmax's scores sum to zero, which gives that of a sink.
        q_grad[..., rows, width:] = -scores_grad.sum(-1, keepdims=True)
        scores_grad = scores_grad * slope
        q_grad[..., rows, :width] = scores_grad @ scores.k
        k_grad += (scores_grad.swapaxes(-1, -2) @ scores.q[..., rows, :]).sum(2, keepdims=True)
    return _joined(q_grad), _joined(k_grad), _joined(v_grad)
