"""The routed layer of a mixture of experts."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .common import Compiled, capability, rows_of, version_of, wide, widened_where_emulated


def has_grouped_kernel(up: Tensor, down: Tensor | None) -> bool:
    """It loads rows of whole multiples of 16 bytes."""
    widths = list(up.shape[2:])
    if down is not None:
        widths += down.shape[1:]
    if not all(width and width * up.itemsize % 16 == 0 for width in widths):
        return False
    if up.is_cuda:
        return up.dtype == torch.bfloat16 and capability(up) in (9, 10)
    return up.dtype != torch.float64


class _Tiles:
    """The rows in tiles of one height, each with one expert. No size depends on the data, as a CUDA graph needs."""

    def __init__(self, experts: Tensor, ends: Tensor) -> None:
        """`experts` has that of each row, in order, and `ends` says where each one's rows end."""
        self.count = len(ends)
        self.height = -(-len(experts) // self.count)
        starts = F.pad(ends, (1, 0))
        # An expert wastes less than one tile, and so do the dropped rows, which count as one more.
        first_tiles = F.pad((-(-starts.diff() // self.height)).cumsum(0), (1, 0))
        tiles = torch.arange(2 * self.count + 1, device=ends.device)
        self.experts = torch.searchsorted(first_tiles[1:], tiles, right=True)
        rows = torch.arange(len(experts), device=ends.device)
        self.places = first_tiles[experts] * self.height + rows - starts[experts]

    def _tiled(self, x: Tensor) -> Tensor:
        rows = x.new_zeros(len(self.experts) * self.height, x.shape[1])
        return rows.index_copy_(0, self.places, x).view(len(self.experts), self.height, x.shape[1])

    def times(self, x: Tensor, weights: Tensor) -> Tensor:
        own = weights[self.experts.clamp(max=self.count - 1)]
        return rows_of(self._tiled(x) @ own)[self.places]

    def outer(self, x: Tensor, y: Tensor) -> Tensor:
        products = wide(self._tiled(x).mT @ self._tiled(y))
        sums = products.new_zeros(self.count + 1, *products.shape[1:]).index_add_(0, self.experts, products)
        return sums[:-1].to(x.dtype)


def is_being_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _key_of(ids: Tensor, first: int, up: Tensor, down: Tensor | None) -> object:
    """What decides a `ByExpert` besides the tensor of ids."""
    return version_of(ids), first, len(up), has_grouped_kernel(up, down), is_being_captured(up)


class ByExpert:
    """Rows in the order of their experts, and the matmuls on them. Those that are dropped come last."""

    def __init__(self, ids: Tensor, first: int, up: Tensor, down: Tensor | None) -> None:
        self.key = _key_of(ids, first, up, down)
        count = len(up)
        self.is_dropped = (ids < 0).reshape(-1, 1)
        torch._assert_async(((ids < 0) | ((ids >= first) & (ids < first + count))).all(), "an id names no expert")
        experts, self.order = torch.where(ids < 0, count, ids - first).flatten().sort(stable=True)
        # That of each row in this order. A dropped row has the count of experts.
        self.experts = experts
        self.places = torch.empty_like(self.order).scatter_(
            0, self.order, torch.arange(len(experts), device=ids.device)
        )
        following = torch.arange(1, count + 1, device=ids.device, dtype=experts.dtype)
        self.ends = torch.searchsorted(experts, following, out_int32=True)
        self.spans = None
        self.tiles = None
        if not len(experts):
            self.spans = [slice(0, 0)] * count
        elif has_grouped_kernel(up, down):
            return
        elif is_being_captured(up):
            self.tiles = _Tiles(experts, self.ends)
        else:
            # Without the kernel, the host needs the sizes. It waits for them this once.
            self.spans = [slice(*pair) for pair in itertools.pairwise([0, *self.ends.tolist()])]

    def sorted(self, x: Tensor) -> Tensor:
        return rows_of(x).index_select(0, self.order)

    def unsorted(self, x: Tensor, shape: Any) -> Tensor:
        return x.index_select(0, self.places).masked_fill_(self.is_dropped, 0).view(shape)

    @widened_where_emulated
    def times(self, x: Tensor, weights: Tensor) -> Tensor:
        """Each row with its expert's matrix. A dropped row's result is anything."""
        if self.tiles is not None:
            return self.tiles.times(x, weights)
        if self.spans is None:
            return torch._grouped_mm(x, weights, self.ends)
        out = x.new_empty(len(x), weights.shape[2])
        for rows, weight in zip(self.spans, weights):
            torch.mm(x[rows], weight, out=out[rows])
        return out

    @widened_where_emulated
    def outer(self, x: Tensor, y: Tensor) -> Tensor:
        """`x.T @ y` over each expert's rows."""
        if self.tiles is not None:
            return self.tiles.outer(x, y)
        if self.spans is None:
            return torch._grouped_mm(x.T, y, self.ends)
        out = x.new_empty(len(self.spans), x.shape[1], y.shape[1])
        for rows, own in zip(self.spans, out):
            torch.mm(x[rows].T, y[rows], out=own)
        return out

    def sums(self, x: Tensor) -> Tensor:
        """Over each expert's rows. The matmul sums in float32 and in a fixed order, but needs rows of 16 bytes."""
        return self.outer(x, x.new_ones(len(x), 16 // x.itemsize))[..., 0]


def _for_matmuls(weights: Tensor) -> Tensor:
    """The kernels take each expert's matrix by rows or by columns, so one that is stored transposed needs no copy."""
    if weights.mT.is_contiguous():
        return weights
    return weights.contiguous()


class Gate(NamedTuple):
    """What lies between the two matmuls. Of two parts, the first gates the second. A single one is only activated."""

    parts: int
    activation: str
    slope: float = 1.0
    limit: float | None = None
    shift: float = 0.0
    interleaved: bool = False


def _activated(x: Tensor, gate: Gate) -> Tensor:
    if gate.activation == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    if gate.slope != 1:
        return x * (x * gate.slope).sigmoid()
    return getattr(F, gate.activation)(x)


def _activated_grad(x: Tensor, grad: Tensor, gate: Gate) -> Tensor:
    if gate.activation == "relu":
        return torch.where(x > 0, grad, 0)
    if gate.slope != 1:
        x = x * gate.slope
    if gate.activation == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    if gate.activation == "gelu_tanh":
        return torch.ops.aten.gelu_backward(grad, x, approximate="tanh")
    return torch.ops.aten.gelu_backward(grad, x)


def _with_bias(first: Tensor, bias: Tensor | None, experts: Tensor) -> Tensor:
    if bias is None:
        return first
    return first + bias.flatten(1)[experts.clamp(max=len(bias) - 1)]


def _two_parts(first: Tensor, gate: Gate) -> tuple[Tensor, ...]:
    if gate.interleaved:
        return first.unflatten(1, (first.shape[1] // 2, 2)).unbind(2)
    return first.tensor_split(2, 1)


def _limited(opener: Tensor, value: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
    if gate.limit is not None:
        opener = opener.clamp(max=gate.limit)
        value = value.clamp(-gate.limit, gate.limit)
    if gate.shift:
        value = value + gate.shift
    return opener, value


def gated(first: Tensor, bias: Tensor | None, experts: Tensor, gate: Gate) -> Tensor:
    first = _with_bias(first, bias, experts)
    if gate.parts == 1:
        return _activated(first, gate)
    opener, value = _two_parts(first, gate)
    opener, value = _limited(opener, value, gate)
    return _activated(opener, gate).mul_(value)


def gated_grad(first: Tensor, bias: Tensor | None, experts: Tensor, grad: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
    """The result again, and the gradient."""
    first = _with_bias(first, bias, experts)
    if gate.parts == 1:
        return _activated(first, gate), _activated_grad(first, grad, gate)
    raw_opener, raw_value = _two_parts(first, gate)
    opener, value = _limited(raw_opener, raw_value, gate)
    opening = _activated(opener, gate)
    opener_grad = _activated_grad(opener, grad * value, gate)
    value_grad = grad * opening
    if gate.limit is not None:
        opener_grad = opener_grad.masked_fill(raw_opener > gate.limit, 0)
        value_grad = value_grad.masked_fill(raw_value.abs() > gate.limit, 0)
    if gate.interleaved:
        return opening * value, torch.stack([opener_grad, value_grad], 2).flatten(1)
    return opening * value, torch.cat([opener_grad, value_grad], 1)


# Forward leaves the order here for backward. It lasts as long as the ids that it is for.
_ORDERS = WeakTensorKeyDictionary()


def expert_ffn_keeping(
    x: Tensor,
    ids: Tensor,
    up: Tensor,
    down: Tensor | None,
    up_bias: Tensor | None,
    gate: Gate,
    first_expert: int,
    compiled: Compiled,
) -> tuple[Tensor, Tensor]:
    """The result, and the first matmul's."""
    groups = _ORDERS[ids] = ByExpert(ids, first_expert, up, down)
    out = kept = groups.times(groups.sorted(x), _for_matmuls(up.flatten(1, 2)).mT)
    if down is not None:
        inner = compiled(gated, dynamic=True)(kept, up_bias, groups.experts, gate)
        out = groups.times(inner, _for_matmuls(down).mT)
    return groups.unsorted(out, (*ids.shape, out.shape[1])), kept


def expert_ffn_grad_from_kept(
    x: Tensor,
    ids: Tensor,
    up: Tensor,
    down: Tensor | None,
    out_grad: Tensor,
    kept: Tensor | None,
    up_bias: Tensor | None,
    gate: Gate,
    first_expert: int,
    compiled: Compiled,
) -> Any:
    """Without `kept`, it computes the first matmul again."""
    groups = _ORDERS.get(ids)
    if groups is None or groups.key != _key_of(ids, first_expert, up, down):
        groups = ByExpert(ids, first_expert, up, down)
    weights = _for_matmuls(up.flatten(1, 2))
    inputs = groups.sorted(x)
    grad = groups.sorted(out_grad)
    down_grad = None
    if down is not None:
        if kept is None:
            kept = groups.times(inputs, weights.mT)
        inner_grad = groups.times(grad, _for_matmuls(down))
        inner, first_grad = compiled(gated_grad, dynamic=True)(kept, up_bias, groups.experts, inner_grad, gate)
        del kept, inner_grad
        down_grad = groups.outer(grad, inner)
        del inner
        grad = first_grad
    x_grad = groups.unsorted(groups.times(grad, weights), x.shape)
    up_grad = groups.outer(grad, inputs).view(up.shape)
    bias_grad = None
    if up_bias is not None:
        bias_grad = groups.sums(grad).reshape(up_bias.shape).contiguous()
    return x_grad, up_grad, down_grad, bias_grad
