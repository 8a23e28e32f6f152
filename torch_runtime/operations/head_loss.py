"""The head's product with its cross-entropy, a chunk of rows at a time."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .common import Compiled, rows_of, wide, wide_dtype
from .matmuls import linear, matmul_into


class Head(NamedTuple):
    """`start` is the rank's first class, of `classes` in all."""

    logit_scale: float
    soft_cap: float | None
    ignore_index: int
    label_smoothing: float
    start: int
    classes: int


def softmax_of_chunk(
    product: Tensor, bias: Tensor | None, label: Tensor, log_sum: Tensor | None, factor: Tensor | None, head: Head
) -> Any:
    """The largest logit, the sum of the powers and the target's logit, and with `factor` the product's gradient."""
    # It works in the product's own memory, which a compiled function would have to write back.
    logits, smoothing = wide(product).clone() if torch.compiler.is_compiling() else wide(product), head.label_smoothing
    logits = logits if bias is None else logits.add_(bias)
    logits = logits if head.logit_scale == 1 else logits.mul_(head.logit_scale)
    cap_slope = None
    if head.soft_cap:
        cap_slope = logits.div_(head.soft_cap).tanh_().square().neg_().add_(1)
        logits.mul_(head.soft_cap)
    place = label - head.start
    is_own, place = (place >= 0) & (place < logits.shape[1]), place.clamp(0, logits.shape[1] - 1)
    picked = torch.where(is_own, logits.gather(1, place), 0)
    if smoothing:
        picked = picked * (1 - smoothing) + logits.sum(1, keepdim=True) * (smoothing / head.classes)
    top = logits.amax(1, keepdim=True) if log_sum is None else log_sum
    powers = logits.sub_(top).exp_()
    total = powers.sum(1, keepdim=True) if log_sum is None else torch.ones_like(top)
    if factor is None:
        return top, total, picked, None
    error, share = powers.div_(total), is_own.to(top.dtype) * (1 - smoothing)
    if torch.compiler.is_compiling():
        # A scatter would make the compiler store the powers first.
        error = error - (torch.arange(logits.shape[1], device=logits.device) == place) * share
    else:
        error.scatter_add_(1, place, -share)
    error = error.sub_(smoothing / head.classes) if smoothing else error
    error = error if cap_slope is None else error.mul_(cap_slope)
    return top, total, picked, error.mul_(factor * head.logit_scale).to(product.dtype)


def in_chunks(
    operands: Any, transpose_y: bool, head: Head, chunk: int, compiled: Compiled, log_sum: Any, factor: Any, dtypes: Any
) -> tuple[list[Tensor], list[Any]]:
    """The parts of each row's softmax, and the gradients that have a dtype."""
    x, weight, bias, label = operands
    inputs, by_class, labels = rows_of(x), weight if transpose_y else weight.T, label.reshape(-1, 1).long()
    counts = labels != head.ignore_index
    torch._assert_async(
        ((labels >= 0) & (labels < head.classes) | ~counts).all(), f"a label is not one of {head.classes} classes"
    )
    parts = x.new_zeros(3, len(labels), 1, dtype=wide_dtype(x))
    factors = torch.where(counts, factor.reshape(-1, 1), 0) if any(dtypes) else None
    is_empty = not (len(labels) and len(by_class))
    x_grad, weight_grad, bias_grad = (
        dtype and (like.new_zeros if is_empty or like is bias else like.new_empty)(like.shape, dtype=own)
        for dtype, like, own in zip(dtypes, (inputs, weight, bias), (x.dtype, parts.dtype, parts.dtype))
    )
    parts[0].fill_(-math.inf)
    # In an unpadded step, the rows of a chunk change from batch to batch.
    softmax = compiled(softmax_of_chunk, varying=[(operand, 0) for operand in (0, 2, 3, 4)])
    count = 0
    if not is_empty:
        count = math.ceil(len(labels) / chunk)
    for index in range(count):
        # The chunks are nearly equal, since a last one of a single row would be compiled apart.
        rows = slice(index * len(labels) // count, (index + 1) * len(labels) // count)
        given = (None if column is None else column.reshape(-1, 1)[rows] for column in (log_sum, factors))
        *found, error = softmax(linear(inputs[rows], by_class.T), bias, labels[rows], *given, head)
        parts[:, rows] = torch.stack(found)
        if dtypes[0]:
            x_grad[rows] = linear(error, by_class)
        if dtypes[1]:
            left, right = (error, inputs[rows]) if transpose_y else (inputs[rows], error)
            matmul_into(weight_grad, left.T, right, adds=index > 0)
        if dtypes[2]:
            bias_grad += error.sum(0, dtype=parts.dtype)
        del error
    grads = zip((x_grad, weight_grad, bias_grad), operands, dtypes)
    return list(parts.view(3, *label.shape, 1)), [
        dtype and grad.view(like.shape).to(dtype) for grad, like, dtype in grads
    ]


def softmax_parts(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    label: Tensor,
    transpose_y: bool,
    head: Head,
    chunk: int,
    compiled: Compiled,
) -> Any:
    return in_chunks((x, weight, bias, label), transpose_y, head, chunk, compiled, None, None, [None] * 3)[0]


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    label: Tensor,
    transpose_y: bool,
    summed: bool,
    head: Head,
    chunk: int,
    dtypes: Any,
    compiled: Compiled,
) -> Any:
    one = x.new_ones((), dtype=wide_dtype(x))
    parts, slopes = in_chunks((x, weight, bias, label), transpose_y, head, chunk, compiled, None, one, dtypes[2:])
    top, total, picked = (part[..., 0] for part in parts)
    log_sum = top + total.log()
    losses = torch.where(label == head.ignore_index, 0, log_sum - picked)
    return losses.sum() if summed else losses, log_sum, *slopes


def linear_cross_entropy_grad(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    label: Tensor,
    log_sum: Tensor,
    loss_grad: Tensor,
    transpose_y: bool,
    head: Head,
    chunk: int,
    dtypes: Any,
    compiled: Compiled,
) -> Any:
    return in_chunks((x, weight, bias, label), transpose_y, head, chunk, compiled, log_sum, loss_grad, dtypes)[1]
