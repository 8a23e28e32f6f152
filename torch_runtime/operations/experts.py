"""The routed layer of a mixture of experts."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import Compiled, capability, rows_of, widened_where_emulated


class ByExpert:
    """Rows in the order of their experts, and the products on them. Those that are dropped come last."""

    def __init__(self, ids: Tensor, first: int, up: Tensor, down: Tensor | None) -> None:
        count, self.is_dropped = len(up), (ids < 0).reshape(-1, 1)
        torch._assert_async(((ids < 0) | ((ids >= first) & (ids < first + count))).all(), "an id names no expert")
        experts, self.order = torch.where(ids < 0, count, ids - first).flatten().sort(stable=True)
        self.ends = torch.searchsorted(
            experts, torch.arange(1, count + 1, device=ids.device).to(experts.dtype), out_int32=True
        )
        widths = (*up.shape[2:], *(() if down is None else down.shape[1:]))
        has_kernel = (
            up.dtype == torch.bfloat16 and capability(up) in (9, 10) if up.is_cuda else up.dtype != torch.float64
        )
        is_grouped = has_kernel and len(experts) and all(width and width * up.itemsize % 16 == 0 for width in widths)
        # Without the kernel, the host needs the sizes. It waits for them this once.
        self.spans = None if is_grouped else [slice(*pair) for pair in itertools.pairwise([0, *self.ends.tolist()])]

    def sorted(self, x: Tensor) -> Tensor:
        return rows_of(x).index_select(0, self.order)

    def unsorted(self, x: Tensor, shape: Any) -> Tensor:
        places = torch.empty_like(self.order).scatter_(0, self.order, torch.arange(len(x), device=x.device))
        return x.index_select(0, places).masked_fill_(self.is_dropped, 0).view(shape)

    @widened_where_emulated
    def times(self, x: Tensor, weights: Tensor) -> Tensor:
        """Each row with its expert's matrix. A dropped row's result is anything."""
        if self.spans is None:
            return torch._grouped_mm(x, weights, self.ends)
        out = x.new_empty(len(x), weights.shape[2])
        for rows, weight in zip(self.spans, weights):
            torch.mm(x[rows], weight, out=out[rows])
        return out

    @widened_where_emulated
    def outer(self, x: Tensor, y: Tensor) -> Tensor:
        """`x.T @ y` over each expert's rows."""
        if self.spans is None:
            return torch._grouped_mm(x.T, y, self.ends)
        out = x.new_empty(len(self.spans), x.shape[1], y.shape[1])
        for rows, own in zip(self.spans, out):
            torch.mm(x[rows].T, y[rows], out=own)
        return out


def activated(x: Tensor, activation: str) -> Tensor:
    return F.gelu(x, approximate="tanh") if activation == "gelu_tanh" else getattr(F, activation)(x)


def gated(parts: Tensor, activation: str, count: int) -> Tensor:
    first, *rest = parts.tensor_split(count, -1)
    return activated(first, activation).mul_(rest[0]) if rest else activated(first, activation)


def gated_grad(parts: Tensor, grad: Tensor, activation: str, count: int) -> tuple[Tensor, Tensor]:
    """The result again, and the gradient."""
    first, *rest = parts.tensor_split(count, -1)
    gate, gate_grad = activated(first, activation), grad * rest[0] if rest else grad
    if activation == "relu":
        first_grad = torch.where(first > 0, gate_grad, 0)
    elif activation == "silu":
        first_grad = torch.ops.aten.silu_backward(gate_grad, first)
    else:
        first_grad = torch.ops.aten.gelu_backward(
            gate_grad, first, approximate="tanh" if activation == "gelu_tanh" else "none"
        )
    return (gate * rest[0], torch.cat([first_grad, grad * gate], -1)) if rest else (gate, first_grad)


def expert_ffn(
    x: Tensor, ids: Tensor, up: Tensor, down: Tensor | None, activation: str, first_expert: int, compiled: Compiled
) -> Tensor:
    groups = ByExpert(ids, first_expert, up, down)
    out = groups.times(groups.sorted(x), up.flatten(1, 2).contiguous().mT)
    if down is not None:
        out = groups.times(compiled(gated, dynamic=True)(out, activation, up.shape[1]), down.contiguous().mT)
    return groups.unsorted(out, (*ids.shape, out.shape[1]))


def expert_ffn_grad(
    x: Tensor,
    ids: Tensor,
    up: Tensor,
    down: Tensor | None,
    out_grad: Tensor,
    activation: str,
    first_expert: int,
    compiled: Compiled,
) -> Any:
    groups, weights, down_grad = ByExpert(ids, first_expert, up, down), up.flatten(1, 2).contiguous(), None
    inputs, grad = groups.sorted(x), groups.sorted(out_grad)
    if down is not None:
        parts, inner_grad = groups.times(inputs, weights.mT), groups.times(grad, down.contiguous())
        inner, parts_grad = compiled(gated_grad, dynamic=True)(parts, inner_grad, activation, up.shape[1])
        down_grad, grad = groups.outer(grad, inner), parts_grad
    return groups.unsorted(groups.times(grad, weights), x.shape), groups.outer(grad, inputs).view(up.shape), down_grad
