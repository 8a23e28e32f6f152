"""The head's product with its cross-entropy, a chunk of rows at a time."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..sizes import nearly_equal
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
    logits = wide(product)
    if torch.compiler.is_compiling():
        logits = logits.clone()
    if bias is not None:
        logits.add_(bias)
    if head.logit_scale != 1:
        logits.mul_(head.logit_scale)
    cap_slope = None
    if head.soft_cap:
        cap_slope = logits.div_(head.soft_cap).tanh_().square().neg_().add_(1)
        logits.mul_(head.soft_cap)

    smoothing = head.label_smoothing
    place = label - head.start
    is_own = (place >= 0) & (place < logits.shape[1])
    place = place.clamp(0, logits.shape[1] - 1)
    picked = torch.where(is_own, logits.gather(1, place), 0)
    if smoothing:
        picked = picked * (1 - smoothing) + logits.sum(1, keepdim=True) * (smoothing / head.classes)
    if log_sum is None:
        top = logits.amax(1, keepdim=True)
        powers = logits.sub_(top).exp_()
        total = powers.sum(1, keepdim=True)
    else:
        top = log_sum
        powers = logits.sub_(top).exp_()
        total = torch.ones_like(top)
    if factor is None:
        return top, total, picked, None

    error = powers.div_(total)
    share = is_own.to(top.dtype) * (1 - smoothing)
    if torch.compiler.is_compiling():
        # A scatter would make the compiler store the powers first.
        error = error - (torch.arange(logits.shape[1], device=logits.device) == place) * share
    else:
        error.scatter_add_(1, place, -share)
    if smoothing:
        error.sub_(smoothing / head.classes)
    if cap_slope is not None:
        error.mul_(cap_slope)
    return top, total, picked, error.mul_(factor * head.logit_scale).to(product.dtype)


def _rows_in(column: Tensor | None, rows: slice) -> Tensor | None:
    if column is None:
        return None
    return column.reshape(-1, 1)[rows]


def in_chunks(
    operands: Any, transpose_y: bool, head: Head, chunk: int, compiled: Compiled, log_sum: Any, factor: Any, dtypes: Any
) -> tuple[list[Tensor], list[Any]]:
    """The parts of each row's softmax, and the gradients that have a dtype."""
    x, weight, bias, label = operands
    inputs = rows_of(x)
    by_class = weight
    if not transpose_y:
        by_class = weight.T
    labels = label.reshape(-1, 1).long()
    counts = labels != head.ignore_index
    is_valid = (labels >= 0) & (labels < head.classes) | ~counts
    torch._assert_async(is_valid.all(), f"a label is not one of {head.classes} classes")
    parts = x.new_zeros(3, len(labels), 1, dtype=wide_dtype(x))
    parts[0].fill_(-math.inf)
    factors = None
    if any(dtypes):
        factors = torch.where(counts, factor.reshape(-1, 1), 0)

    chunks: list[slice] = []
    allocate = x.new_zeros
    if len(labels) and len(by_class):
        chunks = nearly_equal(len(labels), math.ceil(len(labels) / chunk))
        allocate = x.new_empty
    x_grad = dtypes[0] and allocate(inputs.shape)
    weight_grad = dtypes[1] and allocate(weight.shape, dtype=parts.dtype)
    bias_grad = dtypes[2] and parts.new_zeros(bias.shape)
    # The rows of a chunk may change from batch to batch.
    softmax = compiled(softmax_of_chunk, varying=[(operand, 0) for operand in (0, 2, 3, 4)])
    for rows in chunks:
        given = _rows_in(log_sum, rows), _rows_in(factors, rows)
        *found, error = softmax(linear(inputs[rows], by_class.T), bias, labels[rows], *given, head)
        parts[:, rows] = torch.stack(found)
        if dtypes[0]:
            x_grad[rows] = linear(error, by_class)
        if dtypes[1] and transpose_y:
            matmul_into(weight_grad, error.T, inputs[rows], adds=rows.start > 0)
        elif dtypes[1]:
            matmul_into(weight_grad, inputs[rows].T, error, adds=rows.start > 0)
        if dtypes[2]:
            bias_grad += error.sum(0, dtype=parts.dtype)
        del error
    grads = zip((x_grad, weight_grad, bias_grad), operands, dtypes)
    typed = [dtype and grad.view(like.shape).to(dtype) for grad, like, dtype in grads]
    return list(parts.view(3, *label.shape, 1)), typed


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
    if summed:
        losses = losses.sum()
    return losses, log_sum, *slopes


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
