from __future__ import annotations

import numpy as np

from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Shape
from ...dialects.pd_op.embedding import NO_PADDING
from ..dispatch import kernel
from ..dtypes import Array
from .indexing import check_indices
from .reshaping import shape_like


def _looked_up(weight: Array, rows: Array, found: Array) -> Array:
    out = np.zeros((*rows.shape, weight.shape[1]), weight.dtype)
    out[found] = weight[rows[found]]
    return out


def _summed_by_row(shape: Shape, rows: Array, found: Array, out_grad: Array) -> Array:
    grad = np.zeros(shape, out_grad.dtype)
    np.add.at(grad, rows[found], out_grad[found])
    return grad


def _not_padding(x: Array, padding_idx: int, count: int) -> Array:
    found = (x != padding_idx) | (padding_idx == NO_PADDING)
    check_indices("x", x[found], count)
    return found


def _rows_held(x: Array, start_index: int, count: int) -> tuple[Array, Array]:
    rows = np.asarray(x - start_index)
    return rows, (rows >= 0) & (rows < count)


@kernel("embedding")
def embedding(x: Array, weight: Array, padding_idx: int) -> Array:
    return _looked_up(weight, x, _not_padding(x, padding_idx, len(weight)))


@kernel("embedding_grad")
def embedding_grad(x: Array, weight: Array, out_grad: Array, padding_idx: int, results: list[Spec]) -> Array:
    shape = shape_like(results[0], weight)
    return _summed_by_row(shape, x, _not_padding(x, padding_idx, shape[0]), out_grad)


@kernel("c_embedding")
def c_embedding(weight: Array, x: Array, start_index: int, vocab_size: int) -> Array:
    if vocab_size >= 0:
        check_indices("x", x, vocab_size)
    return _looked_up(weight, *_rows_held(x, start_index, len(weight)))


@kernel("c_embedding_grad")
def c_embedding_grad(weight: Array, x: Array, out_grad: Array, start_index: int, results: list[Spec]) -> Array:
    shape = shape_like(results[0], weight)
    return _summed_by_row(shape, *_rows_held(x, start_index, shape[0]), out_grad)
