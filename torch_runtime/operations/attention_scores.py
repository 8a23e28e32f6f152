"""One use of attention: its tensors, and which keys each query sees. All ways to compute it start from this."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import is_emulated, wide_dtype


class Scores(NamedTuple):
    """`first` is the first query's position. A query sees `left` keys before its own, and `right` after it."""

    first: int
    left: int | None
    right: int | None
    scale: float
    soft_cap: float | None
    mask_value: float | None


def by_head(x: Tensor) -> Tensor:
    """With the heads before the sequence, and with the aligned rows that the kernels load."""
    if is_emulated(x):
        x = x.float()
    has_aligned_strides = x.stride(3) == 1 and all(stride and stride % 8 == 0 for stride in x.stride()[:3])
    if not has_aligned_strides or x.storage_offset() % 8:
        x = x.contiguous()
    return x.transpose(1, 2)


def by_position(x: Tensor, like: Tensor) -> Tensor:
    return x.transpose(1, 2).to(like.dtype).contiguous()


class AttentionUse:
    """Its tensors have the heads before the sequence."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Scores, dropout: float) -> None:
        self.q = by_head(q)
        self.k = by_head(k)
        self.v = by_head(v)
        self.mask = mask
        self.scores = scores
        self.dropout = dropout
        self.queries = q.shape[1]
        self.keys = k.shape[1]
        # The keys that any query sees, and the first query's position among those.
        self.seen = self.seen_by(slice(0, self.queries))
        self.first = scores.first - self.seen.start
        count = self.seen.stop - self.seen.start
        self.is_empty = not (q.numel() and v.numel() and count)
        # Among those keys, a bound may hide none.
        self.left = scores.left
        if self.left is not None and self.first + self.queries - 1 <= self.left:
            self.left = None
        self.right = scores.right
        if self.right is not None and self.first + self.right >= count - 1:
            self.right = None
        self.is_causal = self.left is None and self.right is not None and self.first + self.right == 0
        self.has_band = not self.is_causal and (self.left, self.right) != (None, None)

    @property
    def has_segments(self) -> bool:
        return self.mask is not None and not self.mask.is_floating_point() and self.mask.dtype != torch.bool

    @property
    def hides_keys(self) -> bool:
        """Whether the mask hides the same keys from all queries of a row, as one for padding does."""
        return self.mask is not None and self.mask.dtype == torch.bool and self.mask.shape[1:] == (1, 1, self.keys)

    @property
    def has_plain_scores(self) -> bool:
        """Whether they are what the ready-made kernels compute."""
        return not self.scores.soft_cap and self.scores.mask_value is None

    def sequence_numbers(self) -> tuple[Tensor, Tensor]:
        """Of the queries and of the keys, from 0 to the count of keys. The mask's own numbers may be any."""
        assert self.mask is not None
        of_keys = self.mask[:, 0, 0, : self.keys].contiguous()
        of_queries = self.mask[:, 0, -1].narrow(1, self.scores.first, self.queries).contiguous()
        # A sequence goes by its first place among the sorted keys.
        in_order = of_keys.sort().values
        places = torch.searchsorted(in_order, of_queries)
        has_no_key = places == torch.searchsorted(in_order, of_queries, right=True)
        return places.masked_fill_(has_no_key, self.keys), torch.searchsorted(in_order, of_keys)

    def seen_by(self, queries: slice) -> slice:
        """The keys that any of them sees. Under a finite `mask_value`, a query that sees no key attends to all."""
        scores = self.scores
        start = 0
        stop = self.keys
        if scores.mask_value is not None:
            return slice(start, stop)
        if scores.left is not None:
            start = min(max(scores.first + queries.start - scores.left, 0), self.keys)
        if scores.right is not None:
            stop = max(min(scores.first + queries.stop + scores.right, self.keys), start)
        return slice(start, stop)

    def for_all_keys(self, grad: Tensor, keys: slice) -> Tensor:
        """The gradient of those keys or their values, with zeros for the others."""
        if keys == slice(0, self.keys):
            return grad
        # It is padded with the sequence before the heads, which is the order that the program wants.
        return F.pad(grad.transpose(1, 2), (0, 0, 0, 0, keys.start, self.keys - keys.stop)).transpose(1, 2)

    def nothing_seen(self) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""
        batch, heads, queries, _ = self.q.shape
        out = self.q.new_zeros(batch, queries, heads, self.v.shape[3]).transpose(1, 2)
        return out, self.q.new_full((batch, heads, queries), -math.inf, dtype=wide_dtype(self.q))
