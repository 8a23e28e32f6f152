"""FlashAttention, which has windows and dropout, but takes no mask."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention_scores import AttentionUse
from .common import LOW, capability

# A head's width must be a multiple of this.
_CHANNELS = 8
# A hidden key's score is lowered by so much. Its weight is then exactly zero, and float32 still holds the score well.
_HIDDEN = 2.0**20


def flash_window(use: AttentionUse) -> tuple[int | None, int | None] | None:
    """The bounds for a kernel that lines the last query up with the last key. None if it cannot be told them."""
    left = use.left
    right = use.right
    spare_keys = use.seen.stop - use.seen.start - use.queries
    shift = spare_keys - use.first
    if left is not None:
        left += shift
    if right is not None:
        right -= shift
    if min(left or 0, right or 0) < 0 or (spare_keys < 0 and (left, right) != (None, None)):
        return None
    return left, right


def _bits_of_a_sequence(use: AttentionUse) -> int:
    return use.keys.bit_length()


def _added_channels(use: AttentionUse) -> int:
    if use.mask is None:
        return 0
    if use.has_segments:
        return math.ceil(2 * _bits_of_a_sequence(use) / _CHANNELS) * _CHANNELS
    return _CHANNELS


def _clashes(use: AttentionUse) -> tuple[Tensor, Tensor]:
    """Flags of the queries and of the keys, as [batch, sequence, flags]. A key is hidden where both have one set."""
    mask = use.mask
    assert mask is not None
    if not use.has_segments:
        return mask.new_ones(1, 1, 1), ~mask[:, 0, 0, use.seen, None]
    of_queries, of_keys = use.sequence_numbers()
    # Two numbers differ if one has a bit that the other lacks.
    shifts = torch.arange(_bits_of_a_sequence(use), device=mask.device)
    query_bits = (of_queries[:, :, None] >> shifts & 1).bool()
    key_bits = (of_keys[:, use.seen, None] >> shifts & 1).bool()
    return torch.cat([query_bits, ~query_bits], 2), torch.cat([~key_bits, key_bits], 2)


def suits_flash(use: AttentionUse) -> bool:
    width = use.q.shape[3]
    if capability(use.q) < 8 or use.q.dtype not in LOW or width != use.v.shape[3] or width % _CHANNELS:
        return False
    if use.mask is not None:
        # The channels that hide a key must fit into float16.
        if not (use.hides_keys or use.has_segments) or use.scores.scale < 1e-3:
            return False
        width += _added_channels(use)
    widest = 256
    if use.dropout and capability(use.q) < 9:
        # Below Hopper, not all GPUs have the gradient with dropout for wider heads.
        widest = 192
    return width <= widest and use.has_plain_scores and flash_window(use) is not None


@contextmanager
def _drawing_from(random: torch.Generator | None, device: torch.device) -> Iterator[None]:
    """The kernel draws from the device's default generator, which gets its state back."""
    if random is None:
        yield
        return
    default = torch.cuda.default_generators[device.index]
    state = default.get_state()
    default.manual_seed(random.initial_seed())
    try:
        yield
    finally:
        default.set_state(state)


class Flash:
    """Keys are hidden by more channels, in which a query is large and a key that it must not see very negative.

    For a key that it sees, every product in those channels is zero, so the score loses no precision.
    """

    def __init__(self, use: AttentionUse) -> None:
        self.use = use
        self.width = use.q.shape[3]
        self.q = self._widened(use.q)
        self.k = self._widened(use.k[:, :, use.seen])
        self.v = self._widened(use.v[:, :, use.seen])
        if use.mask is not None:
            large = math.sqrt(_HIDDEN / use.scores.scale)
            of_queries, of_keys = _clashes(use)
            channels = slice(self.width, self.width + of_keys.shape[2])
            self.q[..., channels].masked_fill_(of_queries[:, :, None], large)
            self.k[..., channels].masked_fill_(of_keys[:, :, None], -large)
        self.sizes = (self.q.shape[1], self.k.shape[1])
        left, right = flash_window(use) or (None, None)
        self.options = {"scale": use.scores.scale, "window_size_left": left, "window_size_right": right}

    def _widened(self, x: Tensor) -> Tensor:
        """The kernel has the sequence before the heads."""
        if self.use.mask is None:
            return x.transpose(1, 2)
        return F.pad(x.transpose(1, 2), (0, _added_channels(self.use)))

    def _narrowed(self, x: Tensor) -> Tensor:
        return x[..., : self.width].transpose(1, 2)

    def forward(self, random: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor | None]:
        with _drawing_from(random, self.q.device):
            out, lse, state, *_ = torch.ops.aten._flash_attention_forward(
                self.q, self.k, self.v, None, None, *self.sizes, self.use.dropout, False, False, **self.options
            )
        out = self._narrowed(out)
        if self.use.mask is not None:
            sees_none = lse < -_HIDDEN / 2
            out = out.masked_fill(sees_none[..., None], 0)
            lse = lse.masked_fill(sees_none, -math.inf)
        return out, lse, state.view(torch.int64)

    def backward(self, out: Tensor, lse: Tensor, grad: Tensor, seed: Tensor | None) -> Sequence[Tensor]:
        use = self.use
        if seed is None:
            seed = out.new_empty(2, dtype=torch.int64)
        state = seed.view(torch.uint64)
        if use.mask is not None:
            # That is how the kernel marks a query that sees no key.
            lse = lse.masked_fill(lse == -math.inf, math.inf)
        tensors = (self._widened(grad), self.q, self.k, self.v, self._widened(out), lse.contiguous())
        found = torch.ops.aten._flash_attention_backward(
            *tensors, None, None, *self.sizes, use.dropout, False, state, state[0], **self.options
        )
        q_grad, k_grad, v_grad = map(self._narrowed, found)
        return q_grad, use.for_all_keys(k_grad, use.seen), use.for_all_keys(v_grad, use.seen)
