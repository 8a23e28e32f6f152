from __future__ import annotations

import numpy as np

from ..dispatch import kernel
from ..dtypes import Array
from .indexing import check_indices
from .normalization import log_softmax


def _classes(label: Array, ignore_index: int, count: int) -> tuple[Array, Array]:
    """The labels, with class 0 for the ignored ones, and which of them are not ignored."""
    counts = label != ignore_index
    check_indices("label", label[counts], count)
    return np.where(counts, label, 0), counts


@kernel("cross_entropy_with_softmax")
def cross_entropy_with_softmax(
    input: Array, label: Array, soft_label: bool, use_softmax: bool, ignore_index: int, axis: int
) -> tuple[Array, Array]:
    logarithms = log_softmax(input, axis) if use_softmax else np.log(input)
    softmax = np.exp(logarithms) if use_softmax else input
    if soft_label:
        return softmax, -np.where(label == 0, 0, label * logarithms).sum(axis, keepdims=True)
    classes, counts = _classes(label, ignore_index, input.shape[axis])
    return softmax, np.where(counts, -np.take_along_axis(logarithms, classes, axis), 0)


@kernel("cross_entropy_with_softmax_grad")
def cross_entropy_with_softmax_grad(
    label: Array,
    softmax: Array,
    loss_grad: Array,
    soft_label: bool,
    use_softmax: bool,
    ignore_index: int,
    axis: int,
) -> Array:
    target = label
    if not soft_label:
        classes, counts = _classes(label, ignore_index, softmax.shape[axis])
        target, loss_grad = np.zeros_like(softmax), np.where(counts, loss_grad, 0)
        np.put_along_axis(target, classes, counts, axis)
    # As in Paddle, soft labels are taken to sum to 1.
    return loss_grad * (softmax - target if use_softmax else np.where(target == 0, 0, -target / softmax))
