"""Matmuls."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .common import LOW, Wanted, is_emulated, opaque, rows_of, widened_where_emulated

# PyTorch multiplies with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in str(getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name"))
)


def suits_onednn(x: Tensor, y: Tensor) -> bool:
    """A small product does not pay for the call. Compiled code does not ask, or it would be compiled twice."""
    if not (PREFERS_ONEDNN and x.is_cpu and x.dtype == torch.float32):
        return False
    return torch.compiler.is_compiling() or x.numel() * y.shape[1] >= 1 << 20


@opaque(lambda x, y: x.new_empty(x.shape[0], y.shape[1]))
def onednn_matmul(x: Tensor, y: Tensor) -> Tensor:
    # It is quick for a dense matrix either way round, but not for a slice of one.
    if not y.T.is_contiguous():
        y = y.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, y.T, None, "none", [], "")


@widened_where_emulated
def matmul(x: Tensor, y: Tensor) -> Tensor:
    return x @ y


@widened_where_emulated
def linear(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y`, for a matrix `y`."""
    if suits_onednn(x, y):
        return onednn_matmul(rows_of(x), y).view(*x.shape[:-1], y.shape[1])
    return x @ y


@opaque(lambda total, x, y, adds: None, mutates=["total"])
def matmul_into(total: Tensor, x: Tensor, y: Tensor, adds: bool) -> None:
    """Writes `x @ y` over `total`, or adds it. A GPU widens 16-bit operands inside the product."""
    if is_emulated(x):
        x = x.float()
        y = y.float()
    if total.dtype == x.dtype and not suits_onednn(x, y):
        total.addmm_(x, y, beta=int(adds))
    elif x.is_cuda and x.dtype in LOW:
        torch.addmm(total, x, y, out_dtype=total.dtype, beta=int(adds), out=total)
    elif adds:
        total.add_(linear(x, y))
    else:
        total.copy_(linear(x, y))


def _as_matrix(x: Tensor, transposes: bool, new_dim: int) -> Tensor:
    if x.ndim == 1:
        return x.unsqueeze(new_dim)
    if transposes:
        return x.mT
    return x


def _as_operand(matrix: Tensor, like: Tensor, transposes: bool) -> Tensor:
    """The reverse of `_as_matrix`."""
    if like.ndim == 1:
        return matrix.flatten()
    if transposes:
        return matrix.mT
    return matrix


@widened_where_emulated
def matmul_grad(x: Tensor, y: Tensor, out_grad: Tensor, transpose_x: bool, transpose_y: bool, wanted: Wanted) -> Any:
    a = _as_matrix(x, transpose_x, 0)
    b = _as_matrix(y, transpose_y, 1)
    grad = out_grad.reshape(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    x_grad = y_grad = None
    if wanted[0]:
        x_grad = _as_operand((grad @ b.mT).sum_to_size(a.shape), x, transpose_x)
    if wanted[1]:
        y_grad = _as_operand((a.mT @ grad).sum_to_size(b.shape), y, transpose_y)
    return x_grad, y_grad
