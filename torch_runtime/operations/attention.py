"""Attention, on [batch, sequence, heads, width]. Whatever the mask, nothing holds all queries by all keys."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention_kernels import AttentionBlock, CudnnKernel, PlainKernel, masked_kernel, seeded, suits_cudnn, suits_flash
from .common import LOW, Compiled, is_emulated, opaque, wide_dtype


class Scores(NamedTuple):
    """`first` is the first query's position. A query sees `left` keys before its own, and `right` after it."""

    first: int
    left: int | None
    right: int | None
    scale: float
    soft_cap: float | None
    mask_value: float | None

    def seen_by(self, start: int, stop: int, keys: int) -> slice:
        """The keys that any of those queries sees."""
        low = 0 if self.left is None else min(max(self.first + start - self.left, 0), keys)
        return slice(low, keys if self.right is None else max(min(self.first + stop + self.right, keys), low))


def holds_segments(mask: Tensor | None) -> bool:
    return mask is not None and not mask.is_floating_point() and mask.dtype != torch.bool


class Attention:
    """One use of it, with the heads before the sequence. It picks the kernel, and the blocks in which that works."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Scores, dropout: float) -> None:
        self.q, self.k, self.v = (self.by_head(x) for x in (q, k, v))
        self.mask, self.scores, self.dropout, self.queries, self.keys = mask, scores, dropout, q.shape[1], k.shape[1]
        self.seen = self.seen_by(0, self.queries)
        self.first, count = scores.first - self.seen.start, self.seen.stop - self.seen.start
        # Among the keys that are seen at all, a bound may hide none.
        self.left = None if scores.left is None or self.first + self.queries - 1 <= scores.left else scores.left
        self.right = None if scores.right is None or self.first + scores.right >= count - 1 else scores.right
        self.is_causal = self.left is None and self.right is not None and self.first + self.right == 0
        self.is_whole = (self.is_causal or self.left is self.right is None) and not holds_segments(mask)
        self.is_plain = bool(scores.soft_cap or scores.mask_value is not None)
        self.is_empty = not (q.numel() and v.numel() and count)
        is_simple = self.q.is_cuda and self.is_whole and mask is None and not (self.is_plain or dropout)
        self.uses_cudnn = is_simple and suits_cudnn(
            self.q, self.k[:, :, self.seen], self.v[:, :, self.seen], self.is_causal
        )

    def by_head(self, x: Tensor) -> Tensor:
        """The kernels load aligned rows."""
        if is_emulated(x):
            x = x.float()
        is_aligned = x.stride(3) == 1 and all(stride % 8 == 0 and stride for stride in x.stride()[:3])
        return (x if is_aligned and x.storage_offset() % 8 == 0 else x.contiguous()).transpose(1, 2)

    def seen_by(self, start: int, stop: int) -> slice:
        """Under a finite `mask_value`, a query that sees no key attends to all."""
        is_bounded = self.scores.mask_value is None
        return self.scores.seen_by(start, stop, self.keys) if is_bounded else slice(0, self.keys)

    def flash_options(self) -> dict[str, Any] | None:
        """For FlashAttention, which lines the last query up with the last key. None if it cannot do this."""
        if self.mask is not None or self.is_plain or not suits_flash(self.q, self.v, self.dropout):
            return None
        shift = self.seen.stop - self.seen.start - self.queries - self.first
        left, right = (None if n is None else n + by for n, by in ((self.left, shift), (self.right, -shift)))
        if min(left or 0, right or 0) < 0 or (shift + self.first < 0 and (left, right) != (None, None)):
            return None
        return {"scale": self.scores.scale, "window_size_left": left, "window_size_right": right}

    def flash_operands(self, *more: Tensor) -> list[Tensor]:
        return [x.transpose(1, 2) for x in (self.q, self.k[:, :, self.seen], self.v[:, :, self.seen], *more)]

    def suits_flex(self) -> bool:
        mask, is_wanted = self.mask, self.scores.soft_cap or holds_segments(self.mask)
        is_by_key = mask is None or (mask.shape[1:] == (1, 1, self.keys) and not mask.is_floating_point())
        fits = self.q.dtype != torch.float64 and min(self.q.shape[3], self.v.shape[3]) >= 16 and not self.dropout
        return bool(self.q.is_cuda and is_wanted and is_by_key and fits and self.scores.mask_value is None)

    def bias(self, rows: slice, keys: slice, has_band: bool, dtype: torch.dtype) -> Tensor | None:
        mask, added, is_seen = self.mask, None, list[Tensor]()
        if mask is not None and holds_segments(mask):
            own = mask[:, :, -1:, self.scores.first + rows.start : self.scores.first + rows.stop]
            is_seen.append(mask[:, :, :1, keys] == own.mT)
        elif mask is not None:
            part = mask[:, :, rows if mask.shape[2] > 1 else slice(1), keys if mask.shape[3] > 1 else slice(1)]
            if mask.dtype == torch.bool:
                is_seen.append(part)
            else:
                added = part.to(dtype)
        if has_band:
            places = torch.arange(rows.start, rows.stop, device=self.q.device) + self.scores.first
            ahead = torch.arange(keys.start, keys.stop, device=self.q.device) - places.view(1, 1, -1, 1)
            is_seen += [] if self.left is None else [ahead >= -self.left]
            is_seen += [] if self.right is None else [ahead <= self.right]
        if not is_seen:
            return added
        added = torch.zeros((), dtype=dtype, device=self.q.device) if added is None else added
        lowered = -math.inf if self.scores.mask_value is None else added + self.scores.mask_value
        return torch.where(math.prod(is_seen[1:], start=is_seen[0]), added, lowered)

    def sequences(self) -> list[tuple[slice, bool]] | None:
        """On a CPU, the sequences that follow each other in a single row, and whether all keys of each are seen."""
        mask = self.mask
        is_one_row = len(self.q) == 1 and self.q.is_cpu and self.queries == self.keys and not self.scores.first
        if mask is None or not holds_segments(mask) or not is_one_row or self.scores.mask_value is not None:
            return None
        of_keys = mask[0, 0, 0]
        of_queries = mask[0, 0, -1]
        numbers, lengths = of_queries.unique_consecutive(return_counts=True)
        is_seen = of_keys == of_queries
        if len(numbers.unique()) < len(numbers) or torch.isin(of_keys[~is_seen], numbers).any():
            return None
        ends = lengths.cumsum(0)
        seen = is_seen.cumsum(0)[ends - 1].diff(prepend=ends.new_zeros(1))
        spans = zip(ends.tolist(), lengths.tolist(), seen.tolist())
        return [(slice(end - length, end), count == length) for end, length, count in spans if count]

    def blocks(self, random: torch.Generator | None) -> Iterator[tuple[Any, slice, slice, AttentionBlock]]:
        """Each with its kernel, its queries and its keys."""
        if self.is_empty:
            return
        kernel = None
        if self.uses_cudnn:
            kernel = CudnnKernel()
        elif not (self.is_plain or self.dropout):
            kernel = masked_kernel(self.q, self.v)
        sequences = self.sequences()
        if sequences is None:
            yield from self._blocks_of(slice(0, self.queries), slice(0, self.keys), self.is_whole, kernel, random)
            return
        for span, is_all_seen in sequences:
            reach = span.stop - span.start - 1
            has_window = (self.left is not None and self.left < reach) or 0 < (self.right or 0) < reach
            if is_all_seen and kernel is not None and not has_window:
                tensors = (self.q[:, :, span], self.k[:, :, span], self.v[:, :, span])
                yield kernel, span, span, AttentionBlock(*tensors, None, self.right == 0, self.scores.scale)
            else:
                yield from self._blocks_of(span, span, False, kernel, random)

    def _blocks_of(
        self, queries: slice, within: slice, is_whole: bool, kernel: Any, random: torch.Generator | None
    ) -> Iterator[tuple[Any, slice, slice, AttentionBlock]]:
        is_whole = is_whole and kernel is not None
        dtype = self.q.dtype
        heads = 1
        if kernel is None:
            kernel = PlainKernel(self.scores.soft_cap, self.dropout, random)
            dtype = wide_dtype(self.q)
            heads = self.q.shape[1]
        # A block's scores, or only its bias, stay within some hundred megabytes.
        height = max((1 << 25) // max(len(self.q) * heads * (within.stop - within.start), 1), 16)
        height = min(height, 1024 if self.q.is_cuda else 256)
        if is_whole:
            height = self.queries
        for start in range(queries.start, queries.stop, height):
            rows = slice(start, min(start + height, queries.stop))
            seen = self.seen_by(rows.start, rows.stop)
            keys = slice(max(seen.start, within.start), min(seen.stop, within.stop))
            if keys.start < keys.stop:
                bias = self.bias(rows, keys, not is_whole, dtype)
                tensors = (self.q[:, :, rows], self.k[:, :, keys], self.v[:, :, keys])
                yield kernel, rows, keys, AttentionBlock(*tensors, bias, is_whole and self.is_causal, self.scores.scale)

    def forward(
        self, random: torch.Generator | None, compiled: Compiled | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Also what dropout's gradient needs to draw the same."""
        if compiled and not self.is_empty and self.suits_flex():
            return *compiled(flexed, always=True)(self.q, self.k, self.v, self.mask, self.scores), None
        if not self.is_empty and not self.uses_cudnn and (options := self.flash_options()):
            sizes, run = (self.queries, self.seen.stop - self.seen.start), torch.ops.aten._flash_attention_forward
            with seeded(self.q, random):
                out, lse, state, *_ = run(
                    *self.flash_operands(), None, None, *sizes, self.dropout, False, False, **options
                )
            return out.transpose(1, 2), lse, state.view(torch.int64)
        seed, out, lse = random and torch.tensor([random.initial_seed(), 0]), None, None
        for kernel, rows, _, block in self.blocks(random):
            if rows == slice(0, self.queries):
                return *kernel.forward(block), seed
            out, lse = (out, lse) if out is not None and lse is not None else self.nothing_seen()
            out[:, :, rows], lse[:, :, rows] = kernel.forward(block)
        return *(self.nothing_seen() if out is None or lse is None else (out, lse)), seed

    def nothing_seen(self) -> tuple[Tensor, Tensor]:
        batch, heads, queries, _ = self.q.shape
        out = self.q.new_zeros(batch, queries, heads, self.v.shape[3]).transpose(1, 2)
        return out, self.q.new_full((batch, heads, queries), -math.inf, dtype=wide_dtype(self.q))

    def backward(self, out: Tensor, lse: Tensor, grad: Tensor, seed: Tensor | None, compiled: Compiled | None) -> Any:
        if compiled and not self.is_empty and self.suits_flex():
            # Only autograd reaches its gradient, so the forward kernel runs again.
            with torch.enable_grad():
                inputs = [x.detach().requires_grad_() for x in (self.q, self.k, self.v)]
                return torch.autograd.grad(
                    compiled(flexed, always=True)(*inputs, self.mask, self.scores)[0], inputs, grad
                )
        if not self.is_empty and not self.uses_cudnn and (options := self.flash_options()):
            state = (out.new_empty(2, dtype=torch.int64) if seed is None else seed).view(torch.uint64)
            sizes, (*inputs, out, grad) = (
                (self.queries, self.seen.stop - self.seen.start),
                self.flash_operands(out, grad),
            )
            rest = lse.contiguous(), None, None, *sizes, self.dropout, False, state, state[0]
            found = torch.ops.aten._flash_attention_backward(grad, *inputs, out, *rest, **options)
            parts = [(slice(0, self.queries), self.seen, [x.transpose(1, 2) for x in found])]
        else:
            random = None if seed is None else torch.Generator(out.device).manual_seed(int(seed[0]))
            parts = (
                (rows, keys, kernel.backward(block, out[:, :, rows], lse[:, :, rows], grad[:, :, rows]))
                for kernel, rows, keys, block in self.blocks(random)
            )
        totals: list[Tensor] = []
        for rows, keys, found in parts:
            if (rows, keys) == (slice(0, self.queries), slice(0, self.keys)):
                return found
            totals = totals or [torch.zeros_like(x, dtype=wide_dtype(x)) for x in (self.q, self.k, self.v)]
            for total, places, part in zip(totals, (rows, keys, keys), found):
                total[:, :, places].add_(part)
        return totals or [torch.zeros_like(x) for x in (self.q, self.k, self.v)]


