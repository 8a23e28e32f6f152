"""A routed layer, one expert at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..dispatch import kernel
from ..dtypes import Array
from .elementwise import gelu, gelu_grad, sigmoid, silu_slope
from .indexing import check_indices


def _by_expert(ids: Array, first: int, count: int) -> Iterator[tuple[int, Array]]:
    check_indices("ids", ids[ids >= 0] - first, count)
    return ((expert, ids == first + expert) for expert in range(count))


def _activated(x: Array, name: str) -> Array:
    return x * sigmoid(x) if name == "silu" else np.maximum(x, 0) if name == "relu" else gelu(x, name == "gelu_tanh")


def _through_activation(x: Array, grad: Array, name: str) -> Array:
    if name == "silu":
        return grad * silu_slope(x)
    return np.where(x > 0, grad, 0) if name == "relu" else gelu_grad(x, grad, name == "gelu_tanh")


@kernel("pir.expert_ffn")
def expert_ffn(x: Array, ids: Array, up: Array, down: Array | None, activation: str, first_expert: int) -> Array:
    out = np.zeros((*ids.shape, up.shape[2] if down is None else down.shape[1]), x.dtype)
    for expert, rows in _by_expert(ids, first_expert, len(up)):
        first, *rest = x[rows] @ up[expert].swapaxes(1, 2)
        out[rows] = first if down is None else math.prod([_activated(first, activation), *rest]) @ down[expert].T
    return out


def _first_products(x: Array, ids: Array, up: Array, first_expert: int) -> Array:
    """With the rows in their experts' order. Those that are dropped come last."""
    products = [
        x[rows] @ up[expert].reshape(-1, x.shape[-1]).T for expert, rows in _by_expert(ids, first_expert, len(up))
    ]
    dropped = np.zeros((np.count_nonzero(ids < 0), math.prod(up.shape[1:3])), x.dtype)
    return np.concatenate([*products, dropped])


@kernel("pir.expert_ffn_keeping")
def expert_ffn_keeping(x: Array, ids: Array, up: Array, down: Array, activation: str, first_expert: int) -> Any:
    return expert_ffn(x, ids, up, down, activation, first_expert), _first_products(x, ids, up, first_expert)


@kernel("pir.expert_ffn_grad")
def expert_ffn_grad(
    x: Array, ids: Array, up: Array, down: Array | None, out_grad: Array, activation: str, first_expert: int
) -> Any:
    kept = _first_products(x, ids, up, first_expert)
    return expert_ffn_grad_from_kept(x, ids, up, down, out_grad, kept, activation, first_expert)


@kernel("pir.expert_ffn_grad_from_kept")
def expert_ffn_grad_from_kept(
    x: Array,
    ids: Array,
    up: Array,
    down: Array | None,
    out_grad: Array,
    kept: Array,
    activation: str,
    first_expert: int,
) -> Any:
    x_grad, up_grad, down_grad = np.zeros_like(x), np.zeros_like(up), None if down is None else np.zeros_like(down)
    for expert, rows in _by_expert(ids, first_expert, len(up)):
        grads = [out_grad[rows]]
        own, kept = np.split(kept, [len(grads[0])])
        if down is not None and down_grad is not None:
            first, *rest = np.split(own, up.shape[1], 1)
            gate, inner_grad = _activated(first, activation), grads[0] @ down[expert]
            down_grad[expert] = grads[0].T @ math.prod([gate, *rest])
            grads = [_through_activation(first, inner_grad * math.prod(rest), activation), inner_grad * gate]
        parts = np.stack(grads[: up.shape[1]])
        x_grad[rows], up_grad[expert] = (parts @ up[expert]).sum(0), parts.swapaxes(1, 2) @ x[rows]
    return x_grad, up_grad, down_grad
