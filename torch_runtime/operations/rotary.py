"""The rotary embedding."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import rows_of, wide_dtype


def _default_tables(q: Tensor, length: int, base: float) -> tuple[Tensor, Tensor]:
    width = q.shape[3]
    speeds = base ** -(torch.arange(width, device=q.device) // 2 * 2 / width).double()
    angles = torch.arange(length, device=q.device)[:, None] * speeds
    return angles.sin().to(wide_dtype(q)), angles.cos().to(wide_dtype(q))


def _by_position(table: Tensor, ids: Tensor | None, time_major: bool) -> Tensor:
    """In a shape that broadcasts over the heads."""
    if ids is None:
        rows = rows_of(table)[None]
    else:
        rows = F.embedding(ids, rows_of(table))
    if time_major:
        rows = rows.transpose(0, 1)
    return rows[:, :, None]


def _turned(x: Tensor, sin: Tensor, cos: Tensor, pairs_neighbours: bool, back: bool) -> Tensor:
    """Each element of the half `a` is turned together with its partner in `b`. What lies beyond the table stays."""
    width = sin.shape[3]
    if pairs_neighbours:
        a = slice(0, width, 2)
        b = slice(1, width, 2)
    else:
        a = slice(width // 2)
        b = slice(width // 2, width)
    first = x[..., a] * cos[..., a]
    second = x[..., b] * cos[..., b]
    if back:
        first.addcmul_(x[..., b], sin[..., b])
        second.addcmul_(x[..., a], sin[..., a], value=-1)
    else:
        first.addcmul_(x[..., b], sin[..., a], value=-1)
        second.addcmul_(x[..., a], sin[..., b])
    parts = [first.to(x.dtype), second.to(x.dtype)]
    if pairs_neighbours:
        parts = [torch.stack(parts, 4).flatten(3)]
    if width < x.shape[3]:
        parts.append(x[..., width:])
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts, 3)


def rotated(
    xs: Any, tables: Any, ids: Tensor | None, pairs_neighbours: bool, time_major: bool, base: float, back: bool
) -> Any:
    """With `back`, this is its own gradient."""
    if tables[0] is None:
        tables = _default_tables(xs[0], xs[0].shape[int(not time_major)], base)
    sin, cos = (_by_position(table, ids, time_major) for table in tables)
    results = list(xs)
    for index, x in enumerate(xs):
        if x is not None:
            results[index] = _turned(x, sin, cos, pairs_neighbours, back)
    return results
