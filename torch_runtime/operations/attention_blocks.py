"""Attention in blocks of queries, which works on any device and with any mask."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attention_kernels import AttentionBlock, CudnnKernel, PlainKernel, masked_kernel, suits_cudnn
from .attention_scores import AttentionUse
from .common import wide_dtype

# A block's scores, or only its bias, stay within some hundred megabytes.
_MOST_SCORES = 1 << 25
# Beside a float32 of this size, a score is lost in the rounding.
_ABSORBING = 2.0**24


class _Part(NamedTuple):
    kernel: Any
    queries: slice
    keys: slice
    block: AttentionBlock


def uses_cudnn(use: AttentionUse) -> bool:
    is_simple = use.mask is None and use.has_plain_scores and not (use.has_band or use.dropout)
    return (
        use.q.is_cuda and is_simple and suits_cudnn(use.q, use.k[:, :, use.seen], use.v[:, :, use.seen], use.is_causal)
    )


def _mask_of(use: AttentionUse, queries: slice, keys: slice) -> Tensor | None:
    mask = use.mask
    if mask is None:
        return None
    if use.has_segments:
        first = use.scores.first
        return mask[:, :, :1, keys] == mask[:, :, -1:, first + queries.start : first + queries.stop].mT
    if mask.shape[2] > 1:
        mask = mask[:, :, queries]
    if mask.shape[3] > 1:
        mask = mask[:, :, :, keys]
    return mask


def _band_of(use: AttentionUse, queries: slice, keys: slice) -> Iterator[Tensor]:
    device = use.q.device
    places = torch.arange(queries.start, queries.stop, device=device) + use.scores.first
    ahead = torch.arange(keys.start, keys.stop, device=device) - places.view(1, 1, -1, 1)
    if use.left is not None:
        yield ahead >= -use.left
    if use.right is not None:
        yield ahead <= use.right


def _bias(use: AttentionUse, queries: slice, keys: slice, with_band: bool, dtype: torch.dtype) -> Tensor | None:
    added = None
    conditions: list[Tensor] = []
    mask = _mask_of(use, queries, keys)
    if mask is not None and mask.is_floating_point():
        added = mask.to(dtype)
    elif mask is not None:
        conditions.append(mask)
    if with_band:
        conditions += _band_of(use, queries, keys)
    if not conditions:
        return added
    if added is None:
        added = torch.zeros((), dtype=dtype, device=use.q.device)
    is_seen = functools.reduce(operator.and_, conditions)
    if use.scores.mask_value is None:
        return torch.where(is_seen, added, -math.inf)
    return torch.where(is_seen, added, added + use.scores.mask_value)


class _Sequence(NamedTuple):
    queries: slice
    # From the first key that they see to the last, and whether they see all of those.
    keys: slice
    is_all_seen: bool


def _sequences(use: AttentionUse) -> list[_Sequence] | None:
    """On a CPU, the sequences that follow each other in a single row."""
    is_one_row = len(use.q) == 1 and use.q.is_cpu
    if use.mask is None or not use.has_segments or not is_one_row or use.scores.mask_value is not None:
        return None
    of_keys = use.mask[0, 0, 0, : use.keys]
    of_queries = use.mask[0, 0, -1].narrow(0, use.scores.first, use.queries)
    numbers, lengths = of_queries.unique_consecutive(return_counts=True)
    if len(numbers) * use.keys > _MOST_SCORES:
        return None
    is_seen = (numbers[:, None] == of_keys).byte()
    starts = is_seen.argmax(1).tolist()
    stops = (use.keys - is_seen.flip(1).argmax(1)).tolist()
    found: list[_Sequence] = []
    end = 0
    for length, start, stop, count in zip(lengths.tolist(), starts, stops, is_seen.sum(1).tolist()):
        end += length
        if count:
            found.append(_Sequence(slice(end - length, end), slice(start, stop), count == stop - start))
    return found


def _shared_among_hidden_keys(grad: Tensor, block: AttentionBlock) -> Tensor:
    """A query whose keys are all hidden by a huge finite bias attends to them equally.

    Its log-sum-exp is too large to hold the logarithm of their count, so a kernel would give each the whole weight.
    """
    assert block.bias is not None
    bias = block.bias.expand(*block.bias.shape[:3], block.k.shape[2])
    if block.is_causal:
        is_seen = torch.ones(block.q.shape[2], block.k.shape[2], dtype=torch.bool, device=bias.device).tril_()
        bias = torch.where(is_seen, bias, -math.inf)
    top = bias.amax(3, keepdim=True)
    count = torch.where(top < -_ABSORBING, (bias == top).sum(3, keepdim=True), 1)
    return grad.clone().div_(count)


class InBlocks:
    def __init__(self, use: AttentionUse) -> None:
        self.use = use
        # The device's own kernel, if it has one that can do this.
        self.kernel = None
        if uses_cudnn(use):
            self.kernel = CudnnKernel()
        elif use.has_plain_scores and not use.dropout:
            self.kernel = masked_kernel(use.q, use.v)

    def _block(self, queries: slice, keys: slice, bias: Tensor | None, is_causal: bool) -> AttentionBlock:
        use = self.use
        return AttentionBlock(
            use.q[:, :, queries], use.k[:, :, keys], use.v[:, :, keys], bias, is_causal, use.scores.scale
        )

    def _parts(self, random: torch.Generator | None) -> Iterator[_Part]:
        use = self.use
        if use.is_empty:
            return
        queries = slice(0, use.queries)
        sequences = _sequences(use)
        if sequences is not None:
            for sequence in sequences:
                yield from self._parts_of_sequence(sequence, random)
        elif self.kernel is None or use.has_band or use.has_segments:
            yield from self._strips(queries, slice(0, use.keys), random)
        else:
            bias = _bias(use, queries, use.seen, False, use.q.dtype)
            yield _Part(self.kernel, queries, use.seen, self._block(queries, use.seen, bias, use.is_causal))

    def _parts_of_sequence(self, sequence: _Sequence, random: torch.Generator | None) -> Iterator[_Part]:
        queries, keys, is_all_seen = sequence
        first, left, right, *_ = self.use.scores
        # How far the first key lies behind the last query, and the last key ahead of the first query.
        behind = first + queries.stop - 1 - keys.start
        ahead = keys.stop - 1 - first - queries.start
        is_causal = right == 0 and first + queries.start == keys.start
        has_window = (left is not None and left < behind) or (right is not None and right < ahead and not is_causal)
        if is_all_seen and self.kernel is not None and not has_window:
            yield _Part(self.kernel, queries, keys, self._block(queries, keys, None, is_causal))
        else:
            yield from self._strips(queries, keys, random)

    def _strips(self, queries: slice, within: slice, random: torch.Generator | None) -> Iterator[_Part]:
        """Each has some of the queries, the keys that those see, and a bias that says the rest."""
        use = self.use
        kernel = self.kernel
        dtype = use.q.dtype
        scores_of_query = len(use.q) * (within.stop - within.start)
        if kernel is None:
            kernel = PlainKernel(use.scores.soft_cap, use.dropout, random)
            dtype = wide_dtype(use.q)
            scores_of_query *= use.q.shape[1]
        tallest = 256
        if use.q.is_cuda:
            tallest = 1024
        height = min(max(_MOST_SCORES // max(scores_of_query, 1), 16), tallest)
        for start in range(queries.start, queries.stop, height):
            own = slice(start, min(start + height, queries.stop))
            seen = use.seen_by(own)
            keys = slice(max(seen.start, within.start), min(seen.stop, within.stop))
            if keys.start < keys.stop:
                yield _Part(kernel, own, keys, self._block(own, keys, _bias(use, own, keys, True, dtype), False))

    def forward(self, random: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor | None]:
        seed = None
        if random is not None:
            seed = torch.tensor([random.initial_seed(), 0])
        results = None
        for kernel, queries, _, block in self._parts(random):
            out, lse = kernel.forward(block)
            if queries == slice(0, self.use.queries):
                return out, lse, seed
            results = results or self.use.nothing_seen()
            results[0][:, :, queries] = out
            results[1][:, :, queries] = lse
        return *(results or self.use.nothing_seen()), seed

    def backward(self, out: Tensor, lse: Tensor, grad: Tensor, seed: Tensor | None) -> Sequence[Tensor]:
        use = self.use
        random = None
        if seed is not None:
            random = torch.Generator(out.device).manual_seed(int(seed[0]))
        totals: list[Tensor] = []
        for kernel, queries, keys, block in self._parts(random):
            own_grad = grad[:, :, queries]
            if use.mask is not None and use.mask.is_floating_point() and kernel is self.kernel:
                own_grad = _shared_among_hidden_keys(own_grad, block)
            own_lse = lse[:, :, queries]
            if block.bias is not None:
                # Forward may have had other strips, and left out a query that sees no key.
                own_lse = own_lse.masked_fill(own_lse.isneginf(), 0)
            found = kernel.backward(block, out[:, :, queries], own_lse, own_grad)
            if queries == slice(0, use.queries):
                q_grad, k_grad, v_grad = found
                return q_grad, use.for_all_keys(k_grad, keys), use.for_all_keys(v_grad, keys)
            totals = totals or [torch.zeros_like(x, dtype=wide_dtype(x)) for x in (use.q, use.k, use.v)]
            for total, places, part in zip(totals, (queries, keys, keys), found):
                total[:, :, places].add_(part)
        return totals or [torch.zeros_like(x) for x in (use.q, use.k, use.v)]