def flexed(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Scores) -> tuple[Tensor, Tensor]:
    """Only once it is compiled does this hold no scores."""
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    by_key, cap = None if mask is None else mask[:, 0, 0].expand(len(q), -1), scores.soft_cap

    def is_seen(batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        place = query + scores.first
        seen = key >= (0 if scores.left is None else place - scores.left)
        seen = seen if scores.right is None else seen & (key <= place + scores.right)
        if by_key is None:
            return seen
        return seen & (by_key[batch, key] == by_key[batch, place] if holds_segments(by_key) else by_key[batch, key])

    def capped(score: Tensor, _batch: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
        return cap * (score / cap).tanh() if cap else score

    blocks = create_block_mask(is_seen, None if mask is None else len(q), None, q.shape[2], k.shape[2], q.device)
    asked = {"scale": scores.scale, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
    out, more = flex_attention(q, k, v, capped, blocks, **asked)  # pyright: ignore
    return out, more.lse


def by_position(x: Tensor, like: Tensor) -> Tensor:
    return x.transpose(1, 2).to(like.dtype).contiguous()


@opaque(
    lambda q, k, v, *_: (
        q.new_empty(*q.shape[:3], v.shape[3]),
        q.new_empty(q.transpose(1, 2).shape[:3], dtype=wide_dtype(q)),
    )
)
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    first: int,
    left: int | None,
    right: int | None,
    scale: float,
    soft_cap: float | None,
    mask_value: float | None,
) -> tuple[Tensor, Tensor]:
    out, lse, _ = Attention(q, k, v, mask, Scores(first, left, right, scale, soft_cap, mask_value), 0.0).forward(
        None, None
    )
    return by_position(out, q), lse.contiguous()


@opaque(lambda out, lse, grad, q, k, v, *_: (q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)))
def attend_grad(
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    first: int,
    left: int | None,
    right: int | None,
    scale: float,
    soft_cap: float | None,
    mask_value: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    use = Attention(q, k, v, mask, Scores(first, left, right, scale, soft_cap, mask_value), 0.0)
    q_grad, k_grad, v_grad = use.backward(use.by_head(out), lse, use.by_head(grad), None, None)
    return by_position(q_grad, q), by_position(k_grad, q), by_position(v_grad, q)


def flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    scores: Scores,
    dropout: float = 0.0,
    random: torch.Generator | None = None,
    stored_as: tuple[int, torch.dtype] | None = None,
    compiled: Compiled | None = None,
) -> Any:
    """Without `compiled`, it may be part of a compiled function. Paddle's programs store a longer log-sum-exp."""
    if compiled:
        out, lse, seed = Attention(q, k, v, attn_mask, scores, dropout).forward(random, compiled)
        out = by_position(out, q)
    else:
        (out, lse), seed = attend(q, k, v, attn_mask, *scores), None
    lse = F.pad(lse, (0, stored_as[0] - lse.shape[2])).to(stored_as[1]) if stored_as else lse
    return out, None, lse, seed if dropout else q.new_zeros(2, dtype=torch.int64)


def flash_attn_grad(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    attn_mask: Tensor | None,
    out_grad: Tensor,
    scores: Scores,
    dropout: float = 0.0,
    seed_offset: Tensor | None = None,
    compiled: Compiled | None = None,
) -> Any:
    # One that was rounded to 16 bits is too coarse.
    is_coarse = softmax_lse.dtype in LOW
    lse = flash_attn(q, k, v, attn_mask, scores, compiled=compiled)[2] if is_coarse else softmax_lse[..., : q.shape[1]]
    if not compiled:
        return attend_grad(out, lse, out_grad, q, k, v, attn_mask, *scores)
    use = Attention(q, k, v, attn_mask, scores, dropout)
    return [
        by_position(x, q) for x in use.backward(use.by_head(out), lse, use.by_head(out_grad), seed_offset, compiled)
    ]
