from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...core.diagnostics import require
from ..dispatch import kernel
from ..dtypes import Array


def _tables(
    q: Array, sin: Array | None, cos: Array | None, ids: Array | None, time_major: bool, base: float
) -> list[Array]:
    """The sines and the cosines, shaped to broadcast against `q`."""
    if sin is None or cos is None:
        frequencies = base ** -(np.arange(q.shape[3]) // 2 * 2 / q.shape[3])
        angles = np.outer(np.arange(q.shape[0 if time_major else 1]), frequencies)
        sin, cos = np.sin(angles).astype(q.dtype), np.cos(angles).astype(q.dtype)
    rows = [table if table.ndim == 2 else table[0, :, 0] for table in (sin, cos)]
    if ids is not None:
        outside = ids[(ids < 0) | (ids >= len(rows[0]))]
        require(not outside.size, f"the position {outside[:1].sum()} is out of range for a size of {len(rows[0])}")
    picked = (table[None] if ids is None else table[ids] for table in rows)
    return [(table.swapaxes(0, 1) if time_major else table)[:, :, None] for table in picked]


def _quarter_turn(x: Array, pairs_neighbours: bool) -> Array:
    """Each pair (a, b) becomes (-b, a)."""
    half = x.shape[3] // 2
    first, second = (np.s_[..., ::2], np.s_[..., 1::2]) if pairs_neighbours else (np.s_[..., :half], np.s_[..., half:])
    out = np.empty_like(x)
    out[first], out[second] = -x[second], x[first]
    return out


def _rotated(x: Array | None, tables: Sequence[Array], pairs_neighbours: bool, backwards: bool) -> Array | None:
    if x is None:
        return None
    sin, cos = tables
    part, rest = np.split(x, [sin.shape[3]], 3)
    # The two elements of a pair may have different sines, so the gradient is not just the opposite rotation.
    turned = -_quarter_turn(part * sin, pairs_neighbours) if backwards else _quarter_turn(part, pairs_neighbours) * sin
    return np.concatenate([part * cos + turned, rest], 3)


@kernel("fused_rotary_position_embedding")
def rotary(
    q: Array,
    k: Array | None,
    v: Array | None,
    sin: Array | None,
    cos: Array | None,
    position_ids: Array | None,
    use_neox_rotary_style: bool,
    time_major: bool,
    rotary_emb_base: float,
) -> tuple[Array | None, ...]:
    tables = _tables(q, sin, cos, position_ids, time_major, rotary_emb_base)
    return tuple(_rotated(x, tables, use_neox_rotary_style, backwards=False) for x in (q, k, v))


@kernel("fused_rotary_position_embedding_grad")
def rotary_grad(
    sin: Array | None,
    cos: Array | None,
    position_ids: Array | None,
    out_q_grad: Array,
    out_k_grad: Array | None,
    out_v_grad: Array | None,
    use_neox_rotary_style: bool,
    time_major: bool,
    rotary_emb_base: float,
) -> tuple[Array | None, ...]:
    tables = _tables(out_q_grad, sin, cos, position_ids, time_major, rotary_emb_base)
    incoming = (out_q_grad, out_k_grad, out_v_grad)
    return tuple(_rotated(x, tables, use_neox_rotary_style, backwards=True) for x in incoming)
