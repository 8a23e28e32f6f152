"""The rotary embedding."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import rows_of, wide


def rotated(
    xs: Any, tables: Any, ids: Tensor | None, pairs_neighbours: bool, time_major: bool, base: float, back: bool
) -> Any:
    q, (sin, cos) = xs[0], tables
    if sin is None:
        speeds = base ** -(torch.arange(q.shape[3], device=q.device) // 2 * 2 / q.shape[3]).double()
        angles = torch.arange(q.shape[0 if time_major else 1], device=q.device)[:, None] * speeds
        sin, cos = angles.sin().to(wide(q).dtype), angles.cos().to(wide(q).dtype)
    sin, cos = (rows_of(table)[None] if ids is None else F.embedding(ids, rows_of(table)) for table in (sin, cos))
    sin, cos = ((table.transpose(0, 1) if time_major else table)[:, :, None] for table in (sin, cos))
    width = sin.shape[3]
    halves = (
        (slice(0, width, 2), slice(1, width, 2)) if pairs_neighbours else (slice(width // 2), slice(width // 2, width))
    )

    def one(x: Tensor) -> Tensor:
        (a, b), sign = halves, -1 if back else 1
        sines = (sin[..., b], sin[..., a]) if back else (sin[..., a], sin[..., b])
        first = (x[..., a] * cos[..., a]).addcmul_(x[..., b], sines[0], value=-sign)
        second = (x[..., b] * cos[..., b]).addcmul_(x[..., a], sines[1], value=sign)
        parts = [torch.stack([first, second], 4).flatten(3)] if pairs_neighbours else [first, second]
        parts = [part.to(x.dtype) for part in parts] + ([x[..., width:]] if width < x.shape[3] else [])
        return torch.cat(parts, 3) if parts[1:] else parts[0]

    return [None if x is None else one(x) for x in xs]
