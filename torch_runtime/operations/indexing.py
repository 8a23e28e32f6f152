"""Gathers, scatters and embeddings."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import Shape, wide


def from_front(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index).long()


def gather(x: Tensor, index: Tensor, axis: int, shape: Shape) -> Tensor:
    return x.index_select(axis, from_front(index.flatten(), x.shape[axis])).reshape(shape)


def gather_grad(index: Tensor, out_grad: Tensor, axis: int, shape: Shape) -> Tensor:
    rows = wide(out_grad)
    if not index.ndim:
        rows = rows.unsqueeze(axis % len(shape))
    places = from_front(index.flatten(), shape[axis])
    return rows.new_zeros(shape).index_add_(axis, places, rows).to(out_grad.dtype)


def _as_vector(indices: Tensor, axis: int, shape: Shape) -> Tensor | None:
    """Indices that are only expanded along the other dimensions pick whole slices, which is much quicker."""
    if torch.compiler.is_compiling() or not indices.ndim or not indices.numel():
        return None
    axis %= indices.ndim
    for dim, size in enumerate(indices.shape):
        if dim != axis and (size != shape[dim] or (size > 1 and indices.stride(dim))):
            return None
    return from_front(indices.as_strided([indices.shape[axis]], [indices.stride(axis)]), shape[axis])


def take_along_axis(arr: Tensor, indices: Tensor, axis: int) -> Tensor:
    vector = _as_vector(indices, axis, arr.shape)
    if vector is not None:
        return arr.index_select(axis, vector)
    return arr.gather(axis, from_front(indices, arr.shape[axis]))


def take_along_axis_grad(indices: Tensor, out_grad: Tensor, axis: int, shape: Shape) -> Tensor:
    added = wide(out_grad)
    total = added.new_zeros(shape)
    vector = _as_vector(indices, axis, shape)
    if vector is not None:
        total.index_add_(axis, vector, added)
    elif shape:
        total.scatter_add_(axis, from_front(indices, shape[axis]), added)
    else:
        total.scatter_add_(axis, indices, added)
    return total.to(out_grad.dtype)


def put_along_axis(arr: Tensor, indices: Tensor, values: Tensor, axis: int, reduce: str, include_self: bool) -> Tensor:
    places = from_front(indices, arr.shape[axis])
    if reduce != "assign":
        reduce = {"add": "sum", "mul": "prod", "multiply": "prod"}.get(reduce, reduce)
        return wide(arr).scatter_reduce(axis, places, wide(values), reduce, include_self=include_self).to(arr.dtype)
    if not places.numel():
        return arr.clone()
    # Of two that are assigned to one place the later stays, which `scatter` does not promise.
    order = torch.arange(places.shape[axis], device=arr.device).view(-1, *[1] * (arr.ndim - axis % arr.ndim - 1))
    last = torch.zeros_like(arr, dtype=torch.long).scatter_reduce_(axis, places, order.expand_as(places), "amax")
    return arr.scatter(axis, places, values.gather(axis, last.gather(axis, places)))


def embedding(x: Tensor, weight: Tensor, padding_idx: int) -> Tensor:
    if padding_idx == -1:
        return F.embedding(x, weight)
    return F.embedding(x.masked_fill(x == padding_idx, 0), weight).masked_fill_((x == padding_idx)[..., None], 0)


def embedding_grad(x: Tensor, out_grad: Tensor, padding_idx: int, shape: Shape) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(out_grad.contiguous(), x.contiguous(), shape[0], padding_idx, False)


def c_embedding(weight: Tensor, x: Tensor, start_index: int, vocab_size: int, shape: Shape) -> Tensor:
    if vocab_size >= 0:
        torch._assert_async(((x >= 0) & (x < vocab_size)).all(), f"an id is not an index into {vocab_size} entries")
    if not len(weight):
        return weight.new_zeros(shape)
    is_elsewhere = (x < start_index) | (x >= start_index + len(weight))
    return F.embedding((x - start_index).masked_fill_(is_elsewhere, 0), weight).masked_fill_(is_elsewhere[..., None], 0)


def c_embedding_grad(x: Tensor, out_grad: Tensor, start_index: int, shape: Shape) -> Tensor:
    rows = (x - start_index).masked_fill_((x < start_index) | (x >= start_index + shape[0]), shape[0])
    return embedding_grad(rows, out_grad, shape[0], (shape[0] + 1, shape[1]))[:-1]
