"""A routed layer, one expert at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...dialects.pir.experts import GATE
from ..dispatch import kernel
from ..dtypes import Array
from .elementwise import gelu, gelu_grad, sigmoid, silu_slope
from .indexing import check_indices

Attributes = Mapping[str, Any]


def _by_expert(ids: Array, first: int, count: int) -> Iterator[tuple[int, Array]]:
    check_indices("ids", ids[ids >= 0] - first, count)
    return ((expert, ids == first + expert) for expert in range(count))


class _Gate(NamedTuple):
    activation: str
    slope: float
    limit: float | None
    shift: float
    interleaved: bool
    has_two_parts: bool

    @staticmethod
    def of(attrs: Attributes, up: Array) -> _Gate:
        settings = {name: attrs[name] for name in GATE}
        return _Gate(**settings, has_two_parts=up.shape[1] == 2 or attrs["interleaved"])

    def _activated(self, x: Array) -> Array:
        if self.activation == "silu":
            return x * sigmoid(self.slope * x)
        if self.activation == "relu":
            return np.maximum(x, 0)
        return gelu(x, self.activation == "gelu_tanh")

    def _through_activation(self, x: Array, grad: Array) -> Array:
        if self.activation == "silu":
            return grad * silu_slope(self.slope * x)
        if self.activation == "relu":
            return np.where(x > 0, grad, 0)
        return gelu_grad(x, grad, self.activation == "gelu_tanh")

    def _columns(self, width: int) -> tuple[slice, slice]:
        if self.interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(0, width // 2), slice(width // 2, None)

    def apply(self, first: Array) -> Array:
        if not self.has_two_parts:
            return self._activated(first)
        gate, value = (first[:, columns] for columns in self._columns(first.shape[1]))
        limit = self.limit or math.inf
        return self._activated(np.minimum(gate, limit)) * (np.clip(value, -limit, limit) + self.shift)

    def gradient(self, first: Array, grad: Array) -> Array:
        if not self.has_two_parts:
            return self._through_activation(first, grad)
        gates, values = self._columns(first.shape[1])
        limit = self.limit or math.inf
        gate = np.minimum(first[:, gates], limit)
        value = np.clip(first[:, values], -limit, limit)
        found = np.empty_like(first)
        found[:, gates] = np.where(
            first[:, gates] > limit, 0, self._through_activation(gate, grad * (value + self.shift))
        )
        found[:, values] = np.where(abs(first[:, values]) > limit, 0, grad * self._activated(gate))
        return found


def _matrix(up: Array, expert: int) -> Array:
    """With its parts one after the other."""
    return up[expert].reshape(math.prod(up.shape[1:3]), up.shape[3])


def _biased(product: Array, up_bias: Array | None, expert: int) -> Array:
    if up_bias is None:
        return product
    return product + up_bias[expert].reshape(-1)


@kernel("pir.biased_expert_ffn")
def biased_expert_ffn(
    x: Array, ids: Array, up: Array, down: Array | None, up_bias: Array | None, first_expert: int, attrs: Attributes
) -> Array:
    width = up.shape[2]
    if down is not None:
        width = down.shape[1]
    out = np.zeros((*ids.shape, width), x.dtype)
    for expert, rows in _by_expert(ids, first_expert, len(up)):
        y = _biased(x[rows] @ _matrix(up, expert).T, up_bias, expert)
        if down is not None:
            y = _Gate.of(attrs, up).apply(y) @ down[expert].T
        out[rows] = y
    return out


@kernel("pir.expert_ffn")
def expert_ffn(x: Array, ids: Array, up: Array, down: Array | None, first_expert: int, attrs: Attributes) -> Array:
    return biased_expert_ffn(x, ids, up, down, None, first_expert, attrs)


def _first_products(x: Array, ids: Array, up: Array, first_expert: int) -> Array:
    """With the rows in their experts' order. Those that are dropped come last."""
    products = [x[rows] @ _matrix(up, expert).T for expert, rows in _by_expert(ids, first_expert, len(up))]
    dropped = np.zeros((np.count_nonzero(ids < 0), math.prod(up.shape[1:3])), x.dtype)
    return np.concatenate([*products, dropped])


@kernel("pir.expert_ffn_keeping")
def expert_ffn_keeping(
    x: Array, ids: Array, up: Array, down: Array, up_bias: Array | None, first_expert: int, attrs: Attributes
) -> Any:
    return biased_expert_ffn(x, ids, up, down, up_bias, first_expert, attrs), _first_products(x, ids, up, first_expert)


@kernel("pir.biased_expert_ffn_grad")
def biased_expert_ffn_grad(
    x: Array,
    ids: Array,
    up: Array,
    down: Array | None,
    up_bias: Array | None,
    out_grad: Array,
    first_expert: int,
    attrs: Attributes,
) -> Any:
    kept = _first_products(x, ids, up, first_expert)
    return expert_ffn_grad_from_kept(x, ids, up, down, out_grad, kept, up_bias, first_expert, attrs)


@kernel("pir.expert_ffn_grad")
def expert_ffn_grad(
    x: Array, ids: Array, up: Array, down: Array | None, out_grad: Array, first_expert: int, attrs: Attributes
) -> Any:
    return biased_expert_ffn_grad(x, ids, up, down, None, out_grad, first_expert, attrs)[:3]


@kernel("pir.expert_ffn_grad_from_kept")
def expert_ffn_grad_from_kept(
    x: Array,
    ids: Array,
    up: Array,
    down: Array | None,
    out_grad: Array,
    kept: Array,
    up_bias: Array | None,
    first_expert: int,
    attrs: Attributes,
) -> Any:
    gate = _Gate.of(attrs, up)
    x_grad = np.zeros_like(x)
    up_grad = np.zeros_like(up)
    bias_grad = np.zeros(up.shape[:3], up.dtype)
    down_grad = None
    if down is not None:
        down_grad = np.zeros_like(down)
    for expert, rows in _by_expert(ids, first_expert, len(up)):
        grad = out_grad[rows]
        own, kept = np.split(kept, [len(grad)])
        if down is not None and down_grad is not None:
            first = _biased(own, up_bias, expert)
            down_grad[expert] = grad.T @ gate.apply(first)
            grad = gate.gradient(first, grad @ down[expert])
        x_grad[rows] = grad @ _matrix(up, expert)
        up_grad[expert] = (grad.T @ x[rows]).reshape(up.shape[1:])
        bias_grad[expert] = grad.sum(0).reshape(up.shape[1:3])
    return x_grad, up_grad, down_grad, bias_grad
