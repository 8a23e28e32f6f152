"""The head's product with its cross-entropy, some rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..dispatch import kernel
from ..dtypes import Array
from .indexing import check_indices

_CHUNK = 512
Attrs = Mapping[str, Any]


def _chunks(
    x: Array, weight: Array, bias: Array | None, label: Array, attrs: Attrs
) -> Iterator[tuple[slice, Array, Array]]:
    """The rows, their logits and their targets."""
    weight, labels = weight.T if attrs["transpose_y"] else weight, label.ravel()
    count, cap, smoothing = attrs.get("vocab_size") or weight.shape[1], attrs["soft_cap"], attrs["label_smoothing"]
    check_indices("label", labels[labels != attrs["ignore_index"]], count)
    x, classes = x.reshape(len(labels), x.shape[-1]), np.arange(weight.shape[1]) + attrs.get("start_index", 0)
    for rows in (slice(start, start + _CHUNK) for start in range(0, len(labels), _CHUNK)):
        logits = (x[rows] @ weight + (0 if bias is None else bias)) * attrs["logit_scale"]
        target = (labels[rows, None] == classes).astype(x.dtype) * (1 - smoothing) + smoothing / count
        yield rows, cap * np.tanh(logits / cap) if cap else logits, target


@kernel("pir.softmax_parts")
def softmax_parts(x: Array, weight: Array, bias: Array | None, label: Array, attrs: Attrs) -> tuple[Array, ...]:
    top, total, picked = parts = np.zeros((3, label.size), x.dtype)
    for rows, logits, target in _chunks(x, weight, bias, label, attrs):
        top[rows] = logits.max(1, initial=-np.inf)
        total[rows] = np.exp(logits - top[rows, None]).sum(1)
        picked[rows] = np.where(target == 0, 0, target * logits).sum(1)
    return tuple(parts.reshape(3, *label.shape, 1))


@kernel("pir.linear_cross_entropy_grad")
def linear_cross_entropy_grad(
    x: Array, weight: Array, bias: Array | None, label: Array, log_sum: Array, loss_grad: Array, attrs: Attrs
) -> tuple[Array, ...]:
    inputs, by_class = x.reshape(label.size, x.shape[-1]), weight if attrs["transpose_y"] else weight.T
    x_grad, weight_grad, bias_grad = (
        np.zeros(shape, x.dtype) for shape in (inputs.shape, by_class.shape, len(by_class))
    )
    factors = np.where(label == attrs["ignore_index"], 0, loss_grad).reshape(-1, 1) * attrs["logit_scale"]
    for rows, logits, target in _chunks(x, weight, bias, label, attrs):
        error = (np.exp(logits - log_sum.reshape(-1, 1)[rows]) - target) * factors[rows]
        error = error * (1 - (logits / attrs["soft_cap"]) ** 2) if attrs["soft_cap"] else error
        x_grad[rows] = error @ by_class
        weight_grad += error.T @ inputs[rows]
        bias_grad += error.sum(0)
    return x_grad.reshape(x.shape), weight_grad if attrs["transpose_y"] else weight_grad.T, bias_grad


@kernel("pir.linear_cross_entropy")
def linear_cross_entropy(x: Array, weight: Array, bias: Array | None, label: Array, attrs: Attrs, results: Any) -> Any:
    top, total, picked = (part[..., 0] for part in softmax_parts(x, weight, bias, label, attrs))
    log_sum, one = top + np.log(total), np.ones((), x.dtype)
    losses = np.where(label == attrs["ignore_index"], 0, log_sum - picked)
    slopes = linear_cross_entropy_grad(x, weight, bias, label, log_sum, one, attrs) if any(results[2:]) else [None] * 3
    return losses.sum() if attrs["summed"] else losses, log_sum, *slopes
