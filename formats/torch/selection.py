"""`x[mask]` has no static size, but its sum and mean do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.diagnostics import require
from ...dialects.opdef.terms import Term
from ...dialects.pd_op.reduction import masked_total


class Selection(NamedTuple):
    x: Term
    mask: Term


def selection(name: str, args: Sequence[Any]) -> Selection | None:
    if name == "masked_select":
        return Selection(*args)
    if name == "index" and len(args[1]) == 1 and args[1][0].dtype == "bool":
        x, (mask,) = args
        return Selection(x, mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim)))
    return None


def from_selection(name: str, dtype: str, args: Sequence[Any]) -> Term | Selection:
    chosen = args[0]
    if name == "_to_copy":
        return chosen._replace(x=chosen.x.to(dtype))
    is_total = name in ("sum", "mean") and not any(args[1:2])
    require(is_total, "it reads what a mask selects, of which only the whole sum and mean are supported")
    kept = chosen.mask.choose(chosen.x.to(dtype), 0)
    return masked_total(kept, chosen.mask.broadcast(kept.shape), name == "mean")
